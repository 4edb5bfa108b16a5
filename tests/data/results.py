"""A loaded graph in the user's own terms."""

import torch


def ids_of(data):
    first = data.get("first_id", 0)
    ids = data.get("node_id", range(first, first + data.num_nodes))
    return ids.tolist() if isinstance(ids, torch.Tensor) else list(ids)


def edges_by_id(data):
    ids = ids_of(data)
    return [(ids[u], ids[v]) for u, v in data.edge_index.t().tolist()]


def weights_by_edge(data):
    edges = edges_by_id(data)
    assert len(set(edges)) == len(edges)
    return dict(zip(edges, data.edge_weight.tolist() if "edge_weight" in data else [None] * len(edges), strict=True))
