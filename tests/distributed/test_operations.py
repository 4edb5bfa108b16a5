"""Layers and operations across ranks, against stock PyG and dense torch on the whole graph."""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch_geometric import nn as pyg

import fusedgnn as fg
from fusedgnn.backends.cpu import CpuBackend
from fusedgnn.distributed import ShardGraph, join, replicate, sum_gradients
from fusedgnn.graph import internal
from fusedgnn.partition import Partition
from tests.distributed.launcher import on_ranks
from tests.slow import slow

NODES, WIDTH = 60, 6
LAYERS = {
    "gcn narrowing": (lambda: pyg.GCNConv(WIDTH, 3), None),
    "gcn widening": (lambda: pyg.GCNConv(WIDTH, 9), None),
    "gcn weighted": (lambda: pyg.GCNConv(WIDTH, 3, improved=True), "weight"),
    "sage": (lambda: pyg.SAGEConv(WIDTH, 3), None),
    "sage without a root": (lambda: pyg.SAGEConv(WIDTH, 3, root_weight=False), None),
    "sage max": (lambda: pyg.SAGEConv(WIDTH, 9, aggr=["max", "mean"]), None),
    "graphconv": (lambda: pyg.GraphConv(WIDTH, 3), "weight"),
    "gin": (lambda: pyg.GINConv(nn.Linear(WIDTH, 3), eps=0.3, train_eps=True), None),
    "gat": (lambda: pyg.GATConv(WIDTH, 3, heads=2), None),
    "gat with edges": (lambda: pyg.GATConv(WIDTH, 3, heads=2, edge_dim=2, concat=False, residual=True), "attr"),
    "gatv2": (lambda: pyg.GATv2Conv(WIDTH, 3, heads=2), None),
    "gatv2 with edges": (lambda: pyg.GATv2Conv(WIDTH, 3, heads=2, edge_dim=2), "attr"),
    "transformer": (lambda: pyg.TransformerConv(WIDTH, 3, heads=2), None),
    "transformer with edges": (lambda: pyg.TransformerConv(WIDTH, 3, heads=2, edge_dim=2, beta=True), "attr"),
}


class Case:
    """A directed graph with repeated edges, self-loops and isolated nodes. Of 4 parts, one is empty, one a node."""

    def __init__(self, rank):
        torch.manual_seed(0)
        targets = torch.randint(NODES - 3, (200,))
        sources = (targets + torch.randint(1, 4, (200,))) % (NODES - 3)
        loops = torch.arange(0, 40, 4)
        edges = torch.cat([torch.stack([sources, targets]), torch.randint(50, (2, 12)), loops.expand(2, -1)], 1)
        self.assignment = (
            3 * (torch.arange(NODES) // 15 % 2) if dist.get_world_size() == 4 else torch.arange(NODES) // 30
        )
        self.assignment[7] = 1
        self.edge_index = edges
        self.nodes = (self.assignment == rank).nonzero()[:, 0].flip(0)  # any order will do
        self.edges = (self.assignment[edges[1]] == rank).nonzero()[:, 0]
        self.graph = ShardGraph(self.nodes, edges[:, self.edges])
        self.x = torch.randn(NODES, WIDTH)
        self.edge_data = {"weight": torch.rand(edges.shape[1]) + 0.1, "attr": torch.randn(edges.shape[1], 2)}

    def compare(self, ours, theirs, kind=None, modules=(), per_edge=False):
        """Results and all gradients. `theirs` runs in float64 on the whole graph."""
        whole = [self.x, *([self.edge_data[kind]] if kind else [])]
        picks, rows = [self.nodes, self.edges], self.edges if per_edge else self.nodes
        own = [tensor[pick].requires_grad_() for tensor, pick in zip(whole, picks, strict=False)]
        whole = [tensor.double().requires_grad_() for tensor in whole]
        expected, result = theirs(*whole), ours(*own)
        cotangent = torch.randn(expected.shape)
        given = cotangent[rows]
        expected.backward(cotangent.double())
        result.backward(given)
        assert torch.equal(given, cotangent[rows])
        close(result, expected[rows])
        for mine, full, pick in zip(own, whole, picks, strict=False):
            close(mine.grad, full.grad[pick])
        if modules:
            sum_gradients(modules[0])
            for mine, full in zip(*(module.parameters() for module in modules), strict=True):
                assert (mine.grad is None) == (full.grad is None)
                if full.grad is not None:
                    close(mine.grad, full.grad)


def close(ours, theirs):
    torch.testing.assert_close(ours.double(), theirs.double(), atol=1e-4, rtol=1e-4)


def check_layer(case, name):
    make, kind = LAYERS[name]
    stock = make()
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.5)
    layer = replicate(fg.accelerate(copy.deepcopy(stock)))
    stock.double()
    case.compare(
        lambda x, *extra: layer(x, case.graph, *extra),
        lambda x, *extra: stock(x, case.edge_index, *extra),
        kind,
        (layer, stock),
    )


def check_layers(rank, names):
    with join():
        case = Case(rank)
        for name in names:
            with fg.explain() as log:
                check_layer(case, name)
            assert log, name
            assert all(entry.fused for entry in log), name
    with fg.backend("reference"), join():
        for name in ("gcn weighted", "gat"):
            check_layer(case, name)
        case.x[-1] = torch.nan  # a node without edges
        check_layer(case, "sage without a root")


@pytest.mark.parametrize("names", [("gcn weighted", "sage", "gat"), slow(tuple(LAYERS))], ids=["some", "all"])
def test_layers_match_pyg_on_the_whole_graph(names):
    on_ranks(4, check_layers, names)


def check_operations(rank):
    with join():
        case = Case(rank)
        graph, (sources, targets) = case.graph, case.edge_index

        def matrix(weight):
            return weight.new_zeros(NODES, NODES).index_put((targets, sources), weight, accumulate=True)

        def summed(messages):
            return messages.new_zeros(NODES, WIDTH).index_add(0, targets, messages)

        case.compare(lambda x, w: fg.spmm(graph, x, w), lambda x, w: matrix(w) @ x, "weight")
        case.compare(lambda x, w: fg.spmm(graph, x[:, 0], w), lambda x, w: matrix(w) @ x[:, 0], "weight")
        case.compare(lambda x: fg.sddmm(graph, x, x), lambda x: (x[sources] * x[targets]).sum(1), per_edge=True)
        case.compare(
            lambda x: fg.propagate(graph, lambda x_i, x_j: torch.tanh(x_j - x_i), x=x),
            lambda x: summed(torch.tanh(x[sources] - x[targets])),
        )
        # Each rank asks for the sources of its own edges, so all ranks together ask for those of all.
        case.compare(lambda x: graph.lookup(x, sources[case.edges]), lambda x: x[sources], per_edge=True)
        assert torch.equal(graph.gather(case.x[case.nodes]), case.x)
        ones = torch.ones(len(sources))
        for dtype, tolerance in ((torch.float64, 1e-5), (torch.bfloat16, 0.1)):
            result = fg.spmm(graph, case.x[case.nodes].to(dtype))
            assert torch.allclose(result.float(), (matrix(ones) @ case.x)[case.nodes], atol=tolerance)

        whole, x = fg.Graph.from_edge_index(case.edge_index, NODES), case.x.clone().requires_grad_()
        fg.spmm(whole, x).sum().backward()  # other graphs are left alone
        close(x.grad, matrix(ones).T @ torch.ones_like(x))


def test_operations_match_dense_torch():
    on_ranks(4, check_operations)


def check_models(rank):
    with join():
        case = Case(rank)
        for norm in (pyg.BatchNorm(WIDTH, allow_single_element=True), nn.BatchNorm1d(WIDTH, momentum=None)):
            stock = nn.Sequential(nn.Linear(WIDTH, WIDTH), norm)
            nn.init.normal_(next(norm.parameters()))
            stock.unused = nn.Parameter(torch.ones(1))
            model = copy.deepcopy(stock)
            model[0].weight.data += rank
            replicate(model), stock.double()
            for training in (True, True, False):
                for each in (model, stock):
                    each.train(training).zero_grad()
                case.compare(model, stock, modules=(model, stock))
                for name, value in stock.state_dict().items():
                    close(model.state_dict()[name], value)
        assert sum_gradients(model, torch.tensor(float(rank))) == 6


def test_replicas_share_weights_gradients_and_batch_statistics():
    on_ranks(4, check_models)


def watch_a_step(rank, name):
    """The order of messages and kernels, and the bytes handed to torch.distributed for each rank."""
    events, sent = [], []
    send, run = dist.all_to_all_single, CpuBackend.run

    def sending(incoming, outgoing, received, counts, async_op, group):
        events.append("send")
        sent.append([part.nbytes for part in outgoing.split(counts)])
        work = send(incoming, outgoing, received, counts, async_op=async_op)
        return mock.Mock(wait=lambda: events.append("wait") or work.wait())

    def running(self, job, operands):
        events.append("interior" if job.structure is internal.structure(case.graph).pieces.interior else "boundary")
        return run(self, job, operands)

    with join():
        case = Case(rank)
        layer, x = fg.accelerate(LAYERS[name][0]()), case.x[case.nodes].requires_grad_()
        layer(x, case.graph)  # the first call may exchange degrees, once for the graph
        with mock.patch.object(dist, "all_to_all_single", sending), mock.patch.object(CpuBackend, "run", running):
            layer(x, case.graph).sum().backward()
    return events, sent, case.graph.volumes, case.edge_index, case.assignment


@pytest.mark.thinned
@pytest.mark.parametrize(("name", "width"), [("sage", 3), ("sage max", WIDTH), ("gat", 6)])
def test_the_planned_bytes_are_sent_while_the_interior_runs(name, width):
    events, sent, volumes, edge_index, assignment = zip(*on_ranks(4, watch_a_step, name), strict=True)
    plan = Partition.from_assignment(fg.Graph.from_edge_index(edge_index[0], NODES), assignment[0], 4)
    counted = torch.zeros(4, 4, dtype=torch.long)
    for source, receiver in {(source, int(assignment[0][target])) for source, target in edge_index[0].T.tolist()}:
        counted[assignment[0][source], receiver] += int(assignment[0][source] != receiver)
    assert counted.sum() > 0
    assert list(volumes) == counted.tolist() == plan.volumes.tolist()
    forward, backward = torch.tensor(sent).unbind(1)
    assert torch.equal(forward, 4 * width * counted)
    assert torch.equal(backward, 4 * width * counted.T)
    if name != "gat":  # whose self-loops make another structure
        assert set(map(" ".join, events)) == {"send interior wait boundary boundary send interior wait"}


IO_ACCOUNT = Path("/proc/self/io")


def count_written_bytes(rank):
    def written():
        dist.barrier()
        return int(re.search(r"wchar: (\d+)", IO_ACCOUNT.read_text())[1])

    with join():
        case = Case(rank)
        x = torch.ones(len(case.nodes), 4096)
        fg.spmm(case.graph, x)  # which may write a kernel
        before = written()
        fg.spmm(case.graph, x)
        return written() - before, sum(case.graph.volumes) * 4096 * 4


@pytest.mark.skipif(not IO_ACCOUNT.exists(), reason="needs Linux's count of written bytes")
def test_the_sockets_carry_the_planned_bytes_and_only_headers_besides():
    for written, planned in on_ranks(2, count_written_bytes):
        assert 0 < planned <= written < planned + 2048


def check_refusals(rank):
    with join():
        case = Case(rank)
        graph, x = case.graph, case.x[case.nodes].requires_grad_()
        hooked = fg.nn.SAGEConv(WIDTH, 2)
        hooked.register_message_forward_hook(lambda *_: None)
        own = torch.tensor([rank])
        for call, message in [
            (lambda: fg.nn.GCNConv(WIDTH, 2, cached=True)(x, graph), "cached=True"),
            (lambda: hooked(x, graph), "PyG's own path"),
            (lambda: fg.nn.GATConv(WIDTH, 2)(x, graph, return_attention_weights=True), "attention weights"),
            (lambda: fg.nn.SAGEConv(WIDTH, 2, flow="target_to_source")(x, graph), "ShardGraph|has target"),
            (lambda: fg.spmm(graph, case.x), "60 rows"),
            (lambda: graph.gather(case.x), "this rank owns"),
            (lambda: graph.lookup(x, torch.tensor([NODES])), "node 60 is outside"),
            (lambda: torch.autograd.grad(fg.spmm(graph, x).sum(), x, create_graph=True), "first derivatives"),
            (lambda: fg.algorithms.pagerank(graph), "ShardGraph"),
            (lambda: graph.to("meta"), "cannot move"),
            (lambda: copy.deepcopy(graph), "cannot be copied"),
            (lambda: ShardGraph(0 * own, own.expand(2, 1)), "exactly once"),
            (lambda: ShardGraph(own, torch.zeros(2, 1, dtype=torch.long)), "rank 1 does not own"),
            (lambda: ShardGraph(own, torch.tensor([[5 * rank], [rank]])), "node 5 is outside"),
            (lambda: ShardGraph(own.float(), own.expand(2, 1)), "node_ids must be"),
            (lambda: replicate(nn.Sequential(pyg.GraphNorm(3))), "0 is a GraphNorm"),
            (lambda: replicate(pyg.LayerNorm(3)), "one rank's nodes only"),
            (lambda: replicate(fg.nn.GCNConv(-1, 3)), "lazy"),
            (lambda: replicate(nn.Linear(2, 2 + rank)), "models differ"),
        ]:
            with pytest.raises((ValueError, IndexError), match=message):
                call()
    with mock.patch("fusedgnn.distributed.ranks._has_group", bool), pytest.raises(ValueError, match="inside `with"):
        fg.spmm(graph, x)


def test_what_cannot_work_across_ranks_is_refused():
    on_ranks(2, check_refusals)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cuda:99"}, "no device cuda:99"), ({"device": "tpu"}, "cpu, cuda"), ({"timeout": 0}, "above 0")],
)
def test_bad_arguments_of_join(options, message):
    with pytest.raises(ValueError, match=message), join(**options):
        pass
