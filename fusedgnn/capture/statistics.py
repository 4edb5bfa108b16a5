"""BatchNorm's running statistics, which are updated once a kernel has seen the batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture.values import Value


def moments(batch: Tensor) -> tuple[Tensor, Tensor]:
    batch = batch.detach().to(torch.promote_types(batch.dtype, torch.float32))
    return torch.var_mean(batch, (0, *range(2, batch.dim())), correction=0)


def may_wait(*running: Tensor) -> bool:
    """Only torch may be able to read them. A checkpoint's second run may end at any saved tensor."""
    storages = [each.untyped_storage() for each in running]
    is_private = all(each.resizable() and not (each.device.type == "cpu" and each.is_shared()) for each in storages)
    return is_private and compat.saved_tensor_hooks() is None


class Update(NamedTuple):
    """The running variance and mean, and the values of the batch's."""

    running: tuple[Tensor, Tensor]
    momentum: float
    moments: list[Value]

    def touches(self, tensor: Tensor) -> bool:
        return any(compat.shares_memory(each, tensor) for each in self.running)

    def apply(self) -> None:
        (variance, mean), count = self.moments, self.moments[0].edges.count
        with variance.edges.modes.restored():
            for running, batch in zip(self.running, (variance.real * (count / (count - 1)), mean.real), strict=True):
                running.data.lerp_(batch.detach().to(running.dtype), self.momentum)  # torch's too leaves the version
