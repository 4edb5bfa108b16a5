"""Recognise a `message` that is the source's row, perhaps times one weight per edge. Such a layer needs no recording.

The method is tried once, on probes, with no globals and no `self` to reach. If it gets through, it can have no effect
and cannot depend on anything but which of its arguments are None, so it need not run again.
"""

from __future__ import annotations

from functools import lru_cache
from inspect import CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

_ROWS, _COLUMN, _VECTOR = "[edges, width]", "[edges, 1]", "[edges]"
_UNUSUAL = CO_VARARGS | CO_VARKEYWORDS | CO_GENERATOR
_WEIGHTS: dict[tuple[int, ...], str] = {(): _VECTOR, (1,): _COLUMN}


class _Probe:
    """A product of those arguments, with the rows first. Any other use of it is an error."""

    __slots__ = ("_factors", "_form")

    def __init__(self, form: str, *factors: str) -> None:
        self._form, self._factors = form, factors

    def _as_column(self, fits: bool) -> _Probe:
        if not fits or self._form not in (_COLUMN, _VECTOR):
            raise TypeError
        return _Probe(_COLUMN, *self._factors)

    def view(self, *shape: Any) -> _Probe:
        return self._as_column(shape in ((-1, 1), ((-1, 1),), ([-1, 1],)))

    reshape = view

    def unsqueeze(self, dim: int) -> _Probe:
        return self._as_column(self._form == _VECTOR and dim in (1, -1))

    def __getitem__(self, key: Any) -> _Probe:
        return self._as_column(self._form == _VECTOR and key in ((slice(None), None), (..., None)))

    def __mul__(self, other: _Probe) -> _Probe:
        rows, column = (self, other) if self._form == _ROWS else (other, self)
        if (rows._form, column._form) != (_ROWS, _COLUMN):
            raise TypeError
        return _Probe(_ROWS, *rows._factors, *column._factors)

    __bool__ = __eq__ = __imul__ = __repr__ = None  # type: ignore[assignment]


def factors_of(message: Any, data: dict[str, Any]) -> tuple[str, ...]:
    """The names of its arguments for the rows and for any weight; none if it is no such product."""
    if type(message) is not FunctionType:
        return ()
    code, forms = message.__code__, list[str | None]()
    for name in code.co_varnames[1 : code.co_argcount]:
        if name[-2:] == "_j" and name[:-2] in data:
            forms.append(None if data[name[:-2]] is None else _ROWS)
        elif name in data and data[name] is None:
            forms.append(None)
        elif type(data.get(name)) in (Tensor, Parameter) and data[name].dim() and data[name].shape[1:] in _WEIGHTS:
            forms.append(_WEIGHTS[data[name].shape[1:]])
        else:
            return ()
    return _tried(code, tuple(forms))


@lru_cache(maxsize=1024)
def _tried(code: CodeType, forms: tuple[str | None, ...]) -> tuple[str, ...]:
    if code.co_freevars or code.co_exceptiontable or code.co_flags & _UNUSUAL:
        return ()
    probes = [form and _Probe(form, name) for name, form in zip(code.co_varnames[1:], forms, strict=False)]
    try:
        result = FunctionType(code, {"__builtins__": {}})(_Probe(""), *probes)
    except Exception:
        return ()
    return result._factors if type(result) is _Probe and result._form == _ROWS and len(result._factors) < 3 else ()
