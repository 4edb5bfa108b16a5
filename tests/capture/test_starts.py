"""Where regions start, what they copy, and what `explain` says of those that do not."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import GINEConv, MessagePassing

import fusedgnn as fg
from fusedgnn.capture import outer
from fusedgnn.capture.recorder import Recorder
from fusedgnn.tape import costs
from tests.capture.test_products import Model, programs  # noqa: F401
from tests.capture.twice import EDGES, NODES, WIDTH, graph, random, same, summed, with_gradients
from tests.nn.test_differential import interpreted  # noqa: F401

pytestmark = pytest.mark.usefixtures("interpreted")
small = pytest.mark.usefixtures("thresholds_off")
K = 3


def reasons(log):
    return [entry.reason for entry in log if not entry.fused]


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("use", ["none", "kept", "hooked", "source kept", "no_grad", "written"])
@small
def test_a_gather_from_an_expanded_table(use, batch, monkeypatch):
    gathers = spy(monkeypatch, Recorder, "gather")

    def experiment(convert):
        x, ids, seen, kept = random(batch, NODES, WIDTH), torch.randint(NODES, (batch, NODES, K)), [], []

        def neighbours(h):
            source = h[:, None]
            table = source.expand(-1, NODES, -1, -1)
            if use == "hooked":
                table.register_hook(seen.append)
            if "kept" in use:
                kept.append(table if use == "kept" else source)
                kept[0].retain_grad()
            return table.gather(2, ids[..., None].expand(-1, -1, -1, WIDTH))

        def forward(m):
            h = x.tanh() + 1
            pair = torch.broadcast_tensors(h[:, :, None].clone(), neighbours(h))
            if use == "written":
                h.mul_(2), ids.fill_(0)
            return m.mix(torch.cat(pair, -1)).sin().sum(2)

        model = convert(Model(forward, mix=(2 * WIDTH, 4)))
        if use in ("no_grad", "written"):
            with torch.no_grad():
                return model()
        return with_gradients(model(), x, model), seen, [each.grad for each in kept]

    assert not reasons(same(experiment, fuses=use not in ("kept", "hooked")))
    assert [len(table) for _, _, table, _ in gathers] == [batch * NODES]


class Scaled(MessagePassing):
    def __init__(self, outer_product, keeps):
        super().__init__(node_dim=-2)
        self.outer_product, self.keeps, self.kept = outer_product, keeps, []
        self.mix = nn.Linear(7 * WIDTH, 5, dtype=torch.float64)

    def forward(self, x, index, scales):
        return self.propagate(index, x=x, scales=scales)

    def message(self, x_i, x_j):
        return (x_i * x_j).sin()

    def aggregate(self, inputs, index, x, scales):
        sums = [torch.zeros_like(x).index_add_(-2, index, each)[..., None] for each in (inputs, inputs**2)]
        woven = torch.cat(sums, -1)
        product = self.outer_product(woven.flatten(-2), scales)
        self.kept += {"product": [product], "factor": [woven]}.get(self.keeps, [])
        return product.flatten(-2)

    def update(self, inputs, x):
        return self.mix(torch.cat([x, inputs], -1))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("keeps", ["", "product", "factor"])
@pytest.mark.parametrize(
    "product", [lambda x, s: x[..., None] * s[:, None], lambda x, s: s[..., None] * x.unsqueeze(-2)]
)
@small
def test_a_linear_map_of_an_outer_product(product, keeps, batch, monkeypatch):
    factored = spy(monkeypatch, outer, "_scaled")

    def experiment(convert):
        x, index, scales, model = random(*batch, NODES, WIDTH), graph()[1], random(NODES, 3), Scaled(product, keeps)
        out = convert(model)(x, index, scales)
        return torch.autograd.grad(out.sum(), model.kept or x, retain_graph=True), with_gradients(out, x, scales, model)

    same(experiment)
    assert len(factored) == (keeps != "product")


@small
def test_a_longer_table_is_read_once_for_each_target(programs):  # noqa: F811
    def experiment(convert):
        x, (sources, targets) = random(2 * NODES, WIDTH), graph()[1]

        def forward(m):
            return summed(m.mix(torch.cat([x[sources + NODES], x[targets]], 1)).tanh(), targets)

        model = convert(Model(forward, mix=(2 * WIDTH, 9)))
        return with_gradients(model(), x, model)

    same(experiment)
    assert programs
    assert not any(value.op in ("lookup", "fold") for each in programs for value in each.nodes)


@pytest.mark.parametrize("writes", [False, True])
@small
def test_layers_share_the_copy_of_an_input_per_edge(writes):
    saved = []

    def experiment(convert):
        (x, index), features = graph(), random(EDGES, WIDTH)
        layers = nn.ModuleList(GINEConv(nn.Tanh()) for _ in range(3))

        def forward(m, h):
            for layer in m.layers:
                h = layer(h, index, features)
                features.detach().numpy()[0] += writes
            return h

        model = Model(forward)
        model.layers = layers
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            out = convert(model)(x)
        return with_gradients(out, x, features)

    with fg.backend("cpu"):
        same(experiment)
    assert len({each.data_ptr() for each in saved if each.shape == (EDGES, WIDTH)}) == (3 if writes else 1)


@pytest.mark.parametrize("hidden", [8, 512])
def test_a_small_gather_starts_before_a_large_network(hidden):
    width, edges = 32, 1100

    def experiment(convert):
        x, features, (sources, targets) = random(NODES, width), random(edges, 4), torch.randint(NODES, (2, edges))

        def forward(m):
            messages = m.mix(torch.cat([x[sources], x[targets], features], 1)).tanh()
            return summed(messages * m.gate(features), targets)

        model = convert(Model(forward, mix=(2 * width + 4, hidden), gate=(4, hidden)))
        (force,) = torch.autograd.grad(model().sum(), x, create_graph=True)
        return with_gradients(force, x, model)

    assert reasons(same(experiment, fuses=hidden > 8)) == ([] if hidden > 8 else [costs.too_few(edges)])


def test_a_loop_over_types_is_recorded_once(monkeypatch):
    gathers = spy(monkeypatch, Recorder, "gather")

    def experiment(convert):
        x, weights, (sources, targets) = random(NODES, 32), random(3, 32, 2), torch.randint(NODES, (2, 30_000))
        types = torch.randint(3, sources.shape)
        sources[types == 2] -= NODES

        def forward():
            messages = x.new_zeros(len(sources), 2)
            for kind, weight in enumerate(weights):
                messages[types == kind] = x[sources[types == kind]] @ weight.repeat(1, 4)[:, :2]
            return summed(messages, targets)

        return with_gradients(convert(forward)(), x, weights)

    same(experiment, fuses=False)
    assert len(gathers) == 1


def test_embedding_and_pooling_are_not_taken_for_edges():
    def experiment(convert):
        table, kinds, batch = random(5, WIDTH), torch.randint(5, (NODES,)), torch.randint(4, (NODES,))
        sources, targets = graph()[1]

        def forward():
            h = summed((nn.functional.embedding(kinds, table) + table[batch])[sources], targets)
            return h.new_zeros(4, WIDTH).index_add_(0, batch, h)

        return with_gradients(convert(forward)(), table)

    log = same(experiment, fuses=False)
    assert [(entry.reason, entry.file.endswith("twice.py")) for entry in log] == [(costs.too_few(EDGES), True)]
