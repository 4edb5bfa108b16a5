"""Layers with a network on every edge: a training step beside PyG as written, split by hand, and compiled."""

from common import PHOTO, cases, located, milliseconds, speedup

from fusedgnn.bench import fresh
from fusedgnn.bench.case import OURS, Spec
from fusedgnn.bench.tables import table_of
from fusedgnn.bench.workload import Workload

RIVALS = {"vs PyG": "pyg", "vs split": "pyg-split", "vs compiled": "pyg-compiled"}
LARGEST = ("edgeconv", "meshgraphnet", "egnn")

found = cases("edge_networks", f"edges --models {','.join(LARGEST)},egnn-forces,schnet-pyg,gate-batchnorm,rgcn", PHOTO)
wide = cases("edge_networks_wide", "edges --models meshgraphnet --widths 512 --peers pyg,pyg-split", PHOTO)
work, rows = Workload.load(located(*PHOTO)), []
for case in found + wide:
    row = {"Model": case["model"], "Width": case["width"], "ms": milliseconds(case)}
    row |= {title: speedup(case, rival) for title, rival in RIVALS.items()}
    if case in found and case["model"] in LARGEST:
        spec = Spec("edges", case["width"], True, model=case["model"])
        ours, stock = fresh.measure(spec, work, OURS, empty_cache=True), fresh.measure(spec, work, "pyg")
        row["Of PyG's memory"] = f"{ours['peak_bytes'] / stock['peak_bytes']:.0%}"
        row["First step, s"] = f"{ours['seconds']:.1f}"
    rows.append(row)
print(table_of(rows))
