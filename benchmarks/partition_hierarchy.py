"""Traffic between devices for mdual over 4 x 64 parts, and the time that it takes to cut it into 5,888."""

import time

import torch
from common import located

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
print("| method | across devices | within devices | largest volume |\n|---|--:|--:|--:|")
for name, result in results.items():
    print(f"| {name} | {result.traffic[0]:,} | {result.traffic[1]:,} | {int(result.part_volumes.max()):,} |")

print("\n| parts | method | largest volume | seconds |\n|---|---|--:|--:|")
for parts in (5888, (4, 1472)):
    for method in ("metis", "balanced"):
        start = time.perf_counter()
        result = partition(graph, parts, method)
        print(
            f"| {result.topology} | {method} | {int(result.part_volumes.max())} | {time.perf_counter() - start:.1f} |"
        )
