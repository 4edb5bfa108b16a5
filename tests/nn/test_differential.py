"""Random layers and models, accelerated against stock. FUSEDGNN_SEEDS=1000:21000 tries other seeds."""

import os
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch._dynamo import lookup_backend

import fusedgnn as fg
from fusedgnn.backends import selection
from fusedgnn.backends.reference import interpret
from fusedgnn.nn.compiling import fused
from tests.experiments import Case
from tests.random_layers import random_case
from tests.random_models import random_model

SEEDS = range(*map(int, os.environ.get("FUSEDGNN_SEEDS", "0:500").split(":")))
REGRESSIONS = sorted((Path(__file__).parents[1] / "regressions").glob("*.py"))
FLOAT64 = torch.finfo(torch.float64).eps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Interpreted:
    """Needs no compiler, but takes the kernels' route: derived gradients, and snapshots of the inputs."""

    name = "interpreted"
    differentiable = False

    def run(self, job, operands):
        with torch.no_grad():
            return interpret(job, operands, "")


def _largest(tensor):
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0


def _difference(got, want, truth, eps):
    """`truth` is stock's result in float64. Its distance from `want` shows how far rounding can move this value."""
    if not (isinstance(got, tuple) and isinstance(want, tuple)):
        return "" if type(got) is type(want) and got == want else f"{got} is not {want}"
    forms = [(type(tensor), tensor.dtype, tensor.shape, requires_grad) for tensor, requires_grad in (got, want)]
    if forms[0] != forms[1]:
        return f"{forms[0]} is not {forms[1]}"
    got, want = got[0], want[0]
    if torch.equal(got, want):
        return ""
    if want.is_floating_point():
        bound = max(1e-9, 16 * eps) * max(1, _largest(want)) + 8 * _largest(want.double() - truth[0])
        if torch.allclose(got.double(), want.double(), rtol=0, atol=bound, equal_nan=True):
            return ""
    return f"\n{got}\nis not\n{want}"


def _differences(got, want, truth, eps, later_eps=0):
    for turn, (ours, stock, true) in enumerate(zip(got, want, truth, strict=False)):
        eps = max(eps, later_eps) if turn else eps
        for name in {**stock, **ours}:
            if len(ours[name]) != len(stock[name]):
                yield f"{name} is noted {len(ours[name])} times, not {len(stock[name])}"
                continue
            for i, values in enumerate(zip(ours[name], stock[name], true[name], strict=True)):
                if difference := _difference(*values, eps):
                    yield f"{name}[{i}]: {difference}"


def compiled(layer, fuse=lambda graph: graph):
    """Inductor would take a minute for each model, and comes after all that is ours."""
    torch._dynamo.reset()
    dynamic = torch.initial_seed() % 2 == 1
    layer.compile(backend=lambda graph, inputs: lookup_backend("aot_eager")(fuse(graph), inputs), dynamic=dynamic)
    return layer


def compare(case, counts, convert, as_stock=lambda layer: layer):
    """How the accelerated layer differs, in the passes that stock PyG gets right."""
    stock = case.run(as_stock)
    want = stock.passes
    if case.changes_inputs and not stock.error:
        unchanged = case.run(as_stock, change=False).passes
        if any(not each.startswith("buffer[") for each in _differences(unchanged, want, want, 0)):
            want = want[:1]  # stock's own gradient has read the new values
    truth = want if case.eps == FLOAT64 else case.run(as_stock, widen=True).passes
    with fg.explain() as log:
        ours = case.run(convert)
    counts["stock raises"] += stock.error is not None
    counts["with gradients"] += min(len(want), len(truth)) >= 2
    is_whole = "(Base)" not in case.source or all(entry.backend != "pyg" for entry in log)
    counts["fused"] += is_whole and any(entry.fused for entry in log)
    errors = [f"{entry.op}: {entry.reason}" for entry in log if entry.reason.startswith("internal error")]
    if len(ours.passes) < len(want):
        return [*errors, "".join(traceback.format_exception(ours.error, limit=-6))]
    # A gradient is rounded at a narrowing cast, before or after its parts are added up.
    of_gradients = torch.finfo(torch.float32).eps if ".float()" in case.source else 0
    return [*errors, *_differences(ours.passes, want, truth, case.eps, of_gradients)]


def _report(case, found):
    """Source that can be saved as it is."""
    advice = f"# {case.name}: save this in tests/regressions/, cut it down, and run `ruff format`."
    return "\n".join([advice, case.source, *(f"# {line}" for each in found[:3] for line in each.splitlines())])


def sweep(seeds, generate=random_case, convert=fg.accelerate, **options):
    counts, failures = Counter(), {}
    for seed in seeds:
        case = generate(seed)
        if found := compare(case, counts, convert, **options):
            failures[seed] = _report(case, found)
    print(f"{len(seeds)} seeds: {dict(counts)}")
    if failures:
        pytest.fail("\n\n".join([*list(failures.values())[:5], f"Seeds that differ: {list(failures)}"]), pytrace=False)
    return counts


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setitem(selection._FACTORIES, Interpreted.name, Interpreted)
    with fg.backend(Interpreted.name):
        yield


@pytest.mark.needs_c
def test_random_layers(interpreted, thresholds_off):
    counts = sweep(SEEDS)
    if len(SEEDS) >= 200:
        assert counts["fused"] > 0.4 * len(SEEDS)
        assert counts["with gradients"] > 0.85 * len(SEEDS)
        assert counts["stock raises"] < 0.07 * len(SEEDS)


@pytest.mark.needs_c
@pytest.mark.parametrize("path", REGRESSIONS, ids=lambda path: path.stem)
def test_regression(path, interpreted, thresholds_off):
    counts = Counter()
    found = compare(Case(path.name, path.read_text()), counts, fg.accelerate)
    assert not found, "\n".join(found)
    assert counts["with gradients"]
    assert not counts["stock raises"]


def test_random_layers_on_kernels(thresholds_off):
    counts = sweep(range(SEEDS.start, SEEDS.start + 5))
    assert counts["fused"] or SEEDS.start


@pytest.mark.needs_c
def test_random_models(interpreted, thresholds_off):
    counts = sweep(SEEDS, random_model)
    if len(SEEDS) >= 200:
        assert counts["fused"] > 0.5 * len(SEEDS)
        assert counts["with gradients"] > 0.75 * len(SEEDS)
        assert counts["stock raises"] < 0.1 * len(SEEDS)


@pytest.mark.needs_c
def test_random_models_compiled(interpreted, thresholds_off):
    """Against compiled stock: the compiler itself changes what hooks and kept tensors see."""
    seeds = SEEDS[: max(len(SEEDS) // 50, 1)]
    counts = sweep(seeds, random_model, lambda layer: compiled(layer, fused), as_stock=compiled)
    assert counts["fused"] >= 0.2 * len(seeds) or len(seeds) < 10


def test_random_models_on_kernels(thresholds_off):
    counts = sweep(range(SEEDS.start, SEEDS.start + 6), random_model)
    assert counts["fused"] or SEEDS.start
