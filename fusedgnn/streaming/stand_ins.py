"""Stand-ins for node and edge tensors, on which a model's own `forward` runs without computing anything.

Each carries a sample of a few rows. Calls run on the samples, which gives shapes, types and errors, and shows which
tensors an in-place call changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture.hooks import FUNCTION
from fusedgnn.capture.lazy import Lazy, Owner, found, lazy, mapped, real
from fusedgnn.streaming import rowwise
from fusedgnn.streaming.recipes import Recipe, RowWise, Supplied
from fusedgnn.streaming.tables import as_tensor
from fusedgnn.tape.calls import operation_name
from fusedgnn.tape.form import TraceError

_SAMPLE_ROWS = 2
_FACTS = {"requires_grad", "grad_fn", "is_contiguous", "stride"}  # beyond those that a stand-in knows itself
_TAKE_ONLY_THE_TYPE = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}


def refuse(what: str, reason: str) -> NoReturn:
    raise TraceError(f"{what} cannot run block by block: {reason}")


class _Bound:
    """What a stand-in holds. In-place calls bind it to a new value."""

    def __init__(self, recipe: Recipe, sample: Tensor) -> None:
        self.recipe, self.sample, self.version = recipe, sample, compat.version(sample)

    @property
    def changed(self) -> bool:
        return compat.version(self.sample) != self.version


def recipe_of(rows: Any) -> Recipe:
    if rows.value.changed:
        refuse("an in-place operation", "it changes a node tensor through a view, and the tensor is used again")
    return rows.value.recipe


class StandIns(Owner):
    """The owner of those that have `count` rows. If `nodes` is given, their rows are edges."""

    computes = False

    def __init__(self, count: int, nodes: StandIns | None = None) -> None:
        self.count, self.are_edges = count, nodes is not None
        self.constants: list[tuple[Tensor, int | None]] = nodes.constants if nodes else []

    def stand_in(self, value: Recipe, sample: Tensor | None = None) -> Tensor:
        bound = _Bound(value, value.zeros(_SAMPLE_ROWS) if sample is None else sample)
        return lazy(self, bound, (self.count, *value.item), value.dtype, torch.device("cpu"))

    def rows(self, name: str, tensor: Any) -> Tensor:
        """A stand-in for a tensor that has these rows, unless it is one."""
        if isinstance(tensor := real(tensor), Lazy):
            if tensor.recorder.are_edges != self.are_edges:
                refuse(name, "it mixes tensors that have a row per node with those that have one per edge")
            return tensor
        if len(tensor := as_tensor(name, tensor)) != self.count:
            raise ValueError(f"{name} has {len(tensor)} rows, but the graph has {self.count} nodes")
        return self.stand_in(Supplied(self.kept(tensor)))

    def kept(self, tensor: Tensor) -> Tensor:
        """For reading after `forward` has returned. A copy might not fit the budget, so a later write is refused."""
        if isinstance(tensor, Lazy):
            return tensor.recorder.stand_in(recipe_of(tensor))
        self.constants.append((tensor, compat.version(tensor)))
        return tensor

    def check_size(self, size: Any) -> None:
        if any(count not in (None, self.count) for count in size or ()):
            raise ValueError(f"x has {self.count} rows, but the graph has {tuple(size)} sources and targets")

    def check_constants(self) -> None:
        for tensor, version in self.constants:
            if compat.version(tensor) != version:
                refuse("the model", f"it changes a tensor of shape {list(tensor.shape)} in place after using it")

    def real_of(self, value: Any, reason: str = "") -> NoReturn:
        refuse("the model", "it hands a node tensor to compiled code")

    def call(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if others := [each.recorder for each in found(Lazy, (args, kwargs)) if each.recorder.computes]:
            return others[0].call(name, function, args, kwargs)
        if name == FUNCTION:  # no gradient is wanted, so its forward is recorded like any other code
            return function(*args, **kwargs)
        if name == "__repr__":
            return f"<node tensor of shape {list(args[0].shape)}>"
        if name in _FACTS or name in _TAKE_ONLY_THE_TYPE:
            return function(args[0].value.sample, *args[1:], **kwargs)
        if name in rowwise.CASTS:
            args = (args[0], *mapped(Lazy, lambda each: each.value.sample, args[1:]))
            if not isinstance(args[0], Lazy):
                return function(*args, **kwargs)
        if name == "__getitem__" and isinstance(args[1], slice) and args[1] == slice(self.count):
            args = (args[0], slice(None))
        return _record(self, function, name, args, kwargs)


def _record(owner: StandIns, func: Callable[..., Any], spelled: str, args: Any, kwargs: dict[str, Any]) -> Any:
    (name, in_place), what = operation_name(spelled), f"`{spelled}`"
    if reason := rowwise.obstacle(name, args, kwargs, found(Lazy, (args, kwargs))[0].dim()):
        refuse(what, reason)
    if torch.is_autocast_enabled("cpu"):
        refuse(what, "autocast is on")
    if kwargs.get("out") is not None or (in_place and not isinstance(args[0], Lazy)):
        refuse(what, "it writes into a tensor that is held whole")
    if name in rowwise.RESHAPES:
        func, args, kwargs = _reshaping(what, *args, *kwargs.values()), args[:1], {}

    tensors = found(Tensor, (args, kwargs))
    given = deepcopy((args, kwargs), {id(each): each for each in tensors})  # the code may change a list later
    if name in rowwise.BROADCASTING:
        given = mapped(Tensor, partial(_aligned, what, max(map(Tensor.dim, tensors)), owner), given)
    elif any(isinstance(each, Lazy) for each in tensors[1:]):
        refuse(what, "only its first operand may have a row per node")
    operands: list[Lazy] = found(Lazy, given)
    inputs = [recipe_of(each) for each in map(owner.kept, found(Tensor, given)) if isinstance(each, Lazy)]

    def call(blocks: list[Tensor]) -> Any:
        remaining = iter(blocks)
        args, kwargs = mapped(Lazy, lambda _: next(remaining), given)
        return func(*args, **kwargs)

    first = operands[0].value
    returned = call([operand.value.sample for operand in operands])
    results, changes_first = list(returned) if isinstance(returned, tuple) else [returned], first.changed

    def compute(position: int, blocks: list[Tensor]) -> Tensor:
        return found(Tensor, call([blocks[0].clone(), *blocks[1:]] if changes_first else blocks))[position]

    for position, result in enumerate(results):
        if not (isinstance(result, Tensor) and result.is_cpu and result.shape[:1] == (_SAMPLE_ROWS,)):
            refuse(what, "its result is not a tensor on the CPU with a row per node")
        recipe = RowWise(result, inputs, partial(compute, position))
        if result is not first.sample:
            results[position] = owner.stand_in(recipe, result)
            continue
        if recipe.item != first.recipe.item:
            refuse(what, "it changes a shape in place")
        if changes_first:
            first.recipe, first.version = recipe, compat.version(result)
        results[position] = operands[0]
    return type(returned)(results) if isinstance(returned, tuple) else results[0]


def _aligned(what: str, dims: int, owner: StandIns, tensor: Tensor) -> Tensor:
    """An operand that broadcasts, or its stand-in if it has the owner's rows."""
    if isinstance(tensor, Lazy) and tensor.dim() < dims:
        refuse(what, "it broadcasts the nodes along another dimension")
    has_rows = tensor.dim() == dims and (len(tensor) != 1 or owner.count == 1)
    return owner.rows(f"an operand of {what}", tensor) if has_rows else tensor


def _reshaping(what: str, tensor: Tensor, *shape: Any) -> Callable[[Tensor], Tensor]:
    """The same change of shape, for any number of rows."""
    if len(shape) == 1 and isinstance(shape[0], (tuple, list)):
        shape = tuple(shape[0])
    rows, *item = shape or (None,)
    if rows != len(tensor) and not (rows == -1 and math.prod(item) == math.prod(tensor.shape[1:])):
        refuse(what, "it does not keep a row per node")
    return lambda block: block.reshape(len(block), *item)
