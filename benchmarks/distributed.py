"""Two one-thread ranks against one one-thread process, on mdual with random features."""

import os
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from common import located

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.training import train

CASES = {  # rounds, and the options of train
    "GCN, nodes": (3, {"epochs": 8}),
    "GCN, nodes, no dropout": (3, {"epochs": 8, "dropout": 0.0}),
    "GAT, nodes, no dropout": (3, {"epochs": 8, "dropout": 0.0, "model": "gat"}),
    "GCN, links (seven steps an epoch)": (1, {"epochs": 1, "task": "link"}),
}


def mesh():
    """mdual has no labels, so the node task gets eight random classes."""
    data = fg.load(located("meshes/mdual.graph"))
    data.y = torch.randint(8, (data.num_nodes,), generator=torch.Generator().manual_seed(0))
    return data


def compare(rank, folder):
    """The rivals take turns. Rank 0 also plays the single process, while rank 1 sleeps.

    Then both play it at once, which shows how much the machine gives two processes that never wait for each other.
    """
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    shard, whole = fg.distributed.load_shard(folder), mesh()
    rows = []
    for name, (rounds, options) in CASES.items():
        one, two, both = [], [], []
        for _ in range(rounds):
            if rank == 0:
                one.append(train(whole, features="random", **options)["seconds_per_epoch"])
            dist.barrier()
            two.append(train(shard, features="random", **options)["seconds_per_epoch"])
            both.append(train(whole, features="random", **options)["seconds_per_epoch"])
            dist.barrier()
        if rank == 0:
            one, two, both = map(statistics.median, (one, two, both))
            rows.append((name, f"{one * 1e3:,.0f}", f"{two * 1e3:,.0f}", f"{one / two:.2f}x", f"{2 * one / both:.2f}x"))
    if rank == 0:
        titles = "mdual", "One process, ms per epoch", "Two ranks, ms per epoch", "Speed-up", "Two separate runs"
        print(table(titles, rows), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # for both rivals, as `fusedgnn train` sets it
    data = mesh()
    partition = fg.partition.partition(fg.Graph.from_edge_index(data.edge_index, data.num_nodes), 2, method="metis")
    with tempfile.TemporaryDirectory() as folder:
        fg.distributed.write_shards(data, partition, folder)
        torch.multiprocessing.spawn(compare, args=(Path(folder),), nprocs=2)
