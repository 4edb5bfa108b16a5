"""Graphs for tests, and each named operation as dense torch that shares nothing with the library."""

import math

import numpy as np
import torch

import fusedgnn as fg

HUB = 2 * 2048 + 77  # edges in a row that the kernels split into three segments


def graph_of(edges, num_nodes=None, size=None):
    """A graph from pairs (source, target)."""
    return fg.Graph.from_edge_index(torch.tensor(edges, dtype=torch.int64).view(-1, 2).T, num_nodes, size=size)


def random_graph(sources=17, targets=12, edges=60, hubs=False, seed=0):
    """Unsorted, with duplicates and self-loops. The last node of each side has no edges."""
    generator = torch.Generator().manual_seed(seed)
    total = edges + 2 * HUB * hubs
    index = torch.stack([torch.randint(max(n - 1, 1), (total,), generator=generator) for n in (sources, targets)])
    if hubs:
        index[0, :HUB], index[1, -HUB:] = 1, 2
    return fg.Graph.from_edge_index(index[:, torch.randperm(total, generator=generator)], size=(sources, targets))


GRAPHS = {
    "square": lambda: random_graph(14, 14),
    "more sources": lambda: random_graph(17, 5, edges=400),
    "more targets": lambda: random_graph(4, 90),
    "hubs": lambda: random_graph(9, 6, hubs=True),
    "no edges": lambda: random_graph(3, 4, edges=0),
    "no nodes": lambda: graph_of([], 0),
    "no sources": lambda: graph_of([], size=(0, 3)),
}


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def _incidence(graph, dims):
    """[targets, edges, 1, ...]: whether the edge ends in the target."""
    mask = graph.edge_index[1] == torch.arange(graph.num_targets)[:, None]
    return mask.view(*mask.shape, *[1] * dims)


def dense_spmm(graph, x, weight=None, reduce="sum"):
    messages = x[graph.edge_index[0]] * (1 if weight is None else weight[:, None])
    mask = _incidence(graph, 1)
    degree = mask.sum(1)
    if reduce in ("sum", "mean") or graph.num_edges == 0:
        return torch.where(mask, messages, 0).sum(1) / (degree.clamp(min=1) if reduce == "mean" else 1)
    sign = 1 if reduce == "max" else -1
    return torch.where(degree > 0, sign * torch.where(mask, sign * messages, -math.inf).amax(1), 0)


def dense_sddmm(graph, source, target, op="dot"):
    a, b = source[graph.edge_index[0]], target[graph.edge_index[1]]
    return (a * b).sum(-1) if op == "dot" else getattr(torch, op)(a, b)


def dense_softmax(graph, scores):
    mask = _incidence(graph, scores.dim() - 1)
    absent = torch.where(mask.any(1, keepdim=True), -math.inf, 0.0).to(scores.dtype)
    return torch.where(mask, torch.where(mask, scores, absent).softmax(1), 0).sum(0)


def dense_attention(graph, query, key, value, scale=None, keep=1):
    scores = dense_sddmm(graph, key, query) * (query.shape[-1] ** -0.5 if scale is None else scale)
    messages = (dense_softmax(graph, scores) * keep)[..., None] * value[graph.edge_index[0]]
    return torch.where(_incidence(graph, value.dim() - 1), messages, 0).sum(1)


def _spmm(reduce):
    return (
        lambda graph, x, weight: fg.spmm(graph, x, weight, reduce),
        lambda graph, x, weight: dense_spmm(graph, x, weight, reduce),
        lambda graph, width: [(graph.num_sources, width), (graph.num_edges,)],
    )


# For each operation: ours, the dense one, and the shapes of its tensors.
OPERATIONS = {
    "sum": _spmm("sum"),
    "max": _spmm("max"),
    "sddmm": (fg.sddmm, dense_sddmm, lambda g, width: [(g.num_sources, 2, width), (g.num_targets, 2, width)]),
    "softmax": (fg.edge_softmax, dense_softmax, lambda g, width: [(g.num_edges, width)]),
    "attention": (
        fg.attention,
        dense_attention,
        lambda g, width: [(g.num_targets, 2, width), (g.num_sources, 2, width), (g.num_sources, 2, width)],
    ),
}


def operation(name, graph, width=3, dtype=torch.float32):
    """Our function and the dense one, each of a graph and tensors, and some tensors for them."""
    ours, dense, shapes = OPERATIONS[name]
    return ours, dense, [randn(*shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes(graph, width))]


def derivatives(function, tensors, order=1):
    """The value, the gradients of a random projection of it, and so on, as one list."""
    inputs = [tensor.detach().requires_grad_(order > 0) for tensor in tensors]
    results = last = [function(*inputs)]
    for level in range(order):
        # These factors are exact in every floating-point type.
        loss = sum((out * (randn(*out.shape) * 4).round().to(out.dtype) / 4).sum() for out in last)
        last = [torch.zeros_like(tensor) for tensor in inputs]
        if loss.requires_grad:
            last = list(torch.autograd.grad(loss, inputs, create_graph=level + 1 < order, materialize_grads=True))
        results = results + last
    return [tensor.detach() for tensor in results]


def check(ours, dense, graph, *tensors, order=1, tolerance=2e-5, **options):
    """Kernels give the value and derivatives that the dense function gives in float64."""
    with fg.explain() as log:
        actual = derivatives(lambda *inputs: ours(graph, *inputs, **options), tensors, order)
    assert log
    assert all(entry.fused for entry in log), log
    expected = derivatives(lambda *inputs: dense(graph, *inputs, **options), [t.double() for t in tensors], order)
    for one, other in zip(actual, expected, strict=True):
        scale = 1 + float(other.abs().max()) if other.numel() else 1
        torch.testing.assert_close(one.double(), other, rtol=0, atol=tolerance * scale)


def on_cuda(log):
    return {(entry.backend, entry.fused) for entry in log} == {("cuda", True)}


def plain_search(graph, source, directions):
    """Distances and parents, given each level's direction: the lowest id top-down, the first edge's bottom-up."""
    distance, parent = [-1] * graph.num_targets, [-1] * graph.num_targets
    distance[source], parent[source] = 0, source
    edges = graph.edge_index.T.tolist()
    for level, direction in enumerate(directions):
        for tail, head in sorted(edges) if direction == "top-down" else edges:
            if distance[tail] == level and distance[head] < 0:
                distance[head], parent[head] = level + 1, tail
    assert max(distance) == len(directions) - 1
    return distance, parent


def assert_right_search(found, graph, source):
    expected = plain_search(graph, source, [level.direction for level in found.trace])
    assert (found.distance.tolist(), found.parent.tolist()) == expected


# Equal values in other layouts, but for those that repeat values.
VIEWS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other row": lambda x: x.repeat_interleave(2, 0)[::2],
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "sliced columns": lambda x: torch.cat([x[..., :1], x, x], -1)[..., 1 : 1 + x.shape[-1]],
    "repeated row": lambda x: x[:1].expand_as(x),
    "repeated column": lambda x: x[..., :1].expand_as(x),
    "lazily negated": lambda x: torch.complex(x, -x).conj().imag,
}
WIDTHS = [*range(1, 20), 31, 32, 33, 47, 63, 64, 65, 100, 127, 128, 129, 200, 255, 256, 257, 300]


def dense_netmf(edge_index, nodes, dim, window=10, negatives=1):
    """NetMF as published, in float64, with the whole matrix and no approximation of the walks."""
    from scipy import sparse  # the GPU tests use this module, and need no SciPy
    from scipy.sparse.linalg import eigsh

    listed = sparse.coo_array((np.ones(edge_index.shape[1]), edge_index.numpy()), shape=(nodes, nodes))
    upper = sparse.triu(listed + listed.T, 1).sign()
    adjacency = (upper + upper.T).tocsr()
    inverse = sparse.diags_array(1 / np.maximum(adjacency.sum(1), 1)).tocsr()
    power, total = inverse.toarray(), np.zeros((nodes, nodes))
    for _ in range(window):
        power = inverse @ adjacency @ power
        total += power
    total *= adjacency.sum() / (negatives * window)
    np.log(np.maximum(total, 1, out=total), out=total)
    values, vectors = eigsh(total, dim, which="LM", v0=np.random.default_rng(0).random(nodes))
    return torch.from_numpy(vectors * np.abs(values) ** 0.5)  # the matrix is symmetric
