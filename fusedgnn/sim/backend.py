"""What simulated back ends share: the account, the view of dense operations, and memory of earlier launches."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, Self, TypeVar

import torch

from fusedgnn import compat
from fusedgnn.backends.cpu import CpuBackend
from fusedgnn.backends.log import relabelled
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.graph.structure import Structure
from fusedgnn.sim.bandwidth import Traffic, roofline_seconds
from fusedgnn.sim.dense import Watcher
from fusedgnn.sim.devices import Device
from fusedgnn.sim.report import Cost, Report

D = TypeVar("D", bound=Device)
T = TypeVar("T")

_OUTSIDE = "Gradients were taken after the `with` block, so only their graph operations are counted."


class _Entered(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.watcher: Watcher | None = None


class SimulatedBackend(Generic[D]):
    """A back end that gives true results and keeps an account of their cost on `device`.

    A subclass sets `name` and defines `simulate`. It may override `dense_seconds` and `details`, and extend `reset`,
    which the constructor calls.
    """

    name: str
    differentiable = False
    #: Does the arithmetic.
    host = CpuBackend()

    def __init__(self, device: D) -> None:
        self.device = device
        self._entered = _Entered()
        self._blocks = 0  # open, in all threads
        self._lock = threading.RLock()
        self._launches: weakref.WeakKeyDictionary[Structure, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
        self.reset()

    def simulate(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        """Compute the job's outputs and `charge` for them. Torch calls made here are not counted."""
        raise NotImplementedError

    def dense_seconds(self, traffic: Traffic) -> float:
        """The time of one of torch's own operations."""
        return roofline_seconds(self.device, traffic)

    def details(self) -> dict[str, Any]:
        """The device's own figures since the last `reset`, ready for JSON."""
        return {}

    @torch.compiler.disable  # which leaves watched code alone, but would trace this once the watcher is set aside
    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        for operand in operands:
            if operand is not None and not operand.is_cpu:
                raise ValueError(f"the {self.name} back end needs tensors on the CPU, not on {operand.device}")
        with compat.without_dispatch_modes(), relabelled(self.name), self._lock:
            if not self._blocks:
                self.note(_OUTSIDE)
            return self.simulate(job, operands)

    def remembered(self, structure: Structure, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, once for each graph and key. It is kept while the graph lives, so must not refer to it."""
        known = self._launches.setdefault(structure, {})
        if key not in known:
            known[key] = build()
        return known[key]

    def charge(self, category: str, name: str, seconds: float, traffic: Traffic) -> None:
        """Add one call of an operation to the account."""
        with self._lock:
            old = self._costs.get((category, name), Cost(category, name, 0, 0.0, 0, 0))
            self._costs[category, name] = Cost(
                category,
                name,
                old.calls + 1,
                old.seconds + seconds,
                old.flops + traffic.flops,
                old.bytes + traffic.bytes,
            )

    def note(self, text: str) -> None:
        """Add a remark to the report, once."""
        self._notes[text] = None

    def reset(self) -> None:
        """Clear the account. Launches that were simulated stay known."""
        self._costs: dict[tuple[str, str], Cost] = {}
        self._notes: dict[str, None] = {}

    def report(self) -> Report:
        """The cost of everything since the last `reset`."""
        with self._lock:
            costs = sorted(self._costs.values(), key=lambda cost: -cost.seconds)
            return Report(self.device, tuple(costs), self.details(), tuple(self._notes))

    def _observe(self, category: str, name: str, traffic: Traffic) -> None:
        self.charge(category, name, self.dense_seconds(traffic), traffic)

    def __enter__(self) -> Self:
        entered = self._entered
        if not entered.depth:
            entered.watcher = Watcher(self._observe)
            entered.watcher.__enter__()
        entered.depth += 1
        with self._lock:
            self._blocks += 1
        return self

    def __exit__(self, *error: Any) -> None:
        entered = self._entered
        with self._lock:
            self._blocks -= 1
        entered.depth -= 1
        if not entered.depth and entered.watcher:
            entered.watcher.__exit__(*error)
            entered.watcher = None
