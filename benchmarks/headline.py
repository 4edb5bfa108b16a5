"""The README's chart, from the results of `layers.py` and `layers_memory.py`."""

import json

from common import IMAGES, RESULTS
from matplotlib.figure import Figure

NAMES = {"gcn": "GCN", "sage-mean": "SAGE mean", "sage-max": "SAGE max", "gat": "GAT", "gatv2": "GATv2"}

reports = [json.loads((RESULTS / f"{name}.json").read_text()) for name in ("layers", "layers-memory")]
times, peaks = (report["cases"] for report in reports)
figure = Figure((8, 2.9), layout="constrained")
axes = figure.subplots()
for offset, rival, label, colour in ((-0.2, "pyg", "PyG", "#b4b9c2"), (0.2, "fusedgnn", "fusedgnn", "#1f6feb")):
    seconds = [row["rivals"][rival]["seconds"] for row in times]
    bars = axes.barh([i + offset for i in range(len(times))], seconds, 0.38, label=label, color=colour)
    notes = [f"{each:.1f} s" for each in seconds]
    if rival == "fusedgnn":
        sizes = [row["rivals"][rival]["peak_bytes"] / 2**20 for row in peaks]
        notes = [
            f"{each:.2f} s, {row['speedups']['pyg']:.0f}x faster, in {size:.0f} MiB"
            for each, row, size in zip(seconds, times, sizes, strict=True)
        ]
    axes.bar_label(bars, notes, padding=4, fontsize=8)
axes.set_yticks(range(len(times)), [NAMES.get(row["model"], row["model"].title()) for row in times])
axes.invert_yaxis()
axes.margins(x=0.08)
axes.set_xticks([])
axes.spines[["top", "right", "bottom"]].set_visible(False)
axes.legend(frameon=False, loc="upper right")
figure.savefig(IMAGES / "speed.png", dpi=110)

least, most = (bound(row["speedups"]["pyg"] for row in times) for bound in (min, max))
print(f"![A training step is {least:.0f}x to {most:.0f}x faster than PyG's](docs/images/speed.png)")
print(f"\nGiven a pre-normalised CSR matrix, PyG's GCN is {times[0]['speedups']['pyg-csr']:.1f}x slower than ours.")
print(f"Measured on {reports[0]['processor']}, with {times[0]['threads']} threads.")
