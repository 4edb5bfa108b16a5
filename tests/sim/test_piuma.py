"""The event simulator, against cycles and bytes worked out by hand."""

import json

import pytest
import torch

import fusedgnn as fg
from fusedgnn.graph import internal
from fusedgnn.program import catalogue, derive, layers
from fusedgnn.sim import Piuma, simulate_spmm
from fusedgnn.sim.piuma.runs import Method, simulate_pass
from fusedgnn.sim.work import program_work
from tests.oracles import GRAPHS, graph_of, random_graph

# A word takes 1 cycle of a slice and 50 of latency.
PLAIN = Piuma(cores=1, dram_gbps=8, dram_efficiency=1, dram_latency_ns=50, launch_ns=0)
ONE_THREAD = PLAIN.replace(pipelines=1, threads=1)
ONE_SLICE = {"vector_interleave": 2**60, "scalar_interleave": 2**60}
METHODS = [Method(kernel, parallel) for kernel in ("dma", "unrolled") for parallel in ("edge", "vertex")]


def star(edges):
    return graph_of([(source, 0) for source in range(edges)], size=(edges, 1))


def run(graph, device, width=8, **options):
    return simulate_spmm(graph, width, device, dtype=torch.float64, **options)


@pytest.fixture(scope="module")
def uniform():
    data = fg.load("erdos-renyi:nodes=4000,edges=100000")
    return fg.Graph.from_edge_index(data.edge_index, data.num_nodes)


def unrolled_cycles(edges, instruction=4, latency=50):
    """A row: 13 instructions and its offset; per edge 43, its index, its weight and a line; then 8 stores."""
    instructions = 13 + 43 * edges + 8 * 2
    return instruction * instructions + (1 + 2 * edges + 8) * (1 + latency) + edges * (8 + latency)


@pytest.mark.parametrize(("edges", "instruction", "latency"), [(1, 4, 50), (7, 1, 0), (3, 9, 50_000)])
def test_one_thread_unrolled(edges, instruction, latency):
    device = ONE_THREAD.replace(instruction_cycles=instruction, dram_latency_ns=latency)
    expected = unrolled_cycles(edges, instruction, latency)
    by_vertex = run(star(edges), device, kernel="unrolled", parallel="vertex")
    assert (by_vertex.cycles, by_vertex.non_zero_latency_ns) == (expected, 1 + latency)
    assert run(star(edges), device, kernel="unrolled").cycles == expected + 8  # an atomic word is read and written


@pytest.mark.parametrize("edges", [1, 10])
def test_one_thread_does_not_wait_for_its_dma_reads(edges):
    thread = 4 * (6 + 12 * edges + 2) + 51 * (1 + 2 * edges)
    last_write = 1 + 8 + 50  # the engine, the slice, and its latency
    assert run(star(edges), ONE_THREAD, parallel="vertex").cycles == thread + last_write


def test_seconds_follow_the_clock_and_add_the_launch():
    device = ONE_THREAD.replace(clock_ghz=2, dram_gbps=16, dram_latency_ns=25, launch_ns=100)
    seconds = run(star(3), device, kernel="unrolled", parallel="vertex").seconds
    assert seconds == pytest.approx((unrolled_cycles(3) / 2 + 100) * 1e-9)


@pytest.mark.parametrize(("cores", "hops", "links"), [(2, 1, 0), (8, 4, 0), (16, 2, 1), (256, 2, 1), (272, 2, 2)])
def test_the_last_core_reaches_the_first_slice_by_hops_and_links(cores, hops, links):
    device = ONE_THREAD.replace(cores=cores, hop_ns=3, link_ns=100, **ONE_SLICE)
    accesses, extra = 1 + 3 * 5 + 8, 2 * (3 * hops + 100 * links) + bool(links)  # a port takes a cycle
    assert run(star(5), device, kernel="unrolled", parallel="vertex").cycles == unrolled_cycles(5) + accesses * extra


@pytest.mark.parametrize("cores", [1, 4])
def test_one_saturated_slice(cores):
    graph = graph_of([((row + k) % 256, row) for row in range(256) for k in range(10)], 256)
    words = 256 * (1 + 64) + 2560 * (2 + 64)
    found = run(graph, PLAIN.replace(cores=cores, **ONE_SLICE), 64, parallel="vertex")
    assert words + 50 < found.cycles < 1.005 * words  # it is idle only while the first and last threads wait
    assert found.as_dict()["busy"]["busiest_slice"] == pytest.approx(words / found.cycles)
    assert found.as_dict()["busy"]["dram"] == pytest.approx(words / found.cycles / cores)


def test_each_resource_can_be_the_limit():
    graph = graph_of([((row + k) % 1024, row) for row in range(1024) for k in range(8)], 1024)
    fast = PLAIN.replace(dram_gbps=10**5, dram_latency_ns=0)

    def cycles(width=8, kernel="dma", **changes):
        return run(graph, fast.replace(**changes), width, kernel=kernel, parallel="vertex").cycles

    assert cycles(kernel="unrolled") == pytest.approx((1024 * 29 + 8192 * 43) / 4, rel=0.002)  # pipelines
    assert cycles(dma_bytes_per_cycle=2, dma_queue=1) == pytest.approx((1024 * 2 + 8192 * 3) * 32, rel=0.002)
    window = cycles(32, dram_latency_ns=99, dma_window=8, dma_bytes_per_cycle=10**6, dma_setup_cycles=0)
    assert window == pytest.approx((1024 + 8192) * 100 / 2, rel=0.02)  # 8 lines are two vectors
    fills = cycles(kernel="unrolled", dram_latency_ns=999, line_fills=1)
    assert fills == pytest.approx(8192 * 1000 / 4, rel=0.05)
    links = run(graph, fast.replace(cores=16, ports=1, port_gbps=1, **ONE_SLICE), parallel="vertex")
    assert links.cycles == pytest.approx(512 * 8 + 4096 * (4 + 8 + 64), rel=0.01)  # what the second die reads


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("kernel", ["dma", "unrolled"])
def test_bytes_are_those_of_the_graph(name, kernel):
    graph, device = GRAPHS[name](), Piuma(cores=9, threads=2)
    read, written = 8 * graph.num_targets + graph.num_edges * (4 + 8 + 40 * 8), graph.num_targets * 40 * 8
    found = run(graph, device, 40, kernel=kernel, parallel="vertex").as_dict()
    assert (found["bytes_read"], found["bytes_written"]) == (read, written)
    shared = run(graph, device, 40, kernel=kernel).as_dict()
    extra_rows, rest = divmod(shared["bytes_written"] - written, 40 * 8)
    assert (rest, 0 <= extra_rows < 72) == (0, True)  # a row is written by each thread that has part of it
    assert 0 <= shared["bytes_read"] - read - 8 * extra_rows <= 72 * 8 * graph.num_targets.bit_length()
    json.dumps(shared, allow_nan=False)


def test_bytes_and_time_are_conserved_in_every_built_in_program():
    structure, device, works = (
        internal.structure(random_graph(9, 9, 30)),
        Piuma(cores=9, threads=1, dma_queue=2, dma_window=3),
        {},
    )
    for forward, uses in (*catalogue.common_uses(), *layers.common_uses()):
        programs = [forward]
        for names in uses[-1:]:
            wanted = tuple(each.attr in names for each in forward.operands)
            saving = derive.saving(forward, wanted)
            programs += [saving, derive.gradient(saving, wanted, derive.varying_outputs(saving, wanted))[0]]
        for program in programs:
            works.update(dict.fromkeys(program_work(program, [5 if axis.wide else 3 for axis in program.axes])))
    assert len(works) > 50
    for work in works:
        for method in METHODS:
            found = simulate_pass(device, method, structure, work)
            count = found._count
            assert (count("requested_read"), count("requested_written")) == (
                count("served_read"),
                count("served_written"),
            )
            assert count("served_read") >= found.traffic.read - 8  # the first offset is known
            assert count("served_written") >= found.traffic.written
            assert 0 < sum(count("spent")) <= found.cycles * 36
            assert count("busiest_slice") <= found.cycles
            assert sum(found.thread_time.values()) == pytest.approx(1)


def test_sharing_edges_spreads_a_hub():
    graph, device = star(5000), Piuma(cores=2)
    by_edge, by_vertex = (run(graph, device, parallel=parallel) for parallel in ("edge", "vertex"))
    assert by_vertex.seconds > 10 * by_edge.seconds
    assert by_vertex.thread_time["idle"] > 0.99


def test_empty_rows_are_shared_too():
    found = run(graph_of([(0, 0)] * 10, 10_000), Piuma(cores=2))
    assert found.as_dict()["busy"]["dram"] > 0.9


def test_threads_hide_latency_and_dma_outscales_unrolling(uniform):
    def gflops(width, **changes):
        return run(uniform, Piuma(cores=8, **changes), width, sample=20_000).gflops

    assert gflops(8, dram_latency_ns=360) > 0.9 * gflops(8)
    assert gflops(8, threads=1, dram_latency_ns=360) < 0.3 * gflops(8, threads=1)
    assert gflops(256, threads=1, dram_latency_ns=360) > 0.9 * gflops(256, threads=1)
    assert 0.8 < run(uniform, Piuma(cores=16), 64).model_fraction < 0.9
    unrolled = run(uniform, Piuma(cores=16), 64, kernel="unrolled", sample=1)
    assert unrolled.model_fraction < 0.4
    more_fills = run(uniform, Piuma(cores=16, line_fills=16), 64, kernel="unrolled", sample=1)
    assert more_fills.model_fraction > 1.5 * unrolled.model_fraction


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_a_sample_is_close_to_the_full_run(uniform, method):
    options = {"kernel": method.kernel, "parallel": method.parallel}
    full, part = (run(uniform, Piuma(cores=2), 16, sample=sample, **options) for sample in (None, 10_000))
    assert (full.sampled, part.sampled) == (False, True)
    assert part.seconds == pytest.approx(full.seconds, rel=0.04)
    assert part.traffic == full.traffic
    larger = run(uniform, Piuma(cores=2), 16, sample=10_000, scale=10, **options)
    assert larger.seconds == pytest.approx(10 * full.seconds, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "width"),
        ({"width": 2.5}, "width"),
        ({"kernel": "simd"}, "kernel must be one of dma, unrolled"),
        ({"parallel": "row"}, "parallel"),
        ({"sample": 0}, "sample"),
        ({"scale": 0.5}, "scale"),
        ({"dtype": torch.int32}, "dtype"),
        ({"device": fg.sim.Xeon()}, "must be a Piuma"),
        ({"device": Piuma(dram_gbps=1e-9)}, "dram_gbps"),
        ({"graph": torch.zeros(2, 3)}, "must be a Graph"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        simulate_spmm(**{"graph": star(3), "width": 4} | options)
