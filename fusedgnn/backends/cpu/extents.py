"""Which of a pass's extents are compiled in. An axis that changes from call to call, such as a sequence, is left out.

The choice follows earlier calls. It may do so because no kernel of a pass gives other bits than another.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache

from fusedgnn.backends.cpu.passes import TypedPass
from fusedgnn.program.expr import Domain

_MOST_WIDTHS = 16  # more than the layers of a model or a sweep of benchmarks have; each gains up to twice
_MOST_HEADS = 1  # of any other short axis, where the gain was measured at 0 to 14%. A long one is never compiled in


@lru_cache(maxsize=4096)
def _compiled(_: Hashable) -> defaultdict[Hashable, set[int]]:
    """For a kind of pass, the extents that each axis has been compiled for."""
    return defaultdict(set)


@lru_cache(maxsize=4096)
def compiled_extents(step: TypedPass) -> tuple[int | None, ...]:
    """None for an axis that the kernel reads at run time."""
    nodes, axes = step.program.nodes, step.program.axes
    form = tuple((value.op, value.domain, len(value.axes)) for value in nodes)  # alike for narrow and wide axes
    compiled = _compiled((form, step.side, step.target, *(buffer.dtype for buffer in step.inputs)))

    def extent(i: int, most: int, *beside: int | None) -> int | None:
        known = compiled[i, *beside]
        if len(known) < most:
            known.add(step.extents[i])
        return step.extents[i] if step.extents[i] in known else None

    # A model's widths run along the lanes: the axes that are innermost everywhere, and those that its parameters set.
    of_parameters = {axis for value in nodes if value.domain is Domain.PARAM for axis in value.axes}
    outer = {axis for value in nodes for axis in value.axes[:-1]}
    along_lanes = {value.axes[-1] for value in nodes if value.axes} - (outer - of_parameters)
    widths = {i: extent(i, _MOST_WIDTHS) for i, axis in enumerate(axes) if axis in along_lanes}
    most = [0 if axis.wide else _MOST_HEADS for axis in axes]
    return tuple(widths[i] if i in widths else extent(i, most[i], *widths.values()) for i in range(len(axes)))
