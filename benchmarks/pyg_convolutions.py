"""One way to build and to call each `MessagePassing` convolution of PyG."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

EDGE_DIM, RELATIONS, HEADS = 4, 3, 2
METADATA = (["a", "b"], [("a", "to", "b"), ("b", "to", "a")])

CONVOLUTIONS: dict[str, type] = {
    name: cls
    for name in sorted(pyg.conv.__all__)
    if issubclass(cls := getattr(pyg.conv, name), pyg.MessagePassing) and cls is not pyg.MessagePassing
}


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs))


def build(name: str, width: int) -> nn.Module:
    """The layer with its default options, `width` features in and out. ImportError if it needs another package."""
    required: dict[str, Any] = {
        **dict.fromkeys(("in_channels", "out_channels", "channels"), width),
        **dict.fromkeys(("num_relations", "num_node_types", "num_edge_types", "K", "k"), RELATIONS),
        **dict.fromkeys(("edge_dim", "dim", "edge_type_emb_dim", "edge_attr_emb_dim", "hidden_channels"), EDGE_DIM),
        **dict.fromkeys(("num_layers", "kernel_size", "filter_size", "space_dimensions", "propagate_dimensions"), 2),
        "alpha": 0.1,
        "first_aggr": True,
        "metadata": METADATA,
    }
    special: dict[str, Callable[[], dict[str, Any]]] = {
        "APPNP": lambda: {"K": 10},
        "DynamicEdgeConv": lambda: {"nn": _mlp(2 * width, width)},
        "EdgeConv": lambda: {"nn": _mlp(2 * width, width)},
        "FusedGATConv": lambda: {"in_channels": width, "out_channels": width, "add_self_loops": False},
        "GINConv": lambda: {"nn": _mlp(width, width)},
        "GINEConv": lambda: {"nn": _mlp(width, width), "edge_dim": EDGE_DIM},
        "HANConv": lambda: {"heads": HEADS},
        "HGTConv": lambda: {"heads": HEADS},
        "NNConv": lambda: {"nn": nn.Linear(EDGE_DIM, width * width)},
        "PNAConv": lambda: {
            "aggregators": ["mean", "min", "max", "std"],
            "scalers": ["identity", "amplification"],
            "deg": torch.tensor([1, 4, 9, 4]),
        },
        "PPFConv": lambda: {"local_nn": _mlp(width + 4, width)},
        "PointGNNConv": lambda: {"mlp_h": _mlp(width, 3), "mlp_f": _mlp(width + 3, width), "mlp_g": _mlp(width, width)},
        "PointNetConv": lambda: {"local_nn": _mlp(width + 3, width)},
    }
    cls = CONVOLUTIONS[name]
    options = {key: required[key] for key in _required(cls.__init__) if key in required}
    return cls(**options | special.get(name, dict)())


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]


def inputs(name: str, x: Tensor, edge_index: Tensor) -> dict[str, Any]:
    """The arguments of `forward`. Further features are random, of the type of `x`, and need gradients if it does."""
    nodes, edges = len(x), edge_index.shape[1]

    def features(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=x.dtype, requires_grad=x.requires_grad)

    if name == "MeshCNNConv":  # each node is an edge of a mesh, with exactly four neighbours
        edge_index = torch.stack([torch.randint(nodes, (4 * nodes,)), torch.arange(nodes).repeat_interleave(4)])
    makers: dict[str, Callable[[], Any]] = {
        "x": lambda: features(nodes, 2, x.shape[1]) if name == "DNAConv" else x,
        **dict.fromkeys(("edge_index", "hyperedge_index", "pos_edge_index"), lambda: edge_index),
        **dict.fromkeys(("pos", "normal"), lambda: features(nodes, 3)),
        "neg_edge_index": lambda: edge_index.flip(0),
        "x_0": lambda: features(*x.shape),
        "x_dict": lambda: {"a": x, "b": features(*x.shape)},
        "edge_index_dict": lambda: dict.fromkeys(METADATA[1], edge_index),
        "node_type": lambda: torch.randint(RELATIONS, (nodes,)),
        "edge_type": lambda: torch.randint(RELATIONS, (edges,)),
        "edge_attr": lambda: features(edges, EDGE_DIM),
    }
    names = _required(CONVOLUTIONS[name].forward)
    names += ["edge_type"] * name.endswith(("RGCNConv", "RGATConv"))
    names += ["edge_attr"] * (name in ("GINEConv", "GMMConv", "HEATConv", "NNConv", "PDNConv", "SplineConv"))
    return {key: makers[key]() for key in names}


def tensors_in(value: Any) -> list[Tensor]:
    """The dense floating-point tensors of some arguments or results."""
    if isinstance(value, dict | tuple | list):
        return [t for each in (value.values() if isinstance(value, dict) else value) for t in tensors_in(each)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() and value.layout is torch.strided else []
