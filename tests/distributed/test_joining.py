"""`join` in a process group of the caller's own."""

import pytest
import torch
import torch.distributed as dist

from fusedgnn.distributed import join, ranks
from tests.distributed.launcher import on_ranks


def in_a_group_for_gpus_alone(rank, path):
    dist.destroy_process_group()
    # Like NCCL, this has nothing for host tensors.
    dist.init_process_group("cuda:gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    found = []
    for _ in range(2):
        with join():
            ranks.from_first(first := torch.tensor([rank + 5]))
            total, rows = ranks.total(torch.tensor([rank + 1])), ranks.gather(torch.full((rank + 1,), rank))
            found.append((int(first), int(total), rows.tolist(), ranks.on_each(lambda: rank)))
    return found, dist.is_initialized()


def test_host_tensors_get_through_a_group_that_takes_none(tmp_path):
    expected = [(5, 3, [0, 1, 1], [0, 1])] * 2, True
    assert on_ranks(2, in_a_group_for_gpus_alone, str(tmp_path / "store")) == (expected, expected)
