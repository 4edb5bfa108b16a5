"""Two back ends as one. With --kernels the accelerator is Triton's; else it is the CPU again."""

import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedgnn as fg
from fusedgnn.backends.cpu import CpuBackend
from fusedgnn.backends.cpu.search import CpuSearcher
from fusedgnn.backends.hybrid.balance import STEPS
from fusedgnn.backends.hybrid.shared import SharedPass
from fusedgnn.backends.hybrid.switching import Cost
from fusedgnn.backends.log import withheld
from fusedgnn.backends.reference import ReferenceBackend
from tests.oracles import GRAPHS, OPERATIONS, assert_right_search, check, dense_spmm, operation, randn, random_graph
from tests.random_programs import Case, assert_agree
from tests.slow import slow_except

C_KERNELS = CpuBackend.run


class Host(CpuBackend):
    """The C kernels, whatever stands in for them elsewhere."""

    run = C_KERNELS


class Apart(CpuBackend):
    """The same, as if in a memory of their own."""

    def run(self, job, operands):
        return C_KERNELS(self, job, operands)


@pytest.fixture(params=[Host, Apart], ids=["shared", "apart"])
def hybrid(kernels, request):
    if kernels != "c" and request.param is Apart:
        pytest.skip("Triton's kernels are always given copies")

    def chosen(**options):
        host = ReferenceBackend() if kernels == "gpu" else request.param()  # a GPU machine need not have the C kernels
        return fg.backend("hybrid", host=host, accelerator="cpu" if kernels == "c" else "cuda", **options)

    return chosen


needs_host_kernels = pytest.mark.skipif("config.getoption('kernels') == 'gpu'", reason="checks that the host fused")


@needs_host_kernels
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("kind", "share"), [("more sources", 0.5), ("more targets", 0.2), ("no edges", 0.9)])
def test_a_split_gives_the_values_and_gradients(kind, share, name, hybrid):
    graph = GRAPHS[kind]()
    ours, dense, tensors = operation(name, graph)
    with hybrid(share=share, zero_copy=share < 0.5):
        check(ours, dense, graph, *tensors)


@pytest.mark.parametrize("seed", slow_except([0, 2, 3, 6], 0))
def test_random_programs(seed, hybrid):
    case = Case.random(seed, depth=2)
    with fg.backend("reference"):
        expected = case.derivatives(1)
    with hybrid(share=0.4):
        assert_agree(case.derivatives(1), expected)


class Simulated:
    """Right results, at a cost that is known: seconds for a call, a row and an edge, and for the square of a degree."""

    differentiable = False

    def __init__(self, name, *rates, error=0.0):
        self.name, self.rates, self.error = name, rates, error
        self.seconds, self.degrees = 0.0, None

    def cost(self, degrees):
        return float(np.dot(self.rates, (1, len(degrees), degrees.sum(), (degrees**2).sum())))

    def report(self):
        return SimpleNamespace(seconds=self.seconds)

    def run(self, job, operands):
        self.degrees = np.bincount(job.structure.edges[1], minlength=job.structure.num_targets)
        self.seconds += self.cost(self.degrees)
        with withheld():
            return [out * (1 + self.error) for out in ReferenceBackend().run(job, operands)]

    def searcher(self, structure):
        searcher = CpuSearcher(structure)

        def expand(frontier):
            self.seconds += self.rates[0] + self.rates[2] * frontier.work
            return searcher.expand(frontier)

        return SimpleNamespace(visit=searcher.visit, expand=expand)


def skewed_graph(nodes=600, edges=9000):
    generator = torch.Generator().manual_seed(0)
    ends = (torch.rand(2, edges, generator=generator) ** 2 * nodes).long()
    return fg.Graph.from_edge_index(ends, nodes)


@pytest.mark.needs_c
@pytest.mark.parametrize(
    ("host", "accelerator", "alone"),
    [
        pytest.param((0, 1, 1, 0), (0, 1, 1, 0), None, id="equals"),
        pytest.param((0, 20, 1, 0), (500, 0, 0.3, 0.02), None, id="an accelerator that hubs slow down"),
        pytest.param((0, 0, 1, 0), (100, 0, 0.15, 0), None, id="a much faster accelerator"),
        pytest.param((0, 0, 1, 0), (0, 30, 2, 0), None, id="a slower accelerator"),
        pytest.param((0, 0, 1, 0), (20_000, 0, 0.01, 0), 0, id="a launch that costs more than the work"),
        pytest.param((2000, 0, 1, 0), (0, 0, 0.1, 0), 1, id="a host that is slow to start"),
    ],
)
def test_the_partition_point_is_within_a_tenth_of_the_best_time(host, accelerator, alone):
    graph, x = skewed_graph(), randn(600, 2)
    host, accelerator = Simulated("host", *host), Simulated("accelerator", *accelerator)
    degrees, expected = np.sort(np.bincount(graph.edge_index[1], minlength=600)), dense_spmm(graph, x)
    best = min(
        host.cost(degrees),
        accelerator.cost(degrees),
        *(max(accelerator.cost(degrees[:cut]), host.cost(degrees[cut:])) for cut in range(1, 600)),
    )
    with fg.backend("hybrid", host=host, accelerator=accelerator) as device:
        for _ in range(3 * (2 + STEPS.bit_length())):
            torch.testing.assert_close(fg.spmm(graph, x), expected, rtol=1e-4, atol=1e-4)
        host.seconds = accelerator.seconds = 0
        fg.spmm(graph, x)
    (share,) = device.shares()
    assert share.settled
    assert max(host.seconds, accelerator.seconds) == pytest.approx(share.seconds)
    assert share.seconds <= 1.1 * best
    if alone is None:
        assert accelerator.degrees.max() <= host.degrees.min()
    else:
        assert share.share == alone
        assert min(host.seconds, accelerator.seconds) == 0


def test_the_two_halves_run_at_the_same_time():
    meeting = threading.Barrier(2, timeout=60)

    class Waiting(Simulated):
        def run(self, job, operands):
            meeting.wait()
            return super().run(job, operands)

    graph, x = random_graph(), randn(17, 3)
    with fg.backend("hybrid", host=Waiting("one", 0, 0, 1, 0), accelerator=Waiting("two", 0, 0, 1, 0), share=0.5):
        torch.testing.assert_close(fg.spmm(graph, x), dense_spmm(graph, x))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*arguments, **options or {})


@pytest.mark.needs_c
def test_in_shared_memory_both_read_the_operands_and_write_the_result_in_place(monkeypatch):
    seen, run = {}, SharedPass.run

    def watched(shared, member, layout):
        seen[member] = {t.data_ptr() for t in shared._inputs}, [t.data_ptr() for t in shared._outputs[member]], layout
        run(shared, member, layout)

    monkeypatch.setattr(SharedPass, "run", watched)
    graph, x, y = skewed_graph(), randn(600, 8), randn(600, 8)
    source, target = graph.edge_index
    weights = (x[target].double() * y[source]).sum(1, keepdim=True).sigmoid()
    expected = torch.zeros(600, 8, dtype=torch.float64).index_add_(0, target, weights * y[source])
    copying = {}
    for host in (Apart, Host):
        with fg.backend("hybrid", host=host(), accelerator="cpu", share=0.5, zero_copy=True):
            fg.fusedmm(graph, x, y)
            with Calls() as calls:
                out = fg.fusedmm(graph, x, y)
        torch.testing.assert_close(out.double(), expected, rtol=1e-4, atol=1e-4)
        copying[host] = calls.names & {"index_select", "index_copy_", "copy_", "clone", "_to_copy", "cat", "add_"}
    assert copying == {Apart: {"index_select", "index_copy_"}, Host: set()}
    for read, written, layout in seen.values():
        assert read >= {x.data_ptr(), y.data_ptr()}
        assert written == [out.data_ptr()]
        assert 0.4 < layout.num_edges / 9000 < 0.6
    assert sorted(np.concatenate([seen[0][2].row_ids, seen[1][2].row_ids])) == list(range(600))


@pytest.mark.needs_c
def test_in_shared_memory_a_search_has_one_state(monkeypatch):
    made, start = [], CpuSearcher.__init__
    monkeypatch.setattr(CpuSearcher, "__init__", lambda self, edges: made.append(edges) or start(self, edges))
    graph, accelerator = skewed_graph(), Host()
    accelerator.name = "second"
    with fg.backend("hybrid", accelerator=accelerator, zero_copy=True) as device, Calls() as calls:
        device.threshold = 1000
        found = fg.algorithms.bfs(graph, 599, "top-down")
    assert_right_search(found, graph, 599)
    assert found.backends == ["second" if level.nodes + level.edges >= 1000 else "cpu" for level in found.trace]
    assert set(found.backends) == {"cpu", "second"}
    assert made == [fg.graph.internal.structure(graph)]
    assert "cat" not in calls.names
    with pytest.raises(ValueError, match="threshold must be"):
        device.threshold = -1


@pytest.mark.needs_c
def test_a_simulated_device_can_be_a_member():
    graph, x = random_graph(), randn(17, 3)
    with fg.backend("piuma", cores=8) as piuma:
        pass
    with fg.backend("hybrid", accelerator=piuma, share=0.5):
        torch.testing.assert_close(fg.spmm(graph, x), dense_spmm(graph, x))
    assert piuma.report().breakdown["sparse"] > 0


def test_a_maximum_of_rounded_messages_stays_on_one_device():
    graph, x = random_graph(), randn(17, 3).requires_grad_()
    host, accelerator = Simulated("host", 0, 0, 1, 0), Simulated("accelerator", 0, 0, 1, 0, error=1e-6)
    with fg.backend("hybrid", host=host, accelerator=accelerator, share=0.5):
        out = fg.propagate(graph, lambda x_j: x_j.tanh(), "max", x=x)
    expected = dense_spmm(graph, x.tanh(), reduce="max")
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (out, expected)))
    assert accelerator.seconds == 0


@pytest.mark.needs_c
@pytest.mark.parametrize("direction", ["top-down", "bottom-up", "auto"])
def test_each_level_of_a_search_goes_to_the_cheaper_device(direction):
    graph = skewed_graph()
    host, accelerator = Simulated("host", 1, 0, 1, 0), Simulated("accelerator", 150, 0, 0.1, 0)
    works = []
    with fg.backend("hybrid", host=host, accelerator=accelerator) as device:
        searcher = device.searcher

        def watched(structure):
            found = searcher(structure)
            expand = found.expand
            found.expand = lambda frontier: works.append(frontier.work) or expand(frontier)
            return found

        device.searcher = watched
        found = fg.algorithms.bfs(graph, 599, direction)
    expected = fg.algorithms.bfs(graph, 599, direction)
    assert found.trace == expected.trace
    assert_right_search(found, graph, 599)
    assert found.backends == ["host" if 1 + work < 150 + 0.1 * work else "accelerator" for work in works]
    assert set(found.backends) == {"host", "accelerator"}


@needs_host_kernels
@pytest.mark.parametrize("direction", ["top-down", "bottom-up"])
def test_a_search_can_change_device_at_every_level(direction, hybrid, monkeypatch):
    class Alternating(float):
        turns = itertools.count()

        def __add__(self, other):
            return next(self.turns) % 4 in (1, 2)

    monkeypatch.setattr("fusedgnn.backends.hybrid.switching.measure", lambda *_: Cost(Alternating(), 0))
    graph = random_graph(70, 70, edges=220)
    with hybrid():
        found = fg.algorithms.bfs(graph, 6, direction)
    assert len(found.trace) > 3
    assert_right_search(found, graph, 6)


@pytest.mark.needs_c
def test_bad_options():
    with pytest.raises(ValueError, match="share must be"), fg.backend("hybrid", accelerator="cpu", share=2):
        pass
    with pytest.raises(ValueError, match="takes the options host, accelerator"), fg.backend("hybrid", gpu="cuda"):
        pass
    with pytest.raises(ValueError, match="virtual_warp must be one of"), fg.backend("cuda", virtual_warp=3):
        pass
    with pytest.raises(ValueError, match="reference back end cannot search"):  # noqa: SIM117
        with fg.backend("hybrid", accelerator="reference"):
            fg.algorithms.bfs(random_graph(4, 4), 0)


@pytest.mark.needs_c
def test_tensors_on_the_cpu_are_refused_by_the_cuda_back_end():
    with pytest.raises(ValueError, match=r'move them with \.to\("cuda"\)'), fg.backend("cuda"):
        fg.spmm(random_graph(), randn(17, 2))
