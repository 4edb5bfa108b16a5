"""Force2Vec: the time of an epoch against the same update in plain PyTorch."""

import torch
from common import located
from torch import Tensor

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians

EPOCHS, DIM, BATCH, NEGATIVES, RATE = 100, 128, 256, 5, 0.02


def in_torch(batches: list[tuple[Tensor, Tensor]], nodes: int) -> Tensor:
    """Each batch's edges are ready, and every step that can works in place."""
    random = torch.Generator().manual_seed(0)
    z = 2 * torch.rand(nodes, DIM, generator=random) - 1
    for _ in range(EPOCHS):
        samples = torch.randint(nodes, (len(batches), NEGATIVES), generator=random)
        for own, (sources, rows), ids in zip(z.split(BATCH), batches, samples, strict=True):
            far = own[:, None] - z[ids]
            q = torch.linalg.vecdot(far, far)[..., None]
            step = far.mul_((2 / (q * (1 + q))).nan_to_num_(posinf=0)).clamp_(-5, 5).sum(1)
            near = own.index_select(0, rows).sub_(z.index_select(0, sources))
            step.index_add_(0, rows, near.mul_(-2 / (1 + torch.linalg.vecdot(near, near)[:, None])).clamp_(-5, 5))
            own.add_(step, alpha=RATE)
    return z


def compare(name: str) -> tuple[str, ...]:
    data = fg.load(located(name))
    graph, (sources, targets) = fg.Graph.from_edge_index(data.edge_index, data.num_nodes), data.edge_index
    inside = [targets // BATCH == batch for batch in range(-(-data.num_nodes // BATCH))]
    batches = [(sources[mask], targets[mask] % BATCH) for mask in inside]
    rivals = {
        "fusedgnn": lambda: fg.algorithms.force2vec(graph, DIM, epochs=EPOCHS, seed=0),
        "torch": lambda: in_torch(batches, data.num_nodes),
    }
    torch.testing.assert_close(rivals["fusedgnn"](), rivals["torch"](), rtol=0, atol=1e-3)
    ours, theirs = (seconds / EPOCHS * 1e3 for seconds in medians(rivals, 3, 5, patience=5).values())
    return name, f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.1f}x"


print(table(("data", "fusedgnn ms per epoch", "PyTorch ms", "speed-up"), map(compare, ("cora", "pubmed"))))
