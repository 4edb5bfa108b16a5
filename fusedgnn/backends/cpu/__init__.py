"""Generated C kernels with OpenMP."""

from fusedgnn.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
