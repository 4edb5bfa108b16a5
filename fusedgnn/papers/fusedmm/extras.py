"""The experiments beside the kernel table: a whole application, reused messages, and the roofline."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedgnn as fg
from fusedgnn.bench import checks, roofline
from fusedgnn.bench.case import FLOAT_BYTES, OURS
from fusedgnn.bench.workload import Workload
from fusedgnn.papers.fusedmm import rivals
from fusedgnn.papers.fusedmm.cells import medians
from fusedgnn.papers.fusedmm.rivals import DGL, TORCH

WIDTH, BATCH, _NEGATIVES, _RATE = 128, 256, 5, 0.02
REUSES = 4


def _torch_pull(edges: Tensor, rows: int, nodes: int) -> Callable[[Tensor, Tensor], Tensor]:
    ones = torch.sparse_coo_tensor(
        edges.flip(0), torch.ones(edges.shape[1]), (rows, nodes), check_invariants=True
    ).to_sparse_csr()

    def pull(own: Tensor, vectors: Tensor) -> Tensor:
        scores = torch.sparse.sampled_addmm(ones, own, vectors.T, beta=0)
        scores.values().neg_().sigmoid_()
        return torch.sparse.mm(scores, vectors, "sum")

    return pull


def _dgl_pull(edges: Tensor, rows: int, nodes: int) -> Callable[[Tensor, Tensor], Tensor]:
    block, ops = rivals.dgl().create_block(tuple(edges), nodes, rows, idtype=torch.int32), rivals.dgl().ops
    return lambda own, vectors: ops.u_mul_e_sum(block, vectors, ops.u_dot_v(block, vectors, own).neg_().sigmoid_())


def _unfused_force2vec(work: Workload, make_pull: Any, epochs: int) -> Callable[[], Tensor]:
    """With each batch's matrix built ahead."""
    nodes, (source, target) = work.num_nodes, work.edge_index
    share, pulls = 1 / (work.csr.counts[:, None] + 1), []
    for first in range(0, nodes, BATCH):
        own = (target >= first) & (target < first + BATCH)
        pulls.append(make_pull(torch.stack([source[own], target[own] - first]), min(BATCH, nodes - first), nodes))

    def train() -> Tensor:
        random = torch.Generator().manual_seed(0)
        vectors = (2 * torch.rand(nodes, WIDTH, generator=random) - 1) * WIDTH**-0.5
        for _ in range(epochs):
            samples = torch.randint(nodes, (len(pulls), _NEGATIVES), generator=random)
            for own, part, pull, ids in zip(vectors.split(BATCH), share.split(BATCH), pulls, samples, strict=True):
                far = vectors[ids]
                own.add_(pull(own, vectors).mul_(part).addmm_((own @ far.T).sigmoid_(), far, alpha=-1), alpha=_RATE)
        return vectors

    return train


@torch.no_grad()
def application(work: Workload, epochs: int) -> dict[str, float]:
    """The seconds of an epoch of Force2Vec with the sigmoid kernel."""
    ours = partial(
        fg.algorithms.force2vec, work.graph, WIDTH, kernel="sigmoid", epochs=epochs, batch_size=BATCH, seed=0
    )
    pulls = {TORCH: _torch_pull, **({DGL: _dgl_pull} if rivals.dgl() else {})}
    calls = {name: _unfused_force2vec(work, pull, epochs) for name, pull in pulls.items()}
    results = {name: call() for name, call in calls.items()}
    checks.compare([results[TORCH]], [results.get(DGL, results[TORCH])], DGL)
    ours()
    return {name: seconds / epochs for name, seconds in medians({OURS: ours, **calls}, 0).items()}


@torch.no_grad()
def gain_of_fusing(work: Workload, uses: int, budget: float) -> float:
    """Against our own SDDMM and SpMM, when the same messages weight `uses` sets of features."""
    x, y, *values = torch.randn(2 + uses, work.num_nodes, WIDTH) * WIDTH**-0.25

    def message(x_i: Tensor, y_j: Tensor, v_j: Tensor) -> Tensor:
        return (x_i * y_j).sum(-1, keepdim=True).sigmoid() * v_j

    def fused() -> list[Tensor]:
        return [fg.propagate(work.graph, message, "sum", x=x, y=y, v=v) for v in values]

    def stored() -> list[Tensor]:
        weights = fg.sddmm(work.graph, y, x).sigmoid_()
        return [fg.spmm(work.graph, v, weights) for v in values]

    checks.compare(fused(), stored(), "SDDMM and SpMM")
    seconds = medians({"fused": fused, "stored": stored}, budget)
    return seconds["stored"] / seconds["fused"]


@torch.no_grad()
def share_of_roof(work: Workload, budget: float) -> float:
    """Of the memory's bandwidth, in the embedding kernel. An edge reads a vector; a node reads one and writes one."""
    x, y = torch.randn(2, work.num_nodes, WIDTH) * WIDTH**-0.25
    call = partial(fg.fusedmm, work.graph, x, y)
    with checks.must_fuse():
        call()
    rate = FLOAT_BYTES * WIDTH * (work.num_edges + 2 * work.num_nodes) / medians({OURS: call}, budget)[OURS]
    return rate / roofline.limits(torch.get_num_threads())["bytes_per_second"]
