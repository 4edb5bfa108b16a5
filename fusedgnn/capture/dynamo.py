"""The two places in Dynamo that have no public hook. They are wrapped only in a process that compiles something.

One is the entry to a compiled function, which can neither take lazy tensors nor be watched. The other is a graph on its
way to any back end. Neither wrapper does anything for code that is not accelerated.
"""

import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fusedgnn import compat
from fusedgnn.capture import stack

#: Is given a graph of accelerated code, and returns it with its regions fused.
graph_pass: Callable[[Any], Any] = lambda graph: graph  # noqa: E731
#: The code of the functions through which accelerated code is called.
ENTRIES: set[Any] = set()
_MARK = "_fusedgnn_fuses"


@torch.compiler.assume_constant_result
@compat.never_compiled
def fuse_this_graph() -> None:
    """Called by accelerated code while Dynamo traces it. An exported graph stays as it is."""
    if (output := compat.graph_being_traced()) is not None:
        intercept()
        setattr(output, _MARK, True)


@torch.compiler.assume_constant_result
def intercept_while_tracing() -> None:
    intercept()


@cache
@compat.never_compiled
def intercept() -> None:
    def on_entry(enter: Callable[[Any], Any], callback: Any) -> Any:
        if callback is not None and (watcher := stack.active()) and watcher.recorder.regime.is_eager:
            watcher.suspend("a compiled function is called")
        return enter(callback)

    def on_graph(compile: Callable[..., Any], output: Any, graph: Any, *args: Any) -> Any:
        # After a graph break, the rest of an accelerated method is compiled as frames of its own.
        is_ours = hasattr(output, _MARK) or any(frame.f_code in ENTRIES for frame, _ in traceback.walk_stack(None))
        exports = output.export or torch.compiler.is_exporting()
        return compile(output, graph_pass(graph) if is_ours and not exports else graph, *args)

    compat.wrap_in_dynamo(on_entry, on_graph)
