"""Every finding of the paper, with its tolerance. Any comparison with the CPU's search rests on the fitted slowdown."""

from collections.abc import Iterator, Mapping

import numpy as np

from fusedgnn.papers.apu.alone import ALGORITHMS, BFS, DEGREES, KINDS, PAGERANK, Alone, Times
from fusedgnn.papers.apu.devices import GPUS
from fusedgnn.papers.apu.together import Together
from fusedgnn.papers.ratios import MARGIN, NOISE, Band, gain, span
from fusedgnn.papers.study import Finding

_SLOWDOWN = "the slowdown."
_CACHED = "The model's CPU caches a million ranks, which streamed edges would evict."
_NO_VARIATION = "The model's runs never vary."


def _over(cases: list[Times], job: str, slower: str, faster: str) -> list[float]:
    return [case[job][slower] / case[job][faster] for case in cases]


def single_devices(alone: Alone) -> Iterator[Finding]:
    cases = [alone.zero_copy, *alone.by_size, *alone.by_degree.values()]
    leads = [lead for job in ALGORITHMS for lead in _over(cases, job, "dGPU", "iGPU")]
    claim = "With zero copy, the iGPU is 1.15x to 1.5x as fast as the dGPU"
    yield Finding.by_construction("Sec. 1", claim, span(leads), "It is the ratio of their links.")
    yield from _copies(alone)
    yield from _sizes_and_levels(alone)
    yield from _degrees(alone.by_degree)


def _copies(alone: Alone) -> Iterator[Finding]:
    local, zero_copy, ahead = alone.local, alone.zero_copy, Band(1)
    leads = [*_over([local], BFS, "iGPU", "dGPU"), *_over([local], PAGERANK, "iGPU", "dGPU")]
    leads.append(zero_copy[PAGERANK]["CPU"] / local[PAGERANK]["dGPU"])
    yield ahead.judge("Fig. 1", "From its own memory, the dGPU computes fastest", leads, _CACHED)

    copied = {(job, name): local[job][name] + alone.copy[name] for job in ALGORITHMS for name in GPUS}
    share = 100 * alone.copy["dGPU"] / copied[BFS, "dGPU"]
    yield Band(25, unit="%").judge("Fig. 1", "Copying to the dGPU is a large share of BFS", [share])
    lead = copied[BFS, "dGPU"] / zero_copy[BFS]["iGPU"]
    cause = "An edge takes 64 bytes of the link in place, and 16 copied."
    yield ahead.judge("Fig. 1", "Counting that, the iGPU's zero-copy BFS is faster", [lead], cause)
    on_gpus = [seconds for name in GPUS for seconds in (zero_copy[PAGERANK][name], copied[PAGERANK, name])]
    leads = [seconds / zero_copy[PAGERANK]["CPU"] for seconds in on_gpus]
    yield ahead.judge("Fig. 1", "At PageRank the CPU beats both GPUs in either mode", leads)


def _sizes_and_levels(alone: Alone) -> Iterator[Finding]:
    claim = "Times show no step at the dGPU's 1 GB"
    yield Finding.by_construction("Fig. 2", claim, "", "Zero copy keeps no edges there.")
    for name, paper in (("iGPU", 6), ("dGPU", 3)):
        claim, band = f"The {name}'s BFS is {paper}x as fast as the CPU's", gain(paper)
        leads = _over(alone.by_size[-1:], BFS, "CPU", name)
        yield Finding.calibrated("Fig. 2", claim, span(leads), band.holds(leads), _SLOWDOWN, rule=str(band))
    leads = [lead for name in GPUS for lead in _over(alone.by_size, PAGERANK, name, "CPU")]
    yield gain(1.2, 2).judge("Fig. 2", "The CPU's PageRank is 1.2x to 2x as fast as the GPUs'", leads, _CACHED)

    wins = np.flatnonzero(alone.by_level["CPU"] < np.minimum(*(alone.by_level[name] for name in GPUS))).tolist()
    claim, ours = "The CPU wins only a search's first level", f"Levels {', '.join(map(str, wins))}"
    yield Finding.calibrated("Fig. 3", claim, ours, wins == [0], _SLOWDOWN, rule="level 0")
    yield Finding.untestable("Fig. 3", "The dGPU wins rare levels, unpredictably", _NO_VARIATION)


def _degrees(degrees: Mapping[tuple[str, int], Times]) -> Iterator[Finding]:
    gaps = [_over([degrees[kind, d] for d in DEGREES], BFS, "CPU", "iGPU") for kind in KINDS]
    yield Finding.calibrated(
        "Fig. 4",
        "The GPUs' lead in BFS shrinks as the degree rises",
        "; ".join(", ".join(f"{each:.1f}x" for each in gap) for gap in gaps),
        all(gap == sorted(gap, reverse=True) and gap[-1] > 1 for gap in gaps),
        _SLOWDOWN,
        rule="falling, over 1x",
    )
    rows = [[degrees[kind, d][job][name] for d in DEGREES] for kind in KINDS for job in ALGORITHMS for name in GPUS]
    claim, ours = "The degree hardly changes the GPUs' times", span(max(row) / min(row) for row in rows)
    yield Finding.by_construction("Fig. 4", claim, ours, "The link charges by the edge.")
    ours = span(
        degrees[kind, DEGREES[0]][PAGERANK]["CPU"] / degrees[kind, DEGREES[-1]][PAGERANK]["CPU"] for kind in KINDS
    )
    claim = "The CPU's PageRank gets faster as the degree rises"
    yield Finding.by_construction("Fig. 4", claim, ours, "Equal edges, fewer nodes.")
    integrated, discrete = (
        _over([degrees[kind, DEGREES[0]] for kind in KINDS], PAGERANK, "CPU", name) for name in GPUS
    )
    yield Finding.tested(
        "Fig. 4",
        "At degree 4 only the iGPU beats the CPU's PageRank",
        f"{span(integrated)}; dGPU {span(discrete)}",
        min(integrated) > 1 > max(discrete),
        "The link holds the iGPU to 8 ns an edge.",
        rule="over 1x; dGPU under",
    )


def hybrids(swept: Mapping[str, Together]) -> Iterator[Finding]:
    gains, band = [min(s.switching[0], s.switching[-1]) / min(s.switching) for s in swept.values()], Band(high=NOISE)
    claim = "Switching devices during a search gains nothing"
    yield Finding.calibrated("Sec. 4.2", claim, span(gains), band.holds(gains), _SLOWDOWN, rule=str(band))

    uniform, skewed = (swept[kind] for kind in KINDS)
    claim, crossing = "On ER the two times cross just above degree 16", uniform.degrees[uniform.best]
    cause = "The slower iGPU gets under half of the edges."
    yield Finding.tested("Fig. 5", claim, str(crossing), 16 < crossing <= 20, cause, rule="17 to 20")
    yield Finding.untestable("Fig. 5", "On RMAT the iGPU's time varies", _NO_VARIATION)
    near = np.array(skewed.degrees)[skewed.total <= MARGIN * skewed.total.min()]
    claim, ours = "On RMAT a range of splits is nearly best", f"Degrees {near[0]} to {near[-1]}"
    yield Finding.by_construction("Fig. 5", claim, ours, "Its degrees spread widely.")
    for kind, paper in zip(KINDS, (1.6, 2), strict=True):
        claim = f"On {kind} the split PageRank is {paper}x as fast as the CPU's"
        cause = "The model's CPU pays nothing for skewed degrees."
        yield gain(paper).judge("Fig. 5", claim, [swept[kind].total[0] / swept[kind].total.min()], cause)
    yield Finding.untestable("Sec. 4.3", "Merging the two sides' ranks costs little", "Both write one vector here.")
