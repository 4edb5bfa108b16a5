"""Default and tuned schedules as rivals in one process."""

from collections.abc import Sequence

from torch import Tensor

from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.cpu.schedule import Schedule, default_schedule
from fusedgnn.bench.case import Step


def _default(self: Launch) -> Schedule:
    return default_schedule(self.step, self.kind)


def untuned(step: Step) -> Step:
    """`step` on the cost model's schedules, whatever the tuner has stored. Only a benchmark ever wants that."""

    def run() -> Sequence[Tensor]:
        usual, Launch.schedule = Launch.schedule, _default  # type: ignore[method-assign]
        try:
            return step()
        finally:
            Launch.schedule = usual  # type: ignore[method-assign]

    return run
