"""See torch's own operations: matrix products are dense work, and all else that touches memory is glue."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from fusedgnn import compat
from fusedgnn.sim.bandwidth import Traffic

#: Is given an operation's category, name and traffic.
Observer = Callable[[str, str, Traffic], object]

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "_sparse_addmm"})
_NO_TRAFFIC = frozenset(
    {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize", "set", "_unsafe_view"}
    | {"_local_scalar_dense", "_efficientzerotensor", "_sparse_coo_tensor_with_dims_and_tensors"}
    | {"sparse_compressed_tensor", "_sparse_compressed_tensor_with_dims"}
)
# These take only the shape of their first argument, or overwrite it.
_FIRST_UNREAD = frozenset(
    {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full"}
    | {"copy", "fill", "zero", "bernoulli", "uniform", "normal", "random"}
)
# These read as much of their first argument as they return.
_GATHERS = frozenset({"index", "index_select", "gather", "embedding", "take"})


def _bytes(tensor: torch.Tensor) -> int:
    if tensor.layout is not torch.strided:
        return compat.stored_count(tensor) * (tensor.element_size() + 4)
    if tensor.is_nested:
        return tensor.numel() * tensor.element_size()
    # A broadcast dimension is stored once.
    sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return prod(sizes) * tensor.element_size()


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in compat.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def classify(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> tuple[str, str, Traffic] | None:
    """The category, name and traffic of a call of a torch operator; None if it moves no data."""
    name = func.overloadpacket.__name__.removesuffix("_")
    if func.namespace != "aten" or func.is_view or torch.Tag.inplace_view in func.tags or name in _NO_TRAFFIC:
        return None
    inputs = _tensors([args, [value for key, value in kwargs.items() if key != "out"]])
    outputs = _tensors(result) or (_tensors(args[:1]) if compat.is_mutable(func) else [])
    if not outputs and name != "equal":  # a question about shapes
        return None
    written = sum(map(_bytes, outputs))
    read = sum(map(_bytes, inputs[name in _FIRST_UNREAD or name in _GATHERS :])) + written * (name in _GATHERS)
    if name in _PRODUCTS:
        left, right = inputs[-2:]
        columns = right.shape[-1] if right.dim() > 1 else 1
        for factor, width in ((left, columns), (right, left.shape[0])):
            if factor.layout is not torch.strided:
                gathered = compat.stored_count(factor) * width
                return "sparse", name, Traffic(_bytes(factor) + gathered * factor.element_size(), written, 2 * gathered)
        return "dense", name, Traffic(read, written, 2 * left.numel() * columns)
    if flops := _library_flops(func, name, args, kwargs, result):
        return "dense", name, Traffic(read, written, flops)
    return "glue", name, Traffic(read, written, 0)


def _library_flops(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """The products inside convolutions and dense attention."""
    if "convolution" not in name and "attention" not in name:
        return 0
    from torch.utils.flop_counter import flop_registry  # which imports Triton

    formula = flop_registry.get(getattr(torch.ops.aten, name.replace("_for_cpu", ""), None))
    return formula(*args, **kwargs, out_val=result) if formula else 0


class Watcher(compat.TorchDispatchMode):
    """Shows an observer the operations of this thread, and of the backward passes that it starts."""

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, `linear` and its like arrive whole.
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(compat.COMPOSITE_KEY):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if found := classify(func, args, kwargs, result):
            self.observe(*found)
        return result
