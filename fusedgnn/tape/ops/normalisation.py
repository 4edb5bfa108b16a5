"""torch's layers that normalise features, or have a parameter for each channel."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import Given, add, call, cast, mul, sub
from fusedgnn.tape.ops.reductions import mean


def _affine(input: Node, normalised: Node, weight: Any, bias: Any) -> Node:
    scaled = normalised if weight is None else mul(normalised, weight)
    return cast(scaled if bias is None else add(scaled, bias), input.dtype)


def _layer_norm(input: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Node:
    dims = tuple(range(-len(normalized_shape), 0))
    if normalized_shape != input.shape[-len(dims) :] or Node in (type(weight), type(bias)):
        raise TraceError(f"layer_norm over {list(normalized_shape)} does not fit {input}")
    centred = sub(input, mean(input, dims, True))
    return _affine(input, mul(centred, call("rsqrt", add(mean(mul(centred, centred), dims, True), eps))), weight, bias)


def _rms_norm(input: Node, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Node:
    dims = tuple(range(-len(normalized_shape), 0))
    if (
        normalized_shape != input.shape[-len(dims) :]
        or type(weight) is Node
        or (eps is None and input.dtype.itemsize < 4)
    ):
        raise TraceError(f"rms_norm over {list(normalized_shape)} does not fit {input}, or needs an eps in its type")
    squares = add(mean(mul(input, input), dims, True), torch.finfo(input.dtype).eps if eps is None else eps)
    return _affine(input, mul(input, call("rsqrt", squares)), weight, None)


def moments(input: Node) -> tuple[Node, Node]:
    """The variance and the mean over all edges."""

    def mean_of(value: Node) -> Node:
        ones = nodes.filled(1, (1,), "edge", value.dtype)
        return call("div", *(each.then("total", domain="param") for each in (value, ones)))

    if input.domain == "row" or not input.floating or len(input.shape) != 1:
        raise TraceError("batch_norm of values per node, of integers, or with more than one feature dimension")
    centre = mean_of(input := cast(input, torch.promote_types(input.dtype, torch.float32)))
    return mean_of(call("square", sub(nodes.in_full(input), centre))), centre


def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    if len(input.shape) != 1 or (training and running_mean is not None):
        raise TraceError("batch_norm updates running statistics, or has more than one feature dimension")
    variance, centre = moments(input) if training else (running_var.over("param"), running_mean)
    gain = call("rsqrt", add(variance, eps))
    centred = sub(nodes.in_full(input) if training else input, centre)
    return _affine(input, centred, gain if weight is None else mul(gain, weight), bias)


def _per_channel(parameter: Given, like: Node) -> Node:
    shape = [math.prod(parameter.shape), *[1] * len(like.shape[1:])]
    return nodes.reshape(parameter.over("param"), shape[: len(like.shape)])


def _group_norm(input: Node, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Node:
    if input.shape[0] % num_groups or math.prod(input.shape) == num_groups:
        raise TraceError(f"group_norm: {input} does not make {num_groups} groups of several values")
    grouped = nodes.reshape(input, (num_groups, math.prod(input.shape) // num_groups))
    normalised = nodes.reshape(_layer_norm(grouped, grouped.shape[1:], eps=eps), input.shape)
    return _affine(input, normalised, weight and _per_channel(weight, input), bias and _per_channel(bias, input))


OPERATIONS: dict[str, Callable[..., Node]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "prelu": lambda input, weight: nodes.autocast(call("leaky_relu", input, _per_channel(weight, input))),
}
