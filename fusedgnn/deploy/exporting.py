"""Export a model with its kernels.

While `torch.export` traces a stand-in, the model itself is traced below autograd, under a watcher, on the same symbolic
sizes. So forces become plain operations, and whatever the model assumes of a size reaches torch's own checks. The
stand-in then replays that graph.
"""

import copy
import inspect
import sys
import warnings
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import Module, Parameter

from fusedgnn import compat
from fusedgnn.capture.compiled import Exported
from fusedgnn.capture.recorder import Recorder
from fusedgnn.capture.watcher import Watcher
from fusedgnn.deploy.replay import Replay
from fusedgnn.deploy.sizes import with_symbolic_ints
from fusedgnn.nn import accelerate, watching
from fusedgnn.ops.regions import Regions
from fusedgnn.tape import known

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
    given, options = (args, kwargs or {}), watching.options_within(model)

    def trace() -> torch.export.ExportedProgram:
        twin = accelerate(_twin(model), prefer=options.prefer, exact_dropout=options.exact_dropout)
        stand_in = _stand_in(twin, learns, carry_kernels)
        return torch.export.export(stand_in, *_copied(given), dynamic_shapes=dynamic_shapes, strict=False)

    with torch.enable_grad(), torch.random.fork_rng(()):
        leaves = compat.tree_leaves(example := _copied(given))
        expected = _twin(model)(*example[0], **example[1])
        # A model may ask for its positions' gradient only when it is not being compiled.
        learns = [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves]
        program = with_symbolic_ints(trace)
        if not known.draws(program.graph.nodes):
            buffers = {name: buffer.clone() for name, buffer in program.named_buffers()}
            _check_results(torch.func.functional_call(program.module(), buffers, *_copied(given)), expected)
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


def _twin(model: Module) -> Module:
    """With frozen parameters. What the model has kept of earlier calls loses its history, which cannot be copied."""
    kept = [each for each in _tensors_of(model).values() if not each.is_leaf]
    twin = copy.deepcopy(model, {id(each): each.detach().clone() for each in kept})
    for parameter in twin.parameters():
        parameter.detach_()
    watching.stop_listening(twin)
    return twin


def _check_results(results: Any, expected: Any) -> None:
    """No tracer sees an assignment to `.data`, or a write by native code. The bound is above bfloat16's rounding."""
    for got, want in zip(compat.tree_leaves(results), compat.tree_leaves(expected), strict=True):
        if isinstance(want, Tensor) and want.is_floating_point() and want.numel():
            bound = 0.05 * float(want.detach().nan_to_num(0, 0, 0).abs().max()) + 1e-3
            if got.shape != want.shape or not torch.allclose(got, want, 0, bound, equal_nan=True):
                raise ValueError("the exported model differs on the example: the model does what no tracer can see")


def _stand_in(model: Module, learns: list[bool], carry_kernels: bool) -> Module:
    """It has the model's signature and state, but none of its modules, so the model keeps its real tensors."""
    stand_in, names = Module(), {}
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        owner, (*path, last) = stand_in, name.split(".")
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, Module())
            owner = getattr(owner, step)
        if isinstance(tensor, Parameter):
            owner.register_parameter(last, tensor)
        else:  # a trace really runs some writes to a buffer
            owner.register_buffer(last, tensor.detach().clone())
        names[id(tensor)] = name

    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves, form = compat.tree_flatten((args, kwargs))
        with compat.outside_export():
            graph, results = _traced(model, leaves, form, learns)
        inputs = [_detached(leaf) for leaf in leaves if isinstance(leaf, _TRACED)]
        state = {key: attrgetter(name)(stand_in) for key, name in names.items()}
        return compat.tree_unflatten(Replay(graph, state, carry_kernels).run(*inputs), results)

    forward.__signature__ = _signature(model)  # type: ignore[attr-defined]
    stand_in.forward = forward
    return stand_in


def _signature(model: Any) -> inspect.Signature:
    if not hasattr(model.forward, "schema"):  # as TorchScript's has
        return inspect.signature(model.forward)
    kind, arguments = inspect.Parameter.POSITIONAL_OR_KEYWORD, model.forward.schema.arguments[1:]
    return inspect.Signature([inspect.Parameter(each.name, kind, default=None) for each in arguments])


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

    before = _tensors_of(model)
    graph = make_fx(watched, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*[leaves[i] for i in places])
    _check_state(graph, before, _tensors_of(model))
    return graph, forms[0]


def _tensors_of(model: Module) -> dict[str, Tensor]:
    attributes = ((f"{path}.{name}", x) for path, module in model.named_modules() for name, x in vars(module).items())
    return {name.lstrip("."): x for name, x in chain(attributes, model.named_buffers()) if isinstance(x, Tensor)}


def _check_state(graph: fx.GraphModule, before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    """The graph would read the first value on every call."""
    names, changed = {id(tensor): name for name, tensor in before.items()}, known.written(graph.graph)
    for node in graph.graph.find_nodes(op="get_attr"):
        name = names.get(id(tensor := attrgetter(node.target)(graph)), "a tensor")
        if name in before and after.get(name) is not tensor:
            raise ValueError(f"the model reads {name} and then replaces it; keep it in a buffer, and use copy_")
        if node.meta.get("is_compiled_in") and changed & known.memories([node]):
            raise ValueError(f"the model changes {name}, a sparse table that its kernels have compiled in")
