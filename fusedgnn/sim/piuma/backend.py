"""The "piuma" back end."""

from functools import partial
from typing import Any

import torch

from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.sim.backend import SimulatedBackend
from fusedgnn.sim.bandwidth import Traffic, memory_seconds
from fusedgnn.sim.devices import Piuma
from fusedgnn.sim.piuma.engine import machine_of
from fusedgnn.sim.piuma.runs import Method, Run, checked_device, simulate_pass
from fusedgnn.sim.piuma.scripts import buffer_bytes
from fusedgnn.sim.work import job_work

_SAMPLED = "Large launches were extrapolated from a sample of their edges; sample=None simulates all."
_SPILLED = "The threads' buffers exceed the scratchpad. Spilling them is not modelled, so the time is too low."


def dense_seconds(device: Piuma, traffic: Traffic) -> float:
    """One launch, at the cores' dense rate or at the sustained bandwidth, whichever is slower."""
    memory = memory_seconds(device, traffic) / device.dram_efficiency
    return max(memory, traffic.flops / device.flops) + device.launch_ns * 1e-9


class PiumaBackend(SimulatedBackend[Piuma]):
    """What `fg.backend("piuma", ...)` makes.

    Args:
        device: The parameters. Others are given by name, as in `cores=32`.
        kernel: "dma" or "unrolled".
        parallel: "edge" or "vertex".
        sample: About how many edges of a launch to simulate. None simulates all.
    """

    name = "piuma"
    _sparse: Run | None  # the sum of all graph kernels

    def __init__(
        self,
        device: Piuma | None = None,
        *,
        kernel: str = "dma",
        parallel: str = "edge",
        sample: int | None = 1_000_000,
        **parameters: Any,
    ) -> None:
        self.method = Method(kernel, parallel, sample)
        super().__init__(checked_device(device).replace(**parameters))
        machine_of(self.device)  # refuses rates that cannot be simulated

    def simulate(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        outputs = self.host.run(job, operands)
        device, structure, runs = self.device, job.structure, []
        for work in job_work(job, operands):
            runs.append(self.remembered(structure, work, partial(simulate_pass, device, self.method, structure, work)))
            if buffer_bytes(work) * device.pipelines * device.threads > device.scratchpad_mb * 2**20:
                self.note(_SPILLED)
        run = sum(runs[1:], runs[0])
        self.charge("sparse", job.program.name, run.seconds, run.traffic)
        self._sparse = run if self._sparse is None else self._sparse + run
        if run.sampled:
            self.note(_SAMPLED)
        return outputs

    def dense_seconds(self, traffic: Traffic) -> float:
        return dense_seconds(self.device, traffic)

    def details(self) -> dict[str, Any]:
        method = {"kernel": self.method.kernel, "parallel": self.method.parallel}
        return method if self._sparse is None else method | {"graph_kernels": self._sparse.as_dict()}

    def reset(self) -> None:
        super().reset()
        self._sparse = None
