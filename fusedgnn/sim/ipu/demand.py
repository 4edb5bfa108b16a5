"""What a pass stores per node and per edge, and so what it needs on each tile."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from fusedgnn.backends.protocol import Job
from fusedgnn.program.expr import Domain, Expr
from fusedgnn.sim.ipu.blocks import Loads, far_side
from fusedgnn.sim.work import Work, bytes_of, pass_work

FORMATS = ("csr", "ellpack")
INDEX_BYTES = 4  # of a column index, and of a row offset


class Demand(NamedTuple):
    """A pass's work, and the bytes of its arrays, each counted once however often it is read."""

    work: Work
    row: int  # read and written for a node of the pass's side
    column: int  # read for a far node
    edge_read: int
    edge_written: int
    shared: int  # parameters and tables, of which every tile has a copy
    summed: int  # sums over all rows, of which every tile has a partial one

    @property
    def side(self) -> Domain:
        return self.work.side

    @classmethod
    def of(cls, side: Domain, job: Job, operands: Sequence[torch.Tensor]) -> "Demand":
        """From the arguments that `passwise.run_passes` gives its callback."""
        program = job.program
        extent_of = dict(zip(program.axes, job.extents, strict=True))
        given = dict(zip(program.operands, operands, strict=True))

        def values(value: Expr) -> int:
            table = value.args[2] if value.op == "scatter" else value
            return prod(extent_of[a] for a in value.axes) * (len(given[table]) if value.domain is Domain.TABLE else 1)

        read: Counter[Domain] = Counter()
        written: Counter[Domain] = Counter()
        for value, tensor in given.items():
            read[value.domain] += values(value) * tensor.element_size()
        for value, dtype in zip(program.outputs, job.dtypes, strict=True):
            written[value.domain] += values(value) * dtype.itemsize
        shared, summed = (counts[Domain.PARAM] + counts[Domain.TABLE] for counts in (read, written))
        row = 0 if side is Domain.PARAM else read[side] + written[side]
        edge = read[Domain.EDGE], written[Domain.EDGE]
        return cls(pass_work(side, job, operands), row, read[far_side(side)], *edge, shared, summed)

    @property
    def edge(self) -> int:
        """Bytes per stored edge, with its index."""
        return INDEX_BYTES + self.edge_read + self.edge_written if self.work.sweeps else 0

    def data_bytes(self, rows: int, columns: int, edges: int) -> int:
        """The non-zeros and the nodes' vectors: what a graph needs however it is stored and cut."""
        return edges * self.edge + rows * self.row + columns * self.column

    def tile_bytes(self, loads: Loads, storage: str) -> np.ndarray:
        """The data, the halo, the format's overhead, scratch space for the longest row, and the parameters."""
        stored = loads.edges if storage == "csr" else loads.slots
        data = self.data_bytes(loads.rows, loads.columns + loads.halo.received, stored)  # type: ignore[arg-type]
        offsets = INDEX_BYTES * (loads.rows + 1) * (storage == "csr" and bool(self.work.sweeps))
        scratch = bytes_of(self.work.kept) * (loads.slots // np.maximum(loads.rows, 1))
        return np.ceil(data + (offsets + scratch + self.shared + self.summed) * (loads.rows > 0)).astype(np.int64)
