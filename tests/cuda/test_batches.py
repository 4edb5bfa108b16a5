"""Training on graphs that are each seen once, as a GPU would do it."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg

import fusedgnn as fg
from fusedgnn.algorithms import embedding
from fusedgnn.backends.cuda import runtime, search
from fusedgnn.bench import models
from fusedgnn.graph import cache, internal, streams
from fusedgnn.graph.device import device_rows, device_work
from fusedgnn.program import catalogue
from tests.cuda.counting import Counter
from tests.cuda.pretending import as_on_a_gpu
from tests.oracles import assert_right_search, on_cuda, random_graph

pytestmark = pytest.mark.needs_triton


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    cache.clear()


@pytest.fixture
def interpreted(device):
    if device != "cpu":
        pytest.skip("the real thing is in `make check-gpu`, or would ruin the process")


def batch(device, nodes=12, edges=150):
    return torch.randn(nodes, 8, dtype=torch.float64).to(device), torch.randint(nodes, (2, edges)).to(device)


def summed(x, index):
    return torch.zeros_like(x).index_add(0, index[1], x[index[0]])


def structure(index, nodes=12):
    return internal.structure(fg.Graph.from_edge_index(index, nodes))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_a_step_never_waits_and_asks_no_more_of_the_device_than_stock(name, device):
    stock = torch.nn.ModuleList(getattr(pyg, name)(8, width) for width in (8, 8, 4)).double().to(device)
    (x, index), labels = batch(device), torch.randint(4, (12,)).to(device)

    def step(model):
        with as_on_a_gpu(device), fg.explain() as log, Counter() as counter:
            out = model[2](model[1](model[0](x, index).relu(), index).relu(), index)
            gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(out, labels), list(model.parameters()))
        return (out, *gradients), counter, log

    expected, theirs, _ = step(stock)
    structure(index.flip(1))  # an earlier batch of the same size
    actual, ours, log = step(fg.accelerate(copy.deepcopy(stock)))
    torch.testing.assert_close(actual, expected)
    assert on_cuda(log)
    assert ours.waits == []
    assert len(ours.operations) + len(ours.kernels) <= len(theirs.operations)
    assert len(ours.launches) < len(theirs.launches)


def test_the_counter_sees_each_way_to_wait(device):
    x = torch.arange(3, device=device)
    with as_on_a_gpu(device), Counter() as counter:
        x.tolist(), x.nonzero(), x[x > 0], x[x], bool(x[0]), x.sum().item()
    assert len(counter.waits) == 5


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("side", ["target", "source"])
def test_the_rows_list_each_edge_once(side, loops, device):
    index = (torch.rand(2, 50) ** 2 * torch.tensor([[11], [14]])).long()
    with as_on_a_gpu(device), Counter() as counter:
        given = internal.structure(fg.Graph.from_edge_index(index.to(device), size=(11, 14)))
        given = given.with_loops() if loops else given
        (_, degrees, neighbours, ids), (work, hubs) = device_rows(given, side), device_work(given, side, 4)
    assert counter.waits == []

    edges = [(*ends, i) for i, ends in enumerate(index.T.tolist()) if not (loops and ends[0] == ends[1])]
    edges += [(node, node, 50 + node) for node in range(11 * loops)]
    expected = sorted((t, s, i) if side == "target" else (s, t, i) for s, t, i in edges)
    items = [item for item in zip(*(each[: work.size].tolist() for each in work[:3]), strict=True) if item[0] >= 0]
    listed = [(row, int(neighbours[at]), int(ids[at])) for row, start, n in items for at in range(start, start + n)]
    assert sorted(listed) == expected
    assert ({row for row, _, _ in items}, max(n for _, _, n in items)) == (set(range(given.count(side))), 4)
    counts = [sum(edge[0] == row for edge in expected) for row in range(given.count(side))]
    assert degrees[: len(counts)].tolist() == counts
    pieces = [work.rows[at : at + n].tolist() for row, at, n in zip(*hubs[:3], strict=True) if row >= 0]
    assert sorted(pieces) == [[row] * -(-count // 4) for row, count in enumerate(counts) if count > 4]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("edge", [(-1, 0), (3, 0), (0, 5), (0, 2**32)])
def test_a_bad_id_fails_an_assertion_on_the_device(edge):
    with as_on_a_gpu("cpu"):
        fg.Graph.from_edge_index(torch.tensor([[2], [4]]), size=(3, 5))
        with pytest.raises(RuntimeError, match="node id that the graph does not have"):
            fg.Graph.from_edge_index(torch.tensor(edge)[:, None], size=(3, 5))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("write", [lambda ids: ids.data, torch.from_dlpack], ids=["data", "DLPack"])
@pytest.mark.parametrize("form", ["layer", "CSR columns", "CSR offsets", "indexing"])
def test_a_write_that_torch_cannot_see_fails_an_assertion_without_a_wait(form, write, thresholds_off):
    x, ids = batch("cpu")
    given, call = ids, fg.nn.SAGEConv(8, 8).double()
    if form == "indexing":
        call = fg.accelerate(models.MeanConvolution(8).double())
    elif form != "layer":
        given = torch.sparse_csr_tensor(torch.arange(13), torch.arange(12), torch.ones(12).double())
        ids = given.col_indices() if form == "CSR columns" else given.crow_indices()
    alias = write(ids)
    with as_on_a_gpu("cpu"):
        call(x, given)
        with Counter() as counter:
            call(x, given)
        assert counter.waits == []
        alias[..., 1] = (alias[..., 1] + 1) % 12
        with pytest.raises(RuntimeError, match="overwritten where torch cannot see it"):
            call(x, given)


@pytest.mark.usefixtures("interpreted", "thresholds_off")
@pytest.mark.parametrize("gathers_again", [False, True])
def test_such_a_write_within_a_call(gathers_again):
    class Model(torch.nn.Module):
        def forward(self, x, index):
            targets, messages = index[1].clone(), x[index[0]].sin() * x[index[1]]
            index.data[0] = 0
            messages = messages + x[index[0]] if gathers_again else messages
            return torch.zeros_like(x).index_add(0, targets if gathers_again else index[1], messages)

    x, index = batch("cpu")
    expected = Model()(x, index.clone())
    with as_on_a_gpu("cpu"), fg.explain() as log:
        if gathers_again:
            with pytest.raises(RuntimeError, match="overwritten where torch cannot see it"):
                fg.accelerate(Model())(x, index)
        else:
            torch.testing.assert_close(fg.accelerate(Model())(x, index), expected)
            assert on_cuda(log)


def test_code_for_inductor_s_cuda_graphs_is_whole_and_keeps_nothing(device, monkeypatch):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    (x, index), stock, ours = batch(device), pyg.SAGEConv(8, 8).double().to(device), []

    def compiler(graph, _):
        ours.extend(node.target for node in graph.graph.nodes if "fusedgnn" in str(node.target))
        return make_boxed_func(graph)

    monkeypatch.setattr(cache, "LARGE", 1)  # such a graph is otherwise kept
    layer = torch.compile(
        fg.accelerate(copy.deepcopy(stock)), backend=aot_autograd(fw_compiler=compiler), fullgraph=True
    )
    with fg.backend("cuda"), torch._inductor.config.patch({"triton.cudagraphs": True}):
        for _ in range(2):
            outputs = [each(x.requires_grad_(), index) for each in (layer, stock)]
            torch.testing.assert_close(*[(out, *torch.autograd.grad(out.square().sum(), x)) for out in outputs])
            index.data.copy_(index.flip(0))
    assert [torch.Tag.cudagraph_unsafe in each.tags for each in ours] == [False, False]
    assert not cache._entries


def test_only_a_large_new_tensor_is_compared_with_known_graphs(device, monkeypatch):
    _, index = batch(device)
    assert structure(index) is structure(index) is not structure(index.clone())
    monkeypatch.setattr(cache, "LARGE", 100)
    assert structure(index) is structure(index.clone())


def test_compiled_code_does_not_wait_either(device):
    x, index = batch(device)
    with as_on_a_gpu(device), Counter() as counter:
        for _ in range(2):  # the operator's own body, which a dispatch mode would not see into
            (out,) = fg.ops.autograd.run_opaque(
                catalogue.spmm("sum", False).text, "cuda", index, 12, 12, False, [8], [1], [x]
            )
    torch.testing.assert_close(out, summed(x, index))
    assert counter.waits == []


@pytest.mark.usefixtures("interpreted")
def test_a_capture_records_the_whole_plan_and_leaves_nothing_behind(monkeypatch):
    x, index = batch("cpu")
    with fg.backend("cuda", schedule="rows"):
        fg.spmm(known := fg.Graph.from_edge_index(index, 12), x)
        with monkeypatch.context() as patch, as_on_a_gpu("cpu", schedule="rows"), Counter() as counter:
            patch.setattr(streams, "is_capturing", lambda device: True)
            fg.spmm(recorded := fg.Graph.from_edge_index(index, 12), x)
            kept = {}
            assert (streams.shared(kept, "key", lambda: 1, x.device, recorded=False), kept) == (1, {})
    assert (any("sort" in each for each in counter.operations), counter.waits) == (True, [])
    assert structure(index) is internal.structure(known) is not internal.structure(recorded)


def test_another_stream_waits_for_the_one_that_built_a_plan(monkeypatch):
    kept, waited = {}, []
    first, second = (SimpleNamespace(record_event=lambda n=n: n, wait_event=waited.append) for n in "ab")
    for stream in (first, first, second):
        monkeypatch.setattr(streams, "current", lambda device, stream=stream: stream)
        assert streams.shared(kept, "key", lambda: 1, torch.device("cpu"), recorded=False) == 1
    assert waited == ["a"]


def test_checkpointing_recomputes_on_the_thread_that_chose_the_back_end(device):
    (x, index), layer, seen = batch(device), fg.nn.SAGEConv(8, 8).double().to(device), []
    layer.register_forward_pre_hook(lambda *_: seen.append(torch._C._is_multithreading_enabled()))
    with fg.backend("reference"):
        checkpoint(layer, x, index, use_reentrant=False).sum().backward()
    assert (seen, torch._C._is_multithreading_enabled()) == ([False, False], True)


@pytest.mark.parametrize("message", [lambda x_j: x_j, lambda x_j: x_j > 2**40, lambda x_j: (x_j > 0) * 0.5])
@pytest.mark.parametrize("reduce", ["sum", "none"])
def test_integer_features_never_become_float64(reduce, message, device):
    x, index = torch.randint(2**41, (12, 3)).to(device), batch(device)[1]
    expected = message(x[index[0]])
    if reduce == "sum":
        expected = sum(torch.nn.functional.one_hot(t, 12)[:, None] * m for t, m in zip(index[1], expected, strict=True))
    as_number = (lambda x_j: message(x_j) * 1) if reduce == "sum" else message
    with as_on_a_gpu(device), Counter() as counter:
        out = fg.propagate(fg.Graph.from_edge_index(index, 12), as_number, reduce, x=x)
    assert torch.equal(out, expected)
    assert (torch.float64 in counter.dtypes, counter.waits) == (False, [])


@pytest.mark.parametrize("name", ["MeanConvolution", "LinkDecoder", "EdgeConv"])
def test_plain_indexing_and_traced_layers_never_wait(name, device):
    x, index = batch(device)
    if name == "LinkDecoder":
        index[0, :5] -= 12  # as torch's indexing allows
    stock = pyg.EdgeConv(torch.nn.Linear(16, 8)) if name == "EdgeConv" else getattr(models, name)(8)

    def step(model):
        out = model(x, index)
        return out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))

    ours = fg.accelerate(copy.deepcopy(stock.double().to(device)), prefer="memory")
    with as_on_a_gpu(device), fg.explain() as log, Counter() as counter:
        actual = step(ours)
    torch.testing.assert_close(actual, step(stock))
    assert (counter.waits, "cuda" in {entry.backend for entry in log}) == ([], True)


@pytest.mark.parametrize("direction", ["top-down", "bottom-up"])
def test_a_search_shares_a_hub_among_warps(direction, device, monkeypatch):
    monkeypatch.setattr(search, "SEGMENT", 8)
    leaves, grids, launch = torch.arange(1, 41), [], runtime.launch
    index = torch.cat([torch.stack([leaves * 0, leaves]), torch.stack([leaves.flip(0), leaves * 0 + 41])], 1)
    graph = fg.Graph.from_edge_index(index, 42)
    monkeypatch.setattr(runtime, "launch", lambda *given, **more: (grids.append(given[1]), launch(*given, **more)))
    with fg.backend("cuda", virtual_warp=32):
        found = fg.algorithms.bfs(graph.to(device), 0, direction)
    assert_right_search(found, graph, 0)
    assert (5,) in grids
    assert found.parent[41] == (1 if direction == "top-down" else 40)


@pytest.mark.parametrize("method", [embedding.force2vec, embedding.gosh])
def test_later_epochs_of_an_embedding_upload_no_graph(method, device, monkeypatch):
    graph, uploads, after = random_graph(12, 12).to(device), [], []
    for name in ("from_numpy", "as_tensor"):
        make = getattr(torch, name)
        counted = lambda a, make=make, **more: (uploads.append(not torch.is_tensor(a)), make(a, **more))[1]  # noqa: E731
        monkeypatch.setattr(torch, name, counted)
    options = {"batch_size": 5} if method is embedding.force2vec else {"jaccard": True}
    with as_on_a_gpu(device):
        actual = method(graph, 4, epochs=3, seed=0, progress=lambda *_: after.append(sum(uploads)), **options)
        with fg.backend("reference"):
            torch.testing.assert_close(actual, method(graph, 4, epochs=3, seed=0, **options))
    assert after[0] == after[-1] > 0


def test_gosh_draws_neighbours_on_the_device(device):
    layout = embedding.undirected(internal.structure(random_graph(12, 12))).layout("target")
    sampler = embedding._DeviceSampler(layout, 2, False, torch.device(device), torch.Generator().manual_seed(0))
    draws = [sampler.draw() for _ in range(200)]
    drawn = {
        tuple(e) for graph, given in draws for e in graph.edge_index.T[given["label"] * given["gain"] > 0].tolist()
    }
    rows = torch.arange(12).repeat_interleave(torch.from_numpy(layout.offsets).diff())
    assert drawn == set(zip(layout.neighbours[: len(rows)].tolist(), rows.tolist(), strict=True))
