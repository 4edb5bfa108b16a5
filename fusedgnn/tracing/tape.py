"""Write nodes down as plain values, which key the cache of programs and which torch.compile can hold."""

from collections.abc import Sequence
from typing import Any

from fusedgnn.program.limits import MAX_OPERATIONS
from fusedgnn.tracing.nodes import Node, TraceError

# For each node, arguments first: operation, positions of its arguments, attribute, shape of an item, domain.
Tape = tuple[tuple[str, tuple[int, ...], Any, tuple[int, ...], str], ...]


def record(outputs: Sequence[Node]) -> tuple[Tape, tuple[int, ...], list[Node]]:
    """The tape, the positions of the outputs on it, and its nodes."""
    found: dict[int, Node] = {}
    stack = list(outputs)
    while stack:
        node = stack.pop()
        if node.number not in found:
            found[node.number] = node
            stack.extend(node.args)
    if len(found) > MAX_OPERATIONS:
        raise TraceError(f"the function has {len(found)} operations; the limit is {MAX_OPERATIONS}")
    nodes = [found[number] for number in sorted(found)]
    position = {node.number: i for i, node in enumerate(nodes)}
    tape = tuple([(n.op, tuple([position[arg.number] for arg in n.args]), n.attr, n.shape, n.domain) for n in nodes])
    return tape, tuple([position[node.number] for node in outputs]), nodes
