"""A figure of a few line or bar charts side by side."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

_MOST_COLUMNS = 3


@dataclass(frozen=True)
class Panel:
    """Names along `x` give bars, and numbers give lines. `log` holds the axes that are logarithmic."""

    title: str
    x_label: str
    y_label: str
    x: Sequence[Any]
    series: Mapping[str, Sequence[float] | np.ndarray]
    log: str = ""


def save(path: Path, panels: Sequence[Panel]) -> None:
    if not find_spec("matplotlib"):
        print(f"{path.name} needs matplotlib: pip install '.[plot]' in fusedgnn's clone", file=sys.stderr)
        return
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = -(-len(panels) // _MOST_COLUMNS)
    columns = -(-len(panels) // rows)
    with rc_context({"font.size": 8}):
        figure = Figure((4 * columns, 3 * rows), layout="constrained")
        for position, panel in enumerate(panels, 1):
            _draw(figure.add_subplot(rows, columns, position), panel)
        figure.savefig(path, dpi=90)


def _draw(axes: Any, panel: Panel) -> None:
    for i, (name, values) in enumerate(panel.series.items()):
        if isinstance(panel.x[0], str):
            width, places = 0.8 / len(panel.series), np.arange(len(panel.x))
            axes.bar(places - 0.4 + (i + 0.5) * width, values, width, label=name)
            axes.set_xticks(places, panel.x)
        else:
            axes.plot(panel.x, values, marker=".", label=name)
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label, **{f"{axis}scale": "log" for axis in panel.log})
    axes.set_title(panel.title, parse_math=False)  # a graph's name may hold dollar signs
    if "y" not in panel.log:
        axes.set_ylim(bottom=0)
    if len(panel.series) > 1:
        axes.legend()
