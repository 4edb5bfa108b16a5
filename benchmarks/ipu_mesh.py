"""A mesh with the rows and non-zeros of heart05, on one simulated IPU and on two. It needs about 8 GB."""

import argparse

import numpy as np
import torch

import fusedgnn as fg
from fusedgnn.sim.ipu import DoesNotFit, matrix_bytes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--partition", default="block")
parser.add_argument("--shrink", type=int, choices=(1, 8, 64), default=1, help="divides the mesh and the tiles alike")
options = parser.parse_args()
NODES, NONZEROS, TILES = (count // options.shrink for count in (7_205_076, 107_994_304, 1472))
SIDE, METHOD = round(NODES ** (1 / 3)), options.partition


def mesh() -> fg.Graph:
    """A cube cut into tetrahedra, numbered line by line and wrapped around: a node has 14 neighbours and a loop.

    Some of the edges that wrap from the last plane to the first are left out, to give the exact count.
    """
    nodes = np.arange(NODES, dtype=np.int32)
    steps = [x + y * SIDE + z * SIDE**2 for x in (0, 1) for y in (0, 1) for z in (0, 1)][1:]
    spare = (15 * NODES - NONZEROS) // 2
    pieces = [np.stack([nodes, nodes])]
    for step in reversed(steps):
        left_out = min(spare, step)
        spare -= left_out
        ends = np.stack([nodes, (nodes + step) % NODES])[:, : NODES - left_out]
        pieces += [ends, ends[::-1]]
    return fg.Graph.from_edge_index(torch.from_numpy(np.concatenate(pieces, axis=1)), NODES)


graph = mesh()
assert graph.num_edges - NONZEROS in range(options.shrink)
x, weight = torch.rand(NODES, 1), torch.rand(graph.num_edges)
expected = fg.spmm(graph, x, weight)
print(f"The non-zeros and two vectors take {matrix_bytes(NODES, NONZEROS) / 2**20:.1f} MiB. Partition: {METHOD}.\n")
print("| IPUs | Fits | Fullest tile in ELLPACK, KiB | In CSR | Overfull tiles | Largest message, B | Simulated us |")
print("|--:|---|--:|--:|--:|--:|--:|")
errors = {}
for ipus in (1, 2):
    try:
        with fg.backend("ipu", ipus=ipus, tiles=TILES, partition=METHOD, format="ellpack") as device:
            assert torch.equal(fg.spmm(graph, x, weight), expected)
    except DoesNotFit as error:
        errors[ipus] = error
    report, tiles = device.report(), device.tiles()
    message = max(report.details[reach]["largest_message"] for reach in ("within_chips", "across_chips"))
    memory = f"{tiles.ellpack.max() / 1024:.1f} | {tiles.csr.max() / 1024:.1f}"
    overfull = int((tiles.ellpack > report.device.tile_bytes).sum())
    fits, time = ("no", "") if ipus in errors else ("yes", f"{report.breakdown['sparse'] * 1e6:.1f}")
    print(f"| {ipus} | {fits} | {memory} | {overfull:,} | {message:,} | {time} |", flush=True)
print("", *errors.values(), sep="\n")
