"""The programs behind the layers. Each gives one output per reducer, then any extras."""

import math
from collections.abc import Callable, Iterator

from fusedgnn.program import functions as fn
from fusedgnn.program.catalogue import (
    DROPOUTS,
    EDGE,
    FEATURE,
    HEAD,
    PARAM,
    SOURCE,
    TARGET,
    VALUE_WIDTH,
    WIDTH,
    _dropped,
    program,
    spmm,
)
from fusedgnn.program.expr import NEUTRAL, Axis, Expr, apply, fold, operand, reduce, substitute, where
from fusedgnn.program.form import Program

RAW_FEATURE = Axis(4, wide=True)  # of edge features that are never projected per edge, so it varies fastest
Reducers = tuple[str, ...]


def aggregation(reducers: Reducers, weighted: bool, normalised: bool, biased: bool) -> Program:
    return program("spmm", *(spmm(reducer, weighted, normalised, biased).outputs[0] for reducer in reducers))


def first_extreme(reducer: str, weighted: bool, normalised: bool) -> Program:
    """A max or min that takes, of tied edges, the one of lowest rank. That edge gets the whole gradient."""
    message, rank = operand("x", SOURCE, WIDTH), operand("rank", EDGE)
    if weighted:
        message = message * operand("weight", EDGE)
    if normalised:
        message = message * operand("source_scale", SOURCE) * operand("target_scale", TARGET)
    is_extreme = where(apply("eq", message, message), apply("eq", message, reduce(reducer, message)), 1)  # as NaN is
    first = reduce("min", where(is_extreme, rank, math.inf))
    return program("spmm", reduce("sum", where(apply("eq", rank, first), message, 0)))


def gin(reducer: str, weighted: bool) -> Program:
    own = (1 + operand("eps", PARAM)) * operand("root", TARGET, WIDTH)
    return program("gin", spmm(reducer, weighted).outputs[0] + own)


def loop_features(reducer: str, of_sources: bool) -> Program:
    """Combine the features of each node's edges, leaving out those for which `counts` is zero."""
    side = SOURCE if of_sources else TARGET
    counts, kind = operand("counts", EDGE), "sum" if reducer == "mean" else reducer
    count = reduce("sum", counts, side)
    combined = reduce(kind, where(counts, operand("edge_attr", EDGE, WIDTH), NEUTRAL[kind]), side)
    if reducer == "mean":
        combined = combined / apply("max", count, 1)
    return program("loop_features", where(count, combined, 0) if math.isinf(NEUTRAL[kind]) else combined)


def _projected_edges(edges: str) -> Expr:
    if edges == "given":  # by the caller
        return operand("edge_attr", EDGE, HEAD, WIDTH)
    projection = operand("projection", PARAM, FEATURE, HEAD, WIDTH)
    return fold("sum", operand("edge_attr", EDGE, FEATURE) * projection, [FEATURE])


def _dot(value: Expr, parameter: str) -> Expr:
    return fold("sum", value * operand(parameter, PARAM, HEAD, WIDTH), [WIDTH])


def _additive_attention(
    name: str, score: Expr, reducers: Reducers, dropout: str, biased: bool, with_weights: bool
) -> Program:
    weights = _dropped(fn.softmax(score), dropout)
    outputs = [fn.aggregate(reducer, weights * operand("x_src", SOURCE, HEAD, WIDTH)) for reducer in reducers]
    if biased:
        outputs = [output + operand("bias", PARAM, HEAD, WIDTH) for output in outputs]
    return program(name, *outputs, *([weights] if with_weights else []))


def gat(
    targets: bool, edges: bool, reducers: Reducers, dropout: str, biased: bool, with_weights: bool = False
) -> Program:
    """`targets` and `edges` tell whether those add to the score. An edge's share comes ready, one per head."""
    score = _dot(operand("x_src", SOURCE, HEAD, WIDTH), "att_src")
    if targets:
        score = score + _dot(operand("x_dst", TARGET, HEAD, WIDTH), "att_dst")
    if edges:
        score = score + operand("edge_attr", EDGE, HEAD)
    score = fn.leaky_relu(score, operand("slope", PARAM))
    return _additive_attention("gat", score, reducers, dropout, biased, with_weights)


def gatv2(edges: str, reducers: Reducers, dropout: str, biased: bool, with_weights: bool = False) -> Program:
    hidden = operand("x_dst", TARGET, HEAD, WIDTH) + operand("x_src", SOURCE, HEAD, WIDTH)
    if edges:
        hidden = hidden + _projected_edges(edges)
    score = _dot(fn.leaky_relu(hidden, operand("slope", PARAM)), "att")
    return _additive_attention("gatv2", score, reducers, dropout, biased, with_weights)


def transformer(edges: str, reducers: Reducers, dropout: str, with_weights: bool = False) -> Program:
    """`edges` is "" for no edge features, "projected" to project each edge's, "given" if the caller has, or "raw".

    With "raw", the query comes projected back onto the edge features, and a second output aggregates them.
    """
    query, key = operand("query", TARGET, HEAD, WIDTH), operand("key", SOURCE, HEAD, WIDTH)
    values = [operand("value", SOURCE, HEAD, VALUE_WIDTH)]
    if edges in ("projected", "given"):
        key, values = key + _projected_edges(edges), [operand("value", SOURCE, HEAD, WIDTH) + _projected_edges(edges)]
    score = fold("sum", query * key, [WIDTH])
    if edges == "raw":
        values.append(operand("edge_attr", EDGE, RAW_FEATURE))
        score = score + fold("sum", operand("edge_query", TARGET, HEAD, RAW_FEATURE) * values[1], [RAW_FEATURE])
    weights = fn.softmax(score * operand("scale", PARAM))
    outputs = [fn.aggregate(reducer, _dropped(weights, dropout) * value) for value in values for reducer in reducers]
    return program("attention", *outputs, *([weights] if with_weights else []))


def weights_alone(build: Callable[..., Program], *options: object) -> Program:
    """The first half of an attention program: its weights."""
    whole = build(*options, True)
    return program(f"{whole.name}.weights", whole.outputs[-1])


def given_weights(build: Callable[..., Program], *options: object) -> Program:
    """The second half, which takes the weights as an operand."""
    whole = build(*options, True)
    return program(whole.name, *substitute(whole.outputs[:-1], {whole.outputs[-1]: operand("weights", EDGE, HEAD)}))


def common_uses() -> Iterator[tuple[Program, list[set[str]]]]:
    """The programs to prebuild beyond those of the named operations."""
    total = ("sum",)
    yield aggregation(total, True, False, True), [{"x", "bias"}]  # GCNConv with cached weights
    yield gin("sum", False), [{"x", "root"}, {"x", "root", "eps"}, {"eps"}]
    for reducer in ("max", "min"):
        for weighted in (False, True):
            yield first_extreme(reducer, weighted, False), [{"x"}]
    for dropout in DROPOUTS:
        yield gat(True, False, total, dropout, True, False), [{"x_src", "x_dst", "att_src", "att_dst", "bias"}]
        yield gatv2("", total, dropout, True, False), [{"x_src", "x_dst", "att", "bias"}]
