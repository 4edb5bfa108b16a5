"""TorchScript's operators as the public calls that the watcher knows. Any other runs as it is, on real tensors."""

import operator
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from inspect import isbuiltin, ismethoddescriptor
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedgnn import compat
from fusedgnn.capture import stack
from fusedgnn.capture.lazy import Lazy, found, mapped, of_same_form

_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_ANY_TYPE = re.compile(r"\b(t|t\d|tVal|Any\w*|__torch__)\b")
_READ_ONLY_THE_FORM = ("dtype", "layout", "device", "is_cpu", "is_cuda", "is_sparse", "is_sparse_csr", "is_nested")
_FACTS: dict[str, Callable[..., Any]] = {
    "size": lambda x, dim=None: list(x.shape) if dim is None else x.size(dim),
    **{name: getattr(Tensor, name) for name in ("dim", "numel", "is_floating_point", "is_complex")},
    "len": lambda x: x.size(0),
}


def _along(x: Tensor, dim: int, key: Any) -> Tensor:
    return x[(*[slice(None)] * range(x.dim())[dim], key)]


def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return _along(x, dim, slice(start or None, None if end == (1 << 63) - 1 else end, None if step == 1 else step))


def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    if not indices or any(each is not None and each.dim() == 0 for each in indices):  # Python would give a view
        return NotImplemented
    return x[tuple(slice(None) if each is None else each for each in indices)]


def _einsum(equation: str, tensors: list[Tensor]) -> Any:
    """Python's may choose another order for more than two."""
    return torch.einsum(equation, *tensors) if len(tensors) < 3 or found(Lazy, tensors) else NotImplemented


#: Each takes the operator's arguments. A TypeError or `NotImplemented` leaves the call to the operator.
_RESPELT: dict[str, Callable[..., Any]] = {
    **{name: getattr(functional, name) for name in ("silu", "mish", "elu", "leaky_relu", "hardtanh", "relu6")},
    **{"slice": _slice, "select": _along, "index": _index, "einsum": _einsum},
    **dict.fromkeys(("split", "split_with_sizes"), Tensor.split),
    "unflatten": Tensor.unflatten,
    "tensordot": lambda a, b, *dims: torch.tensordot(a, b, dims),
    "norm": lambda x, p=2, dim=None, keepdim=False: x.norm(2 if p is None else p, dim or None, keepdim),
    "frobenius_norm": lambda x, dim, keepdim=False: x.norm(2, dim or None, keepdim),
    "embedding": lambda weight, indices: functional.embedding(indices, weight),
    "layer_norm": lambda *args, cudnn_enable=True, **kwargs: functional.layer_norm(*args, **kwargs),
    "batch_norm": lambda *args: functional.batch_norm(*[args[i] for i in (0, 3, 4, 1, 2, 5, 6, 7)]),
}
#: An operator would be given a copy of the list or dict.
ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **{"len": len, "__getitem__": operator.getitem, "__contains__": operator.contains, "Delete": operator.delitem},
    **{"list": list, "dict": dict, "add": operator.add, "add_": operator.iadd, "mul": operator.mul},
    **{name: getattr(list, name) for name in ("extend", "insert", "reverse")},
    **{"get": dict.get, "update": dict.update, "setdefault": dict.setdefault, "keys": list},
    **{name: operator.methodcaller(name) for name in ("copy", "clear")},
    "values": lambda items: list(items.values()),
    "items": lambda items: list(items.items()),
    "pop": lambda items, *args: items.pop(*args),
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "append": lambda items, item: operator.iadd(items, [item]),
    "_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
}


def function_of(schema: Any) -> Callable[..., Any] | None:
    """It takes all of the operator's arguments in order, as TorchScript has them. None if Python cannot call it."""
    home, _, name = schema.name.partition("::")
    op = getattr(getattr(getattr(torch.ops, home), name, None), schema.overload_name or "default", None)
    given, results = ([str(each.type) for each in part] for part in (schema.arguments, schema.returns))
    changed = [each.type.kind() for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if op is None or {*changed} - {"TensorType"} or _ANY_TYPE.search(" ".join(given + results)) or "..." in str(schema):
        return None
    keywords = [each.name for each in schema.arguments if each.kwarg_only]
    if home in ("aten", "prim"):
        if name in _FACTS and given[0] == "Tensor":
            return _FACTS[name]
        if name in _READ_ONLY_THE_FORM or not any("Tensor" in each for each in given + results):
            return partial(_unseen, op, keywords)
    exact = partial(_on_real_tensors, op, keywords, f"TorchScript's {schema.name} has no fused form")
    is_tensor_work = home == "aten" and results and {*results} <= {"Tensor", "List[Tensor]"}
    if not is_tensor_work or (public := _public(name, schema.arguments)) is None:
        return exact
    forms = [(each.name, each.kwarg_only, each.has_default_value(), each.default_value) for each in schema.arguments]
    return partial(_spelt, public, exact, forms, results == ["List[Tensor]"])


def _public(name: str, arguments: list[Any]) -> Callable[..., Any] | None:
    """Only native bindings are sure to take an operator's arguments."""
    if name in _RESPELT or name.startswith("_") != name.startswith("__") or name in ("tensor", "as_tensor"):
        return _RESPELT.get(name)
    is_method = arguments and arguments[0].name == "self" and str(arguments[0].type) == "Tensor"
    if is_method and ismethoddescriptor(method := getattr(Tensor, name, None)):
        return method
    homes = [(torch, name), (functional, name), (torch.linalg, name.removeprefix("linalg_"))]
    return next((each for home, key in homes if isbuiltin(each := vars(home).get(key))), None)


def _spelt(public: Any, exact: Any, forms: list[Any], gives_a_list: bool, *values: Any) -> Any:
    args, kwargs = [], {}
    for (name, is_keyword, has_default, default), value in zip(forms, values, strict=True):
        if has_default and type(value) is type(default) and value == default:
            continue
        if name == "pin_memory" and not value:
            continue
        if name == "layout" and value == 0 and getattr(values[0], "layout", torch.strided) is torch.strided:
            continue
        if type(value) is int and name in ("dtype", "memory_format"):
            value = _dtype(value) if name == "dtype" else _MEMORY_FORMATS[value]
        if has_default or is_keyword:
            kwargs[name] = value
        else:
            args.append(value)
    result = NotImplemented
    with suppress(TypeError, ValueError):
        result = public(*args, **kwargs)
    return exact(*values) if result is NotImplemented else list(result) if gives_a_list else result


def _called(op: Any, keywords: list[str], *values: Any) -> Any:
    count = len(values) - len(keywords)
    return op(*values[:count], **dict(zip(keywords, values[count:], strict=True)))


def _unseen(op: Any, keywords: list[str], *values: Any) -> Any:
    """Numbers keep TorchScript's rules: integers wrap around, and a division by zero is infinite."""
    with compat.without_function_modes():
        return _called(op, keywords, *mapped(Lazy, of_same_form, values))


def _on_real_tensors(op: Any, keywords: list[str], reason: str, *values: Any) -> Any:
    if watcher := stack.active():
        return watcher.untracked(partial(_called, op, keywords), values, {}, reason)
    return _called(op, keywords, *values)


@cache
def _dtype(code: int) -> torch.dtype:
    with compat.without_function_modes():
        return torch.ops.aten.empty.memory_format([0], dtype=code, device="meta").dtype
