import copy
import pickle
import sys
from functools import partial

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.graph import internal
from fusedgnn.partition import Partition, partition
from fusedgnn.program.expr import Domain
from fusedgnn.sim.ipu import DoesNotFit, Ipu, matrix_bytes
from fusedgnn.sim.ipu.blocks import Blocks
from fusedgnn.sim.ipu.counts import expected_loads
from fusedgnn.sim.ipu.fitting import Setup
from fusedgnn.sim.ipu.placement import place
from fusedgnn.sim.ipu.supersteps import busiest_link
from tests.oracles import GRAPHS, OPERATIONS, check, derivatives, graph_of, operation, randn, random_graph

SMALL = {"ipus": 2, "tiles": 2, "partition": "block"}
# Nodes 0 and 1 are on tile 0, nodes 2 and 3 on tile 1. Tile 0 reads node 2; tile 1 reads nodes 0 and 1.
TWO_TILES = [(1, 0), (2, 0), (2, 1), (0, 2), (1, 2), (3, 2), (0, 3)]


def two_tiles(width=1, backward=False, **options):
    graph = graph_of(TWO_TILES)
    x, weight = randn(4, width).requires_grad_(backward), randn(7)
    with fg.backend("ipu", partition=Partition.from_assignment(graph, [0, 0, 1, 1], 2), **options) as device:
        out = fg.spmm(graph, x, weight)
        if backward:
            device.reset()
            out.backward(out)
    return device


def ring(nodes, reach=3):
    return graph_of([((i + step) % nodes, i) for i in range(nodes) for step in range(-reach, reach + 1)])


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("options", [SMALL, {}], ids=["four tiles", "more tiles than nodes"])
def test_values_and_gradients(name, graph, options):
    graph = GRAPHS[graph]()
    ours, dense, tensors = operation(name, graph)
    with fg.backend("ipu", **options), fg.explain() as log:
        check(ours, dense, graph, *tensors, tolerance=1e-4)
        actual = derivatives(partial(ours, graph), tensors)
    assert {entry.backend for entry in log} == {"ipu"}
    torch.testing.assert_close(actual, derivatives(partial(ours, graph), tensors), rtol=0, atol=0)


def test_second_derivatives():
    graph = GRAPHS["square"]()
    ours, dense, tensors = operation("sum", graph)
    with fg.backend("ipu", **SMALL):
        check(ours, dense, graph, *tensors, order=2)


@pytest.mark.parametrize("method", [None, "block", "balanced"])
@pytest.mark.parametrize(("layer", "options"), [("GCNConv", {}), ("GATConv", {"heads": 2, "dropout": 0.5})])
def test_layers_equal_the_cpu(layer, options, method):
    graph, x = random_graph(60, 60, 400), randn(60, 5)
    model = getattr(fg.nn, layer)(5, 4, **options)

    def step(backend, **options):
        copied = copy.deepcopy(model)
        torch.manual_seed(0)
        with fg.backend(backend, **options) as device:
            out = copied(x, graph.edge_index)
            out.square().sum().backward()
        return device, [out, *(parameter.grad for parameter in copied.parameters())]

    device, actual = step("ipu", ipus=2, tiles=3, partition=method)
    torch.testing.assert_close(actual, step("cpu")[1])
    assert all(seconds > 0 for seconds in device.report().breakdown.values())


def test_parameters_and_tables_of_a_custom_program():
    graph, kinds = random_graph(20, 11, 90), torch.arange(90) % 3

    def function(x, table, gain):
        return fg.propagate(graph, lambda x_j, kind: torch.tanh(x_j * table[kind]) * gain, x=(x, None), kind=kinds)

    tensors = [randn(20, 4), randn(3, 4), randn(4)]
    with fg.backend("ipu", **SMALL):
        actual = derivatives(function, tensors)
    torch.testing.assert_close(actual, derivatives(function, tensors))


@pytest.mark.parametrize("side", [Domain.TARGET, Domain.SOURCE])
def test_an_edge_reads_only_its_own_tiles_memory(side):
    structure, setup = internal.structure(random_graph(40, 30, 200)), Setup(Ipu(tiles=5), "block", "csr")
    loads = setup.census(structure, side).loads
    blocks = Blocks(structure, side, place(structure, setup.device, "block"))
    cells, rows = blocks.graph.edges if side is Domain.TARGET else blocks.graph.edges[::-1]
    tile_of_cell = np.repeat(range(5), loads.columns + loads.halo.received.astype(int))
    assert np.array_equal(tile_of_cell[cells], np.repeat(range(5), loads.rows)[rows])


def test_results_come_through_the_exchange(monkeypatch):
    monkeypatch.setattr(Blocks, "exchange", lambda self, memory: memory.index_fill_(0, self.halo_cells, 0))
    graph = graph_of(TWO_TILES)
    with fg.backend("ipu", tiles=2, partition=Partition.from_assignment(graph, [0, 0, 1, 1], 2)):
        out = fg.spmm(graph, torch.tensor([[1.0], [10], [100], [1000]]))
    assert out.flatten().tolist() == [10, 0, 1000, 0]


@pytest.mark.parametrize(
    ("width", "storage", "compute"), [(1, "csr", 4 * 2 + 40), (1, "ellpack", 6 * 2 + 40), (8, "csr", 4 * 6 + 40)]
)
def test_cycles_of_two_tiles(width, storage, compute):
    report = two_tiles(width, tiles=2, format=storage).report()
    assert report.details["cycles"] == {"compute": compute, "sync": 90, "exchange": 2 * width}
    assert report.breakdown["sparse"] == pytest.approx((compute + 90 + 2 * width) / 1.325e9)


def test_memory_and_messages_of_two_tiles():
    device = two_tiles(tiles=2)
    tiles = device.tiles()
    assert tiles.csr.tolist() == [[3 * 8 + 3 * 4 + 2 * 8 + 4, 4 * 8 + 3 * 4 + 2 * 8 + 8]]
    assert tiles.ellpack.tolist() == [[4 * 8 + 2 * 8 + 4, 6 * 8 + 2 * 8 + 8]]
    assert (tiles.sent_within.tolist(), tiles.received_within.tolist()) == ([[8, 4]], [[4, 8]])
    assert device.message_sizes() == {"within_chips": {4: 1, 8: 1}, "across_chips": {}}


def test_a_pass_over_sources_fetches_the_cut_edges_data():
    # Tile 0 needs the gradients of nodes 2 and 3 and three weights; tile 1 those of nodes 0 and 1, and two weights.
    assert two_tiles(backward=True, tiles=2).message_sizes()["within_chips"] == {16: 1, 20: 1}


def test_a_slow_link_sets_the_exchange_time():
    details = two_tiles(8, ipus=2, tiles=1, link_gbps=0.1).report().details
    assert details["cycles"]["exchange"] == pytest.approx(64 / (6 * 0.1) * 1.325)
    assert details["cycles"]["sync"] == 1090
    assert (details["within_chips"]["bytes"], details["across_chips"]["bytes"]) == (0, 96)


@pytest.mark.parametrize("ipus", [1, 2, 5, 8])
def test_link_loads_equal_those_of_routing_each_message(ipus):
    traffic, loads = np.random.default_rng(ipus).integers(100, size=(ipus, ipus)), {}
    for (at, receiver), size in np.ndenumerate(traffic):
        while at != receiver:
            on_rung = at // 2 == receiver // 2
            after = receiver if on_rung else at + (2 if receiver > at else -2)
            loads[at, after] = loads.get((at, after), 0) + size / (6 if on_rung else 2)
            at = after
    assert busiest_link(Ipu(ipus=ipus), traffic) == pytest.approx(max(loads.values(), default=0))


def test_bytes_are_conserved_and_are_the_partitions():
    graph = random_graph(200, 200, 1500)
    parts = partition(graph, (2, 4), "block")
    with fg.backend("ipu", ipus=2, tiles=4, partition=parts) as device:
        fg.spmm(graph, randn(200, 3))
    tiles, details = device.tiles(), device.report().details
    assert torch.equal((tiles.sent_within + tiles.sent_across).flatten(), 12 * parts.volumes.sum(1))
    assert torch.equal((tiles.received_within + tiles.received_across).flatten(), 12 * parts.volumes.sum(0))
    for reach, entries in zip(("across_chips", "within_chips"), parts.traffic, strict=True):
        sizes = device.message_sizes()[reach]
        assert details[reach]["bytes"] == sum(size * count for size, count in sizes.items()) == 12 * entries


def test_a_matrix_takes_its_indices_values_input_and_output():
    assert matrix_bytes(10, 70, width=3) == 70 * (4 + 4) + 2 * 10 * 3 * 4


def test_the_expected_halo_is_that_of_a_random_graph():
    setup = Setup(Ipu(tiles=16), "block", "csr")
    actual = setup.census(internal.structure(random_graph(4000, 4000, 40_000)), Domain.TARGET).loads.halo.received
    assert expected_loads(setup.device, 4000, 4000, 40_000).halo.received[0] == pytest.approx(actual.mean(), rel=0.02)


@pytest.mark.parametrize("storage", ["csr", "ellpack"])
def test_a_misfit_names_enough_ipus_for_the_whole_block(storage):
    graph, narrow, wide = ring(600), randn(600, 4), randn(600, 16)

    def run(ipus):
        with fg.backend("ipu", ipus=ipus, tiles=4, tile_bytes=6000, partition="block", format=storage):
            fg.spmm(graph, narrow)
            return fg.spmm(graph, wide)

    needed = 150 * (7 * 4 + 2 * 64) + 6 * 64 + 151 * 4 * (storage == "csr")
    with pytest.raises(DoesNotFit, match=rf"tile \d of IPU 0 needs {needed:,} bytes.*5 IPUs would do") as caught:
        run(1)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.needed, error.ipus) == (needed, 5)
    torch.testing.assert_close(run(5), fg.spmm(graph, wide))
    with pytest.raises(DoesNotFit):
        run(4)


def test_a_misfit_stops_training_after_one_step():
    graph, x, steps = ring(100), randn(100, 4).requires_grad_(), []

    def train():
        for step in range(3):
            fg.spmm(graph, x).sum().backward()
            steps.append(step)

    with pytest.raises(DoesNotFit), fg.backend("ipu", tiles=2, tile_bytes=2000) as device:
        train()
    assert steps == [0]
    assert "did not fit" in str(device.report())


def test_a_misfit_is_raised_by_a_report_and_by_late_gradients():
    graph, x = ring(100), randn(100, 4).requires_grad_()
    with fg.backend("ipu", tiles=2, tile_bytes=2000) as device:
        out = fg.spmm(graph, x)
        with pytest.raises(DoesNotFit):
            device.report()
    with pytest.raises(DoesNotFit):
        out.sum().backward()


def test_a_hub_fits_no_number_of_ipus():
    star = graph_of([(i, 7) for i in range(300)])
    with pytest.raises(DoesNotFit, match="no number of IPUs would do, since node 7") as caught, fg.backend("ipu"):
        fg.spmm(star, randn(300, 600))
    assert caught.value.ipus is None


def test_without_metis_it_says_that_it_uses_blocks(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    graph, x = ring(90), randn(90, 2)
    with fg.backend("ipu", tiles=3) as device:
        out = fg.spmm(graph, x)
    assert torch.equal(out, fg.spmm(graph, x))
    assert device.report().details["partition"].startswith("block, since METIS is missing")
    with pytest.raises(ImportError), fg.backend("ipu", tiles=3, partition="metis"):
        fg.spmm(graph, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ipus": 0}, "ipus must be"),
        ({"cores": 2}, "no parameter 'cores'"),
        ({"format": "coo"}, "format must be"),
        ({"partition": "best"}, "partition must be"),
        ({"device": "gc200"}, "device must be"),
        ({"partition": Partition.from_assignment(ring(3), [0, 1, 1], 2)}, "2 parts, but there are 1472 tiles"),
        ({"partition": Partition.from_assignment(ring(3), [0, 1, 1], 2), "tiles": 2}, "has 3 nodes"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message), fg.backend("ipu", **options):
        fg.spmm(ring(5), randn(5, 2))


@pytest.mark.parametrize("method", [None, "block"])
def test_nodes_without_edges_are_spread_too(method):
    graph = graph_of([(0, 0), (5, 1)], size=(400, 2))
    with fg.backend("ipu", tiles=4, partition=method) as device:
        fg.spmm(graph, randn(400, 16))
    assert device.tiles().csr.max() < 120 * 64
