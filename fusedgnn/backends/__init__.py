"""Back ends run programs on graphs."""

from fusedgnn.backends.log import explain
from fusedgnn.backends.selection import backend
from fusedgnn.backends.tuning import tune

__all__ = ["backend", "explain", "tune"]
