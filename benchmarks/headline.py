"""The README's table, from the results of `layers.py`, `edge_networks.py` and `plain_models.py`."""

import json

from common import RESULTS, kept, over_the_best, speedup

from fusedgnn.bench.tables import table

SHOWN = {
    "layers": {"gcn": "GCN", "sage-mean": "GraphSAGE", "gat": "GAT", "gatv2": "GATv2", "transformer": "Transformer"},
    "edge_networks": {"edgeconv": "EdgeConv", "meshgraphnet": "MeshGraphNet", "egnn": "EGNN"},
    "plain_models": {"attention": "Attention in plain indexing", "link-decoder": "A link decoder"},
}

rows = []
for script, names in SHOWN.items():
    for case in [case for case in kept(script) if case["model"] in names]:
        case["speedups"].pop("fusedgnn-compiled", None)
        gains = speedup(case, "pyg") or speedup(case, "eager"), over_the_best(case)
        rows.append((names[case["model"]], f"{case['edges']:,}", *gains))
print(table(("Training step, width 128", "Edges", "Faster than stock PyG", "Than the best rival"), rows))
print(f"\nMeasured on two cores of an {json.loads((RESULTS / 'layers.json').read_text())['processor']}.")
