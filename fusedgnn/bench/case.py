"""The one mechanism: a case is a set of rivals that compute the same tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

OURS = "fusedgnn"
TUNED = "tuned"
STOCK = ("pyg", "eager")
TORCH_PATHS = ("torch-csr", "torch-reduce")
HEADS = 4
FLOAT_BYTES = 4
REPORT_VERSION = 1

Step = Callable[[], Sequence[Tensor]]
"""What is timed. It returns the output, then any gradients."""


@dataclass(frozen=True)
class Spec:
    """What to compute. With a graph it determines a case, so that another process can build the same one.

    `precision` is "float32", "tf32" or "bfloat16". With `new_graphs`, no rival may sort the edges ahead of a step.
    """

    op: str
    width: int
    backward: bool = False
    reduce: str = "sum"
    weighted: bool = False
    model: str | None = None
    edge_dim: int | None = None
    precision: str = "float32"
    new_graphs: bool = False


@dataclass(frozen=True)
class Rival:
    """One way to compute a case.

    Attributes:
        prepare: Builds whatever can be built ahead, and returns the step.
        memory: An upper estimate of the bytes that both take.
        needs: A module that may not be installed.
        restore: Puts the step's results in the caller's edge order. It is not timed.
        only_if_named: Whether it runs only when `--peers` asks for it.
    """

    prepare: Callable[[], Step]
    memory: float
    needs: str | None = None
    restore: Callable[[Sequence[Tensor]], Sequence[Tensor]] = tuple
    only_if_named: bool = False


@dataclass(frozen=True)
class Case:
    """Inputs, already allocated, and the rivals that work on them.

    Attributes:
        spot_check: Checks ours on a sample of the rows, for when no peer can run.
        kinked: Whether a max or a ReLU lets rounding send a gradient down another path.
        flops: Useful floating-point operations in a step, where they are counted.
        traffic: The bytes that a forward step must move if each is moved once.
    """

    rivals: dict[str, Rival]
    spot_check: Callable[[], None]
    kinked: bool = False
    heads: int = 1
    flops: int | None = None
    traffic: int | None = None
