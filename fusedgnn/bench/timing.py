"""Time rivals side by side."""

import gc
import time
from collections.abc import Mapping

from fusedgnn.bench.case import Step

_MAX_ROUNDS = 200


def interleave(steps: Mapping[str, Step], budget: float, repeats: int) -> dict[str, list[float]]:
    """The seconds of each call, in rounds of one call each, so that a drifting machine treats all alike."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order = list(steps)
    collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = time.perf_counter() + budget
        for done in range(max(_MAX_ROUNDS, repeats)):
            if done >= repeats and time.perf_counter() >= deadline:
                break
            for name in order:
                start = time.perf_counter()
                steps[name]()
                samples[name].append(time.perf_counter() - start)
            order[1:] = order[:0:-1]  # varies whose leavings each finds in the caches; none runs twice in a row
    finally:
        if collecting:
            gc.enable()
    return samples
