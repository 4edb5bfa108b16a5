"""Take a GPU's paths through the library on the interpreter's tensors."""

from contextlib import contextmanager
from unittest import mock

import torch

import fusedgnn as fg


@contextmanager
def as_on_a_gpu(device, **options):
    """With no GPU, tensors deny that they are on the CPU."""
    where = {"is_cpu": False, "is_cuda": True} if device == "cpu" else {"is_cuda": torch.Tensor.is_cuda}
    with mock.patch.multiple(torch.Tensor, **where), fg.backend("cuda", **options):
        yield
