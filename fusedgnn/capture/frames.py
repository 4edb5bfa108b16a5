"""Keep Dynamo from compiling this library's glue, which may be on the stack of anybody's compiled code."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function, callees: FrameAction = FrameAction.SKIP) -> Function:
    """Dynamo starts no compilation at its frames, or within them. It may still follow a call from traced code."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))
    return function


def passed_through(function: Function) -> Function:
    """The same, but what it calls is compiled as it would be without it."""
    return never_compiled(function, FrameAction.DEFAULT)
