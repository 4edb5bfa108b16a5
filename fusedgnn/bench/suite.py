"""From the command's options to a finished report."""

import json
import sys
import warnings
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

from fusedgnn import native
from fusedgnn.backends.tuning import Tuned, tune
from fusedgnn.bench import edge_networks, fresh, gpu, layers, memory, plain, report, roofline
from fusedgnn.bench.case import HEADS, OURS, TORCH_PATHS, Spec
from fusedgnn.bench.checks import check_names
from fusedgnn.bench.operations import OPERATIONS
from fusedgnn.bench.runner import Method, run_case
from fusedgnn.bench.workload import Workload
from fusedgnn.program.functions import REDUCERS

_PLAIN_PEERS = ("eager", "inductor", "fusedgnn-compiled", "message-passing")
PEERS = (
    *TORCH_PATHS,
    "pyg",
    "pyg-csr",
    "pyg-split",
    "pyg-compiled",
    "csr",
    "dgl",
    "torch-sparse",
    "scipy",
    *_PLAIN_PEERS,
)
_ROOFLINE_OPS = ("spmm", "sddmm", "sigmoid", "attention")


def specs(
    command: str,
    widths: Sequence[int],
    backward: bool = False,
    reduce: str = "sum",
    weighted: bool = False,
    models: Sequence[str] | None = None,
    edge_dim: int | None = None,
) -> list[Spec]:
    """The cases to run on each graph."""
    check_names("--reduce", [reduce], REDUCERS)
    if known := {"edges": edge_networks.MODELS, "plain": plain.MODELS}.get(command):
        check_names("--models", models or (), known)
        return [Spec(command, width, True, model=name) for name, width in product(models or known, widths)]
    if command == "layers":
        suitable = [name for name, model in layers.MODELS.items() if model.attends or not edge_dim]
        check_names("--models with --edge-dim" if edge_dim else "--models", models or (), suitable)
        pairs = product(models or suitable, widths)
        found = [Spec(command, width, True, model=model, edge_dim=edge_dim) for model, width in pairs]
    else:
        ops = _ROOFLINE_OPS if command == "roofline" else [command]
        found = [Spec(op, width, backward, reduce, weighted) for op, width in product(ops, widths)]
    for spec in found:
        if spec.width % HEADS and (spec.op == "attention" or (spec.model and layers.MODELS[spec.model].attends)):
            raise ValueError(f"--widths: {spec.width} does not divide into {HEADS} heads")
    return found


def tune_cases(
    data: str, ops: Sequence[str], widths: Sequence[int], backward: bool, budget: float, reorder: bool, device: str
) -> list[Tuned]:
    """Tune the kernels of some operations and of some models' training steps."""
    check_names("--ops", ops, [*(OPERATIONS if device == "cpu" else ["spmm"]), *layers.MODELS])
    groups = [specs(op, widths, backward) if op in OPERATIONS else specs("layers", widths, models=[op]) for op in ops]
    cases = [spec for group in groups for spec in group]
    if device == "cpu":
        work = Workload.load(data)
        steps = (fresh.build_case(spec, work).rivals[OURS].prepare() for spec in cases)
    else:
        work = gpu.workload(data, gpu.checked_device(device))
        steps = (gpu.rivals(spec.model or spec.op, spec.width, work)[OURS]() for spec in cases)
    return [found for step in steps for found in tune(step, budget / len(cases), reorder=reorder)]


def run(
    command: str,
    data: Sequence[str],
    cases: Sequence[Spec],
    method: Method,
    json_file: Path | None = None,
    plot_file: Path | None = None,
) -> dict[str, Any]:
    """Run every case on every graph. The JSON file is written after each, so an interruption loses little."""
    check_names("--peers", method.peers or (), PEERS)
    if method.memory and sys.platform != "linux":
        raise ValueError("--memory needs Linux, which can reset a process's peak")
    for path in (json_file, plot_file):
        if path and path.is_dir():
            raise ValueError(f"{path}: is a folder, not a file")
    if plot_file:
        from fusedgnn.bench import plots

        plots.format_of(plot_file)

    result = report.start(command, method)
    if command == "roofline":
        result["limits"] = [roofline.limits(threads) for threads in method.threads]
    threads_before = torch.get_num_threads()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            for path_or_name in data:
                _run_on(Workload.load(path_or_name), cases, method, result, json_file)
                memory.release()
    finally:
        torch.set_num_threads(threads_before)
    if plot_file:
        plots.save(result, plot_file)
    return result


def _run_on(work: Workload, cases: Sequence[Spec], method: Method, result: dict[str, Any], file: Path | None) -> None:
    for spec in cases:
        for row in run_case(spec, work, method):
            result["cases"].append(row)
            result["summary"] = report.summarise(result["cases"])
            print(report.progress_line(row, result), file=sys.stderr)
            if file:
                with native.write_atomically(file, "w") as stream:
                    json.dump(result, stream, indent=1, allow_nan=False)
