"""Run a user's model without leaving a mark on it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from fusedgnn import compat

Model = Callable[..., Any]


def check_model(model: Model) -> None:
    if not callable(model):
        raise ValueError(f"model must be a module or a function, not {type(model).__name__}")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Also those of PyG's `Data`."""
    leaves = [leaf.to_dict() if hasattr(leaf, "to_dict") else leaf for leaf in compat.tree_leaves(tree)]
    return [leaf for leaf in compat.tree_leaves(leaves) if isinstance(leaf, torch.Tensor)]


def run_once(model: Model, inputs: Sequence[Any], backward: bool) -> list[torch.Tensor]:
    """The outputs of inference, or of the forward and backward passes. A module's `grad` fields stay as they are."""
    with torch.set_grad_enabled(backward):
        results = tensors_in(model(*inputs))
    if not backward:
        return results
    outputs = [output for output in results if output.requires_grad]
    if not outputs:
        raise ValueError("backward=True, but the model returns no tensor that requires a gradient")
    seeds = [torch.ones_like(output) for output in outputs]
    if isinstance(model, torch.nn.Module):
        wanted = [tensor for tensor in (*model.parameters(), *tensors_in(inputs)) if tensor.requires_grad]
        torch.autograd.grad(outputs, wanted, seeds, allow_unused=True)
    else:
        torch.autograd.backward(outputs, seeds)
    return results


@contextmanager
def unchanged(model: Model) -> Iterator[None]:
    """Put back the random generator, and a module's buffers, such as running means."""
    buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
    saved = [(buffer, buffer.clone()) for buffer in buffers if not is_lazy(buffer)]
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            for buffer, values in saved:
                if buffer.layout is torch.strided and buffer.shape == values.shape and not buffer.equal(values):
                    buffer.detach().copy_(values)
