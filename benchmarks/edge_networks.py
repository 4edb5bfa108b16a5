"""Layers with a network on every edge: a training step beside PyG as written, split by hand, and compiled."""

from common import PHOTO, cases, milliseconds, speedup

from fusedgnn.bench.tables import table

RIVALS = ("pyg", "pyg-split", "pyg-compiled")
LARGEST = "edgeconv,meshgraphnet,egnn,egnn-forces"

found = cases("edge_networks", "edges", PHOTO)
found += cases("edge_networks_edgeconv", "edges --models edgeconv --widths 64,256", PHOTO)
found += cases("edge_networks_wide", "edges --models meshgraphnet --widths 512 --peers pyg,pyg-split", PHOTO)
costs = {}
for case in cases(
    "edge_networks_memory", f"edges --models {LARGEST} --peers pyg --memory --first-call --repeats 1", PHOTO
):
    ours, stock = (case["rivals"][name]["peak_bytes"] for name in ("fusedgnn", "pyg"))
    costs[case["model"], case["width"]] = f"{ours / stock:.0%}", f"{case['first_call_seconds']:.1f}"
rows = [
    (*key, milliseconds(case), *(speedup(case, rival) for rival in RIVALS), *costs.get(key, ("", "")))
    for case in found
    for key in [(case["model"], case["width"])]
]
print(table(("Model", "Width", "ms", "vs PyG", "vs split", "vs compiled", "Of PyG's memory", "First step, s"), rows))
