"""`join`: make this process a rank, on its own device."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fusedgnn.distributed import ranks


@contextmanager
def join(device: str | torch.device = "cpu", *, timeout: float = 300.0) -> Iterator[torch.device]:
    """Make this process a rank for the block, and yield its device.

    The process group is the one that torchrun describes: gloo, with NCCL for CUDA tensors. One that exists already
    is used as it is, with a gloo group beside it if it has only NCCL. With neither, there is a single rank.

    Args:
        device: "cpu" or "cuda". Without an index, a rank takes the GPU that its LOCAL_RANK names.
        timeout: The seconds that a rank waits for another before it raises `RankError`.
    """
    device = own_device(device)
    with current(device), ranks.group(device, timeout):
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
