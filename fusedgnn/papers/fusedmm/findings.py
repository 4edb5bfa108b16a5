"""Every finding of the talk, with its tolerance. Its slides have no numbers, so their topics say where."""

import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch

from fusedgnn import native
from fusedgnn.bench.case import OURS
from fusedgnn.papers.fusedmm.cells import WIDTHS, Cell
from fusedgnn.papers.fusedmm.extras import REUSES, WIDTH
from fusedgnn.papers.fusedmm.rivals import DGL, GCN, PORTABLE, TORCH
from fusedgnn.papers.ratios import NOISE, Band, amount, gain, span
from fusedgnn.papers.study import Finding

_NO_DGL = "DGL is not installed."
_PAPERS_EDGES = {"Ogbprot": 2 * 39_561_252, "Youtube": 2 * 2_990_443, "Orkut": 2 * 117_185_083}
_PAPERS_FAILURES = {"Ogbprot at 512", "Orkut at 256", "Orkut at 512"}  # of the layout, in 256 GB
_FASTER = Band(NOISE)


@dataclass
class Results:
    rival: str  # DGL where it is installed, and else torch
    cells: list[Cell]
    layouts: list[Cell]  # those of the layout kernel on the stand-in for Ogbprot
    by_threads: dict[int, Cell]  # the embedding kernel on the stand-in for Orkut
    products: list[Cell]  # SpMM on one thread
    roof: float  # the share of it that the embedding kernel reaches
    application: dict[str, dict[str, float]]  # seconds by graph and rival
    fusing: tuple[float, float]  # its gain with messages used once, and `REUSES` times

    def _against_dgl(self, where: str, claim: str, gains: list[float], paper: float) -> Finding:
        if self.rival != DGL:
            return Finding.untestable(where, claim, _NO_DGL)
        return gain(paper).judge(where, claim, [max(gains)], "The paper had DGL 0.5.2, more cores and larger graphs.")

    def findings(self) -> Iterator[Finding]:
        claim = "Five steps express layout, embedding, GCN and an MLP"
        yield Finding.by_construction("Design", claim, "", "They are `fg.fusedmm`'s arguments.")
        yield Finding.by_construction("Design", "Threads own whole rows, so need no locks", "", "So do ours.")
        yield from self._speed()
        yield from self._memory()
        yield from self._scaling()
        for rival, low, high in ((DGL, 25, 28), (TORCH, 45, 49)):
            claim = f"Embedding Cora and PubMed is {low}x to {high}x as fast as with {rival}"
            if gains := [each[rival] / each[OURS] for each in self.application.values() if rival in each]:
                yield gain(low, high).judge("Application", claim, gains, "Our rival has sparse batches, built ahead.")
            else:
                yield Finding.untestable("Application", claim, _NO_DGL)
        ours = f"{self.fusing[0]:.2f}x with one use, {self.fusing[1]:.2f}x with {REUSES}"
        yield Finding.by_construction("Limits", "Fusing gains less on reused messages", ours, "It recomputes them.")
        yield Finding.untestable("Limits", "SDDMM and SpMM cannot be tuned apart", "It has no figure.")
        yield Finding.untestable("Outlook", "Tensor cores would gain little", "It has no figure.")

    def _speed(self) -> Iterator[Finding]:
        rival, cells = self.rival, [cell for cell in self.cells if self.rival in cell.seconds]
        gains = [cell.speedup(rival) for cell in cells]
        yield self._against_dgl("Kernels", "It is up to 34x as fast as DGL", gains, 34)
        yield _FASTER.judge("Kernels", "It always beats the unfused kernels", gains, "GCN has nothing to fuse.")
        ratios = [cell.speedup(rival, PORTABLE) for cell in cells]
        yield _FASTER.judge("Kernels", "It does so without SIMD tuning too", ratios, "The rival uses wide vectors.")
        ratios = [cell.speedup(PORTABLE) for cell in self.cells]
        yield _FASTER.judge("Kernels", "SIMD tuning always helps", ratios, "Some cases wait for memory.")
        rows = [list(row) for _, row in groupby(cells, lambda cell: (id(cell.work), cell.kernel))]
        rises = sum(row[-1].speedup(rival) > NOISE * row[0].speedup(rival) for row in rows)
        yield Finding.tested(
            "Kernels",
            "The gain rises with the width",
            f"{rises} of {len(rows)}",
            9 * rises >= 8 * len(rows),
            "Narrow features fit the caches, where ours is fastest.",
            rule=f"by {NOISE - 1:.0%}, in 8 of 9 rows",
        )
        at_128 = [cell.speedup(rival) for cell in cells if cell.width == WIDTH] or gains
        machines = (
            ("AMD", 19.2, "AMD" in native.machine().cpu),
            ("ARM", 11.4, platform.machine() in ("aarch64", "arm64")),
        )
        for maker, paper, is_here in machines:
            claim = f"On {maker} it is up to {paper}x DGL, at width 128"
            if is_here:
                yield self._against_dgl("Servers", claim, at_128, paper)
            else:
                yield Finding.untestable("Servers", claim, "This is another processor.")
        claim = "Its SpMM keeps up with MKL's (0.71x at worst)"
        ratios = [cell.speedup("torch-csr") for cell in (*self.cells, *self.products) if cell.kernel == GCN]
        if torch.backends.mkl.is_available():
            yield Band(0.71).judge("Appendix", claim, ratios)
        else:
            yield Finding.untestable("Appendix", claim, "This build of torch has no MKL.")

    def _memory(self) -> Iterator[Finding]:
        growth = "Only the unfused layout's memory grows with the width"
        failing = "DGL's layout outgrows 256 GB on Ogbprot at 512, and Orkut from 256"
        row = [cell for cell in self.layouts if not math.isnan(cell.peak.get(self.rival, math.nan))]
        if not row:
            yield from (Finding.untestable("Memory", claim, "It could not be measured.") for claim in (growth, failing))
        else:
            per_value = [cell.peak[self.rival] / cell.width / cell.work.num_edges for cell in row]
            most = max(cell.peak[OURS] for cell in self.layouts) / 2**20
            ours = f"{span(per_value, '')} bytes a value; ours {most:.0f} MiB in all"
            yield Finding.by_construction("Memory", growth, ours, "Only it stores messages.")
            sizes = {f"{name} at {w}": edges * w for name, edges in _PAPERS_EDGES.items() for w in WIDTHS}
            failures = [case for case, values in sizes.items() if per_value[-1] * values > 256 * 2**30]
            cause = f"The rival holds {per_value[-1] / 4:.1f} tensors of messages; the paper implies 2."
            ours, holds = ", ".join(failures) or "None", set(failures) == _PAPERS_FAILURES
            yield Finding.tested("Memory", failing, ours, holds, cause, rule="exactly those, extrapolated")
        yield Finding.untestable("Memory", "So does its GCN at 512", "Today's SpMM stores no messages.")

    def _scaling(self) -> Iterator[Finding]:
        claim = "On Orkut the embedding kernel reaches 66% of the bandwidth"
        cause = "Caches serve part of the reads." if self.roof > 0.66 else "The roof is for reading in order."
        yield amount(66, "%").judge("Roofline", claim, [100 * self.roof], cause)
        one = self.by_threads[1].seconds[OURS]
        gains = {count: one / cell.seconds[OURS] for count, cell in self.by_threads.items()}
        claim, most = "On Orkut 32 cores are 20x as fast as one", max(gains)
        if 32 in gains:
            yield gain(20).judge("Threads", claim, [gains[32]], "The graph is small.")
        else:
            yield Finding.untestable("Threads", claim, f"{most} threads here give {gains[most]:.2f}x.")
        ratios = [cell.speedup(self.rival) for cell in self.by_threads.values()]
        yield _FASTER.judge("Threads", "There it wins at every thread count", ratios)
