"""The operand by which an attention program drops weights: torch's mask, or the seed of a kernel's own."""

from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends.cpu import draws
from fusedgnn.graph import Graph, internal
from fusedgnn.ops.run import Scalar


def check_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {rate}")


def seed_operands(rate: float, device: torch.device) -> dict[str, Any]:
    """The seed comes from torch's generator, so it follows `manual_seed` and replays under checkpointing."""
    return {"seed": torch.randint(1 << 62, (), device=device), "rate": Scalar(rate)}


def mask(rate: float, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """What torch's dropout would multiply a tensor by. A GPU's draws depend on the type."""
    if torch.compiler.is_compiling():
        return torch.dropout(torch.ones(shape, dtype=dtype, device=device), rate, True)
    if device.type == "cpu" and (drawn := draws.mask(shape, dtype, rate)) is not None:
        return drawn
    with compat.without_function_modes():  # a watcher would defer the draw
        return torch.dropout(torch.ones(shape, dtype=dtype, device=device), rate, True)


def looped_mask(rate: float, graph: Graph, heads: int, dtype: torch.dtype, by_rows: bool) -> Tensor:
    """`mask` for the edges of `with_loops(graph)`, drawn in the order of `listed_ids`."""
    index, loops, device = internal.index(graph), min(graph.num_sources, graph.num_targets), graph.device
    shape = (graph.num_edges + loops, heads)
    if torch.compiler.is_compiling():  # which merges no calls of `empty`, and so no two draws
        return torch.ops.fusedgnn.looped_mask(torch.empty(shape, dtype=dtype, device=device), index, rate, by_rows)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # where the loops cannot be counted
        return mask(rate, shape, dtype, device)

    def find() -> Tensor | None:
        return listed_ids(index, loops, by_rows).to(device) if by_rows or (index[0] == index[1]).any() else None

    ids = internal.structure(graph).derived(("listed ids", by_rows), find)
    return mask(rate, shape, dtype, device) if ids is None else _mask_at(ids, rate, shape, dtype)


def listed_ids(index: Tensor, loops: int, by_rows: bool) -> Tensor:
    """The edge ids in PyG's order after it replaces self-loops: new ones last, or sorted into a matrix's rows."""
    ids = torch.cat([index[0] != index[1], index.new_ones(loops, dtype=torch.bool)]).nonzero()[:, 0]
    if not by_rows:
        return ids
    sources, targets = torch.cat([index.long(), torch.arange(loops, device=index.device).expand(2, -1)], 1)[:, ids]
    return ids[(targets * (1 << 31) + sources).argsort(stable=True)]


def _mask_at(ids: Tensor, rate: float, shape: Any, dtype: torch.dtype) -> Tensor:
    drawn = mask(rate, (len(ids), shape[1]), dtype, ids.device)
    whole = drawn.new_zeros(shape)
    return whole.index_copy_(0, ids, drawn) if compat.is_plain_eager() else whole.index_copy(0, ids, drawn)


def _looped_mask(like: Tensor, index: Tensor, rate: float, by_rows: bool) -> Tensor:
    return _mask_at(
        listed_ids(index, len(like) - index.shape[1], by_rows).to(like.device), rate, like.shape, like.dtype
    )


# The number of draws depends on the edges' values. Within an operator, that breaks no compiled graph.
_library = torch.library.Library("fusedgnn", "FRAGMENT")
_library.define(
    "looped_mask(Tensor like, Tensor index, float rate, bool by_rows) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
_library.impl("looped_mask", _looped_mask, "CompositeExplicitAutograd")
torch.library.register_fake("fusedgnn::looped_mask", lambda like, *_: like.new_empty(like.shape), lib=_library)
