"""Two back ends as one: they share the rows of a pass, and take turns at the levels of a search."""

from fusedgnn.backends.hybrid.backend import HybridBackend

__all__ = ["HybridBackend"]
