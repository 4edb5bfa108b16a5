"""Kernels write in order, while torch follows its operands' layouts. Random draws and views can tell the difference."""

from torch import Tensor

from fusedgnn.capture.values import SCATTER, Call, Layout
from fusedgnn.tape.form import Node
from fusedgnn.tape.nodes import edges_dim
from fusedgnn.tape.ops.loops import CATS
from fusedgnn.tape.ops.placement import PERMUTING

_CONTIGUOUS = frozenset({SCATTER, "contiguous", "linear", "mm", "bmm", "sum", "mean", "softmax", "layer_norm"})
_ANY_ORDER = frozenset({"einsum", "tensordot", "bilinear", "scaled_dot_product_attention", "t", "T"})


def is_in_order(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    steps = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if step != 0 and size != 1]
    return steps == sorted(steps, reverse=True)


def layout_of(call: Call, result: Node, operands: list[Tensor]) -> Layout:
    """`operands` are the call's real tensors."""
    if call.name not in _CONTIGUOUS and (call.lead or any(value.lead for value in call.arguments)):
        is_kept = all(map(is_in_order, operands)) and not any(value.layout for value in call.arguments)
        return Layout.IN_ORDER if is_kept and call.name not in PERMUTING else Layout.UNKNOWN
    if call.name in _CONTIGUOUS or not result.shape or (call.name in CATS and len(result.shape) < 3):
        return Layout.IN_ORDER
    layout = max([Layout.IN_ORDER, *(value.layout for value in call.arguments)])
    permutes = call.name in PERMUTING or call.name == "diagonal"
    if call.name in _ANY_ORDER or (permutes and any(map(edges_dim, (result, call.arguments[0].node)))):
        layout = Layout.UNKNOWN
    for operand in operands:
        if not is_in_order(operand):
            layout = max(layout, Layout.UNKNOWN if operand.dim() > len(result.shape) else Layout.EDGES_FIRST)
    if layout is Layout.UNKNOWN or (layout and edges_dim(result)):
        return Layout.UNKNOWN
    has_order = sum(size > 1 for size in result.shape) > 1
    return Layout.EDGES_FIRST if has_order and (layout or permutes) else Layout.IN_ORDER
