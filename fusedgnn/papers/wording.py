"""Figures as the findings quote them."""

from collections.abc import Iterable, Mapping


def span(values: Iterable[float], form: str = ".0%") -> str:
    ordered = sorted(values)
    low, high = format(ordered[0], form), format(ordered[-1], form)
    return low if low == high else f"{low} to {high}"


def listed(values: Mapping[str, float], form: str = ".0%") -> str:
    return ", ".join(f"{name} {value:{form}}" for name, value in values.items())


def changes(pairs: Mapping[str, tuple[float, float]], form: str = ".0%") -> str:
    return ", ".join(f"{name} from {before:{form}} to {after:{form}}" for name, (before, after) in pairs.items())
