"""Training under a memory budget."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from fusedgnn import compat
from fusedgnn.backends import pool
from fusedgnn.native.process import after_fork
from fusedgnn.streaming import pages
from fusedgnn.streaming.pipeline import Pipeline, Saved
from fusedgnn.streaming.planning import Planner
from fusedgnn.streaming.scratch import Folder, disk_folder
from fusedgnn.streaming.sizes import parse_size
from fusedgnn.streaming.stores import DiskStore, PinnedStore, Store

MERGES = ("none", "size", "profile")
_SMALLEST = 1024  # bytes; the record of a smaller storage would outweigh it

# A model's next step finds its file again, with the pages still cached.
_stores: weakref.WeakKeyDictionary[Module, dict[Path | torch.device, Store]] = weakref.WeakKeyDictionary()
_planners: weakref.WeakKeyDictionary[Module, dict[tuple[Store, int], Planner]] = weakref.WeakKeyDictionary()
after_fork(_planners.clear)
after_fork(_stores.clear)


@contextmanager
def offload(model: Module, budget: int | str, *, folder: Folder = None, merge: str = "size") -> Iterator[None]:
    """Keep a training step's rise in memory within `budget`, by moving the activations that this block saves.

    They go to disk from the CPU, or to pinned host memory from a GPU, and come back just before they are needed.
    Gradients do not change. The backward pass may run inside the block or after it.

    Args:
        model: Any module.
        budget: Bytes, or a text such as "2GiB". Parameters, their gradients, inputs and up to 64 MiB come on top of
            it.
        folder: For the spill file, which has no name and goes with the model or the process. The default is the first
            temporary folder that is on a disk.
        merge: Which activations travel together. "size" joins small ones, and "none" moves each alone. "profile" times
            the model's first three steps at this budget, and from then on uses the stages that should wait least.

    Raises:
        BudgetError: When the forward pass is over, if the budget cannot hold one layer and one buffer.
        OSError: If the disk is full.
    """
    if not isinstance(model, Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if merge not in MERGES:
        raise ValueError(f"merge must be one of {', '.join(MERGES)}, not {merge!r}")
    size = parse_size(budget)
    devices = {parameter.device for parameter in model.parameters()}
    disk = disk_folder(folder) if not devices or torch.device("cpu") in devices else None
    pipelines: dict[torch.device, Pipeline] = {}
    pool.empty_cache()
    levels = {device: _in_use(device) for device in devices}

    def start(device: torch.device) -> Pipeline:
        store = _store(model, disk if disk and device.type == "cpu" else device)
        level = levels.get(device, _in_use(device))

        def rise() -> int:
            return _in_use(device) - level

        if merge == "profile":
            planner = _planners.setdefault(model, {}).setdefault((store, size), Planner(device))
            return planner.pipeline(store, size, rise)
        return Pipeline(store, size, rise, merges=merge == "size")

    def pack(tensor: Tensor) -> Saved:
        device = tensor.device
        if not _can_move(tensor) or (devices and device not in devices):
            return Saved(tensor)
        if device not in pipelines:
            pipelines[device] = start(device)
            pool.suspend_for(pipelines[device])
        return pipelines[device].pack(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.unpack()):
        yield
    for pipeline in pipelines.values():
        pipeline.settle()


def _in_use(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else pages.anonymous_bytes()


def _store(model: Module, place: Path | torch.device) -> Store:
    stores = _stores.setdefault(model, {})
    if place not in stores:
        stores[place] = DiskStore(place) if isinstance(place, Path) else PinnedStore(place)
    return stores[place]


def _can_move(tensor: Tensor) -> bool:
    """Whether a storage, a type and strides say all that there is to say about it."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        return False
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or compat.is_zero_tensor(tensor):
        return False
    return compat.has_storage(tensor) and tensor.untyped_storage().nbytes() >= _SMALLEST
