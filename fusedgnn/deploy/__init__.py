"""Exported models. Importing this package registers every operator that one can hold, as `torch.export.load` needs."""

from fusedgnn import sampling  # noqa: F401
from fusedgnn.deploy.loading import load_exported

__all__ = ["load_exported"]
