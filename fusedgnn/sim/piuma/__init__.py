"""Intel's PIUMA, simulated."""

from fusedgnn.sim.piuma.backend import PiumaBackend

__all__ = ["PiumaBackend"]
