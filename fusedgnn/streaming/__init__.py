"""Training and inference under a memory budget."""

from fusedgnn.streaming.inference import infer
from fusedgnn.streaming.offloading import offload
from fusedgnn.streaming.sizes import BudgetError, parse_size

__all__ = ["BudgetError", "infer", "offload", "parse_size"]
