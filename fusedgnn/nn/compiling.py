"""Fuse the regions of Dynamo's graphs: the "fusedgnn" back end, and accelerated models under any other.

The graph is run under a watcher while AOTAutograd traces it. So it has the same regions as eager code, our derived
gradients apply, and the compiler gets the rest.
"""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import eval_frame
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.misc import SuperVariable
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from fusedgnn.capture import spellings
from fusedgnn.capture.compiled import CompiledWatcher
from fusedgnn.capture.watcher import Options, Watcher, current
from fusedgnn.ops.regions import Regions
from fusedgnn.tape.calls import operation_name

WATCH = "_fusedgnn_watch"  # the attribute of an accelerated module
_MARK = "_fusedgnn_fuses"


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile(model, backend="fusedgnn")`. It takes Inductor's `mode` and `options`."""
    inductor = torch._TorchCompileInductorWrapper(options.get("mode"), options.get("options"), None)
    return inductor(fused(graph), example_inputs)


def fused(module: fx.GraphModule) -> fx.GraphModule:
    """In place, the graph becomes one call that runs its former nodes."""
    graph = module.graph
    if not any(map(_may_gather, graph.nodes)) or any(map(_hides_effects, graph.nodes)):
        return module
    given = [n for n in graph.nodes if n.op == "placeholder" or (n.op == "get_attr" and _is_tensor(module, n))]
    inner = fx.Graph()
    inner.output(inner.graph_copy(graph, {node: inner.placeholder(node.name) for node in given}))
    body = fx.GraphModule(module, inner)

    def run_regions(*inputs: Any) -> Any:
        return _run(body, inputs)

    output = graph.output_node()
    former = [node for node in graph.nodes if node not in given and node is not output]
    with graph.inserting_before(output):
        results = graph.call_function(run_regions, tuple(given))
        items = [graph.call_function(operator.getitem, (results, i)) for i in range(len(output.args[0]))]  # type: ignore[arg-type]
    for item, old in zip(items, output.args[0], strict=True):  # type: ignore[arg-type]
        item.meta.update({key: value for key, value in getattr(old, "meta", {}).items() if key == "example_value"})
    output.args = (tuple(items),)
    for node in reversed(former):
        graph.erase_node(node)
    module.recompile()
    return module


def _hides_effects(node: fx.Node) -> bool:
    """No torch function mode sees `set_`, which is also how Dynamo spells an assignment to `.data`."""
    return node.op == "call_module" or getattr(node.target, "__name__", node.target) == "set_"


def _is_tensor(module: fx.GraphModule, node: fx.Node) -> bool:
    return isinstance(operator.attrgetter(str(node.target))(module), Tensor)


def _may_gather(node: fx.Node) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if not node.op.startswith("call_") or operation_name(str(name))[0] not in spellings.NAMES:
        return False
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("example_value"))
    tensors = [each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    return any(each.dtype in (torch.int64, torch.int32) for each in tensors) and any(
        map(torch.is_floating_point, tensors)
    )


def _run(body: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    if not any(isinstance(each, Tensor) and is_fake(each) for each in inputs):  # a back end that traces nothing
        return Watcher(Regions(Options()), sys._getframe()).run(body, inputs, {})
    interpreter = PropagateUnbackedSymInts(body)
    for node in body.graph.nodes:  # such as a scatter in place, whose result would count as kept
        if not node.users and node.op != "output":
            interpreter.user_to_last_uses.setdefault(node, []).append(node)
    lists = [x for x in inputs if isinstance(x, Tensor) and x.dim() == 2 and x.dtype in (torch.int64, torch.int32)]
    counts = [x.shape[1] for x in lists if torch.fx.experimental.symbolic_shapes.statically_known_true(x.shape[0] == 2)]
    watcher = CompiledWatcher(Regions(Options()), None, counts)

    def replace(tensor: Tensor, stand_in: Tensor) -> None:
        interpreter.env.update({node: stand_in for node, value in interpreter.env.items() if value is tensor})

    watcher.on_replace = replace
    with _as_compiling():
        return watcher.run(interpreter.run, inputs, {})


@contextmanager
def _as_compiling() -> Iterator[None]:
    """Older releases of torch say so only while Dynamo itself traces."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@torch.compiler.assume_constant_result
def fuse_this_graph() -> None:
    """Called by accelerated code while Dynamo traces it. An exported graph stays as it is."""
    if any(
        frame.f_globals.get("__name__") == InstructionTranslator.__module__ for frame, _ in traceback.walk_stack(None)
    ):
        intercept_compiler()
        setattr(InstructionTranslator.current_tx().output, _MARK, True)


@cache
def intercept_compiler() -> None:
    """Torch has no hook for the entry to a compiled function, nor for a graph on its way to any back end."""
    call_user_compiler, callback_from_stance = OutputGraph.call_user_compiler, eval_frame._callback_from_stance

    resolve = SuperVariable._resolved_getattr_and_source

    def resolve_super(*args: Any) -> Any:
        """It reads a class's `__dict__`, so would find a watched method's stand-in in place of the method."""
        found, source = resolve(*args)
        return found.function if hasattr(type(found), "stands_for_a_method") else found, source

    def enter(callback: Any) -> Any:
        while callback is not None and current.watcher and current.watcher.is_eager and not current.watcher.is_paused:
            current.watcher.give_way()
        return callback_from_stance(callback)

    def call(self: Any, graph: fx.GraphModule, *args: Any) -> Any:
        # After a graph break, the rest of an accelerated method is compiled as frames of its own.
        within = any(frame.f_code.co_name == "watched_call" for frame, _ in traceback.walk_stack(None))
        # Dynamo takes a child's `forward` from its class, where it is not watched.
        used = any(isinstance(each, torch.nn.Module) and WATCH in vars(each) for each in self.side_effects.keepalive)
        wanted = (within or used or hasattr(self, _MARK)) and not (self.export or torch.compiler.is_exporting())
        return call_user_compiler(self, fused(graph) if wanted else graph, *args)

    SuperVariable._resolved_getattr_and_source = resolve_super  # type: ignore[method-assign,assignment]
    eval_frame._callback_from_stance = enter
    OutputGraph.call_user_compiler = call  # type: ignore[method-assign,assignment]
