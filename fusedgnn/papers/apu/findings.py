"""Every finding of the paper, with its criterion."""

from collections.abc import Iterator, Mapping

import numpy as np

from fusedgnn.papers.apu.alone import ALGORITHMS, BFS, DEGREES, KINDS, PAGERANK, Alone, Times
from fusedgnn.papers.apu.devices import GPUS
from fusedgnn.papers.apu.together import Together
from fusedgnn.papers.ratios import MARGIN, agree, span
from fusedgnn.papers.study import Finding

_LINES = "a thread's read of an edge fetches a whole line over the link, so the links' rates in Table 1 decide."
_SLOWDOWN = "the CPU's search is slowed by one factor, on the largest graph of Fig. 2."
_CACHED = "The model's CPU keeps up to a million ranks wholly in its cache, where the stream of edges would evict them."


def _over(cases: list[Times], job: str, slower: str, faster: str) -> list[float]:
    return [case[job][slower] / case[job][faster] for case in cases]


def single_devices(alone: Alone) -> Iterator[Finding]:
    cases, degrees = [alone.zero_copy, *alone.by_size, *alone.by_degree.values()], alone.by_degree
    leads = [lead for job in ALGORITHMS for lead in _over(cases, job, "dGPU", "iGPU")]
    yield Finding.calibrated(
        "Sec. 1",
        "Reading the host's memory, the integrated GPU is always 1.15x to 1.5x as fast as the discrete one",
        span(leads),
        all(1.15 <= lead <= 1.5 for lead in leads),
        _LINES,
    )
    fastest = [
        min(alone.local[job]["iGPU"], alone.zero_copy[job]["CPU"]) / alone.local[job]["dGPU"] for job in ALGORITHMS
    ]
    yield Finding.tested(
        "Fig. 1",
        "With the graph in its own memory, the discrete GPU computes fastest",
        f"{fastest[0]:.2f}x the next for BFS, {fastest[1]:.2f}x for PageRank",
        min(fastest) > 1,
        f"{_CACHED} The paper too says that the CPU wins PageRank.",
    )
    copied = {job: alone.local[job]["dGPU"] + alone.copy["dGPU"] for job in ALGORITHMS}
    yield Finding.tested(
        "Fig. 1",
        "The copy to the discrete GPU is a large cost (here: over a quarter of a search)",
        f"{alone.copy['dGPU'] / copied[BFS]:.0%} of the search",
        alone.copy["dGPU"] > copied[BFS] / 4,
    )
    lead = copied[BFS] / alone.zero_copy[BFS]["iGPU"]
    yield Finding.tested(
        "Fig. 1",
        "With that copy counted, BFS is faster on the integrated GPU with no copy",
        f"{lead:.2f}x as fast",
        lead > 1,
        "In the model an edge read in place takes 64 bytes of the link, and a copied one 16.",
    )
    on_gpus = [
        t for name in GPUS for t in (alone.zero_copy[PAGERANK][name], alone.local[PAGERANK][name] + alone.copy[name])
    ]
    lead = min(on_gpus) / alone.zero_copy[PAGERANK]["CPU"]
    yield Finding.tested(
        "Fig. 1", "For PageRank the CPU beats both GPUs in either mode", f"By {lead:.2f}x or more", lead > 1
    )
    yield Finding.untestable(
        "Fig. 2",
        "Times show no step where the graph outgrows the discrete GPU's 1 GB",
        "The model keeps no edges on the device in this mode, so it could show none.",
    )
    leads = _over(alone.by_size[-1:], BFS, "CPU", "iGPU")
    yield Finding.calibrated(
        "Fig. 2", "BFS is 6x as fast on the integrated GPU as on the CPU", span(leads), agree(leads, 6), _SLOWDOWN
    )
    leads = _over(alone.by_size[-1:], BFS, "CPU", "dGPU")
    yield Finding.tested(
        "Fig. 2",
        "BFS is 3x as fast on the discrete GPU as on the CPU",
        span(leads),
        agree(leads, 3),
        "The model's GPUs differ by their links, 1.38x. The paper's 2x here is also outside its own 1.15x to 1.5x.",
    )
    leads = [lead for name in GPUS for lead in _over(alone.by_size, PAGERANK, name, "CPU")]
    yield Finding.tested(
        "Fig. 2",
        "PageRank is 1.2x to 2x as fast on the CPU as on the GPUs",
        span(leads),
        agree(leads, 1.2, 2),
        f"{_CACHED} That favours it on the smaller graphs.",
    )
    wins = np.flatnonzero(alone.by_level["CPU"] < np.minimum(*(alone.by_level[name] for name in GPUS))).tolist()
    yield Finding.tested(
        "Fig. 3",
        "The CPU wins only the first level of a search",
        f"Levels {', '.join(map(str, wins))} of 0 to {len(alone.by_level['CPU']) - 1}",
        wins == [0],
        "The CPU wins every level whose work is less than the assumed cost of a GPU's launch.",
    )
    yield Finding.untestable(
        "Fig. 3",
        "At rare levels the discrete GPU wins, by about 60 ms, and the frontier's growth does not foretell which",
        "The paper found no cause, and the model has no variation between runs.",
    )
    gaps = {kind: _over([degrees[kind, d] for d in DEGREES], BFS, "CPU", "iGPU") for kind in KINDS}
    yield Finding.tested(
        "Fig. 4",
        "The GPUs' lead in BFS shrinks as the mean degree rises",
        "; ".join(f"{kind} {gap[0]:.1f}x, {gap[1]:.1f}x, {gap[2]:.1f}x" for kind, gap in gaps.items()),
        all(gap == sorted(gap, reverse=True) for gap in gaps.values()),
    )
    rows = [[degrees[kind, d][job][name] for d in DEGREES] for kind in KINDS for job in ALGORITHMS for name in GPUS]
    spreads = [max(row) / min(row) for row in rows]
    yield Finding.calibrated(
        "Fig. 4",
        "At a fixed number of edges, the degree hardly changes the GPUs' times",
        f"By at most {max(spreads):.2f}x",
        max(spreads) <= MARGIN,
        _LINES,
    )
    rows = [[degrees[kind, d][PAGERANK]["CPU"] for d in DEGREES] for kind in KINDS]
    yield Finding.tested(
        "Fig. 4",
        "The CPU's PageRank gets faster as the degree rises",
        f"{span(row[0] / row[-1] for row in rows)} from degree 4 to 64",
        all(row == sorted(row, reverse=True) for row in rows),
    )
    sparse = [degrees[kind, DEGREES[0]] for kind in KINDS]
    integrated, discrete = (_over(sparse, PAGERANK, "CPU", name) for name in GPUS)
    yield Finding.tested(
        "Fig. 4",
        "At degree 4 the integrated GPU beats the CPU at PageRank, and the discrete one does not",
        f"They are {span(integrated)} and {span(discrete)} as fast as the CPU",
        min(integrated) > 1 > max(discrete),
        "The CPU's assumed costs of a node and a miss leave it ahead of a GPU that its link holds to 8 ns an edge.",
    )


def hybrids(swept: Mapping[str, Together]) -> Iterator[Finding]:
    gains = [min(each.switching[0], each.switching[-1]) / min(each.switching) for each in swept.values()]
    yield Finding.tested(
        "Sec. 4.2",
        "Switching devices during a search gains nothing of note (here: under 5%)",
        f"{span(gains)} at the best threshold",
        max(gains) < 1.05,
    )
    uniform, skewed = (swept[kind] for kind in KINDS)
    yield Finding.tested(
        "Fig. 5",
        "On the ER graph the two times cross just above the mean degree of 16 (here: up to 20)",
        f"At degree {uniform.degrees[uniform.best]}",
        16 < uniform.degrees[uniform.best] <= 20,
        "The model's integrated GPU is slower than its CPU, so it gets less than half of the edges.",
    )
    yield Finding.untestable(
        "Fig. 5",
        "On the RMAT graph the integrated GPU's time varies, which blurs the crossing",
        "The model has no variation between runs.",
    )
    near = [
        [d for d, t in zip(s.degrees, s.total, strict=True) if t <= MARGIN * s.total.min()] for s in (skewed, uniform)
    ]
    yield Finding.tested(
        "Fig. 5",
        "On the RMAT graph a range of partition points is nearly best (here: a wider one than on ER)",
        f"Degrees {near[0][0]} to {near[0][-1]}, against {near[1][0]} to {near[1][-1]}",
        np.ptp(near[0]) > np.ptp(near[1]),
    )
    for kind, paper in zip(KINDS, (1.6, 2), strict=True):
        gain = swept[kind].total[0] / swept[kind].total.min()
        yield Finding.tested(
            "Fig. 5",
            f"Partitioning makes PageRank {paper}x as fast as the CPU alone on the {kind} graph",
            span([gain]),
            agree([gain], paper),
        )
    yield Finding.untestable(
        "Sec. 4.3",
        "Bringing the two partitions' ranks together after an iteration costs little",
        "Both write one vector in place here, so there is no such step.",
    )
