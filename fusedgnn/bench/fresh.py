"""What only a new process can measure: peak memory, and a first call with nothing compiled."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from fusedgnn.bench import memory, operations
from fusedgnn.bench.case import STOCK, Case, Spec
from fusedgnn.bench.workload import Workload


def build_case(spec: Spec, work: Workload) -> Case:
    """Only the models need PyG."""
    return (import_module("fusedgnn.bench.training") if spec.model else operations).build(spec, work)


def measure(spec: Spec, work: Workload, rival: str, empty_cache: bool = False) -> dict[str, Any]:
    """The "peak_bytes" of a rival's set-up and steps above its inputs, and the "seconds" of set-up and first step."""
    with tempfile.TemporaryDirectory(prefix="fusedgnn-bench-") as folder:
        job = Path(folder, "job.pt")
        graph = (work.name, work.edge_index, work.num_nodes, work.graph_of)
        torch.save((asdict(spec), graph, rival, torch.get_num_threads()), job)
        environment = os.environ | ({"FUSEDGNN_CACHE": str(Path(folder, "cache"))} if empty_cache else {})
        child = subprocess.run([sys.executable, "-m", __name__, job], env=environment, capture_output=True, text=True)
    if child.returncode:
        problem = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise OSError(f"the process that measures {rival} failed: {problem}")
    return json.loads(child.stdout.splitlines()[-1])


def _run(job: str) -> dict[str, Any]:
    spec, graph, name, threads = torch.load(job, weights_only=True)
    torch.set_num_threads(threads)
    rival = build_case(Spec(**spec), Workload(*graph)).rivals[name]
    import_module(rival.needs or "fusedgnn.ops")  # code is not what is measured
    level = memory.reset_peak() if sys.platform == "linux" else None
    start = time.perf_counter()
    step = rival.prepare()
    step()
    seconds = time.perf_counter() - start
    if name not in STOCK:  # which keeps nothing from step to step, and is slow
        step()  # it runs beside all that the first one kept
    return {"seconds": seconds, "peak_bytes": None if level is None else memory.peak() - level}


if __name__ == "__main__":
    print(json.dumps(_run(sys.argv[1])))
