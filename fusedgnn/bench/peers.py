"""The sparse libraries at their best: matrices and transposes built ahead, edge data in their own order.

torch's own backward passes transpose the matrix on every call, so those here are written out.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedgnn.bench.case import Spec
from fusedgnn.bench.workload import Csr

Product = Callable[[Any, Tensor], Tensor]

TORCH_PRODUCTS: dict[str, Product] = {
    "torch-csr": torch.matmul,
    "torch-reduce": lambda matrix, x: torch.sparse.mm(matrix, x, "sum"),
}


class _ConstantProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, product: Product, matrix: Any, transpose: Any, x: Tensor) -> Tensor:
        context.saved = product, transpose
        return product(matrix, x)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        product, transpose = context.saved
        return None, None, None, product(transpose, upstream.contiguous())


def _dots(csr: Csr, target: Tensor, source: Tensor) -> Tensor:
    return torch.sparse.sampled_addmm(csr.matrix(csr.ones), target, source.T, beta=0).values()


def _transposed(csr: Csr, values: Tensor) -> Tensor:
    return csr.transposed.matrix(values.index_select(0, csr.transposed.order))


class SampledDots(torch.autograd.Function):
    """The dot product of each entry's two ends."""

    @staticmethod
    def forward(context: Any, product: Product, csr: Csr, target: Tensor, source: Tensor) -> Tensor:
        context.saved = product, csr, target, source
        return _dots(csr, target, source)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        product, csr, target, source = context.saved
        return None, None, product(csr.matrix(upstream), source), product(_transposed(csr, upstream), target)


class WeightedSum(torch.autograd.Function):
    """The product with a matrix whose values change from call to call."""

    @staticmethod
    def forward(context: Any, product: Product, csr: Csr, values: Tensor, x: Tensor) -> Tensor:
        context.saved = product, csr, values, x
        return product(csr.matrix(values), x)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        product, csr, values, x = context.saved
        return None, None, _dots(csr, upstream, x), product(_transposed(csr, values), upstream)


def spmm(peer: str, spec: Spec, csr: Csr, weight: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The peer's product with a constant matrix. `weight` is in the matrix's order."""
    if peer == "torch-sparse":
        from torch_sparse import SparseTensor

        sizes = (csr.size, csr.size)
        tensor = SparseTensor(None, csr.offsets.long(), csr.columns.long(), weight, sizes, is_sorted=True)
        return lambda x: tensor.matmul(x, spec.reduce)  # it keeps its transpose from the first backward pass

    values = csr.ones if weight is None else weight
    if spec.reduce in ("max", "min"):
        extremes = csr.matrix(values)
        return lambda x: torch.sparse.mm(extremes, x, f"a{spec.reduce}")
    if spec.reduce == "mean":
        values = values / csr.counts.repeat_interleave(csr.counts)
    matrix, transpose = csr.matrix(values), _transposed(csr, values) if spec.backward else None
    if peer == "scipy":
        matrix, transpose = _to_scipy(matrix), None if transpose is None else _to_scipy(transpose)
    product = TORCH_PRODUCTS.get(peer, _scipy_product)
    if spec.backward:
        return lambda x: _ConstantProduct.apply(product, matrix, transpose, x)
    return lambda x: product(matrix, x)


def _to_scipy(matrix: Tensor) -> Any:
    from scipy.sparse import csr_array

    parts = (matrix.values(), matrix.col_indices(), matrix.crow_indices())
    return csr_array(tuple(part.numpy() for part in parts), shape=tuple(matrix.shape))


def _scipy_product(matrix: Any, x: Tensor) -> Tensor:
    return torch.from_numpy(matrix @ x.detach().numpy())
