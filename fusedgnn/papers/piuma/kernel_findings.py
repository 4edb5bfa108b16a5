"""Section IV: SpMM on PIUMA."""

from collections.abc import Iterator
from itertools import pairwise, product

from fusedgnn.papers.piuma.sweeps import BANDWIDTHS, CORES, DIE_CORES, EXTREME_WIDTHS, THREADS, WIDTHS, Sweeps
from fusedgnn.papers.study import Finding
from fusedgnn.papers.wording import listed, span
from fusedgnn.sim import Piuma

_LEVEL = "`dram_efficiency` and `scalar_interleave`"
_LOOP = "the loop reads the weight for every value"


def findings(sweeps: Sweeps) -> Iterator[Finding]:
    yield from _dma(sweeps)
    yield from _unrolled(sweeps)
    yield from _latency(sweeps)
    yield from _bandwidth(sweeps)


def _dma(sweeps: Sweeps) -> Iterator[Finding]:
    runs = {case: sweeps.run(*case) for case in product(WIDTHS, CORES)}
    fractions = [run.model_fraction for run in runs.values()]
    claim = "The DMA kernel reaches 80 to 90% of the bandwidth model, on 1 to 32 cores at widths 8, 64 and 256"
    yield Finding.calibrated("Fig. 5", claim, span(fractions), 0.8 <= min(fractions) <= max(fractions) <= 0.9, _LEVEL)
    claim, best = "Its best is 88% (within 2 points)", max(fractions)
    yield Finding.calibrated("VIII", claim, f"{best:.1%}", abs(best - 0.88) <= 0.02, _LEVEL)

    busy = [run.as_dict()["busy"]["dram"] for run in runs.values()]
    leads = [run.gflops / sweeps.run(*case, "unrolled").gflops for case, run in runs.items()]
    claim = "It saturates the memory (90% busy), and is the faster kernel"
    ours = f"{span(busy)} busy; {span(leads, '.1f')} times as fast"
    yield Finding.calibrated("IV-B", claim, ours, min(busy) >= 0.9 and min(leads) > 1, _LEVEL)

    leads = [runs[width, 32].gflops / sweeps.run(width, 32, parallel="vertex").gflops for width in WIDTHS]
    claim = "Sharing out edges pays for its atomic writes by a better balance than sharing out rows"
    cause = "At width 256 the threads that finish late still saturate the memory, so the two tie"
    yield Finding.tested("IV-B", claim, f"{span(leads, '.3f')} times as fast on 32 cores", min(leads) > 1, cause)


def _unrolled(sweeps: Sweeps) -> Iterator[Finding]:
    many = [sweeps.run(width, 32, "unrolled") for width in WIDTHS]
    fractions = [run.model_fraction for run in many]
    claim = "The unrolled kernel falls under 40% of the model on 32 cores"
    yield Finding.calibrated("Fig. 5", claim, span(fractions), max(fractions) < 0.4, _LOOP)

    early, late = (
        [sweeps.run(width, b, "unrolled").gflops / sweeps.run(width, a, "unrolled").gflops * a / b for width in WIDTHS]
        for a, b in ((1, 8), (8, 32))
    )
    claim = "It scales to 8 cores (80% of linear) and not beyond, at every width"
    ours = f"{span(early)} of linear to 8 cores, {span(late)} from there to 32"
    yield Finding.calibrated("Fig. 5", claim, ours, min(early) >= 0.8 > max(late), _LOOP)

    waits = [run.thread_time["non_zeros"] for run in many]
    claim = "There its threads mostly wait for non-zeros"
    yield Finding.calibrated("IV-B", claim, f"{span(waits)} of their time", min(waits) > 0.5, _LOOP)

    one, all_cores = (sweeps.run(256, cores, "unrolled").non_zero_latency_ns for cores in (1, 32))
    yield Finding.tested(
        "IV-B",
        "Those reads take 6 times as long on 32 cores as on one (5 to 7)",
        f"{all_cores / one:.1f} times: {all_cores:.0f} ns against {one:.0f}",
        5 < all_cores / one < 7,
        f"One core saturates its slice here, so its reads queue. Against an idle slice it is "
        f"{all_cores / Piuma.dram_latency_ns:.1f} times",
    )


def _latency(sweeps: Sweeps) -> Iterator[Finding]:
    kept = [sweeps.kept(*case) for case in product(EXTREME_WIDTHS, (90, 180, 360), DIE_CORES)]
    claim = "Throughput is flat (within 10%) up to a DRAM latency of 360 ns, on 2 to 8 cores at widths 8 and 256"
    yield Finding.tested("Fig. 6", claim, f"{span(kept)} of that at 45 ns", min(kept) >= 0.9)

    extreme = {f"width {width}:": sweeps.kept(width, 720) for width in EXTREME_WIDTHS}
    yield Finding.tested(
        "Fig. 7",
        "With 16 threads per pipeline even 720 ns is tolerated (within 10%)",
        listed(extreme).capitalize(),
        min(extreme.values()) >= 0.9,
        "A thread waits for an index and then a weight, so 64 threads start an edge every 23 ns, and at width 8 a "
        "slice could serve one every 13. The paper's Fig. 6 also stops its claim at 360 ns",
    )

    for width, outcome in ((8, "lost"), (256, "kept")):
        at_360, at_720 = (sweeps.kept(width, latency, threads=1) for latency in (360, 720))
        claim = f"With one thread per pipeline, the tolerance of 360 ns is {outcome} at width {width}"
        ours = f"{at_360:.0%} at 360 ns, {at_720:.0%} at 720"
        yield Finding.tested("Fig. 7", claim, ours, (at_360 >= 0.9) == (outcome == "kept"))

    lone, full = (sweeps.run(8, 8, threads=threads, dram_latency_ns=360) for threads in (1, 16))
    waiting, (idle, busy) = (
        lone.thread_time["non_zeros"],
        (run.as_dict()["busy"]["dma_engines"] for run in (lone, full)),
    )
    claim = "At width 8 that thread mostly waits for non-zeros, and leaves the DMA engine underused"
    ours = f"It waits {waiting:.0%} of its time; the engine does {idle / busy:.0%} of its work with 16"
    yield Finding.tested("IV-C", claim, ours, waiting > 0.5 and idle < busy / 2)

    narrow, wide = (
        [sweeps.run(width, 8, threads=threads, dram_latency_ns=720).gflops for threads in THREADS]
        for width in EXTREME_WIDTHS
    )
    gains = narrow[-1] / narrow[0], wide[-1] / wide[0]
    claim = "More threads tolerate more latency, above all at small widths"
    ours = f"At 720 ns, 16 threads gain {gains[0]:.1f} times at width 8 and {gains[1]:.1f} at 256"
    yield Finding.tested("Fig. 7", claim, ours, all(a < b for a, b in pairwise(narrow)) and gains[0] > gains[1] >= 1)


def _bandwidth(sweeps: Sweeps) -> Iterator[Finding]:
    linear = [
        sweeps.at_bandwidth(width, cores, factor).gflops / sweeps.run(width, cores).gflops / factor
        for width, cores, factor in product(EXTREME_WIDTHS, DIE_CORES, BANDWIDTHS)
    ]
    claim = "Throughput is linear in a slice's bandwidth (within 10%, from a quarter to four times), on 2 to 8 cores"
    holds = all(abs(each - 1) <= 0.1 for each in linear)
    yield Finding.calibrated(
        "Fig. 6", claim, f"{span(linear)} of linear", holds, "the DMA engine's rate, for four times"
    )

    pairs = [(sweeps.run(width, 32), sweeps.run(width, 32, port_gbps=10 * Piuma.port_gbps)) for width in EXTREME_WIDTHS]
    gain = max(fast.gflops / plain.gflops - 1 for plain, fast in pairs)
    busy = max(plain.as_dict()["busy"]["links"] for plain, _ in pairs)
    claim = "Memory limits SpMM, and the network does not (ten times its bandwidth gains under 5%)"
    yield Finding.tested("IV-D", claim, f"{gain:+.1%} on 32 cores; links are {busy:.0%} busy", gain < 0.05)
