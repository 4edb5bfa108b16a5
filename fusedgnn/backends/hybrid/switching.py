"""A search that gives each level to the device that will take less time for it (after Hong et al., 2011)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
        if not hasattr(backend, "searcher"):
            raise ValueError(f"the {backend.name} back end cannot search, so a hybrid of it cannot either")
        self.member, self.searcher = member, backend.searcher(member.structure(structure))
        self.unheard: list[Tensor] = []

    def expand(self, frontier: Frontier) -> tuple[Tensor, Tensor]:
        home, there = frontier.nodes.device, self.member.device
        self.searcher.visit(torch.cat(self.unheard).to(there))
        self.unheard.clear()
        nodes, parents = self.searcher.expand(frontier._replace(nodes=frontier.nodes.to(there)))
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
            times.append(member.timed(lambda seat=seat, level=level: seat.expand(level))[1])  # type: ignore[misc]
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
    def __init__(self, members: Sequence[Member], structure: Structure, costs: dict[bool, list[Cost]]) -> None:
        """`costs` are each member's for each direction. Those that are missing get measured, and added."""
        self.structure, self.costs = structure, costs
        self.seats = [_Seat(member, structure) for member in members]
        self.backends: list[str] = []  # that ran each level

    def visit(self, nodes: Tensor) -> None:
        for seat in self.seats:
            seat.unheard.append(nodes)

    def expand(self, frontier: Frontier) -> tuple[Tensor, Tensor]:
        direction = frontier.bottom_up
        if direction not in self.costs:
            self.costs[direction] = [_cost(seat.member, self.structure, direction) for seat in self.seats]
        seconds = [cost.fixed + cost.per_work * frontier.work for cost in self.costs[direction]]
        seat = self.seats[seconds.index(min(seconds))]
        self.backends.append(seat.member.backend.name)
        return seat.expand(frontier)
