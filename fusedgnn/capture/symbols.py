"""The front end for a function given to `propagate` under torch.compile or a `torch.func` transform.

Neither can follow lazy tensors, so the function gets plain objects. The tape is built outside the compiler's trace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from fusedgnn import compat
from fusedgnn.capture import hooks
from fusedgnn.capture.compiled import Exported
from fusedgnn.capture.lazy import spelling
from fusedgnn.program.limits import MAX_TRACED
from fusedgnn.tape.calls import IN_PLACE_OPERATORS, PINNED, TAKE_ANY_NUMBER, Describer, node_of, operation_name, packed
from fusedgnn.tape.form import TraceError
from fusedgnn.tape.ops.shapes import VIEWS
from fusedgnn.tape.ops.table import CONVERSIONS, OPERATIONS, is_random

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul")
_OPERATORS = (
    *(prefix + name for prefix in ("", "r") for name in _ARITHMETIC),
    *(f"i{name}" for name in IN_PLACE_OPERATORS),
    *("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "invert", "getitem", "setitem", "mod", "floordiv"),
    *("pos", "xor"),
)
_positions: dict[Any, int] = {}


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    return spelling(function)


@torch.compiler.assume_constant_result
def _pinned(call: tuple[Any, ...]) -> Any:
    """For each result its position, shape, domain and type; or the reason why there is none."""
    try:
        result = node_of(call)
    except TraceError as error:
        return str(error)
    nodes = result if type(result) is tuple else (result,)
    for node in nodes:
        if node not in _positions:
            PINNED.append(node)
            _positions[node] = len(PINNED) - 1 - PINNED[::-1].index(node)  # another thread may have added one since
    return type(result) is tuple, tuple((_positions[node], node.shape, node.domain, node.dtype) for node in nodes)


@cache
def _check_traced_functions() -> None:
    def checked(apply: Any, function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(each, "value_type", None) is Symbol for each in (*args, *kwargs.values())):
            raise TraceError("an autograd.Function of a traced value has no fused form under torch.compile")
        return apply(function, translator, args, kwargs)

    compat.wrap_traced_functions(checked)


@torch.compiler.assume_constant_result
def _refuse_functions() -> None:
    _check_traced_functions()


class Symbols(Describer):
    def __init__(self, counts: dict[str, int], device: torch.device) -> None:
        super().__init__(counts, device, False)
        self.differentiates, self.calls = torch.is_grad_enabled(), 0

    def run(self, function: Callable[..., Any], argument: Any) -> Any:
        """An autograd.Function finds no tensor among symbols, so it would silently lose its `backward`."""
        if torch.compiler.is_compiling():
            _refuse_functions()
            return function(argument)
        with hooks.installed():
            return function(argument)

    def call(self, spelled: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        if spelled in (hooks.FUNCTION, "custom_function_call"):
            raise TraceError("an autograd.Function of a traced value has no fused form under a torch.func transform")
        (name, in_place), first = operation_name(spelled), args[0] if args else None
        if name in ("to", "type_as") and isinstance(first, torch.Tensor):  # it reads only the type and the device
            like = next(iter([each for each in (*args, *kwargs.values()) if isinstance(each, Symbol)]))
            return first.to(self.device, like.dtype)
        if torch.is_grad_enabled() != self.differentiates:
            raise TraceError(f"{name} under no_grad, in an autograd.Function or in a checkpoint; use detach()")
        in_place = in_place or bool(kwargs.get("inplace"))
        if in_place and (not isinstance(first, Symbol) or first.aliased):
            raise TraceError(f"{name} in place, on a closed-over tensor or on a value that has views")
        self.calls += 1
        if self.calls > MAX_TRACED:
            raise TraceError(f"the function runs too many operations; the limit is {MAX_TRACED}")
        if name == "dropout" and isinstance(first, Symbol) and is_random(*args, **kwargs):
            mask = function(torch.ones(first.shape, dtype=first.dtype, device=self.device), *args[1:], **kwargs)
            return self.call("mul_" if in_place else "mul", None, (first, mask), {})
        if name in TAKE_ANY_NUMBER:
            args = [self._free(arg) for arg in args]
        found = _pinned(self.describe_call(name, args, kwargs, in_place))
        if isinstance(found, str):
            raise TraceError(found)
        several, results = found
        if isinstance(first, Symbol) and (in_place or (name in CONVERSIONS and results[0][0] == first.position)):
            first.position, first.item, first.domain, first.dtype = results[0]
            return first
        if name in VIEWS and isinstance(first, Symbol):
            first.aliased = True
        symbols = tuple([Symbol(self, result, name in VIEWS and isinstance(first, Symbol)) for result in results])
        return packed(name, symbols) if several else symbols[0]

    def _free(self, value: Any) -> Any:
        """A number that varies from call to call as a tensor, so that it compiles nothing."""
        if isinstance(value, bool) or not isinstance(value, (int, float)) or has_static_value(value):
            return value
        return torch.full((), value, dtype=torch.int64 if isinstance(value, int) else None, device=self.device)

    def domains_with(self, count: Any) -> tuple[str, ...]:
        if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
            return super().domains_with(count)
        return tuple([domain for domain, items in self.counts.items() if Exported().are_equal(items, count)])

    def describe(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            if value.recorder is not self:
                raise TraceError("a value from another call is used")
            return "pinned", value.position
        is_number = isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) and not isinstance(value, bool)
        return super().describe(guard_scalar(value) if is_number else value)

    def describe_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Compiled code is specialised on the sizes of items, but not on how many there are."""
        kind, slot, shape, dtype, rows = super().describe_tensor(tensor)
        varies = len(rows) > 0 and not has_static_value(shape[0])
        sizes = [-1 if i == 0 and varies else guard_scalar(size) for i, size in enumerate(shape)]
        return kind, slot, tuple(sizes), dtype, rows


class Symbol:
    """Behaves as a tensor of shape [edges, ...]."""

    def __init__(self, recorder: Symbols, pinned: tuple[Any, ...], aliased: bool) -> None:
        self.recorder, self.device, self.aliased = recorder, recorder.device, aliased
        self.position, self.item, self.domain, self.dtype = pinned

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.recorder.counts["target" if self.domain == "row" else "edge"], *self.item])

    @property
    def ndim(self) -> int:
        return 1 + len(self.item)

    @property
    def mT(self) -> Any:
        return self.recorder.call("mT", None, (self,), {})

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if operation_name(name)[0] not in OPERATIONS:
            raise TraceError(f"{name} has no fused form")
        spelled = "where_self" if name == "where" else name
        return lambda *args, **kwargs: self.recorder.call(spelled, None, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        flat = [each for value in given for each in (value if isinstance(value, (tuple, list)) else [value])]
        symbols = [each for each in flat if isinstance(each, Symbol)]
        return symbols[0].recorder.call(_name_of(function), function, args, kwargs or {})

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TraceError("a branch on a traced value, or its conversion to a Python or NumPy value, cannot be fused")

    __bool__ = __float__ = __int__ = __iter__ = __array__ = _refuse
    __hash__ = object.__hash__
    __array_ufunc__ = None  # a NumPy number on the left then leaves the operation to this class


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: args[0].recorder.call(name, None, args, {})


hooks.LAZY_TYPES.add(Symbol)
for _name in _OPERATORS:
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__"))
