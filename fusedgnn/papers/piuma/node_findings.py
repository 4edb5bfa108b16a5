"""Section V: PIUMA against the Xeon and the A100."""

from collections.abc import Iterator
from itertools import pairwise, product

from fusedgnn.bench.tables import table
from fusedgnn.papers.piuma.inference import HIDDEN, NODE, ON_GPU, POWER, Inference, share
from fusedgnn.papers.piuma.machines import XEON_CORES, xeon
from fusedgnn.papers.piuma.sweeps import CORES, WIDTHS, Sweeps
from fusedgnn.papers.study import Finding
from fusedgnn.papers.wording import listed, span
from fusedgnn.sim import OGB_GRAPHS, Piuma

_ENDS = NARROW, WIDE = HIDDEN[0], HIDDEN[-1]


def findings(sweeps: Sweeps, inference: Inference) -> Iterator[Finding]:
    yield from _scaling(sweeps)
    yield from _speedups(inference)
    yield from _spmm(inference)
    yield from _shares(inference)


def xeon_gflops(sweeps: Sweeps, cores: int) -> float:
    return sweeps.shape.traffic(WIDE).flops / xeon(cores).spmm_seconds(sweeps.shape, WIDE) / 1e9


def _scaling(sweeps: Sweeps) -> Iterator[Finding]:
    crossing = next(n for n in range(1, XEON_CORES + 1) if Piuma(cores=n).bandwidth > xeon(n).bandwidth)
    claim = "PIUMA's bandwidth passes the Xeon's at about 16 cores"
    yield Finding.calibrated("Fig. 8", claim, f"At {crossing}", 14 <= crossing <= 18, "a Xeon core's bandwidth")
    reason = "Needs that machine: hyper-threads and its atomics are not modelled"
    yield Finding.untestable("Fig. 8", "The Xeon's bandwidth falls beyond 80 threads", reason)
    yield Finding.untestable("V-A", "On the Xeon, sharing out edges is slower than sharing out rows", reason)
    claim = "On both, SpMM scales as the bandwidth does"
    yield Finding.untestable("Fig. 8", claim, "The Xeon's model assumes it. For PIUMA it repeats Fig. 5")

    ratios = {f"{n} cores:": sweeps.run(WIDE, n).gflops / xeon_gflops(sweeps, n) for n in (16, CORES[-1], 64)}
    claim = "Yet on 16 cores PIUMA's SpMM is slightly slower than the Xeon's (by under 25%), which has caches"
    ours, holds = f"PIUMA over Xeon, {listed(ratios, '.2f')}", 0.75 < ratios["16 cores:"] < 1
    yield Finding.calibrated("Fig. 8", claim, ours, holds, "it follows from the crossing and from Fig. 5's level")

    waits = {f"width {width}:": sweeps.run(width, 16).thread_time["non_zeros"] for width in WIDTHS}
    claim = "The share of time in reading non-zeros falls with width, on 16 cores"
    holds = all(a > b for a, b in pairwise(waits.values()))
    yield Finding.calibrated("Fig. 8", claim, listed(waits).capitalize(), holds, "`dma_window` counts lines")

    one, two = (sweeps.run(WIDE, nodes * NODE.cores).gflops for nodes in (1, 2))
    claim = "SpMM scales perfectly with nodes (within 10%)"
    yield Finding.tested("V-A", claim, f"{two / one:.2f} times as fast on two", two / one >= 1.8)


def _speedups(inference: Inference) -> Iterator[Finding]:
    piuma, gpu = inference.piuma_speedup, inference.a100_speedup
    cases = list(product(OGB_GRAPHS, HIDDEN))
    speedups, in_float32 = [piuma(*case) for case in cases], [piuma(name, WIDE, 4) for name in OGB_GRAPHS]
    behind = {f"{name} at {width}:": piuma(name, width) for name, width in cases if piuma(name, width) <= 1}
    ours = f"{span(speedups, '.2f')} times as fast" + f"; behind on {listed(behind, '.2f')}" * bool(behind)
    ours += f". In float32 at width 256 it is behind on {sum(each <= 1 for each in in_float32)} of 9 graphs"
    cause = (
        f"On sparse graphs dense products decide, at {NODE.flops / 1e12:.1f} TFLOP/s against the Xeon's "
        f"{xeon().flops / 1e12:.1f}. The Xeon here is near its hardware's limits, where the paper timed PyG; "
        f"the claim holds if that is {1 / min(speedups) - 1:.0%} slower"
    )
    yield Finding.tested("Fig. 9", "A PIUMA node beats the Xeon on every graph at every width", ours, not behind, cause)

    others = [name for name in OGB_GRAPHS if piuma(name, WIDE) >= piuma(name, NARROW)]
    ours = "On every graph" + f" but {', '.join(others)}" * bool(others)
    cause = "proteins' narrow features fit the Xeon's caches, and its wide ones do not"
    yield Finding.tested("Fig. 9", "Its lead shrinks from width 8 to 256", ours, not others, cause)
    count = sum(gpu(name, WIDE) > gpu(name, NARROW) for name in ON_GPU)
    claim = "The A100's speed-up grows from width 8 to 256"
    yield Finding.tested("Fig. 9", claim, f"On {count} of {len(ON_GPU)} graphs", count == len(ON_GPU))

    loses, wins = sum(gpu(name, NARROW) < 1 for name in ON_GPU), sum(gpu(name, WIDE) > 1 for name in ON_GPU)
    claim = "The A100 loses to the Xeon when narrow, and wins when wide (each on most graphs)"
    ours = f"Of {len(ON_GPU)}, it loses {loses} at width 8 and wins {wins} at 256"
    yield Finding.tested("Fig. 9", claim, ours, 2 * min(loses, wins) > len(ON_GPU))

    ratios = [piuma(name, WIDE) / gpu(name, WIDE) for name in ON_GPU]
    claim = "At width 256 the A100 and PIUMA are similar (within a factor of 2)"
    yield Finding.tested(
        "V-B", claim, f"PIUMA over A100: {span(ratios, '.2f')}", 0.5 <= min(ratios) <= max(ratios) <= 2
    )

    gains = {name: piuma(name, WIDE) for name in ("proteins", "products", "arxiv", "collab")}
    holds = min(gains["proteins"], gains["products"]) > max(gains["arxiv"], gains["collab"])
    claim = "proteins and products gain more from PIUMA than arxiv and collab"
    yield Finding.tested("III-B", claim, f"At width 256: {listed(gains, '.2f')}", holds)


def _spmm(inference: Inference) -> Iterator[Finding]:
    def leads(*names: str) -> tuple[str, float, float]:
        found = [inference.spmm_lead(name, width) for name in names for width in HIDDEN]
        return f"PIUMA over A100: {span(found, '.2f')}", min(found), max(found)

    ours, least, most = leads("products")
    claim = "On products, SpMM is about as fast on PIUMA as on the A100 (within a factor of 2)"
    yield Finding.calibrated("Fig. 9", claim, ours, 0.5 <= least <= most <= 2, "`dram_gbps`")
    ours, _, most = leads("ddi", "proteins")
    lead = inference.spmm_lead
    by_more = all(lead(name, width) < lead("products", width) for name, width in product(("ddi", "proteins"), HIDDEN))
    claim = "On ddi and proteins, the A100's SpMM is faster (and by more than on products)"
    yield Finding.tested("Fig. 9", claim, ours, most < 1 and by_more)
    ours, least, _ = leads(*POWER)
    claim = "On the RMAT graphs power-16 and power-22, PIUMA's is much faster (1.5 times)"
    cause = (
        "The A100's model balances its work perfectly and finds the hubs in L2, so a skewed graph only helps it. "
        "Without reuse PIUMA cannot beat it by much, since their bandwidths are assumed alike"
    )
    yield Finding.tested("Fig. 9", claim, ours, least >= 1.5, cause)


def _shares(inference: Inference) -> Iterator[Finding]:
    def dense(width: int, *names: str) -> dict[str, float]:
        return {name: share(inference.on_piuma(name, width), "dense") for name in names}

    shares = dense(WIDE, "arxiv", "collab", "mag", "citation2", "papers")
    claim = "At width 256, dense products take over 75% of PIUMA's time on arxiv, collab, mag, citation2 and papers"
    yield Finding.calibrated("Fig. 10", claim, listed(shares), min(shares.values()) > 0.75, "`core_gflops`")
    shares = dense(WIDE, "ppa", "products")
    holds = all(0.5 <= each <= 0.6 for each in shares.values())
    yield Finding.calibrated(
        "Fig. 10", "They take 50 to 60% on ppa and products", listed(shares), holds, "`core_gflops`"
    )
    narrow, wide = (dense(width, *OGB_GRAPHS) for width in _ENDS)
    count = sum(wide[name] > narrow[name] for name in OGB_GRAPHS)
    claim = "Width shifts PIUMA's time from SpMM to dense products"
    yield Finding.tested("Fig. 10", claim, f"On {count} of 9 graphs", count == len(OGB_GRAPHS))


def speed_table(inference: Inference) -> str:
    def row(name: str) -> list[str]:
        on_gpu = [f"{inference.a100_speedup(name, width):.2f}" if name in ON_GPU else "" for width in _ENDS]
        cells = [f"{inference.piuma_speedup(name, width):.2f}" for width in _ENDS]
        return [name, *cells, f"{inference.piuma_speedup(name, WIDE, 4):.2f}", *on_gpu]

    titles = ("Graph", "PIUMA over Xeon, 8", "256", "256, float32", "A100 over Xeon, 8", "256")
    return table(titles, map(row, OGB_GRAPHS))
