"""Each node's best candidates, found in blocks of rows so that the matrix of all scores never exists."""

from collections.abc import Callable

import torch
from scipy.sparse import csr_array
from torch import Tensor

VALUES_AT_ONCE = 1 << 22


def top_unseen(
    score: Callable[[Tensor], Tensor], nodes: Tensor, candidates: Tensor, seen: Tensor, top: int, cost: int = 1
) -> tuple[Tensor, Tensor]:
    """The scores and the ids, [nodes, top], best first. Where candidates run out, the score is minus infinity.

    Args:
        score: Gives a new matrix of some nodes by all the candidates.
        seen: [pairs, 2]: a node and a candidate that it must not get.
        cost: The values that `score` holds for each pair.
    """
    count = 1 + max(int(ids.max()) if ids.numel() else 0 for ids in (nodes, candidates, seen))
    column = torch.full((count,), -1).index_copy_(0, candidates, torch.arange(len(candidates)))
    seen = seen[column[seen[:, 1]] >= 0]
    entries = torch.ones(len(seen), dtype=torch.bool).numpy(), (seen[:, 0].numpy(), column[seen[:, 1]].numpy())
    barred, top = csr_array(entries, shape=(count, len(candidates))), min(top, len(candidates))
    # Results are written in place: small tensors kept between large freed ones would fragment the heap.
    scores, chosen = torch.empty(len(nodes), top), torch.empty(len(nodes), top, dtype=torch.long)
    step = max(VALUES_AT_ONCE // max(cost * len(candidates), 1), 1)
    for start in range(0, len(nodes), step):
        block = score(rows := nodes[start : start + step])
        block[tuple(torch.from_numpy(index).long() for index in barred[rows.numpy()].nonzero())] = -torch.inf
        scores[start : start + step], chosen[start : start + step] = block.topk(top)
    return scores, candidates[chosen]
