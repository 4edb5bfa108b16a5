"""From tables to answers, and the files that answers are written to."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, recall_score

from fusedgnn.cli import main
from tests.accounts import bank


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "fusedgnn", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_from_two_messy_tables_to_scores_on_a_new_graph(tmp_path, capsys):
    accounts, transfers = bank(0)
    accounts["part"] = np.resize(["Train", "train", "train", "validation", "test"], len(accounts))
    accounts.loc[::37, "is_fraud"], accounts.loc[::41, "balance"] = None, None
    accounts.loc[::3, "plan"] = accounts["plan"].str.upper() + " "
    table = accounts.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    (tmp_path / "accounts.csv").write_text(f"Accounts, 2024\r\n\r\n{table}", encoding="utf-8-sig")
    transfers.assign(note="rent, May").to_csv("transfers.csv", sep="\t", encoding="utf-16")
    inputs = ["transfers.csv", "--feature-file", "accounts.csv"]
    options = "--label-column is_fraud --split-column part --save model.pt --epochs 60 --no-baseline --json"
    report = json.loads(command("train", *inputs, *options.split()).stdout)
    assert sum(report["split"][part] for part in ("train", "valid", "test")) == accounts["is_fraud"].count()

    assert main(["predict", "model.pt", *inputs, "-o", "same.csv"]) == 0
    same = accounts.merge(pd.read_csv("same.csv"), left_on="account", right_on="node")
    assert same["p_yes"].count() == len(accounts)
    test = same[same["part"] == "test"].dropna(subset="is_fraud")
    assert average_precision_score(test["is_fraud"] == "yes", test["p_yes"]) == pytest.approx(report["test"]["ap"])
    assert recall_score(test["is_fraud"], test["predicted"], pos_label="yes") == report["test"]["recall"]

    accounts, transfers = bank(1)
    accounts.loc[:9, "plan"] = "student"
    accounts[["opened", "plan", "account", "balance"]].to_csv("new accounts.csv", index=False)
    transfers.to_parquet("new.parquet")
    done = command("predict", "model.pt", "new.parquet", "--feature-file", "new accounts.csv", "-o", "new.csv")
    assert "'student'" in done.stderr
    new = pd.read_csv("new.csv")
    assert list(new) == ["node", "predicted", "p_no", "p_yes"]
    truth = accounts.set_index("account")["is_fraud"][new["node"]]
    assert average_precision_score(truth == "yes", new["p_yes"]) > 0.6


def test_the_summary_of_a_rare_class_has_baselines_and_no_accuracy(capsys):
    for table, name in zip(bank(0, 500), ("nodes.csv", "edges.csv"), strict=True):
        table.to_csv(name, index=False)
    assert main(["train", "edges.csv", "--feature-file=nodes.csv", "--label-column=is_fraud", "--epochs=2"]) == 0
    printed = capsys.readouterr().out
    assert re.search(
        r"majority class +average precision 2.00%.*\nbaseline, boosting .*\nbaseline, MLP .*\ntest ", printed
    )
    assert "100 nodes in validation, 100 in the test" in printed
    assert not re.search("accuracy|_", printed)


IDS = ["+1+1", "-5", "=1+1", "@sum", "ann"]


@pytest.mark.parametrize(
    "arguments",
    ["pagerank", "bfs --source ann", "layout", "embed --dim 2 --epochs 1", "partition --parts 2 --method block"],
)
def test_every_command_writes_both_formats_and_no_formula(arguments):
    pd.DataFrame({"source": IDS, "target": np.roll(IDS, 1)}).to_csv("edges.csv", index=False)
    for name in ("out.csv", "out.parquet"):
        assert main([*arguments.split(), "edges.csv", "-o", name]) == 0
    text, typed = pd.read_csv("out.csv", dtype={"node": str, "parent": str}), pd.read_parquet("out.parquet")
    assert typed["node"].tolist() == IDS
    assert text["node"].tolist() == ["'+1+1", "-5", "'=1+1", "'@sum", "ann"]
    assert "parent" not in text or set(text["parent"]) <= set(text["node"])
    np.testing.assert_allclose(text.select_dtypes("number"), typed.select_dtypes("number"), rtol=1e-6)


def test_recommend_prints_csv(tmp_path, capsys):
    (tmp_path / "likes.csv").write_text(
        "source,target\n" + "".join(f"u{i},={(i + j) % 5}\n" for i in range(9) for j in range(4))
    )
    assert main(["train", "likes.csv", "--bipartite", "--epochs=2", "--save=model.pt"]) == 0
    assert "baseline, popularity" in capsys.readouterr().out
    assert main(["recommend", "model.pt", "likes.csv", "--node", "u1"]) == 0
    assert re.fullmatch(r"node,rank,recommended,score\nu1,1,'=0,[-0-9.e]+\n", capsys.readouterr().out)
    assert main(["recommend", "model.pt", "likes.csv", "-o", "model.pt"]) == 1


def test_the_layout_has_a_legend_of_the_labels(tmp_path):
    from matplotlib import rc_context

    (tmp_path / "edges.csv").write_text("from,to\na,b\nb,c\nc,d\n")
    (tmp_path / "nodes.csv").write_text("id,team\na,$red$\nb,_blue\nc,_blue\nd,\n")
    with rc_context({"svg.fonttype": "none"}):
        assert main(["layout", "edges.csv", "--label-file=nodes.csv", "--plot=out.svg"]) == 0
    picture = (tmp_path / "out.svg").read_text()
    assert re.findall(">([^<>]+)</text>", picture) == ["$red$ (1)", "_blue (2)", "no label (1)"]
    assert [picture.count(f"fill: {colour}") - 1 for colour in ("#1f77b4", "#ff7f0e", "#7f7f7f")] == [1, 2, 1]


def test_usage_errors_do_not_wait_for_torch():
    mistakes = "train --model mlp; train --metric best; train --lr 0; predict none.pt x; embed --method x; layout"
    mistakes += "; bfs --direction up; pagerank -o .; partition --parts x; partition --method x"
    script = f"import sys, fusedgnn.cli as c; print(*(c.main(m.split()) > 0 for m in {mistakes!r}.split(';')));"
    script += "print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout.split() == [b"True"] * 10 + [
        b"False"
    ]


def test_a_rank_writes_its_error_in_one_piece(monkeypatch):
    writes = []
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(sys.stderr, "write", writes.append)
    main(["train", "--lr", "0"])
    assert writes == ["fusedgnn: error: --lr must be above 0, not 0.0 [rank 1]\n"]
