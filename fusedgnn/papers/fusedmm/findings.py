"""Every finding of the talk, with its criterion. Its slides have no numbers, so their topics say where."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch

from fusedgnn import native
from fusedgnn.bench.case import OURS
from fusedgnn.papers.fusedmm.cells import Cell
from fusedgnn.papers.fusedmm.extras import REUSES, WIDTH
from fusedgnn.papers.fusedmm.rivals import DGL, GCN, LAYOUT, PORTABLE, TORCH
from fusedgnn.papers.ratios import MARGIN, span
from fusedgnn.papers.study import Finding

_NO_DGL = "DGL is not installed."
_PAPERS_EDGES = {"Ogbprot": 2 * 39_561_252, "Youtube": 2 * 2_990_443, "Orkut": 2 * 117_185_083}
_PAPERS_FAILURES = {"Ogbprot at 512", "Orkut at 256", "Orkut at 512"}  # of the layout, in 256 GB
_NEWER = "The paper's DGL 0.5.2 ran on 48 cores and graphs of up to 234 million edges."


@dataclass
class Results:
    rival: str  # DGL where it is installed, and else torch
    cells: list[Cell]
    by_threads: dict[int, Cell]  # the embedding kernel
    products: list[Cell]  # SpMM on one thread
    roof: float  # the share of it that the embedding kernel reaches
    application: dict[str, dict[str, float]]  # seconds by graph and rival
    fusing: tuple[float, float]  # its gain with messages used once, and `REUSES` times
    five_steps: list[str]
    same_bits: bool

    def _against_dgl(self, where: str, claim: str, gains: list[float], paper: float, cause: str = _NEWER) -> Finding:
        if self.rival != DGL:
            return Finding.untestable(where, claim, _NO_DGL)
        return Finding.tested(where, claim, span(gains), max(gains) * MARGIN >= paper, cause)

    def findings(self) -> Iterator[Finding]:
        yield Finding.tested(
            "Five steps",
            "They express layout, embedding, GCN and a GNN with an MLP",
            f"{len(self.five_steps)} of 4 run fused and match float64",
            len(self.five_steps) == 4,
        )
        yield Finding.tested(
            "Parallelization",
            "Threads own whole rows, so they need no synchronisation",
            f"{'The same' if self.same_bits else 'Other'} bits on 1 and 3 threads",
            self.same_bits,
        )
        yield from self._speed()
        yield from self._memory()
        yield from self._scaling()
        paper = {DGL: 25.3, TORCH: 45.4}
        for rival, claim in ((DGL, "25x to 28x as fast as with DGL"), (TORCH, "45x to 49x as fast as with PyTorch")):
            claim = f"Embedding Cora and PubMed is {claim}"
            gains = [each[rival] / each[OURS] for each in self.application.values() if rival in each]
            cause = "The rivals here use sparse kernels, on batches that are built ahead."
            if gains:
                yield Finding.tested("Application", claim, span(gains), min(gains) * MARGIN >= paper[rival], cause)
            else:
                yield Finding.untestable("Application", claim, _NO_DGL)
        yield Finding.tested(
            "Limitations",
            "Fusing gains less when messages are used again",
            f"{self.fusing[0]:.2f}x with one use, {self.fusing[1]:.2f}x with {REUSES}",
            self.fusing[1] < self.fusing[0],
        )
        yield Finding.untestable(
            "Trade-offs", "SDDMM and SpMM can no longer be tuned apart", "It describes the design, and has no figure."
        )
        yield Finding.untestable("Outlook", "Tensor cores would gain little", "It needs a GPU, and has no figure.")

    def _speed(self) -> Iterator[Finding]:
        rival, cells = self.rival, [cell for cell in self.cells if self.rival in cell.seconds]
        gains = [cell.speedup(rival) for cell in cells]
        yield self._against_dgl("Kernel time", "It is up to 34x as fast as DGL", gains, 34)
        for claim, ratios, cause in (
            ("It beats the unfused kernels in every case", gains, "For GCN there is nothing to fuse."),
            (
                "It does so without its SIMD tuning too (here: the portable kernels)",
                [cell.speedup(rival, PORTABLE) for cell in cells],
                "The rival's own kernels use wide vectors.",
            ),
            (
                "SIMD tuning makes it faster in every case",
                [cell.speedup(PORTABLE) for cell in self.cells],
                "A case that waits for memory gains nothing from wider vectors, and noise then decides.",
            ),
        ):
            yield Finding.tested("Kernel time", claim, span(ratios), min(ratios) > 1, cause)
        rows = [list(row) for _, row in groupby(cells, lambda cell: (id(cell.work), cell.kernel))]
        rises = [row[-1].speedup(rival) > row[0].speedup(rival) for row in rows]
        yield Finding.tested(
            "Kernel time",
            "The gain rises with the width (here: in 8 of 9 rows, as in its table)",
            f"In {sum(rises)} of {len(rises)} rows",
            9 * sum(rises) >= 8 * len(rises),
            "Narrow features fit the caches, where ours is fastest; at large widths both wait for memory.",
        )
        at_128 = [cell.speedup(rival) for cell in cells if cell.width == WIDTH] or gains
        machines = (
            ("AMD", 19.2, "AMD" in native.machine().cpu),
            ("ARM", 11.4, platform.machine() in ("aarch64", "arm64")),
        )
        for maker, paper, is_here in machines:
            where, claim = "Other servers", f"On {maker} it is up to {paper}x as fast as DGL, at width 128"
            if is_here:
                yield self._against_dgl(where, claim, at_128, paper)
            else:
                yield Finding.untestable(where, claim, "This is another kind of processor.")
        claim = "Its SpMM matches MKL's, on one thread and on all (its own worst is 0.71x)"
        ratios = [cell.speedup("torch-csr") for cell in (*self.cells, *self.products) if cell.kernel == GCN]
        if torch.backends.mkl.is_available():
            yield Finding.tested("Appendix", claim, span(ratios), min(ratios) >= 0.71)
        else:
            yield Finding.untestable("Appendix", claim, "This build of torch has no MKL.")

    def _memory(self) -> Iterator[Finding]:
        layouts = [cell for cell in self.cells if cell.kernel == LAYOUT and self.rival in cell.peak]
        claims = (
            "The unfused layout's memory grows in line with the width, and the fused one's stays level",
            "DGL runs out of 256 GB on the layout of Ogbprot at width 512, and of Orkut from 256",
        )
        if not layouts or not layouts[0].peak[OURS] >= 0:
            yield from (Finding.untestable("Memory", claim, "No rival's memory could be measured.") for claim in claims)
            return
        row = [cell for cell in layouts if cell.work is layouts[0].work]
        per_value = [cell.peak[self.rival] / cell.width / cell.work.num_edges for cell in row]
        ours = max(cell.peak[OURS] for cell in self.cells if cell.kernel == LAYOUT)
        yield Finding.tested(
            "Memory",
            claims[0],
            f"{span(per_value, '')} bytes an edge and column; ours at most {ours / 2**20:.0f} MiB at any width",
            len(row) > 1 and max(per_value) <= MARGIN * min(per_value) and ours < row[0].peak[self.rival] / 10,
            "The rival also keeps a few numbers for each edge, which do not grow with the width.",
        )
        sizes = {f"{name} at {w}": edges * w for name, edges in _PAPERS_EDGES.items() for w in (32, 64, 128, 256, 512)}
        failures = [case for case, values in sizes.items() if per_value[-1] * values > 256 * 2**30]
        yield Finding.tested(
            "Memory",
            claims[1],
            f"Extrapolated: {', '.join(failures) or 'none'}",
            set(failures) == _PAPERS_FAILURES,
            f"The rival here holds {per_value[-1] / 4:.1f} tensors of messages; the paper's failures imply about 2.",
        )
        yield Finding.untestable(
            "Memory",
            "It does so on GCN too, at width 512",
            "Today's SpMM stores no messages, in DGL or in torch; that was DGL 0.5.2.",
        )

    def _scaling(self) -> Iterator[Finding]:
        yield Finding.tested(
            "Roofline",
            "The embedding kernel reaches 66% of the bandwidth's roof",
            f"{self.roof:.0%}{', since caches serve part of the reads' * (self.roof > 1)}",
            self.roof * MARGIN >= 0.66,
            "The roof is for reading in order. The paper's figure is on Orkut, whose rows are longer than these.",
        )
        gains = {
            count: self.by_threads[1].seconds[OURS] / cell.seconds[OURS] for count, cell in self.by_threads.items()
        }
        claim, most = "On 32 cores it is about 20x as fast as on one", max(gains)
        if 32 in gains:
            yield Finding.tested("Threads", claim, span([gains[32]]), gains[32] * MARGIN >= 20, "The graph is small.")
        else:
            yield Finding.untestable("Threads", claim, f"The most threads here are {most}, with {gains[most]:.2f}x.")
        ratios = [cell.speedup(self.rival) for cell in self.by_threads.values()]
        yield Finding.tested(
            "Threads", "It beats the unfused kernels at every thread count", span(ratios), min(ratios) > 1
        )
