"""Interpret a program in plain torch: the specification, the test oracle and the fallback.

It stores every per-edge value, so it needs as much memory as gather and scatter do.
"""

import warnings
from collections.abc import Callable
from functools import cache
from string import ascii_letters

import torch

from fusedgnn.backends.log import record
from fusedgnn.backends.protocol import Job, Tensors, accumulation_dtype
from fusedgnn.program.expr import COMPARISONS, NEUTRAL, Axes, Domain, Expr, const_value, walk
from fusedgnn.program.rules import folded_axes

_RENAMED: dict[str, Callable[..., torch.Tensor]] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "detach": torch.Tensor.detach,
    "expand": lambda value: value,
}
_LOW_32 = 0xFFFFFFFF


class ReferenceBackend:
    name = "reference"
    differentiable = True

    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        has_kernels = job.structure.device.type in ("cpu", "cuda")
        return interpret(
            job, operands, "the reference back end was chosen" if has_kernels else "no kernels for this device"
        )


def interpret(job: Job, operands: Tensors, reason: str) -> list[torch.Tensor]:
    record(job.program.name, "reference", reason)
    interpreter = Interpreter(job, operands)
    with torch.autocast(interpreter.device.type, enabled=False):
        return interpreter.outputs()


def fall_back(job: Job, operands: Tensors, reason: Exception) -> list[torch.Tensor]:
    """For a back end that cannot have its kernels."""
    _warn_once(str(reason))
    return interpret(job, operands, str(reason))


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fusedgnn is using its slower reference back end: {reason}", RuntimeWarning, stacklevel=2)


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D & _LOW_32
    x = (x ^ (x >> 15)) * 0x846CA68B & _LOW_32
    return x ^ (x >> 16)


def is_product_sum(value: Expr) -> bool:
    """A matrix product, whose terms would take far more memory than its factors."""
    if value.op != "fold" or value.attr != "sum" or value.args[0].op != "mul":
        return False
    return all(factor.axes != value.args[0].axes for factor in value.args[0].args)


class Interpreter:
    """A value is a tensor of shape [items, *all axes], with 1 for axes that it lacks and for a parameter's items."""

    def __init__(self, job: Job, operands: Tensors) -> None:
        self.job = job
        self.extents = dict(zip(job.program.axes, job.extents, strict=True))
        self.given = {name: t for name, t in zip(job.program.operands, operands, strict=True) if t is not None}
        self.device = job.structure.device
        self.dtype = accumulation_dtype([*job.dtypes, *(tensor.dtype for tensor in self.given.values())])
        self.ends = job.structure.endpoints(self.device)
        self.values: dict[Expr, torch.Tensor] = {}

    def outputs(self) -> list[torch.Tensor]:
        results = []
        for output, dtype in zip(self.job.program.outputs, self.job.dtypes, strict=True):
            self._evaluate(output)
            result = self.values[output]
            if output.domain is Domain.EDGE and self.ends.ids is not None:
                every_id = result.new_zeros(self.job.structure.num_edges, *result.shape[1:])
                result = every_id.index_add(0, self.ends.ids, result)
            item = [self.extents[axis] for axis in output.axes]
            result = result.reshape(item if output.domain is Domain.PARAM else [len(result), *item])
            results.append(result.to(dtype, copy=True, memory_format=torch.contiguous_format))
        return results

    def _evaluate(self, root: Expr) -> None:
        for value in walk([root], stop=lambda part: part in self.values or is_product_sum(part)):
            if value not in self.values:
                self._store(value)

    def _store(self, value: Expr) -> None:
        result = self._compute(value)
        items = len(result) if value.domain is Domain.TABLE else self._count(value.domain)
        self.values[value] = result.expand(items, *self._item(value.axes))

    def _count(self, domain: Domain) -> int:
        if domain is Domain.EDGE:
            return len(self.ends.source)
        return 1 if domain is Domain.PARAM else self.job.structure.count(domain)

    def _item(self, axes: Axes) -> list[int]:
        return [extent if axis in axes else 1 for axis, extent in self.extents.items()]

    def _nodes(self, side: Domain) -> torch.Tensor:
        return self.ends.target if side is Domain.TARGET else self.ends.source

    def _at(self, value: Expr, domain: Domain) -> torch.Tensor:
        """The value for each item of a domain."""
        result = self.values[value]
        if value.domain is Domain.PARAM:
            return result.expand(self._count(domain), *result.shape[1:])
        return result if value.domain is domain else result.index_select(0, self._nodes(value.domain))

    def _compute(self, value: Expr) -> torch.Tensor:
        args = value.args
        match value.op:
            case "operand" | "integer":
                return self._operand(value)
            case "const":
                return torch.full((), const_value(value), dtype=self.dtype, device=self.device)
            case "degree":
                degrees = torch.bincount(self._nodes(value.domain), minlength=self._count(value.domain))
                return degrees.to(self.dtype).view(len(degrees), *self._item(()))
            case "uniform":
                return self._uniform(value)
            case "fold":
                return self._fold(value)
            case "reduce":
                terms = self._at(args[0], Domain.EDGE)
                return _reduce(value.attr, terms, self._nodes(value.domain), self._count(value.domain))
            case "total":
                return self.values[args[0]].sum(0, keepdim=True)
            case "lookup":
                return self.values[args[0]].index_select(0, self.values[args[1]].flatten())
            case "scatter":
                return _reduce("sum", self.values[args[0]], self.values[args[1]].flatten(), len(self.given[args[2]]))
        function = _RENAMED.get(value.op) or getattr(torch, value.op)
        result = function(*(self._at(arg, value.domain) for arg in args))
        return result.to(self.dtype) if value.op in COMPARISONS else result

    def _operand(self, value: Expr) -> torch.Tensor:
        tensor = self.given[value]
        if value.domain is Domain.EDGE and self.ends.ids is not None:
            tensor = tensor.index_select(0, self.ends.ids)
        tensor = tensor if value.op == "integer" else tensor.to(self.dtype)
        return tensor.reshape(1 if value.domain is Domain.PARAM else len(tensor), *self._item(value.axes))

    def _fold(self, value: Expr) -> torch.Tensor:
        (term,), folded = value.args, folded_axes(value)
        if is_product_sum(value):
            for factor in term.args:
                self._evaluate(factor)
            factors = [self.values[f] if f.domain is Domain.PARAM else self._at(f, value.domain) for f in term.args]
            return self._contracted(factors, value.axes)
        result = self.values[term]
        dims = [1 + i for i, axis in enumerate(self.extents) if axis in folded]
        if value.attr != "prod":
            return getattr(result, {"sum": "sum", "max": "amax", "min": "amin"}[value.attr])(dims, keepdim=True)
        for dim in dims:
            result = result.prod(dim, keepdim=True)
        return result

    def _contracted(self, factors: list[torch.Tensor], kept: Axes, over_items: bool = False) -> torch.Tensor:
        letters = dict(zip(self.extents, ascii_letters, strict=False))
        every, result = (
            "Z" + "".join(letters.values()),
            "Z" * (not over_items) + "".join(map(letters.__getitem__, kept)),
        )
        product = torch.einsum(f"{every},{every}->{result}", *factors)
        return product.reshape(1 if over_items else len(product), *self._item(kept))

    def _uniform(self, value: Expr) -> torch.Tensor:
        """The generator of `csrc/simd/random.h`."""
        seed, item = self.values[value.args[0]], self._item(value.axes)
        ids = torch.arange(self._count(Domain.EDGE), device=self.device) if self.ends.ids is None else self.ends.ids
        ids = ids.view(len(ids), *self._item(()))
        key = _mix((_mix((seed ^ ids) & _LOW_32) + (seed >> 32) + (ids >> 32)) & _LOW_32)
        position = torch.arange(torch.Size(item).numel(), device=self.device).view(item)
        return (_mix((key + value.attr + (position + 1) * 0x9E3779B9) & _LOW_32) >> 8).to(self.dtype) * 2.0**-24


def _reduce(kind: str, terms: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
    start = terms.new_full((count, *terms.shape[1:]), NEUTRAL[kind])
    if kind == "sum":
        return start.index_add(0, rows, terms)
    degrees = torch.bincount(rows, minlength=count)
    if kind == "prod":
        return _products(terms, rows, degrees)
    broadcast = [1] * (terms.dim() - 1)
    index = rows.view(len(rows), *broadcast).expand_as(terms)
    # torch shares the gradient with a starting value that ties, even one left out. NaN ties with nothing.
    extremes = (start * torch.nan).scatter_reduce(0, index, terms, f"a{kind}", include_self=False)
    return torch.where(degrees.view(count, *broadcast) > 0, extremes, start)


def _products(terms: torch.Tensor, rows: torch.Tensor, degrees: torch.Tensor) -> torch.Tensor:
    """A scan by doubling, since `scatter_reduce` gives a product a forward-mode derivative of zero without a word."""
    rows, order = rows.sort(stable=True)
    running = terms.index_select(0, order)
    for power in range(int(degrees.max()).bit_length() if len(rows) else 0):
        shift = 1 << power
        same_row = (rows[shift:] == rows[:-shift]).view(len(rows) - shift, *[1] * (terms.dim() - 1))
        running = torch.cat([running[:shift], running[shift:] * torch.where(same_row, running[:-shift], 1)])
    running = torch.cat([terms.new_ones(1, *terms.shape[1:]), running])
    return running.index_select(0, degrees.cumsum(0) * (degrees > 0))
