"""torch's matrix products over nodes. One with a shared weight becomes a `linear` node, which the rewrites know."""

import math
from collections.abc import Callable, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import Given
from fusedgnn.tape.ops import shapes
from fusedgnn.tape.ops.reductions import softmax

Lettered = tuple[Node, str]  # with a letter for each dimension of its items


def _linear(input: Node, weight: Given, bias: Given | None = None) -> Node:
    if not isinstance(input, Node) or Node in (type(weight), type(bias)):
        raise TraceError("linear with a weight or a bias per edge")
    return nodes.autocast(nodes.linear(input, weight.over("param"), bias and bias.over("param")))


def _matmul(input: Any, other: Any) -> Node:
    """The product of each edge's rows with a shared matrix or vector, or with the edge's own matrices."""
    if isinstance(input, Node) and isinstance(other, Given) and len(other.shape) in (1, 2):
        columns = nodes.reshape(other.over("param"), (other.shape[0], math.prod(other.shape[1:])))
        product = nodes.linear(input, nodes.permute(columns, (1, 0)))
        return nodes.autocast(nodes.reshape(product, input.shape[:-1] + other.shape[1:]))
    like = input if isinstance(input, Node) else other
    left, right = nodes.lift(input, like), nodes.lift(other, like)
    if len(left.shape) < 2 or len(right.shape) < 2:
        raise TraceError("a matrix product over the edges")
    if left.shape[-1] != right.shape[-2]:
        raise TraceError(f"matmul: items of shapes {list(left.shape)} and {list(right.shape)} do not fit")
    rows, columns = (
        nodes.reshape(left, (*left.shape, 1)),
        nodes.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:])),
    )
    terms = nodes.mul(rows, columns)
    return nodes.autocast(nodes.fold("sum", terms, [len(terms.shape) - 2], keepdim=False))


def _arranged(operand: Lettered, order: str) -> Node:
    """With a dimension for each letter of `order`, of size one where it has none."""
    each, letters = operand
    positions = [letters.index(letter) for letter in order if letter in letters]
    each = each if positions == sorted(positions) else nodes.permute(each, positions)
    sizes = iter(each.shape)
    return nodes.reshape(each, [next(sizes) if letter in letters else 1 for letter in order])


def _summed(operand: Lettered, kept: str) -> Lettered:
    each, letters = operand
    dims = [i for i, letter in enumerate(letters) if letter not in kept]
    return nodes.fold("sum", each, dims, keepdim=False) if dims else each, "".join(filter(kept.__contains__, letters))


def _contracted(first: Lettered, second: Lettered, kept: str) -> Lettered:
    (a, of_a), (b, of_b) = sorted((first, second), key=lambda operand: operand[0].domain == "param")
    shared = "".join(filter(of_b.__contains__, of_a))
    own, new = ("".join(letter for letter in letters if letter not in shared) for letters in (of_a, of_b))
    if shared and a.domain != "param" and b.domain == "param" and set(shared).isdisjoint(kept):
        a, b = _arranged((a, of_a), own + shared), _arranged((b, of_b), new + shared)
        items, columns, depth = a.shape[: len(own)], b.shape[: len(new)], a.shape[len(own) :]
        if depth == b.shape[len(new) :]:
            weight = nodes.reshape(b, (math.prod(columns), math.prod(depth)))
            product = nodes.linear(nodes.reshape(a, (*items, math.prod(depth))), weight)
            return _summed((nodes.reshape(product, items + columns), own + new), kept)
    order = own + new + shared
    return _summed((nodes.mul(_arranged(first, order), _arranged(second, order)), order), kept)


def equation_of(name: str, ranks: list[int], args: Any, kwargs: dict[str, Any]) -> tuple[list[str], str]:
    """A letter for each dimension of the operands and of the result, for a call of einsum, tensordot or permute."""
    if name == "einsum" and type(args[0]) is str and not kwargs:
        given, arrow, result = args[0].replace(" ", "").partition("->")
        terms, spare = given.split(","), "".join(letter for letter in ascii_uppercase if letter not in args[0])
        result = result if arrow else "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
        hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=False)]
        terms = [term.replace("...", spare[:count][::-1]) for term, count in zip(terms, hidden, strict=False)]
        result = result.replace("...", spare[: max(hidden)][::-1])
    elif name == "permute":
        terms = [ascii_lowercase[: ranks[0]]]
        result = "".join(terms[0][dim] for dim in kwargs.get("dims") or (args[1:] if type(args[1]) is int else args[1]))
        result = result if len(result) == ranks[0] else ""
    elif name == "tensordot" and kwargs.get("out") is None:
        dims = args[2:] or kwargs.get("dims", 2)
        dims = dims[0] if len(args) == 3 else dims
        left, right = (range(-dims, 0), range(dims)) if type(dims) is int and dims >= 0 else dims
        first, second = ascii_lowercase[: ranks[0]], list(ascii_uppercase[: ranks[1]])
        for i, j in zip(left, right, strict=False):
            second[j] = first[i]
        terms = [first, "".join(second)]
        result = "".join(letter for letter in "".join(terms) if "".join(terms).count(letter) == 1)
        result = result if len(result) == sum(ranks) - len(left) - len(right) else ""
    else:
        raise TraceError(f"{name} has no fused form for these arguments")
    if not (
        list(map(len, terms)) == ranks and 0 < len(set(result)) == len(result) and set(result) <= set("".join(terms))
    ):
        raise TraceError(f"{name} needs a result with dimensions, each of which is an operand's")
    return terms, result


def _ranks(operands: Sequence[Any]) -> list[int]:
    return [len(each.shape) + isinstance(each, Node) for each in operands]


def _einsum(equation: str, *operands: Any) -> Node:
    operands = operands[0] if type(operands[0]) is tuple else operands
    return _product(*equation_of("einsum", _ranks(operands), [equation], {}), operands)


def _tensordot(*args: Any, **kwargs: Any) -> Node:
    return _product(*equation_of("tensordot", _ranks(args[:2]), args, kwargs), args[:2])


def _on_diagonals(each: Node, letters: str) -> Lettered:
    """With each letter once."""
    own = "".join(dict.fromkeys(letters))
    if own == letters:
        return each, letters
    if len(set(zip(letters, each.shape, strict=True))) > len(own):
        raise TraceError("einsum of the diagonal of a matrix that is not square")
    positions = np.einsum(f"{letters}->{own}", np.arange(math.prod(each.shape)).reshape(each.shape))
    flat = nodes.pick(nodes.reshape(each, [math.prod(each.shape)]), 0, positions.ravel().tolist())
    return nodes.reshape(flat, positions.shape), own


def _product(terms: list[str], result: str, operands: Sequence[Any]) -> Node:
    like, lettered = next(each for each in operands if isinstance(each, Node)), []
    for each, term in zip(operands, terms, strict=True):
        if result[0] in term[1:] or (isinstance(each, Node) and term[0] != result[0]):
            raise TraceError("einsum moves the edges' dimension, or sums over it")
        if isinstance(each, Given) and term[:1] == result[0] and nodes.counted(like) not in each.rows:
            raise TraceError("einsum of operands with different numbers of rows")
        domain = "param" if term[:1] != result[0] else "row" if like.domain == "row" else "edge"
        lettered.append(
            _on_diagonals(each if isinstance(each, Node) else each.over(domain), term.removeprefix(result[0]))
        )
    # Weights come early: a product with one runs on tiles, and spares the outer product of two values per edge.
    total, *rest = sorted(lettered, key=lambda operand: operand[0].domain == "param")
    rest.sort(key=lambda operand: operand[0].domain != "param" or set(operand[1]).isdisjoint(total[1]))
    for i, operand in enumerate(rest):
        total = _contracted(total, operand, result + "".join(letters for _, letters in rest[i + 1 :]))
    product = _arranged(_summed(total, result), result[1:])
    return nodes.autocast(product) if rest else product


def _bilinear(input1: Any, input2: Any, weight: Given, bias: Given | None = None) -> Node:
    product = _einsum("...j,oij,...i->...o", input2, weight, input1)
    return product if bias is None else nodes.autocast(nodes.add(product, bias))


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Node:
    product = _matmul(mat1, mat2)
    if beta == 0:
        raise TraceError("a matrix product that ignores its addend")
    addend, product = nodes.lift(input, product), product if alpha == 1 else nodes.mul(product, alpha)
    return nodes.autocast(nodes.add(product, addend if beta == 1 else nodes.mul(addend, beta)))


def _attention(
    query: Node, key: Node, value: Node, attn_mask: None = None, dropout_p: float = 0.0, *, scale: Any = None
) -> Node:
    """Among the rows of each edge's own matrices."""
    if attn_mask is not None or dropout_p:
        raise TraceError("scaled_dot_product_attention with a mask or dropout")
    scores = _matmul(query, shapes.VIEWS["mT"](key))
    return _matmul(softmax(nodes.mul(scores, query.shape[-1] ** -0.5 if scale is None else scale), -1), value)


OPERATIONS: dict[str, Callable[..., Node]] = {
    "linear": _linear,
    "matmul": _matmul,
    "rmatmul": lambda input, other: _matmul(other, input),
    "addmm": _addmm,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "bilinear": _bilinear,
    "scaled_dot_product_attention": _attention,
}
nodes.add_synonyms(OPERATIONS, matmul="mm bmm mv linalg_matmul", addmm="baddbmm")
