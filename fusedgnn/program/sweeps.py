"""Which sweep over the edges a value belongs to. Every generator orders its work by these levels."""

from collections.abc import Callable, Iterable, Sequence

from fusedgnn.program.expr import Expr


def levels(
    values: Iterable[Expr],
    ends_a_sweep: Callable[[Expr], bool] = lambda value: value.op == "reduce",
    inputs: Callable[[Expr], Sequence[Expr]] = lambda value: value.args,
) -> dict[Expr, int]:
    """How many sweeps must end before each value is known. `values` lists inputs first."""
    found: dict[Expr, int] = {}
    for value in values:
        found[value] = max((found[each] for each in inputs(value)), default=0) + ends_a_sweep(value)
    return found
