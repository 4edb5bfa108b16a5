"""Training, validation and test parts: the data's own, or drawn from torch's seed."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

PARTS = ("train", "valid", "test")
_MASKS = dict(zip(PARTS, ("train_mask", "val_mask", "test_mask"), strict=True))


def has_masks(data: Data) -> bool:
    return any(name in data for name in _MASKS.values())


def masked_split(data: Data, labelled: Tensor) -> dict[str, Tensor]:
    """The labelled items under each of the data's masks."""
    masks = {}
    for part, name in _MASKS.items():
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
        low, high = pairs.amin(1), pairs.amax(1)
        self._numbers = (high * (high - 1) // 2 + low)[low != high].unique()
        self._unused_below = self._numbers - torch.arange(len(self._numbers))
        self.num_absent = num_nodes * (num_nodes - 1) // 2 - len(self._numbers)

    def pairs(self) -> Tensor:
        return _numbered_pairs(self._numbers)

    def draw_absent(self, count: int, *, distinct: bool = False) -> Tensor:
        """`count` uniformly drawn pairs that are not in the set."""
        if distinct:
            generator = np.random.default_rng(int(torch.randint(2**62, ())))
            ranks = torch.from_numpy(generator.choice(self.num_absent, count, replace=False))
        else:
            ranks = torch.randint(self.num_absent, (count,))
        return _numbered_pairs(ranks + torch.searchsorted(self._unused_below, ranks, right=True))


def _numbered_pairs(numbers: Tensor) -> Tensor:
    high = ((1 + (1 + 8 * numbers.double()).sqrt()) / 2).long()
    high -= (high * (high - 1) // 2 > numbers).long()  # the square root may round across a whole number
    high += (high * (high + 1) // 2 <= numbers).long()
    return torch.stack([numbers - high * (high - 1) // 2, high], dim=1)
