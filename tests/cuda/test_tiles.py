"""The schedule of flat tiles, where it differs from that of rows."""

import copy
import math

import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg

import fusedgnn as fg
from fusedgnn.backends.cuda import executable, runtime
from fusedgnn.backends.cuda.measuring import TILES
from tests.cuda.counting import Counter
from tests.nn.test_edge_networks import CONTENTS, Layer, check, derivatives, graph, network
from tests.oracles import dense_spmm, graph_of
from tests.slow import slow, slow_except

pytestmark = pytest.mark.needs_triton


@pytest.fixture(autouse=True)
def _on_tiles():
    torch.manual_seed(0)
    with fg.backend("cuda", schedule="tiles"):
        yield


def only(monkeypatch, way):
    usual = executable.Executable._modelled
    monkeypatch.setattr(
        executable.Executable, "_modelled", lambda self, *rest: [way] if self.matrices else usual(self, *rest)
    )


@pytest.fixture
def sources(monkeypatch):
    """Of the kernels that run."""
    seen, kernel_of = [], runtime.kernel_of
    monkeypatch.setattr(runtime, "kernel_of", lambda source: (seen.append(source), kernel_of(source))[1])
    return seen


@pytest.mark.parametrize("way", [*TILES, "torch"])
@pytest.mark.parametrize(("aggr", "order"), [("mean", 1), slow("sum", 2), slow("max", 2)])
def test_a_network_whichever_products_go_to_cublas(aggr, order, way, device, monkeypatch, sources):
    only(monkeypatch, way)
    log = check(network(12, aggr).to(device), *(each.to(device) for each in graph(12, 300)), order)
    assert {entry.way for entry in log} == {way}
    uses = [any(call in source for source in sources) for call in ("tl.dot(", "tl.dot(tl.trans(")]
    assert uses == [kind not in TILES.get(way, kind) for kind in ("product", "outer")]


@pytest.mark.parametrize("way", ["tiles", slow("tiles-cublas")])
@pytest.mark.parametrize("name", slow_except(CONTENTS, "vector features"))
def test_what_networks_contain(name, way, device, monkeypatch):
    only(monkeypatch, way)
    check(CONTENTS[name]().to(device), *(each.to(device) for each in graph(12)))


def test_a_new_graph_takes_one_kernel_each_way_and_no_grouping(device):
    layer, (x, index) = fg.accelerate(network(12)).to(device), (each.to(device) for each in graph(12))
    with Counter() as counter:
        layer(x, index).sum().backward()
    assert (counter.kernels, [each for each in counter.operations if "sort" in each]) == (["kernel"] * 2, [])


@pytest.mark.parametrize("backward", ["tiles-cublas", "torch"])
def test_a_max_saves_its_winners_so_the_passes_may_round_differently(backward, device, monkeypatch):
    net = nn.Sequential(nn.Linear(12, 12, bias=False), nn.ReLU(), nn.Linear(12, 12, bias=False))
    stock, index = (
        Layer(lambda x_i, x_j, net: net(x_i * x_j), "max", net=net).float().to(device),
        graph(12)[1].to(device),
    )
    for weight in stock.parameters():  # whole numbers, so that messages tie exactly
        weight.detach().random_(1, 3)
    x = torch.randint(1, 3, (20, 12)).float().to(device).requires_grad_()
    out = fg.accelerate(copy.deepcopy(stock))(x, index)
    only(monkeypatch, backward)
    multiply = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: multiply(a, b, out=out).mul_(1 + 1e-6))
    with fg.explain() as log:
        actual = torch.autograd.grad(out.sum(), x)[0]
    assert log[0].way == backward
    expected = torch.autograd.grad(stock.double()(x.double(), index).sum(), x)[0]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reduce", ["max", "min"])
def test_atomic_extremes_order_every_sign_and_keep_nan(reduce, dtype, device):
    values = torch.tensor([-math.inf, -2, -1, -0.0, 0, 1, 2, math.inf, math.nan, -math.nan], dtype=dtype)[:, None]
    pairs = graph_of([(end, 10 * a + b) for a in range(10) for b in range(10) for end in (a, b)], size=(10, 101))
    with fg.explain() as log:
        out = fg.spmm(
            fg.Graph.from_edge_index(pairs.edge_index.to(device), size=(10, 101)), values.to(device), reduce=reduce
        )
    torch.testing.assert_close(out.cpu(), dense_spmm(pairs, values, reduce=reduce), equal_nan=True)
    assert log[0].way == "tiles"


def test_a_replaced_loop_reaches_no_weight_s_gradient(device, monkeypatch):
    only(monkeypatch, "tiles-cublas")
    stock, index = (
        pyg.GATv2Conv(4, 4, 2, edge_dim=3, fill_value=1.0).double(),
        torch.tensor([[0, 1, 2, 1], [1, 1, 0, 0]]),
    )
    x, features = torch.randn(3, 4).double(), torch.randn(4, 3).double().index_fill(0, torch.tensor(1), math.nan)
    found = []
    for layer in (stock.to(device), fg.accelerate(copy.deepcopy(stock))):
        out = layer(x.to(device), index.to(device), features.to(device))
        found.append([out, *torch.autograd.grad(out.sin().sum(), layer.lin_edge.weight)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("setting", "expected"), [("highest", '"tf32x3"'), ("high", '"tf32"'), ("autocast", "tl.float16")]
)
def test_precision_follows_torch(setting, expected, device, sources):
    net = nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12))
    stock, (x, index) = Layer(lambda x_i, x_j, net: net(x_i * x_j), net=net).to(device), graph(12)
    x, index = x.to(device), index.to(device)
    wanted, layer = derivatives(stock, x, index, 1), fg.accelerate(copy.deepcopy(stock).float())
    torch.set_float32_matmul_precision("high" if setting == "high" else "highest")
    try:
        with torch.autocast(x.device.type, torch.float16, setting == "autocast"):
            actual = derivatives(layer, x.detach().float().requires_grad_(), index, 1)
    finally:
        torch.set_float32_matmul_precision("highest")
    for one, other in zip(actual, wanted, strict=True):
        assert (one - other).norm() < (1e-5 if setting == "highest" else 3e-2) * other.norm()
    assert [expected in source for source in sources if "tl.dot" in source] == [True, True]


def test_deterministic_mode_runs_only_sorted_rows(device, sources, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with Counter() as counter:
        log = check(network(12).to(device), *(each.to(device) for each in graph(12, 40)), fuses=False)
    assert {entry.way for entry in log if entry.fused} == {"rows"}
    assert any("sort" in each for each in counter.operations)
    assert not any("atomic" in source for source in sources)
