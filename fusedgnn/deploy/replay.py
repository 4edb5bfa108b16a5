"""From the traced graph to the stored one."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import (
    PropagateUnbackedSymInts,
    has_static_value,
    statically_known_true,
    sym_eq,
)

from fusedgnn import compat
from fusedgnn.backends.cpu.passes import carried_sources, typed_passes
from fusedgnn.backends.cpu.walk import Walker
from fusedgnn.backends.protocol import Job
from fusedgnn.capture.compiled import Exported
from fusedgnn.deploy.stored import VERSION
from fusedgnn.native import carried, current_target
from fusedgnn.ops.autograd import DTYPES, dtypes_of
from fusedgnn.program.form import parse
from fusedgnn.tape import costs
from fusedgnn.tape.known import memories, written

aten, ours = torch.ops.aten, torch.ops.fusedgnn


class Replay(PropagateUnbackedSymInts):
    """`state` has what stands for each of the model's tensors, by its id."""

    def __init__(self, graph: fx.GraphModule, state: dict[int, Tensor], carry_kernels: bool) -> None:
        with compat.outside_export():
            _drop_copies(graph.graph)
            _add_slices_in_place(graph.graph)
            self.programs = graph.graph.find_nodes(op="call_function", target=ours.run.default)
            self.state, self.kernels = state, None
            if carry_kernels and self.programs:
                packed = carried.pack([text for node in self.programs for text in _sources(node)], current_target())
                self.kernels = torch.frombuffer(bytearray(packed), dtype=torch.uint8).clone()
        super().__init__(graph)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = self.state.get(id(constant := self.fetch_attr(target)), constant)
        return value.detach() if isinstance(value, Tensor) and value.requires_grad else value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is ours.run.default:
            return ours.exported(VERSION, self.kernels, args[0], *args[2:])
        if target is aten.detach.default:
            return args[0]
        if self.programs and target in (aten.mm.default, aten.addmm.default) and not kwargs:
            *bias, x, weight = args
            is_linear = all(map(has_static_value, weight.shape)) and all(each.dim() == 1 for each in bias)
            if is_linear and _may_be_large(x, weight.shape[1]):
                return ours.linear(x, weight, *bias or [None])
        if self.programs and target is aten.relu.default and args[0].dim() == 2 and _is_dense(args[0]):
            return ours.relu(*args) if _may_be_large(args[0], args[0].shape[1]) else target(*args)
        return target(*args, **kwargs)


def _may_be_large(x: Tensor, width: Any) -> bool:
    rows = x.shape[0] if has_static_value(x.shape[0]) else costs.UNKNOWN_SIZE
    return x.is_cpu and costs.stored_work_per_node_pays(rows, Exported().estimate(width))


def _values(nodes: Any) -> Any:
    return fx.map_arg(nodes, lambda node: node.meta.get("val"))


def _drop_copies(graph: fx.Graph) -> None:
    """Capture copies what the code might write. The graph tells what it does write."""
    graph.eliminate_dead_code()
    kept = written(graph) | memories(graph.output_node().args)
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        pair = [node, node.args[0]]
        layouts = ((each.storage_offset(), *each.stride()) for each in _values(pair))
        if memories(pair) and kept.isdisjoint(memories(pair)) and statically_known_true(sym_eq(*layouts)):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _add_slices_in_place(graph: fx.Graph) -> None:
    """Autograd pads the gradient of each slice of a tensor with zeros, and adds them all."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        total, part = node.args
        if part is node.prev and part.target is aten.slice_backward.default and total is not part and not node.kwargs:
            is_own = total.target in (part.target, _added) and len(total.users) == len(part.users) == 1
            first, second = _values([total, part])
            if is_own and first.dtype is second.dtype and statically_known_true(sym_eq(first.shape, second.shape)):
                node.target, node.args = _added, (total, part.args[0], *part.args[2:])
                graph.erase_node(part)


def _added(total: Tensor, part: Tensor, *where: Any) -> Tensor:
    aten.slice.Tensor(total, *where).add_(part)
    return total


def _sources(node: fx.Node) -> Iterator[str]:
    text, _, index, *_, extents, dtypes, operands = _values(node.args)
    if not index.is_cpu:
        raise ValueError(f"only the CPU's kernels can be carried, and the graph is on {index.device}")
    sizes = tuple(map(Exported().estimate, extents))
    job = Job(parse(text), None, sizes, tuple(DTYPES[i] for i in dtypes))  # type: ignore[arg-type]
    if walker := Walker.of(job, dtypes_of(operands)):
        yield walker.walk(current_target()).source
        return
    strided = {i for i, each in enumerate(operands) if each is not None and not _is_dense(each)}
    for step in typed_passes(job, dtypes_of(operands), current_target()) if 0 not in sizes else ():
        yield from carried_sources(step, all(map(has_static_value, extents)), strided.isdisjoint(step.reads))


def _is_dense(tensor: Tensor) -> bool:
    """`is_contiguous`, with no guard on a size."""
    steps = [math.prod(tensor.shape[i + 1 :]) for i in range(tensor.dim())]
    pairs = zip(tensor.shape, tensor.stride(), steps, strict=True)
    return all(statically_known_true(n == 1) or statically_known_true(step == dense) for n, step, dense in pairs)
