import csv
import json
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from fusedgnn.cli import main


@pytest.fixture
def edges(tmp_path):
    path = tmp_path / "edges.txt"
    path.write_text("10 20\n20 30\n30 10\n30 45\n99 10\n")
    return str(path)


def report(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def rows(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_bfs_speaks_the_files_ids(edges, tmp_path, capsys):
    result = report(capsys, "bfs", edges, "--source", 20, "-o", tmp_path / "out.csv")
    assert (result["source"], result["reached"], result["depth"]) == (20, 4, 2)
    expected = ["node,distance,parent", "10,2,30", "20,0,20", "30,1,20", "45,2,30", "99,-1,"]
    assert (tmp_path / "out.csv").read_text().splitlines() == expected
    assert report(capsys, "bfs", edges, "--source", 20, "--undirected")["reached"] == 5


def test_matrix_market_counts_from_one(tmp_path, capsys):
    path = tmp_path / "path.mtx"
    path.write_text("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n2 3\n")
    assert report(capsys, "bfs", path, "--source", 1)["reached"] == 3
    assert report(capsys, "pagerank", path)["top"][0]["node"] == 3


def test_pagerank_with_names_and_personalisation(tmp_path, capsys):
    path = tmp_path / "links.csv"
    path.write_text("source,target\nann,bo\nbo,ann\ncy,ann\n")
    result = report(capsys, "pagerank", path, "--personalize", "bo", "--damping", 0.5, "-o", tmp_path / "out.csv")
    assert result["top"][0] == {"node": "bo", "rank": pytest.approx(2 / 3)}
    assert {node: float(rank) for node, rank in rows(tmp_path / "out.csv")[1:]} == pytest.approx(
        {"ann": 1 / 3, "bo": 2 / 3, "cy": 0}
    )


@pytest.mark.parametrize("method", ["force2vec", "gosh"])
def test_both_embedding_formats_hold_the_same_vectors(edges, tmp_path, capsys, method):
    for name in ("out.npy", "out.txt"):
        report(capsys, "embed", edges, "--method", method, "--dim", 4, "--epochs", 3, "-o", tmp_path / name)
    assert (tmp_path / "out.txt").read_text().startswith("5 4\n")
    text = np.loadtxt(tmp_path / "out.txt", np.float32, skiprows=1)
    np.testing.assert_array_equal(text[:, 1:], np.load(tmp_path / "out.npy"))
    assert [int(node) for node, _ in rows(tmp_path / "out.ids.csv")[1:]] == text[:, 0].tolist() == [10, 20, 30, 45, 99]


def test_embed_reports_its_scores(capsys):
    result = report(capsys, "embed", "demo", "--dim", 16, "--epochs", 200)
    assert result["auc"] > 0.75
    assert result["micro_f1"] > 0.6


def test_embed_by_netmf(capsys):
    result = report(capsys, "embed", "demo", "--method", "netmf", "--dim", 16, "--window", 5, "--columns", 512)
    assert result["auc"] > 0.75
    assert result["micro_f1"] > 0.9


@pytest.mark.parametrize(("picture", "start"), [("out.png", b"\x89PNG"), ("out.svg", b"<?xml")])
def test_layout(edges, tmp_path, capsys, picture, start):
    report(capsys, "layout", edges, "-o", tmp_path / "out.csv", "--plot", tmp_path / picture)
    assert [row[0] for row in rows(tmp_path / "out.csv")] == ["node", "10", "20", "30", "45", "99"]
    assert (tmp_path / picture).read_bytes().startswith(start)


def test_bench_bfs(tmp_path, capsys):
    assert main(["bench", "bfs", "--scale", "8", "--roots", "5", "--json", str(tmp_path / "out.json")]) == 0
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert (case["nodes"], case["roots"]) == (256, 5)
    assert {"fusedgnn", "top-down", "scipy"} <= set(case["rivals"])
    assert "million TEPS" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("bfs {} --source 11", "has no node 11; its ids run from 10 to 99"),
        ("pagerank {} --personalize x", "--personalize"),
        ("pagerank {0} -o {0}", "is the input"),
        ("embed {} --method netmf --lr 0.1", "--lr does not apply to netmf"),
        ("embed {} --jaccard", "--jaccard does not apply to force2vec"),
        ("embed {} --method deepwalk", "--method"),
        ("layout {}", "--output"),
        ("layout {} --plot out.doc", "--plot"),
    ],
)
def test_errors_are_one_line(edges, capsys, arguments, named):
    assert main(arguments.format(edges).split()) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("read edges: ")]
    assert named in line


@pytest.mark.slow
def test_ctrl_c_stops_an_embedding_and_writes_nothing(tmp_path):
    command = [sys.executable, "-m", "fusedgnn", "embed", "--epochs", "3000", "--dim", "16", "-o", tmp_path / "out.npy"]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job starts with it ignored
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        assert any("force2vec 10%" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().splitlines()[-1] == "fusedgnn: interrupted"
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


def test_embed_finds_nothing_in_random_purchases(tmp_path, capsys):
    """Against pairs of two users, which are most pairs here, any user and item would look like an edge."""
    random, path = np.random.default_rng(0), tmp_path / "purchases.csv"
    pairs = zip(random.integers(600, size=6000), random.integers(60, size=6000), strict=True)
    path.write_text("user_id,item_id\n" + "".join(f"{user},{item}\n" for user, item in pairs))
    assert report(capsys, "embed", path, "--method=netmf", "--dim=8")["auc"] == pytest.approx(0.5, abs=0.06)
