"""The process group and its collectives. Without a group there is one rank, and nothing is sent."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


_for_host: Any = None  # a gloo group, beside a default one that takes no host tensors


class RankError(ConnectionError):
    """Another rank has died, or did not answer in time."""


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _has_group() else 0


def size() -> int:
    return dist.get_world_size() if _has_group() else 1


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = re.sub(r"^\[.*?\] ", "", str(error).partition("\n")[0]).partition(". ")[0]  # less gloo's source line
        own = rank() if _has_group() else os.environ.get("RANK", 0)
        raise RankError(f"rank {own} lost another rank, which has died or did not answer in time ({cause})") from error


@contextmanager
def group(device: torch.device, timeout: float) -> Iterator[None]:
    """The group that exists already, or for this block the one that torchrun's variables describe."""
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout}")
    if _has_group() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        with _host_group(timeout):
            yield
        return
    with _communicating():
        # Ids, labels and other small things stay in host memory, so gloo serves beside NCCL.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def _host_group(timeout: float) -> Iterator[None]:
    global _for_host
    if size() == 1 or _for_host is not None or "cpu:" in dist.get_backend_config():
        yield
        return
    with _communicating():
        _for_host = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    try:
        yield
    finally:
        ended, _for_host = _for_host, None
        if _has_group():
            dist.destroy_process_group(ended)


def _group_for(tensor: Tensor) -> Any:
    return _for_host if tensor.is_cpu else None


def total(tensor: Tensor) -> Tensor:
    """The sum over the ranks, in place."""
    if size() > 1:
        with _communicating():
            dist.all_reduce(tensor, group=_group_for(tensor))
    return tensor


def from_first(tensor: Tensor) -> None:
    """Overwrites the tensor with rank 0's."""
    if size() > 1:
        with _communicating():
            dist.broadcast(tensor, 0, group=_group_for(tensor))


def start_exchange(outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]) -> Callable[[], None]:
    """Starts to send `sent[r]` rows to each rank r and to receive `received[r]`. Returns the function that waits."""
    if size() == 1:
        incoming.copy_(outgoing)
        return lambda: None
    with _communicating():
        work = dist.all_to_all_single(incoming, outgoing, received, sent, group=_group_for(outgoing), async_op=True)

    def wait() -> None:
        with _communicating():
            work.wait()

    return wait


def exchange_counts(counts: list[int]) -> list[int]:
    """Tells each rank r `counts[r]`, and returns what each told this one."""
    told, ones = torch.empty(size(), dtype=torch.long), [1] * size()
    start_exchange(torch.tensor(counts), ones, told, ones)()
    return told.tolist()


def gather(rows: Tensor) -> Tensor:
    """Every rank's rows, in the order of the ranks. Their numbers may differ."""
    sent = [len(rows)] * size()
    received = exchange_counts(sent)
    gathered = rows.new_empty((sum(received), *rows.shape[1:]))
    start_exchange(torch.cat([rows.detach()] * size()), sent, gathered, received)()
    return gathered


def on_each(work: Callable[[], T]) -> list[T]:
    """Each rank's result of `work`. If bad input stops it on one rank, all of them raise that error."""
    if size() == 1:
        return [work()]
    try:
        outcome: Any = work()
    except (ValueError, IndexError, OSError) as error:
        outcome = error
    outcomes: list[Any] = [None] * size()
    with _communicating():
        dist.all_gather_object(outcomes, outcome, group=_for_host)
    for each in (outcome, *outcomes):
        if isinstance(each, Exception):
            raise each
    return outcomes


def agree(what: str, describe: Callable[[], dict[str, Any]]) -> None:
    """Unless all ranks describe the same facts, all raise one error that names the first difference."""
    first, *others = on_each(describe)
    for other, facts in enumerate(others, 1):
        for name in first | facts:
            if first.get(name) != facts.get(name):
                mine, theirs = (each.get(name, "not given") for each in (first, facts))
                raise ValueError(f"the ranks' {what} differ: {name} is {mine} on rank 0, but {theirs} on rank {other}")


def pooled_moments(count: int, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, and each column's mean and biased variance, of all ranks' rows, from those of this rank's."""
    first = mean.double()
    sums = torch.stack([torch.ones_like(first), first, variance + first.square()])
    counts, first, second = total(count * sums if count else sums.zero_())
    first, second = first / counts, second / counts
    return counts[0], first.to(mean.dtype), (second - first.square()).clamp_(min=0).to(mean.dtype)
