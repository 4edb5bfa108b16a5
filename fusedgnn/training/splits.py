"""Training, validation and test parts: the data's own, or drawn from torch's seed."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from fusedgnn.training.settings import Settings

PARTS = ("train", "valid", "test")
_MASKS = dict(zip(PARTS, ("train_mask", "val_mask", "test_mask"), strict=True))
_AT_RANDOM = "to ignore times, pass --split-by random"


def has_masks(data: Data) -> bool:
    return any(name in data for name in _MASKS.values())


def masked_split(data: Data, labelled: Tensor, classes: Tensor | None = None) -> dict[str, Tensor]:
    """The labelled items under each of the data's masks. Without a validation part, a fifth of training's is drawn."""
    masks, has_validation = dict[str, Tensor](), "val_mask" in data and bool(data.val_mask.any())
    for part, name in _MASKS.items():
        if part == "valid" and not has_validation:
            items = masks["train"].nonzero().flatten()
            drawn = random_split(items, (0.4, 0.2, 0.4), "training labels", None if classes is None else classes[items])
            masks[part] = torch.zeros_like(labelled).index_fill_(0, drawn[part], True)
            masks["train"] &= ~masks[part]
            continue
        mask = getattr(data, name, None)
        if mask is None or mask.dtype != torch.bool or mask.shape != labelled.shape:
            raise ValueError(f"{name} must hold one boolean per label; --split draws a new split instead")
        masks[part] = mask & labelled
        if not masks[part].any():
            raise ValueError(f"{name} selects nothing that has a label; --split draws a new split instead")
    for first, second in combinations(PARTS, 2):
        if (masks[first] & masks[second]).any():
            raise ValueError(f"{_MASKS[first]} and {_MASKS[second]} overlap; --split draws a new split instead")
    return {part: mask.nonzero().flatten() for part, mask in masks.items()}


def times_of(data: Data, name: str) -> Tensor:
    """`node_time` or `edge_time`. Nodes without a time of their own date from their first edge, or else come last."""
    if name in data:
        return data[name].flatten()
    if name == "node_time" and "edge_time" in data:
        never = torch.full((data.num_nodes,), torch.inf, dtype=torch.float64)
        return never.scatter_reduce(0, data.edge_index.flatten().long(), data.edge_time.double().repeat(2), "amin")
    of_nodes = ", or the nodes' with --split-column" * (name == "node_time")
    raise ValueError(f"--split-by time needs times: name the edges' column with --time{of_nodes}")


def own_horizons(data: Data) -> Tensor:
    """A node with a time of its own knows what came before. One whose time is missing has always been there."""
    return data.node_time.flatten().double().nan_to_num(-torch.inf)


def part_horizons(times: Tensor, parts: dict[str, Tensor]) -> Tensor:
    """A node that dates from its first edge knows all until its part's last node appears; in the test part, all."""
    ends = torch.stack([times[parts["train"]].max(), times[parts["valid"]].max(), times.new_tensor(torch.inf)])
    return ends[torch.bucketize(times, ends)]


def split_in_time(items: Tensor, times: Tensor, shares: Sequence[float], what: str) -> dict[str, Tensor]:
    """The earliest items train, and the latest test. Items of one moment stay in one part."""
    if undated := int(times.isnan().sum()):
        raise ValueError(f"--split-by time: {undated:,} of the {len(items):,} {what} have no time; {_AT_RANDOM}")
    times, order = times.sort(stable=True)
    starts = (times[1:] != times[:-1]).nonzero().flatten() + 1
    if len(starts) < 2:
        raise ValueError(f"--split-by time: the {what} have too few different times for three parts; {_AT_RANDOM}")
    first = int((starts[:-1] - len(items) * shares[0] / sum(shares)).abs().argmin())
    second = first + 1 + int((starts[first + 1 :] - len(items) * sum(shares[:2]) / sum(shares)).abs().argmin())
    return dict(zip(PARTS, items[order].tensor_split(starts[[first, second]]), strict=True))


def split_pairs(pairs: Tensor, data: Data, settings: Settings) -> dict[str, Tensor]:
    """Splits `PairSet.pairs()` of the data's edges. In time, a pair counts from its first edge."""
    shares = settings.split or (80, 10, 10)
    if settings.split_by != "time":
        return random_split(pairs, shares, "edges")
    return split_in_time(pairs, first_times(pairs, data), shares, "edges")


def first_times(pairs: Tensor, data: Data) -> Tensor:
    """The time of each pair's first edge. The pairs are those of all the data's edges, in any order."""
    times, edges = times_of(data, "edge_time"), data.edge_index.T.long()
    kept, (numbers, order) = edges[:, 0] != edges[:, 1], _pair_numbers(pairs).sort()
    places = order[torch.searchsorted(numbers, _pair_numbers(edges[kept]))]
    return times.new_zeros(len(pairs)).scatter_reduce(0, places, times[kept], "amin", include_self=False)


def sides_of(data: Data) -> tuple[Tensor, Tensor] | None:
    """The two kinds of node, if all edges join them: by `node_type`, or else where no source is also a target."""
    if "node_type" in data and (data.node_type[data.edge_index] != 0).diff(dim=0).all():
        return (data.node_type == 0).nonzero().flatten(), (data.node_type != 0).nonzero().flatten()
    sources, targets = (ends.bincount(minlength=data.num_nodes) > 0 for ends in data.edge_index)
    return None if (sources & targets).any() else (sources.nonzero().flatten(), targets.nonzero().flatten())


def source_first(pairs: Tensor, sources: Tensor) -> Tensor:
    return pairs.where(torch.isin(pairs[:, :1], sources), pairs.flip(1))


def random_split(items: Tensor, shares: Sequence[float], what: str, classes: Tensor | None = None) -> dict[str, Tensor]:
    """Deals `items` out in the given shares; with `classes`, one for each item, every class in about those shares."""
    valid, test = (max(1, round(len(items) * share / sum(shares))) for share in shares[1:])
    if valid + test >= len(items):
        raise ValueError(f"{len(items)} {what} are too few to split into training, validation and test parts")
    order = torch.randperm(len(items))
    if classes is not None:
        # Spread each class evenly over [0, 1): then any stretch of the order holds the classes in proportion.
        order = order[classes[order].argsort(stable=True)]
        _, group, sizes = classes[order].unique_consecutive(return_inverse=True, return_counts=True)
        rank = torch.arange(len(items)) - (sizes.cumsum(0) - sizes)[group]
        order = order[((rank + 0.5).double() / sizes[group]).argsort(stable=True)]
    return dict(zip(PARTS, items[order].split([len(items) - valid - test, valid, test]), strict=True))


class PairSet:
    """A set of unordered pairs of different nodes, from whose complement pairs can be drawn.

    The pair (u, v) with u < v has the number v (v - 1) / 2 + u. Drawing among the unused numbers needs no
    retries, however dense the graph is.
    """

    def __init__(self, pairs: Tensor, num_nodes: int) -> None:
        self._numbers = _pair_numbers(pairs)[pairs[:, 0] != pairs[:, 1]].unique()
        self._unused_below = self._numbers - torch.arange(len(self._numbers))
        self.num_absent = num_nodes * (num_nodes - 1) // 2 - len(self._numbers)

    def pairs(self) -> Tensor:
        return _numbered_pairs(self._numbers)

    def contains(self, pairs: Tensor) -> Tensor:
        numbers = _pair_numbers(pairs)
        return self._numbers[torch.searchsorted(self._numbers, numbers).clamp(max=len(self._numbers) - 1)] == numbers

    def draw_absent(self, count: int, *, distinct: bool = False) -> Tensor:
        """`count` uniformly drawn pairs that are not in the set."""
        if distinct:
            generator = np.random.default_rng(int(torch.randint(2**62, ())))
            ranks = torch.from_numpy(generator.choice(self.num_absent, count, replace=False))
        else:
            ranks = torch.randint(self.num_absent, (count,))
        return self._pairs_of(ranks + torch.searchsorted(self._unused_below, ranks, right=True))

    def _pairs_of(self, numbers: Tensor) -> Tensor:
        return _numbered_pairs(numbers)


class CrossPairs(PairSet):
    """For drawing only: the absent pairs are those of a source and a target, numbered row by row."""

    def __init__(self, pairs: Tensor, sources: Tensor, targets: Tensor) -> None:
        self._sources, self._targets = sources, targets
        first, second = source_first(pairs, sources).T.contiguous()
        numbers = (torch.searchsorted(sources, first) * len(targets) + torch.searchsorted(targets, second)).unique()
        self._unused_below = numbers - torch.arange(len(numbers))
        self.num_absent = len(sources) * len(targets) - len(numbers)

    def _pairs_of(self, numbers: Tensor) -> Tensor:
        width = len(self._targets)
        return torch.stack([self._sources[numbers // width], self._targets[numbers % width]], dim=1)


def _pair_numbers(pairs: Tensor) -> Tensor:
    low, high = pairs.aminmax(dim=-1)
    return high * (high - 1) // 2 + low


def _numbered_pairs(numbers: Tensor) -> Tensor:
    high = ((1 + (1 + 8 * numbers.double()).sqrt()) / 2).long()
    high -= (high * (high - 1) // 2 > numbers).long()  # the square root may round across a whole number
    high += (high * (high + 1) // 2 <= numbers).long()
    return torch.stack([numbers - high * (high - 1) // 2, high], dim=1)
