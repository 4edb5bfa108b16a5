"""Every private name of torch that the package uses.

A name that the installed torch lacks is listed in `MISSING`. Its stand-in gives the answer on which nothing is fused.
"""

from __future__ import annotations

import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING: list[str] = []


def private(path: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path)
        return otherwise


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_: answer


def _no_guard(*_: Any) -> nullcontext[None]:
    return nullcontext()


# What is at work around a call

transforms_are_active = private("torch._C:_are_functorch_transforms_active", _always(True))
is_jit_tracing = private("torch._C:_is_tracing", torch.jit.is_tracing)
dispatch_depth = private("torch._C:_len_torch_dispatch_stack", _always(1))
_transform_level = private("torch._C._functorch:maybe_current_level", _always(None))
_interpreters = private("torch._C._functorch:get_interpreter_stack", _always(None))
_forward_mode_is_enabled = private("torch._C:_is_fwd_grad_enabled", _always(False))
_top_hooks = private("torch._C._autograd:_top_saved_tensors_default_hooks", _always(None))
_dispatch_mode = private("torch._C:_get_dispatch_mode", _always(True))
data_loader_iterator = private("torch.utils.data:DataLoader._get_iterator")
_TRACERS = [private(f"torch._C:_TorchDispatchModeKey.{key}") for key in ("FAKE", "PROXY")]
private("torch.autograd.forward_ad:_current_level")


def dual_level() -> int:
    """Negative unless forward-mode derivatives are being taken."""
    return getattr(forward_ad, "_current_level", 0)


def is_plain_eager() -> bool:
    """Whether operations run as they are called, with no compiler or transform in between."""
    return not (torch.compiler.is_compiling() or transforms_are_active() or dual_level() >= 0)


def is_unobserved() -> bool:
    """Whether, besides, no tracer or dispatch mode records them."""
    return is_plain_eager() and not (dispatch_depth() or is_jit_tracing())


def active_transforms() -> list[str]:
    """Such as "Vmap", "Grad", "Jvp" and "Functionalize"."""
    return [level.key().name for level in _interpreters() or ()]


def is_faked() -> bool:
    """Whether a tracer's tensors without data are being made."""
    return bool(dispatch_depth()) and any(map(_dispatch_mode, _TRACERS))


def saved_tensor_hooks() -> Any:
    return _top_hooks(True)


def autograd_context() -> tuple[Any, ...]:
    """It differs within a checkpoint or other saved-tensor hooks, an autograd.Function and a transform."""
    return _top_hooks(True), _forward_mode_is_enabled(), _transform_level(), dual_level()


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_backward_hooks", True))


def was_expanded(tensor: torch.Tensor, dim: int) -> bool:
    """Whether the call that made it is an `expand` along that dimension, which counts from the end."""
    is_expand = tensor.grad_fn is not None and tensor.grad_fn.name().startswith("ExpandBackward")
    sizes = getattr(tensor.grad_fn, "_saved_self_sym_sizes", None) if is_expand else None
    return sizes is not None and (len(sizes) < -dim or sizes[dim] == 1)


#: A view that autograd takes for a new tensor.
unsafe_view = private("torch:ops.aten._unsafe_view", torch.Tensor.view)


# Guards

without_function_modes = private("torch._C:DisableTorchFunction", _no_guard)
without_function_subclasses = private("torch._C:DisableTorchFunctionSubclass", _no_guard)
without_dispatch = private("torch._C:_DisableTorchDispatch", _no_guard)
without_dispatch_modes = private("torch.utils._python_dispatch:_disable_current_modes", _no_guard)
without_transforms = private("torch._C:_DisableFuncTorch", _no_guard)
inference_guard = private("torch._C:_InferenceMode", torch.inference_mode)
set_grad_enabled = private("torch._C:_set_grad_enabled", torch.set_grad_enabled)
_exclude_key = private("torch._C:_SetExcludeDispatchKeyGuard")
_AUTOGRAD_KEYS = [private(f"torch._C:DispatchKey.{key}") for key in ("AutogradFunctionality", "ADInplaceOrView")]
_pop_hooks = private("torch._C._autograd:_pop_saved_tensors_default_hooks")
_push_hooks = private("torch._C._autograd:_push_saved_tensors_default_hooks")
_outside_transforms = private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_forward_mode = private("torch.autograd.forward_ad:_set_fwd_grad_enabled")


@contextmanager
def back_in(context: tuple[Any, ...]) -> Iterator[None]:
    """Leave what was entered since `autograd_context` gave this, for the block."""
    with ExitStack() as undo:
        while (top := _top_hooks(True)) not in (context[0], None):
            _pop_hooks()
            undo.callback(_push_hooks, *top)
        undo.enter_context(_outside_transforms())
        undo.enter_context(_forward_mode(context[1]))
        yield


@contextmanager
def autograd(is_on: bool) -> Iterator[None]:
    """With the counting of versions. It is off within `__torch_dispatch__`, where it has had its turn."""
    with _exclude_key(_AUTOGRAD_KEYS[0], not is_on), _exclude_key(_AUTOGRAD_KEYS[1], not is_on):
        yield


# The stack of torch function modes

function_depth = private("torch._C:_len_torch_function_stack", _always(0))
function_mode_at = private("torch._C:_get_function_stack_at")
push_function_mode = private("torch._C:_push_on_torch_function_stack")
pop_function_mode = private("torch._C:_pop_torch_function_stack")

DeviceContext = private("torch.utils._device:DeviceContext", type(None))

# Tensors

wrapper_subclass = private("torch:Tensor._make_wrapper_subclass")
swap_contents = private("torch._C:_swap_tensor_impl")
use_count = private("torch:Tensor._use_count", _always(2))
is_zero_tensor = private("torch:Tensor._is_zerotensor", _always(False))
is_legacy_batched = private("torch._C._functorch:is_legacy_batchedtensor", _always(True))
is_transform_wrapper = private("torch._C._functorch:is_functorch_wrapped_tensor", _always(False))
is_batched = private("torch._C._functorch:is_batchedtensor", _always(True))
unwrapped = private("torch._C._functorch:get_unwrapped")
has_storage = private("torch._C:_has_storage", _always(False))
assert_async = private("torch:_assert_async", torch._assert if hasattr(torch, "_assert") else None)
_storage_users = private("torch._C:_storage_Use_Count")
_is_alias = private("torch._C:_is_alias_of", _always(True))
TRACED_TENSORS = (
    private("torch._subclasses:FakeTensor"),
    private("torch._subclasses.functional_tensor:FunctionalTensor"),
)
is_fake = private("torch._subclasses.fake_tensor:is_fake", _always(False))
private("torch:Tensor._version")
private("torch:Tensor._base")


def referent(reference: Callable[[], Any] | None) -> Any:
    """Of a weak reference to a tensor. Older torch must be told if that revives an object which only C++ held."""
    if (tensor := reference() if reference else None) is not None and _fix_weakref:
        with without_function_modes():
            _fix_weakref(tensor)
    return tensor


_fix_weakref = getattr(torch._C.TensorBase, "_fix_weakref", None)


def version(tensor: Tensor) -> int | None:
    """It rises with each write by torch, except through `.data`. None if nothing counts them."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def base(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if (viewed := getattr(tensor, "_base", None)) is None else viewed


def shares_memory(first: Tensor, second: Tensor) -> bool:
    with without_function_modes():
        return first is second or _is_alias(first, second)


def storage_users(storage: torch.UntypedStorage) -> float:
    """How many tensors have this memory."""
    return _storage_users(storage._cdata) - 1 if _storage_users else float("inf")


def is_mutable(operator: Any) -> bool:
    return not hasattr(operator, "_schema") or operator._schema.is_mutable


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    listed = enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ())
    places = [(i, each.name) for i, each in listed if each.alias_info and each.alias_info.is_write]
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in places]


def has_hooks(module: torch.nn.Module, own_pre_hooks: int = 0) -> bool:
    """Whether a call of the module runs any hook of its own, beyond that many."""
    after = module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return len(module._forward_pre_hooks) != own_pre_hooks or len(after) > 0


CHILDREN, REPLICATE = "_modules", "_replicate_for_data_parallel"  # of a module


def forward_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those before a call, and those after."""
    return module._forward_pre_hooks, module._forward_hooks


def has_global_hooks() -> bool:
    home = torch.nn.modules.module
    forward = home._global_forward_pre_hooks or home._global_forward_hooks
    return len(forward or home._global_backward_pre_hooks or home._global_backward_hooks) > 0


# Autograd

_FunctionBase = private("torch._C:_FunctionBase")
#: From torch 2.14, an autograd.Function's `apply` has no Python in it.
APPLIES_NATIVELY = not isinstance(vars(torch.autograd.Function).get("apply"), classmethod)
#: The class in which the `apply` of every autograd.Function ends.
FunctionRoot: Any = (
    torch.autograd.Function if APPLIES_NATIVELY else private("torch.autograd.function:_SingleLevelFunction")
)
#: Where a checkpoint that is not reentrant takes its inputs: a module, and a name in it.
CHECKPOINT = (
    private("torch.utils.checkpoint"),
    "_checkpoint_without_reentrant_generator" + ("_impl" if torch.__version__ >= "2.14" else ""),
)
private(f"torch.utils.checkpoint:{CHECKPOINT[1]}")
graph_task = private("torch._C:_current_graph_task_id", _always(-1))


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Straight to C++: what `Function.apply` first does in Python is for the transforms."""
    return vars(_FunctionBase)["apply"].__get__(None, function) if _FunctionBase else function.apply


# TorchScript

_SCRIPT_PASSES = [private(f"torch._C:_jit_pass_{name}") for name in ("constant_propagation_immutable_types", "dce")]
_parse_schema = private("torch._C:parse_schema")


def simplify_script(graph: Any) -> None:
    """As its executor does, which never runs what is unused, even if that draws random numbers."""
    for simplify in _SCRIPT_PASSES:
        simplify(graph)


def schema_of(node: Any) -> Any:
    return None if (text := node.schema()) == "(no schema)" else _parse_schema(text)


def script_object(module: torch.nn.Module) -> Any:
    """What holds a ScriptModule's attributes and methods."""
    return module._c


script_method = private("torch._C:ScriptModule._get_method")
script_method_names = private("torch._C:ScriptModule._method_names", _always(()))


# Dynamo

_set_strategy = private("torch._dynamo.eval_frame:set_code_exec_strategy")
_Strategy, _Action = (private(f"torch._dynamo.types:{name}") for name in ("FrameExecStrategy", "FrameAction"))
_frame_callback = private("torch._C._dynamo.eval_frame:get_eval_frame_callback", _always(None))


_eval_frame = private("torch._dynamo:eval_frame")
_OutputGraph = private("torch._dynamo.output_graph:OutputGraph")
_Translator = private("torch._dynamo.symbolic_convert:InstructionTranslator")
_FunctionVariable = private("torch._dynamo.variables.misc:AutogradFunctionVariable")
_Inductor = private("torch:_TorchCompileInductorWrapper")
_backends = private("torch._dynamo.eval_frame:cached_backends", {})
private("torch._dynamo.eval_frame:_callback_from_stance")
private("torch._dynamo.output_graph:OutputGraph.call_user_compiler")
private("torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply")
private("torch.compiler:_is_compiling_flag")

#: Whether all that lazy tensors and the watcher rest on is there.
CAN_CAPTURE = not MISSING


def dynamo_is_running() -> bool:
    """Whether the next frame would be compiled."""
    return _frame_callback() not in (None, False)


def dynamo_has_compiled() -> bool:
    return any(backend is not None for backend in list(_backends.values()))


def graph_being_traced() -> Any:
    is_tracing = CAN_CAPTURE and any(
        frame.f_globals.get("__name__") == _Translator.__module__ for frame, _ in traceback.walk_stack(None)
    )
    return _Translator.current_tx().output if is_tracing else None


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: wrapper(original, *args))


def wrap_in_dynamo(on_entry: Callable[..., Any], on_graph: Callable[..., Any]) -> None:
    """Each wrapper is given the original, and then its arguments."""
    if CAN_CAPTURE:
        _wrap(_eval_frame, "_callback_from_stance", on_entry)
        _wrap(_OutputGraph, "call_user_compiler", on_graph)


def wrap_traced_functions(on_apply: Callable[..., Any]) -> None:
    """The same for where Dynamo follows the `apply` of an autograd.Function."""
    if CAN_CAPTURE:
        _wrap(_FunctionVariable, "call_apply", on_apply)


def compiles_cuda_graphs() -> bool:
    """Whether Inductor is to record what is being traced, as with `mode="reduce-overhead"`."""
    options = getattr(sys.modules.get("torch._inductor.config"), "triton", None)
    return bool(getattr(options, "cudagraphs", False))


def inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    return _Inductor(mode, options, None) if _Inductor else lambda graph, inputs: graph


@contextmanager
def as_compiling() -> Iterator[None]:
    """Older releases of torch say so only while Dynamo itself traces."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def never_compiled(function: Function, callees: str = "SKIP") -> Function:
    """Dynamo starts no compilation at its frames, or within them. It may still follow a call from traced code."""
    with suppress(TypeError, AttributeError):
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, getattr(_Action, callees)))
    return function


def passed_through(function: Function) -> Function:
    """The same, but what it calls is compiled as it would be without it."""
    return never_compiled(function, "DEFAULT")


@contextmanager
def outside_export() -> Iterator[None]:
    """For a trace of our own within that of `torch.export`, whose tracer and function modes must not see it."""
    modes = [pop_function_mode() for _ in range(function_depth())]
    try:
        with without_dispatch_modes(), as_compiling():
            yield
    finally:
        for mode in reversed(modes):
            push_function_mode(mode)


def load_aoti_package(path: str) -> Callable[..., Any]:
    return pkgutil.resolve_name("torch._inductor:aoti_load_package")(path)


#: Within a backward pass: call a function at its end, and hold that function until then.
_will_be_run = private("torch._C:_will_engine_execute_node", _always(True))


def will_be_run(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to a node."""
    try:
        return node is not None and _will_be_run(node)
    except RuntimeError:  # for a leaf whose gradient `torch.autograd.grad` returns
        return True


after_backward = private("torch.autograd:Variable._execution_engine.queue_callback")

# Profiling, simulation and other work beside a model

TorchDispatchMode: Any = private("torch.utils._python_dispatch:TorchDispatchMode", object)
BatchNormRoot = private("torch.nn.modules.batchnorm:_BatchNorm", ())
COMPOSITE_KEY = private("torch._C:DispatchKey.CompositeImplicitAutograd")
tree_leaves, tree_map = (private(f"torch.utils._pytree:tree_{name}") for name in ("leaves", "map"))
tree_flatten, tree_unflatten = (private(f"torch.utils._pytree:tree_{name}") for name in ("flatten", "unflatten"))
is_profiling = private("torch.autograd:_profiler_enabled", _always(False))
cuda_sleep = private("torch.cuda:_sleep")


def stored_count(sparse: Tensor) -> int:
    return sparse._nnz()


def coo_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values as they are stored, coalesced or not."""
    return sparse._indices(), sparse._values()
