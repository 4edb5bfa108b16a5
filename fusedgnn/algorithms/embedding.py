"""Node embeddings trained by stochastic gradient steps. Both methods treat the graph as undirected and unweighted."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from os import PathLike

import numpy as np
import torch
from torch import Tensor

from fusedgnn.algorithms.arguments import Progress, check_counts, check_positive, generator, square_structure
from fusedgnn.backends import pool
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
    budget: int | str | None = None,
    folder: str | PathLike[str] | None = None,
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
        budget: Bytes, or a text such as "2GiB", for the vectors and samples. The graph and its coarser forms come on
            top. A level that needs more is trained in parts, from a file, and the result is then a CPU tensor that
            maps that file.
        folder: For that file, which has no name. The default is the first temporary folder that is on a disk.

    Raises:
        BudgetError: If the budget would need over 1,024 parts.
    """
    structure = undirected(square_structure(graph))
    check_counts(1, dim=dim)
    check_counts(0, epochs=epochs, negatives=negatives)
    check_positive(learning_rate=learning_rate)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing must be from 0 to 1, not {smoothing}")
    most = nodes = structure.num_targets
    if budget is not None:
        from fusedgnn.algorithms import rotation  # late, because the spill files' package imports PyG

        most = rotation.part_rows(budget, nodes, dim, 1 + negatives)
    hierarchy = levels(structure, _COARSEST_NODES if coarsen else nodes + 1, spare_hubs=True)[::-1]
    depth = len(hierarchy)
    shares = [smoothing / depth + (1 - smoothing) / 2 ** (j + 1) / (1 - 2**-depth) for j in range(depth)]
    plan = [max(round(epochs * share), min(epochs, 1)) for share in shares]
    # Progress counts the nodes that are updated, since a coarse epoch takes no time.
    done, work = 0, sum(count * level.structure.num_targets for count, level in zip(plan, hierarchy, strict=True))

    random, device = generator(seed), graph.device

    def start(rows: int) -> Tensor:
        return (torch.rand(rows, dim, generator=random, dtype=torch.float32, device="cpu") - 0.5) * 4 * dim**-0.5

    def advance(updated: int) -> None:
        nonlocal done
        done += updated
        if progress:
            progress(done, work)

    # The levels grow, so once one is in a file, all that follow are.
    vectors, stored = torch.empty(0), None
    with nullcontext() if budget is None else pool.bypassed():
        for (level, cluster), count in zip(hierarchy, plan, strict=True):
            size, layout = level.num_targets, level.layout("target")
            # GOSH moves both ends of a sample, in races between threads. Here one end moves twice as far.
            rates = [2 * learning_rate * (1 - epoch / count) for epoch in range(count if size else 0)]
            if size <= most:
                vectors = start(size).to(device) if cluster is None else vectors[torch.from_numpy(cluster).to(device)]
                sampler = (_Sampler if vectors.is_cpu else _DeviceSampler)(layout, negatives, jaccard, device, random)
                for rate in rates:
                    vectors = _gosh_step(vectors, vectors, *sampler.draw(), rate)
                    advance(size)
                continue
            coarser = stored.gather if stored else vectors.cpu().__getitem__
            vectors, stored = torch.empty(0), rotation.Stored(size, dim, most, folder)
            for rows in stored.parts:
                stored[rows] = start(rows.stop - rows.start) if cluster is None else coarser(cluster[rows])
            del coarser
            draw, step = _Sampler(layout, negatives, jaccard, device, random).samples, partial(_pooled_step, rates)
            for part, gained in rotation.rotate(stored, count, draw, step, device):
                advance(len(_finite(part)) * gained)
    return stored[:] if stored else _finite(vectors)


def _gosh_step(own: Tensor, other: Tensor, sampled: Graph, tensors: dict[str, Tensor], rate: float) -> Tensor:
    return run(signature(algorithms.gosh), sampled, {**tensors, "own": own, "other": other, "rate": Scalar(rate)})[0]


def _pooled_step(
    rates: list[float], own: Tensor, other: Tensor, edges: np.ndarray, labels: np.ndarray, gains: np.ndarray, epoch: int
) -> Tensor:
    sampled = _repeatable(torch.from_numpy(edges).to(own.device), len(other), len(own))
    tensors = {"label": torch.from_numpy(labels).to(own), "gain": torch.from_numpy(gains).to(own)}
    return _gosh_step(own, other, sampled, tensors, rates[epoch])


class _Sampler:
    """Each epoch's graph: for every node, an edge from one neighbour, then edges from random nodes."""

    def __init__(
        self, layout: Layout, negatives: int, jaccard: bool, device: torch.device, random: torch.Generator
    ) -> None:
        self.layout, self.device, self.shape = layout, device, (layout.num_rows, 1 + negatives)
        self.random = np.random.default_rng(int(torch.randint(2**62, (), generator=random, device="cpu")))
        self.degrees = np.diff(layout.offsets)
        self.edge_gains = _jaccard_gains(layout) if jaccard and layout.num_edges else None

    @cached_property
    def targets(self) -> np.ndarray:
        return np.repeat(np.arange(self.shape[0], dtype=np.int32), self.shape[1])

    @cached_property
    def labels(self) -> np.ndarray:
        return np.tile((np.arange(self.shape[1]) == 0).astype(np.float32), self.shape[0])

    def gains(self, rows: slice) -> np.ndarray:
        """A node with no neighbours has nothing to learn from."""
        return (self.degrees[rows] > 0).astype(np.float32).repeat(self.shape[1]).reshape(-1, self.shape[1])

    def samples(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The sources of these nodes, and the gain of each. The neighbour comes first."""
        degrees, gains = self.degrees[rows], self.gains(rows)
        sources = self.random.integers(self.layout.num_rows, size=gains.shape, dtype=np.int32)
        chosen = self.layout.offsets[:-1][rows] + (self.random.random(len(degrees)) * degrees).astype(np.int64)
        sources[:, 0] = self.layout.neighbours[chosen]
        if self.edge_gains is not None:
            gains[:, 0] *= self.edge_gains.take(chosen, mode="clip")
        return sources, gains

    def draw(self) -> tuple[Graph, dict[str, Tensor]]:
        nodes, (sources, gains) = self.layout.num_rows, self.samples(slice(None))
        sampled = _repeatable(torch.from_numpy(np.stack([sources.ravel(), self.targets])), nodes, nodes)
        return sampled, {"label": torch.from_numpy(self.labels), "gain": torch.from_numpy(gains.ravel())}


class _DeviceSampler(_Sampler):
    """The same draws from a GPU's own generator, so that an epoch uploads nothing."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        arrays = {name: getattr(self, name) for name in ("degrees", "targets", "labels", "edge_gains")}
        arrays |= {
            "starts": self.layout.offsets[:-1],
            "neighbours": self.layout.neighbours,
            "gains": self.gains(slice(None)),
        }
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
        return sampled, {"label": kept["labels"], "gain": gains.flatten()}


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
