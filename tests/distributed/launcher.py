"""Runs a function on several ranks, over loopback."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

# Ranks are forked from one process that has done the imports, which cost more than the tests.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["fusedgnn.training", "fusedgnn.nn", "fusedgnn.cli", "torch._dynamo", "pytest"])


def be_rank(rank, size, folder, timeout, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))
    try:
        outcome = (work(rank, *arguments), "")
    except BaseException:
        outcome = (None, f"rank {rank}: {traceback.format_exc()}")
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))


def on_ranks(size, work, *arguments, timeout=120):
    """Calls `work(rank, *arguments)` on each of some new ranks, and returns the results; None for a killed rank."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            CONTEXT.Process(target=be_rank, args=(rank, size, folder, timeout, work, arguments)) for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(300)
                assert process.exitcode in (0, -9), "a rank hangs or has crashed"
        finally:
            for process in filter(CONTEXT.Process.is_alive, ranks):
                process.kill()
        files = [folder / str(rank) for rank in range(size)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (None, "") for file in files]
    results, failures = zip(*outcomes, strict=True)
    if any(failures):
        pytest.fail("\n".join(failures), pytrace=False)
    return results
