"""The `balanced` method: anneal METIS's partition, or SCOTCH's or a re-weighted one where that promises more.

Moves of single nodes even out a mesh. Where a dense core does most of the talking, they cannot: the core must be shared
among more parts, and each of those filled up with a whole quiet region. `spread` builds such starts.
"""

import numpy as np

from fusedgnn.partition.cutters import metis
from fusedgnn.partition.pieces import Piece, capped
from fusedgnn.partition.plan import Partition
from fusedgnn.partition.refinement import COLD, HOT, TRIAL, Problem

_MOST_COST = 1.08  # relative to METIS's
_RECOVERY = 1.05  # the cost that a full run can be expected to win back from a trial
_SKEWED = 1.35  # largest volume over the mean
# A part whose volume is above the first number times the mean gets smaller, by the second number's power of the excess.
_MILD, _MEDIUM, _STRONG = (1.5, 1.25), (1.15, 1.6), (1.1, 2.2)
_WEIGHT_STEPS = 64
_NEGLIGIBLE = 0.05  # of a part's load


def no_worse_than(problem: Problem, whole: Piece, found: np.ndarray, starts: list[np.ndarray], seed: int) -> np.ndarray:
    """`found`, unless a start has a lower largest volume: annealing cannot undo an unlucky cut. Balance comes first."""

    def judged(assignment: np.ndarray) -> Partition:
        return Partition.from_assignment(problem.graph, assignment, problem.topology)

    def rank(candidate: Partition) -> tuple[bool, int]:
        return not problem.is_balanced(candidate.assignment.numpy()), int(candidate.part_volumes.max())

    best = judged(found)
    # In a hierarchy, a lower volume is no gain if it crowds the slow links.
    allowed = _MOST_COST * best.cost if len(problem.topology.shape) > 1 else np.inf
    for start in map(judged, starts):
        if rank(start)[1] < rank(best)[1] and start.cost <= allowed:
            refined = judged(balance_volumes(problem, whole, start.assignment.numpy(), True, seed))
            best = min((each for each in (best, refined, start) if each.cost <= allowed), key=rank)
    return best.assignment.numpy()


def balance_volumes(problem: Problem, whole: Piece, start: np.ndarray, innermost: bool, seed: int) -> np.ndarray:
    """Improve on `start`. An outer level is judged by its traffic, since its links are the slow ones."""
    first = Partition.from_assignment(problem.graph, start, problem.topology)
    allowed = max(_MOST_COST * first.cost, 1)

    def rank(candidate: Partition, margin: float = 1) -> tuple[bool, float, float]:
        largest = int(candidate.part_volumes.max())
        quality = largest * candidate.cost**0.25 if innermost else candidate.cost * largest**0.25
        return not problem.is_balanced(candidate.assignment.numpy()), max(candidate.cost / allowed, margin), quality

    trial, temperature = problem.refined(start, HOT, TRIAL, seed), HOT
    if trial.cost > _RECOVERY * first.cost:
        trial, temperature = problem.refined(start, COLD, TRIAL, seed), COLD
    trials = [trial]
    volumes = trial.part_volumes.numpy()

    def spread_out(threshold: float, power: float) -> Partition:
        return problem.refined(spread(whole, trial, volumes, threshold, power, seed), temperature, TRIAL, seed)

    if innermost and volumes.max() > _SKEWED * volumes.mean():
        trials.append(spread_out(*_MEDIUM))
        trials.append(spread_out(*(_MILD if trials[-1].cost > _RECOVERY * allowed else _STRONG)))

    finished = []
    for promising in sorted(trials, key=lambda candidate: rank(candidate, _RECOVERY)):
        finished.append(problem.refined(promising.assignment.numpy(), temperature, 1, seed + 1))
        if promising is trial or finished[-1].cost <= allowed:
            break
    untouched = [first] if problem.is_balanced(start) else []
    return min([*finished, *trials, *untouched], key=rank).assignment.numpy()


def spread(
    whole: Piece, partition: Partition, burdens: np.ndarray, threshold: float, power: float, seed: int
) -> np.ndarray:
    """Cut each group of sibling parts anew, so that the parts with high `burdens` go into smaller pieces."""
    siblings = partition.topology.shape[-1]
    assignment = partition.assignment.numpy().copy()
    burdens = burdens.reshape(-1, siblings)
    heat = np.maximum(burdens / (threshold * np.maximum(burdens.mean(1, keepdims=True), 1)), 1) ** power
    for group, members, piece in whole.split(assignment // siblings, len(burdens)):
        # The extra weight asks for this many more parts, which the quietest ones give up.
        extra = min(round(heat[group].sum() - siblings), siblings // 2)
        quiet = np.zeros(siblings, np.int32)
        quiet[np.argsort(burdens[group], kind="stable")[:extra]] = 1
        old = assignment[members] % siblings
        sides = list(piece.split(quiet[old], 2))
        if len(sides) < 2:
            continue
        (_, busy, busy_piece), (_, filler, filler_piece) = sides
        heavier = np.rint(_WEIGHT_STEPS * heat[group, old[busy]] * busy_piece.weights).astype(np.int64)
        cores = metis(busy_piece._replace(weights=capped(heavier, siblings)), siblings, seed)
        share = piece.weights.sum() / siblings
        room = share - np.bincount(cores, busy_piece.weights, siblings)
        takers = np.flatnonzero(room > _NEGLIGIBLE * share)
        if len(takers):
            fills = takers[metis(filler_piece, len(takers), seed, shares=room[takers])]
            assignment[members[busy]], assignment[members[filler]] = group * siblings + cores, group * siblings + fills
    return assignment
