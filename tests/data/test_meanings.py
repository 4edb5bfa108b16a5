"""What a file says of itself, what its columns mean, and how its ids are spelled."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import fusedgnn as fg
from fusedgnn.data.tables import distinct
from tests.data.results import edges_by_id, ids_of, weights_by_edge

PATH = {(1, 2), (2, 1), (2, 3), (3, 2)}
SELF_DESCRIBED = {
    "konect sym": ("% sym unweighted\n% 2 3 3\n1 2\n3 2\n", PATH),
    "konect asym": ("% asym unweighted\n1 2\n3 2\n", {(1, 2), (3, 2)}),
    "snap": ("# Undirected graph: a.txt\n# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n1\t2\n3\t2\n", PATH),
    "snap, listed both ways": ("# Undirected graph: a.txt\n1 2\n2 1\n2 3\n3 2\n", PATH),
    "snap directed": ("# Directed graph (each unordered pair of nodes is saved once)\n1 2\n3 2\n", {(1, 2), (3, 2)}),
    "gephi": ("Source,Target,Type,Id\n1,2,Undirected,0\n3,2,Undirected,1\n", PATH),
    "gephi mixed": ("Source,Target,Type,Id\n1,2,Undirected,0\n3,2,Directed,1\n", PATH - {(2, 3)}),
    "another type": ("source,target,type\n1,2,mutual\n3,2,kin\n", {(1, 2), (3, 2)}),
    "neo4j": (":END_ID,since:int,:START_ID,:TYPE\n2,1999,1,KNOWS\n2,2004,3,KNOWS\n", {(1, 2), (3, 2)}),
    "dimacs": ("c a path\np edge 3 2\ne 1 2\ne 3 2\n", PATH),
    "pajek": ("*Vertices 3\n*Edgeslist\n2 1 3\n", PATH),
}
RESAVED = {
    "as it is": str,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "upper case": str.upper,
    "lower case": str.lower,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "title": lambda text: "Exported on Monday\n" + text,
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("kind", SELF_DESCRIBED)
def test_a_file_is_believed_however_it_is_saved(write, kind):
    text, edges = SELF_DESCRIBED[kind]
    for form, resave in RESAVED.items():
        assert weights_by_edge(fg.load(write(resave(text)))) == dict.fromkeys(edges), form


def test_an_unknown_gephi_type_is_reported(write):
    with pytest.raises(ValueError, match=r"line 3.*'Undirectd' is neither"):
        fg.load(write("Source,Target,Type\n1,2,Undirected\n3,2,Undirectd\n"))


def test_konects_counts(write):
    assert ids_of(fg.load(write("% asym unweighted\n% 2 5 5\n1 2\n4 1\n"))) == [1, 2, 3, 4, 5]
    labels = write("id,label\n7,1\n", "labels.csv")
    assert ids_of(fg.load(write("% sym\n% 1 3 3\n1 2\n"), labels=f"{labels}:unknown=add")) == [1, 2, 3, 7]
    with pytest.raises(ValueError, match="line 2: announces 12 edges, but 2 follow"):
        fg.load(write("% sym unweighted\n% 12 5 5\n1 2\n4 1\n"))
    with pytest.raises(ValueError, match=r"line 4: .*9 is outside 1 to 5"):
        fg.load(write("% sym unweighted\n% 2 5 5\n1 2\n9 1\n"))


def test_konects_fourth_column_is_the_time(write):
    data = fg.load(write("% asym positive\n1 2 3 1200000001\n"))
    assert (data.edge_weight.tolist(), data.edge_time.tolist()) == ([3], [1200000001])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("% bip unweighted\n% 3 2 2\n1 1\n2 1\n2 2\n", {}),
        (":START_ID(Actor),:END_ID(Film)\n1,1\n2,1\n2,2\n", {}),
        ("customer_id,product_id\n1,1\n2,1\n2,2\n", {}),
        ("USER,SONG\n1,1\n2,1\n2,2\n", {}),
        ("userId,movieId,rating,timestamp\n1,1,4,900000001\n2,1,5,900000002\n2,2,1,900000003\n", {}),
        ("1::1::4::900000001\n2::1::5::900000002\n2::2::1::900000003\n", {"bipartite": True, "time": 3}),
        ("%%MatrixMarket matrix coordinate pattern general\n2 2 3\n1 1\n2 1\n2 2\n", {"bipartite": True}),
    ],
)
def test_two_kinds_of_node(write, text, options):
    data = fg.load(write(text), **options)
    assert data.edge_index.tolist() == [[0, 1, 1], [2, 2, 3]]
    assert (ids_of(data), data.node_type.tolist()) == ([1, 2, 1, 2], [0, 0, 1, 1])


@pytest.mark.parametrize("titles", ["user_id_1,user_id_2", "caller,callee", "user,friend", "from_account,to_account"])
def test_titles_of_one_kind_of_node(write, titles):
    assert fg.load(write(f"{titles}\n1,2\n2,1\n")).num_nodes == 2


@pytest.mark.parametrize(
    "text", ["Kunde,Ware\n1,1\n2,1\n", "farm,crop\n01,01\n02,01\n", "user,artist\nann,ann\nbo,ann\n"]
)
def test_ids_that_may_be_of_two_kinds(write, text):
    with pytest.raises(ValueError, match="bipartite=True"):
        fg.load(write(text))
    assert [fg.load(write(text), bipartite=answer).num_nodes for answer in (False, True)] == [2, 3]


def test_names_and_matrices_of_two_kinds(write):
    assert fg.load(write("user_id,item_id\nu1,p1\nu2,p1\n")).node_type.tolist() == [0, 0, 1]
    assert fg.load(write("farm,crop\n1,7\n2,7\n")).num_nodes == 3
    with pytest.raises(ValueError, match="2 rows and 3 columns; pass bipartite=True"):
        fg.load(scipy.sparse.eye_array(2, 3))


def test_a_table_of_one_side_may_have_nodes_without_edges(write):
    users = write("user_id,label\n1,1\n2,0\n3,1\n", "users.csv")
    data = fg.load(write("user_id,item_id\n1,1\n3,2\n"), labels=users)
    assert (ids_of(data), data.edge_index.tolist()) == ([1, 2, 3, 1, 2], [[0, 2], [3, 4]])
    assert (data.y.tolist(), data.node_type.tolist()) == ([1, 0, 1, -1, -1], [0, 0, 0, 1, 1])


@pytest.mark.parametrize("time", ["1706659200", "2024-01-31"])
def test_a_column_titled_as_times(write, time):
    path = write(f"from,to,Date\na,b,{time}\nb,a,{time.replace('31', '30').replace('200', '199')}\n")
    assert fg.load(path).edge_time[0] == 1_706_659_200
    assert fg.load(path, undirected=True).num_edges == 2
    assert "edge_time" not in fg.load(path, columns=(0, 1))


@pytest.mark.parametrize(
    ("time", "options"),
    [
        *(
            (time, {})
            for time in ("12:00:00 EST", "09:00 PST", "5:00 PM UTC", "19:00 GMT+2", "13:30 UTC-3:30", "5:00pm")
        ),
        ("12:00 EST", {"date_format": "%Y-%m-%d %H:%M %Z"}),
    ],
)
def test_time_zones(write, time, options):
    data = fg.load(write(f"from,to,at\na,b,2024-01-31 {time}\n"), time="at", **options)
    assert data.edge_time.tolist() == [1_706_659_200 + 17 * 3600]


@pytest.mark.parametrize(
    ("time", "message"),
    [("12:00 IST", "ambiguous time zone"), ("12:00 Europe/Paris", "date"), ("12:00", "no time zone")],
)
def test_a_time_zone_in_doubt(write, time, message):
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        fg.load(write(f"from,to,at\na,b,2024-01-31 10:00Z\nb,a,2024-01-31 {time}\n"), time="at")


def test_node_tables_of_a_bipartite_graph(write):
    edges, labels = write("user,item\n1,1\n2,1\n"), write("id,label\n1,1\n2,0\n", "users.csv")
    with pytest.raises(ValueError, match=r"both sides .*side="):
        fg.load(edges, bipartite=True, labels=labels)
    features = write("id,side,size\n1,target,7\n2,source,6\n1,source,5\n", "nodes.csv")
    data = fg.load(edges, bipartite=True, labels=f"{labels}:side=source", features=features)
    assert (data.y.tolist(), data.x.tolist()) == ([1, 0, -1], [[5], [6], [7]])


@pytest.mark.parametrize("unit", [1, 1000, 10**9])
def test_unix_times_are_not_silently_weights(write, unit):
    times = [1_600_000_001 * unit + 1, 1_600_000_003 * unit + 1]
    path = write(f"5 6 {times[0]}\n6 7 {times[1]}\n")
    with pytest.raises(ValueError, match="time=2"):
        fg.load(path)
    assert "edge_weight" in fg.load(path, columns=(0, 1, 2))
    data = fg.load(path, time=2)
    assert (data.edge_time.tolist(), data.edge_time.dtype, data.edge_weight) == (times, torch.int64, None)


def test_row_numbers_are_not_silently_sources(tmp_path):
    frame, path = pd.DataFrame(edges := [(7, 8), (8, 9), (9, 7), (9, 8)], columns=["a", "b"]), tmp_path / "a.csv"
    frame.to_csv(path, header=False)
    with pytest.raises(ValueError, match=r"row numbers; pass columns=\(1, 2\)"):
        fg.load(path)
    assert edges_by_id(fg.load(path, columns=(1, 2))) == edges
    frame.to_csv(path)
    pd.read_csv(path).to_csv(path)
    assert edges_by_id(fg.load(path)) == edges


DAYS = [datetime(2023, 3, 4, tzinfo=UTC), datetime(2024, 11, 25, tzinfo=UTC)]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d 02:00+02:00",
        "%Y/%m/%d",
        "%d.%m.%Y",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d %b %Y",
    ],
)
def test_dates_become_seconds(write, form):
    path = write("from,to,When\n" + "".join(f"a,b,{day:{form}}\n" for day in DAYS))
    assert fg.load(path, time="when").edge_time.tolist() == [day.timestamp() for day in DAYS]


def test_typed_dates_and_doubtful_ones(write):
    frame = pd.DataFrame({"from": [0, 1], "to": [1, 2], "when": DAYS})
    assert fg.load(frame, time="when").edge_time.tolist() == [day.timestamp() for day in DAYS]
    path = write("from,to,when\na,b,04/03/2023\n")
    with pytest.raises(ValueError, match=r"line 2.*date_format="):
        fg.load(path, time="when")
    assert fg.load(path, time="when", date_format="%d/%m/%Y").edge_time.tolist() == [DAYS[0].timestamp()]
    with pytest.raises(ValueError, match="line 3: the time is missing"):
        fg.load(write("from,to,when\na,b,2023-03-04\nb,c,\n"), time="when")


def test_times_and_features_follow_their_edges(write):
    path = write("from,to,at,amount,way\n0,1,10,2.5,card\n1,0,20,4,cash\n")
    data = fg.load(path, time="at", edge_features=["amount", "way"], undirected=True)
    assert edges_by_id(data) == [(0, 1), (1, 0), (1, 0), (0, 1)]
    assert data.edge_time.tolist() == [10, 20] * 2
    assert data.edge_attr.tolist() == [[2.5, 0], [4, 1]] * 2


@pytest.mark.parametrize(
    "ids",
    [
        ["00501", "02134", "10001"],
        ["+15550100", "+15550101", "+15550102"],
        ["10.0.0.1", "10.0.0.10", "10.0.0.2"],
        ["2001:db8::1", "2001:db8::2", "2001:db8::a"],
        ["0x0a", "0x0b", "0xff"],
        [str(2**64 + i) for i in range(3)],
    ],
    ids=lambda ids: ids[0],
)
def test_ids_stay_as_typed(write, ids):
    a, b, c = ids
    labels = write(f"id,label\n{c},2\n{a},0\n{b},1\n", "labels.csv")
    data = fg.load(write(f"source,target\n{b},{a}\n{a},{c}\n"), labels=labels)
    assert (edges_by_id(data), data.node_id, data.y.tolist()) == ([(b, a), (a, c)], ids, [0, 1, 2])


def test_a_quoted_field_may_span_lines(write):
    path = write('from,to,note\n1,2,"one\n# two\n\n3,4,three"\n2,5,""\n5,x,\n')
    with pytest.raises(ValueError, match=r"line 7: .*the id 'x'"):
        fg.load(path)
    assert edges_by_id(fg.load(path, ids="names")) == [("1", "2"), ("2", "5"), ("5", "x")]


def test_an_adjacency_list_keeps_nodes_without_neighbours(write):
    for data in (
        fg.load(write("1 5 6\n5 6\n9\n", "a.adjlist")),
        fg.load(write("1,5,6\n5,6\n9\n"), format="adjacency-list"),
    ):
        assert (weights_by_edge(data), ids_of(data)) == (dict.fromkeys([(1, 5), (1, 6), (5, 6)]), [1, 5, 6, 9])


@pytest.mark.parametrize("longest", [3, 17, 200])
def test_distinct_texts_are_told_apart(monkeypatch, longest):
    monkeypatch.setattr(distinct, "_CHUNK", 100)
    random = np.random.default_rng(0)
    words = ["é" * random.integers(longest) + str(random.integers(30)) for _ in range(500)] + [""]
    texts = random.choice(words, 2000).tolist()
    codes, found = distinct.encode(pa.chunked_array([pa.array(texts)[:700], pa.array(texts)[700:]]))
    assert found.take(codes).to_pylist() == texts
    assert len(found) == len(set(texts))


JANUARY_31 = 1_706_659_200  # of 2024, which a spreadsheet counts as day 45,322


def test_a_spreadsheets_serial_dates_as_times(write):
    path = write("from,to,at\na,b,45322\nb,c,45322.5\n")
    with pytest.raises(ValueError, match=r"'at', 45322 may be .*date_format='serial'"):
        fg.load(path, time="at")
    assert fg.load(path, time="at", date_format="number").edge_time.tolist() == [45322, 45322.5]
    assert fg.load(path, time="at", date_format="serial").edge_time.tolist() == [JANUARY_31, JANUARY_31 + 43_200]
    mixed = write("from,to,at\na,b,2024-01-31\nb,c,45322\n")
    with pytest.raises(ValueError, match=r"line 3.*'45322' as a date.*date_format='serial'"):
        fg.load(mixed, time="at")
    assert fg.load(mixed, time="at", date_format="serial").edge_time.tolist() == [JANUARY_31] * 2
    assert fg.load(write("from,to,at\na,b,12\nb,c,45322\n"), time="at").edge_time.tolist() == [12, 45322]


def test_a_spreadsheets_serial_dates_as_features(write):
    edges, day = write("from,to\na,b\n"), JANUARY_31 // 86_400
    nodes = write("id,start_date,income\na,45322,45000\nb,45323,52000\n", "nodes.csv")
    with pytest.raises(ValueError, match="'start_date', 45322 may be"):
        fg.load(edges, features=nodes)
    data = fg.load(edges, features=f"{nodes}:date_format=serial")
    assert data.x.tolist() == [[day, 45000], [day + 1, 52000]]
    with pytest.raises(ValueError, match="date_format='serial'"):
        fg.load(edges, features=nodes, feature_encoding=data.feature_encoding)


@pytest.mark.parametrize(
    "title", ["Who knows whom", "Friends", "Friends of ann", "Friends, 2024", "Our club\nAs of May"]
)
def test_a_title_above_an_adjacency_list_of_names(write, title):
    body, count = "ann bo cy\nbo cy\ncy di\ndi\n", len(title.splitlines())
    assert fg.load(write(body, "a.adjlist")).num_edges == 4
    path = write(f"{title}\n{body}", "a.adjlist")
    with pytest.raises(ValueError, match=r"line 1: .*may be a title.*; pass skip_rows="):
        fg.load(path)
    assert fg.load(path, skip_rows=count).node_id == ["ann", "bo", "cy", "di"]
    fg.load(path, ids="names")
    with pytest.raises(ValueError, match="line 1: expected a node and a count"):
        fg.load(write("Our club\nann 1\nbo {}\nbo 0\n", "a.multiline_adjlist"))


def test_a_directed_edge_is_not_the_reverse_of_an_undirected_one(write):
    data = fg.load(write("Source,Target,Type,Weight\n1,2,Directed,5\n2,1,Undirected,7\n"))
    assert (edges_by_id(data), data.edge_weight.tolist()) == ([(1, 2), (2, 1), (1, 2)], [5, 7, 7])


def test_reverses_extend_only_what_belongs_to_the_edges(write):
    cycle = fg.load(write("from,to\nann,bo\nbo,cy\ncy,ann\n"))
    cycle.label_names, cycle.edge_kind = ["x", "y", "z"], ["a", "b", "c"]
    cycle.edge_label_index, cycle.edge_label = cycle.edge_index, cycle.edge_index[0]
    both = fg.load(cycle, undirected=True)
    assert (both.node_id, both.label_names) == (["ann", "bo", "cy"], ["x", "y", "z"])
    assert (both.num_edges, both.edge_kind, both.edge_label.tolist()) == (6, ["a", "b", "c"] * 2, [0, 1, 2])


def test_a_short_year_is_not_taken_for_the_future(write):
    path = write("from,to,date\n1,2,10-Jan-12\n2,3,05-Feb-68\n")
    with pytest.raises(ValueError, match=r"line 3: .*'05-Feb-68' may be of this century or the last"):
        fg.load(path)
    assert fg.load(path, date_format="%d-%b-%y").edge_time.tolist() == [1326153600, 3095625600]
    assert fg.load(write("from,to,date\n1,2,10-Jan-12\n2,3,5 Feb 2068\n")).edge_time.tolist() == [
        1326153600,
        3095625600,
    ]


@pytest.mark.parametrize("codes", [("250.1", "250.10"), ("12345678901234567", "12345678901234568")])
def test_classes_that_are_equal_only_as_floats_are_not_merged(write, codes):
    labels = write("id,label\n1,{}\n2,NA\n3,{}\n".format(*codes), "labels.csv")
    with pytest.raises(ValueError, match=r"line 4: .*are equal as numbers"):
        fg.load(write("1 2\n2 3\n"), labels=f"{labels}:kind=classes")
