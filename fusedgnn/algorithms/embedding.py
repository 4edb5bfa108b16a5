"""Node embeddings trained by stochastic gradient steps. Both methods treat the graph as undirected and unweighted."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fusedgnn.algorithms.arguments import Progress, check_counts, check_positive, generator, square_structure
from fusedgnn.backends.cpu.batches import update_in_batches
from fusedgnn.backends.selection import current_key
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.coarsening import levels, undirected
from fusedgnn.graph.layout import Layout, pointer
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Unavailable, runtime, usable_threads
from fusedgnn.ops.run import Scalar, check_choice, run, signature
from fusedgnn.program import algorithms
from fusedgnn.program.form import parse

KERNELS = ("student-t", "sigmoid")
_COARSEST_NODES = 1000
# A sigmoid step only adds other nodes' vectors, so much of the random start stays in the result as noise.
_SIGMOID_START = 1e-3


def force2vec(
    graph: Graph,
    dim: int = 128,
    *,
    kernel: str = "student-t",
    epochs: int = 1200,
    batch_size: int = 256,
    negatives: int = 5,
    learning_rate: float = 0.02,
    seed: int | None = None,
    progress: Progress = None,
) -> Tensor:
    """Force2Vec (Rahman, Sujon and Azad, 2020): [nodes, dim] in float32.

    Each batch of consecutive nodes moves towards its neighbours, and away from `negatives` nodes drawn for the batch.

    Args:
        kernel: With "student-t" similar nodes lie close; with "sigmoid" they have a large dot product.
    """
    structure = undirected(square_structure(graph))
    check_choice("kernel", kernel, KERNELS)
    check_counts(1, dim=dim, batch_size=batch_size, negatives=negatives)
    check_counts(0, epochs=epochs)
    check_positive(learning_rate=learning_rate)
    random, nodes = generator(seed), structure.num_targets
    vectors = (2 * torch.rand(nodes, dim, generator=random, dtype=torch.float32, device="cpu") - 1).to(graph.device)
    if kernel == "sigmoid":
        vectors *= _SIGMOID_START
    batches: list[Graph] = []
    for epoch in range(epochs if nodes else 0):
        samples = torch.randint(nodes, (-(-nodes // batch_size), negatives), generator=random, device="cpu")
        _force2vec_epoch(structure, vectors, kernel, batch_size, samples, learning_rate, batches)
        if progress:
            progress(epoch + 1, epochs)
    return _finite(vectors)


def _force2vec_epoch(
    structure: Structure,
    vectors: Tensor,
    kernel: str,
    batch_size: int,
    samples: Tensor,
    rate: float,
    batches: list[Graph],
) -> None:
    """`batches` keeps each batch's graph from one epoch to the next."""
    step = signature(algorithms.force2vec, kernel)
    if current_key(vectors.device) == "cpu":
        with suppress(Unavailable):
            return update_in_batches(parse(step[0]), structure, vectors, batch_size, samples, {"rate": rate})
    if not batches:
        batches += _batches(structure, batch_size, vectors.device)
    for own, batch, ids in zip(vectors.split(batch_size), batches, samples.to(vectors.device), strict=True):
        own.copy_(run(step, batch, {"own": own, "other": vectors, "samples": vectors[ids], "rate": Scalar(rate)})[0])
    return None


def _batches(structure: Structure, batch_size: int, device: torch.device) -> Iterator[Graph]:
    offsets, nodes = structure.layout("target").offsets, structure.num_targets
    edges = torch.from_numpy(np.stack([structure.edges[0], structure.edges[1] % min(batch_size, nodes)])).to(device)
    for first in range(0, nodes, batch_size):
        last = min(first + batch_size, nodes)
        yield _repeatable(edges[:, offsets[first] : offsets[last]], nodes, last - first)


def _repeatable(edges: Tensor, sources: int, targets: int) -> Graph:
    """A graph of int32 edges that are known to be valid, on which a seed gives the same result each time."""
    edges = edges.contiguous()
    structure = Structure(edges.numpy() if edges.is_cpu else edges, sources, targets)
    structure.in_order = True
    return internal.graph(structure, edges.device)


def gosh(
    graph: Graph,
    dim: int = 128,
    *,
    epochs: int = 1000,
    negatives: int = 3,
    learning_rate: float = 0.025,
    smoothing: float = 0.5,
    coarsen: bool = True,
    jaccard: bool = False,
    seed: int | None = None,
    progress: Progress = None,
) -> Tensor:
    """GOSH (Akyildiz, Aljundi and Kaya, 2020): [nodes, dim] in float32. Similar nodes have a large dot product.

    The graph is coarsened, the coarsest level is trained first, and each level starts from the one before. In an epoch
    every node moves towards one of its neighbours and away from `negatives` random nodes.

    Args:
        epochs: The total over all levels.
        smoothing: The fraction of the epochs that is divided equally among the levels. Of the rest, each level gets
            twice as many as the next finer one.
        jaccard: Weight the step towards a neighbour by how similar their neighbourhoods are.
    """
    structure = undirected(square_structure(graph))
    check_counts(1, dim=dim)
    check_counts(0, epochs=epochs, negatives=negatives)
    check_positive(learning_rate=learning_rate)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing must be from 0 to 1, not {smoothing}")
    hierarchy = levels(structure, _COARSEST_NODES if coarsen else structure.num_targets + 1, spare_hubs=True)[::-1]
    depth = len(hierarchy)
    shares = [smoothing / depth + (1 - smoothing) / 2 ** (j + 1) / (1 - 2**-depth) for j in range(depth)]
    plan = [max(round(epochs * share), min(epochs, 1)) for share in shares]
    # Progress counts the nodes that are updated, since a coarse epoch takes no time.
    done, work = 0, sum(count * level.structure.num_targets for count, level in zip(plan, hierarchy, strict=True))

    random, shape = generator(seed), (hierarchy[0].structure.num_targets, dim)
    vectors = ((torch.rand(shape, generator=random, dtype=torch.float32, device="cpu") - 0.5) * 4 * dim**-0.5).to(
        graph.device
    )
    step = signature(algorithms.gosh)
    for (level, cluster), count in zip(hierarchy, plan, strict=True):
        if cluster is not None:
            vectors = vectors[torch.from_numpy(cluster).to(graph.device)]
        sampler = (_Sampler if vectors.is_cpu else _DeviceSampler)(
            level.layout("target"), negatives, jaccard, graph.device, random
        )
        for epoch in range(count if len(vectors) else 0):
            sampled, tensors = sampler.draw()
            # GOSH moves both ends of a sample, in races between threads. Here one end moves twice as far.
            rate = Scalar(2 * learning_rate * (1 - epoch / count))
            (vectors,) = run(step, sampled, {**tensors, "own": vectors, "other": vectors, "rate": rate})
            done += len(vectors)
            if progress:
                progress(done, work)
    return _finite(vectors)


class _Sampler:
    """Each epoch's graph: for every node, an edge from one neighbour, then edges from random nodes."""

    def __init__(
        self, layout: Layout, negatives: int, jaccard: bool, device: torch.device, random: torch.Generator
    ) -> None:
        self.layout, self.device = layout, device
        self.random = np.random.default_rng(int(torch.randint(2**62, (), generator=random, device="cpu")))
        self.degrees = np.diff(layout.offsets)
        self.targets = np.repeat(np.arange(layout.num_rows, dtype=np.int32), 1 + negatives)
        self.shape = (layout.num_rows, 1 + negatives)
        self.labels, self.gains = np.zeros(self.shape, np.float32), np.ones(self.shape, np.float32)
        self.labels[:, 0] = 1
        self.gains *= (self.degrees > 0)[:, None]  # a node with no neighbours has nothing to learn from
        self.edge_gains = _jaccard_gains(layout) if jaccard and layout.num_edges else None

    def draw(self) -> tuple[Graph, dict[str, Tensor]]:
        nodes = self.layout.num_rows
        sources = self.random.integers(nodes, size=self.shape, dtype=np.int32)
        chosen = self.layout.offsets[:-1] + (self.random.random(nodes) * self.degrees).astype(np.int64)
        sources[:, 0] = self.layout.neighbours[chosen]
        if self.edge_gains is not None:
            self.gains[:, 0] = self.edge_gains.take(chosen, mode="clip") * (self.degrees > 0)
        sampled = _repeatable(torch.from_numpy(np.stack([sources.ravel(), self.targets])), nodes, nodes)
        return sampled, {"label": torch.from_numpy(self.labels.ravel()), "gain": torch.from_numpy(self.gains.ravel())}


class _DeviceSampler(_Sampler):
    """The same draws from a GPU's own generator, so that an epoch uploads nothing."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        arrays = {name: getattr(self, name) for name in ("degrees", "targets", "labels", "gains", "edge_gains")}
        arrays |= {"starts": self.layout.offsets[:-1], "neighbours": self.layout.neighbours}
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items() if array is not None}

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(int(self.random.integers(2**62)))

    def draw(self) -> tuple[Graph, dict[str, Tensor]]:
        nodes, kept = self.layout.num_rows, self.tensors
        sources = torch.randint(nodes, self.shape, generator=self.generator, dtype=torch.int32, device=self.device)
        draws = torch.randint(2**62, (nodes,), generator=self.generator, device=self.device)
        chosen, gains = kept["starts"] + draws % kept["degrees"].clamp(min=1), kept["gains"]
        sources[:, 0] = kept["neighbours"][chosen]
        if "edge_gains" in kept:
            gains[:, 0] = kept["edge_gains"][chosen.clamp(max=self.layout.num_edges - 1)] * (kept["degrees"] > 0)
        sampled = _repeatable(torch.stack([sources.flatten(), kept["targets"]]), nodes, nodes)
        return sampled, {"label": kept["labels"].flatten(), "gain": gains.flatten()}


def jaccard_estimates(layout: Layout) -> np.ndarray:
    similarity, threads = np.empty(layout.num_edges, np.float32), usable_threads(torch.get_num_threads())
    edges = pointer(layout.offsets), pointer(layout.neighbours)
    if runtime().fg_bloom_jaccard(*edges, layout.num_rows, pointer(similarity), threads):
        raise MemoryError("not enough memory for the Bloom filters")
    return similarity


def _jaccard_gains(layout: Layout) -> np.ndarray:
    """From 0.5 to 1.5, and 1 for an edge of mean similarity. Unbounded weights are what make gradients explode."""
    similarity = jaccard_estimates(layout)
    return 0.5 + similarity / (similarity + max(float(similarity.mean()), 1e-6))


def _finite(vectors: Tensor) -> Tensor:
    if not vectors.isfinite().all():
        raise ValueError("the embedding diverged; lower learning_rate")
    return vectors
