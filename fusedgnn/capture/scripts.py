"""Follow TorchScript: where that can matter, its graph is run step by step, so that the watcher sees each call."""

import operator
import re
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial, reduce
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture import aten, spellings, stack
from fusedgnn.capture.lazy import Lazy, found, mapped, real
from fusedgnn.tape import costs
from fusedgnn.tape.form import BUGS

_GATHERS = {f"aten::{name}" for name in ("index", *spellings.NAMES - spellings.SCATTERS)}
_SEARCHES = {f"aten::{name}" for name in ("nonzero", "nonzero_numpy", "topk", "triu_indices", "tril_indices")}
_NEW = ("prim::ListConstruct", "prim::DictConstruct", "aten::list", "aten::dict", "aten::size", "aten::mul")
_CLASSES = {"Tensor": Tensor, "tuple": tuple, "list": list, "str": str, "float": float}
_PRINTED_ALIKE = {"str", "bool", "int", "Optional[int]", "List[int]"}
_IDS = (torch.int64, torch.int32)
_ADVICE = {
    "prim::PythonOp": "it calls back into Python; call that part outside the script",
    "prim::Exit": "it has a `with` block, such as `torch.no_grad()`; move that out of the script",
    "prim::CallMethod": "it calls a module through an interface; call that module directly",
}


class _Unfollowed(Exception):
    """Raised before anything has run."""


def _raise(message: str, name: str | None = None) -> None:
    raise torch.jit.Error(f"{name or 'RuntimeError'}: {message}")


def _formatted(text: str, *items: Any) -> str:
    first, *rest = text.split("{}")
    return first + "".join(f"{item}{part}" for item, part in zip(items, rest, strict=False))


_PLAIN: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("prim::unchecked_cast", "prim::TupleUnpack"), lambda value: value),
    **{"aten::__is__": operator.is_, "aten::__isnot__": operator.is_not, "aten::__not__": operator.not_},
    **{"prim::TupleIndex": operator.getitem, "prim::Uninitialized": lambda: None, "prim::RaiseException": _raise},
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListUnpack": lambda items: items,
    "aten::warn": lambda message, *_: warnings.warn(message, stacklevel=1),
}


class _Block(NamedTuple):
    """Values are known by their numbers. A step is a function, its inputs, its outputs and what dies with it."""

    inputs: list[int]
    steps: list[tuple[Any, list[int], list[int], set[int], bool]]
    outputs: list[int]
    dead: set[int]

    def run(self, values: dict[int, Any], given: list[Any]) -> list[Any]:
        """No reference outlives its last use, since a value that can still be reached is stored."""
        values.update(zip(self.inputs, given, strict=True))
        given.clear()
        for function, inputs, outputs, dead, has_blocks in self.steps:
            args = [values[each] for each in inputs]
            result = function(values, args) if has_blocks else function(*args)
            if has_blocks or len(outputs) > 1:
                values.update(zip(outputs, result, strict=True))
            elif outputs:
                values[outputs[0]] = result
            del args, result
            for each in dead:
                values.pop(each, None)
        results = [values[each] for each in self.outputs]
        for each in self.dead:
            del values[each]
        return results


def _branch(blocks: list[_Block], values: dict[int, Any], args: list[Any]) -> list[Any]:
    return blocks[0 if args[0] else 1].run(values, [])


def _loop(blocks: list[_Block], values: dict[int, Any], state: list[Any]) -> list[Any]:
    """The state is whether to go on, which the trip's number replaces, and then what is carried."""
    for trip in range(state.pop(0)):
        if not state[0]:
            break
        state[0] = trip
        state = blocks[0].run(values, state)
    return state[1:]


def _gather(function: Callable[..., Any], watcher: Any, *args: Any) -> Any:
    watcher.within(tuple, (), {})  # it may have left, after many calls that were not for it
    return function(*args)


def _numbers(values: Any) -> list[int]:
    return [each.unique() for each in values]


class Script:
    """The steps of a function or a method. They hold no module.

    Attributes:
        refusal: Why the graph cannot be followed, if so.
        attributes: The names that lead from `self` to each tensor of ids that the graph reads.
    """

    gathers = searches = contracts = False
    _constant_ids: Sequence[Tensor] = ()

    def __init__(self, script: Any) -> None:
        self.constants: dict[int, Any] = {}
        self.attributes: dict[int, tuple[str, ...]] = {}
        self.refusal, self.is_method = "", isinstance(script, torch.ScriptMethod)
        self.arguments, graph = script.schema.arguments[self.is_method :], script.inlined_graph
        try:
            _settle_classes(graph)
            compat.simplify_script(graph)
            nodes = list(_nodes(graph))
            kinds = {node.kind() for node in nodes}
            self.gathers, self.contracts = bool(kinds & _GATHERS), "aten::einsum" in kinds
            self.searches = bool(kinds & _SEARCHES) or not all(kind.startswith(("aten::", "prim::")) for kind in kinds)
            self._held = " ".join({str(n.output().type()) for n in nodes if n.kind() == "prim::GetAttr"})
            self._note_operands(nodes, graph, script.owner if self.is_method else None)
            self._constant_ids = list(filter(_are_ids, self.constants.values()))
            if "__torch__" in script.schema.returns[0].type.annotation_str:
                raise _Unfollowed("it returns a named tuple or an object; return a plain tuple")
            self.body = self._block(graph, set(self.constants))
        except (_Unfollowed, RuntimeError, *BUGS) as error:
            self.refusal = f"TorchScript runs as it is, because {error}"

    def _note_operands(self, nodes: list[Any], graph: Any, owner: Any) -> None:
        paths: dict[int, tuple[str, ...]] = {next(graph.inputs()).unique(): ()} if self.is_method else {}
        for node in nodes:
            if node.kind() == "prim::Constant" and node.output().type().kind() != "FunctionType":
                self.constants[node.output().unique()] = node.output().toIValue()
            elif node.kind() == "prim::GetAttr" and (path := paths.get(node.input().unique())) is not None:
                paths[number := node.output().unique()] = path = (*path, node.s("name"))
                if _are_ids(value := reduce(_attribute, path, owner)) and value.dim():
                    self.attributes[number] = path
                is_copy = value is not None and not isinstance(value, torch.ScriptModule)
                if is_copy and "__torch__" in node.output().type().annotation_str:
                    raise _Unfollowed(f"its attribute {path[-1]} is an object; keep plain tensors")

    def _block(self, block: Any, live: set[int]) -> _Block:
        """`live` are the values that are read behind the block. It gains those that the block reads."""
        steps, outputs = [], _numbers(block.outputs())
        dead = {*outputs} - live
        live.update(outputs)
        for node in reversed(list(block.nodes())):
            if (kind := node.kind()) == "prim::Constant":
                continue
            inputs, results, inner = _numbers(node.inputs()), _numbers(node.outputs()), _within(node)
            made = {n for each in inner for n in _numbers(each.outputs())}
            read = {*inputs, *(n for each in inner for n in _numbers(each.inputs()))}
            if kind in ("prim::If", "prim::Loop"):
                run, again = (_loop, read - made) if kind == "prim::Loop" else (_branch, set())
                function: Any = partial(run, [self._block(part, live | again) for part in node.blocks()])
            else:
                function = self._function(node)
            if kind in _GATHERS:
                function, inputs = partial(_gather, function), [_WATCHER, *inputs]
            steps.append((function, inputs, results, {*read, *results} - live, bool(inner)))
            live |= read - made
        return _Block(_numbers(block.inputs()), steps[::-1], outputs, dead)

    def _function(self, node: Any) -> Callable[..., Any]:
        kind, types = node.kind(), [each.type() for each in node.inputs()]
        name, is_bag = kind.partition("::")[2], bool(types) and types[0].kind() in ("ListType", "DictType")
        if kind.endswith("Unpack") and node.outputsSize() == 1:
            return lambda items: (lambda item: item)(*items)
        if kind in _PLAIN:
            return _PLAIN[kind]
        if kind in ("aten::format", "aten::str"):
            ends_in_a_message = {"prim::RaiseException", "aten::warn"} & {n.kind() for n in node.owningBlock().nodes()}
            if ends_in_a_message or {*map(str, types)} <= _PRINTED_ALIKE:  # floats are printed otherwise
                return str if kind == "aten::str" else _formatted
        if kind == "prim::isinstance" and (names := _classes(node)) <= _CLASSES.keys():
            return lambda value: isinstance(value, tuple(_CLASSES[each] for each in names))
        if kind == "prim::TupleSlice":
            return operator.itemgetter(slice(node.i("beg"), node.i("end")))
        if kind == "prim::GetAttr":
            return partial(_attribute, name=node.s("name"))
        if kind == "prim::SetAttr" and not re.search("List|Dict|__torch__", types[1].annotation_str):
            return partial(_set_attribute, node.s("name"))
        if not node.hasAttributes() and (schema := compat.schema_of(node)):
            if is_bag and kind.startswith("aten::") and name in aten.ON_CONTAINERS:
                may_be_held = node.inputsAt(0).node().kind() not in _NEW and str(types[0]) in self._held
                if schema.is_mutable and may_be_held:  # Python gets a copy
                    raise _Unfollowed("it may change a list or dict of a module; keep that state in a tensor")
                return aten.ON_CONTAINERS[name]
            if function := aten.function_of(schema):
                return function
        raise _Unfollowed(_ADVICE.get(kind, f"of its {kind}; move that out of the script"))

    def has_large_gathers(self, script: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if not self.gathers:
            return False
        with compat.without_function_modes():
            given = found(Tensor, (args, kwargs))
            held = [reduce(_attribute, path, script.owner) for path in self.attributes.values()]
            ids = [each.numel() for each in (*given, *held, *self._constant_ids) if _are_ids(each)]
            points = [len(each) for each in given if self.searches and each.dim() and not each.is_nested]
        return costs.following_pays(max(ids, default=0), max(points, default=0))

    def has_large_contractions(self, args: Any, kwargs: dict[str, Any]) -> bool:
        with compat.without_function_modes():
            return self.contracts and any(costs.may_spread(each.numel()) for each in found(Tensor, (args, kwargs)))

    def bound(self, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
        """The arguments as the script would get them. None if only TorchScript can convert them, or refuse them."""
        names = [each.name for each in self.arguments]
        if len(args) > len(names) or not kwargs.keys() <= {*names[len(args) :]}:
            return None
        given = {each.name: each.default_value for each in self.arguments if each.has_default_value()}
        given |= dict(zip(names, args, strict=False)) | kwargs
        try:
            return [_converted(each.type, given[each.name]) for each in self.arguments]
        except (KeyError, TypeError, ValueError):
            return None


_WATCHER = -1
_scripts: weakref.WeakKeyDictionary[Any, Script] = weakref.WeakKeyDictionary()


def script_of(script: Any) -> Script:
    if script not in _scripts:
        with stack.suspended():
            _scripts[script] = Script(script)
    return _scripts[script]


def call(watcher: Any, method: Callable[..., Any], script: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    recorder, steps = watcher.recorder, script_of(script)
    is_lazy, reason = any(map(recorder.owns, found(Lazy, (args, kwargs)))), "TorchScript takes it"
    may_start = recorder.strict and recorder.regime.is_eager and compat.autograd_context() == watcher.context
    contracts = may_start and watcher.starts.has_graph and steps.has_large_contractions(args, kwargs)
    if may_start and (is_lazy or contracts or steps.has_large_gathers(script, args, kwargs)):
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            reason = "TorchScript has its own rules for autocast; call the unscripted code, or leave autocast"
        elif not steps.refusal and (given := steps.bound(args, kwargs)) is not None:
            del args, kwargs
            return _followed(steps, watcher, [script.owner, *given] if steps.is_method else given)
        else:
            reason = steps.refusal or "TorchScript converts an argument; pass plain tensors, numbers and containers"
        if not is_lazy:
            recorder.kernels.note("region", reason)
    return watcher.untracked(partial(method, script), args, kwargs, reason)


def _followed(steps: Script, watcher: Any, given: list[Any]) -> Any:
    try:
        return _copied(steps.body.run({**steps.constants, _WATCHER: watcher}, given)[0])
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise RuntimeError(str(error)) from error  # as all of TorchScript's are


def _nodes(block: Any) -> Any:
    for node in block.nodes():
        yield node
        yield from _within(node)


def _within(node: Any) -> list[Any]:
    return [each for part in node.blocks() for each in (part.paramNode(), *_nodes(part), part.returnNode())]


def _classes(node: Any) -> set[str]:
    """That an `isinstance` asks for. No object of a script's own class gets into a graph that is followed."""
    names = str(node).partition("[types=[")[2].partition("]](")[0].split(", ")
    return {each for each in names if not each.startswith("__torch__")}


def _settle_classes(graph: Any) -> None:
    """So that the branches for such objects are dropped."""
    for node in graph.findAllNodes("prim::isinstance"):
        kind, names = node.input().type(), _classes(node)
        kinds = kind.containedTypes() if kind.kind() == "UnionType" else [kind]
        if not names or {each.kind() for each in kinds} - {"ClassType"} == {"TensorType"}:
            (answer := graph.insertConstant("Tensor" in names)).node().moveBefore(node)
            node.output().replaceAllUsesWith(answer)


def _are_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _IDS


def _attribute(owner: Any, name: str) -> Any:
    return owner.getattr(name)


def _set_attribute(name: str, owner: Any, value: Any) -> None:
    owner.setattr(name, mapped(Lazy, partial(real, reason="a scripted module keeps it in an attribute"), value))


def _converted(kind: Any, value: Any) -> Any:
    """A script works on copies of lists and dicts."""
    match kind.kind(), value:
        case "OptionalType", _:
            return None if value is None else _converted(kind.getElementType(), value)
        case "UnionType", Tensor() if torch.TensorType.get() in kind.containedTypes():
            return _converted(torch.TensorType.get(), value)
        case "ListType", list() | tuple():
            return [_converted(kind.getElementType(), each) for each in value]
        case "TupleType", tuple():
            return tuple(_converted(*pair) for pair in zip(kind.elements(), value, strict=True))
        case "DictType", dict():
            return {_converted(kind.getKeyType(), k): _converted(kind.getValueType(), v) for k, v in value.items()}
        case "TensorType", Tensor() if type(value) in (Tensor, torch.nn.Parameter, Lazy):
            return value
        case "IntType", Integral() | Tensor(ndim=0, dtype=torch.int64):
            return int(value)
        case "FloatType", int() | float():
            return float(value)
        case ("BoolType", bool()) | ("StringType", str()) | ("DeviceObjType", torch.device()) | ("NoneType", None):
            return value
    raise TypeError


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
