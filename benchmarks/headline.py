"""The README's table, from the results that `upstream.py`, `layers.py` and `edge_networks.py` keep."""

import json
import statistics

from common import RESULTS, kept, over_the_best, speedup

from fusedgnn.bench.tables import table

PACKAGES = ("mace-train", "mace-md", "painn-train", "torchmd-train", "chgnet", "compgcn")  # and always the worst
LAYERS = {"gcn": "GCN", "sage-mean": "GraphSAGE", "gat": "GAT", "transformer": "Graph transformer"}
NETWORKS = {"edgeconv": "EdgeConv", "meshgraphnet": "MeshGraphNet"}

upstream = kept("upstream")
gains = {name: case["stock"] / case["ours"] for name, case in upstream.items()}
worst, rows = min(gains, key=gains.get), []
for name in sorted({*PACKAGES, worst}, key=gains.get, reverse=True):
    case, note = upstream[name], f", the worst of {len(gains)}" if name == worst else ""
    rows.append((f"{case['model']} (`{case['package']}`){note}", case["task"], f"{gains[name]:.1f}x"))
print(table(("Unchanged package", "One step of", "Faster than stock"), rows, 2))
print(f"\nThe median of all {len(gains)} cases is {statistics.median(gains.values()):.1f}x.\n")

rows = [
    (names[case["model"]], f"{task}, {case['edges']:,} edges", speedup(case, "pyg"), over_the_best(case))
    for names, task, found in (
        (LAYERS, "Training three layers", kept("layers-products") + kept("layers")),
        (NETWORKS, "One layer's gradients", kept("edge_networks")),
    )
    for case in found
    if case["model"] in names
]
print(table(("Textbook layer, width 128", "One step of", "Faster than PyG", "Than the best rival"), rows, 2))
report = json.loads((RESULTS / "layers.json").read_text())
print(f"\nMeasured on {report['method']['threads'][0]} cores of an {report['processor']}.")
