"""GOSH under a memory budget."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.algorithms import rotation
from fusedgnn.streaming import BudgetError
from fusedgnn.training.embeddings import HeldOutEdges
from tests.oracles import random_graph

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_every_sample_is_used_once_with_the_right_vectors():
    nodes, random = 23, np.random.default_rng(0)
    stored, drawn, used = rotation.Stored(nodes, 2, 5, None), Counter(), Counter()
    stored[0:nodes] = torch.stack([torch.arange(nodes), torch.zeros(nodes)], 1).float()  # an id, and a tally
    epochs = Counter()

    def draw(rows):
        sources = random.integers(nodes, size=(rows.stop - rows.start, 3), dtype=np.int32)
        gains = random.random(sources.shape, dtype=np.float32)
        for (row, column), source in np.ndenumerate(sources):
            drawn[source, rows.start + row, column == 0, gains[row, column], epochs[rows.start]] += 1
        epochs[rows.start] += 1
        return sources, gains

    def step(own, other, edges, labels, gains, epoch):
        assert max(len(own), len(other)) <= 5
        ends = other[edges[0], 0].tolist(), own[edges[1], 0].tolist()
        used.update((*sample, epoch) for sample in zip(*ends, labels, gains, strict=True))
        return own + torch.bincount(torch.from_numpy(edges[1]))[:, None] * torch.tensor([0, 1])

    assert sum(len(part) * gained for part, gained in rotation.rotate(stored, 11, draw, step, "cpu")) == 11 * nodes
    assert used == drawn
    assert stored[:].tolist() == [[node, 3 * 11] for node in range(nodes)]
    ids = random.integers(nodes, size=40)
    assert stored.gather(ids)[:, 0].tolist() == ids.tolist()


@pytest.mark.parametrize("coarsen", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_links_are_predicted_as_well_as_in_memory(coarsen):
    held_out = HeldOutEdges(fg.load("demo"), 0.1)
    nodes, options = held_out.graph.num_targets, {"epochs": 400, "coarsen": coarsen, "seed": 0}
    budget = nodes * 2**20 // rotation.part_rows(2**20, nodes, 32, 4) // 3  # for a third of the nodes
    whole, parts = (fg.algorithms.gosh(held_out.graph, 32, budget=each, **options) for each in (None, budget))
    assert not torch.equal(whole, parts)
    assert held_out.auc(parts, False) > max(held_out.auc(whole, False) - 0.01, 0.6)


def test_an_ample_budget_changes_nothing_and_the_least_one_works(monkeypatch):
    graph, steps = random_graph(30, 30, edges=60), []

    def gosh(**options):
        return fg.algorithms.gosh(graph, 4, epochs=9, jaccard=True, seed=0, **options)

    assert torch.equal(gosh(budget="1MiB"), gosh())
    monkeypatch.setattr(rotation, "_MOST_PARTS", 4)
    with pytest.raises(BudgetError) as caught:
        gosh(budget=1000)
    least = caught.value.needed
    assert torch.equal(gosh(budget=least, progress=lambda *step: steps.append(step)), gosh(budget=least))
    assert steps[-1] == (9 * 30, 9 * 30)
    with pytest.raises(ValueError, match="diverged"):
        gosh(budget=least, learning_rate=1e30)


@pytest.mark.slow
def test_the_peak_stays_within_a_budget_that_the_embedding_exceeds():
    from fusedgnn.bench import memory

    nodes, dim, budget = 1 << 15, 1024, 48 << 20  # the embedding takes 128 MiB
    graph = random_graph(nodes, nodes, edges=4 * nodes)
    fg.algorithms.gosh(random_graph(30, 30, edges=60), dim, epochs=1, budget="256KiB")  # loads the kernel
    level = memory.reset_peak()
    vectors = fg.algorithms.gosh(graph, dim, epochs=4, budget=budget, seed=0)
    assert memory.peak() - level < budget
    assert vectors.shape == (nodes, dim)
    assert vectors.norm(dim=1).min() > 0
