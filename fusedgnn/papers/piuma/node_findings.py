"""Section V: PIUMA against the Xeon and the A100."""

from collections.abc import Iterator
from itertools import pairwise, product

from fusedgnn.bench.tables import table
from fusedgnn.papers.piuma.inference import HIDDEN, ON_GPU, POWER, Inference, share
from fusedgnn.papers.piuma.machines import XEON_CORES, xeon
from fusedgnn.papers.piuma.sweeps import WIDTHS, Sweeps
from fusedgnn.papers.study import Finding
from fusedgnn.papers.wording import listed, span
from fusedgnn.sim import OGB_GRAPHS, Piuma

_ENDS = NARROW, WIDE = HIDDEN[0], HIDDEN[-1]


def xeon_gflops(sweeps: Sweeps, cores: int) -> float:
    return sweeps.shape.traffic(WIDE).flops / xeon(cores).spmm_seconds(sweeps.shape, WIDE) / 1e9


def fitted(sweeps: Sweeps, inference: Inference) -> Iterator[Finding]:
    """The figures that numbers were fitted on, and those that follow from them."""
    crossing = next(n for n in range(1, XEON_CORES + 1) if Piuma(cores=n).bandwidth > xeon(n).bandwidth)
    claim, core = "PIUMA's bandwidth passes the Xeon's at 16 cores", "a Xeon core's bandwidth"
    yield Finding.calibrated("Fig. 8", claim, str(crossing), 14 <= crossing <= 18, core, rule="14 to 18")
    claim, ratio = "Yet its SpMM is slightly slower there", sweeps.run(WIDE, 16).gflops / xeon_gflops(sweeps, 16)
    yield Finding.calibrated("Fig. 8", claim, f"{ratio:.2f}", 0.75 < ratio < 1, core, rule="0.75 to 1")

    waits = [sweeps.run(width, 16).thread_time["non_zeros"] for width in WIDTHS]
    claim, holds = "The share of non-zero reads falls with width", all(a > b for a, b in pairwise(waits))
    ours = ", ".join(f"{each:.0%}" for each in waits)
    yield Finding.calibrated("Fig. 8", claim, ours, holds, "`dma_window`", rule="Over 8, 64 and 256")

    leads = [inference.spmm_lead("products", width) for width in HIDDEN]
    claim, holds = "On products, SpMM is as fast as on the A100", 0.5 <= min(leads) <= max(leads) <= 2
    yield Finding.calibrated("Fig. 9", claim, span(leads, ".2f"), holds, "`dram_gbps`", rule="0.5 to 2")

    shares = _dense(inference, WIDE, "arxiv", "collab", "mag", "citation2", "papers")
    claim, holds = "Dense products dominate PIUMA's time on sparse graphs", min(shares.values()) > 0.75
    yield Finding.calibrated("Fig. 10", claim, listed(shares), holds, "`core_gflops`", rule="Over 75% at width 256")
    narrow, wide = (_dense(inference, width, *OGB_GRAPHS) for width in _ENDS)
    claim, ours = "Their share grows with width", f"On {sum(wide[name] > narrow[name] for name in wide)} of 9 graphs"
    yield Finding.by_construction("Fig. 10", claim, ours, "Their work is quadratic in it")
    claim = "On both CPU and PIUMA, SpMM scales as the bandwidth does"
    yield Finding.by_construction("Fig. 8", claim, "", "The Xeon's model assumes it")
    for claim in ("The Xeon's bandwidth falls beyond 80 threads", "On the Xeon, sharing out rows is faster"):
        yield Finding.untestable("V-A", claim, "Needs that machine")


def _dense(inference: Inference, width: int, *names: str) -> dict[str, float]:
    return {name: share(inference.on_piuma(name, width), "dense") for name in names}


def comparisons(inference: Inference) -> Iterator[Finding]:
    piuma, lead = inference.piuma_speedup, inference.spmm_lead
    speedups = [piuma(*case) for case in product(OGB_GRAPHS, HIDDEN)]
    claim, rule = "A PIUMA node beats the Xeon", "On every graph at every width"
    cause = "The Xeon's model is near its hardware's limits"
    yield Finding.tested("Fig. 9", claim, span(speedups, ".2f"), min(speedups) > 1, cause, rule=rule)

    others = [name for name in OGB_GRAPHS if piuma(name, WIDE) >= piuma(name, NARROW)]
    claim, ours = "Its lead shrinks from width 8 to 256", f"Not on {', '.join(others)}" if others else "On all 9"
    cause = "The Xeon's caches hold their narrow features"
    yield Finding.tested("Fig. 9", claim, ours, not others, cause, rule="On every graph")

    gains = {name: piuma(name, WIDE) for name in ("proteins", "products", "arxiv", "collab")}
    holds = min(gains["proteins"], gains["products"]) > max(gains["arxiv"], gains["collab"])
    claim = "proteins and products gain more than arxiv and collab"
    yield Finding.tested("III-B", claim, listed(gains, ".2f"), holds, rule="Both pairs, at width 256")

    ratios = [piuma(name, WIDE) / inference.a100_speedup(name, WIDE) for name in ON_GPU]
    claim, holds = "At width 256 it is like the A100", 0.5 <= min(ratios) <= max(ratios) <= 2
    yield Finding.tested("V-B", claim, span(ratios, ".2f"), holds, rule="0.5 to 2")

    cases = list(product(("ddi", "proteins"), HIDDEN))
    claim, rule = "On ddi and proteins its SpMM is slower than the A100's", "Under 1, and under products' ratio"
    holds = all(lead(name, width) < min(1, lead("products", width)) for name, width in cases)
    cause = "In the A100's model, the longest row sets the time when narrow"
    yield Finding.tested("Fig. 9", claim, span([lead(*case) for case in cases], ".2f"), holds, cause, rule=rule)
    leads = [lead(*case) for case in product(POWER, HIDDEN)]
    claim, rule = "On RMAT graphs it is much faster", "1.5 times at every width"
    cause = "When wide, the A100's model waits less for hubs, and finds them in L2"
    yield Finding.tested("Fig. 9", claim, span(leads, ".2f"), min(leads) >= 1.5, cause, rule=rule)

    shares = _dense(inference, WIDE, "ppa", "products")
    claim, holds = "Dense products take 50 to 60% on dense graphs", all(0.5 <= each <= 0.6 for each in shares.values())
    cause = "`core_gflops` is fitted on the sparse graphs, and output widths are assumed"
    yield Finding.tested("Fig. 10", claim, listed(shares), holds, cause, rule="So at width 256")


def speed_table(inference: Inference) -> str:
    def row(name: str) -> list[str]:
        piuma = [inference.piuma_speedup(name, *case) for case in ((NARROW,), (WIDE,), (WIDE, 4))]
        return [name, *(f"{each:.2f}" for each in (*piuma, *(inference.a100_speedup(name, w) for w in _ENDS)))]

    titles = ("Graph", "PIUMA over Xeon, 8", "256", "256, float32", "A100 over Xeon, 8", "256")
    return table(titles, map(row, OGB_GRAPHS))
