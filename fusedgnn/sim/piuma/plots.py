"""Sweeps of simulated runs, drawn on matplotlib axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MOST_LABELS = 48
_LINEAR_RANGE = 8  # values that differ by less are drawn from zero


def draw_curves(axes: Any, curves: Mapping[str, Mapping[float, float]], **style: Any) -> None:
    """Each curve's values over its settings."""
    for index, (label, points) in enumerate(curves.items()):
        look = {"color": f"C{index}", "marker": "o", "markersize": 3.5, "label": label} | style
        axes.plot(*zip(*sorted(points.items()), strict=True), **look)
    settings = sorted({setting for points in curves.values() for setting in points})
    if settings[0] > 0:
        axes.set_xscale("log")
    values = [value for line in axes.lines for value in line.get_ydata()]
    if min(values) > 0 and max(values) > _LINEAR_RANGE * min(values):
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.set_ylim(min(values) / 1.3, max(values) * 1.3)
    else:
        axes.set_ylim(0, 1.1 * max(values) or 1)
    axes.set_xticks(settings, [f"{setting:g}" for setting in settings])
    axes.minorticks_off()
    axes.grid(visible=True, alpha=0.25)


def draw_shares(axes: Any, bars: Mapping[str, Mapping[str, float]]) -> None:
    """A horizontal bar for each label, split by the parts' shares of their sum."""
    parts = list(next(iter(bars.values())))
    values = np.array([[bar[part] for part in parts] for bar in bars.values()], float)
    shares = 100 * values / np.maximum(values.sum(1, keepdims=True), np.finfo(float).tiny)
    for index, (part, share, end) in enumerate(zip(parts, shares.T, shares.cumsum(1).T, strict=True)):
        if share.max() >= 0.05:
            colour = "0.85" if part == "idle" else f"C{index}"
            axes.barh(range(len(bars)), share, left=end - share, color=colour, label=part.replace("_", " "))
    step = -(-len(bars) // _MOST_LABELS)
    axes.set_yticks(range(0, len(bars), step), list(bars)[::step], fontsize=7)
    axes.set(xlim=(0, 100), ylim=(len(bars) - 0.5, -0.5))
    axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def label_of(settings: Mapping[str, Any], names: Sequence[str]) -> str:
    """Some of a run's settings, in words."""
    values = ((name, settings[name]) for name in names)
    return ", ".join(value if isinstance(value, str) else f"{name} {value:g}" for name, value in values)
