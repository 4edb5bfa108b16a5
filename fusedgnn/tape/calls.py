"""A torch call is described in plain values, and the description is looked up as a node.

`Describer` is itself traced under torch.compile, so it keeps to plain classes, lists and integers.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.ops.table import apply

IN_PLACE_OPERATORS = ("add", "sub", "mul", "truediv", "div", "pow", "and", "or", "xor", "mod", "floordiv", "matmul")
TAKE_ANY_NUMBER = (
    *(prefix + name for prefix in ("", "r") for name in ("add", "sub", "mul", "truediv")),
    *("div", "lt", "le", "gt", "ge", "fg.call"),
)
_AS_THEY_ARE = (type(None), type(...), str, torch.dtype)


def operation_name(name: str) -> tuple[str, bool]:
    """A function's or an operator's key in `OPERATIONS`, and whether it works in place."""
    if name.startswith("__"):
        name = name[2:-2]
        if name[0] == "i" and (name[1:] in IN_PLACE_OPERATORS or name.endswith("shift")):
            return name[1:], True
        return name, name in ("setitem", "set")
    return (name[:-1], True) if name.endswith("_") else (name, False)


def packed(name: str, results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Several results, in the type that torch gives them."""
    return getattr(torch.return_types, name)(results) if name in ("max", "min") else results


class Describer:
    """The calls of one tape.

    Args:
        counts: The number of items in each domain.
        strict: Broadcast exactly as torch does, and allow edges that are not the first dimension. Otherwise one number
            per edge goes with any shape.
    """

    def __init__(self, counts: dict[str, int], device: torch.device, strict: bool) -> None:
        self.counts, self.device, self.strict = counts, device, strict
        self.inputs: list[torch.Tensor] = []

    def describe_call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], in_place: bool) -> tuple[Any, ...]:
        """The argument of `node_of`. It does not depend on the size of the graph."""
        if name == "new_full" and len(args) == 3:
            args, kwargs = args[:2], {**kwargs, "fill_value": args[2]}
        if name in nodes.SIZED:
            sizes = args[1:] or [kwargs.get("shape", kwargs.get("size"))]
            sizes = list((sizes[0] or [None]) if isinstance(sizes[0], (tuple, list)) else sizes)
            kwargs = {key: value for key, value in kwargs.items() if key not in ("shape", "size")}
            if self.strict and (at := self._counting(args[0], sizes)):
                sizes, kwargs["edges_at"] = [sizes[at], *sizes[:at], *sizes[at + 1 :]], at
            args = [args[0], ("any",) if sizes[0] == -1 else self.domains_with(sizes[0]), *sizes[1:]]
        elif name == "squeeze" and self.strict and len(args) + len(kwargs) == 1 and self.domains_with(1):
            raise TraceError("squeeze removes the dimension of a lone edge or node")
        elif name == "cross" and len(args) < 3 and kwargs.get("dim") is None and self.domains_with(3):
            raise TraceError("cross without a dim, over three edges or nodes")
        elif name == "batch_norm" and kwargs.get("training") and self.counts["edge"] < 2:
            raise TraceError("batch_norm over fewer than two edges")
        elif name == "to":
            self._check_devices([*args[1:], *kwargs.values()])
        options = tuple([(key, self.describe(value)) for key, value in kwargs.items() if key != "inplace"])
        autocast = torch.get_autocast_dtype(self.device.type) if torch.is_autocast_enabled(self.device.type) else None
        described = tuple([self.describe(arg) for arg in args])
        return name, described, options, in_place, self.strict, autocast, torch.get_default_dtype()

    def _counting(self, tensor: Any, sizes: list[Any]) -> int:
        """Which of the sizes counts edges or nodes. The operation checks that this guess mixes none."""
        places = [nodes.edges_dim(self.describe(tensor)), *range(len(sizes))]
        return next((i for i in places if i < len(sizes) and (sizes[i] == -1 or self.domains_with(sizes[i]))), 0)

    def domains_with(self, count: Any) -> tuple[str, ...]:
        return tuple([domain for domain, items in self.counts.items() if items == count])

    def describe(self, value: Any) -> Any:
        """Equal descriptions are of arguments that act alike, which 1, 1.0 and True do not."""
        if isinstance(value, torch.Tensor):
            return self.describe_tensor(value)
        if isinstance(value, _AS_THEY_ARE):
            return value
        if isinstance(value, (tuple, list)):
            return ("tuple" if isinstance(value, tuple) else "list", *[self.describe(each) for each in value])
        if isinstance(value, slice):
            return "slice", self.describe(value.start), self.describe(value.stop), self.describe(value.step)
        if isinstance(value, (bool, torch.device)):
            return ("bool", value) if isinstance(value, bool) else str(value)
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else ("float", str(float(value)))
        raise TraceError(f"a {type(value).__name__} is used as a number or a tensor")

    def describe_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.layout is not torch.strided or tensor.is_complex() or tensor.is_nested:
            raise TraceError(f"a {tensor.dtype} tensor in layout {tensor.layout} cannot be an operand")
        if tensor.device != self.device:
            if tensor.dim() > 0:
                raise TraceError(f"a tensor is on {tensor.device}, but the graph is on {self.device}")
            tensor = tensor.to(self.device)
        shape = tuple(tensor.shape)
        described = "tensor", self.slot_of(tensor), shape, tensor.dtype, self.domains_with(shape[0]) if shape else ()
        if self.strict and any(map(self.domains_with, shape[1:])):
            return *described, tuple((i, each) for i in range(1, len(shape)) for each in self.domains_with(shape[i]))
        return described

    def slot_of(self, tensor: torch.Tensor) -> int:
        self.inputs.append(tensor)
        return len(self.inputs) - 1

    def _check_devices(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, (str, torch.device)) or type(value) is int:
                device = torch.device(value)
                if device.type != self.device.type or device.index not in (None, self.device.index):
                    raise TraceError(f"a move to {device}")


#: Nodes that compiled code refers to by position, since it can hold only plain values.
PINNED: list[Node] = []


def _argument(described: Any, name: str) -> Any:
    match described:
        case ("list", *items) if name == "getitem":
            return [_argument(item, name) for item in items]
        case ("tuple" | "list", *items):
            return tuple(_argument(item, name) for item in items)
        case ("slice", *bounds):
            return slice(*(_argument(bound, name) for bound in bounds))
        case ("tensor", *fields):
            return nodes.Given(*fields)
        case ("pinned", position):
            return PINNED[position]
        case (kind, value):
            return float(value) if kind == "float" else value
    return described


@lru_cache(maxsize=16384)
def node_of(call: tuple[Any, ...]) -> Any:
    """The node or nodes that a described call gives."""
    name, described, options, in_place, nodes.rules.strict, nodes.rules.autocast, _ = call
    try:
        args = [_argument(each, name) for each in described]
        result = apply(name, args, {key: _argument(each, name) for key, each in options})
    except (TypeError, AttributeError, IndexError, ArithmeticError, StopIteration) as error:
        raise TraceError(f"{name} has no fused form for these arguments ({error})") from error
    finally:
        nodes.rules.strict, nodes.rules.autocast = False, None
    if not in_place:
        return result
    if (result.shape, nodes.edges_dim(result)) != (args[0].shape, nodes.edges_dim(args[0])):
        raise TraceError(f"{name} in place would change the shape of {args[0]}")
    if args[0].dtype.itemsize < min(result.dtype.itemsize, 4) and not args[0].floating:
        raise TraceError(f"{name} in place would wrap around in {args[0].dtype}")
    return nodes.rounded(result, args[0].dtype)
