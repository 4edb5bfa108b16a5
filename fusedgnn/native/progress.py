"""Tells a user who waits for the compiler what the wait is for."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SECONDS = (2.0, 30.0)  # of compiling, after which a line is written


@dataclass
class _Progress:
    kernels: int = 0
    seconds: float = 0.0
    lines: int = 0


_so_far = _Progress()


@contextmanager
def compiling() -> Iterator[None]:
    start = time.monotonic()
    yield
    _so_far.kernels += 1
    _so_far.seconds += time.monotonic() - start
    if (lines := sum(_so_far.seconds >= seconds for seconds in _SECONDS)) > _so_far.lines:
        _so_far.lines = lines
        # A warning, since that is the lowest level that shows without any set-up.
        logging.getLogger("fusedgnn").warning(
            "fusedgnn: compiled %d kernels in %.0f s so far; later runs load them from the cache",
            _so_far.kernels,
            _so_far.seconds,
        )
