"""What the loaders share: a random seed for each batch, and the choice of where features are sliced."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fusedgnn import compat
from fusedgnn.sampling.sampler import Subgraph
from fusedgnn.sampling.slicing import Slicer
from fusedgnn.sampling.source import Source


class Drawn(NamedTuple):
    """A batch without its features. `extras` are attributes to set, each under its node or edge type and its name."""

    subgraph: Subgraph
    extras: dict[tuple[Any, str], Any]


Draw = Callable[[Tensor, int], Drawn]  # from positions among the inputs, and a random seed


class SamplingLoader(DataLoader):
    """Each batch's random seed is made here and sent along with its inputs, so the workers have no say in it."""

    def __init__(
        self,
        source: Source,
        draw: Draw,
        num_inputs: int,
        weight_attr: str | None,
        transform: Callable[[Any], Any] | None,
        filter_per_worker: bool | None,
        options: dict[str, Any],
    ) -> None:
        refuse(self, dataset=options.pop("dataset", None), collate_fn=options.pop("collate_fn", None))
        self.data = source.data
        self.transform = transform
        self.filter_per_worker = not self.data.is_cuda if filter_per_worker is None else filter_per_worker
        self._draw = partial(_drawn, draw)
        self._facts = source.num_nodes, source.num_edges, weight_attr
        self._epoch_seed = [0]  # shared with persistent workers' index sampler, which must not refer to the loader
        inputs: Any = _Positions(num_inputs)
        DataLoader.__init__(self, inputs, collate_fn=self._draw, **options)

    # A subclass may also derive from PyG's loader, only to be taken for one.
    _get_iterator = compat.data_loader_iterator

    def __call__(self, index: Tensor | Sequence[int]) -> Any:
        """The batch of the inputs at these positions."""
        return self._assembler()(self._draw((index, self._random_seed())))

    def __iter__(self) -> Any:
        self._epoch_seed[0] = self._random_seed()
        if self._iterator is not None:  # torch draws a seed for each epoch's workers, unless they persist
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.generator)
        assemble = self._assembler()
        self.collate_fn = partial(_chain, self._draw, assemble) if self.filter_per_worker else self._draw
        results = super().__iter__()
        return results if self.filter_per_worker else map(assemble, results)

    @property
    def _index_sampler(self) -> Any:
        return _Seeded(super()._index_sampler, self._epoch_seed)

    def _random_seed(self) -> int:
        return int(torch.randint(2**62, (), generator=self.generator, device="cpu"))

    def _assembler(self) -> Callable[[Drawn], Any]:
        return partial(_assemble, Slicer(self.data, *self._facts), self.transform)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@dataclass(frozen=True)
class _Positions:
    """A data set that hands on whatever it is asked for."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))

    def __getitem__(self, request: Any) -> Any:
        return request

    __getitems__ = __getitem__


@dataclass(frozen=True)
class _Seeded:
    batches: Any
    epoch_seed: list[int]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        random = np.random.default_rng(self.epoch_seed[0])
        return ((index, int(random.integers(2**62))) for index in self.batches)


def _drawn(draw: Draw, request: Any) -> Drawn:
    index, random_seed = request
    return draw(torch.as_tensor(index, dtype=torch.int64, device="cpu").reshape(-1), random_seed)


def _assemble(slicer: Slicer, transform: Callable[[Any], Any] | None, drawn: Drawn) -> Any:
    batch = slicer(drawn.subgraph)
    for (kind, name), value in drawn.extras.items():
        (batch if kind is None else batch[kind])[name] = value
    return batch if transform is None else transform(batch)


def _chain(first: Callable[[Any], Any], second: Callable[[Any], Any], argument: Any) -> Any:
    return second(first(argument))


def refuse(loader: SamplingLoader, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"fusedgnn's {type(loader).__name__} does not support the argument {name}")


def rows(values: Tensor | None, positions: Tensor) -> Tensor | None:
    return None if values is None else values[positions]
