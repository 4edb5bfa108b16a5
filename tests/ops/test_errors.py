import re

import pytest
import torch
from torch import ones

import fusedgnn as fg
from tests.oracles import graph_of

G = graph_of([(0, 1), (2, 0), (1, 1), (0, 0)], size=(3, 2))
QUERY, KEY = ones(2, 2, 5), ones(3, 2, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fg.spmm(G.edge_index, ones(3, 2)), "graph must be a Graph, not Tensor"),
        (lambda: fg.spmm(G, ones(2, 2)), "x has 2 rows, but the graph has 3 source nodes"),
        (lambda: fg.spmm(G, ones(3, 4, 2)), "x has 4 rows, but the graph has 3 source nodes"),
        (lambda: fg.spmm(G, ones(())), "x must have a row for each source node"),
        (lambda: fg.spmm(G, [1.0, 2.0, 3.0]), "x must be a dense tensor, not list"),
        (lambda: fg.spmm(G, ones(3, 2).to_sparse()), "x must be a dense tensor, not one in layout torch.sparse_coo"),
        (lambda: fg.spmm(G, ones(3, 2).long()), "x must be float32, float64, bfloat16 or float16, not torch.int64"),
        (lambda: fg.spmm(G, ones(3, 2).cfloat()), "not torch.complex64"),
        (lambda: fg.spmm(G, ones(3, 2, device="meta")), "x is on meta, but the graph is on cpu"),
        (lambda: fg.spmm(G, ones(3, 2), ones(5)), "weight has 5 rows, but the graph has 4 edges"),
        (lambda: fg.spmm(G, ones(3, 2), ones(4, 2)), "weight must have 1 dimension"),
        (lambda: fg.spmm(G, ones(3, 2), 2.0), "weight must be a dense tensor, not float"),
        (lambda: fg.spmm(G, ones(3, 2), reduce="prod"), "reduce must be one of sum, mean, max, min, not 'prod'"),
        (lambda: fg.sddmm(G, ones(3, 2), ones(2, 3)), "source [3, 2] and target [2, 3] must differ only in their rows"),
        (lambda: fg.sddmm(G, ones(3, 2), ones(3, 2)), "target has 3 rows, but the graph has 2 target nodes"),
        (lambda: fg.sddmm(G, ones(()), ones(())), "must differ only in their rows"),
        (lambda: fg.sddmm(G, ones(3), ones(2), "div"), "op must be one of dot, add, sub, mul, not 'div'"),
        (lambda: fg.edge_softmax(G, ones(3, 2)), "scores has 3 rows, but the graph has 4 edges"),
        (lambda: fg.edge_softmax(G, ones(())), "scores must have a row for each edge"),
        (lambda: fg.attention(G, KEY, KEY, KEY), "query has 3 rows, but the graph has 2 target nodes"),
        (lambda: fg.attention(G, ones(2, 2, 4), KEY, KEY), "query of shape [2, 2, 4] does not fit key"),
        (lambda: fg.attention(G, QUERY, KEY, ones(3, 1, 5)), "value of shape [3, 1, 5] does not fit key"),
        (lambda: fg.attention(G, QUERY, KEY, ones(3, 5)), "value must have shape [nodes, heads, width], not [3, 5]"),
        (lambda: fg.attention(G, QUERY, KEY, KEY, 1.5), "dropout must be between 0 and 1, not 1.5"),
        (lambda: fg.attention(G, QUERY, KEY, KEY, float("nan")), "dropout must be between 0 and 1, not nan"),
        (lambda: fg.attention(G, QUERY, KEY, KEY, scale=ones((), requires_grad=True)), "scale must be a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_an_input_changed_before_the_backward_pass_keeps_its_gradient():
    x, weight = ones(3, 2), ones(4, requires_grad=True)
    out = fg.spmm(G, x, weight)
    x += 1
    out.sum().backward()
    assert weight.grad.tolist() == [2.0] * 4


def test_an_edge_index_changed_before_the_backward_pass_does_no_harm():
    index, x = torch.tensor([[0, 0], [1, 1]]), ones(2, requires_grad=True)
    out = fg.spmm(fg.Graph.from_edge_index(index, 2), x)
    index.fill_(99)
    out.sum().backward()
    assert x.grad.tolist() == [2, 0]
