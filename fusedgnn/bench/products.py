"""GCN and SAGE as an expert would write them without this library: on one sparse product, with all else built ahead."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fusedgnn.bench import peers
from fusedgnn.bench.case import Spec
from fusedgnn.bench.workload import Csr, Workload

Product = Callable[[Tensor], Tensor]


def by_csr(edges: Tensor, weight: Tensor, nodes: int) -> Product:
    csr = Csr(edges[1], edges[0], nodes)
    return peers.spmm("torch-reduce", Spec("spmm", 0, backward=True), csr, weight[csr.order])


def by_dgl(edges: Tensor, weight: Tensor, nodes: int) -> Product:
    sys.modules.setdefault("dgl.graphbolt", MagicMock())  # it is built for old versions of torch, and not needed here
    for name in ("", ".datapipes", ".datapipes.iter"):
        sys.modules.setdefault(f"torchdata{name}", MagicMock())
    dgl = import_module("dgl")
    graph = dgl.graph((edges[0], edges[1]), num_nodes=nodes, idtype=torch.int32)
    return lambda x: dgl.ops.u_mul_e_sum(graph, x, weight[:, None])


def by_hand(make: Callable[[Tensor, Tensor, int], Product], work: Workload, model: Any) -> Callable[..., Tensor]:
    """A classifier with the weights of PyG's layers. The product runs on the narrower side of each."""
    edges, nodes, is_sage = work.edge_index, work.num_nodes, hasattr(model.layers[0], "lin_l")
    edges, values = (edges, 1 / torch.bincount(edges[1])[edges[1]]) if is_sage else gcn_norm(edges, num_nodes=nodes)
    product = make(edges, values, nodes)

    def scores(x: Tensor, **_: Tensor) -> Tensor:
        for depth, layer in enumerate(model.layers):
            x = x.relu() if depth else x
            weight, bias = (layer.lin_l.weight, layer.lin_l.bias) if is_sage else (layer.lin.weight, layer.bias)
            out = product(x @ weight.T) + bias if len(weight) < x.shape[1] else torch.addmm(bias, product(x), weight.T)
            x = out.addmm(x, layer.lin_r.weight.T) if is_sage else out
        return x

    return scores
