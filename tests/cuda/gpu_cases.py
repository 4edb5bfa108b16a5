"""The cases of `make check-gpu`. Each raises if it fails, and may return what the report should hold."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg
from fusedgnn import compat
from fusedgnn.backends.cuda.executable import RUNS_TO_REPAY
from fusedgnn.bench import checks, fresh, runner, suite, tables
from fusedgnn.bench.case import OURS, STOCK, Spec
from fusedgnn.bench.workload import Workload
from fusedgnn.graph import internal
from tests.cuda.counting import Counter

Cases = dict[str, Callable[[], Any]]
_ATOMS = 20
# Nodes, edges and width. The degrees are alike, so that the checks compile the kernels that the timings need.
SIZES = {
    "tiny": (12, 40, 8),
    "checked": (2_000, 60_000, 128),
    "batch": (8_000, 120_000, 128),
    "networks": (48_000, 960_000, 128),
    "molecules": (128 * _ATOMS, 0, 128),
    "large": (80_000, 2_700_000, 128),
}
_LAYERS = {"gcn": "GCNConv", "sage-mean": "SAGEConv", "gat": "GATConv"}
_NETWORKS = {"edges": ("two-layers", "egnn", "schnet"), "plain": ("mean", "attention", "link-decoder")}
PRECISIONS = ("float32", "tf32", "bfloat16")
# Timed in each precision: a size, a family of models, and a model.
_WHOLE = (
    *(("networks", "edges", model) for model in ("edgeconv", "meshgraphnet", "schnet")),
    *(("networks", "plain", model) for model in ("mean", "attention")),
    ("molecules", "plain", "schnet-forces"),
    ("molecules", "layers", "gin"),
    ("large", "layers", "gat"),
)
_COMPILED, _CUSPARSE = ("pyg-compiled", "inductor"), ("torch-csr", "pyg-csr")


def cases(device: str, small: bool) -> tuple[Cases, Cases]:
    """The checks and the timings, each with the most telling first."""
    size, models = ("tiny", ("gcn",)) if small else ("checked", suite.DEVICE_CASES)
    checked: Cases = {f"values/{model}": partial(values, device, size, "layers", model) for model in models}
    checked |= {f"waits/{model}": partial(waits, device, size, model) for model in _LAYERS if model in models}
    checked |= {check.__name__: partial(check, device, size) for check in (checkpointing, search, embeddings)}
    if small:
        network = partial(timing, device, size, "edges", "schnet", precision="bfloat16")
        return checked, {"tiny/spmm": partial(timing, device, size, "layers", "spmm"), "tiny/schnet/bfloat16": network}
    checked |= {check.__name__: partial(check, device, size) for check in (capture, reduce_overhead, streams)}
    for family, names in _NETWORKS.items():
        checked |= {f"values/{name}": partial(values, device, size, family, name) for name in names}
    timed: Cases = {}
    for model, size in product(models, ("large", "batch")):
        timed[f"{size}/{model}"] = partial(timing, device, size, "layers", model)
    for size, model in product(("large", "batch"), _LAYERS):
        timed[f"{size}/{model}/compiled"] = partial(timing, device, size, "layers", model, compiled=True)
    for (size, family, model), precision in product(_WHOLE, PRECISIONS):
        case = partial(timing, device, size, family, model, precision, compiled=True)
        checked[f"values/{size}/{model}/{precision}"] = partial(case, only_check=True)
        timed[f"{size}/{model}/{precision}"] = case
    return checked, timed


def _workload(device: str, size: str) -> tuple[Workload, int]:
    nodes, edges, width = SIZES[size]
    torch.manual_seed(0)
    if size != "molecules":
        return Workload.generated(nodes, edges, device), width
    # Random clusters, with about half of each one's pairs of atoms for edges, sorted by target.
    points = torch.rand(nodes // _ATOMS, _ATOMS, 3)
    member, target, source = ((torch.cdist(points, points) < 0.66) & ~torch.eye(_ATOMS, dtype=torch.bool)).nonzero().T
    return Workload(size, (torch.stack([source, target]) + member * _ATOMS).to(device), nodes), width


def _spec(family: str, model: str, width: int, **options: Any) -> Spec:
    return Spec(model, width, True, **options) if model == "spmm" else Spec(family, width, True, model=model, **options)


def values(device: str, size: str, family: str, model: str) -> dict[str, Any]:
    """Outputs and gradients of each schedule on a new graph, and on one that has been used enough for cuSPARSE."""
    work, width = _workload(device, size)
    rivals = fresh.build_case(_spec(family, model, width), work).rivals
    expected = rivals["eager" if family == "plain" else "pyg"].prepare()()
    for runs, schedule in product((0, RUNS_TO_REPAY), ("tiles", "rows")):
        for structure in (given := internal.structure(work.graph), given.with_loops()):
            structure.runs = runs
        with fg.backend("cuda", schedule=schedule), checks.must_fuse(), fg.explain() as log:
            actual = rivals[OURS].prepare()()
        checks.compare(actual, expected, "stock", kinked=True)
    return {"left_to_torch": sorted({entry.reason for entry in log if not entry.fused})}


def timing(
    device: str,
    size: str,
    family: str,
    model: str,
    precision: str = "float32",
    compiled: bool = False,
    only_check: bool = False,
) -> dict[str, Any]:
    """A step beside stock, by the driver of `fusedgnn bench`. Each batch is a new graph."""
    work, width = _workload(device, size)
    spec = _spec(family, model, width, precision=precision, new_graphs=size in ("batch", "molecules"))
    peers = (*STOCK, *_CUSPARSE, *(_COMPILED if compiled else ()))
    method = runner.Method((torch.get_num_threads(),), peers, budget=0 if only_check or size == "tiny" else 1)
    with fg.backend("cuda") if device == "cpu" else nullcontext():
        (row,) = runner.run_case(spec, work, method)
    if "checked_against" not in row:
        raise checks.CheckFailed(row.get("error") or row["rivals"][OURS]["skipped"])
    return {} if only_check else {"width": width, "rivals": row["rivals"]}


def table(rows: Sequence[dict[str, Any]]) -> str:
    """For the manual: our time, how many times as long each rival takes, and stock's peak memory over ours."""
    lines = []
    for row in rows:
        ours, cells = row["rivals"][OURS], []
        for names, what in ((STOCK, "seconds"), (_COMPILED, "seconds"), (_CUSPARSE, "seconds"), (STOCK, "peak_bytes")):
            theirs: Any = next((row["rivals"][name] for name in names if name in row["rivals"]), {})
            cells.append(f"{theirs[what] / ours[what]:.2f}x" if theirs.get(what) else theirs.get("skipped", ""))
        lines.append((row["name"], f"{ours['seconds'] * 1e3:.3f} ms", *cells, ", ".join(ours["ways"])))
    return tables.table(("Case", "Ours", "Stock", "`torch.compile`", "cuSPARSE", "Memory", "Schedules"), lines)


def _twins(device: str, size: str, model: str) -> tuple[Any, Any, Tensor, Tensor]:
    """Our layer, PyG's, features and edges."""
    work, width = _workload(device, size)
    stock = getattr(import_module("torch_geometric.nn"), _LAYERS[model])(width, width).to(device)
    return fg.accelerate(copy.deepcopy(stock)), stock, torch.randn(work.num_nodes, width).to(device), work.edge_index


def _step(layer: Any, x: Tensor, index: Tensor, call: Any = None) -> Sequence[Tensor]:
    out = (call or layer)(x, index)
    gradients = torch.autograd.grad(out.square().sum(), list(layer.parameters()))
    return out.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def waits(device: str, size: str, model: str) -> dict[str, Any]:
    ours, stock, x, index = _twins(device, size, model)
    with Counter() as theirs:
        _step(stock, x, index)
    with fg.backend("cuda"):
        _step(ours, x, index)  # loading a kernel may wait
        if x.is_cuda:
            torch.cuda.set_sync_debug_mode("error")
        try:
            with Counter() as counter:
                _step(ours, x, index.clone())
        finally:
            if x.is_cuda:
                torch.cuda.set_sync_debug_mode("default")
    if counter.waits:
        raise checks.CheckFailed(f"the host waits in {', '.join(counter.waits)}")
    return {"launches": len(counter.launches), "stock": len(theirs.launches)}


def checkpointing(device: str, size: str) -> None:
    ours, stock, x, index = _twins(device, size, "sage-mean")
    with fg.backend("reference"):  # which saves other tensors than the device's own would
        actual = _step(ours, x, index, partial(checkpoint, ours, use_reentrant=False))
    checks.compare(actual, _step(stock, x, index), "stock")


def capture(device: str, size: str) -> None:
    """A replay must follow new edges in the same tensor."""
    for model in _LAYERS:
        ours, stock, x, index = _twins(device, size, model)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            _step(ours, x, index)
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph(), stream=side):
            actual = _step(ours, x, index)
        for _ in range(2):
            index.copy_(torch.randperm(len(x), device=device)[index])
            recording.replay()
            checks.compare(actual, _step(stock, x, index), "stock", kinked=True)


def reduce_overhead(device: str, size: str) -> None:
    ours, stock, x, index = _twins(device, size, "gat")
    compiled = torch.compile(ours, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # it warms up, records, then replays
        torch.compiler.cudagraph_mark_step_begin()
        index = torch.randperm(len(x), device=device)[index]
        with fg.explain() as log:
            actual = _step(ours, x, index, compiled)
        checks.compare(actual, _step(stock, x, index), "stock", kinked=True)
    if log:
        raise checks.CheckFailed(f"{log[0].op} was left out of the CUDA graph")


def streams(device: str, size: str) -> None:
    """The second stream needs a plan that the first has yet to build."""
    ours, stock, x, index = _twins(device, size, "gcn")
    expected, outputs = stock(x, index).detach(), []
    ours(x, index.clone())
    torch.cuda.synchronize()
    for cycles in (10**9, 0):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            compat.cuda_sleep(cycles)
            outputs.append(ours(x, index))
    torch.cuda.synchronize()
    checks.compare(outputs, [expected] * 2, "stock")


def search(device: str, size: str) -> None:
    work, _ = _workload(device, size)
    source, target = work.edge_index
    expected = torch.full((work.num_nodes,), -1, device=device).index_fill_(0, source[:1], 0)
    for level in range(work.num_nodes):
        if not len(found := target[(expected[source] == level) & (expected[target] < 0)]):
            break
        expected[found] = level + 1
    for direction in ("top-down", "bottom-up"):
        with fg.backend("cuda"):
            torch.testing.assert_close(fg.algorithms.bfs(work.graph, int(source[0]), direction).distance, expected)


def embeddings(device: str, size: str) -> None:
    work, width = _workload(device, size)
    for method in (fg.algorithms.force2vec, fg.algorithms.gosh):
        results = []
        for backend in ("cuda", "reference"):
            with fg.backend(backend):
                results.append([method(work.graph, width, epochs=1, seed=0)])
        checks.compare(results[0], results[1], "the reference back end")
