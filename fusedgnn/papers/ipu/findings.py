"""Section 3: partitions of an SpMV. Nothing is fitted to the report."""

from collections.abc import Iterator

import numpy as np

from fusedgnn.papers.ipu.runs import IPUS, KIB, TREE, Runs
from fusedgnn.papers.study import Finding
from fusedgnn.papers.wording import listed, span

_NO_SCOTCH = "SCOTCH is not installed"
_GEOMETRY = "Whether two of four parts touch depends on the mesh's shape and on chance, and the report has one case"


def findings(runs: Runs) -> Iterator[Finding]:
    yield from _four_parts(runs)
    yield from _memory(runs)
    yield from _communication(runs)


def _spread(values: np.ndarray) -> float:
    return float(values.max() / max(values.min(), 1))


def _four_parts(runs: Runs) -> Iterator[Finding]:
    parts = runs.four_parts
    rows = {method: _spread(parts[method].node_counts.numpy()) - 1 for method in runs.partitioners}
    claim = "In four parts, METIS's and SCOTCH's numbers of rows differ by under 1%"
    cause = "A partitioner bounds the largest part against the mean, not against the smallest"
    yield Finding.tested("3.3.1", claim, listed(rows, ".1%"), max(rows.values()) < 0.01, cause)

    nonzeros = {method: _spread(each.edge_counts.numpy()) - 1 for method, each in parts.items()}
    claim = "Non-zeros differ by a few percent, 5.1 at most, for blocks too"
    yield Finding.tested("3.3.1", claim, listed(nonzeros, ".1%"), max(nonzeros.values()) <= 0.051)

    sizes = {method: each.messages.entries.numpy() for method, each in parts.items()}
    ratios = {method: _spread(each) if len(each) else 1 for method, each in sizes.items()}
    claim = "The largest message is at least twice the smallest (8.8 for blocks, 2.0 for METIS, 7.1 for SCOTCH)"
    yield Finding.tested("Table 1", claim, listed(ratios, ".1f"), min(ratios.values()) >= 2, _GEOMETRY)

    counts = {method: len(each) for method, each in sizes.items()}
    holds = all(counts["metis"] < count for method, count in counts.items() if method != "metis")
    yield Finding.tested("Table 1", "METIS needs the fewest messages", listed(counts, "d"), holds, _GEOMETRY)

    totals = {method: parts[method].total_volume / max(parts["block"].total_volume, 1) for method in runs.partitioners}
    claim = "Both partitioners exchange less than blocks do (METIS 71%, SCOTCH 65%)"
    yield Finding.tested("Table 1", claim, listed(totals), max(totals.values()) < 1)


def _memory(runs: Runs) -> Iterator[Finding]:
    reason = "Our count of 8 bytes a non-zero and 8 a row was worked back from this figure"
    yield Finding.untestable("3.3.2", "heart05 and its vectors take 878.9 MiB", reason)

    one, two = ([runs.on[method, ipus] for method in runs.partitioners] for ipus in (1, 2))
    shares = {method: run.overfull / len(run.memory) for method, run in zip(runs.partitioners, one, strict=True)}
    claim = "On one IPU, many tiles (over a tenth) need more than their 624 KiB"
    yield Finding.tested("Fig. 1", claim, listed(shares), min(shares.values()) > 0.1)
    ours = f"The fullest tile needs {span((run.memory.max() / KIB for run in two), '.0f')} KiB"
    yield Finding.tested("Fig. 1", "Two IPUs are enough", ours, not any(run.overfull for run in two))

    claim = "METIS and SCOTCH need about the same memory (within 5%)"
    if "scotch" in runs.partitioners:
        ratios = [runs.on["metis", ipus].memory.max() / runs.on["scotch", ipus].memory.max() for ipus in IPUS]
        holds = all(abs(each - 1) <= 0.05 for each in ratios)
        yield Finding.tested("Fig. 1", claim, f"METIS over SCOTCH: {span(ratios, '.3f')}", holds)
    else:
        yield Finding.untestable("Fig. 1", claim, _NO_SCOTCH)


def _communication(runs: Runs) -> Iterator[Finding]:
    two, four = (runs.on["metis", ipus].messages for ipus in (2, 4))
    least, most = (
        max(int(each.min(initial=2**40)) for each in (two, four)),
        [each.max(initial=0) for each in (two, four)],
    )
    yield Finding.tested("Fig. 2", "The smallest messages have a few bytes (16 at most)", f"{least} B", least <= 16)
    claim = "With METIS the largest have about 1,300 B on two IPUs and 800 on four (within 30%)"
    holds = abs(most[0] / 1300 - 1) <= 0.3 and abs(most[1] / 800 - 1) <= 0.3
    yield Finding.tested("Fig. 2", claim, f"{most[0]:,} and {most[1]:,} B", holds)

    on_four = {method: runs.on[method, 4] for method in runs.partitioners}
    ratios = {method: _spread(run.volumes) for method, run in on_four.items()}
    claim = "Neither partitioner balances communication: on four IPUs, tiles' volumes differ widely (by 2 times)"
    cause = "Volumes differ mainly as tiles lie inside the mesh or on its surface, and a ball has no thin walls"
    ours = f"Largest over smallest: {listed(ratios, '.2f')}"
    yield Finding.tested("Fig. 3", claim, ours, min(ratios.values()) >= 2, cause)

    within, across = (
        max(getattr(run, reach).max() for run in on_four.values()) / KIB for reach in ("within", "across")
    )
    yield Finding.tested(
        "Fig. 3",
        "Some tiles move nearly 500 KiB within a chip and 250 across chips (within a factor of 2)",
        f"{within:.1f} and {across:.1f} KiB",
        250 <= within <= 1000 and 125 <= across <= 500,
        "The report's own sizes rule this out: such a tile has 18,300 non-zeros, so it can receive 72 KiB at most",
    )

    shares = span((run.exchange_share for run in on_four.values()), ".0%")
    reason = f"The report times nothing. Here the exchange takes {shares} of the simulated cycles on four IPUs"
    yield Finding.untestable("3.3.2", "That imbalance must slow the SpMV", reason)

    claim = "Mapping onto the machine's topology can keep traffic off the slow links"
    if "scotch" in runs.partitioners:
        ratios = {method: runs.on[TREE, 4].across.sum() / max(run.across.sum(), 1) for method, run in on_four.items()}
        ours = f"SCOTCH's tree mapping sends across four chips, against flat {listed(ratios)}"
        yield Finding.tested("3.3.1", claim, ours, max(ratios.values()) < 1)
    else:
        yield Finding.untestable("3.3.1", claim, _NO_SCOTCH)
