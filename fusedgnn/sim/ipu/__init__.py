"""Graphcore's IPU: tiles with private memories, which compute, sync and exchange in turn."""

from fusedgnn.sim.ipu.backend import IpuBackend
from fusedgnn.sim.ipu.counts import matrix_bytes
from fusedgnn.sim.ipu.device import Ipu
from fusedgnn.sim.ipu.fitting import DoesNotFit
from fusedgnn.sim.ipu.ledger import Tiles

__all__ = ["DoesNotFit", "Ipu", "IpuBackend", "Tiles", "matrix_bytes"]
