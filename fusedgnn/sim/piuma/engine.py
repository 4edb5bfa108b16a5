"""Run a script on the event simulator of `csrc/runtime/piuma.c`, in full or on a sample."""

from itertools import accumulate
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from fusedgnn.graph.layout import pointer
from fusedgnn.native import ffi, runtime
from fusedgnn.sim.devices import Piuma
from fusedgnn.sim.piuma.scripts import Script

_EVENTS_PER_CALL = 1 << 22  # Ctrl-C is seen between calls
_LEAST_SHARE = 16  # items of a sample per thread; fewer never reach a steady state
_LEAST_RATE = 0.01  # bytes per cycle; the calendar steps through idle time


class Rows(NamedTuple):
    offsets: np.ndarray
    neighbours: np.ndarray | None


def machine_of(device: Piuma) -> dict[str, float]:
    """The fields of an `fg_piuma_machine`."""
    clock = device.clock_ghz
    rates = {
        "dram_gbps x dram_efficiency": device.dram_gbps * device.dram_efficiency / clock,
        "ports x port_gbps": device.ports * device.port_gbps / clock,
        "dma_bytes_per_cycle": device.dma_bytes_per_cycle,
    }
    for name, rate in rates.items():
        if rate < _LEAST_RATE:
            raise ValueError(f"{name} gives {rate:.3g} bytes per cycle; the simulator needs at least {_LEAST_RATE}")
    as_they_are = ["cores", "pipelines", "threads", "instruction_cycles", "line_fills", "die_cores"]
    as_they_are += ["word_bytes", "line_bytes", "dma_queue", "dma_window", "atomic_passes"]
    return {
        **{name: getattr(device, name) for name in as_they_are},
        **dict(zip(("dram_rate", "link_rate", "dma_rate"), rates.values(), strict=True)),
        "mesh_columns": isqrt(device.die_cores),
        "hyperx_dies": max(device.ports, 2),
        "hop_cycles": round(device.hop_ns * clock),
        "link_cycles": round(device.link_ns * clock),
        "dram_latency": device.dram_latency_ns * clock,
        "dma_setup": device.dma_setup_cycles,
    }


def counter_type() -> np.dtype[Any]:
    """An `fg_piuma_counters`, all of whose fields are doubles."""
    fields = ffi().typeof("fg_piuma_counters").fields
    return np.dtype(
        [(name, float, (field.type.length,) if field.type.kind == "array" else ()) for name, field in fields]
    )


def run_script(
    device: Piuma, script: Script, rows: Rows, edge_parallel: bool, sample: int | None, scale: float = 1.0
) -> tuple[np.ndarray, bool]:
    """The counters of one launch, as a vector of doubles, and whether they were extrapolated.

    A sample is the start of every thread's share. A second run of half its length shows what further edges cost,
    apart from starting and draining. `scale` extrapolates beyond the graph's own size.
    """
    starts = np.concatenate([[0], np.cumsum(np.maximum(np.diff(rows.offsets), 1))])
    threads, items = device.cores * device.pipelines * device.threads, int(starts[-1])
    cuts = np.arange(threads + 1)
    bounds = cuts * items // threads if edge_parallel else starts[cuts * (len(starts) - 1) // threads]

    def run(taken: int) -> np.ndarray:
        shares = np.diff(bounds if taken == items else (bounds * (taken / items)).astype(np.int64))
        return _run(device, script, rows, starts, bounds[:-1], np.minimum(bounds[:-1] + shares, bounds[1:]))

    taken = items if sample is None else max(sample, _LEAST_SHARE * threads)
    if (scale == 1 and 1.5 * taken >= items) or not items:
        return run(items), False
    taken = min(taken, items)
    longer, shorter = run(taken), run(taken // 2)
    return np.maximum(longer + (longer - shorter) * (scale * items - taken) / (taken - taken // 2), 0), True


def _run(
    device: Piuma, script: Script, rows: Rows, starts: np.ndarray, first: np.ndarray, last: np.ndarray
) -> np.ndarray:
    c, library = ffi(), runtime()
    steps = c.new("fg_piuma_step[]", [tuple(map(int, step)) for part in script for step in part])
    parts = c.new("int64_t[]", [0, *accumulate(map(len, script))])
    arrays = map(pointer, (rows.offsets, starts, first, last))
    launch = c.new("fg_piuma_launch *", (*arrays, parts, pointer(rows.neighbours), steps, len(starts) - 1))
    simulation = library.fg_piuma_create(c.new("fg_piuma_machine *", machine_of(device)), launch)
    if not simulation:
        raise MemoryError(f"not enough memory to simulate {device.cores} cores")
    counters = np.zeros(c.sizeof("fg_piuma_counters") // 8)
    try:
        while not library.fg_piuma_advance(simulation, _EVENTS_PER_CALL, pointer(counters)):
            pass
    finally:
        library.fg_piuma_destroy(simulation)
    return counters
