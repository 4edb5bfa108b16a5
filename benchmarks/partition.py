"""`balanced` against default METIS at 64 parts."""

import statistics
from functools import partial

from common import located

from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians
from fusedgnn.bench.workload import Workload
from fusedgnn.partition import partition

PARTS = 64
rows, ratios = [], []
for name in ("meshes/copter2.graph", "meshes/mdual.graph", "pubmed"):
    graph = Workload.load(located(name)).graph
    rivals = {method: partial(partition, graph, PARTS, method) for method in ("metis", "balanced")}
    theirs, ours = (rival() for rival in rivals.values())
    base, seconds = medians(rivals, 0, 3).values()
    before, after = (int(result.part_volumes.max()) for result in (theirs, ours))
    sizes = ours.node_counts / (graph.num_targets / PARTS) - 1
    ratios.append(after / before)
    volumes = f"{after / before:.2f}", f"{ours.total_volume / theirs.total_volume:.2f}"
    rows.append((name, *volumes, f"{sizes.min():+.1%} to {sizes.max():+.1%}", f"{base:.2f}", f"{seconds / base:.1f}x"))
print(table(("graph", "largest volume, ratio", "total, ratio", "nodes per part", "METIS, s", "time, ratio"), rows))
print(f"\nThe largest volume is {1 - statistics.geometric_mean(ratios):.0%} below METIS's (geometric mean).")
