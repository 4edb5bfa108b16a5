"""Node tables with categories, answers, dates and gaps."""

import json
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest

import fusedgnn as fg
from fusedgnn.data.tables import features

TABLE = """\
id,income,plan,joined,active,churned
2,,gold,1970-01-31,no,1
0,10,basic,1970-01-11,yes,1
1,30,Gold,,yes,0
3,50,trial,1970-01-21,no,0
"""
# income, plan as basic, gold and trial, days since 1970, active.
X = [[10, 1, 0, 0, 10, 1], [30, 0, 1, 0, 20, 1], [30, 0, 1, 0, 30, 0], [50, 0, 0, 1, 20, 0]]
COLUMNS = {
    "id": [2, 0, 1, 3],
    "income": [None, 10, 30, 50],
    "plan": ["gold", "basic", "gold", "trial"],
    "joined": [date(1970, 1, 31), date(1970, 1, 11), None, date(1970, 1, 21)],
    "active": [False, True, True, False],
    "churned": [1, 1, 0, 0],
}


def ring(nodes=4):
    return pd.DataFrame({"source": range(nodes), "target": np.roll(range(nodes), 1)})


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.upper(),
        TABLE.replace("\n", "\r\n,,,,,\r\n"),
        TABLE.replace(",,", ",NA,"),
        TABLE.replace("yes", "TRUE").replace("no", "FALSE"),
        TABLE.replace("1970-01-31", "31.01.1970").replace("1970-01-11", "11 Jan 1970"),
        "Customers in May\n\n" + TABLE,
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes().astype({"plan": "category", "joined": "datetime64[ns]"}),
        pl.DataFrame(COLUMNS),
    ],
    ids=lambda _: "",
)
def test_every_kind_of_column_becomes_features(write, table):
    data = fg.load(ring(), features=write(table) if isinstance(table, str) else table, label="churned")
    assert (data.x.tolist(), data.y.tolist()) == (X, [1, 0, 1, 0])


def test_a_stored_encoding_applies_to_new_rows(write):
    encoding = json.loads(json.dumps(fg.load(ring(), features=write(TABLE), label="churned").feature_encoding))
    rows = write("active,plan,id,other,joined,income\nyes,trial,0,5,1970-01-02,\n,platinum,1,6,,70\n")
    data = fg.load(ring(2), features=rows, feature_encoding=encoding)
    assert data.x.tolist() == [[30, 0, 0, 1, 1, 1], [70, 0, 0, 0, 20, 0.5]]
    assert data.feature_encoding == encoding
    recoded = write("active,plan,id,joined,income\nyes,G,0,1970-01-02,5\nno,B,1,1970-01-02,6\n", "recoded.csv")
    with pytest.raises(ValueError, match=r"'plan' has no value that .* knows.*missing='mean'"):
        fg.load(ring(2), features=recoded, feature_encoding=encoding)
    with pytest.raises(ValueError, match="lacks the columns 'plan', 'joined', 'active'"):
        fg.load(ring(2), features=write("id,income\n0,1\n1,2\n"), feature_encoding=encoding)
    for damaged in ({"version": 2}, {"version": 1, "nodes": [{"name": "plan"}]}):
        with pytest.raises(ValueError, match=r"feature_encoding (has version|is damaged)"):
            fg.load(ring(2), features=rows, feature_encoding=damaged)


def test_a_stored_encoding_applies_to_new_edges():
    edges = ring(3).assign(way=["air", "rail", "sea"])
    encoding = fg.load(edges, edge_features=["way"]).feature_encoding
    assert fg.load(edges[2:], feature_encoding=encoding).edge_attr.tolist() == [[0, 0, 1]]


def test_numbers_as_categories_and_gaps_as_zeros(write):
    path = write("id,zip,size\n0,10115,\n1,80331,4\n2,50667,2\n")
    data = fg.load(ring(3), features=f"{path}:categories=zip,missing=zeros")
    assert data.x.tolist() == [[1, 0, 0, 0], [0, 0, 1, 4], [0, 1, 0, 2]]


def test_only_the_commonest_categories_get_a_feature(monkeypatch):
    monkeypatch.setattr(features, "MAX_CATEGORIES", 3)
    data = fg.load(ring(10), features=pd.DataFrame({"id": range(10), "town": list("aaabbbccde")}))
    assert data.x.sum(0).tolist() == [3, 3, 2]


def test_the_labels_column_is_not_guessed(write):
    path = write("id,class,size,sold\n0,a,5,1\n1,b,7,1\n2,a,6,0\n3,b,4,0\n")
    with pytest.raises(ValueError, match="any of class, size, sold may be the label; pass label="):
        fg.load(ring(), labels=path)
    assert fg.load(ring(), labels=path, label="sold").y.tolist() == [1, 1, 0, 0]


def test_rows_are_not_matched_on_pandas_row_numbers(tmp_path):
    frame = pd.DataFrame({"account_id": [2, 0, 3, 1], "label": [1, 0, 1, 0]})
    frame.to_csv(tmp_path / "nodes.csv")
    frame.to_parquet(tmp_path / "nodes.parquet")
    pd.read_csv(tmp_path / "nodes.csv").to_csv(tmp_path / "resaved.csv", index=False)
    for table in (frame, frame.reset_index(), *tmp_path.iterdir()):
        assert fg.load(ring(), labels=table).y.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("titles", [",account,label", "id,account_id,label", "visits,account_id,label"])
def test_two_columns_that_could_be_the_ids(write, titles):
    path = write(titles + "\n0,2,1\n1,0,0\n2,3,1\n3,1,0\n")
    with pytest.raises(ValueError, match="both hold the graph's ids; pass id_column="):
        fg.load(ring(), labels=path)
    assert fg.load(ring(), labels=f"{path}:id_column=1").y.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_a_frame_whose_first_column_may_be_a_feature(make):
    frame = make({"visits": [2, 0, 3, 1], "age": [5, 6, 7, 8]})
    with pytest.raises(ValueError, match=r"'visits'.*id_column="):
        fg.load(ring(), features=frame)
    assert fg.load(ring(), features=(frame, {"id_column": "visits"})).x.tolist() == [[6], [8], [5], [7]]
    assert fg.load(ring(), features=(frame, {"order": "ascending"})).x.tolist() == [[2, 5], [0, 6], [3, 7], [1, 8]]


def test_neo4js_node_file(write):
    edges = write(":START_ID,:END_ID,:TYPE\np1,p2,KNOWS\n")
    nodes = write("age:int,personId:ID,note:IGNORE,:LABEL\n40,p2,x,Staff\n30,p1,y,Guest\n", "nodes.csv")
    data = fg.load(edges, features=nodes, labels=nodes)
    assert (data.x.tolist(), data.y.tolist(), data.label_names) == ([[30], [40]], [0, 1], ["Guest", "Staff"])


@pytest.mark.parametrize(
    "leak",
    [lambda y, noise: y, lambda y, noise: np.array(["paid", "refused"])[y], lambda y, noise: 5 * y + noise.clip(-2, 2)],
    ids=["copy", "category", "threshold"],
)
def test_a_feature_that_gives_the_label_away(leak):
    random = np.random.default_rng(0)
    y, noise = random.integers(2, size=300), random.normal(size=300)
    honest = pd.DataFrame(
        {"id": range(300), "useful": 2 * y + noise, "town": random.choice(list("abc"), 300), "bad": y}
    )
    fg.load(ring(300), features=honest, label="bad")
    with pytest.raises(ValueError, match=r"'outcome' gives the label away.*ignore='outcome'"):
        fg.load(ring(300), features=honest.assign(outcome=leak(y, noise)), label="bad")
    named = (honest.assign(outcome=leak(y, noise)), {"columns": ["useful", "outcome"]})
    assert fg.load(ring(300), features=named, label="bad").x.shape == (300, 2)


def test_the_column_that_holds_the_graphs_ids_is_found(write):
    edges = write("from,to\n2,50\n50,70\n")
    nodes = write("id,account_id,label\n1,70,0\n2,2,1\n3,50,2\n", "nodes.csv")
    assert fg.load(edges, labels=nodes).y.tolist() == [1, 2, 0]
    nodes = write("id,manager_id,label\n2,70,0\n50,70,1\n70,70,2\n", "nodes.csv")
    assert fg.load(edges, labels=nodes).y.tolist() == [0, 1, 2]


def column(*cells):
    return pd.DataFrame({"id": range(len(cells)), "cells": cells})


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200.50", "-$30.00", "($4.00)", "$-1"], [1200.5, -30, -4, -1]),
        (["1.200,50 €", "30,00 €"], [1200.5, 30]),
        (["USD 5", "USD 7.5", "NA"], [5, 7.5, 6.25]),
        (["25%", "12.5 %", "0"], [0.25, 0.125, 0]),
        (["5 kg", "7.5kg"], [5, 7.5]),
    ],
)
def test_numbers_with_a_unit(cells, values):
    assert fg.load(ring(len(cells)), features=column(*cells)).x.flatten().tolist() == values


@pytest.mark.parametrize("cells", [("5 kg", "300 g"), ("$5", "€7"), ("12%", "0.3"), ("1st", "2nd")])
def test_numbers_with_several_units(cells):
    with pytest.raises(ValueError, match=r"differ in their unit.*categories="):
        fg.load(ring(2), features=column(*cells))
    assert fg.load(ring(2), features=(column(*cells), {"categories": ["cells"]})).x.sum() == 1


@pytest.mark.parametrize("word", ["None", "NA"])
def test_a_category_that_looks_missing(word):
    data = fg.load(ring(), features=column(word, "AS", "EU", ""))
    assert data.x.tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("labels", [18 + np.arange(400) % 60, np.arange(400) % 30, ["$5", "$7"] * 200])
def test_labels_that_may_be_values(labels):
    with pytest.raises(ValueError, match="kind='values' or kind='classes'"):
        fg.load(ring(400), labels=column(*labels))
    assert fg.load(ring(400), labels=(column(*labels), {"kind": "values"})).y.is_floating_point()


def test_many_numbered_classes():
    classes = pd.DataFrame({"id": range(400), "label": np.arange(400) % 40})
    assert fg.load(ring(400), labels=classes).y.tolist() == classes["label"].tolist()
