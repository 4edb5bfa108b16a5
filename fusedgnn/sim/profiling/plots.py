"""The profiler's figures."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fusedgnn.sim.devices import Device
from fusedgnn.sim.piuma.plots import draw_shares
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
    draw_contours(axes, partial(sparse_share, device, width=width), marked)
    axes.set_title(f"SpMM's share of a GCN layer of width {width}, modelled for {device.name}", fontsize=10)


def draw_contours(axes: Any, share: Callable[[int, int], float], marked: Mapping[str, tuple[int, int]]) -> None:
    """`share(nodes, edges)` over size and density, with the OGB graphs and the marked ones."""
    marked = {name: (nodes, max(edges, 1)) for name, (nodes, edges) in marked.items()}
    points = np.log10([(nodes, edges / nodes**2) for nodes, edges in (*OGB_GRAPHS.values(), *marked.values())])
    low, high = points.min(0) - 0.5, points.max(0) + 0.5
    sizes, densities = np.logspace(max(low[0], 0), high[0], _GRID), np.logspace(low[1], high[1], _GRID)
    shares = [[100 * share(round(n), round(d * n * n)) for n in sizes] for d in densities]
    filled = axes.contourf(sizes, densities, shares, (0, *_LEVELS, 100), cmap="Blues", alpha=0.6)
    lines = axes.contour(sizes, densities, shares, _LEVELS, colors="0.25", linestyles=":", linewidths=0.9)
    axes.set(xscale="log", yscale="log", xlabel="nodes", ylabel="density: edges / nodes\N{SUPERSCRIPT TWO}")
    axes.figure.colorbar(filled, ax=axes, format="%g%%", spacing="proportional").add_lines(lines)
    for graphs in (OGB_GRAPHS, marked):
        for name, (nodes, edges) in graphs.items():
            point, label = (nodes, edges / nodes**2), f"{name} {share(nodes, edges):.0%}"
            if graphs is marked:
                axes.plot(*point, "*", color=_MARKED, markersize=13)
                style = {"xytext": (0, -14), "ha": "center", "color": _MARKED, "bbox": _PLATE}
            else:
                axes.plot(*point, "o", color="black", markersize=4)
                style = {"xytext": (-5, 0), "ha": "right"} if name in _LABELLED_LEFT else {"xytext": (5, 0)}
            axes.annotate(label, point, textcoords="offset points", va="center", fontsize=8, parse_math=False, **style)


def draw_breakdowns(axes: Any, breakdowns: Mapping[int, Mapping[str, float]]) -> None:
    """A bar of the measured shares for each width, beside its total time."""
    draw_shares(axes, {f"{width}: {format_seconds(sum(each.values()))}": each for width, each in breakdowns.items()})
    axes.set(title="Measured on this machine", xlabel="% of time", ylabel="hidden width")
