"""Run PyG's own tests with every module accelerated at its first call, and the size thresholds off.

In a checkout of the installed version of PyG:

    PYTHONPATH=<this repository> pytest -p tests.pyg_plugin test/nn/conv test/nn/models

TorchScript is left out: a module is restored before it is scripted or traced, and accelerated again at its next call.
A test also fails if `explain` reports an internal error. The summary says how many tests fused something.
"""

from functools import wraps
from weakref import WeakSet

import pytest
import torch
from torch.nn import Module
from torch_geometric import seed_everything

import fusedgnn as fg

FUSED = "fused something"


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:nothing in .* was fused")


@pytest.fixture(autouse=True)
def _accelerate_every_module(monkeypatch):
    accelerated, call = WeakSet(), Module.__call__

    def accelerating_call(module, /, *args, **kwargs):
        is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if is_eager and not isinstance(module, torch.jit.ScriptModule) and module not in accelerated:
            accelerated.update(module.modules())
            fg.accelerate(module)
        return call(module, *args, **kwargs)

    def on_stock(convert):
        @wraps(convert)
        def restoring(model, *args, **kwargs):
            if isinstance(model, Module):
                accelerated.difference_update(model.modules())
                fg.restore(model)
            return convert(model, *args, **kwargs)

        return restoring

    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", True)
    monkeypatch.setattr(Module, "__call__", accelerating_call)
    monkeypatch.setattr(torch.jit, "script", on_stock(torch.jit.script))
    monkeypatch.setattr(torch.jit, "trace", on_stock(torch.jit.trace))
    seed_everything(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with fg.explain() as log:
        try:
            result = yield
        finally:
            item.user_properties.append((FUSED, any(entry.fused for entry in log)))
    if errors := [entry for entry in log if entry.reason.startswith("internal error")]:
        pytest.fail("\n".join(map(str, errors)), pytrace=False)
    return result


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    fused = sum((FUSED, True) in report.user_properties for report in reports if report.when == "call")
    terminalreporter.write_line(f"fusedgnn: {fused} of {len(reports)} tests fused something")
