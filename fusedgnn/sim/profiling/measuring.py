"""`profile`: where a model's time goes on this machine."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

from fusedgnn import compat
from fusedgnn.algorithms.arguments import check_counts
from fusedgnn.sim.profiling.events import recording, seconds_by_operation
from fusedgnn.sim.profiling.running import Model, check_model, run_once, tensors_in, unchanged
from fusedgnn.sim.report import format_seconds

FORMAT_VERSION = 1
CATEGORIES = ("sparse", "dense", "glue", "transfer", "sampling")
_WARM_UPS = 2  # the first builds graphs and kernels, and the second lets the allocator settle


class Timed(NamedTuple):
    """All calls of one operation in a run."""

    category: str
    name: str
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The measured times of one run: that with the median total.

    Attributes:
        operations: A category, name and seconds for each operation, the longest first.
    """

    operations: tuple[Timed, ...]

    @property
    def seconds(self) -> float:
        """The whole time."""
        return sum(each.seconds for each in self.operations)

    @property
    def breakdown(self) -> dict[str, float]:
        """Seconds in "sparse", "dense", "glue", "transfer" and "sampling"."""
        return {name: sum((op.seconds for op in self.operations if op.category == name), 0.0) for name in CATEGORIES}

    def as_dict(self) -> dict[str, Any]:
        """Everything, ready for JSON."""
        totals = {"version": FORMAT_VERSION, "seconds": self.seconds, "breakdown": self.breakdown}
        return totals | {"operations": [each._asdict() for each in self.operations]}

    def __str__(self) -> str:
        return f"measured: {describe(self.breakdown)}"


def describe(breakdown: Mapping[str, float]) -> str:
    total = sum(breakdown.values())
    shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in breakdown.items() if seconds)
    return f"{format_seconds(total)} ({shares})"


def profile(
    model: Model,
    *inputs: Any,
    backward: bool = False,
    batches: Iterable[Any] | None = None,
    device: str | torch.device | None = None,
    repeats: int = 5,
) -> Profile:
    """Measure `model(*inputs)`, fused or not, and split its time by the kind of work.

    Sparse work is our kernels, sparse products, gathers, scatters and whatever is computed per edge. Dense work is
    the other matrix products. Glue is the rest, with the time spent in Python.

    Args:
        model: A module or a function. It runs in the mode that it is in; its buffers and gradients are kept.
        backward: Also take the gradients.
        batches: A loader. Each run fetches a batch, which counts as sampling, and calls `model(batch, *inputs)`.
        device: Each run copies its inputs there, which counts as transfer. The model must be there already.
        repeats: How many runs are timed, after two to warm up.
    """
    check_model(model)
    check_counts(1, repeats=repeats)
    if compat.is_profiling():
        raise ValueError("profile cannot run inside torch's profiler")
    source, target = None if batches is None else _endless(batches), None if device is None else torch.device(device)
    with unchanged(model):
        runs = [_timed_run(model, inputs, backward, source, target) for _ in range(_WARM_UPS + repeats)]
    return sorted(runs[_WARM_UPS:], key=lambda run: run.seconds)[(repeats - 1) // 2]


def _endless(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        rest = iter(batches)
        first = list(islice(rest, 1))
        if not first:
            raise ValueError("batches ran out; give a loader or a list, which can be read again")
        yield first.pop()
        yield from rest


def _timed_run(
    model: Model, inputs: Sequence[Any], backward: bool, source: Iterator[Any] | None, device: torch.device | None
) -> Profile:
    timed = []
    if source is not None:
        start = time.perf_counter()
        inputs = (next(source), *inputs)
        timed.append(Timed("sampling", "next batch", time.perf_counter() - start))
    if device is not None and any(tensor.device.type != device.type for tensor in tensors_in(inputs)):
        start = time.perf_counter()
        inputs = compat.tree_map(lambda leaf: _moved(leaf, device), inputs)
        timed.append(Timed("transfer", f"to {device}", _finished(device.type == "cuda") - start))
    on_gpu = any(tensor.is_cuda for tensor in tensors_in(inputs))
    with recording(on_gpu) as trace:
        start = _finished(on_gpu)
        run_once(model, inputs, backward)
        wall = _finished(on_gpu) - start
    seconds = seconds_by_operation(trace, on_gpu)
    timed += [Timed(*key, value) for key, value in seconds.items()]
    timed.append(Timed("glue", "Python", max(wall - seconds.total(), 0.0)))
    return Profile(tuple(sorted(timed, key=lambda each: -each.seconds)))


def _moved(value: Any, device: torch.device) -> Any:
    if hasattr(value, "to_dict"):  # PyG's `Data` moves in place
        value = value.__copy__()
    return value.to(device) if hasattr(value, "to") else value


def _finished(on_gpu: bool) -> float:
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter()
