"""The two roofs of this machine, measured with the SIMD layer and the compiler flags that the kernels use."""

import time

import torch

from fusedgnn import native
from fusedgnn.backends.memory import empty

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
    const int64_t rounds = call->extents[0];
#pragma omp parallel for num_threads(call->threads)
    for (int thread = 0; thread < call->threads; thread++) {
        vec chain[CHAINS];
        EACH_CHAIN chain[c] = vload_real(input + c * LANES);
        %s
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
_CHAINS = 12
_FMA_ROUNDS = 1 << 22
_MIN_READ_BYTES = 1 << 28
_TRIALS = 7


def _best_seconds(loop: str, ones: torch.Tensor, rounds: int, threads: int) -> float:
    """Both loops add 1 to every lane in each round, which shows that all the work was done."""
    target, ffi = native.current_target(), native.ffi()
    kernel = native.load_kernel(_PRELUDE % loop, target)
    output = torch.zeros(threads * _CHAINS * target.vector_bytes // 4)
    buffers = ffi.new("void *[]", [ffi.cast("void *", tensor.data_ptr()) for tensor in (ones, output)])
    extents = ffi.new("int64_t[]", [rounds])
    call = ffi.new("fg_call *", {"buffers": buffers, "extents": extents, "threads": native.usable_threads(threads)})
    samples = []
    for _ in range(_TRIALS):
        start = time.perf_counter()
        kernel.function(call)
        samples.append(time.perf_counter() - start)
    if not bool((output == rounds + 1).all()):
        raise ValueError("the loops that measure the machine's limits gave a wrong sum")
    return min(samples)


def limits(threads: int) -> dict[str, float]:
    """Bytes per second read from memory, and float32 operations per second from registers."""
    round_bytes = threads * _CHAINS * native.current_target().vector_bytes
    rounds = min(max(_MIN_READ_BYTES, 8 * native.machine().l3) // round_bytes, 1 << 23)
    ones = empty([rounds * round_bytes // 4], torch.float32).fill_(1)
    return {
        "threads": threads,
        "bytes_per_second": ones.nbytes / _best_seconds(_READ, ones, rounds, threads),
        "flops_per_second": 2 * (round_bytes // 4) * _FMA_ROUNDS / _best_seconds(_FMA, ones, _FMA_ROUNDS, threads),
    }
