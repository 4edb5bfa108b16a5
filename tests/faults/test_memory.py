"""Memory stays flat over 10,000 training steps, each on a new graph."""

import functools
import gc
import json
import sys
import weakref

import pytest
import torch
from torch_geometric.nn import ResGatedGraphConv

import fusedgnn as fg
from fusedgnn.bench import memory

STEPS, WARM_UP = 10_000, 1500
TURNS = (0, 2, 0, 1, 0, 2, 0, 3)  # the quick layers come up more often
CONTAINERS = (dict, list, set, weakref.WeakValueDictionary, weakref.WeakKeyDictionary)
FILLS_CACHES = pytest.mark.xfail(
    strict=True, reason="each new number is kept until node_of's and plan's caches are full"
)


def levels():
    """Resident bytes, Python's objects, and the size of every cache and container that a module of ours has."""
    resident, sizes = memory.reset_peak(), {}
    for name, module in sys.modules.copy().items():
        for key, value in vars(module).items() if name.startswith("fusedgnn") else ():
            if isinstance(value, functools._lru_cache_wrapper):
                sizes[f"{name}.{key}"] = value.cache_info().currsize
            elif isinstance(value, CONTAINERS) and not key.startswith("__"):
                sizes[f"{name}.{key}"] = len(value)
    return {"resident": resident, "objects": len(gc.get_objects()), "sizes": sizes}


def train_on_new_graphs(numbers):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = [fg.nn.GCNConv(8, 8), fg.nn.GATConv(8, 4, heads=2, dropout=0.1), fg.nn.SAGEConv(8, 8, "max")]
    layers.append(fg.accelerate(ResGatedGraphConv(8, 8)))
    optimizer = torch.optim.SGD([each for layer in layers for each in layer.parameters()], lr=1e-3)
    found = []
    for step, (nodes, extra) in enumerate(torch.randint(32, 64, (STEPS, 2)).tolist(), 1):
        # Sizes vary within one power of two. Schedules are kept for each, and the warm-up must meet them all.
        x, edge_index = torch.randn(nodes, 8), torch.randint(nodes, (2, 4 * nodes + extra))
        with fg.explain() as log:
            out = layers[TURNS[step % len(TURNS)]](x, edge_index)
            if step % 15 == 0:  # a new function each time
                number = 3 + 1 / step if numbers == "never repeat" else 3.5
                graph = fg.Graph.from_edge_index(edge_index, nodes)
                out = fg.propagate(graph, lambda x_j, scale=number: (x_j * scale).tanh(), "mean", x=out)
            out.square().mean().backward()
        assert log
        assert all(entry.fused for entry in log), log
        optimizer.step()
        optimizer.zero_grad()
        if step in (WARM_UP, STEPS):
            found.append(levels())
    print(json.dumps(found))


@pytest.mark.slow
@pytest.mark.needs_c
@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
@pytest.mark.parametrize("numbers", ["repeat", pytest.param("never repeat", marks=FILLS_CACHES)])
def test_memory_stays_flat(run_as_script, numbers):
    early, late = json.loads(run_as_script(numbers))
    assert late["resident"] - early["resident"] < 3 * 2**20  # 370 bytes a step; the allocator alone can add 1 MiB
    assert late["objects"] - early["objects"] < 500
    assert early["sizes"]["fusedgnn.backends.cpu.schedule.default_schedule"] > 0
    grown = {name: size for name, size in late["sizes"].items() if size > early["sizes"].get(name, 0) + 2}
    assert not grown


if __name__ == "__main__":
    train_on_new_graphs(sys.argv[1])
