"""One step of each graph algorithm, as a program."""

from collections.abc import Iterator

from fusedgnn.program import functions as fn
from fusedgnn.program.catalogue import EDGE, FEATURE, PARAM, SOURCE, TARGET, WIDTH, program
from fusedgnn.program.expr import Axis, Expr, apply, degree, fold, operand, reduce, total, where
from fusedgnn.program.form import Program

SAMPLE = FEATURE
SPACE = Axis(WIDTH.order, wide=False)
CLIP = 5.0


def _dot(a: Expr, b: Expr) -> Expr:
    return fold("sum", a * b, a.axes[-1:])


def force2vec(kernel: str) -> Program:
    """The new rows of a batch: drawn to their neighbours, and pushed from the batch's negative samples."""
    own, other = operand("own", TARGET, WIDTH), operand("other", SOURCE, WIDTH)
    negative = operand("samples", PARAM, SAMPLE, WIDTH)
    if kernel == "sigmoid":
        pull = reduce("sum", apply("sigmoid", -_dot(own, other)) * other) * (1 / (degree() + 1))
        push = -apply("sigmoid", _dot(own, negative)) * negative
    else:
        near, far = own - other, own - negative
        pull = reduce("sum", fn.clamp(near * (-2 / (1 + _dot(near, near))), -CLIP, CLIP))
        squared = _dot(far, far)  # zero for a row that is its own negative
        push = fn.clamp(far * where(apply("lt", squared, 1e-30), 0, 2 / (squared * (1 + squared))), -CLIP, CLIP)
    return program("force2vec", own + operand("rate", PARAM) * (pull + fold("sum", push, [SAMPLE])))


def gosh() -> Program:
    """A logistic step over sampled edges. A `label` is 1 or 0, and a `gain` is bounded, so the step is too."""
    own, other = operand("own", TARGET, WIDTH), operand("other", SOURCE, WIDTH)
    error = (operand("label", EDGE) - apply("sigmoid", _dot(own, other))) * operand("gain", EDGE)
    return program("gosh", own + operand("rate", PARAM) * reduce("sum", error * other))


def attraction() -> Program:
    """Fruchterman and Reingold's spring, whose force is the square of its length; and three times its energy."""
    offset = operand("other", SOURCE, SPACE) - operand("own", TARGET, SPACE)
    squared = _dot(offset, offset)
    length = apply("sqrt", squared)
    return program("attraction", reduce("sum", offset * length), reduce("sum", squared * length))


def repulsion() -> Program:
    """From cells of points, with a force of their mass over their distance. Coincident points exert none."""
    offset = operand("own", TARGET, SPACE) - operand("centre", SOURCE, SPACE)
    return program("repulsion", reduce("sum", offset * (operand("mass", SOURCE) / (_dot(offset, offset) + 1e-9))))


def pagerank(weighted: bool) -> Program:
    """The new ranks, what each node sends along a unit of weight, the rank of dangling nodes, and the change."""
    share, spread = operand("share", SOURCE), operand("spread", TARGET)
    received = reduce("sum", share * operand("weight", EDGE) if weighted else share)
    received = received + operand("lost", PARAM) * operand("dangling", TARGET)
    rank = operand("damping", PARAM) * received + operand("teleport", TARGET)
    change = total(apply("abs", rank - operand("rank", TARGET)), TARGET)
    return program("pagerank", rank, rank * spread, total(where(spread, 0, rank), TARGET), change)


def out_weights(weighted: bool) -> Program:
    return program("degree", reduce("sum", operand("weight", EDGE), SOURCE) if weighted else degree(SOURCE))


def prebuilt() -> Iterator[tuple[Program, int]]:
    """Each program with the bits of the type that it runs in."""
    for step in (force2vec("student-t"), force2vec("sigmoid"), gosh(), attraction(), repulsion()):
        yield step, 32
    for weighted in (False, True):
        yield pagerank(weighted), 64
        yield out_weights(weighted), 64
