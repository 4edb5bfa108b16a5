"""Tuning overrules the cost model, with a made-up clock."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg
from fusedgnn.backends import fusing, tuning
from fusedgnn.backends.cpu.launch import Launch
from tests.capture.test_idle import Model, fuses, inputs


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    for name, winners in {"kernels": Launch.winners, "fusing": fusing.WINNERS}.items():
        monkeypatch.setattr(winners, "path", lambda name=name: tmp_path / f"{name}.json")
        winners.reload()
    yield fusing.WINNERS.path()
    Launch.winners.reload(), fusing.WINNERS.reload()


@pytest.mark.parametrize(("edges", "other", "way"), [(300, 1200, "kernels"), (50_000, 200_000, "torch")])
def test_the_fastest_way_is_stored_for_such_models_and_sizes(edges, other, way, monkeypatch):
    monkeypatch.setattr(tuning, "_seconds", lambda _, schedule: 1e-4 * (2 - (schedule == fusing.Fusing(way))))
    monkeypatch.setattr(Launch, "changes", lambda *_: ())
    stock, given = Model().double(), inputs(edges)
    ours, given = fg.accelerate(copy.deepcopy(stock)), (given[0].double(), given[1])
    assert fuses(ours, *given) == (way == "torch")
    choice, *kernels = fg.tune(lambda: ours(*given).sum().backward(), regions=True)
    assert (choice.schedule.way, choice.candidates, bool(kernels)) == (way, 3, way == "kernels")
    fusing.WINNERS.reload()
    ours = fg.accelerate(copy.deepcopy(stock))
    assert fuses(ours, *given) == (way == "kernels")
    assert fuses(ours, given[0], inputs(other)[1]) == (way == "torch")
    with fg.explain() as entries:
        ours(*given)
    assert [(each.fused, "tune" in each.reason) for each in entries] == [(way == "kernels", way == "torch")]
    for call in (ours, lambda *given: checkpoint(ours, *given, use_reentrant=False)):
        pairs = (call(*given), ours), (stock(*given), stock)
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.square().sum(), m.linear.weight)) for y, m in pairs])


def test_each_way_is_what_is_timed_and_by_default_the_step_runs_once():
    model, given, fused = fg.accelerate(Model()), inputs(300), []
    assert fg.tune(lambda: fused.append(fuses(model, *given))) == []
    assert fused == [False]
    (call,) = fusing.calls_of(lambda: model(*given), {})
    for way in fusing.WAYS:
        fusing.Choice(lambda: fused.append(fuses(model, *given)), call).trial(fusing.Fusing(way))
    assert fused[1:] == [False, False, True]
    assert not fuses(model, *given)


def test_a_version_1_file_opens_and_its_key_still_matches(tuning_file, monkeypatch):
    shutil.copy(Path(__file__).parents[1] / "formats" / "tuning-fusing-1.json", tuning_file)
    monkeypatch.setenv("FUSEDGNN_TARGET", "portable")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert fuses(fg.accelerate(Model()), *inputs(300))
