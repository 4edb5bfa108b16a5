"""Potentials and equivariant models: small axes, sparse constants, and training on forces."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusedgnn as fg
from fusedgnn.backends.cpu import walk
from tests.capture.twice import EDGES, NODES, random, same, summed

pytestmark = pytest.mark.usefixtures("thresholds_off")
CHANNELS, BASIS, KINDS = 12, 5, 3


@pytest.fixture
def walks(monkeypatch):
    """The names of the programs that ran in one walk, each with its number of outputs."""
    ran, run = [], walk.Walker.__call__

    def noting(self, *args):
        ran.append((self.job.program.name, len(self.outputs)))
        return run(self, *args)

    monkeypatch.setattr(walk.Walker, "__call__", noting)
    return ran


def coupling(*shape, density=0.2):
    values = torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < density)
    values.view(-1)[0] = 1
    return values


def edges():
    sources = torch.randint(NODES, (EDGES,))
    return torch.stack([sources, (sources + torch.randint(1, NODES, (EDGES,))) % NODES])


class Potential(nn.Module):
    """Its subclasses give features of the atoms, from each edge's direction and radial basis."""

    def forward(self, positions, edge_index, kinds):
        strain = torch.zeros(3, 3, dtype=positions.dtype, requires_grad=True)
        moved = positions + positions @ strain
        vectors = moved[edge_index[1]] - moved[edge_index[0]]
        lengths = vectors.norm(dim=1, keepdim=True)
        basis = torch.exp(-((lengths - torch.arange(BASIS)) ** 2))
        energy = self.features(vectors / lengths, basis, edge_index, kinds).tanh().sum()
        return energy, *torch.autograd.grad(energy, (positions, strain), create_graph=self.training)


class Vectors(Potential):
    """Scalars and vectors, with one filter for all layers."""

    def __init__(self):
        super().__init__()
        self.embedding, self.filter = nn.Embedding(KINDS, CHANNELS), nn.Linear(BASIS, 6 * CHANNELS)
        self.mix = nn.Linear(CHANNELS, 3 * CHANNELS)

    def features(self, directions, basis, edge_index, kinds, look=lambda filters: None):
        filters = (self.filter(basis) * basis[:, :1]).split(3 * CHANNELS, 1)
        scalars, vectors = self.embedding(kinds), basis.new_zeros(NODES, 3, CHANNELS)
        for layer in range(2):
            own, along, kept = (filters[layer] * self.mix(scalars)[edge_index[0]]).split(CHANNELS, 1)
            moved = along[:, None] * directions[..., None] + kept[:, None] * vectors[edge_index[0]]
            scalars, vectors = scalars + summed(own, edge_index[1]), vectors + summed(moved, edge_index[1])
            scalars = functional.layer_norm(scalars + vectors.square().sum(1).sin(), (CHANNELS,))
        look(filters)
        return scalars


class Attention(Potential):
    def __init__(self):
        super().__init__()
        self.embedding, self.filter = nn.Embedding(KINDS, 72), nn.Linear(BASIS, 48)

    def features(self, directions, basis, edge_index, kinds):
        query, rest = self.embedding(kinds).view(NODES, 3, 24).split([8, 16], 2)
        key, value = (rest[edge_index[0]] * functional.silu(self.filter(basis)).view(-1, 3, 16)).split(8, 2)
        weights = functional.silu((query[edge_index[1]] * key).sum(-1))
        return summed((value * weights[..., None])[:, None] * directions[..., None, None], edge_index[1])


class Tensors(Potential):
    """A matrix for each channel."""

    def __init__(self):
        super().__init__()
        self.embedding, self.filter = nn.Embedding(KINDS, CHANNELS * 9), nn.Linear(BASIS, CHANNELS)

    def features(self, directions, basis, edge_index, kinds):
        matrices = self.embedding(kinds).view(NODES, CHANNELS, 3, 3)[edge_index[0]]
        turned = matrices.mT @ torch.einsum("ei,ej->eij", directions, directions)[:, None]
        crossed = torch.cross(turned[..., 0], directions[:, None].expand(-1, CHANNELS, -1), dim=-1)
        message = crossed * (torch.einsum("ecii->ec", turned) * self.filter(basis))[..., None]
        return summed(message, edge_index[1])


def couple(x, harmonics, weights, table):
    """Flat rows of blocks, with the channels first in each."""
    scalars, vectors = x[:, :12], x[:, 12:].reshape(-1, 12, 3)
    first, second = weights[:, :12], weights[:, 12:]
    outer = torch.einsum("eui,ej->euij", vectors, harmonics)
    coupled = torch.tensordot(outer, table, dims=([2, 3], [0, 1])) * second[:, :, None]
    plain = torch.einsum("eu,ej->euj", scalars * first, harmonics)
    return torch.cat([plain.reshape(-1, 36), coupled.reshape(-1, 48)], 1)


class Coupled(Potential):
    """A tensor product on the edges, weights by element, and a product of up to three components on the nodes."""

    def __init__(self, product=couple, weights_first=False):
        super().__init__()
        self.product, self.weights_first = product, weights_first
        self.embedding = nn.Embedding(KINDS, 4 * CHANNELS)
        self.hidden, self.radial = nn.Parameter(torch.randn(BASIS, 40)), nn.Parameter(torch.randn(40, 24) / 40)
        self.by_kind, self.weights = (nn.Parameter(torch.randn(KINDS, n, CHANNELS) / 9) for n in (CHANNELS, 5))
        self.register_buffer("on_edges", coupling(3, 3, 4))
        self.register_buffer("on_nodes", coupling(2, 4, 4, 4, 5, density=0.05))

    def features(self, directions, basis, edge_index, kinds):
        weights = functional.silu(basis @ self.hidden) @ self.radial
        messages = self.product(self.embedding(kinds)[edge_index[0]], directions, weights, self.on_edges)
        rest, x = summed(messages, edge_index[1]).split([36, 48], 1)
        one_hot = functional.one_hot(kinds, KINDS).to(x.dtype)
        x = torch.einsum("nuv,nui->nvi", torch.tensordot(one_hot, self.by_kind, 1), x.reshape(NODES, CHANNELS, 4))
        x = x.sin()
        if self.weights_first:
            tables = torch.tensordot(self.weights, self.on_nodes, dims=([1], [4]))
            cubic = torch.einsum("nzci,zcfabi->ncfab", torch.einsum("nz,nci->nzci", one_hot, x), tables)
        else:
            spread = torch.einsum("nkc,nci->nkci", torch.tensordot(one_hot, self.weights, 1), x)
            cubic = torch.tensordot(spread, self.on_nodes, dims=([1, 3], [4, 3]))
        out = torch.einsum("ncfa,nca->ncf", torch.einsum("ncfab,ncb->ncfa", cubic, x), x)
        return torch.cat([out.reshape(NODES, -1), rest], 1)


def on_forces(model, convert, training=True):
    model = convert(model.double().train(training))
    results = model(random(NODES, 3), edges(), torch.randint(KINDS, (NODES,)))
    if training:
        sum(each.square().sum() for each in results).backward()
    return [*(each.detach() for each in results), *(each.grad for each in model.parameters())]


MODELS = {
    "vectors": Vectors,
    "attention": Attention,
    "tensors": Tensors,
    "coupled": Coupled,
    "weights first": lambda: Coupled(weights_first=True),
    "scripted": lambda: Coupled(torch.jit.script(couple)),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", MODELS)
def test_training_on_forces_and_stress_takes_one_walk_for_each_derivative(name, walks):
    same(lambda convert: on_forces(MODELS[name](), convert), tolerance=1e-10)
    names = {name for name, _ in walks}
    assert {"region", "region.backward", "region.backward.backward"} <= names
    assert ("chain.backward.backward" in names) == (name not in ("vectors", "attention", "tensors"))


def test_forces_need_no_gradient_of_a_weight(walks):
    same(lambda convert: on_forces(Attention(), convert, training=False))
    forces = dict(walks)["region.backward"]
    same(lambda convert: on_forces(Attention(), convert))
    assert forces < walks[-1][1]


def test_a_constant_that_is_written_loaded_or_cast_gives_the_new_result():
    def experiment(convert):
        model = convert(Coupled().double())
        results = on_forces(model, lambda same: same, training=False)[:3]
        model.on_edges.numpy()[1, 1, 1] += 2
        results += on_forces(model, lambda same: same, training=False)[:3]
        model.load_state_dict({"on_edges": coupling(3, 3, 4)}, strict=False)
        results += on_forces(model, lambda same: same, training=False)[:3]
        return results + on_forces(model.half(), lambda same: same, training=False)[:3]

    same(experiment, tolerance=1e-10)


def test_weights_that_meet_a_table_before_the_nodes_do_not_hide_it(monkeypatch):
    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", False)

    def experiment(convert):
        table, weights, x = coupling(16, 16, 4, density=0.05), nn.Parameter(random(1, 4, 128)), random(NODES, 128, 16)

        def energy(edge_index):
            mixed = torch.tensordot(weights, table, ([1], [2]))
            per_atom = torch.tensordot(x.new_ones(NODES, 1), mixed, 1)
            return torch.einsum("nci,ncji->ncj", x, per_atom).sum(1)

        out = convert(energy)(torch.randint(NODES, (2, EDGES)))
        return out, *torch.autograd.grad(out.sin().sum(), (x, weights))

    log = same(experiment, fuses=False)
    assert [entry.reason for entry in log] == ["", ""]


def test_a_coupling_table_that_learns_gets_a_gradient_for_its_zeros():
    def experiment(convert):
        model = Coupled()
        model.on_nodes.requires_grad_()
        return on_forces(model, convert), model.on_nodes.grad

    same(experiment)


LOOKS = {
    "keeps": lambda kept, filters: kept.append(filters[0]),
    "retains": lambda kept, filters: (filters[1].retain_grad(), kept.append(filters[1])),
    "hooks": lambda kept, filters: filters[0].register_hook(lambda gradient: 2 * gradient),
    "keeps it lazily": lambda kept, filters: kept.extend(filters),
}


@pytest.mark.parametrize("name", LOOKS)
def test_a_filter_that_kernels_have_passed_still_gets_its_gradient(name):
    def experiment(convert):
        model, kept = Vectors().double(), []
        features = model.features
        model.features = lambda *args: features(*args, look=lambda filters: LOOKS[name](kept, filters))
        energy, forces, _ = convert(model)(random(NODES, 3), edges(), torch.randint(KINDS, (NODES,)))
        loss = energy + forces.square().sum()
        asked = torch.autograd.grad(loss, kept, retain_graph=True) if kept else ()
        loss.backward()
        retained = [each.grad for each in kept if each.retains_grad]
        return [each.detach() for each in kept], asked, retained, [each.grad for each in model.parameters()]

    same(experiment, tolerance=1e-10)


def test_a_filter_that_a_list_holds_is_not_stored():
    def widest(model):
        with torch.profiler.profile(record_shapes=True) as profile:
            model.double()(random(NODES, 3), edges(), torch.randint(KINDS, (NODES,)))
        shapes = [shape for event in profile.events() if event.name == "aten::mul" for shape in event.input_shapes]
        return max((shape[-1] for shape in shapes if shape[:1] == [EDGES]), default=0)

    assert widest(fg.accelerate(Vectors())) < CHANNELS < widest(Vectors())


def test_rows_of_a_hessian_can_be_batched():
    def experiment(convert):
        positions = random(NODES, 3)
        _, forces, _ = convert(Attention().double())(positions, edges(), torch.randint(KINDS, (NODES,)))
        rows = torch.eye(3 * NODES, dtype=torch.float64)[:2].view(2, NODES, 3)
        mapped = torch.vmap(lambda row: torch.autograd.grad(forces, positions, row, retain_graph=True)[0])(rows)
        return mapped, torch.autograd.grad(forces, positions, rows, is_grads_batched=True)

    same(experiment)


def test_threads_change_no_bits(monkeypatch):
    monkeypatch.setattr(walk, "_FEWEST_STEPS", 1)
    monkeypatch.setattr(walk, "_STEPS_PER_SUM", 1)
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            results.append(on_forces(Attention(), fg.accelerate)[-2:])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    same(lambda convert: on_forces(Attention(), convert), tolerance=1e-10)
