import os
import re
import shutil
import sys
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of real graphs. Where FUSEDGNN_DATA is set, missing data is a failure, never a skip."""
    folder = os.environ.get("FUSEDGNN_DATA")
    if not folder:
        pytest.skip("set FUSEDGNN_DATA to the folder of real graphs")
    if not Path(folder).is_dir():
        pytest.fail(f"FUSEDGNN_DATA={folder} is not a folder")
    return Path(folder).resolve()


def pytest_addoption(parser):
    parser.addoption(
        "--kernels",
        choices=["c", "interpreter", "gpu"],
        default="c",
        help="What runs the CPU's programs: its own kernels, or Triton's, interpreted or on a GPU.",
    )


def pytest_configure(config):
    os.environ["FUSEDGNN_VERIFY"] = "1"
    # Workers inherit this. Their idle OpenMP threads would spin on each other's cores, and training take 20x as long.
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if config.getoption("kernels") == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
        from triton.runtime.interpreter import interpreter_builder as builder

        # Half of the interpreter's time goes into checks whose results it then ignores.
        builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if item.get_closest_marker("thinned") and not item.get_closest_marker("slow"):
            if cases[item.function] % 3:
                item.add_marker("slow")
            cases[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_inductor"):
        if not shutil.which(os.environ.get("CXX", "g++")):
            pytest.skip("Inductor needs a C++ compiler")
        if " " in find_spec("torch").origin:
            pytest.skip("Inductor cannot link against a torch whose path has a space")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A GPU machine need not have PyG. The files that do need it are then skipped."""
    report = yield
    lacks_pyg = report.failed and re.search(r"ModuleNotFoundError: .*\btorch_geometric\b", report.longreprtext)
    if lacks_pyg and collector.config.getoption("kernels") != "c":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, "needs PyG")
        # pytest keeps the half that ran, and a file that imports from this one must meet the same error.
        sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
    return report


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    """With Triton's kernels chosen, they stand in for the C ones, so that one suite tests both."""
    chosen = request.config.getoption("kernels")
    if chosen == "c":
        if request.node.get_closest_marker("needs_triton"):
            pytest.skip("needs --kernels interpreter or --kernels gpu")
    elif request.node.get_closest_marker("needs_c"):
        pytest.skip("about the C kernels")
    else:
        monkeypatch.setattr("fusedgnn.backends.cpu.backend.CpuBackend.run", _run_by_triton)
        monkeypatch.setattr("fusedgnn.backends.cpu.backend.CpuBackend.prepares", False)
        monkeypatch.setattr("fusedgnn.graph.cache.on_host", lambda tensor: False)
    return chosen


@pytest.fixture
def some(kernels):
    """All of a sweep of widths for the C kernels. Triton's treat widths alike and are compiled for each, so a dozen."""

    def thinned(values):
        values = list(values)
        return values if kernels == "c" else values[:: len(values) // 12 + 1]

    return thinned


@pytest.fixture
def thresholds_off(monkeypatch):
    """Tiny graphs are fused as large ones are."""
    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", True)


@pytest.fixture
def device(kernels):
    """Where the cuda back end takes its tensors."""
    return "cuda:0" if kernels == "gpu" else "cpu"


def _run_by_triton(self, job, operands):
    from fusedgnn.backends.cuda import CudaBackend
    from fusedgnn.backends.hybrid.member import Member
    from fusedgnn.backends.log import record

    member = Member(CudaBackend())
    outputs, (entry,) = member.run(*member.take(job, operands))
    record(entry.op, self.name if entry.fused else entry.backend, entry.reason, entry.target, entry.tier, way=entry.way)
    return [output.cpu() for output in outputs]
