"""SpMM beside cuSPARSE, and training steps beside PyG, on one device.

It needs nothing that a CUDA torch lacks, so it also runs from a checkout, as `python -m fusedgnn.bench.gpu [DATA]`.
The models and data files need PyG, and are left out without it.
"""

import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import fusedgnn as fg
from fusedgnn.backends.cuda.executable import RUNS_TO_REPAY
from fusedgnn.backends.cuda.runtime import wait_for
from fusedgnn.bench import checks, peers
from fusedgnn.bench.case import OURS, Spec, Step
from fusedgnn.bench.timing import interleave
from fusedgnn.bench.workload import Workload
from fusedgnn.graph import cache

CASES = ("spmm", "gcn", "sage-mean", "sage-max", "gat", "gatv2", "transformer")
_NODES, _EDGES = 80_000, 2_700_000


def checked_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name}: torch has no such device here ({str(error).splitlines()[0]})") from None


def workload(data: str | None, device: torch.device) -> Workload:
    if data is not None:
        loaded = Workload.load(data)
        return Workload(loaded.name, loaded.edge_index.to(device), loaded.num_nodes)
    return generated("generated", _NODES, _EDGES, device)


def generated(name: str, nodes: int, edges: int, device: torch.device) -> Workload:
    """Skewed degrees, and no repeated edges."""
    random = torch.Generator().manual_seed(0)
    ends = torch.randperm(nodes, generator=random)[(torch.rand(2, edges, generator=random) ** 2 * nodes).long()]
    cells = (ends[0] * nodes + ends[1]).to(device).unique()
    return Workload(name, torch.stack([cells // nodes, cells % nodes]), nodes)


def molecules(count: int, atoms: int, device: torch.device) -> Workload:
    """A batch of random clusters, with about half of each one's pairs of atoms for edges, sorted by target."""
    points = torch.rand(count, atoms, 3, generator=torch.Generator().manual_seed(0))
    member, target, source = ((torch.cdist(points, points) < 0.66) & ~torch.eye(atoms, dtype=torch.bool)).nonzero().T
    return Workload("molecules", (torch.stack([source, target]) + member * atoms).to(device), count * atoms)


def rivals(
    case: str, width: int, work: Workload, fresh: bool = False, compiled: bool = False
) -> dict[str, Callable[[], Step]]:
    """For each, what builds its step. Ours comes first. On `fresh` graphs none may sort the edges ahead."""
    if case != "spmm":
        from fusedgnn.bench import layers

        built = layers.build(Spec("layers", width, True, model=case), work, compiled)
        usual = {name: rival.prepare for name, rival in built.rivals.items() if not rival.only_if_named}
        return {name: prepare for name, prepare in usual.items() if not (fresh and name == "pyg-csr")}
    source, target = work.edge_index
    random = torch.Generator().manual_seed(0)
    x, upstream = torch.randn(2, work.num_nodes, width, generator=random).to(source.device)

    def step(product: Callable[[Tensor], Tensor]) -> Step:
        leaf = x.detach().requires_grad_()
        return lambda: ((out := product(leaf)).detach(), *torch.autograd.grad(out, leaf, upstream))

    def ours(x: Tensor) -> Tensor:
        return fg.spmm(fg.Graph.from_edge_index(work.edge_index, work.num_nodes) if fresh else work.graph, x)

    found = {
        OURS: lambda: step(ours),
        "cusparse" if source.is_cuda else "torch-csr": lambda: step(
            peers.spmm("torch-csr", Spec("spmm", width, backward=True), work.csr, None)
        ),
        "pyg": lambda: step(lambda x: torch.zeros_like(x).index_add_(0, target, x.index_select(0, source))),
    }
    return {name: prepare for name, prepare in found.items() if not fresh or name in (OURS, "pyg")}


def _first_step(prepare: Callable[[], Step], device: torch.device) -> tuple[Step, list[Tensor], int | None]:
    """The step, its first results, and the most memory that building and running it added."""
    if device.type != "cuda":
        step = prepare()
        return step, list(step()), None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step = prepare()
    results = [result.cpu() for result in step()]
    return step, results, torch.cuda.max_memory_allocated(device) - before


def measure(
    case: str, width: int, work: Workload, budget: float, fresh: bool = False, compiled: bool = False
) -> dict[str, Any]:
    """With `fresh`, each step meets its graph for the first time. `compiled` adds PyG under torch.compile."""
    found = compared(rivals(case, width, work, fresh, compiled), work.edge_index.device, budget, fresh, case != "spmm")
    return {"data": work.name, "case": case, "width": width, "rivals": found}


def compared(
    rivals: Mapping[str, Callable[[], Step]],
    device: torch.device,
    budget: float,
    fresh: bool,
    kinked: bool,
    exact: bool = True,
) -> dict[str, dict[str, Any]]:
    """Check ours, which comes first, against each of the others, and time them all."""
    steps, found = {}, dict[str, dict[str, Any]]()
    (_, prepare), *others = rivals.items()
    prepare()()  # it may time its schedules, which takes memory of its own
    with checks.must_fuse():
        steps[OURS], ours, peak = _first_step(prepare, device)
    found[OURS] = {"peak_bytes": peak}
    for name, prepare in others:
        try:
            steps[name], theirs, peak = _first_step(prepare, device)
        except torch.OutOfMemoryError:
            found[name] = {"skipped": "out of memory"}
            continue
        checks.compare(ours, theirs, name, kinked, exact)
        found[name] = {"peak_bytes": peak}

    def finished(step: Step) -> Step:
        def timed() -> Sequence[Tensor]:
            if fresh:
                cache.clear()
            results = step()
            wait_for(device)
            return results

        return timed

    for _ in range(RUNS_TO_REPAY if device.type == "cuda" and not fresh else 0):  # until the graph's plan is final
        steps[OURS]()
    wait_for(device)
    for name, samples in interleave({name: finished(step) for name, step in steps.items()}, budget, 3).items():
        found[name] |= {"seconds": statistics.median(samples), "samples": samples}
    with fg.explain() as log:
        finished(steps[OURS])()
    found[OURS]["ways"] = sorted({entry.way for entry in log if entry.way})
    return found


def run(
    device_name: str,
    data: str | None,
    cases: Sequence[str] | None = None,
    widths: Sequence[int] = (128,),
    budget: float = 1.0,
) -> Iterator[dict[str, Any]]:
    """A row for each case and width. Each is a forward and a backward pass, checked before it is timed."""
    checks.check_names("--cases", cases or (), CASES)
    if cases is None and not find_spec("torch_geometric"):
        print("PyG is not installed, so the models are left out", file=sys.stderr)
        cases = CASES[:1]
    work = workload(data, checked_device(device_name))
    return (measure(case, width, work, budget) for case in cases or CASES for width in widths)


def markdown(rows: Sequence[dict[str, Any]]) -> str:
    lines = ["| Case | Width | Rival | Time | Over ours | Peak memory |", "|---|--:|---|--:|--:|--:|"]
    for row in rows:
        for name, found in row["rivals"].items():
            cells = [found.get("skipped"), "", ""]
            if "seconds" in found:
                ratio, peak = found["seconds"] / row["rivals"][OURS]["seconds"], found["peak_bytes"]
                cells = [
                    f"{found['seconds'] * 1e3:.3f} ms",
                    f"{ratio:.2f}x",
                    f"{peak / 2**20:,.0f} MiB" if peak else "",
                ]
            lines.append(f"| {row['case']} | {row['width']} | {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(list(run("cuda", next(iter(sys.argv[1:]), None)))))
