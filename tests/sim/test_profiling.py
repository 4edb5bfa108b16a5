import json
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.nn.models import GAT, GCN

import fusedgnn as fg
from fusedgnn.graph.structure import Structure
from fusedgnn.sim import A100, Piuma, Xeon
from fusedgnn.sim.ipu import Ipu
from fusedgnn.sim.profiling import OGB_GRAPHS, Host, profile, project, project_gcn, reuse
from fusedgnn.sim.profiling.plots import sparse_share
from fusedgnn.sim.profiling.sampler import batch_sources
from tests.oracles import randn, random_graph

NODES, EDGES = 400, 3000
GRAPH = random_graph(NODES, NODES, EDGES)
INDEX, X = GRAPH.edge_index, randn(NODES, 128)


def names(result, category):
    return {each.name for each in result.operations if each.category == category}


def test_a_fused_model_is_measured_on_the_code_that_it_runs():
    model, modes = fg.accelerate(GCN(128, 128, 2)), []
    model.register_forward_hook(lambda *_: modes.append(torch._C._len_torch_dispatch_stack()))
    with fg.explain() as log:
        result = profile(model, X, INDEX, backward=True, repeats=1)
    assert {(entry.backend, entry.fused) for entry in log} == {("cpu", True)}
    assert modes == [0, 0, 0]
    assert names(result, "sparse") == {"spmm", "spmm.backward"}
    assert set() < names(result, "dense") <= {"linear", "mm"}
    assert {"relu", "threshold_backward", "Python"} <= names(result, "glue")
    assert result.seconds == pytest.approx(sum(result.breakdown.values()))
    assert result.breakdown["transfer"] == result.breakdown["sampling"] == 0
    assert json.loads(json.dumps(result.as_dict()))["seconds"] == result.seconds


def test_pygs_per_edge_work_is_sparse():
    result = profile(GAT(128, 8, 2), X, INDEX, backward=True, repeats=1)
    assert {"index_select", "scatter_add_", "leaky_relu", "exp", "mul", "gather"} <= names(result, "sparse")
    assert names(result, "dense") == {"linear", "mm"}
    assert "relu" in names(result, "glue")


def test_node_work_stays_dense_with_as_many_edges_as_nodes():
    cycle = torch.stack([torch.arange(NODES), torch.arange(NODES).roll(1)])
    result = profile(pyg.SAGEConv(128, 8), X, cycle, repeats=1)
    assert names(result, "dense") == {"linear"}
    assert "index_select" in names(result, "sparse")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_product_with_a_sparse_matrix_is_sparse(layout):
    matrix = torch.eye(NODES).to_sparse(layout=layout)
    result = profile(lambda x: matrix @ x, X, repeats=1)
    assert (names(result, "sparse"), names(result, "dense")) == ({"matmul"}, set())


def test_sampling_and_transfer_count_where_they_occur():
    data, seen = Data(X, INDEX), []
    loader = fg.sampling.NeighborLoader(data, [3], batch_size=NODES // 2)
    result = profile(lambda batch: seen.append(batch.x.device.type), batches=loader, device="meta", repeats=1)
    assert seen == ["meta"] * 3
    assert min(result.breakdown["sampling"], result.breakdown["transfer"]) > 0
    profile(lambda graph: None, data, device="meta", repeats=1)
    assert data.x.is_cpu


def test_the_model_and_the_generator_are_left_as_they_were():
    model = GCN(128, 8, 2, norm="batch_norm", dropout=0.5)
    state, random = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    profile(model, X, INDEX, backward=True, repeats=1)
    project(model, X, INDEX, devices="xeon", backward=True)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert type(model.convs[0]) is pyg.GCNConv


def test_a_layer_by_hand():
    nodes, edges, width = 1000, 9000, 16
    sparse = 8 * (nodes + 1) + (edges + nodes) * (4 + 4 * width + 4) + nodes * (4 + 4 * width)
    dense = 4 * (2 * nodes + width) * width
    devices = [Xeon(memory_gbps=1), Piuma(cores=1, dram_gbps=1, core_gflops=1), A100(link_gbps=1)]
    xeon, piuma, a100 = project_gcn(nodes, edges, (width, width), devices=devices)
    assert xeon.seconds == pytest.approx((sparse + dense) / 1e9)
    assert piuma.breakdown["dense"] == pytest.approx(2 * nodes * width * width / 1e9)
    assert a100.breakdown["transfer"] == pytest.approx(
        (8 * nodes * width + 8 * (nodes + 1) + 4 * (edges + nodes)) / 1e9
    )


def test_counts_give_what_a_recorded_gcn_on_a_random_graph_gives():
    devices = [Host(l2_mb=0.01), Xeon(), A100(), Piuma(), Ipu(tiles=4)]
    recorded = project(GCN(128, 32, 3, 40), X, INDEX, devices=devices)
    for real, counted in zip(recorded, project_gcn(NODES, EDGES, (128, 32, 32, 40), devices=devices), strict=True):
        assert counted.breakdown == pytest.approx(real.breakdown, rel=0.15 if real.device.name == "ipu" else 0.05)


def test_the_ipus_projection_is_its_simulation():
    model, device = fg.accelerate(GAT(128, 8, 2)), Ipu(ipus=2, tiles=4)
    with fg.backend("ipu", device=device) as simulator, torch.no_grad():
        model(X, INDEX)
    (projected,) = project(model, X, INDEX, devices=device)
    expected = simulator.report().breakdown
    assert {name: projected.breakdown[name] for name in expected} == pytest.approx(expected)


def test_graphs_that_do_not_fit_are_said_not_to():
    devices = ["xeon", "a100", "piuma", "ipu"]
    results = {name: project_gcn(*size, (128, 256, 256, 40), devices=devices) for name, size in OGB_GRAPHS.items()}
    assert len(results) == 9
    assert [name for name, (_, a100, _, _) in results.items() if a100.misfit] == ["papers"]
    assert all(xeon.seconds and piuma.seconds for xeon, _, piuma, _ in results.values())
    ipu = results["arxiv"][-1]
    assert ipu.seconds is None
    enough = int(ipu.misfit.split()[1])
    fewer, fitting = project_gcn(
        *OGB_GRAPHS["arxiv"], (128, 256, 256, 40), devices=[Ipu(ipus=enough - 1), Ipu(ipus=enough)]
    )
    assert "does not fit" in str(fewer)
    assert fitting.seconds > 0
    assert "needs larger tiles; node" in project(GCN(128, 128, 1), X, INDEX, devices=Ipu(tile_bytes=4000))[0].misfit


@pytest.mark.parametrize("most_gathers", [1 << 22, 10_000], ids=["every row", "sampled rows"])
def test_the_cache_model_follows_an_lru_cache(monkeypatch, most_gathers):
    monkeypatch.setattr(reuse, "_MOST_GATHERS", most_gathers)
    data = fg.load("rmat:scale=12,edge_factor=6")
    structure = Structure(data.edge_index.int().numpy(), data.num_nodes, data.num_nodes)
    layout = structure.layout("target")
    for capacity in (50, 500, 5000):
        cache, hits = OrderedDict(), 0
        for row in layout.neighbours[: layout.num_edges].tolist():
            hits += cache.pop(row, 0)
            cache[row] = 1
            if len(cache) > capacity:
                cache.popitem(last=False)
        assert reuse.hit_share(structure, "target", capacity) == pytest.approx(hits / layout.num_edges, abs=0.04)


def test_the_sparse_share_grows_with_size_and_density():
    shares = np.array([[sparse_share(Host(), n, int(d * n * n), 256) for n in (10**4, 10**6)] for d in (1e-4, 1e-3)])
    assert (np.diff(shares, axis=0) > 0).all()
    assert (np.diff(shares, axis=1) > 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: profile("gcn"), "model must be"),
        (lambda: profile(torch.relu, X, repeats=0), "repeats"),
        (lambda: profile(torch.relu, X, backward=True), "no tensor that requires a gradient"),
        (lambda: profile(torch.relu, batches=iter([X])), "batches ran out"),
        (lambda: project(torch.relu, X, devices="tpu"), "unknown device 'tpu'"),
        (lambda: project(torch.relu, X.to("meta"), devices="xeon"), "on the CPU"),
        (lambda: project_gcn(0, 5, (4, 4)), "nodes"),
        (lambda: project_gcn(5, -1, (4, 4)), "edges"),
        (lambda: project_gcn(5, 5, (4,)), "widths"),
        (lambda: project_gcn(5, 5, (4, 0.5)), "widths"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_batch_holds_its_nodes_and_each_neighbour_once():
    nodes, edges, size = 20_000, 300_000, 500
    sources, targets = torch.randint(nodes, (2, edges), generator=torch.Generator().manual_seed(0))
    batches = torch.arange(nodes).split(size)
    counted = sum(len(torch.cat([own, sources[torch.isin(targets, own)]]).unique()) for own in batches)
    assert batch_sources(nodes, edges, size) == pytest.approx(counted, rel=0.01)


def test_the_host_samples_only_a_graph_that_does_not_fit():
    def projected(name, **options):
        return fg.sim.project_gcn(*fg.sim.OGB_GRAPHS[name], (128, 256, 40), devices=["a100"], **options)[0]

    assert projected("papers").misfit
    assert projected("arxiv", batch_size=1024).breakdown == projected("arxiv").breakdown
    sampled = projected("papers", batch_size=1024)
    assert sampled.breakdown["sampling"] > 2 * fg.sim.OGB_GRAPHS["papers"][1] * 100e-9
    assert "smaller batch" in projected("papers", batch_size=10**8).misfit
