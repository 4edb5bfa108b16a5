import copy
import io
import pickle
import re

import numpy as np
import pytest
import scipy.sparse
import torch
from torch_geometric import EdgeIndex
from torch_geometric.utils import add_self_loops, remove_self_loops

import fusedgnn as fg
from fusedgnn import Graph
from fusedgnn.graph import internal
from tests.oracles import VIEWS, check, dense_spmm, derivatives, graph_of, randn, random_graph

INDEX = torch.tensor([[3, 0, 3, 1, 1], [0, 2, 0, 1, 2]])
MATRIX = torch.tensor([[0.0, 0, 0, 4], [0, 2, 0, 0], [1, 3, 0, 0]])
FORMS = {
    "int64": lambda index: index,
    "int32": lambda index: index.int(),
    "EdgeIndex": EdgeIndex,
    "offset": lambda index: torch.cat([index + 50, index])[2:],
    **{name: VIEWS[name] for name in ("transposed", "every other row", "every other column", "sliced columns")},
}


@pytest.mark.parametrize("form", FORMS)
def test_edge_index_forms(form):
    graph = Graph.from_edge_index(FORMS[form](INDEX))
    assert repr(graph) == "Graph(num_sources=4, num_targets=4, num_edges=5)"
    assert graph.weight is None
    torch.testing.assert_close(graph.edge_index, INDEX)
    assert fg.spmm(graph, torch.tensor([1.0, 10, 100, 1000])).tolist() == [2000, 10, 11, 0]


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"num_nodes": 7}, (7, 7)),
        ({"num_nodes": np.int32(4)}, (4, 4)),
        ({"num_nodes": torch.tensor(5)}, (5, 5)),
        ({"size": (4, 3)}, (4, 3)),
        ({"size": torch.Size([5, 9])}, (5, 9)),
    ],
)
def test_sizes(options, size):
    graph = Graph.from_edge_index(INDEX, **options)
    assert (graph.num_sources, graph.num_targets) == size
    assert type(graph.num_sources) is int


def test_no_edges_means_no_nodes():
    assert repr(graph_of([])) == "Graph(num_sources=0, num_targets=0, num_edges=0)"


def test_the_edges_cannot_be_changed_from_outside():
    index = INDEX.int()
    graph = Graph.from_edge_index(index)
    index.zero_()
    graph.edge_index.zero_()
    assert torch.equal(graph.edge_index, INDEX)


def torch_sparse_matrix(dense):
    return pytest.importorskip("torch_sparse").SparseTensor.from_dense(dense)


SPARSE = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "int32 csr": lambda m: torch.sparse_csr_tensor(*(t.int() for t in csr_parts(m)[:2]), csr_parts(m)[2], m.shape),
    "uncoalesced": lambda m: torch.sparse_coo_tensor(m.nonzero().T.repeat(1, 2), m[m != 0].repeat(2) / 2, m.shape),
    "torch_sparse": torch_sparse_matrix,
    **{
        name: lambda m, name=name: getattr(scipy.sparse, name)(m.numpy())
        for name in ("csr_matrix", "csr_array", "csc_array", "coo_array", "lil_array", "dok_array", "dia_array")
    },
}


def csr_parts(dense):
    matrix = dense.to_sparse_csr()
    return matrix.crow_indices(), matrix.col_indices(), matrix.values()


@pytest.mark.parametrize("dense", [MATRIX, torch.zeros(3, 4)], ids=["some", "none"])
@pytest.mark.parametrize("form", SPARSE)
def test_a_row_of_a_sparse_matrix_is_a_target(form, dense):
    graph = Graph.from_sparse(SPARSE[form](dense))
    assert (graph.num_sources, graph.num_targets) == (4, 3)
    assert torch.equal(fg.spmm(graph, torch.eye(4)), dense)


def test_edges_keep_a_matrix_s_storage_order():
    graph = Graph.from_sparse(MATRIX.to_sparse_csc())
    assert graph.edge_index.tolist() == [[0, 1, 1, 3], [2, 1, 2, 0]]
    assert graph.weight.tolist() == [1, 2, 3, 4]


def test_matrices_of_one_pattern_keep_their_own_values():
    first, second = Graph.from_sparse(MATRIX.to_sparse()), Graph.from_sparse((2 * MATRIX).to_sparse())
    assert torch.equal(first.weight * 2, second.weight)


def bad_csr(offsets, columns):
    return torch.sparse_csr_tensor(torch.tensor(offsets), torch.tensor(columns), torch.ones(len(columns)), (2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Graph.from_edge_index([[0], [1]]), "edge_index must be a dense tensor, not list"),
        (lambda: Graph.from_edge_index(MATRIX.to_sparse()), "a sparse matrix goes to from_sparse"),
        (lambda: Graph.from_edge_index(INDEX.T), "must have shape [2, edges], not [5, 2]"),
        (lambda: Graph.from_edge_index(INDEX[:, 0]), "must have shape [2, edges], not [2]"),
        (lambda: Graph.from_edge_index(INDEX.float()), "int32 or int64 ids, not torch.float32"),
        (lambda: Graph.from_edge_index(INDEX.to("meta")), "meta device"),
        (lambda: Graph.from_edge_index(INDEX, 4, size=(4, 4)), "not both"),
        (lambda: Graph.from_edge_index(INDEX, 4.0), "must be an integer"),
        (lambda: Graph.from_edge_index(INDEX, size=(4, 4, 4)), "a pair of integers"),
        (lambda: Graph.from_edge_index(INDEX, size=4), "a pair of integers"),
        (lambda: Graph.from_edge_index(INDEX, -1), "between 0 and 2147483647"),
        (lambda: Graph.from_edge_index(INDEX + 2**31), "between 0 and 2147483647"),
        (lambda: Graph.from_sparse(MATRIX), "not a dense tensor"),
        (lambda: Graph.from_sparse(MATRIX.numpy()), "not ndarray"),
        (lambda: Graph.from_sparse(MATRIX[None].to_sparse()), "two sparse dimensions"),
        (lambda: Graph.from_sparse(MATRIX[None].to_sparse_csr()), "no batch dimension"),
        (lambda: Graph.from_sparse(MATRIX.to_sparse_bsr((1, 2))), "COO, CSR or CSC"),
        (lambda: Graph.from_sparse(bad_csr([0, 3, 2], [0, 1])), "offsets must be 3 that rise from 0 to 2"),
        (lambda: Graph.from_sparse(bad_csr([0, 1, 9], [0, 1])), "offsets must be 3 that rise from 0 to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


@pytest.mark.parametrize("bad", [-1, 4, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("row", [0, 1])
def test_an_id_out_of_range_is_named_even_if_its_low_bits_match_a_known_graph(row, bad):
    Graph.from_edge_index(INDEX, 4)
    index = INDEX.clone()
    index[row, 3] = bad
    role = ("source", "target")[row]
    with pytest.raises(IndexError, match=rf"edge 3 \(.*\) has {role} {bad}, but the graph has 4 {role} nodes"):
        Graph.from_edge_index(index, 4)


def test_each_side_has_its_own_range():
    with pytest.raises(IndexError, match=r"edge 1 \(0 -> 2\) has target 2"):
        Graph.from_edge_index(INDEX.int(), size=(4, 2))
    with pytest.raises(IndexError, match="has source 5"):
        Graph.from_sparse(bad_csr([0, 1, 2], [0, 5]))


def saved_and_loaded(graph):
    file = io.BytesIO()
    torch.save(graph, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), saved_and_loaded])
@pytest.mark.parametrize(
    "make", [lambda: Graph.from_sparse(MATRIX.to_sparse()), lambda: internal.with_loops(random_graph())]
)
def test_a_used_graph_can_be_copied(make, clone):
    graph = make()
    x = [randn(graph.num_sources, 3)]
    expected = derivatives(lambda x: fg.spmm(graph, x), x)
    twin = clone(graph)
    assert torch.equal(twin.edge_index, graph.edge_index)
    torch.testing.assert_close(derivatives(lambda x: fg.spmm(twin, x), x), expected)
    torch.testing.assert_close(torch.func.vmap(lambda x: fg.spmm(twin, x))(x[0][None])[0], expected[0])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_graph_made_in_inference_mode_can_be_trained_on(backend):
    with fg.backend(backend):
        with torch.inference_mode():
            graph = random_graph(edges=61 + len(backend))
            out = fg.spmm(graph, randn(17, 3), reduce="max")
        actual = derivatives(lambda x: fg.spmm(graph, x, reduce="max"), [randn(17, 3)])
    torch.testing.assert_close(actual, derivatives(lambda x: dense_spmm(graph, x, reduce="max"), [randn(17, 3)]))
    assert torch.equal(out, actual[0])


@pytest.mark.parametrize("size", [(9, 9), (9, 4), (4, 9), (9, 0)])
def test_new_self_loops_replace_the_given_ones(size):
    graph = random_graph(*size, edges=40 if size[1] else 0)

    def dense(_, x, weight):
        index, kept = remove_self_loops(graph.edge_index, weight[: graph.num_edges])
        looped = Graph.from_edge_index(add_self_loops(index, num_nodes=min(size))[0], size=size)
        return dense_spmm(looped, x, torch.cat([kept, weight[graph.num_edges :]]))

    check(fg.spmm, dense, internal.with_loops(graph), randn(size[0], 5), randn(graph.num_edges + min(size)))


def test_a_symmetric_graph_shares_its_layout_but_not_its_edge_order(monkeypatch):
    monkeypatch.setattr("fusedgnn.graph.structure.FEW_EDGES", 0)
    dense = randn(9, 9)
    graph = Graph.from_edge_index((dense + dense.T > 0).nonzero().T, 9)
    check(fg.spmm, dense_spmm, graph, randn(9, 5), randn(graph.num_edges))
    assert (
        internal.structure(graph).layout("source").neighbours is internal.structure(graph).layout("target").neighbours
    )
