"""A program: expressions with a calling convention."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property, lru_cache

from fusedgnn import __version__
from fusedgnn.program.expr import COMPARISONS, IDENTITIES, Axes, Axis, Domain, Expr, node, walk

# What has one right answer in floating point, on every device and in every kernel.
_EXACT = COMPARISONS | IDENTITIES | {"operand", "const", "degree", "add", "sub", "mul", "neg", "abs", "where"}


@dataclass(frozen=True)
class Program:
    """Computes `outputs` from tensors given in the order of `operands`.

    The last `saved` outputs are private to the backward pass and stay in accumulation precision.
    With `stores_terms`, a pass may store a wide value per edge so that no later one repeats its matrix products.
    With `in_chunks`, a GPU runs it as a library's products over chunks of edges, and not as generated kernels.
    With `saves_products`, the backward pass reads each edge's matrix products instead of computing them again.
    With `in_one_walk`, the CPU computes all outputs in one walk over the edges, if they are plain sums (`sums.py`).
    With `in_tiles`, its products need a GPU's matrix units, and the backward pass reads which messages won a max.
    """

    name: str
    operands: tuple[Expr, ...]
    outputs: tuple[Expr, ...]
    saved: int = 0
    stores_terms: bool = False
    in_chunks: bool = False
    saves_products: bool = False
    in_one_walk: bool = False
    in_tiles: bool = False

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return parse, (self.text,)

    @cached_property
    def _hash(self) -> int:
        return hash((self.name, self.operands, self.outputs, *self._flags))

    @property
    def _flags(self) -> list[int]:
        """Stored tuning results name programs by a text without the last flags that are off."""
        flags = [self.saved, self.stores_terms, self.in_chunks, self.saves_products, self.in_one_walk, self.in_tiles]
        return flags[: 1 + max((i for i, flag in enumerate(flags) if flag), default=0)]

    @property
    def is_costly(self) -> bool:
        """Whether leaving out a gradient that nobody asks for is worth another kernel."""
        return self.in_one_walk or self.stores_terms

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.outputs)

    @cached_property
    def axes(self) -> Axes:
        return tuple(sorted({axis for value in (*self.operands, *self.nodes) for axis in value.axes}))

    @cached_property
    def reads(self) -> tuple[bool, ...]:
        """For each operand, whether an output depends on it. The others may be given as None."""
        used = set(self.nodes)
        return tuple(operand in used for operand in self.operands)

    @cached_property
    def compares_rounded_values(self) -> bool:
        """Whether it tests recomputed sums or functions for equality, as the gradient of a max does."""
        tests = [value for value in self.nodes if value.op == "eq" and value.args[1].op != "const"]
        return any(value.op not in _EXACT and value.attr not in ("max", "min") for value in walk(tests))

    @cached_property
    def text(self) -> str:
        """The whole program, for `parse`. It stands for the program in compiled graphs, which outlive the process."""
        nodes = walk((*self.operands, *self.outputs))
        position = {value: index for index, value in enumerate(nodes)}
        rows = [[n.op, [position[arg] for arg in n.args], n.attr, n.domain, n.axes] for n in nodes]
        operands, outputs = ([position[value] for value in values] for values in (self.operands, self.outputs))
        return json.dumps([__version__, self.name, rows, operands, outputs, *self._flags], separators=(",", ":"))

    @cached_property
    def digest(self) -> str:
        """Names the content alone, so that stored tuning results outlive a release."""
        return hashlib.sha256(self.text.partition(",")[2].encode()).hexdigest()[:16]


@lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    _version, name, rows, operands, outputs, *flags = json.loads(text)
    nodes: list[Expr] = []
    for op, args, attr, domain, axes in rows:
        nodes.append(node(op, tuple(nodes[arg] for arg in args), attr, Domain(domain), (Axis(*a) for a in axes)))
    return Program(name, tuple(nodes[i] for i in operands), tuple(nodes[i] for i in outputs), *flags)


# A program as plain values, which torch.compile can hold as a constant:
# its text, its number of axes, and for each operand its name, domain, axis positions and whether it is an integer.
Signature = tuple[str, int, tuple[tuple[str, str, tuple[int, ...], bool], ...]]


def signature_of(program: Program) -> Signature:
    operands = tuple(
        (value.attr, value.domain.value, tuple(map(program.axes.index, value.axes)), value.op == "integer")
        for value in program.operands
    )
    return program.text, len(program.axes), operands
