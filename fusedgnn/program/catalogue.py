"""The programs behind the named operations and the layers."""

from collections.abc import Iterator

from fusedgnn.program import functions as fn
from fusedgnn.program.expr import Axis, Domain, Expr, apply, degree, fold, integer, operand, walk
from fusedgnn.program.form import Program
from fusedgnn.program.fusedmm import message as five_steps

FEATURE = Axis(0, wide=True)  # of edge features, before their projection
HEAD = Axis(1, wide=False)
WIDTH = Axis(2, wide=True)
VALUE_WIDTH = Axis(3, wide=True)
PARAM, SOURCE, TARGET, EDGE = Domain.PARAM, Domain.SOURCE, Domain.TARGET, Domain.EDGE

SDDMM_OPS = ("dot", "add", "sub", "mul")
DROPOUTS = ("", "mask", "seed")  # none, by an operand that torch has drawn, or drawn in the kernel


def program(name: str, *outputs: Expr) -> Program:
    """A program whose operands are passed by name."""
    operands = [value for value in walk(outputs) if value.op in ("operand", "integer")]
    return Program(name, tuple(sorted(operands, key=lambda value: value.attr)), outputs)


def degrees() -> Program:
    return program("degree", degree())


def weighted_degrees() -> Program:
    return program("degree", fn.aggregate("sum", operand("weight", EDGE)))


def spmm(reduce: str, weighted: bool, normalised: bool = False, biased: bool = False) -> Program:
    """`normalised` scales each message by a factor of its source and one of its target, as GCN does."""
    scale = operand("weight", EDGE) if weighted else 1.0
    if normalised:
        scale = scale * operand("source_scale", SOURCE)
    out = fn.aggregate(reduce, operand("x", SOURCE, WIDTH) * scale)
    if normalised:
        out = out * operand("target_scale", TARGET)
    return program("spmm", out + operand("bias", PARAM, WIDTH) if biased else out)


def sddmm(op: str) -> Program:
    source, target = operand("source", SOURCE, HEAD, WIDTH), operand("target", TARGET, HEAD, WIDTH)
    return program("sddmm", fold("sum", source * target, [WIDTH]) if op == "dot" else apply(op, source, target))


def edge_softmax() -> Program:
    return program("edge_softmax", fn.softmax(operand("scores", EDGE, HEAD)))


def _dropped(weights: Expr, dropout: str) -> Expr:
    if dropout == "mask":
        return weights * operand("mask", EDGE, HEAD)
    return fn.dropout(weights, integer("seed", PARAM), operand("rate", PARAM)) if dropout else weights


def attention(dropout: str) -> Program:
    query, key = operand("query", TARGET, HEAD, WIDTH), operand("key", SOURCE, HEAD, WIDTH)
    weights = fn.softmax(fold("sum", query * key, [WIDTH]) * operand("scale", PARAM))
    return program(
        "attention", fn.aggregate("sum", _dropped(weights, dropout) * operand("value", SOURCE, HEAD, VALUE_WIDTH))
    )


def fusedmm(chosen: tuple[str, str, str, str], aop: str, weighted: bool) -> Program:
    x, y = operand("x", TARGET, WIDTH), operand("y", SOURCE, WIDTH)
    message = five_steps(chosen, x, y, operand("scale", PARAM), fn.call, lambda kind, value: fold(kind, value, [WIDTH]))
    return program("fusedmm", fn.aggregate(aop, message * operand("weight", EDGE) if weighted else message))


def common_uses() -> Iterator[tuple[Program, list[set[str]]]]:
    """The programs to prebuild, each with the sets of operands whose gradients are commonly wanted."""
    yield degrees(), []
    yield weighted_degrees(), [{"weight"}]
    for reduce in fn.REDUCERS:
        yield spmm(reduce, False), [{"x"}]
        yield spmm(reduce, True), [{"x"}, {"weight"}, {"x", "weight"}]
    for biased in (False, True):
        yield spmm("sum", False, True, biased), [{"x", "bias"}]
        yield spmm("sum", True, True, biased), [{"x", "bias"}, {"x", "bias", "weight", "source_scale", "target_scale"}]
    for op in SDDMM_OPS:
        yield sddmm(op), [{"source", "target"}]
    for weighted in (False, True):
        yield fusedmm(("mul", "sum", "sigmoid", "mul"), "sum", weighted), [{"x", "y"}]
    yield edge_softmax(), [{"scores"}]
    for dropout in DROPOUTS:
        yield attention(dropout), [{"query", "key", "value"}]
