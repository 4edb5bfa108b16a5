"""Stand-ins for node tensors, on which a model's own `forward` runs without computing anything.

Each carries a sample of a few rows. Calls run on the samples, which gives shapes, types and errors, and shows which
tensors an in-place call changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fusedgnn.capture.hooks import FUNCTION
from fusedgnn.capture.lazy import Lazy, lazy
from fusedgnn.streaming import rowwise
from fusedgnn.streaming.tables import as_tensor
from fusedgnn.streaming.values import Given, RowWise, Value

_SAMPLE_ROWS = 2
_FACTS = {"requires_grad", "grad_fn", "is_contiguous"}  # beyond those that a stand-in knows itself
_TAKE_ONLY_THE_TYPE = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}


def refuse(what: str, reason: str) -> NoReturn:
    raise ValueError(f"{what} cannot run block by block: {reason}")


class _Bound:
    """What a stand-in holds. In-place calls bind it to a new value."""

    def __init__(self, value: Value, sample: Tensor) -> None:
        self.value, self.sample, self.version = value, sample, sample._version

    @property
    def changed(self) -> bool:
        return self.sample._version != self.version


def value_of(rows: Any) -> Value:
    if rows.value.changed:
        refuse("an in-place operation", "it changes a node tensor through a view, and the tensor is used again")
    return rows.value.value


class Recording:
    """The recorder of stand-ins that have `count` rows."""

    def __init__(self, count: int, constants: list[tuple[Tensor, int]] | None = None) -> None:
        self.count, self.constants = count, [] if constants is None else constants

    def stand_in(self, value: Value, sample: Tensor | None = None) -> Tensor:
        bound = _Bound(value, value.zeros(_SAMPLE_ROWS) if sample is None else sample)
        return lazy(self, bound, (self.count, *value.item), value.dtype, torch.device("cpu"))

    def rows(self, name: str, tensor: Any) -> Tensor:
        """A stand-in for a tensor that has a row per node, unless it is one."""
        if isinstance(tensor, Lazy):
            return tensor
        tensor = as_tensor(name, tensor)
        if len(tensor) != self.count:
            raise ValueError(f"{name} has {len(tensor)} rows, but the graph has {self.count} nodes")
        return self.stand_in(Given(self.constant(tensor)))

    def constant(self, tensor: Tensor) -> Tensor:
        """Note a tensor that will be read only after `forward` has returned."""
        if not tensor.is_inference():
            self.constants.append((tensor, tensor._version))
        return tensor

    def check_constants(self) -> None:
        for tensor, version in self.constants:
            if tensor._version != version:
                refuse("the model", f"it changes a tensor of shape {list(tensor.shape)} in place after using it")

    def dispatch(self, function: Any, args: Any, kwargs: Any) -> NoReturn:
        refuse(f"`{function}`", "it is called from compiled code")

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name == FUNCTION:  # no gradient is wanted, so its forward is recorded like any other code
            return function(*args, **kwargs)
        if name == "__repr__":
            return f"<node tensor of shape {list(args[0].shape)}>"
        if name in _FACTS or name in _TAKE_ONLY_THE_TYPE:
            return function(args[0].value.sample, *args[1:], **kwargs)
        if name in rowwise.CASTS:
            args = (args[0], *(each.value.sample if isinstance(each, Lazy) else each for each in args[1:]))
            if not isinstance(args[0], Lazy):
                return function(*args, **kwargs)
        if name == "__getitem__" and isinstance(args[1], slice) and args[1] == slice(self.count):
            args = (args[0], slice(None))
        return _record(self, function, name, args, kwargs)


def _record(recording: Recording, func: Callable[..., Any], spelled: str, args: Any, kwargs: dict[str, Any]) -> Any:
    name, what = spelled.strip("_"), f"`{spelled}`"
    some = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Lazy))
    if reason := rowwise.obstacle(name, args, kwargs, some.dim()):
        refuse(what, reason)
    if torch.is_autocast_enabled("cpu"):
        refuse(what, "autocast is on")
    in_place = (spelled.endswith("_") and not spelled.endswith("__")) or spelled.startswith("__i")
    if kwargs.get("out") is not None or (in_place and not isinstance(args[0], Lazy)):
        refuse(what, "it writes into a tensor that is held whole")
    if name in rowwise.RESHAPES:
        func, args, kwargs = _reshaping(what, *args, *kwargs.values()), args[:1], {}

    leaves, structure = tree_flatten((args, kwargs))
    if name in rowwise.BROADCASTING:
        leaves = _aligned(what, leaves, recording)
    elif any(isinstance(leaf, Lazy) for leaf in leaves[1:]):
        refuse(what, "only its first operand may have a row per node")
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Lazy)]
    operands: list[Lazy] = [leaves[i] for i in places]
    inputs = [value_of(operand) for operand in operands]
    for leaf in leaves:
        if isinstance(leaf, Tensor) and not isinstance(leaf, Lazy):
            recording.constant(leaf)

    def call(blocks: list[Tensor]) -> Any:
        given = dict(zip(places, blocks, strict=True))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        return func(*args, **kwargs)

    first = operands[0].value
    results, result_structure = tree_flatten(call([operand.value.sample for operand in operands]))
    changes_first = first.changed

    def compute(position: int, blocks: list[Tensor]) -> Tensor:
        return tree_leaves(call([blocks[0].clone(), *blocks[1:]] if changes_first else blocks))[position]

    for position, result in enumerate(results):
        if not (isinstance(result, Tensor) and result.is_cpu and result.shape[:1] == (_SAMPLE_ROWS,)):
            refuse(what, "its result is not a tensor on the CPU with a row per node")
        value = RowWise(result, inputs, partial(compute, position))
        if result is not first.sample:
            results[position] = recording.stand_in(value, result)
            continue
        if value.item != first.value.item:
            refuse(what, "it changes a shape in place")
        if changes_first:
            first.value, first.version = value, result._version
        results[position] = operands[0]
    return tree_unflatten(results, result_structure)


def _aligned(what: str, leaves: list[Any], recording: Recording) -> list[Any]:
    """Operands that broadcast, with stand-ins for the ordinary tensors that have a row per node."""
    dims = max(leaf.dim() for leaf in leaves if isinstance(leaf, Tensor))
    if any(isinstance(leaf, Lazy) and leaf.dim() < dims for leaf in leaves):
        refuse(what, "it broadcasts the nodes along another dimension")
    return [
        recording.rows(f"an operand of {what}", leaf)
        if isinstance(leaf, Tensor) and leaf.dim() == dims and (len(leaf) != 1 or recording.count == 1)
        else leaf
        for leaf in leaves
    ]


def _reshaping(what: str, tensor: Tensor, *shape: Any) -> Callable[[Tensor], Tensor]:
    """The same change of shape, for any number of rows."""
    if len(shape) == 1 and isinstance(shape[0], (tuple, list)):
        shape = tuple(shape[0])
    rows, *item = shape or (None,)
    if rows != len(tensor) and not (rows == -1 and math.prod(item) == math.prod(tensor.shape[1:])):
        refuse(what, "it does not keep a row per node")
    return lambda block: block.reshape(len(block), *item)
