"""Migrate accelerated models that were pickled whole in version 1, where a module's class did the watching."""

from importlib import import_module
from typing import Any

from fusedgnn.capture.options import OPTIONS, Options

_WATCH = "_fusedgnn_watch"
_loading: dict[type, tuple[int, Any]] = {}  # how many objects of a class are half loaded, and its own `__setstate__`


class _Detach:
    """Its place is taken when the module is migrated."""


def refuse_scripting() -> None:
    """The same."""


class Watch:
    """It is loaded before its module's state is set, but is not told the module. So it takes over that one step."""

    def __init__(self, cls: Any, options: Options, only_in_training: bool = False) -> None:
        self.options = options
        count, own = _loading.get(cls, (0, vars(cls).get("__setstate__")))
        _loading[cls] = count + 1, own
        if count:
            return

        def set_state(module: Any, state: Any) -> None:
            (own.__get__(module) if own else super(cls, module).__setstate__)(state)  # type: ignore[misc]
            if type(module) is cls and (watch := vars(module).pop(_WATCH, None)):
                vars(module).pop("__prepare_scriptable__", None)
                vars(module)[OPTIONS] = watch.options
                import_module("fusedgnn.nn.convert").attach_entries(module)
                if left := _loading.pop(cls)[0] - 1:
                    _loading[cls] = left, own
                else:
                    setattr(cls, "__setstate__", own) if own else delattr(cls, "__setstate__")

        cls.__setstate__ = set_state
