"""torch-scatter's `scatter_max` and `scatter_min`. Its other functions are plain torch, so are seen as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn.capture import spellings
from fusedgnn.capture.lazy import Lazy, foreign
from fusedgnn.tape.nodes import edges_dim

SIGNS = {foreign("scatter_max"): 1, foreign("scatter_min"): -1}
_MOST_EDGES = 1 << 24  # whose numbers float32 tells apart


def extreme(
    sign: int, stock: Callable[..., Any], src: Any, index: Tensor, dim: int, out: Any, dim_size: int | None
) -> tuple[Tensor, Tensor] | None:
    """In plain torch, for a watcher to see. The first edge to reach the extreme takes all of its gradient."""
    if type(src) is not Lazy or out is not None or src.dtype not in (torch.float32, torch.float64):
        return None
    ids = index if index.dim() == 1 else spellings.column(index, src)
    if dim not in (0, -src.dim()) or ids is None or edges_dim(src.value.node) or not len(src) == len(ids) < _MOST_EDGES:
        return None
    recorder = src.recorder
    shape = int(ids.max()) + 1 if dim_size is None else dim_size, *src.shape[1:]
    spread = ids.view(-1, *[1] * (src.dim() - 1))

    def reduced(start: float, values: Tensor, reduce: str) -> Tensor:
        return src.new_full(shape, start).scatter_reduce(0, spread.expand(src.shape), values, reduce)

    # As in its loop, neither NaN nor the type's lowest value ever wins.
    scores = src.detach() * sign
    valid = scores > torch.finfo(src.dtype).min
    scores = torch.where(valid, scores, -torch.inf)
    numbers = torch.arange(len(ids), dtype=src.dtype, device=src.device).view_as(spread)
    is_top = valid & (scores == reduced(-torch.inf, scores, "amax")[ids])
    wins = numbers == reduced(torch.inf, torch.where(is_top, numbers, torch.inf), "amin")[ids]
    result = reduced(0, torch.where(wins, src, 0), "sum")
    positions = partial(_positions, stock, ids.clone(), dim_size)
    return result, recorder.by_torch(positions, src, result, torch.int64)


def _positions(stock: Callable[..., Any], ids: Tensor, dim_size: int | None, src: Tensor) -> Tensor:
    return stock(src.detach(), ids, 0, None, dim_size)[1]
