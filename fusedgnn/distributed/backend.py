"""`join`: start the ranks, and send their graph operations through the halo exchange."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fusedgnn.backends import selection
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.distributed import ranks
from fusedgnn.distributed.graph import ShardStructure
from fusedgnn.distributed.overlap import run_overlapped
from fusedgnn.graph.cache import own_index
from fusedgnn.ops.autograd import Call, execute


@contextmanager
def join(device: str | torch.device = "cpu", *, timeout: float = 300.0) -> Iterator[torch.device]:
    """Make this process a rank for the block, and yield its device.

    The process group is the one that torchrun describes: gloo, with NCCL for CUDA tensors. One that exists already
    is used as it is. With neither, there is a single rank. Choose any back end before the block.

    Args:
        device: "cpu" or "cuda". Without an index, a rank takes the GPU that its LOCAL_RANK names.
        timeout: The seconds that a rank waits for another before it raises `RankError`.
    """
    device = own_device(device)
    with current(device), ranks.group(device, timeout), _exchanging(selection.current_key(device)):
        yield device


def current(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU the current one, which NCCL, Triton and the random generator go by."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def own_device(name: str | torch.device) -> torch.device:
    """The device of this name for this process, which must exist."""
    kind, colon, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {name}")
    if kind == "cpu":
        return torch.device("cpu")
    index, count = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        cause = f"torch finds {count} GPUs" if torch.backends.cuda.is_built() else "this torch was built without CUDA"
        raise ValueError(f"there is no device cuda:{index}: {cause}")
    return torch.device("cuda", index)


class _Exchanging:
    """Stands in front of a back end, and gives it the pieces of a `ShardGraph`. Other graphs pass through."""

    differentiable = True

    def __init__(self, key: str) -> None:
        self._key, self._inner = key, selection.by_key(key)
        self.name = self._inner.name

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        structure = job.structure
        if isinstance(structure, ShardStructure):
            return run_overlapped(self._inner, job, operands)
        size = (structure.num_sources, structure.num_targets, structure.loops)
        call = Call(job.program, job.extents, job.dtypes, size, self._key, self._inner, structure)
        return list(execute(call, own_index(structure), operands))


@contextmanager
def _exchanging(key: str) -> Iterator[None]:
    """The stand-in takes the back end's own key, so that the dense products which go by that key stay the same."""
    inner, known = selection.by_key(key), selection._by_key
    if isinstance(inner, _Exchanging):
        yield
        return
    known[f"{key}#local"] = inner
    stand_in = known[key] = _Exchanging(f"{key}#local")
    try:
        yield
    finally:
        known[key] = stand_in._inner
