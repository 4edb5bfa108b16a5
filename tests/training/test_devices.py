"""The options that change where and how training runs, and not its result."""

import json
from unittest import mock

import pytest

import fusedgnn as fg
from fusedgnn.cli import main
from fusedgnn.training import train

SMALL = "rmat:scale=6,seed=1"


def losses(report):
    return report["runs"][0]["losses"]


@pytest.mark.parametrize("backend", ["piuma", "ipu"])
def test_a_simulator_gives_the_cost_of_one_epoch(backend, communities):
    short, long = (train(communities, backend=backend, epochs=epochs) for epochs in (2, 3))
    plain = train(communities, epochs=3)
    assert plain["simulated"] is None
    assert losses(long) == pytest.approx(losses(plain), abs=1e-5)
    assert short["simulated"]["seconds"] == long["simulated"]["seconds"] > 0
    sparse = [each for each in long["simulated"]["operations"] if each["category"] == "sparse"]
    assert any("backward" in each["name"] for each in sparse)


def test_options_reach_the_simulator(capsys):
    def simulate(*options):
        assert main(["train", SMALL, "--epochs=1", "--hidden=8", "--backend=piuma", *options]) == 0
        return capsys.readouterr().out

    few, many = (json.loads(simulate("--json", f"--backend-option=cores={cores}"))["simulated"] for cores in (1, 8))
    assert few["seconds"] > many["seconds"]
    text = simulate("--backend-option", "cores=8", "--backend-option", "kernel=dma")
    assert f"One training epoch, simulated:\n{many['text']}" in text


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--backend-option cores", 2, "NAME=VALUE"),
        ("--backend-option cores=2", 1, "needs the --backend"),
        ("--backend piuma --backend-option abacuses=2", 1, "abacuses"),
        ("--device cuda:99", 1, "there is no device cuda:99"),
        ("--device gpu", 1, "must be cpu, cuda"),
        ("--memory-budget lots", 1, "512MiB"),
        ("--memory-budget 1K", 1, "too small"),
    ],
)
def test_bad_options_are_named(options, status, message, capsys):
    assert main(["train", SMALL, "--epochs=1", *options.split()]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("communities", {"model": "gat", "norm": "batch"}),
        ("communities", {"stock": True}),
        ("communities", {"model": "sage", "fanout": 3}),
        ("communities", {"task": "link", "features": "learned"}),
        ("shapes", {"model": "gin"}),
    ],
)
def test_a_memory_budget_changes_no_result(data, options, request):
    data, streaming = request.getfixturevalue(data), fg.streaming
    with (
        mock.patch.object(streaming, "offload", wraps=streaming.offload) as offload,
        mock.patch.object(streaming, "infer", wraps=streaming.infer) as infer,
    ):
        budgeted = train(data, epochs=2, memory_budget="64MiB", **options)
    plain = train(data, epochs=2, **options)
    assert offload.call_args.args[1] == budgeted["memory_budget"] == 64 << 20
    assert infer.called == (plain["settings"]["task"] != "graph" and "fanout" not in options)
    assert losses(budgeted) == losses(plain)
    assert budgeted["test"] == pytest.approx(plain["test"], abs=1e-4)


def test_features_and_labels_come_from_files(communities, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tables = {
        "edges.csv": ["source,target", *(f"{a},{b}" for a, b in communities.edge_index.T.tolist())],
        "x.csv": ["id,a,b,c,d,e,f", *(",".join(map(str, [i, *communities.x[i].tolist()])) for i in range(120)[::-1])],
        "y.csv": ["id,label", *(f"{i},{label}" for i, label in enumerate(communities.y.tolist()))],
    }
    for name, lines in tables.items():
        (tmp_path / name).write_text("\n".join(lines))
    assert main(["train", "edges.csv", "--feature-file=x.csv", "--label-file=y.csv", "--epochs=2", "--json"]) == 0
    assert losses(json.loads(capsys.readouterr().out)) == pytest.approx(losses(train(communities, epochs=2)), abs=1e-5)
