"""Section IV: SpMM on PIUMA."""

from collections.abc import Iterator
from itertools import pairwise, product

from fusedgnn.papers.piuma.sweeps import BANDWIDTHS, CORES, DIE_CORES, EXTREME_WIDTHS, THREADS, WIDTHS, Sweeps
from fusedgnn.papers.study import Finding
from fusedgnn.papers.wording import listed, span
from fusedgnn.sim import Piuma


def fitted(sweeps: Sweeps) -> Iterator[Finding]:
    """The figures that numbers were fitted on."""
    runs = {case: sweeps.run(*case) for case in product(WIDTHS, CORES)}
    fractions, level = [run.model_fraction for run in runs.values()], "`dram_efficiency`, `scalar_interleave`"
    claim, rule = "The DMA kernel nears the bandwidth model", "80 to 90% on 1 to 32 cores, and at best 86% or more"
    holds = min(fractions) >= 0.8 and 0.86 <= max(fractions) <= 0.9
    yield Finding.calibrated("Fig. 5", claim, span(fractions), holds, level, rule=rule)

    busy = [run.as_dict()["busy"]["dram"] for run in runs.values()]
    leads = [run.gflops / sweeps.run(*case, "unrolled").gflops for case, run in runs.items()]
    claim, rule = "It saturates the memory, and beats the unrolled kernel", "90% busy; always faster"
    ours, holds = f"{span(busy)}; {span(leads, '.1f')} times", min(busy) >= 0.9 and min(leads) > 1
    yield Finding.calibrated("IV-B", claim, ours, holds, "`dram_efficiency`, `line_fills`", rule=rule)

    fractions = [sweeps.run(width, 32, "unrolled").model_fraction for width in WIDTHS]
    claim, rule = "The unrolled kernel falls far below the model", "Under 40% on 32 cores"
    yield Finding.calibrated("Fig. 5", claim, span(fractions), max(fractions) < 0.4, "`line_fills`", rule=rule)

    linear = [
        sweeps.at_bandwidth(width, cores, factor).gflops / sweeps.run(width, cores).gflops / factor
        for width, cores, factor in product(EXTREME_WIDTHS, DIE_CORES, BANDWIDTHS)
    ]
    claim, rule = "Throughput is linear in bandwidth", "Within 10%, from a quarter to four times"
    holds = all(abs(each - 1) <= 0.1 for each in linear)
    yield Finding.calibrated("Fig. 6", claim, span(linear), holds, "`dma_bytes_per_cycle`", rule=rule)


def kernels(sweeps: Sweeps) -> Iterator[Finding]:
    leads = [sweeps.run(width, 32).gflops / sweeps.run(width, 32, parallel="vertex").gflops for width in WIDTHS]
    claim, rule = "Sharing out edges beats sharing out rows", "At every width, on 32 cores"
    cause = "At width 256 late threads still saturate the memory"
    yield Finding.tested("IV-B", claim, f"{span(leads, '.3f')} times", min(leads) > 1, cause, rule=rule)

    early, late = (
        [sweeps.run(width, b, "unrolled").gflops / sweeps.run(width, a, "unrolled").gflops * a / b for width in WIDTHS]
        for a, b in ((1, 8), (8, 32))
    )
    claim, rule = "The unrolled kernel scales to 8 cores, and not on to 32", "Over, then under, 80% of linear"
    yield Finding.tested("Fig. 5", claim, f"{span(early)}, then {span(late)}", min(early) >= 0.8 > max(late), rule=rule)

    waits = [sweeps.run(width, 32, "unrolled").thread_time["non_zeros"] for width in WIDTHS]
    claim, rule = "There its threads wait for non-zeros", "Over half their time"
    cause = "An edge has 2 such reads, and up to 32 of features"
    yield Finding.tested("IV-B", claim, span(waits), min(waits) > 0.5, cause, rule=rule)

    one, many = (sweeps.run(256, cores, "unrolled").non_zero_latency_ns for cores in (1, 32))
    claim, ours = "Those reads take 6 times as long as on one core", f"{many / one:.1f} times"
    yield Finding.tested("IV-B", claim, ours, 5 < many / one < 7, "One core's reads queue", rule="5 to 7 times")

    pairs = [(sweeps.run(width, 32), sweeps.run(width, 32, port_gbps=10 * Piuma.port_gbps)) for width in EXTREME_WIDTHS]
    gain = max(fast.gflops / plain.gflops - 1 for plain, fast in pairs)
    claim, rule = "The network does not limit SpMM", "Ten times its bandwidth gains under 5%"
    yield Finding.tested("IV-D", claim, f"{gain:+.1%}", gain < 0.05, rule=rule)

    one, two = (sweeps.run(256, nodes * Piuma.cores).gflops for nodes in (1, 2))
    claim, rule = "SpMM scales with nodes", "1.8 times as fast on two"
    yield Finding.tested("V-A", claim, f"{two / one:.2f} times", two / one >= 1.8, rule=rule)


def latency(sweeps: Sweeps) -> Iterator[Finding]:
    kept = [sweeps.kept(*case) for case in product(EXTREME_WIDTHS, (90, 180, 360), DIE_CORES)]
    claim, rule = "A DRAM latency of 360 ns is tolerated", "90% of the throughput at 45 ns"
    yield Finding.tested("Fig. 6", claim, span(kept), min(kept) >= 0.9, rule=rule)

    extreme = {f"width {width}:": sweeps.kept(width, 720) for width in EXTREME_WIDTHS}
    cause, holds = "A thread waits for an index, then a weight", min(extreme.values()) >= 0.9
    yield Finding.tested("Fig. 7", "So is 720 ns", listed(extreme), holds, cause, rule="90%")

    for width, outcome, rule in ((8, "loses", "Under 90% at 360 ns"), (256, "keeps", "90% at 360 ns")):
        claim, left = f"One thread per pipeline {outcome} that at width {width}", sweeps.kept(width, 360, threads=1)
        yield Finding.tested("Fig. 7", claim, f"{left:.0%}", (left >= 0.9) == (outcome == "keeps"), rule=rule)

    lone, full = (sweeps.run(8, 8, threads=threads, dram_latency_ns=360) for threads in (1, 16))
    idle, busy = (run.as_dict()["busy"]["dma_engines"] for run in (lone, full))
    waiting, claim = lone.thread_time["non_zeros"], "At width 8 it waits for non-zeros, and starves the DMA engine"
    rule, holds = "Over half its time; under half the work of 16", waiting > 0.5 and idle < busy / 2
    yield Finding.tested("IV-C", claim, f"{waiting:.0%}; {idle / busy:.0%}", holds, rule=rule)

    narrow, wide = (
        [sweeps.run(width, 8, threads=threads, dram_latency_ns=720).gflops for threads in THREADS]
        for width in EXTREME_WIDTHS
    )
    gains = narrow[-1] / narrow[0], wide[-1] / wide[0]
    claim, rule = "Threads hide latency, above all when narrow", "At 720 ns, width 8 gains at each doubling, and most"
    holds = all(a < b for a, b in pairwise(narrow)) and gains[0] > gains[1] >= 1
    yield Finding.tested("Fig. 7", claim, f"{gains[0]:.1f} times, against {gains[1]:.1f}", holds, rule=rule)
