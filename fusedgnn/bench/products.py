"""GCN and SAGE as an expert would write them without this library: on one sparse product, with all else built ahead."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn

from fusedgnn.bench.workload import Csr

Product = Callable[[Tensor], Tensor]


class _WithTranspose(torch.autograd.Function):
    """torch would transpose the matrix again in each backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transpose: Tensor) -> Tensor:
        ctx.transpose = transpose
        return torch.sparse.mm(matrix, x, "sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch.sparse.mm(ctx.transpose, grad.contiguous(), "sum"), None, None


def by_csr(edges: Tensor, weight: Tensor, nodes: int) -> Product:
    matrices = [(csr := Csr(*ends, nodes)).matrix(weight[csr.order]) for ends in (edges.flip(0), edges)]  # type: ignore[call-arg]
    return lambda x: _WithTranspose.apply(x, *matrices)


def by_dgl(edges: Tensor, weight: Tensor, nodes: int) -> Product:
    sys.modules.setdefault("dgl.graphbolt", MagicMock())  # it is built for old versions of torch, and not needed here
    for name in ("", ".datapipes", ".datapipes.iter"):
        sys.modules.setdefault(f"torchdata{name}", MagicMock())
    dgl = import_module("dgl")
    graph = dgl.graph((edges[0], edges[1]), num_nodes=nodes, idtype=torch.int32)
    return lambda x: dgl.ops.u_mul_e_sum(graph, x, weight[:, None])


def scores(product: Product, network: nn.ModuleList, x: Tensor, _: Any) -> Tensor:
    """With the weights of PyG's layers. The product runs on the narrower side of each."""
    layer: Any
    for depth, layer in enumerate(network):
        x, is_sage = x.relu() if depth else x, hasattr(layer, "lin_l")
        weight, bias = (layer.lin_l.weight, layer.lin_l.bias) if is_sage else (layer.lin.weight, layer.bias)
        out = product(x @ weight.T) + bias if len(weight) < x.shape[1] else torch.addmm(bias, product(x), weight.T)
        x = out.addmm(x, layer.lin_r.weight.T) if is_sage else out
    return x
