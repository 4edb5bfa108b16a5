"""Deferred calls and their values. A call holds copies of its real operands, so it means the same whenever it runs."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture.lazy import Lazy, found
from fusedgnn.capture.modes import Modes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import edges_dim

#: Calls of this library's own: rows of a table, rows onto their targets, and a real tensor with a row per edge.
GATHER, SCATTER, INPUT = "fg.gather", "fg.scatter", "fg.input"
_SERIAL = attrgetter("serial")


@dataclass(eq=False, slots=True)
class End:
    """An index vector, and the number of rows that it picks from.

    Attributes:
        ids: A copy that nothing else can write. None if the code cannot name this end by its ids.
        original: The code's own tensor, by which the cache of graphs knows the edges again.
        version: Of `original`, when it was copied.
    """

    rows: Any  # an int, or its symbol
    ids: Any = None
    original: Any = None
    version: int | None = None
    is_target: bool = False  # of any scatter so far


@dataclass(eq=False, slots=True)
class EdgeSet:
    """What values have in common that one kernel can compute.

    Attributes:
        is_chain: Its items are nodes, recorded as if they were edges.
        contracts: It is a chain that starts at contractions (`contractions.py`).
        is_lost: Torch has had to make one of its gathers or inputs after all, or a region has not repaid its recording.
    """

    count: Any
    device: torch.device
    modes: Modes
    is_chain: bool = False
    contracts: bool = False
    is_lost: bool = False


class Layout(IntEnum):
    """What is known of the order in which torch would lay a value out in memory."""

    IN_ORDER = 0
    EDGES_FIRST = 1
    UNKNOWN = 2


class Lead(NamedTuple):
    """The dimensions that together count a value's edges or nodes, slowest first. None has size one."""

    sizes: tuple[int, ...]
    at: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[int]) -> Lead:
        at = tuple(i for i, size in enumerate(shape) if size != 1)
        return Lead(tuple(shape[i] for i in at), at)

    def shifted(self, by: int) -> Lead:
        return Lead(self.sizes, tuple(at + by for at in self.at))

    def item_dim(self, dim: int) -> int:
        """Where another dimension is once these are one, and the first."""
        return 1 + dim - sum(at < dim for at in self.at)

    def item(self, shape: Sequence[int], checks: bool = True) -> tuple[int, ...]:
        if checks and tuple(shape[at] for at in self.at) != self.sizes:
            raise TraceError(f"a tensor of shape {list(shape)} has other neighbours than before")
        return tuple(size for i, size in enumerate(shape) if i not in self.at)

    def shape(self, item: Sequence[int]) -> tuple[int, ...]:
        own, rest = dict(zip(self.at, self.sizes, strict=True)), iter(item)
        return tuple(own[i] if i in own else next(rest) for i in range(len(own) + len(item)))

    def flattened(self, tensor: Tensor) -> Tensor:
        """Each of these dimensions is first cut or expanded to its size."""
        count = len(self.at)
        front = tensor.movedim(self.at, tuple(range(count)))[tuple(map(slice, self.sizes))]
        return front.expand(*self.sizes, *front.shape[count:]).flatten(0, count - 1)

    def placed(self, rows: Tensor) -> Tensor:
        tensor = rows.unflatten(0, self.sizes).movedim(tuple(range(len(self.at))), self.at).contiguous()
        return compat.unsafe_view(tensor, tensor.shape)


@dataclass(slots=True)
class Call:
    """With values in place of its lazy tensors.

    Attributes:
        flat: Gives the node and the lead of a call between nodes and their matrix of neighbours.
        form: Gives the node of a contraction, from those of its arguments that are not contractions too.
        over: The end over whose edges it reduces, even if its result is per edge.
    """

    name: str
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False
    is_opaque: bool = False  # only torch can run it
    shortcut: Any = None  # given the values that the code can reach, the result without its arguments, or None
    unsummed: Any = None  # the `function` that gives an expanded operand a gradient for each position
    arguments: list[Value] = field(init=False)
    results: Any = None
    flat: Any = None
    form: Any = None
    lead: Lead | None = None
    over: End | None = None

    def __post_init__(self) -> None:
        self.arguments = found(Value, (self.args, self.kwargs))


@dataclass(eq=False, slots=True)
class Value:
    """What a lazy tensor holds between two writes to it. It is pending while it has a `call`, and then has a `real`.

    Attributes:
        node: Gives its shape, type and domain. The tape that is run is recorded anew, once the ends are chosen.
        position: Among the results of a call that has several.
        target: The end whose nodes its rows are, or those of a pending value that it is made from.
        lead: Where its edges or nodes are, if they fill several dimensions. The node has them as one.
        base: The value whose memory it may share.
        stand_in: What takes its place in autograd's graph while kernels compute past it (`recomputing.py`).
        learns: Whether it may need a gradient.
        layer: The layer or the operation that it comes from, which has named its graph and found it worth fusing.
    """

    node: Node
    call: Any
    edges: EdgeSet
    position: int | None = None
    target: End | None = None
    layout: Layout = Layout.IN_ORDER
    learns: bool = False
    layer: str = ""
    lead: Lead | None = None
    base: Value | None = None
    is_writable: bool = True
    real: Any = None
    stand_in: Any = None
    holder: weakref.ref[Lazy] | None = None
    serial: int = field(default_factory=count().__next__)

    @property
    def root(self) -> Value:
        return self.base or self

    @property
    def name(self) -> str:
        return self.layer or ("chain" if self.edges.is_chain else "region")

    @property
    def places(self) -> Lead:
        rows = self.target.rows if self.target and self.is_per_node else self.edges.count
        return self.lead or Lead((rows,), (edges_dim(self.node),))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places.shape(self.node.shape)

    @property
    def is_per_node(self) -> bool:
        return self.node.domain == "row"


def pending(values: Iterable[Value], until: Container[Value] = ()) -> list[Value]:
    """Those of the values, and of all that they are made from, that have no real tensor yet. Oldest first."""
    seen: set[Value] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        if value.call is not None and value not in seen and value not in until:
            seen.add(value)
            stack += value.call.arguments
    return sorted(seen, key=_SERIAL)


def gathers(values: Iterable[Value]) -> list[tuple[Tensor, End]]:
    """The table and the end of each pending gather from a real tensor."""
    calls = [value.call.args for value in values if value.call and value.call.name == GATHER]
    pairs = [(table.real if type(table) is Value else table, end) for table, end, _ in calls]
    return [pair for pair in pairs if pair[0] is not None]


def target_of(cone: Iterable[Value]) -> End | None:
    return next((value.target for value in cone if value.is_per_node or value.call.over), None)
