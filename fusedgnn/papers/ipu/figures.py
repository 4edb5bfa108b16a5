"""The report's figures 1 to 3."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusedgnn.bench.plots import Figure, write
from fusedgnn.papers.ipu.runs import IPUS, KIB, Runs
from fusedgnn.sim import Ipu


def write_all(folder: Path, runs: Runs) -> None:
    _write(folder, 1, "Memory of each tile", _memory, runs, runs.partitioners)
    _write(folder, 2, "Message sizes with METIS", _messages, runs, IPUS[1:])
    _write(folder, 3, "Bytes that each tile sends and receives, on 4 IPUs", _volumes, runs, runs.partitioners)


def _write(folder: Path, number: int, title: str, draw: Callable[..., None], runs: Runs, cases: Sequence[Any]) -> None:
    figure = Figure((4.5 * len(cases), 3.4), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(cases), sharey=True, squeeze=False)[0], cases, strict=True):
        draw(axes, runs, case)
    figure.suptitle(f"Figure {number}. {title}", fontsize=11)
    write(figure, folder / f"ipu-figure-{number}.png")


def _memory(axes: Any, runs: Runs, method: str) -> None:
    for ipus in IPUS:
        axes.plot(runs.on[method, ipus].memory / KIB, ".", markersize=3, label=f"IPUs: {ipus}")
    axes.axhline(Ipu.tile_bytes / KIB, color="black", linewidth=0.8, label="a tile's memory")
    axes.set(title=method, xlabel="tile", ylabel="KiB", ylim=(0, 1.15 * runs.on[method, 1].memory.max() / KIB))
    axes.legend(fontsize=7, frameon=False, loc="center right")


def _messages(axes: Any, runs: Runs, ipus: int) -> None:
    axes.hist(runs.on["metis", ipus].messages, 40)
    axes.set(title=f"{ipus} IPUs", xlabel="bytes", ylabel="messages")


def _volumes(axes: Any, runs: Runs, method: str) -> None:
    run = runs.on[method, 4]
    for label, volumes in (("within a chip", run.within), ("across chips", run.across)):
        axes.plot(np.arange(len(volumes)), volumes / KIB, ".", markersize=3, label=label)
    axes.set(title=method, xlabel="tile", ylabel="KiB")
    axes.margins(y=0.15)
    axes.legend(fontsize=7, frameon=False, ncols=2, loc="upper center")
