"""A case is the source of a model and of an experiment on it. This file runs one, and holds what cases import.

The source defines `experiment(convert, note, change)`. That passes its model through `convert`, gives `note` all that
is to be compared, and yields between its passes. The random state is compared after each pass.
"""

import re
import zlib
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch_geometric.nn import MessagePassing

# A type that is named without `torch.` is one that the case computes in, and is widened to find the true result.
_NARROW = re.compile(r"(?<![.\w])(?:float32|bfloat16)\b")


@dataclass
class Case:
    name: str
    source: str

    @property
    def eps(self):
        """Of the coarsest type that is computed in."""
        return max(torch.finfo(getattr(torch, each)).eps for each in ["float64", *_NARROW.findall(self.source)])

    @property
    def changes_inputs(self):
        return "if change:" in self.source

    def run(self, convert=lambda layer: layer, widen=False, change=True):
        """All that the experiment noted in each of its passes, and what it raised.

        With `widen` it computes in float64, and without `change` it leaves the inputs alone between the passes.
        """
        passes = [defaultdict(list)]

        def note(name, value):
            seen = (value.detach().clone(), value.requires_grad) if torch.is_tensor(value) else value
            passes[-1][name].append(seen)

        names = {"__name__": __name__}
        exec(compile(_NARROW.sub("float64", self.source) if widen else self.source, f"<{self.name}>", "exec"), names)
        torch.default_generator.manual_seed(0)
        try:
            for _ in names["experiment"](convert, note, change):
                note("random state", _random_state())
                passes.append(defaultdict(list))
        except Exception as error:
            return SimpleNamespace(passes=passes[:-1], error=error)
        note("random state", _random_state())
        return SimpleNamespace(passes=passes, error=None)


def _random_state():
    return zlib.crc32(torch.get_rng_state().numpy())


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: -grad)


class Base(MessagePassing):
    def _set_jittable_templates(self, raise_on_error=False):
        """PyG would search this file for the source of each generated class."""


@torch.jit.script
def scripted(x):
    return (x * x.sigmoid()).view(x.size(0), 2, x.size(1) // 2).transpose(1, 2).reshape(x.shape)


@torch.jit.script
def scripted_write(x):
    return x.mul_(0.5)


@torch.jit.script
def scripted_rows(table, ids):
    return table[ids, :]


@torch.jit.script
def scripted_total(values, ids, rows: int, turns: int = 1):
    out = torch.zeros([rows, values.size(1)], dtype=values.dtype, device=values.device)
    for turn in range(turns):
        out.index_add_(0, ids, values if turn == 0 else values * turn)
    return out


def grid(*shape):
    """Few values, so that ties and bounds are met, and with few digits, so that every type holds them."""
    return torch.randint(-4, 5, shape) / 4


def weighed(tensor):
    """A loss that gives each element its own gradient."""
    return (tensor * (torch.arange(tensor.numel()) % 5 - 1.5).view(tensor.shape)).sum()


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def hooked(value, name, note):
    """A copy with a hook, which raises if it is called without a gradient."""
    value = value * 1
    if value.requires_grad:
        value.register_hook(lambda grad: note(f"hook of {name}", grad) or grad * 2)
    return value


def exported(tensor):
    """The tensor's bytes, as NumPy sees them through DLPack."""
    return np.from_dlpack(tensor.detach().unsqueeze(-1).view(torch.uint8))
