"""Section 3: partitions of an SpMV, with each finding's tolerance."""

from collections.abc import Iterator, Mapping

import numpy as np

from fusedgnn.papers.ipu.meshes import heart05_bytes_per_tile
from fusedgnn.papers.ipu.runs import IPUS, KIB, TREE, Runs
from fusedgnn.papers.ratios import NOISE, Band, amount, gain
from fusedgnn.papers.study import Finding, Fitted
from fusedgnn.papers.wording import listed, span
from fusedgnn.sim import Ipu

FITTED = Fitted("The byte count", "8 a non-zero, 8 a row", "heart05's 878.9 MiB")
_BYTES = "the byte count."
_NO_SCOTCH = "SCOTCH is not installed."
_GEOMETRY = "Which parts touch depends on the mesh's shape."
_TOO_MANY = "The report's sizes rule it out: a tile's 18,300 non-zeros can read 72 KiB at most."


def findings(runs: Runs) -> Iterator[Finding]:
    yield from _four_parts(runs)
    yield from _memory(runs)
    yield from _communication(runs)


def _spread(values: np.ndarray) -> float:
    return float(values.max() / max(values.min(), 1))


def _each(where: str, claim: str, values: Mapping[str, float], bands: Mapping[str, Band], cause: str) -> Finding:
    """A finding with a figure for each case."""
    holds = all(bands[name].holds([value]) for name, value in values.items())
    rule = "; ".join(str(bands[name]) for name in values)
    return Finding.tested(where, claim, listed(values, ",.4g"), holds, cause, rule=rule)


def _four_parts(runs: Runs) -> Iterator[Finding]:
    parts = runs.four_parts
    rows = [100 * _spread(parts[method].node_counts.numpy()) - 100 for method in runs.partitioners]
    cause = "They bound the largest part against the mean."
    yield Band(high=1, unit="%").judge("3.3.1", "Both partitioners' four parts differ by under 1% in rows", rows, cause)

    nonzeros = span((_spread(each.edge_counts.numpy()) - 1 for each in parts.values()), ".1%")
    yield Finding.by_construction("3.3.1", "Non-zeros differ by 5.1% at most", nonzeros, "The rows are equally long.")

    sizes = {method: each.messages.entries.numpy() for method, each in parts.items()}
    ratios = {method: round(_spread(each), 1) if len(each) else 1 for method, each in sizes.items()}
    claim = "Largest over smallest message: blocks 8.8, METIS 2.0, SCOTCH 7.1"
    yield _each("Table 1", claim, ratios, {"block": gain(8.8), "metis": gain(2), "scotch": gain(7.1)}, _GEOMETRY)

    counts = {method: len(each) for method, each in sizes.items()}
    holds = all(counts["metis"] < count for method, count in counts.items() if method != "metis")
    yield Finding.tested(
        "Table 1", "METIS needs the fewest messages", listed(counts, "d"), holds, _GEOMETRY, rule="no tie"
    )

    totals = {method: parts["block"].total_volume / max(parts[method].total_volume, 1) for method in runs.partitioners}
    claim, cause = "Blocks exchange 1.40x what METIS does, and 1.53x SCOTCH", "Our Z-order makes blocks compact."
    yield _each("Table 1", claim, totals, {"metis": gain(1.40), "scotch": gain(1.53)}, cause)


def _memory(runs: Runs) -> Iterator[Finding]:
    size, band = heart05_bytes_per_tile() * Ipu.tiles / 2**20, amount(878.9, " MiB")
    claim = "heart05 and its vectors take 878.9 MiB"
    yield Finding.calibrated("3.3.2", claim, f"{size:.1f} MiB", band.holds([size]), _BYTES, rule=str(band))

    one, two = ([runs.on[method, ipus] for method in runs.partitioners] for ipus in (1, 2))
    shares = [run.overfull / len(run.memory) for run in one]
    claim = "On one IPU, many tiles need over 624 KiB"
    yield Finding.calibrated("Fig. 1", claim, span(shares), min(shares) > 0.1, _BYTES, rule="over 10%")
    ours, holds = f"{span((run.memory.max() / KIB for run in two), '.0f')} KiB", not any(run.overfull for run in two)
    yield Finding.calibrated("Fig. 1", "Two IPUs are enough", ours, holds, _BYTES, rule="under 624 KiB")

    claim = "METIS and SCOTCH need similar memory"
    if "scotch" in runs.partitioners:
        ratios = [runs.on["metis", ipus].memory.max() / runs.on["scotch", ipus].memory.max() for ipus in IPUS]
        yield Finding.by_construction("Fig. 1", claim, f"{span(ratios, '.2f')}x", "Both balance the rows.")
    else:
        yield Finding.untestable("Fig. 1", claim, _NO_SCOTCH)


def _communication(runs: Runs) -> Iterator[Finding]:
    messages = {name: runs.on["metis", ipus].messages for name, ipus in (("two", 2), ("four", 4))}
    ours = f"{max(int(each.min(initial=2**40)) for each in messages.values())} B"
    yield Finding.by_construction("Fig. 2", "The smallest messages have a few bytes", ours, "Some parts barely touch.")
    most = {name: each.max(initial=0) for name, each in messages.items()}
    claim = "METIS's largest have 1,300 B on two IPUs, 800 on four"
    yield _each("Fig. 2", claim, most, {"two": amount(1300, ""), "four": amount(800, "")}, _GEOMETRY)

    flat = [runs.on[method, 4] for method in runs.partitioners]
    claim, cause = "On four IPUs, tiles' volumes differ widely", "A ball has no thin walls."
    yield Band(2).judge("Fig. 3", claim, [_spread(run.volumes) for run in flat], cause)
    claim = "Most tiles (here: 90%) move up to 150 KiB within a chip"
    yield amount(150, " KiB").judge("Fig. 3", claim, [np.quantile(run.within, 0.9) / KIB for run in flat], _TOO_MANY)
    peaks = {reach: round(max(getattr(run, reach).max() for run in flat) / KIB, 1) for reach in ("within", "across")}
    claim = "Some move 500 KiB within a chip, and 250 across"
    yield _each("Fig. 3", claim, peaks, {"within": amount(500, ""), "across": amount(250, "")}, "Likewise.")

    reason = f"The report times nothing. The exchange takes {span(run.exchange_share for run in flat)} of our cycles."
    yield Finding.untestable("3.3.2", "That imbalance must slow the SpMV", reason)

    claim = "Mapping onto the topology cuts the traffic across chips"
    if "scotch" in runs.partitioners:
        yield Band(NOISE).judge(
            "3.3.1", claim, [run.across.sum() / max(runs.on[TREE, 4].across.sum(), 1) for run in flat]
        )
    else:
        yield Finding.untestable("3.3.1", claim, _NO_SCOTCH)
