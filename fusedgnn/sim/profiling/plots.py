"""The profiler's figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusedgnn.sim.devices import Device
from fusedgnn.sim.profiling.measuring import CATEGORIES
from fusedgnn.sim.profiling.projecting import OGB_GRAPHS, breakdown_on
from fusedgnn.sim.profiling.workload import gcn_workload
from fusedgnn.sim.report import format_seconds

_GRID = 48
_LEVELS = (10, 20, 40, 60, 80, 90, 95)
_MARKED = "#c0392b"
_PLATE = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
_LABELLED_LEFT = ("collab", "mag", "papers")


def sparse_share(device: Device, nodes: int, edges: int, width: int) -> float:
    """SpMM's share of the time of one GCN layer, `width` wide on both sides."""
    seconds = breakdown_on(gcn_workload(nodes, edges, (width, width)), device)
    return seconds["sparse"] / (seconds["sparse"] + seconds["dense"])


def draw_map(axes: Any, device: Device, marked: Mapping[str, tuple[int, int]], width: int = 256) -> None:
    """Contours of `sparse_share` over size and density, with the OGB graphs and the marked ones (nodes, edges)."""
    marked = {name: (nodes, max(edges, 1)) for name, (nodes, edges) in marked.items()}
    points = np.log10([(nodes, edges / nodes**2) for nodes, edges in (*OGB_GRAPHS.values(), *marked.values())])
    low, high = points.min(0) - 0.5, points.max(0) + 0.5
    sizes, densities = np.logspace(max(low[0], 0), high[0], _GRID), np.logspace(low[1], high[1], _GRID)
    shares = [[100 * sparse_share(device, round(n), round(d * n * n), width) for n in sizes] for d in densities]
    filled = axes.contourf(sizes, densities, shares, (0, *_LEVELS, 100), cmap="Blues", alpha=0.6)
    lines = axes.contour(sizes, densities, shares, _LEVELS, colors="0.25", linestyles=":", linewidths=0.9)
    axes.set(xscale="log", yscale="log", xlabel="nodes", ylabel="density: edges / nodes\N{SUPERSCRIPT TWO}")
    axes.figure.colorbar(filled, ax=axes, format="%g%%", spacing="proportional").add_lines(lines)
    for graphs in (OGB_GRAPHS, marked):
        for name, (nodes, edges) in graphs.items():
            point, label = (nodes, edges / nodes**2), f"{name} {sparse_share(device, nodes, edges, width):.0%}"
            if graphs is marked:
                axes.plot(*point, "*", color=_MARKED, markersize=13)
                style = {"xytext": (0, -14), "ha": "center", "color": _MARKED, "bbox": _PLATE}
            else:
                axes.plot(*point, "o", color="black", markersize=4)
                style = {"xytext": (-5, 0), "ha": "right"} if name in _LABELLED_LEFT else {"xytext": (5, 0)}
            axes.annotate(label, point, textcoords="offset points", va="center", fontsize=8, parse_math=False, **style)
    axes.set_title(f"SpMM's share of a GCN layer of width {width}, modelled for {device.name}", fontsize=10)


def draw_breakdowns(axes: Any, breakdowns: Mapping[int, Mapping[str, float]]) -> None:
    """A stacked bar of the measured shares for each width, under its total time."""
    labels = list(map(str, breakdowns))
    totals = np.array([sum(each.values()) for each in breakdowns.values()])
    bottom = np.zeros(len(labels))
    for index, category in enumerate(CATEGORIES):
        shares = 100 * np.array([each[category] for each in breakdowns.values()]) / totals
        if shares.any():
            axes.bar(labels, shares, bottom=bottom, label=category, color=f"C{index}")
            bottom = bottom + shares
    for position, total in enumerate(totals):
        axes.text(position, 101, format_seconds(total), ha="center", fontsize=7)
    axes.set(xlabel="hidden width", ylabel="share of the time, %", ylim=(0, 116), yticks=range(0, 101, 20))
    axes.legend(loc="upper center", ncols=len(CATEGORIES), frameon=False, fontsize=8)
    axes.set_title("Measured on this machine", fontsize=10)
