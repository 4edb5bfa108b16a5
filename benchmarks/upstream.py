"""Training steps of unchanged models from PyPI, stock and accelerated. Needs the `dev` extra and, once, `--install`."""

import argparse
import shutil
import statistics
import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path

import torch
from common import ROOT
from torch import Tensor
from upstream_cases import CASES, Case

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import interleave

PINS = Path(__file__).with_suffix(".txt")
FOLDER = ROOT / "build" / "upstream"
TOLERANCE = 1e-3
CHECKED_STEPS = 3  # later calls may replay what the first recorded


class Trainer:
    """One copy of a case. Each copy starts from the same weights and inputs."""

    def __init__(self, case: Case, prepare: Callable[[torch.nn.Module], object]) -> None:
        torch.manual_seed(0)
        self.model, self.run = case.build()
        prepare(self.model.train())
        self.optimiser = torch.optim.Adam(self.model.parameters(), lr=1e-4)

    def backward(self) -> list[Tensor]:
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
        self.optimiser.step()


def difference(ours: dict[str, Tensor], stock: dict[str, Tensor]) -> float:
    """The largest relative difference of any tensor. Raises if it is over the tolerance."""
    if odd := ours.keys() ^ stock.keys():
        raise ValueError(f"only one copy has {', '.join(sorted(odd))}")
    # Some gradients are zero but for rounding, such as that of a bias before a batch norm.
    floor = 1e-3 * max(float(each.norm()) for each in stock.values())
    errors = {name: float(torch.dist(ours[name], each) / each.norm().clamp(min=floor)) for name, each in stock.items()}
    for name, error in errors.items():
        if ours[name].shape != stock[name].shape or not error <= TOLERANCE:
            raise ValueError(f"{name} differs from stock by {error:.1e}, where {TOLERANCE:.0e} is allowed")
    return max(errors.values())


def measure(case: Case, timed: bool) -> list[object]:
    stock, ours = Trainer(case, lambda model: model), Trainer(case, fg.accelerate)
    errors: list[float] = []
    for _ in range(CHECKED_STEPS):
        with fg.explain() as log:
            results = ours.results()
        errors += map(difference, results, stock.results())
        stock.optimiser.step()  # new weights, the same in both copies, expose anything stale
        for weight, updated in zip(ours.model.parameters(), stock.model.parameters(), strict=True):
            with torch.no_grad():
                weight.copy_(updated)
    left = Counter(
        f"{entry.op} at {Path(entry.file or '').name}:{entry.line}: {entry.reason}" for entry in log if not entry.fused
    )
    for reason, count in left.items():
        print(f"  left to torch, {count} x {reason}")
    cells: list[object] = [f"{max(errors):.0e}", len(log) - left.total(), left.total()]
    if timed:
        steps = {"stock": stock.step, "ours": ours.step}
        interleave(steps, 0, repeats=1)  # Adam allocates its state
        before, after = map(statistics.median, interleave(steps, 10, repeats=7).values())
        cells += [f"{1e3 * before:,.0f}", f"{1e3 * after:,.0f}", f"{before / after:.2f}x"]
    return cells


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
    rows, failed = [], []
    for name, case in CASES.items():
        if options.words and not any(word in name for word in options.words):
            continue
        with redirect_stdout(sys.stderr):  # the packages print too
            print(name)
            try:
                cells = measure(case, timed=not options.check)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            else:
                rows.append([name, f"{case.package} {metadata.version(case.package)}", case.size, *cells])
    times = [] if options.check else ["Stock, ms", "Accelerated, ms", "Speed-up"]
    print(table(["Case", "Package", "Input", "Difference", "Fused calls", "Left to torch", *times], rows, 3))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
