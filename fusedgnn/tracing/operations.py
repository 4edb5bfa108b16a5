"""torch's functions and methods, by name, over nodes. Each takes torch's own arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusedgnn.program.functions import UNARY
from fusedgnn.tracing import linear, nodes, shapes
from fusedgnn.tracing.nodes import Node, TraceError, call, cast, item_dim


def _typed_as(input: Any, result: Node) -> Node:
    """For the operations whose other arguments take no part in type promotion."""
    return result if input.dtype in (None, result.dtype) else cast(result, input.dtype)


def _unary(name: str) -> Callable[..., Node]:
    return lambda input: call(name, input)


def _binary(name: str, swap: bool = False) -> Callable[..., Node]:
    return lambda input, other: call(name, other, input) if swap else call(name, input, other)


def _scaled(name: str, swap: bool = False) -> Callable[..., Node]:
    def operation(input: Any, other: Any, *, alpha: float = 1) -> Node:
        first, second = (other, input) if swap else (input, other)
        return call(name, first, second if alpha == 1 else second * alpha)

    return operation


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise TraceError("div with a rounding mode")
    return call("div", input, other)


def _pow(input: Any, exponent: Any) -> Node:
    if isinstance(exponent, (int, float)):
        input = nodes.as_floating(input) if isinstance(exponent, float) else input
        for value, name in ((2, "square"), (0.5, "sqrt"), (-0.5, "rsqrt"), (-1, "reciprocal")):
            if exponent == value:
                return call(name, input)
        if exponent == 1:
            return input * exponent
        if exponent == 3:
            return input * input * input
    return call("pow", input, exponent)


def _logical(name: str) -> Callable[..., Node]:
    def operation(input: Any, other: Any) -> Node:
        result = call(name, input, other)
        if any(arg.dtype is not torch.bool for arg in result.args):
            raise TraceError("a bitwise operation on numbers")
        return result

    return operation


def _invert(input: Node) -> Node:
    return _logical("eq")(input, False)


def _clamp(input: Node, min: Any = None, max: Any = None) -> Node:
    # A NaN passes through, and a value at a bound keeps its gradient.
    if min is not None:
        input = call("where", call("lt", input, min), min, input)
    return input if max is None else call("where", call("lt", max, input), max, input)


def _hardtanh(input: Node, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    return call("where", call("le", input, min_val), min_val, call("where", call("le", max_val, input), max_val, input))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return call("gelu", input)
    return input * 0.5 * (call("tanh", (input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _prelu(input: Node, weight: torch.Tensor) -> Node:
    return linear.autocast(call("leaky_relu", input, weight.reshape([-1] + [1] * (len(input.shape) - 1))))


def _logaddexp(input: Any, other: Any) -> Node:
    peak = call("detach", call("max", input, other))
    peak = call("where", call("eq", call("abs", peak), math.inf), 0, peak)
    return peak + call("log", call("exp", call("sub", input, peak)) + call("exp", call("sub", other, peak)))


def _dims(input: Node, dim: Any, name: str) -> list[int]:
    if dim is None or (isinstance(dim, (tuple, list)) and not dim):
        raise TraceError(f"{name} over all dimensions mixes edges; give dim")
    return [item_dim(input, d, name) for d in (dim if isinstance(dim, (tuple, list)) else [dim])]


def _folding(kind: str) -> Callable[..., Node]:
    def operation(input: Node, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Node:
        dims = _dims(input, dim if axis is None else axis, kind)
        if kind != "mean":
            return nodes.fold(kind, input, dims, keepdim)
        return nodes.fold("sum", input, dims, keepdim) / math.prod([input.shape[d] for d in dims])

    return operation


_sum, _mean = _folding("sum"), _folding("mean")


def _extreme(name: str) -> Callable[..., Node]:
    def operation(input: Any, other: Any = None, keepdim: bool = False, *, dim: Any = None) -> Node:
        if not isinstance(other, (Node, torch.Tensor)):
            raise TraceError(f"{name} with indices or over all edges; use a{name}(dim)")
        return call(name, input, other)

    return operation


def _norm(
    input: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None, dtype: None = None
) -> Node:
    dims = _dims(input, dim, "norm")
    if out is not None or dtype is not None or p not in (None, "fro", 1, 2, math.inf):
        raise TraceError(f"norm with p={p}, out or dtype")
    if p in (1, math.inf):
        return nodes.fold("sum" if p == 1 else "max", call("abs", input), dims, keepdim)
    return call("root_of_squares", nodes.fold("sum", input * input, dims, keepdim))


def _vector_norm(x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Node:
    if isinstance(dim, (tuple, list)) and len(dim) > 1 and ord is not None:
        raise TraceError("a norm of a given order over several dimensions")
    return _norm(x, ord, dim, keepdim)


def _normalize(input: Node, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Node:
    return input / _clamp(_norm(input, p, dim, True, out), eps)


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Node:
    both = call("mul", x1, x2)
    first, second = [nodes.expand(arg, both.shape, None if arg.domain != "param" else "edge") for arg in both.args]
    return _sum(both, dim) / (_clamp(_norm(first, 2, dim), eps) * _clamp(_norm(second, 2, dim), eps))


def _softmax(input: Node, dim: int, _stacklevel: int = 3, dtype: None = None) -> Node:
    if dtype is not None or dim is None or not isinstance(_stacklevel, int):
        raise TraceError("softmax needs a dim and no dtype")
    weight = call("exp", input - call("detach", _folding("max")(input, dim, True)))
    return weight / _sum(weight, dim, True)


def _layer_norm(input: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Node:
    dims = list(range(-len(normalized_shape), 0))
    if tuple(normalized_shape) != input.shape[len(input.shape) - len(dims) :]:
        raise TraceError(f"layer_norm over {list(normalized_shape)} does not fit {nodes.describe(input)}")
    centred = input - _mean(input, dims, True)
    result = centred * call("rsqrt", _mean(centred * centred, dims, True) + eps)
    result = result if weight is None else result * weight
    return _typed_as(input, result if bias is None else result + bias)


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
    if training or len(input.shape) != 1:
        raise TraceError("batch_norm takes statistics over all edges, or has more than one feature dimension")
    gain = (running_var + eps).rsqrt()
    result = (input - running_mean) * (gain if weight is None else gain * weight)
    return _typed_as(input, result if bias is None else result + bias)


def _dropout(input: Node, p: float = 0.5, training: bool = True) -> Node:
    if not 0 <= p <= 1:
        raise TraceError(f"dropout probability must be between 0 and 1, not {p}")
    if training and p > 0 and input.domain == "row":
        raise TraceError("dropout of a value per node")
    return nodes.dropout(input, p) if training and p > 0 else input


def _to(input: Node, *args: Any, **kwargs: Any) -> Node:
    if kwargs.get("copy") or [flag for flag in args if isinstance(flag, bool)][1:] == [True]:
        raise TraceError("to with copy=True; use clone")
    for value in (*args, *kwargs.values()):
        if isinstance(value, (Node, torch.Tensor, torch.dtype)):
            dtype = value if isinstance(value, torch.dtype) else value.dtype or torch.get_default_dtype()
            if dtype.itemsize < 4 and dtype not in (input.dtype, torch.bool) and input.dtype is not torch.bool:
                raise TraceError(f"rounding to {dtype}, since a kernel keeps full precision to the end")
            input = cast(input, dtype)
        if isinstance(value, (str, torch.device, torch.Tensor)):
            device = value.device if isinstance(value, torch.Tensor) else torch.device(value)
            if device.type != input.trace.device.type:
                raise TraceError(f"a move to {device}")
    return input


def _full_like(input: Node, fill_value: float, *, dtype: torch.dtype | None = None) -> Node:
    filled = nodes.expand(
        input.trace.number(float(fill_value)), input.shape, "row" if input.domain == "row" else "edge"
    )
    filled.dtype = dtype or input.dtype
    if not filled.floating and fill_value not in (0, 1):
        raise TraceError("full_like of an integer type")
    return filled


def _embedding(
    input: Node, weight: torch.Tensor, padding_idx: Any = None, max_norm: Any = None, *rest: Any, **options: Any
) -> Node:
    if (
        padding_idx is not None
        or max_norm is not None
        or any(rest[1:])
        or options.get("sparse")
        or options.get("scale_grad_by_freq")
    ):
        raise TraceError("embedding with padding_idx, max_norm, scale_grad_by_freq or sparse")
    return nodes.lookup(weight, input)


def _index_select(input: Any, dim: int, index: Any) -> Node:
    if isinstance(input, Node) or dim % input.dim() != 0:
        raise TraceError("index_select other than of a tensor's rows")
    return nodes.lookup(input, index)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in UNARY},
    **{name: _binary(name) for name in ("mul", "lt", "le", "eq", "ne")},
    **shapes.OPERATIONS,
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "rsub": _scaled("sub", swap=True),
    "div": _div,
    "rdiv": _binary("div", swap=True),
    "pow": _pow,
    "rpow": _binary("pow", swap=True),
    "gt": _binary("lt", swap=True),
    "ge": _binary("le", swap=True),
    "maximum": _binary("max"),
    "minimum": _binary("min"),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "and": _logical("mul"),
    "or": _logical("max"),
    "invert": _invert,
    "logaddexp": _logaddexp,
    "detach": _unary("detach"),
    "floor": _unary("floor"),
    "sign": lambda input: cast(call("lt", 0, input), input.dtype or torch.get_default_dtype()) - call("lt", input, 0),
    "isnan": lambda input: call("ne", input, input),
    "where": lambda condition, input, other: call("where", condition, input, other),
    "where_self": lambda input, condition, other: call("where", condition, input, other),
    "masked_fill": lambda input, mask, value: _typed_as(input, call("where", mask, value, input)),
    "lerp": lambda input, end, weight: call("add", input, call("sub", end, input) * weight),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "hardtanh": _hardtanh,
    "relu6": lambda input: _hardtanh(input, 0.0, 6.0),
    "leaky_relu": lambda input, negative_slope=0.01: call("leaky_relu", input, negative_slope),
    "elu": lambda input, alpha=1.0: call("elu", input, alpha),
    "selu": lambda input: call("elu", input, 1.6732632423543772) * 1.0507009873554805,
    "softplus": lambda input, beta=1.0, threshold=20.0: call("softplus", input, beta, threshold),
    "softsign": lambda input: input / (call("abs", input) + 1),
    "mish": lambda input: input * call("tanh", call("softplus", input, 1.0, 40.0)),
    "gelu": _gelu,
    "prelu": _prelu,
    "sum": _sum,
    "mean": _mean,
    "prod": _folding("prod"),
    "amax": _folding("max"),
    "amin": _folding("min"),
    "norm": _norm,
    "linalg_norm": _vector_norm,
    "linalg_vector_norm": _vector_norm,
    "linalg_vecdot": lambda x, y, dim=-1: linear.autocast(_sum(call("mul", x, y), dim)),
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "linear": lambda input, weight, bias=None: linear.linear(input, weight, bias),
    "matmul": lambda input, other: linear.matmul(input, other),
    "rmatmul": lambda input, other: linear.matmul(other, input),
    "embedding": _embedding,
    "index_select": _index_select,
    "to": _to,
    "float": lambda input: cast(input, torch.float32),
    "double": lambda input: cast(input, torch.float64),
    "bool": lambda input: cast(input, torch.bool),
    "clone": lambda input: input,
    "zeros_like": lambda input, **options: _full_like(input, 0.0, **options),
    "ones_like": lambda input, **options: _full_like(input, 1.0, **options),
    "full_like": _full_like,
}
_SYNONYMS = {
    "add": "radd",
    "mul": "rmul multiply",
    "sub": "subtract",
    "div": "truediv true_divide divide",
    "rdiv": "rtruediv",
    "neg": "negative",
    "abs": "absolute",
    "clamp": "clip",
    "sigmoid": "special_expit",
    "logsigmoid": "log_sigmoid",
    "matmul": "mm bmm",
    "to": "type_as",
    "and": "logical_and",
    "or": "logical_or",
    "invert": "logical_not",
}
OPERATIONS.update({synonym: OPERATIONS[name] for name, others in _SYNONYMS.items() for synonym in others.split()})
