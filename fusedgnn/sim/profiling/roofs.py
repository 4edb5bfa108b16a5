"""This machine's rates, measured with the SIMD layer and the compiler flags that the kernels use."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import torch

from fusedgnn import native
from fusedgnn.backends.memory import empty
from fusedgnn.sim.devices import Processor, parameter

_PRELUDE = """
#define FG_REAL_BITS 32
#include "call.h"
#include "simd/simd.h"
/* Enough independent chains to fill two FMA units of latency 4 to 6. */
enum { CHAINS = 12 };
#define EACH_CHAIN FG_UNROLL for (int c = 0; c < CHAINS; c++)

int FG_KERNEL(const fg_call *call)
{
    const real *const input = call->buffers[0];
    real *const output = call->buffers[1];
    const int64_t rounds = call->extents[0], laps = call->extents[1];
#pragma omp parallel for num_threads(call->threads)
    for (int thread = 0; thread < call->threads; thread++) {
        vec chain[CHAINS];
        EACH_CHAIN chain[c] = vload_real(input + c * LANES);
        for (int64_t lap = 0; lap < laps; lap++) {
            %s
        }
        EACH_CHAIN vstore_real(output + (thread * CHAINS + c) * LANES, chain[c]);
    }
    return 0;
}
"""
_READ = """const real *next = input + thread * rounds * CHAINS * LANES;
            for (int64_t i = 0; i < rounds; i++, next += CHAINS * LANES)
                EACH_CHAIN chain[c] += vload_real(next + c * LANES);"""
_FMA = """const vec one = vload_real(input);
            for (int64_t i = 0; i < rounds; i++)
                EACH_CHAIN chain[c] = vfma(one, one, chain[c]);"""
_GATHER = """const int32_t *next = (const int32_t *)call->buffers[2] + thread * rounds * CHAINS;
            for (int64_t i = 0; i < rounds; i++, next += CHAINS)
                EACH_CHAIN chain[c] += vload_real(input + next[c] * (int64_t)(64 / sizeof(real)));"""
LINE_BYTES = 64
_CHAINS = 12
_GATHER_ROUNDS = 1 << 18  # of all threads together
_FMA_ROUNDS = 1 << 22
_MOST_ROUNDS = 1 << 23  # float32 counts further, but not much
_MIN_READ_BYTES = 1 << 28
_TRIALS = 7
#: glibc recycles smaller blocks. Larger ones come from the system, which clears each page when it is first touched.
FRESH_BYTES = 32 << 20


@dataclass(frozen=True, kw_only=True)
class Host(Processor):
    """A CPU with caches. `Host.measure()` gives this machine; the defaults describe none."""

    name: ClassVar[str] = "host"
    memory_gbps: float = parameter(40.0, "GB/s", "assumed", "Reading DRAM")
    gflops: float = parameter(400.0, "GFLOP/s", "assumed", "Peak float32 rate")
    memory_gb: float = parameter(16.0, "GB", "assumed", "DRAM capacity")
    l2_mb: float = parameter(1.0, "MB", "assumed", "The L2 cache that one core sees")
    l2_gbps: float = parameter(300.0, "GB/s", "assumed", "Reading L2, all threads together")
    l3_mb: float = parameter(32.0, "MB", "assumed", "The L3 cache that one core sees")
    l3_gbps: float = parameter(150.0, "GB/s", "assumed", "Reading L3, all threads together")
    l2_gather_ns: float = parameter(0.3, "ns", "assumed", "Between random lines from L2, all threads together")
    l3_gather_ns: float = parameter(0.8, "ns", "assumed", "The same from L3")
    memory_gather_ns: float = parameter(3.0, "ns", "assumed", "The same from DRAM")
    huge_page_gbps: float = parameter(20.0, "GB/s", "assumed", "Writing new memory on huge pages, as our kernels do")
    page_gbps: float = parameter(4.0, "GB/s", "assumed", "Writing new memory as torch allocates it")

    @staticmethod
    def measure() -> "Host":
        """This machine at torch's number of threads. It takes a second or two, once, and needs a C compiler."""
        return _measured(torch.get_num_threads())


@cache
def _measured(threads: int) -> Host:
    caches, roofs = native.machine(), limits(threads)
    values = 2 * FRESH_BYTES // 4
    return Host(
        memory_gbps=roofs["bytes_per_second"] / 1e9,
        gflops=roofs["flops_per_second"] / 1e9,
        memory_gb=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9,
        l2_mb=caches.l2 / 1e6,
        l2_gbps=_read_rate(threads * caches.l2 // 2, threads) / 1e9,
        l3_mb=caches.l3 / 1e6,
        l3_gbps=_read_rate(caches.l3 // 2, threads) / 1e9,
        l2_gather_ns=_gather_ns(caches.l2 // 2, threads),
        l3_gather_ns=_gather_ns(caches.l3 // 2, threads),
        memory_gather_ns=_gather_ns(_beyond_caches(), threads),
        huge_page_gbps=4e-9 * values / _best_seconds(lambda: empty([values], torch.float32).fill_(1)),
        page_gbps=4e-9 * values / _best_seconds(lambda: torch.ones(values, dtype=torch.float32, device="cpu")),
    )


def limits(threads: int) -> dict[str, float]:
    """Bytes per second read from memory, and float32 operations per second from registers."""
    lanes = _round_bytes(threads) // 4
    seconds = _loop_seconds(_FMA, empty([lanes], torch.float32).fill_(1), _FMA_ROUNDS, 1, threads)
    return {
        "threads": threads,
        "bytes_per_second": _read_rate(_beyond_caches(), threads),
        "flops_per_second": 2 * lanes * _FMA_ROUNDS / seconds,
    }


def _beyond_caches() -> int:
    return max(_MIN_READ_BYTES, 8 * native.machine().l3)


def _round_bytes(threads: int) -> int:
    return threads * _CHAINS * native.current_target().vector_bytes


def _read_rate(size: int, threads: int) -> float:
    """Bytes per second, reading a buffer of about this size over and over."""
    rounds = min(max(size // _round_bytes(threads), 1), _MOST_ROUNDS)
    ones = empty([rounds * _round_bytes(threads) // 4], torch.float32).fill_(1)
    laps = max(_MIN_READ_BYTES // ones.nbytes, 1)
    return laps * ones.nbytes / _loop_seconds(_READ, ones, rounds, laps, threads)


def _gather_ns(size: int, threads: int) -> float:
    """The time per cache line, when independent loads pick lines of a shared table at random."""
    ones, rounds = empty([size // 4], torch.float32).fill_(1), max(_GATHER_ROUNDS // threads, 1)
    lines = np.random.default_rng(0).integers(size // LINE_BYTES, size=threads * rounds * _CHAINS, dtype=np.int32)
    return 1e9 * _loop_seconds(_GATHER, ones, rounds, 1, threads, torch.from_numpy(lines)) / len(lines)


def _loop_seconds(loop: str, ones: torch.Tensor, rounds: int, laps: int, threads: int, *more: torch.Tensor) -> float:
    """Every loop adds 1 to every lane in each round, which shows that all the work was done."""
    ffi, kernel = native.ffi(), native.load_kernel(_PRELUDE % loop, native.current_target())
    output = empty([_round_bytes(threads) // 4], torch.float32).zero_()
    buffers = ffi.new("void *[]", [ffi.cast("void *", tensor.data_ptr()) for tensor in (ones, output, *more)])
    extents = ffi.new("int64_t[]", [rounds, laps])
    call = ffi.new("fg_call *", {"buffers": buffers, "extents": extents, "threads": native.usable_threads(threads)})
    seconds = _best_seconds(lambda: kernel.function(call))
    if not bool((output == rounds * laps + 1).all()):
        raise ValueError("the loops that measure the machine's limits gave a wrong sum")
    return seconds


def _best_seconds(run: Callable[[], object]) -> float:
    samples = []
    for _ in range(_TRIALS):
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return min(samples)
