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

from fusedgnn.streaming import rowwise
from fusedgnn.streaming.tables import as_tensor
from fusedgnn.streaming.values import Given, RowWise, Value

_SAMPLE_ROWS = 2
_FACTS = {
    *("shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "element_size", "hash"),
    *("is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_sparse", "is_nested", "requires_grad", "grad_fn"),
}
_TAKE_ONLY_THE_TYPE = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}


def refuse(what: str, reason: str) -> NoReturn:
    raise ValueError(f"{what} cannot run block by block: {reason}")


class Recording:
    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self._constants: list[tuple[Tensor, int]] = []

    def stand_in(self, value: Value, sample: Tensor | None = None) -> Rows:
        rows = Rows._make_wrapper_subclass(Rows, (self.nodes, *value.item), dtype=value.dtype, device="cpu")  # type: ignore[arg-type]
        assert isinstance(rows, Rows)
        rows.recording, rows.sample = self, value.zeros(_SAMPLE_ROWS) if sample is None else sample
        rows.bind(value)
        return rows

    def rows(self, name: str, tensor: Any) -> Rows:
        """A stand-in for a tensor that has a row per node, unless it is one."""
        if isinstance(tensor, Rows):
            return tensor
        tensor = as_tensor(name, tensor)
        if len(tensor) != self.nodes:
            raise ValueError(f"{name} has {len(tensor)} rows, but the graph has {self.nodes} nodes")
        return self.stand_in(Given(self.constant(tensor)))

    def constant(self, tensor: Tensor) -> Tensor:
        """Note a tensor that will be read only after `forward` has returned."""
        if not tensor.is_inference():
            self._constants.append((tensor, tensor._version))
        return tensor

    def check_constants(self) -> None:
        for tensor, version in self._constants:
            if tensor._version != version:
                refuse("the model", f"it changes a tensor of shape {list(tensor.shape)} in place after using it")


class Rows(Tensor):
    recording: Recording
    sample: Tensor

    def bind(self, value: Value) -> None:
        self._value, self._bound_at = value, self.sample._version

    @property
    def value(self) -> Value:
        if self.sample._version != self._bound_at:
            refuse("an in-place operation", "it changes a node tensor through a view, and the tensor is used again")
        return self._value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<node tensor of shape {list(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        refuse(f"`{func}`", "it is called from compiled code")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelled = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name, kwargs = spelled.strip("_"), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _FACTS:
                return func(*args, **kwargs)
            if name in _TAKE_ONLY_THE_TYPE:
                return func(args[0].sample, *args[1:], **kwargs)
            if name in rowwise.CASTS:
                args = (args[0], *(each.sample if isinstance(each, Rows) else each for each in args[1:]))
                if not isinstance(args[0], Rows):
                    return func(*args, **kwargs)
            return _record(func, spelled, args, kwargs)


def _record(func: Callable[..., Any], spelled: str, args: Any, kwargs: dict[str, Any]) -> Any:
    name, what = spelled.strip("_"), f"`{spelled}`"
    some = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Rows))
    recording = some.recording
    if reason := rowwise.obstacle(name, args, kwargs, some.dim()):
        refuse(what, reason)
    if torch.is_autocast_enabled("cpu"):
        refuse(what, "autocast is on")
    in_place = (spelled.endswith("_") and not spelled.endswith("__")) or spelled.startswith("__i")
    if kwargs.get("out") is not None or (in_place and not isinstance(args[0], Rows)):
        refuse(what, "it writes into a tensor that is held whole")
    if name in rowwise.RESHAPES:
        func, args, kwargs = _reshaping(what, *args, *kwargs.values()), args[:1], {}

    leaves, structure = tree_flatten((args, kwargs))
    if name in rowwise.BROADCASTING:
        leaves = _aligned(what, leaves, recording)
    elif any(isinstance(leaf, Rows) for leaf in leaves[1:]):
        refuse(what, "only its first operand may have a row per node")
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Rows)]
    operands: list[Rows] = [leaves[i] for i in places]
    inputs = [operand.value for operand in operands]
    for leaf in leaves:
        if isinstance(leaf, Tensor) and not isinstance(leaf, Rows):
            recording.constant(leaf)

    def call(blocks: list[Tensor]) -> Any:
        given = dict(zip(places, blocks, strict=True))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        return func(*args, **kwargs)

    first = operands[0]
    results, result_structure = tree_flatten(call([operand.sample for operand in operands]))
    changes_first = first.sample._version != first._bound_at

    def compute(position: int, blocks: list[Tensor]) -> Tensor:
        return tree_leaves(call([blocks[0].clone(), *blocks[1:]] if changes_first else blocks))[position]

    for position, result in enumerate(results):
        if not (isinstance(result, Tensor) and result.is_cpu and result.shape[:1] == (_SAMPLE_ROWS,)):
            refuse(what, "its result is not a tensor on the CPU with a row per node")
        value = RowWise(result, inputs, partial(compute, position))
        if result is not first.sample:
            results[position] = recording.stand_in(value, result)
            continue
        if value.item != first._value.item:
            refuse(what, "it changes a shape in place")
        if changes_first:
            first.bind(value)
        results[position] = first
    return tree_unflatten(results, result_structure)


def _aligned(what: str, leaves: list[Any], recording: Recording) -> list[Any]:
    """Operands that broadcast, with stand-ins for the ordinary tensors that have a row per node."""
    dims = max(leaf.dim() for leaf in leaves if isinstance(leaf, Tensor))
    if any(isinstance(leaf, Rows) and leaf.dim() < dims for leaf in leaves):
        refuse(what, "it broadcasts the nodes along another dimension")
    return [
        recording.rows(f"an operand of {what}", leaf)
        if isinstance(leaf, Tensor) and leaf.dim() == dims and (len(leaf) != 1 or recording.nodes == 1)
        else leaf
        for leaf in leaves
    ]


def _reshaping(what: str, tensor: Rows, *shape: Any) -> Callable[[Tensor], Tensor]:
    """The same change of shape, for any number of rows."""
    if len(shape) == 1 and isinstance(shape[0], (tuple, list)):
        shape = tuple(shape[0])
    rows, *item = shape or (None,)
    if rows != len(tensor) and not (rows == -1 and math.prod(item) == math.prod(tensor.shape[1:])):
        refuse(what, "it does not keep a row per node")
    return lambda block: block.reshape(len(block), *item)
