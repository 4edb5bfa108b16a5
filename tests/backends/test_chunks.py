"""Programs run over chunks of edges: against the reference back end, and as a GPU's way to save memory."""

import copy
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fusedgnn as fg
from fusedgnn.backends import chunks
from tests.nn.test_edge_networks import CONTENTS, Layer, check, derivatives, gate, graph, network
from tests.random_programs import Case, assert_agree, using
from tests.slow import slow_except


class InChunks:
    name, differentiable = "chunks", False

    def run(self, job, operands):
        return chunks.run_in_chunks(job, operands)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 32)
    monkeypatch.setattr("fusedgnn.codegen.triton.steps.WIDEST_MATRIX", 0)  # as for a network too wide for tiles


@pytest.mark.parametrize("seed", slow_except(range(60), *range(12)))
def test_random_programs(seed):
    case, order = Case.random(seed, 2 + seed % 2, dtype=torch.float64), 2 - seed % 2
    with fg.backend("reference"):
        expected = case.derivatives(order)
    with using(InChunks()):
        assert_agree(case.derivatives(order), expected)


NETWORKS = {
    "sum": lambda: network(12),
    "max": lambda: network(12, "max"),
    "norms": CONTENTS["norms"],
    "batch norm": lambda: Layer(
        lambda x_i, x_j, net, **parts: net(gate(x_i, x_j, **parts)).tanh(),
        lin=torch.nn.Linear(24, 12),
        norm=torch.nn.BatchNorm1d(12),
        net=torch.nn.Linear(12, 100),
    ),
}


@pytest.mark.needs_triton
@pytest.mark.parametrize("edges", [0, 150])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_gpu_that_prefers_memory(name, edges, device):
    if name == "batch norm" and not edges:
        pytest.skip("BatchNorm has no statistics of no edges")
    with fg.backend("cuda"):
        log = check(NETWORKS[name]().to(device), *(each.to(device) for each in graph(12, edges)), 2, "memory")
    ways = {entry.way for entry in log if entry.op.startswith("Layer")}
    assert ways == {"torch"} or (not edges and {entry.tier for entry in log} == {"jit"})  # with nothing to multiply


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.values = max(self.values, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.needs_triton
def test_it_stores_nothing_per_edge_and_multiplies_at_most_twice_as_much(device):
    stock, inputs = network(12).to(device), [each.to(device) for each in graph(12, 1000)]
    found = []
    for layer in (stock, fg.accelerate(copy.deepcopy(stock), prefer="memory")):
        counter = FlopCounterMode(display=False)
        counter.mod_tracker = MagicMock(parents={"Global"})
        with fg.backend("cuda"), counter, LargestTensor() as largest:
            derivatives(layer, *inputs, order=1)
        found.append((counter.get_total_flops(), largest.values))
    (stock_flops, stock_values), (flops, values) = found
    assert 0 < flops <= 2 * stock_flops
    assert values < 1000 * 12 <= stock_values
