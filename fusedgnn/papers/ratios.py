"""One rule for whether a ratio here is the paper's."""

from collections.abc import Iterable

MARGIN = 1.25
RULE = f"A ratio agrees if it is within a factor of {MARGIN} of the paper's figure or range."


def agree(ratios: Iterable[float], low: float, high: float | None = None) -> bool:
    return all(low / MARGIN <= ratio <= (high or low) * MARGIN for ratio in ratios)


def span(ratios: Iterable[float], unit: str = "x") -> str:
    """Such as "1.2x to 3.4x"."""
    ordered = sorted(ratios)
    ends = (f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}{unit}" for value in (ordered[0], ordered[-1]))
    return " to ".join(dict.fromkeys(ends))
