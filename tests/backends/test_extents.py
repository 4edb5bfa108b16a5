"""A new length of an axis finds its kernels, and they give the bits that its own would."""

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cpu import extents, launch
from fusedgnn.backends.cpu.schedule import Schedule
from tests.random_programs import fused, scheduled

pytestmark = pytest.mark.needs_c
NODES, WIDTH = 40, 20
EDGE_INDEX = torch.randint(NODES, (2, 300), generator=torch.Generator().manual_seed(0))
GRAPH = fg.Graph.from_edge_index(EDGE_INDEX, NODES)
WEIGHT, POSITIONS = torch.randn(2, WIDTH, WIDTH, generator=torch.Generator().manual_seed(1)).div(4).unbind()

CASES = {
    "linear": (lambda h_i, h_j: torch.nn.functional.linear(h_i * h_j, WEIGHT).tanh(), [(2,), (3,), (5,), (9,), (13,)]),
    "scores": (lambda h_i, h_j: (h_i * h_j).sum(-1, keepdim=True).sigmoid() * h_j, [(2,), (3,), (4,), (8,)]),
    "positions": (lambda h_i, h_j: (h_i * h_j + POSITIONS[: h_j.shape[1]]).sin(), [(2,), (3,), (4,), (11,)]),
    "two axes": (lambda h_i, h_j: (h_i - h_j).cos(), [(2, 3), (3, 4), (5, 2), (6, 7)]),
}


@pytest.fixture
def asked(monkeypatch):
    """Each kernel that a launch binds, with the extents that it has compiled in."""
    found, kernel_of = {}, launch.kernel_of

    def noting(step, tile, known, *rest):
        found[kernel := kernel_of(step, tile, known, *rest)] = known
        return kernel

    extents._compiled.cache_clear()
    extents.compiled_extents.cache_clear()
    monkeypatch.setattr(launch, "kernel_of", noting)
    return found


def step(message, shape, specialised=True):
    h = torch.randn(NODES, *shape, generator=torch.Generator().manual_seed(2), requires_grad=True)
    with scheduled(Schedule(specialised=specialised)), fused():
        out = fg.propagate(GRAPH, message, h=h)
        return h, (out, *torch.autograd.grad(out, h, out.detach()))


@pytest.mark.thinned
@pytest.mark.parametrize("name", CASES)
def test_a_new_length_finds_its_kernels(name, asked):
    (message, shapes), (j, i), counts = CASES[name], EDGE_INDEX, []
    for shape in shapes:
        h, found = step(message, (*shape, WIDTH))
        counts.append(len(asked))
        out = torch.zeros_like(h).index_add(0, i, message(h[i], h[j]))
        torch.testing.assert_close(found, (out, *torch.autograd.grad(out, h, out.detach())), rtol=1e-4, atol=2e-4)
    assert counts[0] < counts[1] == counts[-1]
    assert all(known[-1] == WIDTH for known in asked.values())
    assert not any(None in known for known in list(asked.values())[: counts[0]])
    torch.testing.assert_close(found, step(message, (*shapes[-1], WIDTH), specialised=False)[1], rtol=0, atol=0)


def test_each_width_has_its_own_kernels_up_to_a_limit(asked, monkeypatch):
    monkeypatch.setattr(extents, "_MOST_WIDTHS", 2)
    for width in (16, 24, 25, 26, 16):
        h, (out, _) = step(lambda h_j: h_j.abs(), (3, width))
        torch.testing.assert_close(out, torch.zeros_like(h).index_add(0, EDGE_INDEX[1], h[EDGE_INDEX[0]].abs()))
    assert set(asked.values()) == {(3, 16), (3, 24), (3, None)}


def test_attention_has_both_of_its_widths_compiled_in(asked):
    query, key, value = (torch.randn(NODES, 2, width, requires_grad=True) for width in (20, 20, 24))
    with scheduled(Schedule(specialised=True)), fused():
        fg.attention(GRAPH, query, key, value).sum().backward()
    assert set(asked.values()) == {(2, 20, 24)}


def test_a_sequence_compiles_once(asked):
    message, counts = CASES["linear"][0], set()
    for length in (9, 10, 17):
        step(message, (length, WIDTH))
        counts.add(len(asked))
    assert len(counts) == 1


def test_a_batch_that_crosses_a_threshold_finds_its_kernels(asked, monkeypatch):
    monkeypatch.setattr("fusedgnn.backends.cpu.schedule._WORTH_COMPILING", 6000)
    counts = []
    for nodes in (30, 100, 3000):
        with fused():
            fg.propagate(
                fg.Graph.from_edge_index(torch.randint(nodes, (2, 4 * nodes)), nodes),
                lambda h_j: h_j.erf().cos(),
                h=torch.ones(nodes, 31),
            )
        counts.append(len(asked))
    assert counts[0] == counts[1] < counts[2]
