"""Fuse the regions of Dynamo's graphs: the "fusedgnn" back end, and accelerated models under any other.

The graph is run under a watcher while AOTAutograd traces it. So it has the same regions as eager code, our derived
gradients apply, and the compiler gets the rest.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, statically_known_true

from fusedgnn import compat
from fusedgnn.capture import dynamo, spellings
from fusedgnn.capture.compiled import Compiled
from fusedgnn.capture.lazy import found
from fusedgnn.capture.options import Options
from fusedgnn.capture.recorder import Recorder
from fusedgnn.capture.regime import Regime
from fusedgnn.capture.watcher import Watcher
from fusedgnn.ops.regions import Regions
from fusedgnn.tape.calls import operation_name

_REPLACE_MEMORY = ("set_", "shallow_copy_data_")


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile(model, backend="fusedgnn")`. It takes Inductor's `mode` and `options`."""
    return compat.inductor(options.get("mode"), options.get("options"))(fused(graph), example_inputs)


def fused(module: fx.GraphModule) -> fx.GraphModule:
    """In place, the graph becomes one call that runs its former nodes."""
    graph = module.graph
    if not compat.CAN_CAPTURE or not any(map(_may_gather, graph.nodes)) or any(map(_hides_effects, graph.nodes)):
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
    """No torch function mode sees `set_`, or Dynamo's spellings of an assignment to `.data`."""
    return node.op == "call_module" or getattr(node.target, "__name__", node.target) in _REPLACE_MEMORY


def _is_tensor(module: fx.GraphModule, node: fx.Node) -> bool:
    return isinstance(operator.attrgetter(str(node.target))(module), Tensor)


def _may_gather(node: fx.Node) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if not node.op.startswith("call_") or operation_name(str(name))[0] not in spellings.NAMES:
        return False
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("example_value"))
    tensors = found(Tensor, (args, kwargs))
    return any(each.dtype in (torch.int64, torch.int32) for each in tensors) and any(
        map(torch.is_floating_point, tensors)
    )


def _run(body: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    if not any(isinstance(each, Tensor) and compat.is_fake(each) for each in inputs):  # a back end that traces nothing
        return Watcher(Recorder(Regions(Options()), Regime(), sys._getframe(), strict=True)).run(body, inputs, {})
    interpreter = PropagateUnbackedSymInts(body)
    for node in body.graph.nodes:  # such as a scatter in place, whose result would count as kept
        if not node.users and node.op != "output":
            interpreter.user_to_last_uses.setdefault(node, []).append(node)
    lists = [x for x in inputs if isinstance(x, Tensor) and x.dim() == 2 and x.dtype in (torch.int64, torch.int32)]
    counts = [x.shape[1] for x in lists if statically_known_true(x.shape[0] == 2)]
    watcher = Watcher(Recorder(Regions(Options()), Compiled(interpreter), None, strict=True), counts)
    with compat.as_compiling():
        return watcher.run(interpreter.run, inputs, {})


dynamo.graph_pass = fused
