"""The CPU and the integrated GPU as one hybrid: the paper's Fig. 5, and the switching that it rejects."""

from dataclasses import dataclass

import numpy as np

from fusedgnn.papers.apu import sweeps
from fusedgnn.papers.apu.sweeps import SHARES, THRESHOLDS, Pair, Subject
from fusedgnn.papers.panels import Panel

COLUMNS = (
    "Graph",
    "PageRank: host, ms",
    "Accelerator",
    "Best split",
    "Its share",
    "The hybrid's own",
    "Its share",
    "BFS: host, ms",
    "Accelerator",
    "Best threshold",
    "The hybrid's own",
)


@dataclass
class Together:
    name: str
    degrees: list[int]  # the accelerator's highest, at each share
    split: np.ndarray  # seconds by share and member
    own_share: float
    own_split: float
    switching: list[float]  # seconds by threshold
    own_switching: float

    @classmethod
    def run(cls, name: str, subject: Subject, for_ranks: Pair, for_search: Pair) -> "Together":
        degrees = list(map(subject.degree_at, SHARES))
        return cls(name, degrees, *sweeps.split_times(subject, for_ranks), *sweeps.switch_times(subject, for_search))

    @property
    def total(self) -> np.ndarray:
        return self.split.max(axis=1)

    @property
    def best(self) -> int:
        return int(self.total.argmin())

    def row(self) -> list[str]:
        def ms(*seconds: float) -> list[str]:
            return [f"{1e3 * each:.{1 if each < 0.1 else 0}f}" for each in seconds]

        fixed = [*ms(self.total[0], self.total[-1], self.total.min()), f"{SHARES[self.best]:.2f}"]
        search = ms(self.switching[-1], self.switching[0], min(self.switching), self.own_switching)
        return [self.name, *fixed, *ms(self.own_split), f"{self.own_share:.2f}", *search]


def modelled_panels(swept: Together, subject: Subject, slowdown: float) -> list[Panel]:
    """The searches are shown with the paper's slow CPU code, and without it."""
    share, ms = "the accelerator's share of the work", "modelled ms"
    hosts = {"the paper's CPU search": slowdown, "a CPU search as fast as its PageRank": 1}
    switching = [swept.switching, sweeps.switch_times(subject, subject.modelled())[0]]
    kernels = {name: subject.kernels(factor) for name, factor in hosts.items()}
    split = {name: sweeps.split_search_times(subject, each["CPU"], each["iGPU"]) for name, each in kernels.items()}
    members = dict(zip(("CPU", "iGPU"), 1e3 * swept.split.T, strict=True))
    by_threshold = {name: 1e3 * np.array(times[1:-1]) for name, times in zip(hosts, switching, strict=True)}
    return [
        Panel(f"Fig. 5: PageRank split, {swept.name}", share, f"{ms} an iteration", SHARES, members),
        Panel(f"BFS split, {swept.name}", share, ms, SHARES, {name: 1e3 * np.array(t) for name, t in split.items()}),
        Panel(f"BFS switched, {swept.name}", "threshold, nodes and edges", ms, THRESHOLDS[1:-1], by_threshold, "x"),
    ]
