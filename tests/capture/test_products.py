"""Rewrites that save multiplications, and results per edge that are gathered again."""

import math

import pytest
import torch
from torch import nn
from torch_geometric.utils import softmax

import fusedgnn as fg
from fusedgnn.ops import plans
from fusedgnn.program import derive, products
from fusedgnn.program.expr import Domain
from fusedgnn.program.form import parse
from tests.capture.twice import EDGES, NODES, graph, random, same, summed, with_gradients

pytestmark = pytest.mark.usefixtures("thresholds_off")
HEADS, HEAD, INPUTS, WIDE = 3, 4, 5, 20


class Model(nn.Module):
    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            self.add_module(name, nn.Linear(*shape, dtype=torch.float64))

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture
def programs(monkeypatch):
    """Those that plans have run."""
    found, run = [], plans.run_in_order

    def noting(signature, *args, **kwargs):
        found.append(parse(signature[0]))
        return run(signature, *args, **kwargs)

    monkeypatch.setattr(plans, "run_in_order", noting)
    monkeypatch.setattr("fusedgnn.ops.unrolled.run_in_order", noting)
    return found


def products_in(programs):
    return sum(bool(products.as_product(value)) for program in programs for value in program.nodes)


def attention(self, q, k, v, e, edge_index):
    j, i = edge_index
    mapped = self.edge(e).view(-1, HEADS, HEAD)
    weight = softmax((q[i] * (k[j] + mapped)).sum(-1) / math.sqrt(HEAD), i, num_nodes=NODES)
    return summed((v[j] + mapped) * weight.unsqueeze(-1), i)


def flat_attention(self, q, k, v, e, edge_index):
    j, i = edge_index
    keys = (k.flatten(1)[j] + self.edge(e)).view(-1, HEADS, HEAD)
    weight = (q[i] * keys / 3).sum(-1, keepdim=True).sigmoid()
    return summed((weight * (self.other(e).view(-1, HEADS, HEAD) + v[j])).flatten(1), i)


def gated_attention(self, q, k, v, e, edge_index):
    j, i = edge_index
    mapped = self.edge(e).view(-1, HEADS, HEAD)
    return summed((q[i] * (k[j] + mapped)).sum(-1, keepdim=True) * v[j] * mapped.tanh(), i)


@pytest.mark.thinned
@pytest.mark.parametrize(("function", "left"), [(attention, 0), (flat_attention, 0), (gated_attention, 1)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_map_moves_out_of_attention_unless_it_is_needed(function, left, has_bias, programs):
    def experiment(convert):
        shape = (INPUTS, HEADS * HEAD, has_bias)
        model, edge_index = Model(function, edge=shape, other=shape), torch.randint(1, NODES, (2, EDGES))
        inputs = [*(random(NODES, HEADS, HEAD) for _ in range(3)), random(EDGES, INPUTS)]
        for per_node in inputs[:3]:
            per_node.detach()[0] = math.nan  # no edge reads it
        return with_gradients(convert(model)(*inputs, edge_index), model, *inputs)

    same(experiment)
    assert len(programs) == 1
    assert min(products_in(programs), 1) == left


@pytest.mark.parametrize(("inputs", "between", "left"), [(4, 12, 1), (12, 4, 2)])
@pytest.mark.parametrize("biases", [(True, True), (True, False), (False, True)])
def test_two_linears_become_one_unless_the_first_narrows(inputs, between, left, biases, programs):
    def function(self, x, e, edge_index):
        return summed(x[edge_index[0]] * self.second(self.first(e * x[edge_index[1], :1])), edge_index[1])

    def experiment(convert):
        model = Model(function, first=(inputs, between, biases[0]), second=(between, 8, biases[1]))
        (x, edge_index), e = graph(), random(EDGES, inputs)
        return with_gradients(convert(model)(x, e, edge_index), model, x, e)

    same(experiment)
    assert products_in(programs) == left


@pytest.mark.parametrize("unread", [0.0, math.nan, math.inf])
def test_a_product_of_a_type_is_done_once_for_each_type(unread, programs):
    def function(self, x, table, kinds, edge_index):
        j, i = edge_index
        return summed(self.mix(torch.cat([x[i], x[j], table[kinds]], 1)).tanh(), i)

    def experiment(convert):
        model, (x, edge_index), table = Model(function, mix=(22, 8)), graph(), random(5, 6)
        table.detach()[4] = unread
        return with_gradients(convert(model)(x, table, torch.randint(4, (EDGES,)), edge_index), model, x, table)

    same(experiment)
    assert any(value.op == "lookup" for value in programs[0].nodes)
    assert not products_in(programs)


def network(self, x, edge_index):
    j, i = edge_index
    return summed(self.second(self.first(x[i] * x[j]).tanh()).sin(), i)


@pytest.mark.parametrize(
    ("prefer", "most_bytes", "saved"), [("speed", 1 << 20, 2), ("speed", 1, 0), ("memory", 1 << 20, 0)]
)
def test_products_are_saved_on_few_edges(prefer, most_bytes, saved, programs, monkeypatch):
    monkeypatch.setattr("fusedgnn.tape.costs._MOST_SAVED_BYTES", most_bytes)

    def experiment(convert):
        model, x = Model(network, first=(WIDE, WIDE), second=(WIDE, WIDE)), random(NODES, WIDE)
        out = (convert(model, prefer=prefer) if convert is fg.accelerate else model)(x, graph()[1])
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return with_gradients(out + slope, model, x)

    same(experiment)
    (program,) = programs
    private = derive.saving(program, (True,) * len(program.operands)).outputs[1:]
    assert sum(value.domain is Domain.EDGE for value in private) == saved


def directed(self, x, e, edge_index, reverse):
    """Each edge hears all that arrives at its source, except from its own reverse."""
    j, i = edge_index
    start = self.first(torch.cat([x.detach()[j], e], 1))
    state = start.relu()
    for _ in range(3):
        zeros = torch.zeros(NODES, WIDE, dtype=x.dtype)
        arrived = zeros.scatter_reduce_(0, i[:, None].repeat(1, WIDE), state, "sum", include_self=False)
        state = (start + self.step(arrived[j] - state[reverse])).tanh()
    return summed(state, i)


def test_edges_that_read_their_reverse():
    def experiment(convert):
        model, (x, pairs), e = Model(directed, first=(11, WIDE), step=(WIDE, WIDE)), graph(), random(EDGES, 3)
        edge_index = torch.stack([pairs[:, ::2], pairs[:, ::2].flip(0)], 2).flatten(1)
        with torch.profiler.profile() as profile:
            results = with_gradients(convert(model)(x, e, edge_index, torch.arange(EDGES) ^ 1), model, x, e)
        by_torch = {event.key for event in profile.key_averages()} & {"aten::scatter_reduce_", "IndexBackward0"}
        assert bool(by_torch) == (convert is not fg.accelerate)
        return results

    same(experiment)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_a_scatter_reduce_of_stored_values(reduce):
    def function(self, values, ids):
        zeros = values.new_zeros(NODES, WIDE)
        zeros.scatter_reduce_(0, ids[:, None].expand_as(values), values, reduce, include_self=False)
        return zeros

    def experiment(convert):
        values = random(EDGES, WIDE)
        return with_gradients(convert(Model(function))(values, torch.randint(1, NODES, (EDGES,))), values)

    same(experiment)


def test_triplets(programs):
    def function(self, x, angles, edge_index, incoming, outgoing):
        state = (x[edge_index[0]] * x[edge_index[1]]).tanh()
        for _ in range(2):
            messages = self.down(state).tanh()[incoming] * self.angle(angles)
            state = state + state.new_zeros(EDGES, 8).index_add_(0, outgoing, messages).tanh()
        return summed(state, edge_index[1])

    def experiment(convert):
        model, (x, edge_index), angles = Model(function, down=(8, 8), angle=(3, 8)), graph(), random(900, 3)
        return with_gradients(convert(model)(x, angles, edge_index, *torch.randint(EDGES, (2, 900))), model, x, angles)

    same(experiment)
    assert sum(any(value.op == "reduce" for value in program.nodes) for program in programs) == 2
