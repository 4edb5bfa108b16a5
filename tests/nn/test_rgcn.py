"""Relational convolutions against stock PyG in float64."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex

import fusedgnn as fg
from fusedgnn.backends.cpu import matmul

NODES, EDGES, RELATIONS = 20, 90, 6
BOTH = pytest.mark.parametrize("cls", [pyg.RGCNConv, pyg.FastRGCNConv])
slow = pytest.mark.slow


def case(cls, inputs=7, outputs=7, edges=EDGES, relations=RELATIONS, **options):
    """The last two nodes, the first relation and the last have no edges."""
    torch.manual_seed(0)
    stock = cls(inputs, outputs, relations, **options).double()
    if stock.bias is not None:
        torch.nn.init.normal_(stock.bias)
    if isinstance(inputs, tuple):
        x = tuple(torch.randn(NODES + 3 * i, w, dtype=torch.float64, requires_grad=True) for i, w in enumerate(inputs))
    else:
        x = torch.randn(NODES, inputs, dtype=torch.float64, requires_grad=True)
    return stock, x, torch.randint(NODES - 2, (2, edges)), torch.randint(1, relations - 1, (edges,))


def results(layer, x, *graph, second=False):
    learned = [
        t for t in (*(x if isinstance(x, tuple) else [x]), *layer.parameters()) if getattr(t, "requires_grad", 0)
    ]
    out = layer(x, *graph)
    found = [out, *torch.autograd.grad(out.sin().sum(), learned, create_graph=second, materialize_grads=True)]
    if second:
        found += torch.autograd.grad(sum(g.square().sum() for g in found[1:]), learned, materialize_grads=True)
    return found


def compare(stock, *arguments, fused=None, second=False):
    """Whether each operation of the forward pass ran on a kernel."""
    fused = fused or fg.accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(results(fused, *arguments, second=second), results(stock, *arguments, second=second))
    with fg.explain() as log:
        fused(*arguments)
    return [entry.fused for entry in log]


BY_PAIRS = [True, True]  # onto the pairs, and onto the targets


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"inputs": 1, "outputs": 1, "aggr": "sum"},
        {"inputs": 130, "outputs": 130},
        {"num_bases": 2, "root_weight": False},
        {"inputs": 6, "outputs": 9, "num_blocks": 3, "bias": False},
        {"inputs": (7, 3)},
        {"flow": "target_to_source", "aggr": "add", "is_sorted": True},
        {"edges": 0},
        {"edges": 0, "num_blocks": 7},
        {"relations": 50},  # so many that the pairs are found by sorting
    ],
    ids=str,
)
def test_values_and_two_derivatives(cls, options):
    stock, *arguments = case(cls, **options)
    assert compare(stock, *arguments) == BY_PAIRS
    assert compare(stock, *arguments, second=True) == BY_PAIRS


@pytest.mark.parametrize("aggr", ["max", pytest.param("min", marks=slow)])
def test_extremes_are_taken_within_a_relation(aggr):
    assert compare(*case(pyg.RGCNConv, aggr=aggr), second=True) == BY_PAIRS
    stock, *arguments = case(pyg.FastRGCNConv, aggr=aggr)
    with pytest.raises(AssertionError):
        fg.accelerate(stock)(*arguments)


@slow
@pytest.mark.parametrize("own_kernel", [True, False])
def test_long_runs_in_float32(monkeypatch, own_kernel):
    monkeypatch.setattr(matmul, "_winning_shapes", lambda _: matmul._SHAPES["avx512"] if own_kernel else None)
    stock, x, _, types = case(pyg.RGCNConv, inputs=130, outputs=67, edges=4000, relations=4)
    x, edge_index = torch.randn(900, 130, dtype=x.dtype, requires_grad=True), torch.randint(900, (2, 4000))
    ours = results(fg.accelerate(copy.deepcopy(stock).float()), x.float(), edge_index, types)
    torch.testing.assert_close(ours, results(stock, x, edge_index, types), atol=1e-3, rtol=1e-4, check_dtype=False)


def test_no_nodes():
    stock, x, edge_index, types = case(pyg.RGCNConv, edges=0)
    assert compare(stock, x[:0], edge_index, types) == BY_PAIRS


def test_graph_formats():
    stock, x, edge_index, types = case(pyg.RGCNConv)
    fused, graph = fg.accelerate(copy.deepcopy(stock)), fg.Graph.from_edge_index(edge_index, NODES)
    for edges in (edge_index.int(), EdgeIndex(edge_index, sparse_size=(NODES, NODES)), graph):
        torch.testing.assert_close(fused(x, edges, types.int()), stock(x, edge_index, types))
    ids = torch.randint(7, (NODES,))
    torch.testing.assert_close(fused(ids, graph, types), stock(ids, edge_index, types))


def test_types_may_change_in_place_and_between_the_passes():
    stock, x, edge_index, types = case(pyg.RGCNConv)
    fused = fg.accelerate(copy.deepcopy(stock))
    with torch.inference_mode():
        fused(x, edge_index, types)
    ours, theirs = fused(x, edge_index, types), stock(x, edge_index, types)
    types.numpy()[:40] = 0
    assert compare(stock, x, edge_index, types, fused=fused) == BY_PAIRS
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))


@BOTH
@pytest.mark.parametrize("options", [{"aggr": "sum"}, {"num_blocks": 7}], ids=str)
@pytest.mark.parametrize("bad", [-1, pytest.param(RELATIONS, marks=slow)])
def test_types_out_of_range_are_treated_as_in_stock(cls, options, bad):
    stock, x, edge_index, types = case(cls, **options)
    types[3] = bad
    fused = fg.accelerate(copy.deepcopy(stock))
    try:
        expected = stock(x, edge_index, types)
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error)):
            fused(x, edge_index, types)
    else:
        torch.testing.assert_close(fused(x, edge_index, types), expected)


@slow
@BOTH
@pytest.mark.parametrize("options", [{}, {"bias": False, "num_bases": 2}, {"num_blocks": 7}], ids=str)
@pytest.mark.parametrize("autocast", [True, False])
def test_low_precision_gives_stock_types(cls, options, autocast):
    stock, x, *graph = case(cls, **options)
    dtype = torch.float32 if autocast else torch.bfloat16
    stock, x = stock.to(dtype), x.detach().to(dtype).requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        ours, theirs = (results(layer, x, *graph) for layer in (fg.accelerate(copy.deepcopy(stock)), stock))
    torch.testing.assert_close(ours, theirs, atol=0.15, rtol=0.05)


@pytest.mark.parametrize("options", [{}, {"num_blocks": 7}], ids=str)
def test_batched_gradients_and_frozen_weights(options):
    stock, x, *graph = case(pyg.RGCNConv, **options)
    layers, seeds = (fg.accelerate(copy.deepcopy(stock)), stock), torch.randn(2, NODES, 7, dtype=torch.float64)
    grads = [torch.autograd.grad(f(x, *graph), (x, f.weight), seeds, is_grads_batched=True) for f in layers]
    torch.testing.assert_close(*grads)
    assert compare(stock, x.detach(), *graph) == BY_PAIRS
    assert compare(stock.requires_grad_(False), x, *graph) == BY_PAIRS


def test_node_ids_as_features_are_traced():
    stock, _, *graph = case(pyg.RGCNConv, inputs=NODES)
    made = fg.nn.RGCNConv(NODES, 7, RELATIONS).double()
    made.load_state_dict(stock.state_dict())
    for fused in (None, made):
        assert compare(stock, None, *graph, fused=fused) == [True] * RELATIONS
    assert compare(stock, torch.randn(NODES, NODES).double(), *graph, fused=made) == BY_PAIRS


@BOTH
def test_hooks_and_patches_run_and_are_explained(cls):
    stock, *arguments = case(cls)
    hooked = copy.deepcopy(stock)
    hooked.register_message_forward_hook(lambda _layer, _inputs, out: 2 * out)
    assert set(compare(hooked, *arguments)) == {False}
    fused = fg.accelerate(copy.deepcopy(stock))
    fused.propagate = lambda *args, **kwargs: stock.propagate(*args, **kwargs)
    with fg.explain() as log:
        fused(*arguments)
    assert [entry.reason for entry in log] == ["propagate is overridden"]


@BOTH
@pytest.mark.parametrize(
    "transform", [torch.func.grad, pytest.param(lambda f: torch.compile(f, backend="eager"), marks=slow)]
)
def test_transforms_take_pygs_path(cls, transform):
    stock, x, *graph = case(cls)
    fused = fg.accelerate(copy.deepcopy(stock))
    with fg.explain() as log:
        ours = transform(lambda x: fused(x, *graph).sin().sum())(x)
    torch.testing.assert_close(ours, transform(lambda x: stock(x, *graph).sin().sum())(x))
    assert {entry.backend for entry in log} - {"torch"} == {"pyg"}  # compiled, PyG's own indexing is logged too


@BOTH
def test_pickling_and_restoring(cls):
    stock, *arguments = case(cls)
    fused = pickle.loads(pickle.dumps(fg.accelerate(copy.deepcopy(stock))))
    assert isinstance(fused, cls)
    assert repr(fused) == repr(stock)
    assert compare(stock, *arguments, fused=fused) == BY_PAIRS
    assert type(fg.restore(fused)) is cls
    assert compare(stock, *arguments, fused=fused) == []


@BOTH
@pytest.mark.parametrize("convert", [fg.accelerate, fg.restore])
def test_streaming_refuses_by_name(cls, convert):
    stock, x, edge_index, types = case(cls)
    with pytest.raises(ValueError, match=f"{cls.__name__}.*TransformerConv, unchanged"):
        fg.streaming.infer(convert(stock).eval(), x.detach(), edge_index, edge_type=types, budget="64MB")
