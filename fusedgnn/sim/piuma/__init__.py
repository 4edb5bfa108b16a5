"""Intel's PIUMA, simulated."""

from fusedgnn.sim.piuma.backend import PiumaBackend
from fusedgnn.sim.piuma.runs import Run, simulate_spmm

__all__ = ["PiumaBackend", "Run", "simulate_spmm"]
