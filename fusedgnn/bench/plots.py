"""Reports and graphs as figures. Only `--plot` imports this module."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusedgnn import native
from fusedgnn.bench.case import OURS
from fusedgnn.bench.report import Row, flops_per_second, heading, varying

try:
    from matplotlib import rc_context
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from matplotlib.text import Text
    from matplotlib.ticker import LogLocator, NullFormatter
except ImportError:
    raise ImportError("--plot needs matplotlib: pip install '.[plot]' in fusedgnn's clone") from None

_POINTS_PER_LINE = 30_000
_GROUP_COLOURS = [
    f"tab:{name}" for name in ("blue", "orange", "green", "red", "purple", "brown", "pink", "olive", "cyan")
]
_SMALL = {"va": "center", "fontsize": 7}


def format_of(path: Path) -> str:
    suffix = path.suffix[1:].lower()
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot: {path} must end in an image type, such as .png, .svg or .pdf")
    return suffix


@rc_context({"text.parse_math": False})  # a graph's name may hold dollar signs
def save(report: dict[str, Any], path: Path) -> None:
    rows = [row for row in report["cases"] if "seconds" in row["rivals"].get(OURS, ())]
    if not rows:
        return
    if "limits" in report:
        figure = Figure((9, 5.5), layout="constrained")
        _roofline(figure.subplots(), rows, report["limits"])
    else:
        names = list(dict.fromkeys(n for row in rows for n, result in row["rivals"].items() if "seconds" in result))
        panels = [("seconds", 1e3, "median time, ms")]
        if report["method"]["memory"]:
            panels.append(("peak_bytes", 2**-20, "peak memory above the inputs, MiB"))
        height = 1.8 + 0.17 * len(rows) * (len(names) + 1)
        figure = Figure((4 + 4.5 * len(panels), height), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
            _dots(axes, rows, names, *panel)
        figure.axes[0].set_ylim(len(rows) - 0.5, -0.5)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(heading(report), fontsize=10)
    write(figure, path)


def _dots(axes: Any, rows: Sequence[Row], names: Sequence[str], key: str, scale: float, title: str) -> None:
    """On a logarithmic axis, each labelled with its ratio to ours."""
    thickness = 1 / (len(names) + 1)
    ours = np.array([row["rivals"][OURS].get(key) or np.nan for row in rows]) * scale
    for slot, name in enumerate(names):
        results = [row["rivals"].get(name, {}) for row in rows]
        values = np.array([result.get(key) or np.nan for result in results]) * scale
        places = np.arange(len(rows)) + (slot - (len(names) - 1) / 2) * thickness
        axes.semilogx(values, places, "o", label=name, color=f"C{slot}")
        for place, value, base, result in zip(places, values, ours, results, strict=True):
            if np.isnan(value):
                axes.text(0.01, place, result.get("skipped", ""), transform=axes.get_yaxis_transform(), **_SMALL)
            else:
                axes.text(value, place, f"   {value:,.1f}" if name == OURS else f"   {value / base:.1f}x", **_SMALL)
    keys = varying(rows)
    labels = [", ".join(f"{k} {row[k]}" if isinstance(row[k], int) else row[k] for k in keys) for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    low, high = axes.get_xlim()
    axes.set_xlim(low / 1.5, high * 2)
    _plain_ticks(axes.xaxis)
    for row in range(0, len(rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.set_xlabel(title)
    axes.spines[["top", "right"]].set_visible(False)


def _plain_ticks(axis: Any) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 3)))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def _roofline(axes: Any, rows: Sequence[Row], limits: Sequence[dict[str, float]]) -> None:
    intensities = [row["flops"] / row["traffic_bytes"] for row in rows]
    for roofs, style in zip(limits, ["-", "--", ":", "-."] * len(limits), strict=False):
        peak, bandwidth = roofs["flops_per_second"] / 1e9, roofs["bytes_per_second"] / 1e9
        ridge = peak / bandwidth
        x = np.array([min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2])
        label = f"threads {roofs['threads']}: {bandwidth:.0f} GB/s, {peak:.0f} GFLOP/s"
        axes.loglog(x, np.minimum(peak, bandwidth * x), "k" + style, label=label)
    graphs, ops = (list(dict.fromkeys(row[key] for row in rows)) for key in ("data", "op"))
    markers = dict(zip(ops, "os^Dv<>p", strict=False))
    for row, intensity in zip(rows, intensities, strict=True):
        colour = f"C{graphs.index(row['data'])}"
        axes.plot(intensity, flops_per_second(row) / 1e9, markers[row["op"]], color=colour, alpha=0.8)
    for index, graph in enumerate(graphs):
        # A legend leaves out labels that begin with an underscore.
        axes.plot([], [], color=f"C{index}", linewidth=6, label=" " * graph.startswith("_") + graph)
    for op, marker in markers.items():
        axes.plot([], [], marker, color="grey", label=op)
    axes.set(xlabel="FLOP per byte, if each input and output crosses the memory bus once", ylabel="GFLOP/s")
    _plain_ticks(axes.xaxis)
    _plain_ticks(axes.yaxis)
    axes.grid(which="both", alpha=0.2)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


@rc_context({"text.parse_math": False})  # a label may hold dollar signs
def draw_graph(points: np.ndarray, edges: np.ndarray, path: Path, groups: dict[str, np.ndarray] | None = None) -> None:
    """Edges as lines, thinner the more there are. `groups` are up to nine named masks of nodes, each with a colour."""
    figure = Figure((8, 8))
    axes = figure.add_axes((0.02, 0.02, 0.96, 0.96), aspect="equal")
    axes.set_axis_off()
    pairs = np.unique(np.sort(edges, axis=0), axis=1)
    ink = "#c8c8c8" if groups else "#1f4e79"
    # One line with gaps is drawn far faster than many.
    line = np.concatenate([points[pairs.T], np.full((pairs.shape[1], 1, 2), np.nan)], axis=1).reshape(-1, 2)
    for start in range(0, len(line), _POINTS_PER_LINE):
        width = min(1.0, 50 / pairs.shape[1] ** 0.5)
        axes.plot(*line[start : start + _POINTS_PER_LINE].T, color=ink, linewidth=width)
    size = min(6, 100 / max(len(points), 1) ** 0.5)
    if not groups:
        axes.plot(*points.T, ".", color="#c0392b", markersize=size, markeredgewidth=0)
    else:
        coloured = list(zip(groups, groups.values(), _GROUP_COLOURS, strict=False))
        if (rest := ~np.any(list(groups.values()), axis=0)).any():
            coloured.append(("no label", rest, "#7f7f7f"))
        marks = []
        for _, mask, colour in coloured:  # The rarer a group, the nearer to the front.
            style: dict[str, Any] = {"color": colour, "markersize": 2 * size, "zorder": 4 - mask.mean()}
            marks += axes.plot(*points[mask].T, ".", markeredgewidth=0, **style)
        texts = [f"{name[:40]} ({mask.sum():,})" for name, mask, _ in coloured]
        axes.legend(marks, texts, loc="upper left", bbox_to_anchor=(1, 1), markerscale=7 / size, frameon=False)
        figure.set_size_inches(10.5, 8)
        axes.set_position((0.015, 0.02, 0.73, 0.96))
    write(figure, path)


def write(figure: Figure, path: Path) -> None:
    """Whatever the user's settings, no text goes to LaTeX, which would run a name as commands."""
    for text in figure.findobj(Text):
        text.set_usetex(False)
    with rc_context({"text.usetex": False}), native.write_atomically(path) as file:
        figure.savefig(file, format=format_of(path), dpi=130)
