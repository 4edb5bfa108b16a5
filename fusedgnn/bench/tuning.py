"""Default and tuned schedules as rivals in one process."""

from collections.abc import Sequence

from torch import Tensor

from fusedgnn.backends.cpu.launch import WINNERS
from fusedgnn.backends.winners import Stored
from fusedgnn.bench.case import Step


def untuned(step: Step) -> Step:
    """`step` on the cost model's schedules, whatever the tuner has stored. Only a benchmark ever wants that."""

    none: Stored = Stored()

    def run() -> Sequence[Tensor]:
        usual, WINNERS.stored = WINNERS.stored, none
        try:
            return step()
        finally:
            WINNERS.stored = usual

    return run
