"""The two roofs of this machine, which the profiler measures."""

from fusedgnn.sim.profiling.roofs import limits

__all__ = ["limits"]
