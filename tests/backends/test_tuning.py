"""The tuner, with a made-up clock so that its choices can be checked, and the file that it writes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends import tuning
from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.tuning import observing
from fusedgnn.cli import main
from fusedgnn.graph import internal, order

winners = Launch.winners


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setattr(winners, "path", lambda: tmp_path / "tuning.json")
    winners.reload()
    yield winners.path()
    winners.reload()


@pytest.fixture
def product():
    torch.manual_seed(0)
    graph, x = fg.Graph.from_edge_index(torch.randint(300, (2, 3000)), 300), torch.randn(300, 48)
    return lambda: fg.spmm(graph, x)


def launch_of(function):
    launches = []
    with observing(lambda op, launch: launches.append(launch)):
        function()
    return launches[0]


def test_the_fastest_candidate_is_stored_and_used(product, tuning_file, monkeypatch):
    monkeypatch.setattr(tuning, "_seconds", lambda launch, s: 1e-4 * (3 - (s.panel == 16) - (s.block == 32)))
    before, default = product(), launch_of(product).schedule()
    (found,) = fg.tune(product, budget=600)
    assert found.schedule == replace(default, panel=16, block=32)
    assert (found.op, found.default_seconds, found.tuned_seconds) == ("spmm", pytest.approx(3e-4), pytest.approx(1e-4))
    assert json.loads(tuning_file.read_text())["version"] == 1
    winners.reload()
    assert launch_of(product).schedule() == found.schedule
    assert torch.equal(product(), before)


def test_a_gain_within_noise_keeps_the_default(product, monkeypatch):
    monkeypatch.setattr(tuning, "_seconds", lambda launch, s: 1e-4 * (0.99 if s.block == 32 else 1))
    default = launch_of(product).schedule()
    assert fg.tune(product, budget=600)[0].schedule == default


def test_a_wrong_candidate_is_never_stored(product, tuning_file, monkeypatch):
    run = Launch.run

    def faulty(self, schedule):
        outputs, kernel = run(self, schedule)
        return [output + bool(schedule.panel) for output in outputs], kernel

    monkeypatch.setattr(Launch, "run", faulty)
    with pytest.raises(RuntimeError, match="another result"):
        fg.tune(product, budget=600)
    assert not tuning_file.exists()


def test_a_version_1_file_opens_and_its_key_still_matches(product, tuning_file, monkeypatch):
    shutil.copy(Path(__file__).parents[1] / "formats" / "tuning-1.json", tuning_file)
    monkeypatch.setenv("FUSEDGNN_TARGET", "portable")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    winners.reload()
    (stored,) = json.loads(tuning_file.read_text())["schedules"].values()
    assert vars(launch_of(product).schedule()) == stored != vars(launch_of(product).default_schedule())


@pytest.mark.parametrize(
    "content", ['{"version": 1, "sched', '{"version": 2}', "[]", '{"version": 1, "schedules": {"k": {"block": 9999}}}']
)
def test_an_unreadable_file_is_ignored_and_kept(product, tuning_file, content):
    tuning_file.write_text(content)
    with pytest.warns(RuntimeWarning, match="default schedules"):
        product()
    with pytest.raises(ValueError, match="cannot read the tuning file"):
        fg.tune(product, budget=0.01)
    assert tuning_file.read_text() == content


def test_community_order_is_found_once_the_graph_repays_it():
    torch.manual_seed(0)
    nodes, size = 30_000, 100
    inside = torch.randint(nodes, (300_000,))
    community_edges = torch.stack([inside, inside // size * size + torch.randint(size, inside.shape)])
    shuffle = torch.randperm(nodes)
    structure = internal.structure(
        fg.Graph.from_edge_index(shuffle[torch.cat([community_edges, community_edges.flip(0)], 1)], nodes)
    )
    layouts = [order.ordered_layout(structure, "target", False) for _ in range(order.PASSES_TO_REPAY)]
    assert [layout.row_ids is None for layout in layouts] == [True] * (order.PASSES_TO_REPAY - 1) + [False]
    visits = torch.from_numpy(layouts[-1].row_ids).long()
    assert torch.equal(visits.sort()[0], torch.arange(nodes))
    communities = shuffle.argsort()[visits] // size
    assert (communities.diff() == 0).float().mean() > 0.9


def test_the_command(tuning_file, capsys):
    data = "erdos-renyi:nodes=200,edges=2000"
    assert main(["tune", data, "--widths", "16", "--budget", "0.05", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [kernel["op"] for kernel in report["kernels"]] == ["spmm", "spmm.backward"]
    assert len(json.loads(tuning_file.read_text())["schedules"]) == 2
    assert main(["tune", data, "--ops", "gcn", "--widths", "16", "--budget", "0.05"]) == 0
    assert "spmm.backward" in capsys.readouterr().out
    assert main(["tune", data, "--ops", "nothing"]) == 1
    assert "--ops" in capsys.readouterr().err
