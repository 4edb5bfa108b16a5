"""Random nodes for the ends of negative links."""

import torch
from torch import Tensor


class Candidates:
    """The nodes of one type, ordered by time, so that those that exist at any moment come first."""

    def __init__(self, name: str, count: int, weights: Tensor | None, times: Tensor | None) -> None:
        self.count = count
        self.order = None if times is None else times.argsort(stable=True)
        self.times = None if times is None else times[self.order]
        self.cumulative = None
        if weights is not None:
            weights = weights.detach().to("cpu", torch.float64)
            if weights.shape != (count,) or not (weights >= 0).all() or not 0 < weights.sum() < torch.inf:
                raise ValueError(f"{name} must hold {count} finite weights that are not negative, and not all zero")
            self.cumulative = (weights if self.order is None else weights[self.order]).cumsum(0)

    def draw(self, count: int, times: Tensor | None, generator: torch.Generator) -> Tensor:
        """Each no later than its time. Where there is no such node, the earliest, as in PyG."""
        available = torch.full((count,), self.count, device="cpu")
        if self.times is not None and times is not None:
            available = torch.searchsorted(self.times, times, right=True).clamp_(min=1)
        points = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")
        if self.cumulative is None:
            places = (points * available).long()
        else:
            places = torch.searchsorted(self.cumulative, points * self.cumulative[available - 1], right=True)
        places = places.minimum(available - 1)
        return places if self.order is None else self.order[places]
