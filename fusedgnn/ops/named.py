"""The operations that have a name and a prebuilt kernel."""

import math
from collections.abc import Collection
from typing import Any

import torch

from fusedgnn.graph import Graph
from fusedgnn.ops.dropout import check_rate, mask
from fusedgnn.ops.run import Scalar, check_choice, check_graph, check_tensor, run, run_in_order, signature
from fusedgnn.program import catalogue
from fusedgnn.program.functions import REDUCERS


def spmm(graph: Graph, x: torch.Tensor, weight: torch.Tensor | None = None, reduce: str = "sum") -> torch.Tensor:
    """Reduce `weight[e] * x[source of e]` over each target's edges. A target with no edges gets zeros.

    Args:
        x: [sources, width], [*batch, sources, width] or [sources].
        weight: [edges] or [edges, 1]. The default is the graph's own, if it came from a sparse matrix, else 1.
        reduce: "sum", "mean", "max" or "min". Tied extremes share their gradient evenly.
    """
    unweighted = weight is None and type(graph) is Graph and graph.weight is None
    if unweighted and type(x) is torch.Tensor and x.dim() == 2 and reduce in REDUCERS:  # `run` checks the rest
        return run_in_order(signature(catalogue.spmm, reduce, False), graph, [x])[0]
    check_graph(graph)
    check_tensor("x", x, graph)
    check_choice("reduce", reduce, REDUCERS)
    if x.dim() == 0:
        raise ValueError("x must have a row for each source node, but is a scalar")
    if x.dim() == 1:
        return spmm(graph, x[:, None], weight, reduce)[:, 0]
    weight = edge_weight(graph, weight, x.dtype)
    return run_batched(signature(catalogue.spmm, reduce, weight is not None), graph, x, {"weight": weight})


def edge_weight(graph: Graph, weight: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    """One weight per edge, or None. A sparse matrix's values take the features' type unless they are being learned."""
    if weight is None:
        weight = graph.weight
        if weight is None:
            return None
        if not weight.requires_grad and not weight.is_complex():
            weight = weight.to(dtype)
    check_tensor("weight", weight, graph)
    return weight[:, 0] if weight.dim() == 2 and weight.shape[1] == 1 else weight


def run_batched(
    program: Any, graph: Graph, x: torch.Tensor, others: dict[str, Any], private: Collection[str] = ()
) -> torch.Tensor:
    """Run a program that treats the columns of `x` alike. A batch goes side by side, so the edges are read once."""
    if x.dim() == 2:
        return run(program, graph, {"x": x, **others}, private=private)[0]
    (out,) = run(program, graph, {"x": x.movedim(-2, 0).flatten(1), **others}, private=private)
    return out.view(graph.num_targets, *x.shape[:-2], x.shape[-1]).movedim(0, -2).contiguous()


def sddmm(graph: Graph, source: torch.Tensor, target: torch.Tensor, op: str = "dot") -> torch.Tensor:
    """For each edge, `op(source[its source], target[its target])`.

    Args:
        source: [sources, *heads, width], or [sources] for one value per node.
        target: [targets, ...], with the same trailing shape.
        op: "dot" gives [edges, *heads]; "add", "sub" and "mul" keep the whole trailing shape.
    """
    check_graph(graph)
    check_choice("op", op, catalogue.SDDMM_OPS)
    check_tensor("source", source, graph)
    check_tensor("target", target, graph)
    item = source.shape[1:]
    if item != target.shape[1:] or source.dim() == 0 or target.dim() == 0:
        raise ValueError(f"source {list(source.shape)} and target {list(target.shape)} must differ only in their rows")
    heads, width = (math.prod(item[:-1]), math.prod(item[-1:])) if op == "dot" else (1, math.prod(item))
    tensors = {"source": source.reshape(len(source), heads, width), "target": target.reshape(len(target), heads, width)}
    (out,) = run(signature(catalogue.sddmm, op), graph, tensors)
    return out.view(graph.num_edges, *(item[:-1] if op == "dot" else item))


def edge_softmax(graph: Graph, scores: torch.Tensor) -> torch.Tensor:
    """The softmax of `scores`, [edges, *heads], over each target's edges. Scores that are all -inf give zeros."""
    check_graph(graph)
    check_tensor("scores", scores, graph)
    if scores.dim() == 0:
        raise ValueError("scores must have a row for each edge, but is a scalar")
    flat = scores.reshape(len(scores), math.prod(scores.shape[1:]))
    return run(signature(catalogue.edge_softmax), graph, {"scores": flat})[0].view(scores.shape)


def attention(
    graph: Graph,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout: float = 0.0,
    *,
    scale: float | None = None,
) -> torch.Tensor:
    """Scaled dot-product attention of each target over its sources. A target with no edges gets zeros.

    Args:
        query: [targets, heads, width]. All three may leave out the heads.
        key: [sources, heads, width].
        value: [sources, heads, any width].
        dropout: The probability of dropping each edge's weight in each head. Pass 0 when evaluating.
            The mask is the one that torch's dropout draws for a tensor of [edges, heads].
        scale: Of the scores; the default is 1 / sqrt(width).
    """
    check_graph(graph)
    tensors: dict[str, Any] = {"query": query, "key": key, "value": value}
    for name, tensor in tensors.items():
        check_tensor(name, tensor, graph)
        if tensor.dim() not in (2, 3) or tensor.dim() != query.dim():
            raise ValueError(f"{name} must have shape [nodes, heads, width], not {list(tensor.shape)}")
    if isinstance(scale, torch.Tensor):
        raise ValueError("scale must be a number; to learn one, multiply the query by it")
    if query.dim() == 2:
        return attention(graph, query[:, None], key[:, None], value[:, None], dropout, scale=scale)[:, 0]
    tensors["scale"] = Scalar(max(query.shape[2], 1) ** -0.5 if scale is None else scale)
    check_rate(dropout)
    if dropout > 0:
        dtype = torch.promote_types(query.dtype, key.dtype)
        tensors["mask"] = mask(dropout, (graph.num_edges, query.shape[1]), dtype, graph.device)
    return run(signature(catalogue.attention, "mask" if dropout > 0 else ""), graph, tensors, private=("mask",))[0]
