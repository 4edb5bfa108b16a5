"""How an exported graph holds a program: the stored format, and the operators that run it.

Version 1 is these operators' schemas, the text of `Program`, and the archive of `native/carried.py`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends.selection import current_key
from fusedgnn.native import carried
from fusedgnn.ops import autograd, dense
from fusedgnn.program.expr import Domain
from fusedgnn.program.form import parse

VERSION = 1
#: During the first call of a model whose kernels the user trusts, until they are loaded.
trusting = ContextVar("trusting", default=False)


def _run(version: int, kernels: Tensor | None, text: str, index: Tensor, *rest: Any) -> list[Tensor]:
    if version != VERSION:
        raise ValueError(f"the model was exported in format {version}, and this fusedgnn reads {VERSION}; upgrade it")
    if kernels is not None and trusting.get():
        carried.adopt(kernels.cpu().numpy().tobytes())
        trusting.set(False)
    rest = (*rest[:3], rest[3] or [], *rest[4:])  # AOTInductor gives None for no extents
    _check_frozen(*rest[-1])
    _check_shapes(text, index, *rest)
    return autograd.run_opaque(text, current_key(index.device), index, *rest)


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    _check_frozen(x, matrix, bias)
    return dense.linear(x, matrix.T, bias)


def _relu(x: Tensor) -> Tensor:
    _check_frozen(x)
    return dense.relu(x.contiguous())


def _check_frozen(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
        raise RuntimeError("an exported model has no gradient; leave its parameters frozen, or call it under no_grad")


def _check_shapes(text: str, index: Tensor, sources: int, targets: int, loops: bool, extents: Any, *rest: Any) -> None:
    """Kernels trust them, and torch does not check every size that an exported graph assumes."""
    program, edges = parse(text), index.shape[1] + (min(sources, targets) if loops else 0)
    rows = {Domain.SOURCE: [sources], Domain.TARGET: [targets], Domain.EDGE: [edges], Domain.PARAM: []}
    extent_of = dict(zip(program.axes, extents, strict=True))
    for value, tensor in zip(program.operands, rest[-1], strict=True):
        if tensor is not None:
            shape = [*rows.get(value.domain, tensor.shape[:1]), *map(extent_of.get, value.axes)]
            if list(tensor.shape) != shape:
                raise ValueError(f"the inputs' sizes do not fit: {program.name} needs {shape}, not {[*tensor.shape]}")


_library = torch.library.Library("fusedgnn", "FRAGMENT")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, compat.never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedgnn::{name}", fake, lib=_library)


_define(
    "exported(int version, Tensor? kernels, str program, Tensor index, SymInt sources, SymInt targets, bool loops, "
    "SymInt[] extents, int[] dtypes, Tensor?[] operands) -> Tensor[]",
    _run,
    lambda version, kernels, text, *rest: autograd.run_fake(text, "", *rest),
)
_define("linear(Tensor x, Tensor matrix, Tensor? bias) -> Tensor", _linear, lambda x, matrix, bias: x @ matrix)
_define("relu(Tensor x) -> Tensor", _relu, lambda x: x.new_empty(x.shape))
