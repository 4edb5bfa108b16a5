"""Export a model with its kernels.

While `torch.export` traces a stand-in, the model itself is traced below autograd, under a watcher, on the same symbolic
sizes. So forces become plain operations, and whatever the model assumes of a size reaches torch's own checks. The
stand-in then replays that graph.
"""

import copy
import inspect
import sys
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, statically_known_true
from torch.nn import Module, Parameter

from fusedgnn import compat
from fusedgnn.backends.cpu.passes import carried_sources, typed_passes
from fusedgnn.backends.protocol import Job
from fusedgnn.capture.compiled import Exported
from fusedgnn.capture.recorder import Recorder
from fusedgnn.capture.watcher import Watcher
from fusedgnn.deploy.stored import VERSION
from fusedgnn.native import carried, current_target
from fusedgnn.nn import accelerate, watching
from fusedgnn.ops.autograd import DTYPES, dtypes_of
from fusedgnn.ops.regions import Regions
from fusedgnn.program.form import parse

_TRACED = (Tensor, torch.SymInt)


def export(
    model: Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    carry_kernels: bool = False,
) -> torch.export.ExportedProgram:
    """`torch.export.export` for inference, with the fused kernels and any gradients that the model itself takes.

    The model need not be accelerated, and is not changed.

    Args:
        dynamic_shapes: The sizes that may vary, as for torch.
        carry_kernels: Compile the CPU kernels now, for this instruction set, and store them in the program.
    """
    if not isinstance(model, Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple of the model's arguments, not {type(args).__name__}")
    if any(map(torch.nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        raise ValueError("the model has lazy parameters; call it once before you export it")
    example = _copied((args, kwargs or {}))
    leaves = compat.tree_leaves(example)
    with torch.enable_grad(), torch.random.fork_rng(()):
        _frozen(model)(*example[0], **example[1])
        # A model may ask for its positions' gradient only when it is not being compiled.
        learns = [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves]
        stand_in = _stand_in(_frozen(model), learns, carry_kernels)
        args, kwargs = _copied((args, kwargs))
        program = torch.export.export(stand_in, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    if not program.graph.find_nodes(op="call_function", target=torch.ops.fusedgnn.exported.default):
        warnings.warn(watching.NOTHING_FUSED.format(type(model).__name__), stacklevel=2)
    return program


def _copied(inputs: Any) -> Any:
    """Each tensor apart, since torch would take one that is given twice for one input."""

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.detach().clone(memory_format=torch.contiguous_format).requires_grad_(leaf.requires_grad)

    return compat.tree_map(copied, inputs)


def _frozen(model: Module) -> Module:
    twin, options = copy.deepcopy(model), watching.options_within(model)
    for parameter in twin.parameters():
        parameter.detach_()
    watching.stop_listening(accelerate(twin, prefer=options.prefer, exact_dropout=options.exact_dropout))
    return twin


def _stand_in(model: Module, learns: list[bool], carry_kernels: bool) -> Module:
    """It has the model's signature and state, but none of its modules, so the model keeps its real tensors."""
    stand_in, names = Module(), {}
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        owner, (*path, last) = stand_in, name.split(".")
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, Module())
            owner = getattr(owner, step)
        (owner.register_parameter if isinstance(tensor, Parameter) else owner.register_buffer)(last, tensor)
        names[id(tensor)] = name

    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves, form = compat.tree_flatten((args, kwargs))
        with compat.outside_export():
            graph, results = _traced(model, leaves, form, learns)
            packed = _packed(graph) if carry_kernels else None
        inputs = [_detached(leaf) for leaf in leaves if isinstance(leaf, _TRACED)]
        state = {key: attrgetter(name)(stand_in) for key, name in names.items()}
        return compat.tree_unflatten(_Replay(graph, state, packed).run(*inputs), results)

    forward.__signature__ = _signature(model)  # type: ignore[attr-defined]
    stand_in.forward = forward
    return stand_in


def _signature(model: Module) -> inspect.Signature:
    if not isinstance(model, torch.jit.ScriptModule):
        return inspect.signature(model.forward)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(a.name, kind, default=None) for a in model.forward.schema.arguments[1:]])


def _detached(leaf: Any) -> Any:
    """The graph has no gradient, and its views assume the example's layout."""
    return torch.ops.aten.contiguous.default(leaf.detach()) if isinstance(leaf, Tensor) else leaf


def _traced(model: Module, leaves: list[Any], form: Any, learns: list[bool]) -> tuple[fx.GraphModule, Any]:
    """The graph from the flat inputs to the flat results, and the form of the results."""
    forms, places = [], [i for i, leaf in enumerate(leaves) if isinstance(leaf, _TRACED)]

    def flat(inputs: Sequence[Any]) -> list[Any]:
        given = dict(enumerate(leaves))
        for i, each in zip(places, inputs, strict=True):
            given[i] = each.detach().requires_grad_(learns[i]) if isinstance(each, Tensor) else each
        args, kwargs = compat.tree_unflatten(given.values(), form)
        results, results_form = compat.tree_flatten(model(*args, **kwargs))
        forms.append(results_form)
        return results

    def watched(*inputs: Any) -> list[Any]:
        lists = [x for x in inputs if isinstance(x, Tensor) and x.dim() == 2 and not x.is_floating_point()]
        counts = [x.shape[1] for x in lists if statically_known_true(x.shape[0] == 2)]
        recorder = Recorder(Regions(watching.options_within(model)), Exported(), sys._getframe(), strict=True)
        return Watcher(recorder, counts).run(flat, (inputs,), {})

    graph = make_fx(watched, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*[leaves[i] for i in places])
    graph.graph.eliminate_dead_code()
    return graph, forms[0]


def _packed(graph: fx.GraphModule) -> Tensor:
    def sources() -> Iterator[str]:
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.fusedgnn.run.default):
            text, _, index, *_, extents, dtypes, operands = fx.map_arg(node.args, lambda each: each.meta["val"])
            if not index.is_cpu:
                raise ValueError(f"only the CPU's kernels can be carried, and the graph is on {index.device}")
            sizes = tuple(map(Exported().estimate, extents))
            job = Job(parse(text), None, sizes, tuple(DTYPES[i] for i in dtypes))  # type: ignore[arg-type]
            strided = {i for i, each in enumerate(operands) if each is not None and not each.is_contiguous()}
            for step in typed_passes(job, dtypes_of(operands), current_target()) if 0 not in sizes else ():
                yield from carried_sources(step, all(type(n) is int for n in extents), strided.isdisjoint(step.reads))

    packed = carried.pack(sources(), current_target())
    with compat.without_dispatch_modes():
        return torch.frombuffer(bytearray(packed), dtype=torch.uint8).clone()


class _Replay(PropagateUnbackedSymInts):
    def __init__(self, graph: fx.GraphModule, state: dict[int, Tensor], kernels: Tensor | None) -> None:
        super().__init__(graph)
        self.state, self.kernels = state, kernels

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = self.fetch_attr(target)
        return self.state.get(id(value), value)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.fusedgnn.run.default:
            return torch.ops.fusedgnn.exported.default(VERSION, self.kernels, args[0], *args[2:])
        return args[0] if target is torch.ops.aten.detach.default else target(*args, **kwargs)
