"""Time rivals side by side."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping

Calls = Mapping[str, Callable[[], object]]
_MAX_ROUNDS = 200


def interleave(steps: Calls, budget: float, repeats: int, patience: float = math.inf) -> dict[str, list[float]]:
    """The seconds of each call, in rounds of one call each, so that a drifting machine treats all alike.

    Any rival but the first drops out once its calls have taken `patience` seconds, and leaves the budget to the rest.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order = list(steps)
    collecting = gc.isenabled()
    gc.disable()
    try:
        for done in range(max(_MAX_ROUNDS, repeats)):
            if done >= repeats and sum(sum(samples[name]) for name in order) >= budget:
                break
            for name in order:
                start = time.perf_counter()
                steps[name]()
                samples[name].append(time.perf_counter() - start)
            # Reversed, to vary whose leavings each finds in the caches; none runs twice in a row.
            order[1:] = [name for name in order[:0:-1] if sum(samples[name]) < patience]
    finally:
        if collecting:
            gc.enable()
    return samples


def medians(steps: Calls, budget: float, repeats: int, patience: float = math.inf) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in interleave(steps, budget, repeats, patience).items()}
