"""Partitions side by side: who sends to whom, how large the messages are, and what each part carries."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from fusedgnn.partition.footprint import Footprint
from fusedgnn.partition.plan import Partition

_MOST_CELLS = 256  # along a side of the matrix; a smaller cell would be lost in the picture
_MOST_DIVIDERS = 32
_BINS = 30


def figure(partitions: Mapping[str, Partition], title: str, footprint: Footprint, limit: int | None) -> Figure:
    """A column for each partition, on common scales. They must have the same topology."""
    result = Figure((max(1.6 + 3.1 * len(partitions), 6.5), 11), layout="constrained")
    result.suptitle(title, parse_math=False)
    matrices, messages, volumes, memories = result.subplots(
        4, len(partitions), sharex="row", sharey="row", squeeze=False, height_ratios=(1.6, 1, 1, 1)
    )
    _matrices(result, matrices, partitions)
    largest = max(int(each.messages.entries.numpy().max(initial=1)) for each in partitions.values())
    bins = np.unique(np.geomspace(1, largest + 1, _BINS).round()) - 0.5
    for column, partition in enumerate(partitions.values()):
        _message_sizes(messages[column], partition, bins)
        _per_part(volumes[column], partition.part_volumes.numpy(), "entries")
        _per_part(memories[column], partition.memory(footprint).numpy() / 1024, "KiB")
        if limit is not None:
            memories[column].axhline(limit / 1024, color="C3", linewidth=1, label="limit")
    for row, label in ((messages, "messages"), (volumes, "entries sent + received"), (memories, "memory, KiB")):
        row[0].set_ylabel(label)
        row[0].set_ylim(0, 1.1 * row[0].get_ylim()[1])
        row[0].yaxis.set_major_formatter("{x:,.8g}")
        for axes in row:
            axes.spines[["top", "right"]].set_visible(False)
        if row[-1].get_legend_handles_labels()[0]:
            row[-1].legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return result


def _matrices(result: Figure, row: Any, partitions: Mapping[str, Partition]) -> None:
    topology = next(iter(partitions.values())).topology
    parts = topology.num_parts
    merged = -(-parts // _MOST_CELLS)
    side = -(-parts // merged)
    cells = np.zeros((len(partitions), side, side))
    for matrix, partition in zip(cells, partitions.values(), strict=True):
        sender, receiver, entries, _ = (tensor.numpy() for tensor in partition.messages)
        np.add.at(matrix, (sender // merged, receiver // merged), entries)
    scale, end = LogNorm(1, max(cells.max(), 10)), side * merged - 0.5
    for axes, matrix, name in zip(row, cells, partitions, strict=True):
        extent = (-0.5, end, end, -0.5)
        image = axes.imshow(np.ma.masked_equal(matrix, 0), "viridis_r", scale, extent=extent, interpolation="nearest")
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("receiver")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        if len(topology.shape) > 1 and topology.shape[0] <= _MOST_DIVIDERS:
            for border in np.arange(1, topology.shape[0]) * topology.spans[0] - 0.5:
                axes.axhline(border, color="0.5", linewidth=0.5)
                axes.axvline(border, color="0.5", linewidth=0.5)
    row[0].set_ylabel("sender")
    label = "entries" if merged == 1 else f"entries per {merged} x {merged} parts"
    result.colorbar(image, ax=row[-1], label=label, shrink=0.8)


def _message_sizes(axes: Any, partition: Partition, bins: np.ndarray) -> None:
    _, _, entries, level = (tensor.numpy() for tensor in partition.messages)
    depth = len(partition.topology.shape)
    word = "level" if partition.topology.kind == "tree" else "dimension"
    labels = [f"{word} {each}" for each in range(depth)] if depth > 1 else None
    colours = [f"C{depth - 1 - each}" for each in range(depth)]
    axes.hist([entries[level == each] for each in range(depth)], bins, stacked=True, label=labels, color=colours)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xscale="log", xlabel="entries in a message")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _per_part(axes: Any, values: np.ndarray, unit: str) -> None:
    axes.stairs(np.sort(values)[::-1], fill=True)
    axes.axhline(values.mean(), color="black", linewidth=0.8, linestyle="--", label="mean")
    axes.set_title(f"largest: {round(values.max().item(), 1):,} {unit}", fontsize=9)
    axes.set_xlabel("parts, largest first")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
