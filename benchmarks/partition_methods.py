"""Each method's largest volume at 64 parts and, in brackets, the entries exchanged."""

from common import located

from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload
from fusedgnn.partition import METHODS, partition

GRAPHS = {"copter2": "meshes/copter2.graph", "mdual": "meshes/mdual.graph", "PubMed": "pubmed"}

graphs = [Workload.load(located(name)).graph for name in GRAPHS.values()]
rows = []
for method in METHODS:
    results = (partition(graph, 64, method) for graph in graphs)
    rows.append((f"`{method}`", *(f"{int(each.part_volumes.max()):,} ({each.total_volume:,})" for each in results)))
print(table(("Method", *GRAPHS), rows))
