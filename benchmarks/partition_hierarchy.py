"""Traffic between devices for mdual over 4 x 64 parts, and the time that it takes to cut it into 5,888."""

import time

import torch
from common import located

from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload
from fusedgnn.partition import Partition, partition

SHAPE = (4, 64)
graph = Workload.load(located("meshes/mdual.graph")).graph
flat = partition(graph, 256, "metis").assignment
places = torch.randperm(256, generator=torch.Generator().manual_seed(0))
results = {
    "flat METIS, parts in random order": Partition.from_assignment(graph, places[flat], SHAPE),
    "flat METIS, in its own order": Partition.from_assignment(graph, flat, SHAPE),
    "SCOTCH's tree mapping": partition(graph, SHAPE, "scotch"),
    "METIS on each level": partition(graph, SHAPE, "metis"),
    "balanced": partition(graph, SHAPE),
}
rows = [
    (name, *(f"{volume:,}" for volume in (*result.traffic, int(result.part_volumes.max()))))
    for name, result in results.items()
]
print(table(("method", "across devices", "within devices", "largest volume"), rows), end="\n\n")

rows = []
for parts in (5888, (4, 1472)):
    for method in ("metis", "balanced"):
        start = time.perf_counter()
        result = partition(graph, parts, method)
        rows.append((result.topology, method, int(result.part_volumes.max()), f"{time.perf_counter() - start:.1f}"))
print(table(("parts", "method", "largest volume", "seconds"), rows, 2))
