"""Sort the events of torch's profiler into sparse and dense work.

That profiler, unlike a dispatch mode, leaves the model on the code that it normally runs.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.autograd import profiler

from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.tuning import observing

_KERNEL = "fusedgnn::"
_OUR_PRODUCTS = frozenset({"_Linear", "_LinearBackward"})
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"})
_PRODUCT_WORDS = ("convolution", "attention", "mkldnn_rnn", "cudnn_rnn", "mkldnn_linear")
_INDEXED = frozenset({"index_select", "index_add", "index_reduce", "gather", "index", "index_put"})
_SPARSE_WORDS = ("scatter", "segment", "sparse", "nnz", "crow_indices", "spmm")
_GATHERS = ("aten::index_select", "aten::index")


@contextmanager
def recording(on_gpu: bool) -> Iterator[Any]:
    """torch's profiler, with a span around each of our CPU kernels."""

    def span(name: str, launch: object) -> None:
        if isinstance(launch, Launch):
            launch.run = profiler.record_function(_KERNEL + name)(launch.run)  # type: ignore[method-assign]

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints two lines for every run
    with profiler.profile(record_shapes=True, use_device="cuda" if on_gpu else None) as trace, observing(span):
        yield trace


def seconds_by_operation(trace: Any, on_gpu: bool) -> Counter[tuple[str, str]]:
    """For each (category, name). Time between the operations is in none."""
    events = [event for event in trace.function_events if event.device_type.name == "CPU"]
    operations = list(_operations(event for event in events if event.cpu_parent is None))
    edge_counts = _edge_counts(events)
    seconds: Counter[Any] = Counter()
    for event in operations:
        name = "linear" if event.name in _OUR_PRODUCTS else event.name.rpartition("::")[2]
        seconds[_category(event, edge_counts), name] += event.device_time_total if on_gpu else event.cpu_time_total
    if on_gpu:  # the kernels that none of torch's operators launched are ours
        kernels = (event for event in trace.function_events if event.device_type.name == "CUDA")
        seconds["sparse", "fused kernels"] = max(sum(k.device_time_total for k in kernels) - seconds.total(), 0)
    return Counter({key: microseconds / 1e6 for key, microseconds in seconds.items()})


def _operations(events: Iterable[Any]) -> Iterator[Any]:
    """The outermost operators, inside whatever groups them."""
    for event in events:
        is_operator = event.name.startswith(("aten::", "torch_s", "pyg::", _KERNEL)) and event.name != _KERNEL + "run"
        if is_operator or event.name in _OUR_PRODUCTS:
            yield event
        else:
            yield from _operations(event.cpu_children)


def _names(event: Any) -> set[str]:
    return {event.name.removeprefix("aten::").removesuffix("_")}.union(*map(_names, event.cpu_children))


def _rows(event: Any) -> list[int]:
    """The first extent of each input."""
    return [shape[0] for shape in event.input_shapes if shape and isinstance(shape[0], int)]


def _edge_counts(events: list[Any]) -> set[int]:
    """The lengths of the edge lists, [2, edges], whose rows were used as indices, unless nodes number the same."""
    pairs = {shape[1] for event in events for shape in event.input_shapes if len(shape) == 2 and shape[0] == 2}
    nodes: set[int] = set()
    indices: set[int] = set()
    for event in events:
        if event.name in _GATHERS or event.name.startswith("aten::scatter"):
            rows = _rows(event)
            nodes.update(rows[:1] if len(rows) > 1 else ())
            indices.update(rows[1:])
    return pairs & indices - nodes


def _category(event: Any, edge_counts: set[int]) -> str:
    if event.name in _OUR_PRODUCTS:
        return "dense"
    names = _names(event)
    text = " ".join(names)
    if _KERNEL in text or any(word in text for word in _SPARSE_WORDS) or edge_counts.intersection(_rows(event)):
        return "sparse"
    if names & _PRODUCTS or any(word in text for word in _PRODUCT_WORDS):
        return "dense"
    return "sparse" if names & _INDEXED else "glue"
