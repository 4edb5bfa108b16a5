"""Layers on a GPU's tensors. Under the interpreter the device is the CPU, treated as a GPU would be."""

import copy

import pytest
import torch
from torch_geometric import nn as pyg

import fusedgnn as fg
from fusedgnn.bench import suite
from tests.cuda.counting import Counter
from tests.cuda.pretending import as_on_a_gpu
from tests.layer_cases import ATTENDING, LAYERS, gradients, random_edges, twins
from tests.oracles import on_cuda, randn

pytestmark = pytest.mark.needs_triton


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def layer_case(name):
    """Our layer and PyG's, and their arguments, with the options that make tensors of their own."""
    options, extra = {}, {}
    if name in ATTENDING:
        options, extra = {"edge_dim": 2}, {"edge_attr": randn(45, 2, dtype=torch.float64)}
    elif name in ("GCNConv", "GraphConv"):
        extra = {"edge_weight": randn(45, dtype=torch.float64).abs()}
    if name == "GatedGraph":
        stock = pyg.ResGatedGraphConv(5, 3).double()
        ours = fg.accelerate(copy.deepcopy(stock))
    else:
        ours, stock = twins(name, **options)
    return ours, stock, {"x": randn(11, 5, dtype=torch.float64), "edge_index": random_edges()[:, -45:], **extra}


@pytest.mark.parametrize("name", [*LAYERS, "GatedGraph"])
def test_a_layer_follows_its_tensors(name, device):
    ours, stock, arguments = layer_case(name)
    expected = stock(**arguments)
    ours, arguments = ours.to(device), {key: value.to(device) for key, value in arguments.items()}
    # A tensor that is made with no device would be on the CPU beside a GPU's. Here it is on one that holds no values.
    with fg.backend("cuda"), fg.explain() as log:
        with torch.device("meta"):
            out = ours(**arguments)
        actual = [out, *gradients([out.cpu()], ours, [])]
    assert on_cuda(log)
    torch.testing.assert_close(actual, [expected, *gradients([expected], stock, [])], check_device=False)


@pytest.mark.parametrize("name", [*LAYERS, "GatedGraph"])
def test_a_step_on_a_new_graph_never_makes_the_host_wait(name, device):
    layer, _, arguments = layer_case(name)
    layer, arguments = layer.to(device), {key: value.to(device) for key, value in arguments.items()}
    with as_on_a_gpu(device), fg.explain() as log, Counter() as counter:
        layer(**arguments).sum().backward()
    assert on_cuda(log)
    assert counter.waits == []


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_shared_between_two_devices(name, device):
    ours, stock, arguments = layer_case(name)
    expected = stock(**arguments)
    with fg.backend("hybrid", host="reference", share=0.5), fg.explain() as log:
        out = ours.to(device)(**{key: value.to(device) for key, value in arguments.items()})
        actual = [out, *gradients([out.cpu()], ours, [])]
    assert {entry.backend for entry in log} == {"hybrid"}
    assert all(entry.target for entry in log)  # which only kernels have
    torch.testing.assert_close(actual, [expected, *gradients([expected], stock, [])], check_device=False)


def test_the_benchmark_checks_and_times_a_model(device):
    with fg.backend("cuda"):
        (row,) = suite.run_on_device(device, "erdos-renyi:nodes=12,edges=40", ["gcn"], [4], budget=0)["cases"]
    assert {name: len(found["samples"]) for name, found in row["rivals"].items()} == {
        "fusedgnn": 3,
        "pyg": 3,
        "pyg-csr": 3,
    }
