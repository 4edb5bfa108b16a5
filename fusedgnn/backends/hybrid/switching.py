"""A search that gives each level to the device that will take less time for it (after Hong et al., 2011)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn.backends.cpu.search import CpuSearcher
from fusedgnn.backends.hybrid.member import Member
from fusedgnn.backends.search import Frontier, bottom_up_work, out_degrees
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Unavailable

_RUNS = 2  # the first also builds layouts and kernels


class Cost(NamedTuple):
    """Of a level, in seconds."""

    fixed: float
    per_work: float


class _Seat:
    """A member's own search, which hears of reached nodes only when it is next needed."""

    def __init__(self, member: Member, structure: Structure) -> None:
        backend: Any = member.backend
        if not (member.sharing or hasattr(backend, "searcher")):
            raise ValueError(f"the {backend.name} back end cannot search, so a hybrid of it cannot either")
        self.device = member.device
        self.searcher = (CpuSearcher if member.sharing else backend.searcher)(member.structure(structure))
        self.unheard: list[Tensor] = []

    def expand(self, member: Member, frontier: Frontier) -> tuple[Tensor, Tensor]:
        home, there = frontier.nodes.device, self.device
        self.searcher.visit((self.unheard[0] if len(self.unheard) == 1 else torch.cat(self.unheard)).to(there))
        self.unheard.clear()
        level = frontier._replace(nodes=frontier.nodes.to(there))
        nodes, parents = self.searcher.expand(level)
        if member.sharing:
            member.sharing.ran_level(level)
        return nodes.to(home), parents.to(home)


def measure(member: Member, structure: Structure, bottom_up: bool) -> Cost:
    """From a level with little work and one with much, transfers included."""
    count, degrees = structure.num_sources, out_degrees(structure)
    everyone = torch.arange(count, device=structure.device)
    samples: list[tuple[int, float]] = []
    for nodes in (everyone[::8], degrees.argmin()[None]):
        # Bottom-up, the work is in what is unreached.
        reached = everyone if bottom_up and len(samples) else nodes
        edges, unreached_edges = int(degrees[nodes].sum()), int(degrees.sum() - degrees[reached].sum())
        work = bottom_up_work(count, count - len(reached), unreached_edges) if bottom_up else edges + len(nodes)
        times = []
        for _ in range(_RUNS):
            seat = _Seat(member, structure)
            seat.searcher.visit(reached.to(member.device))
            seat.unheard.append(nodes)
            level = Frontier(nodes, edges, bottom_up, work)
            times.append(member.timed(partial(seat.expand, member, level))[1])
        samples.append((work, min(times)))
    (much, slow), (little, quick) = samples
    per_work = max(slow - quick, 0) / max(much - little, 1)
    return Cost(quick - per_work * little, per_work)


def _cost(member: Member, structure: Structure, bottom_up: bool) -> Cost:
    try:
        return measure(member, structure, bottom_up)
    except Unavailable:  # a GPU machine need not have the C kernels
        return Cost(math.inf, 0)


class SwitchingSearcher:
    def __init__(
        self, members: Sequence[Member], structure: Structure, costs: dict[bool, list[Cost]], threshold: float | None
    ) -> None:
        """`costs` are each member's for each direction. Without a `threshold`, missing ones get measured and added."""
        self.members, self.structure, self.costs, self.threshold = members, structure, costs, threshold
        # Members that share memory share the search's state too, so a switch hands nothing over.
        shared = all(member.sharing for member in members)
        self.seats = [_Seat(member, structure) for member in members[: 1 if shared else None]]
        self.backends: list[str] = []  # that ran each level

    def visit(self, nodes: Tensor) -> None:
        for seat in self.seats:
            seat.unheard.append(nodes)

    def expand(self, frontier: Frontier) -> tuple[Tensor, Tensor]:
        turn = self._cheaper(frontier) if self.threshold is None else int(frontier.work >= self.threshold)
        self.backends.append(self.members[turn].backend.name)
        return self.seats[turn % len(self.seats)].expand(self.members[turn], frontier)

    def _cheaper(self, frontier: Frontier) -> int:
        direction = frontier.bottom_up
        if direction not in self.costs:
            self.costs[direction] = [_cost(member, self.structure, direction) for member in self.members]
        seconds = [cost.fixed + cost.per_work * frontier.work for cost in self.costs[direction]]
        return seconds.index(min(seconds))
