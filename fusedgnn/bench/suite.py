"""From the command's options to a finished report."""

import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch

from fusedgnn.backends.tuning import Tuned, tune
from fusedgnn.bench import fresh, memory, report, roofline
from fusedgnn.bench.case import HEADS, OURS, STOCK, TORCH_PATHS, Spec
from fusedgnn.bench.checks import check_names
from fusedgnn.bench.operations import OPERATIONS
from fusedgnn.bench.runner import Method, run_case
from fusedgnn.bench.workload import Workload
from fusedgnn.program.functions import REDUCERS

_COMPILED = ("pyg-compiled", "inductor", "fusedgnn-compiled")
PEERS = (*STOCK, *_COMPILED, *TORCH_PATHS, "pyg-csr", "pyg-split", "csr", "dgl", "torch-sparse", "scipy")
DEVICE_PEERS = ("torch-csr", "pyg", "pyg-csr")  # on a GPU, the first and the last are cuSPARSE
DEVICE_CASES = ("spmm", "gcn", "sage-mean", "sage-max", "gat", "gatv2", "transformer")
DEVICE_GRAPH = 80_000, 2_700_000  # nodes and edges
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
    if command in OPERATIONS or command == "roofline":
        ops = _ROOFLINE_OPS if command == "roofline" else [command]
        found = [Spec(op, width, backward, reduce, weighted) for op, width in product(ops, widths)]
        attending = [spec for spec in found if spec.op == "attention"]
    else:
        from fusedgnn.bench.models import ATTENDING, FAMILIES

        known = ATTENDING if edge_dim else FAMILIES[command]
        check_names("--models with --edge-dim" if edge_dim else "--models", models or (), known)
        pairs = product(models or known, widths)
        found = [Spec(command, width, True, model=model, edge_dim=edge_dim) for model, width in pairs]
        attending = [spec for spec in found if spec.model in (*ATTENDING, "attention")]
    for spec in attending:
        if spec.width % HEADS:
            raise ValueError(f"--widths: {spec.width} does not divide into {HEADS} heads")
    return found


def named_specs(names: Sequence[str], widths: Sequence[int], backward: bool = True) -> list[Spec]:
    """Of operations, and of models of PyG's usual layers."""
    groups = (specs(n, widths, backward) if n in OPERATIONS else specs("layers", widths, models=[n]) for n in names)
    return [spec for group in groups for spec in group]


def checked_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name}: torch has no such device here ({str(error).splitlines()[0]})") from None


def tune_cases(
    data: str, ops: Sequence[str], widths: Sequence[int], backward: bool, budget: float, reorder: bool, device: str
) -> list[Tuned]:
    """Tune the kernels of some operations and of some models' training steps."""
    from fusedgnn.bench.models import LAYERS

    check_names("--ops", ops, [*(OPERATIONS if device == "cpu" else ["spmm"]), *LAYERS])
    cases, work = named_specs(ops, widths, backward), Workload.load(data, checked_device(device))
    steps = (fresh.build_case(spec, work).rivals[OURS].prepare() for spec in cases)
    return [found for step in steps for found in tune(step, budget / len(cases), reorder=reorder)]


def run_on_device(
    device: str,
    data: str | None,
    cases: Sequence[str] | None = None,
    widths: Sequence[int] = (128,),
    json_file: Path | None = None,
    budget: float = 1.0,
) -> dict[str, Any]:
    """SpMM beside cuSPARSE, and training steps beside PyG. Without `data`, SpMM needs nothing but torch."""
    check_names("--cases", cases or (), DEVICE_CASES)
    if cases is None and not find_spec("torch_geometric"):
        print("PyG is not installed, so the models are left out", file=sys.stderr)
        cases = ["spmm"]
    method = Method((torch.get_num_threads(),), DEVICE_PEERS, budget)
    return run("device", [data], named_specs(cases or DEVICE_CASES, widths), method, json_file, device=device)


def run(
    command: str,
    data: Sequence[str | None],
    cases: Sequence[Spec],
    method: Method,
    json_file: Path | None = None,
    plot_file: Path | None = None,
    device: str = "cpu",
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

    place = checked_device(device)
    result = report.start(command, method, place)
    if command == "roofline":
        result["limits"] = [roofline.limits(threads) for threads in method.threads]
    for name in data:
        work = Workload.generated(*DEVICE_GRAPH, place) if name is None else Workload.load(name, place)
        for spec in cases:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
                rows = run_case(spec, work, method)
            result["cases"] += rows
            result["summary"] = report.summarise(result["cases"])
            print(*(report.progress_line(row, result) for row in rows), sep="\n", file=sys.stderr)
            report.store(result, json_file)
        del work
        memory.release()
    if plot_file:
        plots.save(result, plot_file)
    return result
