"""Seeded random programs over the whole expression form, and their derivatives on any back end."""

import random
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

import fusedgnn as fg
from fusedgnn.backends import selection
from fusedgnn.backends.tuning import observing
from fusedgnn.graph import internal
from fusedgnn.ops.run import run, signature
from fusedgnn.program import catalogue, expr
from fusedgnn.program import functions as fn
from fusedgnn.program.expr import Axis, Domain, apply, where

AXES = (Axis(0, wide=True), Axis(1, wide=False), Axis(2, wide=True), Axis(3, wide=False))
ITEMS = [(), (1,), (1,), (2,), (2,), (1, 2), (1, 2), (0,), (0, 2), (0, 1), (1, 3), (2, 3)]
TABLE_ROWS = 3

# Arguments stay in range, and jumps are shifted off the values that programs hit exactly, such as 0 and 1.
POSITIVE_ONLY = ("sqrt", "log", "log1p", "reciprocal", "rsqrt")
GROWING = ("exp", "expm1", "square")
BINARY = [
    *(lambda a, b, op=op: apply(op, a, b) for op in ("add", "sub", "mul", "mul", "mul", "max", "min")),
    lambda a, b: apply("atan2", a, b * b + 0.5) / (b * b + 0.5),
    lambda a, b: apply("pow", a * a + 0.5, apply("tanh", b)),
    lambda a, b: where(apply("lt", a, b + 0.137), a, b * 0.5),
    lambda a, b: apply("le", a + 0.291, b) * a,
    lambda a, b: where(apply("eq", apply("floor", a + 0.413), 0), b, a),
    lambda a, b: apply("ne", apply("floor", a + 0.413), 0) + b,
    lambda a, b: where(apply("floor", b + 0.413), a, 0.25),
    lambda a, b: fn.clamp(a, -0.713, b + 0.319),
]


class _Builder:
    def __init__(self, seed, detaches):
        self.rng = random.Random(seed)
        self.items = [tuple(AXES[i] for i in item) for item in self.rng.sample(ITEMS, 3)]
        self.detaches = detaches
        self.made = []

    def value(self, depth):
        rng = self.rng
        if self.made and rng.random() < 0.15:
            return rng.choice(self.made)
        forms = (self.unary, self.binary, self.fold, self.matmul, self.reduce, self.softmax, self.other)
        value = rng.choices(forms, (3, 6, 2, 1, 2, 1, 2))[0](depth - 1) if depth > 0 else self.leaf()
        self.made.append(value)
        return value

    def operand(self, domain, axes):
        return expr.operand(f"x{len(self.made)}{domain}{[axis.order for axis in axes]}", domain, *axes)

    def leaf(self):
        domain = self.rng.choices(list(Domain), (2, 4, 3, 2, 1))[0]
        value = self.operand(domain, self.rng.choice([*self.items, *self.items, ()]))
        return expr.lookup(value, expr.integer("kind", Domain.EDGE)) if domain is Domain.TABLE else value

    def unary(self, depth):
        name, x = self.rng.choice(sorted(fn.UNARY)), self.value(depth)
        return fn.UNARY[name](x * x + 0.5 if name in POSITIVE_ONLY else apply("sin", x) if name in GROWING else x)

    def binary(self, depth):
        return self.rng.choice(BINARY)(self.value(depth), self.value(self.rng.randint(0, depth)))

    def fold(self, depth):
        x, kind = self.value(depth), self.rng.choice(["sum", "sum", "prod", "max", "min", "norm"])
        axes = self.rng.sample(x.axes, self.rng.randint(min(1, len(x.axes)), len(x.axes)))
        if kind == "norm":
            return fn.norm(x + 0.173, axes)
        if kind == "prod":  # near 1, with some exact zeros
            x = where(apply("lt", x, -1.913), x - apply("detach", x) if self.detaches else 0, 1 + apply("sin", x) * 0.1)
        return expr.fold(kind, x, axes)

    def matmul(self, depth):
        x = self.value(depth)
        inner = [axis for axis in x.axes if axis.wide][:1]
        matrix = self.operand(Domain.PARAM, (AXES[0], AXES[2]))
        return expr.fold("sum", x * matrix, inner or [AXES[0]]) * 0.25

    def reduce(self, depth):
        x, side = self.value(depth), self.rng.choice([Domain.TARGET, Domain.TARGET, Domain.SOURCE])
        kind = self.rng.choice(["sum", "sum", "max", "min", "prod"])
        if kind == "prod":
            return expr.reduce(kind, 1 + apply("sin", x) / (expr.degree(side) + 2), side)
        if kind == "sum":
            return expr.reduce(kind, x, side) / (expr.degree(side) + 1)
        return where(expr.degree(side), expr.reduce(kind, x, side), 0)

    def softmax(self, depth):
        return fn.softmax(apply("sin", self.value(depth)) * 3) * self.value(0)

    def other(self, depth):
        x, choice = self.value(depth), self.rng.randrange(5)
        if choice == 0:
            return fn.dropout(x, expr.integer("seed", Domain.PARAM), expr.const(0.25), salt=self.rng.randrange(3))
        if choice == 1 and x.domain in expr.SIDES:
            return expr.total(x, x.domain) * 0.1
        if choice == 2 and self.detaches:
            return apply("detach", x) * x
        if choice == 3:
            return expr.expand(x, self.rng.choice([Domain.EDGE, *expr.SIDES]))
        return x * self.rng.choice([-1.5, 0.5, 1])

    def output(self, depth):
        x, reducer = self.value(depth), self.rng.choice([*fn.REDUCERS, "sum", "none", None])
        return fn.aggregate(reducer, x) if reducer else x


@cache
def random_program(seed, depth=3):
    builder = _Builder(seed, detaches=seed % 2)
    return catalogue.program("random", *(builder.output(depth - i) for i in range(builder.rng.choice([1, 1, 2, 3]))))


def random_graph(seed, hubs=False):
    """Bipartite, with duplicates, self-loops, empty rows and rows longer than a block; a third get new self-loops."""
    generator = torch.Generator().manual_seed(seed)
    sources, targets = (13, 11) if seed % 2 else (11, 13)

    def ids(limit, count):
        return torch.randint(limit, (count,), generator=generator)

    long = 2100 if hubs else 70
    parts = [(ids(sources - 1, 30), ids(targets - 2, 30)), (ids(sources - 1, long), ids(1, long) + 4)]
    parts.append((ids(1, long) + 2, ids(targets - 2, long)))
    index = torch.cat([torch.stack(part) for part in parts], dim=1)
    index = index[:, torch.randperm(index.shape[1], generator=generator)]
    graph = fg.Graph.from_edge_index(index, size=(sources, targets))
    return internal.with_loops(graph) if seed % 3 == 0 else graph


class Case:
    """A program with tensors for it. `extents` maps each axis's order to its size."""

    def __init__(self, program, graph, seed, dtype=torch.float64, extents=None):
        rng, self.seed = random.Random(seed), seed
        self.program, self.graph = program, graph
        extents = extents or {a.order: rng.choice([1, 5, 16, 19] if a.wide else [1, 2, 3, 5]) for a in program.axes}
        counts = {"source": graph.num_sources, "target": graph.num_targets, "edge": graph.num_edges}
        generator = torch.Generator().manual_seed(seed)
        self.floats, self.integers = {}, {}
        for value in program.operands:
            rows = [] if value.domain is Domain.PARAM else [counts.get(value.domain, TABLE_ROWS)]
            if value.op == "integer":
                self.integers[value.attr] = torch.randint(TABLE_ROWS if rows else 1 << 62, rows, generator=generator)
            else:
                shape = rows + [extents[axis.order] for axis in value.axes]
                self.floats[value.attr] = torch.randn(shape, generator=generator).to(dtype)

    @classmethod
    def random(cls, seed, depth=3, hubs=False, **options):
        return cls(random_program(seed, depth), random_graph(seed, hubs), seed, **options)

    def __call__(self, *floats):
        tensors = {**dict(zip(self.floats, floats, strict=True)), **self.integers}
        return tuple(run(signature(_itself, self.program), self.graph, tensors))

    def derivatives(self, order, dtype=None):
        """The outputs, and then `order` times the gradient of a random projection of the last results."""
        inputs = [
            tensor.to(dtype or tensor.dtype, copy=True).requires_grad_(order > 0) for tensor in self.floats.values()
        ]
        results = [list(self(*inputs))]
        for level in range(order):
            # The square makes each cotangent depend on the inputs too.
            loss = sum((out * self._like(out, i) + out * out / 8).sum() for i, out in enumerate(results[-1]))
            found = [None] * len(inputs)
            if loss.requires_grad:
                found = torch.autograd.grad(loss, inputs, create_graph=level + 1 < order, allow_unused=True)
            results.append([torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)])
        return [[tensor.detach() for tensor in level] for level in results]

    def tangents(self):
        inputs = tuple(self.floats.values())
        return list(torch.func.jvp(self, inputs, tuple(self._like(x, i) for i, x in enumerate(inputs)))[1])

    def _like(self, tensor, salt):
        return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(self.seed + salt)).to(tensor.dtype)


def _itself(program):
    return program


def assert_agree(actual, expected, tolerance=1e-8):
    """Nested lists of tensors, each to a tolerance relative to its largest value."""
    if isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_agree(one, other, tolerance)
    else:
        scale = 1 + (float(expected.abs().max()) if expected.numel() else 0)
        torch.testing.assert_close(actual.to(expected.dtype), expected, rtol=0, atol=tolerance * scale)


@contextmanager
def using(instance):
    """Run on a back end of the test's own, as if a plug-in had registered it."""
    with mock.patch.object(selection, "_plugin", return_value=lambda: instance), fg.backend(instance.name):
        yield instance


@contextmanager
def fused():
    """Fail unless something ran in the block, and all of it as kernels."""
    with fg.explain() as log:
        yield log
    assert log
    assert [entry for entry in log if not entry.fused] == []


def scheduled(schedule):
    """A context in which every pass runs on this schedule."""
    return observing(lambda _, launch: setattr(launch, "schedule", lambda: schedule))
