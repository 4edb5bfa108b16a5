"""The paper's three kernels: ours, and unfused in torch and in DGL."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fusedgnn.bench import operations, products
from fusedgnn.bench.case import OURS, Spec
from fusedgnn.bench.workload import Workload

EMBEDDING, LAYOUT, GCN = "Embedding", "FR layout", "GCN"
SPECS = {EMBEDDING: ("sigmoid", False), LAYOUT: ("layout", False), GCN: ("spmm", True)}
PORTABLE, TORCH, DGL = "portable", "torch", "DGL"
DENSE = 0.05  # DGL's libxsmm kernels can crash on a matrix that is fuller than this
Call = Callable[[], Tensor]


@cache
def dgl() -> Any:
    """The module, or None."""
    if not find_spec("dgl"):
        return None
    with mock.patch.dict(os.environ, {"DGLBACKEND": "pytorch"}):  # or it writes a file of settings
        products.by_dgl(torch.zeros(2, 1, dtype=torch.long), torch.ones(1), 1)  # imports it without the parts that fail
    return import_module("dgl")


def in_row_order(work: Workload) -> Workload:
    """As in the paper's CSR, so that no library looks up where an edge's value is."""
    return Workload(work.name, work.edge_index[:, work.csr.order], work.num_nodes)


def dgl_graph(work: Workload) -> Any:
    dgl().use_libxsmm(work.num_edges < DENSE * work.num_nodes**2)
    return dgl().graph(tuple(work.edge_index), num_nodes=work.num_nodes, idtype=torch.int32)


def _portable(call: Call) -> Tensor:
    with mock.patch.dict(os.environ, {"FUSEDGNN_TARGET": "portable"}):
        return call()


def _by_dgl(kernel: str, graph: Any, x: Tensor, y: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
    ops = dgl().ops
    if kernel == GCN:
        return ops.u_mul_e_sum(graph, x, weight)
    if kernel == EMBEDDING:
        return ops.u_mul_e_sum(graph, y, ops.u_dot_v(graph, y, x).sigmoid_())
    offsets = ops.v_sub_u(graph, x, y)
    return ops.copy_e_sum(graph, offsets.div_(1 + offsets.norm(dim=1, keepdim=True) ** 2))


def calls(kernel: str, width: int, work: Workload, graph: Any) -> dict[str, Call]:
    """On a graph `in_row_order`; `graph` is DGL's form of it, or None. Names that start with "torch" are its routes."""
    name, weighted = SPECS[kernel]
    op, random = operations.OPERATIONS[name](Spec(name, width, weighted=weighted)), torch.Generator().manual_seed(0)
    counts = {"node": work.num_nodes, "edge": work.num_edges}
    inputs = {
        key: op.scale * torch.randn(counts[kind], *item, generator=random) for key, (kind, item) in op.inputs.items()
    }
    constant = {key: inputs[key] for key in op.constant if key in inputs}
    others = {key: tensor for key, tensor in inputs.items() if key not in constant}

    ours = partial(op.fused, work.graph, **inputs)
    found: dict[str, Call] = {OURS: ours, PORTABLE: partial(_portable, ours)}
    for route in (route for route in op.on_csr if route in ("torch-csr", "torch-reduce")):
        found[route] = partial(op.on_csr[route](work.csr, **constant), **others)
    if not op.on_csr:  # its messages are vectors, which no sparse matrix holds
        found["torch-scatter"] = lambda: op.formula(work.edge_index, work.num_nodes, **inputs)
    if graph is not None:
        found[DGL] = lambda: _by_dgl(kernel, graph, **others, **{key: t[:, None] for key, t in constant.items()})
    return found
