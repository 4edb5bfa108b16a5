"""`compare`: a user's own model, run as written and accelerated."""

import copy
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data.data import BaseData

from fusedgnn import compat
from fusedgnn.backends.log import Entry, explain
from fusedgnn.backends.pool import empty_cache
from fusedgnn.bench import memory
from fusedgnn.bench.timing import medians
from fusedgnn.nn import accelerate, restore, watching

_SECONDS, _REPEATS = 1.0, 3


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Each pair is stock's figure, then the accelerated model's.

    Attributes:
        output_difference: The largest difference in an output, relative to stock's largest output.
        gradient_difference: The same for the gradients of parameters and inputs. None if there are none.
        seconds: The median time of a forward and a backward pass.
        peak_bytes: Above what was in use before them. None where the system does not tell.
        log: The entries of `explain` for one such step.
        in_eval_mode: Whether the differences were taken after `eval()`, since the two drew different random numbers.
    """

    output_difference: float
    gradient_difference: float | None
    seconds: tuple[float, float]
    peak_bytes: tuple[int, int] | None
    log: tuple[Entry, ...]
    in_eval_mode: bool

    def __str__(self) -> str:
        gradients = "" if self.gradient_difference is None else f", {self.gradient_difference:.1e} in gradients"
        mode = " (in eval mode: a kernel draws its own dropout masks)" * self.in_eval_mode
        stock, fused = (each * 1e3 for each in self.seconds)
        lines = [
            f"Largest relative difference: {self.output_difference:.1e} in outputs{gradients}{mode}",
            f"Time of a step: {stock:,.1f} ms as written, {fused:,.1f} ms accelerated ({stock / fused:.2f}x)",
        ]
        if self.peak_bytes:
            stock, fused = (each / 2**20 for each in self.peak_bytes)
            lines.append(f"Peak memory: {stock:,.1f} MiB as written, {fused:,.1f} MiB accelerated")
        ran = Counter(entry.op for entry in self.log if entry.fused)
        left = Counter(_described(entry) for entry in self.log if not entry.fused)
        lines.append("Fused: " + (", ".join(f"{op} x{count}" for op, count in ran.items()) or "nothing"))
        lines += [f"Not fused: {text} x{count}" for text, count in left.items()]
        if not self.log:
            lines.append("No gather or scatter over the edges of a graph was found.")
        return "\n".join(lines)


def _described(entry: Entry) -> str:
    return f"{entry.module or entry.op} ({entry.file}:{entry.line}): {entry.reason}"


class _Side:
    """A copy of the model with its own copy of the inputs, since a model may write to either."""

    def __init__(self, owner: Any, method: str | None, convert: Callable[[Any], Any], inputs: Any) -> None:
        self.model, self.inputs = convert(_stock_copy(owner)), _mapped(_copied, inputs)
        self.call = getattr(self.model, method) if method else self.model
        self.tensors = _tensors_in((self.inputs, list(self.model.parameters()) if isinstance(owner, Module) else []))
        self.gpus = sorted({each.get_device() for each in self.tensors if each.is_cuda})

    def step(self) -> list[Tensor]:
        outputs, gradients = self.results()
        for device in self.gpus:
            torch.cuda.synchronize(device)
        return [*outputs, *gradients]

    def results(self) -> tuple[list[Tensor], list[Tensor]]:
        args, kwargs = _mapped(_writable, self.inputs)
        outputs = _tensors_in(self.call(*args, **kwargs))
        learned = [each for each in self.tensors if each.requires_grad]
        if not learned or not (varying := [each for each in outputs if each.requires_grad]):
            return outputs, []
        if isinstance(self.model, Module):  # a reentrant checkpoint takes no list of inputs
            torch.autograd.backward(varying, list(map(_weights, varying)))
        else:  # whose own parameters are not copies
            torch.autograd.backward(varying, list(map(_weights, varying)), inputs=learned)
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in learned]
        for each in learned:
            each.grad = None
        return outputs, gradients

    def seeded(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """With the states that it leaves torch's generators in. Both sides start from the same."""
        with _same_random_numbers(self.gpus):
            return *self.results(), [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)]

    def peak_bytes(self) -> int:
        empty_cache()
        before = memory.reset_peak(*self.gpus[:1])
        self.step()
        return max(memory.peak(*self.gpus[:1]) - before, 0)


@contextmanager
def _same_random_numbers(gpus: list[int]) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _weights(output: Tensor) -> Tensor:
    """They differ along every dimension, since a plain sum has no gradient behind a softmax or a normalisation."""
    return _waves(output.shape, output.dtype, output.device)


@lru_cache(maxsize=8)
def _waves(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(1, shape.numel() + 1, dtype=torch.float64, device=device).sin().view(shape).to(dtype)


def _stock_copy(model: Any) -> Any:
    if not isinstance(model, Module):
        return restore(model) if watching.is_watched(model) else model
    # A tensor with a history, such as attention weights that a layer has kept, cannot be copied.
    held = _tensors_in([vars(module) for module in model.modules()])
    return restore(copy.deepcopy(model, {id(each): each.detach().clone() for each in held if not each.is_leaf}))


def _copied(tensor: Tensor) -> Tensor:
    leaf = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    leaf.had_a_history = not tensor.is_leaf  # type: ignore[attr-defined]
    return leaf


def _writable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.had_a_history else tensor  # type: ignore[attr-defined]


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """In new containers: models often rebind `data.x`, and then could not be given the same object again."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, BaseData):
            return copy.copy(leaf).apply(of_leaf)
        if is_dataclass(type(leaf)):
            leaf = copy.copy(leaf)
            for field in fields(leaf):
                object.__setattr__(leaf, field.name, _mapped(function, getattr(leaf, field.name)))
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return compat.tree_map(of_leaf, value)


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def _difference(stock: list[Tensor], fused: list[Tensor]) -> float:
    """Values that are not finite must be the same on both sides."""
    if [each.shape for each in stock] != [each.shape for each in fused]:
        return float("inf")
    largest = worst = 0.0
    for pair in zip(stock, fused, strict=True):
        want, got = (each.detach().to_dense().to(torch.promote_types(each.dtype, torch.float64)) for each in pair)
        if want.numel():
            same = (want == got) | (want.isnan() & got.isnan())
            largest = max(largest, want.abs().nan_to_num(0, 0).max().item())
            worst = max(worst, torch.where(same, 0, want - got).abs().nan_to_num(torch.inf, torch.inf).max().item())
    return worst / (largest or 1)


def compare(model: Callable[..., Any], /, *inputs: Any, **named_inputs: Any) -> Comparison:
    """Run a module, one of its methods or a function as written and accelerated, and print how the two differ.

    The model, the inputs and the random state stay as they were. Under `torch.no_grad()` it compares inference.
    """
    if isinstance(model, type) or not callable(model):
        raise ValueError(f"model must be a torch.nn.Module or a function, not {type(model).__name__}")
    method = model.__name__ if isinstance(getattr(model, "__self__", None), Module) else None
    owner = model.__self__ if method else getattr(model, "_orig_mod", model)  # type: ignore[attr-defined]
    side, options = partial(_Side, owner, method, inputs=(inputs, named_inputs)), watching.options_within(owner)
    stock, fused = side(lambda each: each), side(partial(accelerate, **options._asdict()))
    with _same_random_numbers(stock.gpus), warnings.catch_warnings():
        warnings.filterwarnings("ignore", watching.NOTHING_FUSED.format(".*").partition(";")[0])
        want, got = stock.seeded(), fused.seeded()
        if not want[0]:
            raise ValueError("the model returns no tensor, so there is nothing to compare")
        if in_eval_mode := getattr(owner, "training", False) and not all(map(torch.equal, want[2], got[2])):
            want, got = (
                side(Module.eval).seeded(),
                side(lambda each: accelerate(each, prefer=options.prefer).eval()).seeded(),
            )
        differences = _difference(want[0], got[0]), _difference(want[1], got[1]) if want[1] or got[1] else None
        del want, got
        with explain() as log:
            fused.step()
        peaks = (stock.peak_bytes(), fused.peak_bytes()) if stock.gpus or sys.platform == "linux" else None
        seconds = medians({"stock": stock.step, "fused": fused.step}, _SECONDS, _REPEATS)
    _waves.cache_clear()
    comparison = Comparison(*differences, (seconds["stock"], seconds["fused"]), peaks, tuple(log), in_eval_mode)
    print(comparison)
    return comparison
