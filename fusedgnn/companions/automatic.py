"""Accelerating every model of a script at its first call, for `fusedgnn run`."""

import sys
import traceback
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn import Module

from fusedgnn import compat
from fusedgnn.backends import log
from fusedgnn.capture import stack
from fusedgnn.capture.options import OPTIONS
from fusedgnn.companions import switch
from fusedgnn.nn import accelerate, watching

_seen: WeakValueDictionary[int, Module] = WeakValueDictionary()
_accelerated: dict[str, None] = {}  # the models' classes, in order
_MOST_NAMES = 5


def accelerate_all() -> None:
    """Until `disable`. A global hook would come too late for the first call, and would keep layers from fusing."""
    switch.enable()
    stock = Module.__call__

    @compat.passed_through
    def call(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and id(self) not in _seen:
            _meet(self)
        return stock(self, *args, **kwargs)

    switch.replace(Module, __call__=call)
    switch.inherit(accelerate_all)


@compat.never_compiled
def _meet(module: Module) -> None:
    if stack.active() is not None or compat.is_jit_tracing():
        return
    model = _owner(module)
    _seen.update({id(part): part for part in model.modules()})
    if OPTIONS in vars(model) or all(type(part).__module__.startswith("torch.nn.") for part in model.modules()):
        return
    options = watching.options_within(model)
    # A method that has begun within a checkpoint must run the same way the second time.
    is_too_late = model is not module and compat.autograd_context()[0] is not None
    for each in model.children() if is_too_late else [model]:
        watching.stop_listening(accelerate(each, prefer=options.prefer, exact_dropout=options.exact_dropout))
    _accelerated[type(model).__name__] = None


def _owner(module: Module) -> Module:
    """The outermost module that holds this one and is running a method, as in `model.encode(x)`."""
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe(1)))):
        is_method = frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__"
        owner = log.self_in(frame) if is_method else None
        if isinstance(owner, Module) and any(part is module for part in owner.modules()):
            return owner
    return module


def summary() -> str:
    def listed(names: list[str]) -> str:
        return ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")

    models = f"accelerated {listed(list(_accelerated)) or 'no model'}"
    if not log.FUSED:
        return f"{models}; nothing was fused"
    kinds = listed([f"{name} {count:,}" for name, count in log.FUSED.most_common()])
    total = log.FUSED.total()
    return f"{models}; fused {total:,} operation{'' if total == 1 else 's'} ({kinds})"
