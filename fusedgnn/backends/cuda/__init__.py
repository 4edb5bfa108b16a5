"""Programs as Triton kernels."""

from fusedgnn.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
