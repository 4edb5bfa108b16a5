"""Where tuning overrules the cost model: whether a model's call, at about some sizes, is fused or left to torch."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fusedgnn.backends.winners import Winners
from fusedgnn.native import current_target, machine

WAYS = ("modelled", "torch", "kernels")


@dataclass(frozen=True)
class Fusing:
    """`way` is "modelled" for the cost model's choices, "torch" for no region, or "kernels" for every one."""

    way: str = WAYS[0]

    def __post_init__(self) -> None:
        if self.way not in WAYS:
            raise ValueError(f"way must be one of {', '.join(WAYS)}, not {self.way!r}")


class _Tuner(threading.local):
    ways: dict[str, Fusing] | None = None  # while it runs a step: those on trial, and those of the calls that it meets


WINNERS, _tuner = Winners(lambda: f"fusing on {machine()}", Fusing), _Tuner()


def may_overrule() -> bool:
    return bool(WINNERS.stored) or _tuner.ways is not None


def way_of(call: str) -> str:
    key = f"{call} {current_target().name} threads={torch.get_num_threads()}"
    stored = WINNERS.stored.get(key) or Fusing()
    return (stored if _tuner.ways is None else _tuner.ways.setdefault(key, stored)).way


def calls_of(step: Callable[[], object], ways: dict[str, Fusing]) -> list[str]:
    """Run the step with some of its calls going the given ways. Gives the keys of all."""
    try:
        _tuner.ways = ways
        step()
    finally:
        _tuner.ways = None
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return list(ways)


@dataclass(frozen=True)
class Choice:
    """The way of one call, as the tuner sees it. It is timed by the whole step."""

    step: Callable[[], object]
    call: str

    def default_schedule(self) -> Fusing:
        return Fusing()

    def changes(self, reorder: bool) -> Iterator[dict[str, Any]]:
        return ({"way": way} for way in WAYS)

    def trial(self, schedule: Fusing) -> list[torch.Tensor]:
        calls_of(self.step, {self.call: schedule})
        return []
