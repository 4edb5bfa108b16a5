import dataclasses
import gc
import json
import threading

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import fusedgnn as fg
from fusedgnn import sim
from fusedgnn.backends.selection import chosen
from fusedgnn.graph import internal
from fusedgnn.graph.structure import Structure
from fusedgnn.program import catalogue
from fusedgnn.program.expr import Domain, fold, integer, lookup, operand, reduce
from fusedgnn.sim.work import bytes_of, flops_of, program_work
from tests.oracles import randn, random_graph


def costs(function, *inputs):
    with fg.backend("piuma", cores=1) as device:
        function(*inputs)
    return [(cost.category, cost.name, cost.calls, cost.flops, cost.bytes) for cost in device.report().operations]


def test_every_public_name_resolves():
    assert all(getattr(sim, name) is not None for name in sim.__all__)
    assert not hasattr(sim, "nothing")


@pytest.mark.parametrize("kind", [sim.Piuma, sim.Xeon, sim.A100])
def test_every_parameter_is_described(kind):
    device = kind()
    assert all(each.meaning and each.standing != "overridden" for each in device.parameters())
    first = device.parameters()[0]
    changed = device.replace(**{first.name: first.value * 2})
    assert [each.name for each in changed.parameters() if each.standing == "overridden"] == [first.name]
    assert changed.bandwidth == 2 * device.bandwidth
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(device, first.name, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("cores", value) for value in (0, -1, 2.5, True, "8", None, 10**6)),
        *(("dram_gbps", value) for value in (0, float("nan"), float("inf"))),
        ("dram_latency_ns", -1),
        ("dram_efficiency", 1.1),
        ("coers", 8),
    ],
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        sim.Piuma().replace(**{name: value})


def test_equations_one_to_five():
    traffic = sim.spmm_traffic(10, 100, 16)
    assert traffic == (11 * 8 + 100 * 4 + 100 * 4 + 16 * 100 * 4, 16 * 10 * 4, 2 * 100 * 16)
    assert sim.memory_seconds(sim.Xeon(memory_gbps=2), traffic) == pytest.approx((7288 + 640) / 2e9)
    (work,) = program_work(catalogue.spmm("sum", weighted=True), (16,))
    assert work.traffic(10, 100) == traffic


def test_attention_gathers_keys_then_values_and_keeps_its_scores():
    (work,) = program_work(catalogue.attention(""), (2, 8, 5))
    assert [bytes_of(sweep.gathers) for sweep in work.sweeps] == [2 * 8 * 4, 0, 2 * 5 * 4]
    assert [bytes_of(sweep.reduced) for sweep in work.sweeps] == [2 * 4, 2 * 4, 2 * 5 * 4]
    assert [bytes_of(sweep.kept_writes) for sweep in work.sweeps] == [8, 8, 0]
    assert [bytes_of(sweep.kept_reads) for sweep in work.sweeps] == [0, 8, 8]
    assert (bytes_of(work.row_reads), bytes_of(work.row_writes)) == (64, 40)
    assert [flops_of(each for each in sweep.operations if each.wide) for sweep in work.sweeps] == [32, 0, 20]
    assert sum(each.values for sweep in work.sweeps for each in sweep.operations if each.transcendental) == 2


def test_tables_and_their_indices_are_read_per_edge():
    row = lookup(operand("table", Domain.TABLE, catalogue.WIDTH), integer("kind", Domain.EDGE))
    (work,) = program_work(catalogue.program("typed", reduce("sum", fold("sum", row, [catalogue.WIDTH]))), (6,))
    (sweep,) = work.sweeps
    assert (bytes_of(sweep.gathers), bytes_of(sweep.reads), flops_of(sweep.operations)) == (24, 8, 7)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_linear_map_is_one_dense_product(mode):
    layer, x = torch.nn.Linear(5, 3), randn(7, 5)
    with mode():
        assert costs(layer, x) == [("dense", "addmm", 1, 2 * 7 * 5 * 3, 4 * (35 + 15 + 3 + 21))]


def test_other_products_are_dense_or_sparse():
    assert costs(torch.matmul, randn(4, 2, 3), randn(4, 3, 5))[0][:4] == ("dense", "bmm", 1, 2 * 4 * 2 * 3 * 5)
    assert costs(torch.matmul, randn(4, 2), randn(2))[0][::3] == ("dense", 16)
    assert costs(torch.conv1d, randn(1, 2, 9), randn(4, 2, 3))[0][::3] == ("dense", 2 * 7 * 4 * 2 * 3)
    attention = costs(torch.nn.functional.scaled_dot_product_attention, *[randn(1, 2, 6, 4)] * 3)
    assert attention[0][::3] == ("dense", 2 * 2 * (2 * 6 * 6 * 4))
    for matrix in (torch.eye(6).to_sparse(), torch.eye(6).to_sparse_csr()):
        for product in (torch.mm, torch.sparse.mm):
            assert [cost[::3] for cost in costs(product, matrix, randn(6, 4)) if cost[3]] == [("sparse", 48)]


def test_glue_counts_the_bytes_that_move():
    x, rows = randn(100, 4), torch.tensor([1, 2])
    assert costs(torch.relu, x) == [("glue", "relu", 1, 0, 3200)]
    assert costs(torch.zeros_like, x)[0][-1] == 1600
    assert costs(x.index_select, 0, rows)[0][-1] == 16 + 2 * 32
    assert costs(lambda: (x.T[1:].unsqueeze(0).detach(), torch.empty(9), x.view(-1), x.to(x.dtype))) == []


def test_the_simulators_own_work_is_not_counted():
    index, x = torch.randint(9, (2, 40), generator=torch.Generator().manual_seed(5)), randn(9, 4, dtype=torch.bfloat16)
    found = costs(lambda: fg.spmm(fg.Graph.from_edge_index(index, 9), x))
    assert [cost[:3] for cost in found] == [("sparse", "spmm", 1)]


def test_an_instance_is_entered_again_and_within_itself():
    x = randn(8, 8)
    with fg.backend("piuma", cores=1) as device, chosen(device):
        x @ x
    x @ x
    with pytest.raises(RuntimeError, match="size"), chosen(device):
        (x @ x) + torch.empty(3)
    assert _get_current_dispatch_mode() is None
    assert [cost.calls for cost in device.report().operations] == [2]
    device.reset()
    assert device.report().seconds == 0
    assert "0 ns" in str(device.report())


def test_other_threads_are_not_counted():
    x = randn(8, 8)
    other = threading.Thread(target=torch.mm, args=(x, x))
    assert costs(lambda: (other.start(), other.join())) == []


def test_a_report_adds_up_and_is_json():
    graph, x = random_graph(9, 9), randn(9, 4)
    with fg.backend("piuma", cores=2) as device:
        fg.spmm(graph, x @ randn(4, 4)).relu()
    report = device.report()
    found = json.loads(json.dumps(report.as_dict(), allow_nan=False))
    assert list(found["breakdown"]) == ["sparse", "dense", "glue"]
    assert min(found["breakdown"].values()) > 0
    assert found["seconds"] == report.seconds == pytest.approx(sum(cost.seconds for cost in report.operations))
    assert (found["version"], found["device"]["cores"]) == (1, 2)
    assert str(report).startswith("piuma (cores=2): ")


def test_what_is_remembered_does_not_keep_a_graph_alive():
    structure = Structure(internal.structure(random_graph()).edges, 17, 12)
    graph = internal.graph(structure, torch.device("cpu"))
    with fg.backend("piuma", cores=1) as device:
        fg.spmm(graph, randn(17, 2))
    assert len(device._launches) == 1
    del graph, structure
    gc.collect()
    assert not device._launches
