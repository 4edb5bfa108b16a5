"""What a run would cost on a simulated device."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusedgnn.sim.devices import Device

FORMAT_VERSION = 1
CATEGORIES = ("sparse", "dense", "glue")


class Cost(NamedTuple):
    """All calls of one operation."""

    category: str
    name: str
    calls: int
    seconds: float
    flops: float
    bytes: float


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:,.2f} {unit}"
    return f"{seconds * 1e9:.0f} ns"


@dataclass(frozen=True)
class Report:
    """Simulated costs. Operations run one after the other, so their times add up.

    Attributes:
        device: The parameters that were simulated.
        operations: A `Cost` (category, name, calls, seconds, flops, bytes) for each operation, the longest first.
        details: The device's own figures, as plain values and dictionaries of them.
        notes: What a reader must know about these figures.
    """

    device: Device
    operations: tuple[Cost, ...]
    details: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        """The whole time."""
        return sum(self.breakdown.values())

    @property
    def breakdown(self) -> dict[str, float]:
        """Seconds in "sparse" (graph operations), "dense" (matrix products) and "glue" (all other operations)."""
        return {
            name: sum((cost.seconds for cost in self.operations if cost.category == name), 0.0) for name in CATEGORIES
        }

    def as_dict(self) -> dict[str, Any]:
        """Everything, ready for JSON."""
        return {
            "version": FORMAT_VERSION,
            "device": self.device.as_dict(),
            "seconds": self.seconds,
            "breakdown": self.breakdown,
            "operations": [cost._asdict() for cost in self.operations],
            "details": dict(self.details),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        changed = [f"{each.name}={each.value:g}" for each in self.device.parameters() if each.standing == "overridden"]
        total = self.seconds
        title = f"{self.device.name} ({', '.join(changed)})" if changed else self.device.name
        lines = [f"{title}: {format_seconds(total)}, simulated"]
        for category, seconds in self.breakdown.items():
            names = [cost.name for cost in self.operations if cost.category == category]
            listed = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
            share = seconds / total if total else 0.0
            lines.append(f"  {category:<7}{format_seconds(seconds):>11}{share:>8.1%}  {listed}".rstrip())
        return "\n".join([*lines, *detail_lines(self.details), *(f"  Note: {note}" for note in self.notes)])


def detail_lines(details: Mapping[str, Any], indent: str = "  ") -> Iterator[str]:
    for key, value in details.items():
        label = f"{indent}{key.replace('_', ' ')}:"
        if isinstance(value, Mapping) and len(indent) > 2 and not any(isinstance(v, Mapping) for v in value.values()):
            pairs = ", ".join(f"{name.replace('_', ' ')} {format_value(each)}" for name, each in value.items())
            yield from textwrap.wrap(f"{label} {pairs}", 100, subsequent_indent=indent + "  ")
        elif isinstance(value, Mapping):
            yield label
            yield from detail_lines(value, indent + "  ")
        elif not isinstance(value, list):  # lists are for programs to read
            yield f"{label} {format_value(value)}"


def format_value(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3g}"
