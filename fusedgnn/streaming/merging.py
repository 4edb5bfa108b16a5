"""Which saved activations travel together, chosen from their measured times (after Zhu et al., 2017).

There are two buffers. While one stage computes, the stage before it is written out, or in the backward pass read
back, and the computation waits for whatever is left of that transfer. So a quick layer is best merged with slow ones.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

_MOST_CUTS = 64  # the search is cubic in these


class Layer(NamedTuple):
    """A saved activation's bytes, and the seconds of computation that go with it in each pass."""

    size: int
    forward: float
    backward: float


class Link(NamedTuple):
    """The way to a store, in seconds."""

    latency: float  # of one transfer
    write: float  # per byte
    read: float
    drag: float  # the share of a transfer's time that the computation beside it loses

    def delay(self, size: int, beside: Layer) -> float:
        """What moving a stage out and back adds to a step."""
        write, read = self.write * size, self.read * size
        waits = max(write - beside.forward, 0) + max(read - beside.backward, 0)
        return 2 * self.latency + waits + self.drag * (write + read - waits)


def merge(layers: Sequence[Layer], link: Link, room: int) -> list[int] | None:
    """Where each stage ends, for the least delay. None if no stages fit.

    Each two neighbouring stages fit in `room` bytes together. So the last two never move.
    """
    totals = [list(accumulate(column, initial=0)) for column in zip(*layers, strict=True)]
    if not layers or totals[0][-1] <= room:
        return [len(layers)]
    cuts = _cuts([layer.size for layer in layers], room)

    def between(start: int, stop: int) -> Layer:
        return Layer(*(total[stop] - total[start] for total in totals))

    # best[stop][start]: the least delay, and the ends, of the plans whose latest stage is [start, stop).
    best: dict[int, dict[int, tuple[float, list[int]]]] = {stop: {0: (0.0, [stop])} for stop in cuts}
    for i, start in enumerate(cuts):
        for stop in cuts[i + 1 :]:
            stage = between(start, stop)
            if stage.size > room:
                break
            for earlier, (delay, ends) in best[start].items():
                size = totals[0][start] - totals[0][earlier]
                if size + stage.size <= room:
                    delay += link.delay(size, stage) if stop < len(layers) else 0
                    if delay < best[stop].get(start, (math.inf,))[0]:
                        best[stop][start] = delay, [*ends, stop]
    return min((plan for start, plan in best[len(layers)].items() if start), default=(0, None))[1]


def _cuts(sizes: list[int], room: int) -> list[int]:
    """Where a stage may end: after an activation that moves, and in a very deep model only after some of them."""
    moving = [i for i, size in enumerate(sizes) if size]
    least = min(sum(sizes) / _MOST_CUTS, room / 4) if len(moving) > _MOST_CUTS else 0
    cuts, gathered = [], 0
    for this, following in pairwise(moving):
        gathered += sizes[this]
        if gathered + sizes[following] > least:
            cuts.append(this + 1)
            gathered = 0
    return [*cuts, len(sizes)]
