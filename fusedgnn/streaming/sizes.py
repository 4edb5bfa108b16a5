"""Amounts of memory, as people write them."""

import math
import numbers
import re
from fractions import Fraction

_PREFIXES = "KMGT"
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(iB|i|B)?|B)?\s*", re.IGNORECASE | re.ASCII)


class BudgetError(ValueError):
    """The budget is too small.

    Attributes:
        needed: The least budget that would do, in bytes.
    """

    def __init__(self, budget: int, needed: int, reason: str) -> None:
        super().__init__(budget, needed, reason)
        self.needed = needed

    def __str__(self) -> str:
        budget, needed, reason = self.args
        least = format_size(needed, round_up=True)
        return f"a memory budget of {format_size(budget)} is too small: at least {least} is needed, {reason}"


def parse_size(size: int | str) -> int:
    """A positive number of bytes, from a number or from a text such as "2GiB", "1.5 GB" or "512M".

    KB, MB, GB and TB are powers of 1000. KiB, MiB, GiB and TiB, and the bare letters, are powers of 1024.
    """
    count = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, suffix = match.groups("")
        base = 1000 if suffix.upper() == "B" else 1024
        count = int(Fraction(number) * base ** (_PREFIXES.index(prefix.upper()) + 1 if prefix else 0))
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and math.isfinite(size):
        count = int(size)
    if count < 1:
        raise ValueError(f"a size must be a positive number of bytes, or a text such as 512MiB or 2GB, not {size!r}")
    return count


def format_size(count: int, round_up: bool = False) -> str:
    """A text that `parse_size` reads."""
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not power:
        return f"{count}B"
    tenths = (math.ceil if round_up else math.floor)(Fraction(10 * count, 1024**power))
    return f"{tenths / 10:g}{_PREFIXES[power - 1]}iB"
