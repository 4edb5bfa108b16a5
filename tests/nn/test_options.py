"""Each layer against stock PyG in float64: outputs and every gradient, over options and graph formats."""

import random

import pytest
import torch
from torch_geometric.nn import aggr

import fusedgnn as fg
from fusedgnn.graph import internal
from tests.layer_cases import (
    ATTENDING,
    FORMATS,
    LAYERS,
    MATRICES,
    SUMMING,
    assert_same,
    by_rows,
    in_format,
    random_edges,
    twins,
)
from tests.slow import slow, slow_except

pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor")
REVERSED = "target_to_source"


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def check(name, kind, options, sizes=(11, 11), widths=(5, 3), bipartite=False, data=None, batch=(), weights=False):
    """`data` is the shape of each edge's data. `weights` asks for the attention weights too."""
    matrix = kind in MATRICES
    index = random_edges(*sizes, repeats=not matrix and "max" not in str(options) and "min" not in str(options))
    index = by_rows(index) if matrix else index
    x_src, x_dst = leaf(*batch, sizes[0], widths[0]), None
    inputs = widths[0]
    if bipartite:
        inputs = inputs if name == "GINConv" else (inputs, 4)
        x_dst = leaf(*batch, sizes[1], widths[0] if name == "GINConv" else 4)
    # Where PyG rebuilds a torch.sparse matrix, it cannot differentiate by the values. They have a test of their own.
    learned = kind not in ("coo", "csr") or name == "GraphConv"
    values = None if data is None else torch.rand(index.shape[1], *data, dtype=torch.float64).requires_grad_(learned)
    fused, stock = twins(name, inputs, widths[1], **options)

    def call(layer):
        edges = in_format(kind, index, sizes, values if matrix else None)[layer is stock]
        arguments = ((x_src, x_dst) if bipartite else x_src, edges, *([] if matrix or values is None else [values]))
        if not weights:
            return layer(*arguments)
        out, found = layer(*arguments, return_attention_weights=True)
        if kind == "SparseTensor":
            row, column, alpha = found.coo()
            return [out, alpha, row, column]
        edges, alpha = found
        if matrix:
            return [out, alpha, edges.detach().to_dense()]
        return [out, alpha, torch.stack([edges[0], edges[1]]).long() + 0.0]

    assert_same(fused, stock, call, [x_src, x_dst, values])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", LAYERS)
def test_defaults(name, kind):
    check(name, kind, {})


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", [{}, {"improved": True}, {"add_self_loops": False}, {"normalize": False}], ids=str)
@pytest.mark.parametrize("cached", [False, True])
def test_gcn(kind, weighted, options, cached):
    check("GCNConv", kind, {**options, "cached": cached}, data=() if weighted else None)


@pytest.mark.parametrize("kind", slow_except(FORMATS, "edge_index"))
@pytest.mark.parametrize("name", SUMMING)
def test_sweep_of_summing_layers(name, kind):
    for seed in range(12):
        pick = random.Random(f"{name} {kind} {seed}").choice
        matrix = kind in MATRICES
        # torch.sparse.mm has no gradient by the values in every case, so matrices keep to linear reducers here.
        options = {"aggr": pick(["add", "mean"] if matrix else ["add", "mean", "max", "min"])}
        bipartite = name != "GCNConv" and pick([False, True])
        if not matrix and not bipartite:
            options["flow"] = pick(["source_to_target", REVERSED])
        if name == "GINConv":
            options.update(eps=0.3, train_eps=pick([False, True]))
        else:
            options["bias"] = pick([False, True])
        if name == "SAGEConv":
            options.update({flag: pick([False, True]) for flag in ("normalize", "root_weight")})
            options["project"] = options["aggr"] in ("add", "mean") and pick([False, True])
        takes_weights = name in ("GCNConv", "GraphConv") or matrix
        check(
            name,
            kind,
            options,
            sizes=pick([(9, 13), (13, 9)]) if bipartite else (11, 11),
            widths=pick([(5, 3), (5, 19), (18, 18)]),
            bipartite=bipartite,
            data=pick([None, ()]) if takes_weights else None,
            batch=() if matrix else pick([(), (), (2,)]),
        )


@pytest.mark.parametrize("kind", slow_except(FORMATS, "edge_index"))
@pytest.mark.parametrize("name", ATTENDING)
def test_sweep_of_attention_layers(name, kind):
    for seed in range(8):
        pick = random.Random(f"{name} {kind} {seed}").choice
        matrix, bipartite, edge_dim = kind in MATRICES, pick([False, True]), pick([None, 3])
        sizes = pick([(9, 13), (13, 9)]) if bipartite else (11, 11)
        options = {"heads": pick([1, 3]), "concat": pick([False, True])}
        if not matrix and not bipartite:
            options["flow"] = pick(["source_to_target", REVERSED])
        if name == "TransformerConv":
            options.update({flag: pick([False, True]) for flag in ("beta", "root_weight", "bias")})
        else:
            options.update(residual=pick([False, True]), negative_slope=pick([0.2, 0.05]))
            options["add_self_loops"] = pick([True, True, False]) and not (edge_dim and kind == "SparseTensor")
            fills = [0.5, torch.tensor([1.0, 2.0, 3.0]) if edge_dim else 2]
            # PyG fails to combine the edges of targets that get no loop.
            options["fill_value"] = pick(fills if sizes[0] < sizes[1] else [*fills, "mean", "mean", "add"])
        if name == "GATv2Conv":
            options["share_weights"] = not bipartite and pick([False, True])
        check(
            name,
            kind,
            {**options, "edge_dim": edge_dim},
            sizes=sizes,
            widths=pick([(5, 3), (5, 17)]),
            bipartite=bipartite,
            data=None if edge_dim is None else (edge_dim,),
        )


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", slow_except(ATTENDING, "GATConv"))
def test_attention_weights_and_their_order(name, kind):
    check(name, kind, {}, weights=True)
    check(name, kind, {} if name == "TransformerConv" else {"fill_value": 1.0}, (9, 13), bipartite=True, weights=True)


@pytest.mark.parametrize(
    ("name", "options", "data"),
    [
        ("SAGEConv", {"aggr": ["sum", "mean", "max", "min"]}, None),
        ("SAGEConv", {"aggr": aggr.MaxAggregation()}, None),
        slow("GraphConv", {"aggr": ["mean", "sum"], "aggr_kwargs": {"mode": "max"}}, (1,)),
        slow("GINConv", {"aggr": ["mean", "sum"], "aggr_kwargs": {"mode": "sum"}}, None),
        slow("GCNConv", {"aggr": ["mean", "sum"], "aggr_kwargs": {"mode": "mean"}}, None),
        ("GCNConv", {"decomposed_layers": 2, "node_dim": 0}, None),
        slow("GATConv", {"bias": False, "aggr": "max"}, None),
        ("GATConv", {"edge_dim": 1, "fill_value": "max"}, ()),
        slow("GATConv", {"edge_dim": 2, "fill_value": "min", "flow": REVERSED}, (2,)),
        ("GATConv", {}, (2,)),
        slow("GATv2Conv", {"aggr": ["sum", "mean"], "aggr_kwargs": {"mode": "sum"}, "residual": True}, None),
        slow("TransformerConv", {"aggr": "max", "edge_dim": 2}, (2,)),
    ],
    ids=str,
)
def test_rare_options(name, options, data):
    check(name, "edge_index", options, data=data)


@pytest.mark.parametrize("kind", MATRICES)
@pytest.mark.parametrize("reducers", ["max", ["sum", "mean", "max", "min"]], ids=str)
def test_sage_on_a_matrix_with_values(kind, reducers):
    fused, stock = twins("SAGEConv", aggr=reducers)
    index, x = by_rows(random_edges(repeats=False)), leaf(11, 5)
    matrix = in_format(kind, index, (11, 11), torch.randn(index.shape[1], dtype=torch.float64))[0]
    assert_same(fused, stock, lambda layer: layer(x, matrix), [x])


@pytest.mark.parametrize("name", ["GCNConv", "GraphConv"])
def test_a_separate_weight_is_ignored_beside_a_matrix(name):
    index, x = by_rows(random_edges(repeats=False)), leaf(11, 5)
    matrix, weight = in_format("csr", index, (11, 11))[0], torch.rand(index.shape[1], dtype=torch.float64)
    assert_same(*twins(name), lambda layer: layer(x, matrix, weight), [x])


@pytest.mark.parametrize("name", ["GCNConv", "GraphConv"])
@pytest.mark.parametrize("reason", [None, "hook"])
def test_a_graph_s_values_are_the_default_weights(name, reason):
    index, x = by_rows(random_edges(repeats=False)), leaf(11, 5)
    values = torch.rand(index.shape[1], dtype=torch.float64, requires_grad=True)
    graph = fg.Graph.from_sparse(in_format("csr", index, (11, 11), values)[0])
    fused, stock = twins(name)
    if reason:
        fused.register_message_forward_hook(lambda *_: None)
    assert_same(
        fused, stock, lambda layer: layer(x, graph) if layer is fused else layer(x, index, values), [x, values], reason
    )


@pytest.mark.parametrize("name", LAYERS)
def test_an_uncoalesced_matrix_means_its_coalesced_form(name):
    index, x = random_edges(), leaf(11, 5)
    matrix = torch.sparse_coo_tensor(index, torch.rand(index.shape[1], dtype=torch.float64), (11, 11))
    fused, stock = twins(name)
    assert_same(fused, stock, lambda layer: layer(x, matrix if layer is fused else matrix.coalesce()), [x])


@pytest.mark.parametrize("kind", ["coo", "csr"])
@pytest.mark.parametrize("name", slow_except(LAYERS, "GCNConv", "GraphConv", "GATConv"))
def test_gradients_reach_a_matrix_s_values(name, kind):
    features = (3,) if name in ATTENDING else ()
    if features and kind == "csr":
        pytest.skip("torch cannot differentiate a CSR matrix whose values are vectors")
    index, x = by_rows(random_edges(repeats=False)), leaf(11, 5).detach()
    layer = twins(name, **({"edge_dim": 3} if features else {}))[0]
    values = torch.rand(index.shape[1], *features, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda values: layer(x, in_format(kind, index, (11, 11), values)[0]), [values], fast_mode=True
    )


@pytest.mark.needs_c
def test_a_csr_matrix_is_recognised_by_its_content():
    fused, stock = twins("GraphConv")
    x, index = leaf(3, 5), torch.tensor([[0, 1, 0], [0, 0, 2]])
    matrix = in_format("csr", index, (3, 3))[0]
    assert internal.structure(fg.Graph.from_sparse(matrix)) is internal.structure(fg.Graph.from_sparse(matrix.clone()))
    for array, position, value in ((matrix.col_indices(), 1, 2), (matrix.crow_indices(), 1, 1)):
        array.numpy()[position] = value
        assert_same(fused, stock, lambda layer: layer(x, matrix), [x])


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GINConv", "GATConv"])
@pytest.mark.parametrize("sizes", [(9, 13), (13, 9)])
@pytest.mark.parametrize("kind", ["edge_index", "Graph"])
def test_targets_without_features(name, sizes, kind):
    x, (fused, stock) = leaf(sizes[0], 5), twins(name)
    edges = in_format(kind, random_edges(*sizes), sizes)
    assert_same(fused, stock, lambda layer: layer((x, None), edges[layer is stock], size=sizes), [x])


@pytest.mark.parametrize("name", LAYERS)
def test_no_edges(name):
    x = leaf(4, 5)
    assert_same(*twins(name), lambda layer: layer(x, torch.empty(2, 0, dtype=torch.int64)), [x])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCNConv", {}),
        ("SAGEConv", {}),
        slow("GATConv", {"residual": True}),
        slow("TransformerConv", {"edge_dim": 3}),
    ],
)
@pytest.mark.parametrize("outputs", [16, 32])
@pytest.mark.needs_c
def test_inputs_large_enough_for_products_in_place(name, options, outputs):
    x, index = leaf(34_000, 32), torch.randint(34_000, (2, 3000))
    extra = [leaf(3000, 3)] if "edge_dim" in options else []
    assert_same(*twins(name, 32, outputs, **options), lambda layer: layer(x, index, *extra).relu_(), [x, *extra])


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_sparse_features(name):
    x, index = leaf(11, 5).detach().relu().to_sparse(), random_edges()
    assert_same(*twins(name, 5, 8), lambda layer: layer(x, index))


@pytest.mark.parametrize("kind", MATRICES)
@pytest.mark.parametrize("aggr", ["max", slow("min")])
@pytest.mark.parametrize("name", SUMMING)
def test_the_first_of_a_matrixs_tied_entries_gets_the_gradient(name, aggr, kind):
    nodes = torch.arange(11)
    ring = by_rows(torch.stack([torch.cat([(nodes + step) % 11 for step in (1, 3, 8)]), nodes.repeat(3)]))
    x, edges = torch.randn(2, 5, dtype=torch.float64)[nodes % 2].requires_grad_(), in_format(kind, ring, (11, 11))[0]
    assert_same(*twins(name, aggr=aggr), lambda layer: layer(x, edges), [x])


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("GraphConv", {}, ()),
        ("GraphConv", {}, (2, 3)),
        ("GCNConv", {"normalize": False}, (1,)),
        ("GATConv", {"edge_dim": 2}, (6, 1, 2)),
        ("GATv2Conv", {"edge_dim": 2, "add_self_loops": False}, (1, 2)),
        ("TransformerConv", {"edge_dim": 2}, (1, 2)),
    ],
    ids=str,
)
def test_edge_data_that_pyg_reshapes_or_broadcasts(name, options, shape):
    x, data, index = leaf(11, 5), leaf(*shape), torch.tensor([[0, 1, 2, 3, 4, 4], [1, 1, 1, 0, 0, 2]])
    assert_same(*twins(name, **options), lambda layer: layer(x, index, data), [x, data])


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_narrow_ids(name):
    x, index = leaf(11, 5), random_edges().short()
    assert_same(*twins(name), lambda layer: layer(x, index), [x])
