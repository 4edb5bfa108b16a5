"""How often a pass finds a neighbour's row in a cache.

This is Denning's working-set model. A window of T gathers touches s(T) different rows on average, where s(T) is the
sum, over t < T, of the share of gathers whose row was last used more than t gathers ago. A cache of s(T) rows then
serves the gathers that come back within T. It follows an LRU cache closely and has no free parameter.
"""

import numpy as np

from fusedgnn.graph.structure import Structure

_MOST_GATHERS = 1 << 22  # beyond that, only some of the rows are followed


def hit_share(structure: Structure, side: str, cached_rows: float) -> float:
    """The share of a pass's gathers that a cache of so many rows serves. It starts cold."""
    footprints, hits = structure.derived(("reuse", side), lambda: _curve(structure, side))
    return float(np.interp(cached_rows, footprints, hits))


def uniform_hit_share(columns: float, edges: float, cached_rows: float) -> float:
    """The same for uniformly random edges."""
    if not edges:
        return 0.0
    first_uses = columns * -np.expm1(-edges / columns)
    return float(min(cached_rows / columns, 1 - first_uses / edges))


def _curve(structure: Structure, side: str) -> tuple[np.ndarray, np.ndarray]:
    layout = structure.layout(side)
    gathers = layout.neighbours[: layout.num_edges]
    if not len(gathers):
        return np.zeros(1), np.zeros(1)
    uses = np.bincount(gathers)
    # A row is followed with a chance in proportion to its uses, and counts for more the smaller that chance is.
    chances = np.ones(len(uses)) if len(gathers) <= _MOST_GATHERS else _chances(uses)
    times = np.flatnonzero((np.random.default_rng(0).random(len(uses)) < chances)[gathers])
    rows, times = np.divmod(np.sort(gathers[times] * np.int64(len(gathers)) + times), len(gathers))
    again = rows[1:] == rows[:-1]
    gaps, which = np.unique(np.diff(times)[again], return_inverse=True)
    counts = np.bincount(which, 1 / chances[rows[1:][again]], len(gaps))
    hits = np.concatenate([[0], np.cumsum(counts) / (1 / chances[rows]).sum()])
    return np.concatenate([[0], np.cumsum(np.diff(gaps, prepend=0) * (1 - hits[:-1]))]), hits


def _chances(uses: np.ndarray) -> np.ndarray:
    return np.minimum(uses * (_MOST_GATHERS / np.square(uses, dtype=np.float64).sum()), 1)
