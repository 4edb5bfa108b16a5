"""Stand-ins for the report's matrices, which come from a finite-volume solver on tetrahedra."""

import numpy as np
import scipy.sparse
import torch
from scipy.spatial import Delaunay

from fusedgnn.graph import Graph
from fusedgnn.sim import Ipu
from fusedgnn.sim.ipu import matrix_bytes

HEART05_ROWS, HEART05_NONZEROS = 7_205_076, 107_994_304

_CELLS_PER_POINT = 6.77  # in the Delaunay mesh of uniformly random points
_MORTON_BITS = 10


def heart05_bytes_per_tile() -> float:
    return matrix_bytes(HEART05_ROWS, HEART05_NONZEROS) / Ipu.tiles


def _ball(cells: int) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Which cells share a face, and their centres, from the middle outwards. The hull's slivers are left out."""
    random, points = np.random.default_rng(0), round(1.25 * cells / _CELLS_PER_POINT) + 100
    directions = random.standard_normal((points, 3))
    radii = np.cbrt(random.random(points)) / np.linalg.norm(directions, axis=1)
    mesh = Delaunay(directions * radii[:, None])
    centres = mesh.points[mesh.simplices].mean(1)
    cell, face = np.nonzero(mesh.neighbors >= 0)
    ends = cell.astype(np.int32), mesh.neighbors[cell, face]
    faces = scipy.sparse.csr_array((np.ones(len(cell), bool), ends), shape=(len(centres),) * 2)
    inner = np.argsort(np.linalg.norm(centres, axis=1))[:cells]
    return faces[inner][:, inner], centres[inner]


def _graph(matrix: scipy.sparse.csr_array, centres: np.ndarray) -> Graph:
    """Cells are numbered along a Z-order curve, since the report's blocks of rows are compact too."""
    grid = ((centres + 1) * 2 ** (_MORTON_BITS - 1)).astype(np.int64)
    keys = sum((grid[:, axis] >> bit & 1) << (3 * bit + axis) for bit in range(_MORTON_BITS) for axis in range(3))
    order = np.argsort(keys, kind="stable")
    return Graph.from_edge_index(torch.from_numpy(np.stack(matrix[order][:, order].nonzero())), len(order))


def face_graph(cells: int) -> Graph:
    return _graph(*_ball(cells))


def finite_volume_matrix(tiles: int) -> Graph:
    """A cell reads itself and the cells up to two faces away. The matrix takes heart05's bytes for so many tiles."""
    faces, centres = _ball(round(1.1 * HEART05_ROWS * tiles / Ipu.tiles))
    stencil = faces @ faces + faces
    # Keeping the innermost k cells keeps the entries whose row and column are both under k.
    entries = np.cumsum(np.bincount(np.maximum(*stencil.nonzero()), minlength=len(centres)))
    sizes = matrix_bytes(1, 0) * np.arange(1, len(entries) + 1) + matrix_bytes(0, 1) * entries
    cells = np.searchsorted(sizes, tiles * heart05_bytes_per_tile())
    return _graph(stencil[:cells, :cells], centres[:cells])
