import json
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

import fusedgnn as fg
from fusedgnn.cli import main
from fusedgnn.distributed.shards import holds_shards
from fusedgnn.partition import METHODS, Partition

pytest.importorskip("pymetis")


@pytest.fixture
def ring(tmp_path):
    path = tmp_path / r"ring $\x$ [red].txt"
    path.write_text("".join(f"{node} {(node + 1) % 24}\n" for node in range(24)))
    return str(path)


def run(*arguments):
    return main(["partition", *map(str, arguments)])


def test_all_methods_are_compared_and_balanced_is_written(ring, tmp_path, capfd):
    assert run(ring, "--parts", "2x2", "--costs", "3,1", "-o", tmp_path / "parts.npz", "--json") == 0
    report = json.loads(capfd.readouterr().out)
    assert [row["method"] for row in report["methods"]] == list(METHODS)
    assert report["written"] == "balanced"
    block = report["methods"][0]
    assert (block["traffic"], block["cost"], block["messages"]) == ([2, 2], 8, 4)
    assert block["columns"] == {"exclusive": 20, "shared": 4, "remote": 4}
    assert block["per_part"]["memory_bytes"]["max"] == 6 * 8 + 6 * 8 + 4
    saved = Partition.load(tmp_path / "parts.npz")
    assert saved.topology.methods == ("balanced",) * 2
    assert list(saved.traffic) == report["methods"][-1]["traffic"]


@pytest.mark.parametrize("parts", ["1", "2x300"])
def test_plot(ring, tmp_path, parts):
    image = pytest.importorskip("matplotlib.image")
    assert run(ring, "--parts", parts, "--method", "metis", "--memory-limit", "1KiB", "--plot", tmp_path / "p.png") == 0
    assert image.imread(tmp_path / "p.png").std() > 0.05


def test_shards_and_a_method_for_each_level(ring, tmp_path, capsys):
    assert run(ring, "--parts", "2x3", "--method", "block,balanced", "--shards", tmp_path / "shards") == 0
    assert holds_shards(tmp_path / "shards")
    assert len(list((tmp_path / "shards").iterdir())) == 6
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("block,balanced"))
    assert row.split()[1:4] == ["6", "2", "4"]


@pytest.mark.parametrize(("kind", "hops"), [("mesh", 14), ("torus", 8), ("hypercube", 14)])
def test_a_grid_counts_hops(ring, tmp_path, capsys, kind, hops):
    assert run(ring, "--parts", 8, "--topology", kind, "--method", "block", "-o", tmp_path / "parts.npz") == 0
    titles, row = (line.split() for line in capsys.readouterr().out.splitlines()[2:4])
    assert row[titles.index("hops")] == str(hops)
    assert Partition.load(tmp_path / "parts.npz").topology.kind == kind


def test_costs_must_be_numbers(ring, capsys):
    assert run(ring, "--costs", "a") == 2
    assert "--costs" in capsys.readouterr().err


def test_a_missing_library_ends_the_run_only_if_its_result_is_wanted(ring, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    assert run(ring) == 0
    assert "metis: method metis needs pymetis" in capsys.readouterr().out
    assert run(ring, "-o", tmp_path / "parts.npz") == 1
    assert "pip install '.[partition]'" in capsys.readouterr().err
    assert not (tmp_path / "parts.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--parts four", "--parts"),
        ("--parts 2x0", "parts must"),
        ("--topology ring", "--topology"),
        ("--parts 6 --topology hypercube", "power of two"),
        ("--costs 2,1", "each of the 1 levels"),
        ("--method best", "method must be"),
        ("--memory-limit 20", "impossible"),
        ("--memory-limit 96 --method metis", "found no partition"),
        ("--memory-limit much", "size"),
        ("--output INPUT", "is the input"),
        ("--shards INPUT", "not a folder"),
    ],
)
def test_errors_name_the_cause(ring, capsys, arguments, cause):
    assert run(ring, *(ring if word == "INPUT" else word for word in arguments.split())) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_shards_take_labels_from_a_file(tmp_path):
    (tmp_path / "edges.csv").write_text("a,b\nb,c\nc,d\nd,a\n")
    (tmp_path / "labels.csv").write_text("node,label\nd,1\nc,0\nb,1\na,0\n")
    options = ("--parts", "1", "--method", "block", "--label-file", tmp_path / "labels.csv")
    assert run(tmp_path / "edges.csv", *options, "--shards", tmp_path / "shards") == 0
    assert fg.distributed.load_shard(tmp_path / "shards").data.y.tolist() == [0, 1, 0, 1]


@pytest.mark.slow
def test_progress_is_shown_and_ctrl_c_ends_a_long_search(tmp_path):
    command = [sys.executable, "-m", "fusedgnn", "partition", "--method=balanced", "--effort=1e6", "-o", tmp_path / "a"]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job starts with it ignored
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        try:
            assert any("level 1 of 1: cutting into 4 parts" in line for line in process.stderr)
            time.sleep(0.5)  # into the annealing, which would take hours
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["--feature-file", "--label-file"])
def test_a_table_of_nodes_is_not_overwritten(ring, tmp_path, capfd, option):
    content = "id,size\n" + "".join(f"{node},{node % 2}\n" for node in range(24))
    (table := tmp_path / "nodes.csv").write_text(content)
    assert run(ring, "--method=block", option, table, "-o", table) == 1
    assert "is the input" in capfd.readouterr().err
    assert table.read_text() == content
