"""The operations. Each is written twice: with fusedgnn, and as PyG's gather and scatter, which is also its formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedgnn as fg
from fusedgnn.bench import checks, peers
from fusedgnn.bench.case import FLOAT_BYTES, HEADS, OURS, Case, Rival, Spec, Step
from fusedgnn.bench.workload import Csr, Workload
from fusedgnn.graph import cache

Function = Callable[..., Tensor]
_MLP_HIDDEN = 32
_CSR_BYTES_PER_EDGE = 72  # the matrix, its transpose, and the sorts that build them


@dataclass(frozen=True)
class Operation:
    """Functions take their graph, then the inputs by name.

    Attributes:
        inputs: For each, what it has a row for ("node", "edge" or "param") and the rest of its shape.
        output: Likewise.
        edge_tensors: How many tensors of edges x width the formula holds at once: forward, and with backward.
        flops: For each edge and column, forward.
        on_csr: Peers that work on a CSR matrix: given it and any constant input, each returns its function.
        constant: The inputs that get no gradient.
        scale: Of the random inputs, chosen so that no sigmoid saturates.
    """

    inputs: dict[str, tuple[str, tuple[int, ...]]]
    output: tuple[str, tuple[int, ...]]
    fused: Function
    formula: Function
    edge_tensors: tuple[float, float]
    flops: int | None = None
    on_csr: dict[str, Callable[..., Function]] = field(default_factory=dict)
    constant: tuple[str, ...] = ()
    scale: float = 1.0
    kinked: bool = False
    heads: int = 1


def _at(x: Tensor, nodes: Tensor) -> Tensor:
    return x.index_select(0, nodes)


def _pyg(name: str, *arguments: Any, **options: Any) -> Tensor:
    """Imported late, since SpMM must run on a GPU machine that has only torch."""
    return getattr(import_module("torch_geometric.utils"), name)(*arguments, **options)


def _scatter(messages: Tensor, index: Tensor, nodes: int, reduce: str = "sum") -> Tensor:
    if reduce != "sum":
        return _pyg("scatter", messages, index[1], 0, nodes, reduce)
    targets = index[1].view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    return messages.new_zeros(nodes, *messages.shape[1:]).scatter_add_(0, targets, messages)  # as PyG sums


def _spmm(spec: Spec) -> Operation:
    def fused(graph: fg.Graph, x: Tensor, weight: Tensor | None = None) -> Tensor:
        return fg.spmm(graph, x, weight, spec.reduce)

    def formula(index: Tensor, nodes: int, x: Tensor, weight: Tensor | None = None) -> Tensor:
        messages = _at(x, index[0]) if weight is None else weight[:, None] * _at(x, index[0])
        return _scatter(messages, index, nodes, spec.reduce)

    def on_csr(peer: str, csr: Csr, weight: Tensor | None = None) -> Function:
        return peers.spmm(peer, spec, csr, weight)

    row, extreme = ("node", (spec.width,)), spec.reduce in ("max", "min")
    names = ("torch-reduce", "torch-sparse") if extreme else (*peers.TORCH_PRODUCTS, "torch-sparse", "scipy")
    return Operation(
        {"x": row, **({"weight": ("edge", ())} if spec.weighted else {})},
        row,
        fused,
        formula,
        (1 + spec.weighted, (6.5 if extreme else 1) + spec.weighted),
        flops=2,
        on_csr={name: partial(on_csr, name) for name in names},
        constant=("weight",),
        kinked=extreme,
    )


def _sddmm(spec: Spec) -> Operation:
    def formula(index: Tensor, nodes: int, source: Tensor, target: Tensor) -> Tensor:
        return (_at(source, index[0]) * _at(target, index[1])).sum(-1)

    def on_csr(product: peers.Product, csr: Csr) -> Function:
        return lambda source, target: peers.SampledDots.apply(product, csr, target, source)

    row = ("node", (spec.width,))
    products = list(peers.TORCH_PRODUCTS.items())[: 1 + spec.backward]  # the forward pass has no product
    routes = {name: partial(on_csr, product) for name, product in products}
    return Operation({"source": row, "target": row}, ("edge", ()), fg.sddmm, formula, (3, 4), 2, {**routes})


def _softmax(spec: Spec) -> Operation:
    def formula(index: Tensor, nodes: int, scores: Tensor) -> Tensor:
        return _pyg("softmax", scores, index[1], num_nodes=nodes)

    def on_csr(csr: Csr) -> Function:
        return partial(lambda offsets, scores: _pyg("softmax", scores, ptr=offsets), csr.offsets.long())

    row = ("edge", (spec.width,))
    return Operation(
        {"scores": row}, row, fg.edge_softmax, formula, (5, 9), None, {"pyg-csr": on_csr}, heads=spec.width
    )


def _sigmoid(spec: Spec) -> Operation:
    def fused(graph: fg.Graph, x: Tensor, y: Tensor) -> Tensor:
        return fg.fusedmm(graph, x, y, vop="mul", rop="sum", sop="sigmoid", mop="mul", aop="sum")

    def formula(index: Tensor, nodes: int, x: Tensor, y: Tensor) -> Tensor:
        y_j = _at(y, index[0])
        return _scatter((_at(x, index[1]) * y_j).sum(-1, keepdim=True).sigmoid() * y_j, index, nodes)

    def on_csr(product: peers.Product, csr: Csr) -> Function:
        return lambda x, y: peers.WeightedSum.apply(
            product, csr, peers.SampledDots.apply(product, csr, x, y).sigmoid(), y
        )

    row = ("node", (spec.width,))
    routes = {name: partial(on_csr, product) for name, product in peers.TORCH_PRODUCTS.items()}
    return Operation({"x": row, "y": row}, row, fused, formula, (3, 5), 4, {**routes}, scale=spec.width**-0.25)


def _force(distance: Tensor) -> Tensor:
    return 1 / (1 + distance * distance)


def _layout(spec: Spec) -> Operation:
    def fused(graph: fg.Graph, x: Tensor, y: Tensor) -> Tensor:
        return fg.fusedmm(graph, x, y, vop="sub", rop="norm", sop=_force, mop="scale", aop="sum")

    def formula(index: Tensor, nodes: int, x: Tensor, y: Tensor) -> Tensor:
        offset = _at(x, index[1]) - _at(y, index[0])
        return _scatter(_force(offset.norm(dim=-1, keepdim=True)) * offset, index, nodes)

    row = ("node", (spec.width,))
    return Operation({"x": row, "y": row}, row, fused, formula, (3, 5), 5, scale=spec.width**-0.5)


def _mlp(spec: Spec) -> Operation:
    def perceptron(first: Tensor, second: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda x, y: F.linear(F.linear(torch.cat([x, y], dim=-1), first).relu(), second)

    def fused(graph: fg.Graph, x: Tensor, y: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return fg.fusedmm(graph, x, y, vop=perceptron(first, second), rop=None, sop="sigmoid", mop="copy", aop="max")

    def formula(index: Tensor, nodes: int, x: Tensor, y: Tensor, first: Tensor, second: Tensor) -> Tensor:
        messages = perceptron(first, second)(_at(x, index[1]), _at(y, index[0])).sigmoid()
        return _scatter(messages, index, nodes, "max")

    row, hidden = ("node", (spec.width,)), _MLP_HIDDEN / spec.width
    weights = {"first": ("param", (_MLP_HIDDEN, 2 * spec.width)), "second": ("param", (spec.width, _MLP_HIDDEN))}
    return Operation(
        {"x": row, "y": row, **weights}, row, fused, formula, (4 + 2 * hidden, 9 + 3 * hidden), kinked=True
    )


def _attention(spec: Spec) -> Operation:
    def formula(index: Tensor, nodes: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = (_at(query, index[1]) * _at(key, index[0])).sum(-1) * query.shape[-1] ** -0.5
        weights = _pyg("softmax", scores, index[1], num_nodes=nodes)
        return _scatter(weights[..., None] * _at(value, index[0]), index, nodes)

    row, scalars = ("node", (HEADS, spec.width // HEADS)), HEADS / spec.width
    inputs = dict.fromkeys(("query", "key", "value"), row)
    return Operation({**inputs}, row, fg.attention, formula, (3 + 5 * scalars, 6 + 8 * scalars), 4, heads=HEADS)


def _gate(k_i: Tensor, q_j: Tensor, v_j: Tensor) -> Tensor:
    return torch.sigmoid(k_i + q_j) * v_j


def _gated(spec: Spec) -> Operation:
    def fused(graph: fg.Graph, **inputs: Tensor) -> Tensor:
        return fg.propagate(graph, _gate, reduce="sum", **inputs)

    def formula(index: Tensor, nodes: int, k: Tensor, q: Tensor, v: Tensor) -> Tensor:
        return _scatter(_gate(_at(k, index[1]), _at(q, index[0]), _at(v, index[0])), index, nodes)

    row = ("node", (spec.width,))
    return Operation({"k": row, "q": row, "v": row}, row, fused, formula, (5, 6))


OPERATIONS = {
    define.__name__[1:]: define for define in (_spmm, _sddmm, _softmax, _sigmoid, _layout, _mlp, _attention, _gated)
}


def _step(function: Function, inputs: dict[str, Tensor], upstream: Tensor | None) -> Step:
    learned = [tensor for tensor in inputs.values() if tensor.requires_grad]

    def step() -> Sequence[Tensor]:
        output = function(**inputs)
        return (output,) if upstream is None else (output.detach(), *torch.autograd.grad(output, learned, upstream))

    return step


def build(spec: Spec, work: Workload) -> Case:
    op = OPERATIONS[spec.op](spec)
    nodes, edges = work.num_nodes, work.num_edges
    random = torch.Generator().manual_seed(0)

    def draw(kind: str, shape: tuple[int, ...]) -> Tensor:
        rows, scale = ((), shape[-1] ** -0.5) if kind == "param" else ((nodes if kind == "node" else edges,), op.scale)
        return torch.empty(*rows, *shape).normal_(std=scale, generator=random).to(work.device)

    def fused(**tensors: Tensor) -> Tensor:
        if spec.new_graphs:
            cache.clear()
        return op.fused(fg.Graph.from_edge_index(work.edge_index, nodes) if spec.new_graphs else work.graph, **tensors)

    kinds = {name: kind for name, (kind, _) in op.inputs.items()}
    inputs = {name: draw(*op.inputs[name]).requires_grad_(spec.backward and name not in op.constant) for name in kinds}
    upstream = draw(*op.output) if spec.backward else None
    result_kinds = [op.output[0], *(kinds[name] for name, tensor in inputs.items() if tensor.requires_grad)]

    def to_csr_order(kind: str, tensor: Tensor) -> Tensor:
        return tensor.detach()[work.csr.order].requires_grad_(tensor.requires_grad) if kind == "edge" else tensor

    def from_csr_order(results: Sequence[Tensor]) -> list[Tensor]:
        return [
            torch.empty_like(tensor).index_copy_(0, work.csr.order, tensor) if kind == "edge" else tensor
            for kind, tensor in zip(result_kinds, results, strict=True)
        ]

    def prepare_on_csr(peer: Callable[..., Function]) -> Step:
        ordered = {name: to_csr_order(kinds[name], tensor) for name, tensor in inputs.items()}
        function = peer(work.csr, **{name: ordered.pop(name) for name in op.constant if name in ordered})
        return _step(function, ordered, None if upstream is None else to_csr_order(op.output[0], upstream))

    def spot_check() -> None:
        tagged = {name: (kinds[name], tensor) for name, tensor in inputs.items()}
        per_edge = op.output[0] == "edge"
        checks.spot_check(fused, op.formula, work.edge_index, nodes, tagged, per_edge=per_edge, kinked=op.kinked)

    output_bytes = FLOAT_BYTES * (nodes if op.output[0] == "node" else edges) * torch.Size(op.output[1]).numel()
    operand_bytes = output_bytes + sum(tensor.nbytes for tensor in inputs.values())
    lean = (3 if spec.backward else 2) * operand_bytes + _CSR_BYTES_PER_EDGE * edges
    unfused = lean + op.edge_tensors[spec.backward] * FLOAT_BYTES * edges * spec.width
    rivals = {OURS: Rival(lambda: _step(fused, inputs, upstream), lean)}
    for name, peer in ({} if spec.new_graphs else op.on_csr).items():
        needs = "torch_sparse" if name == "torch-sparse" else None
        memory = unfused if name == "pyg-csr" else lean
        rivals[name] = Rival(partial(prepare_on_csr, peer), memory, needs, from_csr_order)
    rivals["pyg"] = Rival(lambda: _step(partial(op.formula, work.edge_index, nodes), inputs, upstream), unfused)

    # A product of two learned factors costs two more in the backward pass; with a constant matrix, one more.
    passes = 1 if not spec.backward else 2 if op.constant else 3
    flops = op.flops and op.flops * passes * edges * spec.width
    return Case(rivals, spot_check, op.kinked, op.heads, flops, operand_bytes + 4 * edges + 8 * nodes)
