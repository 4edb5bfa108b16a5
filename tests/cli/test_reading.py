"""What the commands say of their input, the flags for its columns, and its ids in their output."""

import csv
import json

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.cli import main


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


def test_a_flag_overrides_what_the_titles_say(run, tmp_path):
    edges = "user_id,item_id\n1,1\n2,1\n"
    assert [run(edges, command)[0]["nodes"] for command in ("bfs", "bfs --no-bipartite")] == [3, 2]
    _, (line,) = run(edges, "bfs --bipartite --source source:1 -o out.csv")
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


def test_undirected_keeps_repeated_edges(run):
    result = run("from,to\na,b\na,b\na,b\na,c\n", "pagerank --undirected --damping 0.5")[0]
    assert result["edges"] == 8
    assert [row["rank"] for row in result["top"]] == pytest.approx([4 / 9, 1 / 3, 2 / 9], abs=1e-5)


ODD_IDS = [
    "@ann",
    "'@ann",
    "''@ann",
    "=1+1",
    "a\r=1+1",
    "b\nc",
    "\tx",
    "-x",
    "#tag",
    'say "hi", ok',
    "p;q",
    "'plain",
    " y ",
]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
def test_our_own_output_reads_back(tmp_path, suffix):
    import pyarrow.parquet  # After torch, whose conda build needs its own C++ library.

    sources, targets = zip(*((u, v) for i, u in enumerate(ODD_IDS) for v in ODD_IDS[:i]), strict=True)
    pyarrow.parquet.write_table(pyarrow.table({"from": sources, "to": targets}), edges := tmp_path / "edges.parquet")
    ranks = tmp_path / f"ranks{suffix}"
    assert main(["pagerank", str(edges), "-o", str(ranks)]) == 0
    data = fg.load(edges, features=ranks)
    assert [data.node_id[node] for node in torch.argsort(-data.x.flatten())] == ODD_IDS
    if suffix != ".parquet":
        with ranks.open(newline="") as file:
            names = [name for name, _ in csv.reader(file, delimiter="," if suffix == ".csv" else "\t")][1:]
        assert len(set(names)) == len(ODD_IDS)
        assert not any(name.startswith(("=", "@", "-", "\t", "\r")) for name in names)


def test_our_own_output_reads_back_as_edges(run, tmp_path):
    run("from,to\n@a,@b\n@b,=c\n", "bfs --source @a -o tree.csv")
    assert fg.load("tree.csv", columns=("parent", "node")).node_id == ["=c", "@a", "@b"]


@pytest.mark.parametrize("command", ["pagerank", "bfs", "layout", "embed", "partition"])
@pytest.mark.parametrize("name", ["out.json", "out.xlsx", "out.csv.gz"])
def test_a_suffix_that_we_cannot_write(tmp_path, capsys, command, name):
    assert main([command, "demo", "-o", str(tmp_path / name)]) == 1
    assert "cannot write" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions(run, tmp_path, mode):
    for name, command in (("out.csv", "bfs -o out.csv"), ("model.pt", "train --epochs 1 --save model.pt")):
        (path := tmp_path / name).touch()
        path.chmod(mode)
        run("".join(f"{i},{(i + 1) % 60}\n" for i in range(60)), command)
        assert (path.stat().st_mode & 0o777, path.stat().st_size > 0) == (mode, True)


def test_a_split_with_only_train_and_test(run, tmp_path):
    rows = (f"{i},{i % 2},{'train' if i < 50 else 'test'}\n" for i in range(60))
    (tmp_path / "nodes.csv").write_text("id,label,part\n" + "".join(rows))
    edges = "".join(f"{i},{(i + 1) % 60}\n" for i in range(60))
    split = run(edges, "train --label-file nodes.csv --split-column part --epochs 1 --no-baseline")[0]["split"]
    assert (split["train"], split["valid"], split["test"]) == (40, 10, 10)
