"""Each method's largest volume at 64 parts and, in brackets, the entries exchanged."""

from common import located

from fusedgnn.bench.workload import Workload
from fusedgnn.partition import METHODS, partition

GRAPHS = {"copter2": "meshes/copter2.graph", "mdual": "meshes/mdual.graph", "PubMed": "pubmed"}

graphs = [Workload.load(located(name)).graph for name in GRAPHS.values()]
print(f"| Method | {' | '.join(GRAPHS)} |\n|---|{'--:|' * len(GRAPHS)}")
for method in METHODS:
    results = (partition(graph, 64, method) for graph in graphs)
    print(f"| `{method}` | {' | '.join(f'{int(r.part_volumes.max()):,} ({r.total_volume:,})' for r in results)} |")
