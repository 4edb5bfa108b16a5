"""Build nodes by torch's rules of broadcasting and type promotion."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from fusedgnn.program.expr import COMPARISONS
from fusedgnn.program.limits import MAX_OPERATIONS
from fusedgnn.tape.form import ENDS, Node, Shape, TraceError, node

# Any other number is an operand, so that changing it compiles nothing.
_COMPILED_IN = {number.hex() for number in (0.0, 1.0, -1.0, 2.0, 0.5, math.inf, -math.inf)}
_KEEP_INTEGERS = ("add", "sub", "mul", "neg", "square", "pow", "max", "min", "abs", "relu", "floor", "detach", "where")
#: Operations that take sizes, of which the recorder puts first the one that counts nodes or edges.
SIZED = ("view", "reshape", "expand", "broadcast_to", "new_zeros", "new_ones", "new_full")
_SELECTING = COMPARISONS | {"where", "max", "min"}


class _Rules(threading.local):
    strict = False  # as in `Describer`
    autocast: torch.dtype | None = None


rules = _Rules()


class Given(NamedTuple):
    """A real tensor that an operation takes, before it is known whether its rows are edges."""

    slot: int
    shape: Shape
    dtype: torch.dtype
    rows: tuple[str, ...]  # the domains that have as many items as it has rows
    later: tuple[tuple[int, str], ...] = ()  # the same for its other dimensions
    at: int = 0  # the dimension of the real tensor that `shape` has first

    def over(self, domain: str) -> Node:
        if domain == "param" and self.at:
            raise TraceError("a tensor whose rows are not its first dimension is neither per edge nor per node")
        if domain == "param" and -1 in self.shape:
            raise TraceError("a tensor with a row for each edge or node is used as a weight")
        whole = node("input", (), self.slot, self.shape[domain != "param" :], domain, self.dtype)
        whole = whole.then("front", self.at) if self.at else whole
        return looped(*(whole.then("half", domain=half) for half in ("edge", "row"))) if domain == "looped" else whole

    def rows_at(self, dim: int) -> tuple[str, ...]:
        return tuple(domain for at, domain in self.later if at == dim) if dim else self.rows

    def by(self, dim: int) -> Given:
        """With that dimension first."""
        shape = (self.shape[dim], *self.shape[:dim], *self.shape[dim + 1 :])
        return Given(self.slot, shape, self.dtype, self.rows_at(dim), (), dim)


def among(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Node]:
    """The nodes that a call is given."""
    values = (*args, *kwargs.values())
    return [n for v in values for n in ([v] if isinstance(v, Node) else among(v, {}) if type(v) is tuple else ())]


def moved(each: Node, dim: int) -> Node:
    """The tensor that has the node's edges or nodes as dimension `dim`. See `placement.py`."""
    return each.then("moved", dim) if dim else each


def unmoved(each: Node) -> Node:
    return each.args[0] if each.op == "moved" else each


def edges_dim(each: Any, otherwise: int = 0) -> int:
    return otherwise if not isinstance(each, Node) else each.attr if each.op == "moved" else 0


def looped(edges: Node, targets: Node) -> Node:
    """A row for each edge, and then one for each target. See `loops.py`."""
    if home(edges) != "edge" or (targets.domain, targets.shape) != ("row", edges.shape):
        raise TraceError("this has no fused form for edges that are followed by a row for each node")
    return edges.but(op="looped", args=(edges, targets), attr=None, domain="looped")


def full_shape(each: Node, counts: dict[str, int]) -> Shape:
    at = edges_dim(each)
    return (*each.shape[:at], counts[counted(each)], *each.shape[at:])


def stored(slot: int, like: Node) -> Node:
    """What stands for a node once its tensor is an input."""
    at, domain = edges_dim(like), "edge" if like.domain in ENDS else like.domain
    shape = like.shape if domain == "param" else (-1, *like.shape)
    return moved(Given(slot, shape, like.dtype, (), (), at).over(domain), at)


def add_synonyms(table: dict[str, Any], **synonyms: str) -> None:
    table.update({synonym: table[name] for name, others in synonyms.items() for synonym in others.split()})


def number(value: float) -> Node:
    if isinstance(value, float):  # text keeps -0.0 apart from 0.0, and makes NaN equal to itself
        op = "const" if value.hex() in _COMPILED_IN else "number"
        return node(op, (), value.hex(), (), "param", torch.get_default_dtype())
    return node("const", (), int(value), (), "param", torch.bool if isinstance(value, bool) else torch.int64)


def value_of(constant: Node) -> float:
    return float.fromhex(constant.attr) if isinstance(constant.attr, str) else constant.attr


def filled(value: float, shape: Shape, domain: str, dtype: torch.dtype) -> Node:
    return node("expand", (number(torch.tensor(value, dtype=dtype, device="cpu").item()),), None, shape, domain, dtype)


def counted(like: Node) -> str:
    """The domain whose count is the node's number of rows."""
    return "target" if like.domain == "row" else home(like)


def home(like: Node) -> str:
    """The domain of a new tensor with the node's rows."""
    return like.domain if like.domain in ("row", "looped") else "edge"


def in_full(each: Node) -> Node:
    """The node with a row for each edge, if it depends on one end alone."""
    if each.op == "moved":
        return moved(in_full(each.args[0]), each.attr)
    return each.then("expand", domain="edge") if each.domain in ENDS else each


def factors_of(like: Node, seed: Node, rate: float) -> Node:
    """What a kernel's dropout multiplies such a value by."""
    ones = filled(1, like.shape, "edge", like.dtype)
    return moved(ones.but(op="dropout", args=(ones, seed, number(float(rate))), attr=None), edges_dim(like))


def check_pieces(name: str, count: int) -> None:
    if count > MAX_OPERATIONS:
        raise TraceError(f"{name} of {count} pieces; the limit is {MAX_OPERATIONS}")


def join(nodes: Sequence[Node]) -> str:
    domains = {each.domain for each in nodes} - {"param"}
    if len(domains) > 1 and "row" in domains:
        raise TraceError("a value per node meets a value per edge")
    return "edge" if len(domains) > 1 else next(iter(domains), "param")


def lift(value: Any, like: Node) -> Node:
    """A number or a real tensor as a node that broadcasts against `like`."""
    if isinstance(value, Node):
        return value
    if isinstance(value, (bool, int, float)):
        return number(value)
    if not isinstance(value, Given):
        raise TraceError(f"a {type(value).__name__} is used as a number or a tensor")
    extra = len(value.shape) - len(like.shape)
    if extra <= 0 or like.domain == "param":
        return value.over("param")
    if extra > 1 and rules.strict:
        raise TraceError(f"a tensor of shape {list(value.shape)} puts new dimensions before the edges")
    if value.shape[0] == 1 and (extra == 1 or not (like.shape or counted(like) in value.rows)):
        return value.over("param").then("reshape", shape=value.shape[1:])
    if counted(like) in value.rows:
        return value.over("row" if like.domain == "row" else "edge")
    if like.shape or rules.strict:
        raise TraceError(f"a tensor of shape {list(value.shape)} does not broadcast against {like}")
    return value.over("param")


def broadcast(name: str, nodes: Sequence[Node]) -> Shape:
    rank = max(len(each.shape) for each in nodes)
    shape = [1] * rank
    for each in nodes:
        fits = each.domain == "param" or len(each.shape) == rank or not (each.shape or rules.strict)
        for at, size in enumerate(each.shape, rank - len(each.shape)):
            fits = fits and (size == 1 or shape[at] in (1, size))
            shape[at] = shape[at] if size == 1 else size
        if not fits:
            raise TraceError(f"{name}: shapes {' and '.join(map(str, nodes))} do not broadcast")
    return tuple(shape)


def _weakness(each: Node) -> int:
    """Tensors without dimensions, and then numbers, decide a type only if they are of a higher kind."""
    return 2 if each.op in ("const", "number") else int((each.op, each.domain, each.shape) == ("input", "param", ()))


def common_dtype(nodes: Sequence[Node]) -> torch.dtype:
    def precedence(each: Node) -> tuple[bool, bool, int]:
        return each.floating, each.integral, -_weakness(each)

    highest = max(map(precedence, nodes))
    return reduce(torch.promote_types, [each.dtype for each in nodes if precedence(each) == highest])


def _promoted(each: Node, dtype: torch.dtype, rounds: bool) -> Node:
    """An argument as torch hands it to a kernel of that type. Arithmetic on half types keeps a number's digits."""
    if each.op in ("const", "number"):
        value = value_of(each)
        if not dtype.is_floating_point:
            return each
        return number(torch.tensor(value, dtype=dtype, device="cpu").item() if rounds else float(value))
    if _weakness(each) and each.floating:
        return cast(each, dtype if rounds else torch.promote_types(dtype, torch.float32))
    return cast(each, dtype) if each.integral and dtype.is_floating_point else each


def call(name: str, *values: Any) -> Node:
    """An element-wise function of `program.functions.FUNCTIONS`."""
    traced = [value for value in values if isinstance(value, Node)]
    if not traced:
        raise TraceError(f"{name} with only its last argument traced")
    like = max(traced, key=lambda each: -1 if each.domain == "param" else len(each.shape))
    args = [lift(value, like) for value in values]
    first = int(name == "where")  # the condition takes no part in promotion
    dtype = common_dtype(args[first:])
    if not (dtype.is_floating_point or name in _KEEP_INTEGERS or name in COMPARISONS):
        dtype = torch.get_default_dtype()
    if dtype is torch.bool and name in ("add", "sub", "neg", "square", "pow"):
        raise TraceError(f"{name} of masks")
    args[first:] = [_promoted(arg, dtype, name in _SELECTING) for arg in args[first:]]
    return node(
        name, tuple(args), None, broadcast(name, args), join(args), torch.bool if name in COMPARISONS else dtype
    )


def add(first: Any, second: Any) -> Node:
    return call("add", first, second)


def sub(first: Any, second: Any) -> Node:
    return call("sub", first, second)


def mul(first: Any, second: Any) -> Node:
    return call("mul", first, second)


def div(first: Any, second: Any) -> Node:
    return call("div", first, second)


def where(condition: Any, if_true: Any, if_false: Any) -> Node:
    return call("where", condition, if_true, if_false)


def detach(each: Node) -> Node:
    return call("detach", each) if each.floating else each


def as_floating(each: Node) -> Node:
    return each if each.floating else cast(each, torch.get_default_dtype())


def cast(each: Node, dtype: torch.dtype) -> Node:
    """Within a kernel arithmetic stays in the accumulation type, so there this only sets the type of the result."""
    if dtype is each.dtype:
        return each
    if each.op in ("moved", "looped"):
        return each.but(args=tuple(cast(arg, dtype) for arg in each.args), dtype=dtype)
    if dtype is torch.bool:
        return call("ne", each, 0)
    if dtype.is_complex or (each.floating and not dtype.is_floating_point):
        raise TraceError(f"conversion to {dtype}")
    return each.then("cast", dtype=dtype)


def converted(each: Node, dtype: torch.dtype) -> Node:
    """A cast that the code asks for."""
    if dtype.itemsize < 4 and dtype not in (each.dtype, torch.bool) and each.dtype is not torch.bool:
        raise TraceError(f"rounding to {dtype}, since a kernel keeps full precision to the end")
    return rounded(each, dtype)


def rounded(each: Node, dtype: torch.dtype) -> Node:
    """A kernel has one type of arithmetic, so torch rounds float64 to float32, between two kernels."""
    if each.op in ("moved", "looped") and dtype is not each.dtype:
        return each.but(args=tuple(rounded(arg, dtype) for arg in each.args), dtype=dtype)
    narrows = each.dtype is torch.float64 and dtype.is_floating_point and dtype is not torch.float64
    return each.then("narrowed", dtype=dtype) if narrows else cast(each, dtype)


def autocast(result: Node) -> Node:
    """A product in the type that torch would give it."""
    lowered = rules.autocast if result.floating and result.dtype is not torch.float64 else None
    return cast(result, lowered or result.dtype)


def item_dim(each: Node, dim: int, name: str, extra: int = 0) -> int:
    """The position within an item of a dimension of the whole tensor."""
    rank = len(each.shape) + 1 + extra
    if not -rank <= dim < rank:
        raise TraceError(f"{name}: {each} has no dimension {dim}")
    if dim % rank == 0:
        raise TraceError(f"{name} along dimension 0 mixes edges")
    return dim % rank - 1


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def reshape(each: Node, shape: Sequence[int]) -> Node:
    if math.prod(shape) != math.prod(each.shape) or min(shape, default=0) < 0:
        raise TraceError(f"reshaping the items of {each} to {list(shape)} mixes edges")
    if each.op == "looped":
        return looped(*(reshape(half, shape) for half in each.args))
    each = each.args[0] if each.op == "reshape" and (shape or each.domain != "param") else each
    return each if tuple(shape) == each.shape else each.then("reshape", shape=tuple(shape))


def permute(each: Node, order: Sequence[int]) -> Node:
    if sorted(order) != list(range(len(each.shape))):
        raise TraceError(f"permute: {each} cannot take that order")
    if each.op == "looped":
        return looped(*(permute(half, order) for half in each.args))
    return each.then("permute", tuple(order), shape=tuple(each.shape[i] for i in order))


def pick(each: Node, dim: int, positions: Sequence[int]) -> Node:
    """Some positions along a dimension, in any order. Evenly rising ones are kept as a range, which torch can view."""
    if not positions:
        raise TraceError("an empty slice")
    if not isinstance(positions, range) or positions.step < 0 or len(positions) == 1:
        even = range(positions[0], positions[-1] + 1, max(positions[1] - positions[0], 1) if positions[1:] else 1)
        positions = even if tuple(even) == tuple(positions) else tuple(positions)
    shape = resized(each.shape, dim, len(positions))
    if each.shape[dim] == 1 or positions == range(each.shape[dim]):
        return expand(each, shape)
    return each.then("slice", (dim, positions), shape=shape)


def narrow(each: Node, dim: int, start: int, length: int) -> Node:
    return pick(each, dim, range(start, start + length))


def positions(count: int) -> Node:
    """0, 1, 2 and so on, for a kernel to tell where in an item it is."""
    if count > 1 << 24:
        raise TraceError(f"{count} positions are more than float32 can tell apart")
    return node("positions", (), None, (count,), "param", torch.float32)


def expand(each: Node, shape: Sequence[int], domain: str | None = None) -> Node:
    wider = each.then("expand", shape=tuple(shape), domain=domain or each.domain)
    if broadcast("expand", [each, wider]) != wider.shape:
        raise TraceError(f"expand: {each} cannot become {wider}")
    return each if (wider.shape, wider.domain) == (each.shape, each.domain) else wider


def concatenate(parts: Sequence[Node], dim: int) -> Node:
    pieces: list[Node] = []
    for part in parts:
        if len(part.shape) != len(parts[0].shape) or resized(part.shape, dim, 0) != resized(parts[0].shape, dim, 0):
            raise TraceError(f"cat: {parts[0]} does not fit {part}")
        pieces += part.args if (part.op, part.attr) == ("cat", dim) else [part]
        check_pieces("cat", len(pieces))
    dtype, shape = common_dtype(pieces), resized(parts[0].shape, dim, sum(piece.shape[dim] for piece in pieces))
    args = tuple(cast(piece, dtype) for piece in pieces)
    return node("cat", args, dim, shape, join(pieces), dtype) if len(args) > 1 else args[0]


def fold(kind: str, each: Node, dims: Sequence[int], keepdim: bool) -> Node:
    """Reduce over dimensions of the item. "argmax" is where the maximum first stands, and "first_max" its value."""
    shape = tuple(1 if i in dims else n for i, n in enumerate(each.shape))
    dtype = torch.int64 if not each.floating and kind in ("sum", "prod") else each.dtype
    dtype = torch.float32 if kind in ("argmax", "argmin") else dtype
    folded = each.then("fold", (kind, tuple(sorted(dims))), shape=shape, dtype=dtype)
    return folded if keepdim else reshape(folded, [n for i, n in enumerate(shape) if i not in dims])


def linear(each: Node, weight: Node, bias: Node | None = None) -> Node:
    """`each @ weight.T + bias`."""
    args = (each, weight) if bias is None else (each, weight, bias)
    if len(weight.shape) != 2 or each.shape[-1:] != weight.shape[1:] or (bias and bias.shape != weight.shape[:1]):
        raise TraceError(f"linear: {each} does not fit a weight of shape {weight}")
    if not each.floating or (rules.strict and not rules.autocast and len({arg.dtype for arg in args}) > 1):
        raise TraceError("linear of integers, or of tensors of different types")
    return node("linear", args, None, (*each.shape[:-1], weight.shape[0]), each.domain, common_dtype(args))


def aggregate(reducer: str, each: Node) -> Node:
    """A value per target, from the values of its edges; with "none", those values."""
    if each.domain == "row":
        raise TraceError("a value per node is aggregated again")
    if reducer == "none":
        return in_full(each)
    if not each.floating and reducer not in ("max", "min"):
        each = (
            as_floating(each) if reducer == "mean" else each if each.dtype is torch.int32 else cast(each, torch.int64)
        )
    return each.then("aggregate", reducer, domain="row")
