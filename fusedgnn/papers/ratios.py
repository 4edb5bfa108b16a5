"""The tolerances: one rule for each kind of figure, whatever the paper."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusedgnn.papers.study import Finding

MARGIN = 1.25
NOISE = 1.05  # timings that differ by less are a tie


class Band(NamedTuple):
    """The values at which a finding holds. The ends are outside it."""

    low: float = -math.inf
    high: float = math.inf
    unit: str = "x"

    def holds(self, values: Iterable[float]) -> bool:
        return all(self.low < value < self.high for value in values)

    def judge(self, where: str, claim: str, values: Sequence[float], cause: str = "Not known.") -> Finding:
        return Finding.tested(where, claim, span(values, self.unit), self.holds(values), cause, rule=str(self))

    def __str__(self) -> str:
        if math.isinf(self.low):
            return f"under {span([self.high], self.unit)}"
        return f"over {span([self.low], self.unit)}" if math.isinf(self.high) else span(self[:2], self.unit)


def gain(low: float, high: float | None = None) -> Band:
    """For a ratio or a range of them. The margin applies to the excess over 1, so a tie or a reversal never passes."""
    return Band(1 + (low - 1) / MARGIN, 1 + ((high or low) - 1) * MARGIN)


def amount(value: float, unit: str) -> Band:
    return Band(value / MARGIN, value * MARGIN, unit)


def span(values: Iterable[float], unit: str = "x") -> str:
    """Such as "1.2x to 3.4x"."""
    ordered = sorted(values)
    ends = (f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}{unit}" for value in (ordered[0], ordered[-1]))
    return " to ".join(dict.fromkeys(ends))
