"""What the commands say of their input, the flags for its columns, and its ids in their output."""

import json

import numpy as np
import pytest

from fusedgnn.cli import main

pytestmark = pytest.mark.filterwarnings("default::UserWarning")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(edges, command):
        (tmp_path / "edges.csv").write_text(edges)
        name, *flags = command.split()
        assert main([name, "edges.csv", *flags, "--json"]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err.splitlines()

    return run


def test_one_line_says_what_was_taken(run):
    edges = "from,to,at,fee,note\n1,2,10,3,x\n2,3,11,4,y\n"
    (line,) = run(edges, "pagerank --time at --edge-features fee")[1]
    for part in ("3 nodes, 2 edges", "from -> to", "time from at", "features from fee", "dropped note", "; directed"):
        assert part in line


def test_a_guess_is_a_warning_that_a_flag_settles(run, tmp_path):
    edges = "user_id,item_id\n1,1\n2,1\n"
    result, (warning, _) = run(edges, "bfs")
    assert result["nodes"] == 2
    assert warning.startswith("fusedgnn: warning: ")
    assert "bipartite=True" in warning
    assert len(run(edges, "bfs --no-bipartite")[1]) == 1
    result, (line,) = run(edges, "bfs --bipartite --source source:1 -o out.csv")
    assert "2 + 1 nodes" in line
    expected = ["node,side,distance,parent", "1,source,0,source:1", "2,source,-1,", "1,target,1,source:1"]
    assert (tmp_path / "out.csv").read_text().splitlines() == expected


PADDED = "source,target\n0031,0400\n0400,0005\n0005,0031\n0005,0400\n"


@pytest.mark.parametrize(
    "command", ["pagerank", "bfs --source 0031", "layout --iterations 1", "embed --epochs 1 --dim 2 --hold-out 0"]
)
def test_files_spell_ids_as_the_input_did(run, tmp_path, command):
    run(PADDED, command + " -o out.txt")
    assert [line[:4] for line in (tmp_path / "out.txt").read_text().splitlines()[1:]] == ["0005", "0031", "0400"]


def test_reports_spell_ids_as_the_input_did(run):
    assert run(PADDED, "pagerank")[0]["top"][0]["node"] == "0400"
    assert run(PADDED, "bfs --source 31")[0]["source"] == "0031"


def test_training_on_a_table_with_a_named_label(run, tmp_path):
    random = np.random.default_rng(0)
    rows = (f"{i},{random.choice(list('abc'))},2024-01-{i % 28 + 1:02},{random.integers(2)}\n" for i in range(40))
    (tmp_path / "nodes.csv").write_text("id,town,opened,late\n" + "".join(rows))
    edges = "".join(f"{i},{(i + 1) % 40}\n" for i in range(40))
    line = run(edges, "train --feature-file nodes.csv --label-column late --epochs 1")[1][0]
    assert "labels from late" in line
    assert "features from town, opened, matched on id, 4 wide" in line
