"""Steps of unchanged models from PyPI, stock and accelerated. Needs the `dev` extra and, once, `--install`."""

import argparse
import json
import shutil
import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path

import torch
from common import RESULTS, ROOT, kept
from torch import Tensor
from upstream_cases import CASES, Case

import fusedgnn as fg
from fusedgnn.bench.tables import table_of
from fusedgnn.bench.timing import medians

PINS = Path(__file__).with_suffix(".txt")
FOLDER = ROOT / "build" / "upstream"
TOLERANCE = 1e-3
CHECKED_STEPS = 3  # later calls may replay what the first recorded


class Trainer:
    """One copy of a case. Each copy starts from the same weights and inputs."""

    def __init__(self, case: Case, prepare: Callable[[torch.nn.Module], object]) -> None:
        torch.manual_seed(0)
        self.model, self.run = case.build()
        self.trains = case.trains
        prepare(self.model.train() if case.trains else self.model.eval().requires_grad_(False))
        self.optimiser = torch.optim.Adam(self.model.parameters(), lr=1e-4)

    def backward(self) -> list[Tensor]:
        if not self.trains:
            return list(self.run())
        torch.manual_seed(1)  # the same targets and dropout masks for each copy
        self.optimiser.zero_grad()
        outputs = list(self.run())
        torch.stack([(out - torch.randn(out.shape)).square().mean() for out in outputs]).sum().backward()
        return outputs

    def results(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        outputs = {f"output {i}": out.detach() for i, out in enumerate(self.backward())}
        weights = self.model.named_parameters()
        return outputs, {f"the gradient of {name}": each.grad for name, each in weights if each.grad is not None}

    def step(self) -> None:
        self.backward()
        if self.trains:
            self.optimiser.step()


def difference(ours: dict[str, Tensor], stock: dict[str, Tensor]) -> float:
    """The largest relative difference of any tensor. Raises if it is over the tolerance."""
    if odd := ours.keys() ^ stock.keys():
        raise ValueError(f"only one copy has {', '.join(sorted(odd))}")
    if not stock:
        return 0.0
    # Some gradients are zero but for rounding, such as that of a bias before a batch norm.
    floor = 1e-3 * max(float(each.norm()) for each in stock.values())
    errors = {name: float(torch.dist(ours[name], each) / each.norm().clamp(min=floor)) for name, each in stock.items()}
    for name, error in errors.items():
        if ours[name].shape != stock[name].shape or not error <= TOLERANCE:
            raise ValueError(f"{name} differs from stock by {error:.1e}, where {TOLERANCE:.0e} is allowed")
    return max(errors.values())


def measure(case: Case, timed: bool) -> dict:
    stock, ours = Trainer(case, lambda model: model), Trainer(case, fg.accelerate)
    errors: list[float] = []
    for _ in range(CHECKED_STEPS):
        with fg.explain() as log:
            results = ours.results()
        errors += map(difference, results, stock.results())
        ours.optimiser.step()  # so that Adam's state exists before the timing
        stock.optimiser.step()  # new weights, the same in both copies, expose anything stale
        for weight, updated in zip(ours.model.parameters(), stock.model.parameters(), strict=True):
            with torch.no_grad():
                weight.copy_(updated)
    left = Counter(
        f"{entry.op} at {Path(entry.file or '').name}:{entry.line}: {entry.reason}" for entry in log if not entry.fused
    )
    for reason, count in left.items():
        print(f"  left to torch, {count} x {reason}")
    found = {"model": case.model, "package": case.package, "version": metadata.version(case.package), "task": case.task}
    found |= {"difference": max(errors), "fused": len(log) - left.total(), "calls": len(log)}
    return found | (medians({"ours": ours.step, "stock": stock.step}, 2, repeats=5, patience=6) if timed else {})


def row(found: dict) -> dict[str, str]:
    cells = {"Model": found["model"], "Package": f"{found['package']} {found['version']}", "Step": found["task"]}
    if "ours" in found:
        cells |= {"Stock, ms": f"{1e3 * found['stock']:,.0f}", "Speed-up": f"{found['stock'] / found['ours']:.2f}x"}
    return cells | {"Difference": f"{found['difference']:.0e}", "Calls fused": f"{found['fused']}/{found['calls']}"}


def keep(results: dict[str, dict]) -> None:
    """For `headline.py`. Cases that were not run keep their earlier results."""
    file = RESULTS / "upstream.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"cases": (kept("upstream") if file.exists() else {}) | results}, indent=1))


def missing() -> list[str]:
    pins = [line for line in PINS.read_text().splitlines() if line and not line.startswith("#")]
    present = {f"{each.name}=={each.version}" for each in metadata.distributions(path=[str(FOLDER)])}
    return [pin for pin in pins if pin not in present]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"run the cases whose names hold one of these: {', '.join(CASES)}")
    parser.add_argument("--check", action="store_true", help="skip the timing")
    parser.add_argument("--install", action="store_true", help=f"first install {PINS.name} into {FOLDER}")
    options = parser.parse_args()
    if unknown := [word for word in options.words if not any(word in name for name in CASES)]:
        parser.error(f"no case matches {', '.join(unknown)}; choose from {', '.join(CASES)}")
    if options.install and missing():
        # All at once, since pip replaces a folder that two packages share instead of merging it.
        shutil.rmtree(FOLDER, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(FOLDER), "-r", str(PINS)]
        subprocess.run(pip, stdout=sys.stderr)
    if absent := missing():
        sys.exit(f"missing from {FOLDER}, which --install fills: {', '.join(absent)}")
    sys.path.insert(0, str(FOLDER))
    results, failed = {}, []
    for name, case in CASES.items():
        if options.words and not any(word in name for word in options.words):
            continue
        with redirect_stdout(sys.stderr):  # the packages print too
            print(name)
            try:
                results[name] = measure(case, timed=not options.check)
            except Exception:
                traceback.print_exc()
                failed.append(name)
    if not options.check:
        keep(results)
    print(table_of([row(found) for found in results.values()], 3))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
