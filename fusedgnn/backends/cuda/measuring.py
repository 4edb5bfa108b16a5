"""Rank the ways to run a program by timing them on its real operands, as ATLAS does. One that errs is dropped."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from time import perf_counter as clock

import torch
from torch import Tensor

from fusedgnn.backends.cuda import runtime
from fusedgnn.backends.winners import Winners
from fusedgnn.program.expr import COMPARISONS, Domain
from fusedgnn.program.form import Program

#: For each way with flat tiles, the kinds of matrix product that it gives to cuBLAS.
TILES = {"tiles": (), "tiles-cublas-gradients": ("outer",), "tiles-cublas": ("product", "outer")}
WAYS = (*TILES, "rows", "cusparse", "torch")
BUDGET = 3.0  # seconds for one program, after which no further way is started
_SHORTEST_TIMING, _MOST_REPEATS = 0.005, 32  # seconds; quicker ways are repeated
_SECONDS_PER_LINE = 2.0
_KINKS = {*COMPARISONS, "max", "min", "floor"}

_log = logging.getLogger("fusedgnn")
_untold = [0.0]  # seconds


@dataclass(frozen=True)
class Ranking:
    ways: Sequence[str]  # the fastest first, then any that there was no time for

    def __post_init__(self) -> None:
        if not set(self.ways) <= set(WAYS):
            raise ValueError(f"ways must be among {', '.join(WAYS)}, not {self.ways!r}")


@cache
def rankings_on(device: torch.device) -> Winners[Ranking]:
    name = f"ways on {runtime.device_name(device)} with Triton {runtime.triton().__version__}"
    return Winners(lambda: name, Ranking)


def ranked(
    program: Program, ways: Sequence[str], run: Callable[[str], Sequence[Tensor]], rounding: float, device: torch.device
) -> Ranking | None:
    """None if the results are not finite, or all zero, and so could not tell a wrong way from a right one.

    `rounding` is the relative error of one operation in the coarsest type.
    """
    name = program.name
    start, deadline = clock(), math.inf
    seconds: dict[str, float] = {}
    expected, untried = None, []
    for way in ("torch", *(way for way in ways if way != "torch")):
        if clock() > deadline:
            untried.append(way)
            continue
        try:
            results = run(way)
            if way != "torch":  # one way has to be compiled in any case
                deadline = min(deadline, clock() + BUDGET)
            if expected is None:
                expected, limits = results, _limits(program, results, rounding)
                if not 0 < sum(limits) < math.inf:
                    return None
            elif not all(_size(a - b) <= limit for a, b, limit in zip(results, expected, limits, strict=True)):
                _log.warning("fusedgnn: %s gives another result as %s, which is dropped; please report it", name, way)
                continue
            del results
            seconds[way] = _seconds(lambda way=way: run(way), device)  # type: ignore[misc]
        except RuntimeError as error:  # such as a kernel that cannot be built, or a lack of memory
            _log.info("fusedgnn: %s cannot run as %s: %s", name, way, error)
    order = sorted(seconds, key=seconds.__getitem__)
    _untold[0] += clock() - start
    # A warning is the lowest level that shows without any set-up.
    level, _untold[0] = (logging.WARNING, 0) if _untold[0] >= _SECONDS_PER_LINE else (logging.INFO, _untold[0])
    times = ", ".join(f"{way} {seconds[way] * 1e3:.3g} ms" for way in order)
    _log.log(level, "fusedgnn: timed %s on this GPU, once for graphs of this size: %s", name, times)
    return Ranking((*order, *untried)) if order else None


def _limits(program: Program, results: Sequence[Tensor], rounding: float) -> list[float]:
    """How much each result may differ. One whose terms cancel is all rounding, so it goes by the others of its kind."""
    has_kinks = any(value.op in _KINKS or value.attr in _KINKS for value in program.nodes)  # which rounding can cross
    sizes = [(_size(result), out.domain is Domain.PARAM) for result, out in zip(results, program.outputs, strict=False)]
    largest = {kind: max(size for size, other in sizes if other == kind) for _, kind in sizes}
    return [rounding ** (1 / 3 if has_kinks else 1 / 2) * (size + largest[kind] / 10) for size, kind in sizes]


def _size(tensor: Tensor) -> float:
    """The root of the mean square."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor.detach(), dtype=wide)) / math.sqrt(max(tensor.numel(), 1))


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    def timed(repeats: int) -> float:
        runtime.wait_for(device)
        start = clock()
        for _ in range(repeats):
            run()
        runtime.wait_for(device)
        return (clock() - start) / repeats

    once = timed(1)
    repeats = min(int(_SHORTEST_TIMING / max(once, 1e-9)) + 1, _MOST_REPEATS)
    return once if once > BUDGET / 20 else min(timed(repeats), timed(repeats))
