"""The accounting for graphs of which only the size is known."""

import numpy as np
import torch

from fusedgnn.algorithms.arguments import check_counts
from fusedgnn.backends.protocol import Job
from fusedgnn.graph.structure import Structure
from fusedgnn.program import catalogue
from fusedgnn.program.form import Program
from fusedgnn.program.passes import split
from fusedgnn.sim.ipu.blocks import Flow, Loads
from fusedgnn.sim.ipu.demand import Demand
from fusedgnn.sim.ipu.device import Ipu


def demand_at_width(program: Program, width: int) -> Demand:
    """The demand of a float32 program with one pass and one axis."""
    (only,) = split(program)
    job = Job(only.program, Structure(np.empty((2, 0), np.int32), 0, 0), (width,), (torch.float32,) * len(only.writes))
    return Demand.of(only.side, job, [torch.empty(0, dtype=torch.float32)] * len(only.reads))


def matrix_bytes(nodes: int, nonzeros: int, width: int = 1) -> int:
    """The memory of a weighted float32 SpMM before padding, row offsets and halos: non-zeros, input and output."""
    check_counts(0, nodes=nodes, nonzeros=nonzeros, width=width)
    return demand_at_width(catalogue.spmm("sum", True), width).data_bytes(nodes, nodes, nonzeros)


def expected_loads(device: Ipu, rows: int, columns: int, edges: int) -> Loads:
    """A tile with the most rows, in a graph whose edges are uniformly random, so that no partition beats another."""
    tiles = max(min(device.all_tiles, rows), 1)
    remote = 1 - 1 / tiles
    own_rows, own_columns = (np.array([-(-count // tiles)], np.float64) for count in (rows, columns))
    own_edges = own_rows * edges / max(rows, 1)
    halo = remote * columns * -np.expm1(-own_edges / max(columns, 1))

    def flow(items: np.ndarray) -> Flow:
        return Flow(items, items, np.full((device.ipus, device.ipus), items[0] * tiles / device.ipus**2))

    return Loads(own_rows, own_columns, own_edges, own_edges, flow(halo), flow(remote * own_edges))
