"""Which rank holds each node, and the plan by which ranks fetch rows from one another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedgnn.distributed import ranks


class Directory:
    """Numbers all nodes by rank and then by row. Sorting by these slots groups nodes by their owner."""

    def __init__(self, node_ids: Tensor) -> None:
        self.node_of_slot = ranks.gather(node_ids)
        count = len(self.node_of_slot)
        if not torch.equal(self.node_of_slot.sort().values, torch.arange(count)):
            raise ValueError(f"the ranks' node_ids must together hold each id from 0 to {count - 1} exactly once")
        self._slots = torch.empty(count, dtype=torch.long).index_copy_(0, self.node_of_slot, torch.arange(count))
        self.starts = torch.tensor([0, *ranks.exchange_counts([len(node_ids)] * ranks.size())]).cumsum(0)
        self.first = int(self.starts[ranks.rank()])

    def slots(self, node_ids: Tensor) -> Tensor:
        node_ids = node_ids.cpu().long()
        outside = node_ids[(node_ids < 0) | (node_ids >= len(self._slots))]
        if len(outside):
            raise IndexError(f"node {int(outside[0])} is outside the graph, which has {len(self._slots)} nodes")
        return self._slots[node_ids]


class Exchange:
    """Fetches the rows of some slots, in ascending order, and returns their gradients. All ranks make one together."""

    def __init__(self, directory: Directory, slots: Tensor, device: torch.device) -> None:
        self.num_received = len(slots)
        self.received = torch.searchsorted(slots, directory.starts).diff().tolist()
        self.sent = ranks.exchange_counts(self.received)
        asked = slots.new_empty(sum(self.sent))
        ranks.start_exchange(slots, self.received, asked, self.sent)()
        self.sent_rows = (asked - directory.first).to(device)

    def start(self, rows: Tensor, into: Tensor) -> Callable[[], None]:
        """Starts to fill `into` from the owners' `rows`. Returns the function that waits."""
        return ranks.start_exchange(rows.index_select(0, self.sent_rows), self.sent, into, self.received)

    def start_return(self, gradient: Tensor) -> Callable[[Tensor], Tensor]:
        """Starts to send fetched rows' gradients home. Returns the function that adds what arrives to its argument."""
        arriving = gradient.new_empty((len(self.sent_rows), *gradient.shape[1:]))
        wait = ranks.start_exchange(gradient.contiguous(), self.received, arriving, self.sent)

        def finish(own: Tensor) -> Tensor:
            wait()
            return own.index_add_(0, self.sent_rows, arriving)

        return finish

    def fetch(self, rows: Tensor) -> Tensor:
        """The whole exchange, under autograd."""
        return _Fetch.apply(self, rows)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, rows: Tensor) -> Tensor:
        ctx.exchange, ctx.shape = exchange, rows.shape
        fetched = rows.new_empty((exchange.num_received, *rows.shape[1:]))
        exchange.start(rows, fetched)()
        return fetched

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        refuse_second_derivatives()
        return None, ctx.exchange.start_return(gradient)(gradient.new_zeros(ctx.shape))


def refuse_second_derivatives() -> None:
    """Call it in a backward pass. `once_differentiable` would let some second derivatives come out incomplete."""
    if torch.is_grad_enabled():
        raise ValueError("create_graph=True cannot work across ranks: only first derivatives are exchanged")
