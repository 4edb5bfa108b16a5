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
from fusedgnn.bench import checks, gpu
from fusedgnn.bench.case import OURS, Spec, Step
from fusedgnn.bench.counting import Counter
from fusedgnn.bench.workload import Workload
from fusedgnn.graph import internal

Cases = dict[str, Callable[[], Any]]
# Nodes, edges and width. The degrees are alike, so that the checks compile the kernels that the timings need.
SIZES = {
    "tiny": (12, 40, 8),
    "checked": (2_000, 60_000, 128),
    "batch": (8_000, 120_000, 128),
    "networks": (48_000, 960_000, 128),
    "molecules": (128 * 20, 0, 128),  # of 20 atoms each
    "large": (80_000, 2_700_000, 128),
}
_LAYERS = {"gcn": "GCNConv", "sage-mean": "SAGEConv", "gat": "GATConv"}
_NETWORKS = {"edge_networks": ("two-layers", "egnn", "schnet"), "plain": ("mean", "attention", "link-decoder")}
PRECISIONS = ("float32", "tf32", "bfloat16")
# Timed in each precision: a size, a family of models, and a model.
_WHOLE = (
    *(("networks", "edge_networks", model) for model in ("edgeconv", "meshgraphnet", "schnet")),
    *(("networks", "plain", model) for model in ("mean", "attention")),
    ("molecules", "plain", "schnet-forces"),
    ("molecules", "layers", "gin"),
    ("large", "layers", "gat"),
)
_STOCK, _COMPILED = ("pyg", "eager"), ("pyg-compiled", "inductor")


def cases(device: str, small: bool) -> tuple[Cases, Cases]:
    """The checks and the timings, each with the most telling first."""
    size, models = ("tiny", ("gcn",)) if small else ("checked", gpu.CASES)
    checked: Cases = {f"values/{model}": partial(values, device, size, "layers", model) for model in models}
    checked |= {f"waits/{model}": partial(waits, device, size, model) for model in _LAYERS if model in models}
    checked |= {check.__name__: partial(check, device, size) for check in (checkpointing, search, embeddings)}
    if small:
        network = partial(whole, device, size, "edge_networks", "schnet", "bfloat16", 0)
        return checked, {"tiny/spmm": partial(timing, device, size, "spmm"), "tiny/schnet/bfloat16": network}
    checked |= {check.__name__: partial(check, device, size) for check in (capture, reduce_overhead, streams)}
    for family, names in _NETWORKS.items():
        checked |= {f"values/{name}": partial(values, device, size, family, name) for name in names}
    timed: Cases = {
        f"{size}/{model}": partial(timing, device, size, model) for model in models for size in ("large", "batch")
    }
    for size in ("large", "batch"):
        timed |= {f"{size}/{model}/compiled": partial(timing, device, size, model, True) for model in _LAYERS}
    for (size, family, model), precision in product(_WHOLE, PRECISIONS):
        case = partial(whole, device, size, family, model, precision)
        checked[f"values/{size}/{model}/{precision}"] = partial(case, 0)
        timed[f"{size}/{model}/{precision}"] = partial(case, 1)
    return checked, timed


def _workload(device: str, size: str) -> tuple[Workload, int]:
    nodes, edges, width = SIZES[size]
    torch.manual_seed(0)
    if size == "molecules":
        return gpu.molecules(nodes // 20, 20, torch.device(device)), width
    return gpu.generated(size, nodes, edges, torch.device(device)), width


def _rivals(family: str, model: str, width: int, work: Workload) -> dict[str, Callable[[], Step]]:
    if family == "layers":
        return gpu.rivals(model, width, work, compiled=True)
    with work.edge_index.device:
        built = import_module(f"fusedgnn.bench.{family}").build(Spec(family, width, True, model=model), work)
    return {name: rival.prepare for name, rival in built.rivals.items()}


def values(device: str, size: str, family: str, model: str) -> dict[str, Any]:
    """Outputs and gradients of each schedule on a new graph, and on one that has been used enough for cuSPARSE."""
    work, width = _workload(device, size)
    rivals = _rivals(family, model, width, work)
    expected = rivals["eager" if family == "plain" else "pyg"]()()
    for runs, schedule in product((0, RUNS_TO_REPAY), ("tiles", "rows")):
        for structure in (given := internal.structure(work.graph), given.with_loops()):
            structure.runs = runs
        with fg.backend("cuda", schedule=schedule), checks.must_fuse(), fg.explain() as log:
            actual = rivals[OURS]()()
        checks.compare(actual, expected, "stock", kinked=True)
    return {"left_to_torch": sorted({entry.reason for entry in log if not entry.fused})}


def timing(device: str, size: str, model: str, compiled: bool = False) -> dict[str, Any]:
    work, width = _workload(device, size)
    with fg.backend("cuda") if device == "cpu" else nullcontext():
        return gpu.measure(model, width, work, 0 if size == "tiny" else 1, fresh=size == "batch", compiled=compiled)


def whole(device: str, size: str, family: str, model: str, precision: str, budget: float) -> dict[str, Any]:
    """A training step beside stock and `torch.compile`. Each batch of molecules is a new graph."""
    work, width = _workload(device, size)

    def in_precision(prepare: Callable[[], Step]) -> Step:
        return torch.autocast(work.edge_index.device.type, torch.bfloat16, precision == "bfloat16")(prepare())

    names = OURS, *_STOCK, *(() if size == "tiny" else _COMPILED)
    rivals = {
        name: partial(in_precision, each) for name, each in _rivals(family, model, width, work).items() if name in names
    }
    torch.compiler.reset()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        with fg.backend("cuda") if device == "cpu" else nullcontext():
            found = gpu.compared(
                rivals, torch.device(device), budget, size == "molecules", True, precision == "float32"
            )
    finally:
        torch.set_float32_matmul_precision("highest")
    return {"width": width, "rivals": found} if budget or size == "tiny" else {}


def table(rows: Sequence[dict[str, Any]]) -> str:
    """For the manual: our time, how many times as long each rival takes, and stock's peak memory over ours."""
    lines = [
        "| Case | Ours | Stock | `torch.compile` | cuSPARSE | Memory | Schedules |",
        "|---|--:|--:|--:|--:|--:|---|",
    ]
    for row in rows:
        ours, cells = row["rivals"][OURS], []
        columns = [(names, "seconds") for names in (_STOCK, _COMPILED, ("cusparse", "pyg-csr"))]
        for names, what in (*columns, (_STOCK, "peak_bytes")):
            theirs: Any = next((row["rivals"][name] for name in names if name in row["rivals"]), {})
            cells.append(f"{theirs[what] / ours[what]:.2f}x" if theirs.get(what) else theirs.get("skipped", ""))
        lines.append(
            f"| {row['name']} | {ours['seconds'] * 1e3:.3f} ms | {' | '.join(cells)} | {', '.join(ours['ways'])} |"
        )
    return "\n".join(lines)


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
