"""Back ends run programs on graphs."""

from fusedgnn.backends.cpu.tuning import tune
from fusedgnn.backends.log import explain
from fusedgnn.backends.selection import backend

__all__ = ["backend", "explain", "tune"]
