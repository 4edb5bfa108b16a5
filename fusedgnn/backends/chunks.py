"""Run a program on a bounded chunk of edges at a time, in torch, so that its products go to the device's GEMM library.

There is one sweep over the edges for each level of dependent reductions. A sweep reduces to both ends at once, so it
does each product once. Nothing per edge outlives its chunk, unless it is an output.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.backends.reference import Interpreter, is_product_sum
from fusedgnn.graph.structure import Endpoints
from fusedgnn.program.expr import NEUTRAL, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.products import as_outer
from fusedgnn.program.sweeps import levels

# The same for every program: the gradient of a max needs the very bits of the forward pass, and so the same GEMM calls.
CHUNK_EDGES = 1 << 16

_Step = tuple[Expr, list[Expr]]  # a value, and those that are dead after it
_SCATTERED_AS = {"max": "amax", "min": "amin", "prod": "prod"}


def run_in_chunks(job: Job, operands: Tensors) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(job.structure.device.type, enabled=False):
        return _Chunks(job, operands).outputs()


def _inputs(value: Expr) -> tuple[Expr, ...]:
    """A product reads its factors, and never makes its terms."""
    if outer := as_outer(value):
        return outer.args
    return value.args[0].args if is_product_sum(value) else value.args[:2] if value.op == "scatter" else value.args


def _sums_chunks(value: Expr) -> bool:
    return value.op in ("reduce", "scatter") or as_outer(value) is not None


def _in_order(roots: Iterable[Expr], only_edges: bool = False) -> list[Expr]:
    found: dict[Expr, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            found[value] = None
        elif value not in found:
            inputs = [each for each in _inputs(value) if each.domain is Domain.EDGE or not only_edges]
            stack += [(value, True), *((each, False) for each in inputs)]
    return list(found)


@lru_cache(maxsize=1024)
def _sweeps(program: Program) -> list[list[_Step]]:
    every = _in_order(program.outputs)
    known = levels(every, _sums_chunks, _inputs)
    turns = {value: known[value] - _sums_chunks(value) for value in every}
    results = [v for v in every if _sums_chunks(v) or (v.domain is Domain.EDGE and v in program.outputs)]
    sweeps = []
    for level in sorted({turns[value] for value in results}):
        order = _in_order([value for value in results if turns[value] == level], only_edges=True)
        last_use = {each: value for value in order for each in (value, *_inputs(value)) if each.domain is Domain.EDGE}
        sweeps.append([(value, [each for each, user in last_use.items() if user is value]) for value in order])
    return sweeps


class _Chunks(Interpreter):
    def outputs(self) -> list[Tensor]:
        whole, results = self.ends, dict[Expr, Tensor]()
        for steps in _sweeps(self.job.program):
            for value, _ in steps:
                for each in _inputs(value):
                    if each.domain is not Domain.EDGE:
                        self._evaluate(each)
            new = {v: self._start(v) for v, _ in steps if v not in results and self._is_result(v)}
            for rows in self._chunks(whole):
                for value, dead in steps:
                    if value.domain is Domain.EDGE:
                        self._store(value)
                    if value in new:
                        self._collect(value, new[value], rows)
                    for each in dead:
                        del self.values[each]
            self.ends = whole
            results |= new
            self.values |= {value: result for value, result in new.items() if value.domain is not Domain.EDGE}
        self.values |= results
        return super().outputs()

    def _is_result(self, value: Expr) -> bool:
        return value.domain is not Domain.EDGE or value in self.job.program.outputs

    def _chunks(self, whole: Endpoints) -> Iterator[slice]:
        for start in range(0, len(whole.source), CHUNK_EDGES):
            rows = slice(start, min(start + CHUNK_EDGES, len(whole.source)))
            ids = torch.arange(rows.start, rows.stop, device=self.device) if whole.ids is None else whole.ids[rows]
            self.ends = Endpoints(whole.source[rows], whole.target[rows], ids)
            yield rows

    def _start(self, value: Expr) -> Tensor:
        count = len(self.given[value.args[2]]) if value.op == "scatter" else self._count(value.domain)
        neutral = NEUTRAL[value.attr] if value.op == "reduce" else 0
        return torch.full((count, *self._item(value.axes)), neutral, dtype=self.dtype, device=self.device)

    def _collect(self, value: Expr, result: Tensor, rows: slice) -> None:
        if value.domain is Domain.EDGE:
            result[rows] = self.values[value]
        elif outer := as_outer(value):
            result += self._contracted([self.values[each] for each in outer.args], value.axes, over_items=True)
        else:
            terms = self._at(value.args[0], Domain.EDGE)
            nodes = self.values[value.args[1]].flatten() if value.op == "scatter" else self._nodes(value.domain)
            if value.attr in _SCATTERED_AS:
                nodes = nodes.view(-1, *self._item(())).expand_as(terms)
                result.scatter_reduce_(0, nodes, terms, _SCATTERED_AS[value.attr])
            else:
                result.index_add_(0, nodes, terms)
