"""Checks and the checksum of a whole data set, which no rank can repeat from its shard."""

import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch_geometric.data import Data

_DATA_KEYS = ("edge_index", "edge_weight", "edge_attr", "x", "y", "batch", "train_mask", "val_mask", "test_mask")


def check_graph(data: Data) -> None:
    edges = data.edge_index
    if edges is None or edges.dim() != 2 or len(edges) != 2 or edges.is_floating_point():
        raise ValueError("the data needs an edge_index of whole numbers, of shape [2, edges]")
    if not data.num_nodes:
        raise ValueError("the graph has no nodes")
    if edges.numel() and (edges.min() < 0 or edges.max() >= data.num_nodes):
        edge = int(((edges < 0) | (edges >= data.num_nodes)).any(0).nonzero()[0])
        raise IndexError(f"edge {edge}, {edges[:, edge].tolist()}, names a node outside 0 to {data.num_nodes - 1}")
    for name, count in (("x", data.num_nodes), ("edge_weight", edges.shape[1]), ("edge_attr", edges.shape[1])):
        if name in data and len(data[name]) != count:
            raise ValueError(f"{name} has {len(data[name])} rows, not {count}")


def checksum(data: Data) -> int:
    """Tells one data set from another, wherever its files lie and whatever they are called."""
    total = data.num_nodes
    for tensor in _tensors({key: getattr(data, key, None) for key in (*_DATA_KEYS, "link_split")}):
        total = zlib.crc32(tensor.to_dense().contiguous().flatten().view(torch.uint8).numpy().data, total)
    return total


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield from _tensors(value[key])
    elif isinstance(value, Tensor) and value.numel():
        yield value
