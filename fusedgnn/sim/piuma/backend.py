"""The "piuma" back end."""

from typing import Any

import torch

from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.sim.backend import SimulatedBackend
from fusedgnn.sim.bandwidth import Traffic, memory_seconds
from fusedgnn.sim.devices import Piuma
from fusedgnn.sim.work import job_work


class PiumaBackend(SimulatedBackend[Piuma]):
    name = "piuma"

    def __init__(self, **parameters: Any) -> None:
        super().__init__(Piuma().replace(**parameters))

    def simulate(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        graph = job.structure
        passes = [work.traffic(graph.count(work.side), graph.num_edges) for work in job_work(job, operands)]
        traffic = Traffic(*map(sum, zip(*passes, strict=True)))
        self.charge("sparse", job.program.name, memory_seconds(self.device, traffic), traffic)
        return self.host.run(job, operands)
