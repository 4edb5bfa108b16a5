"""Features and labels from a user's files."""

import gzip
import io
import re

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.cli import main

NAN = float("nan")
X = [[0.5, 1], [1250.25, 0], [-3, 2], [2, 7]]
# The graph's file, and its ids in the order of the nodes.
GRAPHS = {
    "from 0": ("0 1\n1 2\n3 0\n", [0, 1, 2, 3]),
    "from 1": ("1 2\n2 3\n4 1\n", [1, 2, 3, 4]),
    "sparse": ("5 20\n20 300\n4000 5\n", [5, 20, 300, 4000]),
    "names": ("from,to\nAnn,Bo\nBo,Zoë\n北京,Ann\n", ["Ann", "Bo", "Zoë", "北京"]),
    "matrix": ("%%MatrixMarket matrix coordinate pattern general\n4 4 1\n1 2\n", [1, 2, 3, 4]),
}


@pytest.fixture
def load(tmp_path):
    def write_and_load(graph="from 0", options="", **tables):
        (tmp_path / "edges.txt").write_text(GRAPHS[graph][0] if graph in GRAPHS else graph, encoding="utf-8")
        for role, content in tables.items():
            if isinstance(content, np.ndarray):
                np.save(stream := io.BytesIO(), content)
                content = stream.getvalue()
            (tmp_path / role).write_bytes(content if isinstance(content, bytes) else content.encode())
        paths = {role: f"{tmp_path / role}{':' * bool(options)}{options}" for role in tables}
        return fg.load(tmp_path / "edges.txt", **paths)

    return write_and_load


def table(pattern="{},{},{}", top=""):
    return lambda ids: top + "".join(pattern.format(ids[i], *X[i], i=i) + "\n" for i in (2, 0, 3, 1))


FORMS = {
    "clean": table(),
    "header": table(top="id,a,b\n"),
    "header in another language": table(top="Knoten,Größe,Alter\n"),
    "ids last": table("{1},{2},{0}", "a,b,Node ID\n"),
    "data frame": table(top=",0,1\n"),
    "data frame with ids": table("{i},{0},{1},{2}", ",node,a,b\n"),
    "r": table('"{}" {} {}', '"a" "b"\n'),
    "title": table(top="My nodes\n"),
    "title and header": table(top="My nodes,,\nExported,2024,\n\nid,a,b\n"),
    "commented header": table("{1} {0} {2}", "# a id b\n"),
    "comments": table("{},{},{}\n\n#9,9,9", "% one\n"),
    "tabs": table("{}\t{}\t{}"),
    "aligned": table(" {}   {}  {} "),
    "quoted": table('"{}", "{}", "{}"'),
    "trailing delimiter": table("{},{},{},", "id,a,b,\n"),
    "empty margin": table(",{},{},{}"),
    "crlf": table("{},{},{}\r", "id,a,b\r\n"),
    "decimal comma": lambda ids: table("{};{};{}", "sep=;\nid;a;b\n")(ids).replace(".", ","),
    "decimal comma between spaces": lambda ids: table("{} {} {}")(ids).replace(".", ","),
    "bom": lambda ids: table()(ids).encode("utf-8-sig"),
    "utf-16": lambda ids: table(top="id,a,b\n")(ids).encode("utf-16"),
    "gzip": lambda ids: gzip.compress(table()(ids).encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_same_features_and_labels(load, form):
    for graph, (_, ids) in GRAPHS.items():
        data = load(graph, features=FORMS[form](ids), labels=FORMS[form](ids))
        assert (data.x.tolist(), data.y.tolist()) == (X, X), graph
        assert (data.x.dtype, data.y.dtype, data.x.is_contiguous()) == (torch.float32, torch.float32, True)


def same(found, expected):
    expected = torch.tensor(expected)
    return found.dtype == expected.dtype and np.array_equal(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("content", "y", "names"),
    [
        ("3,7\n0,2\n1,7\n", [2, 7, -1, 7], None),
        ("id,label\n0,1.0\n1,\n2,NA\n3,0.0\n", [1, -1, -1, 0], None),
        ("id,label\n0,1\n1,0\n2,\n3,\n", [1, 0, -1, -1], None),
        ("0,1\n1,0\n2,\n3,\n", [1, 0, -1, -1], None),
        ("1\n0\n2\n1\n,\n", [1, 0, 2, 1], None),
        ("0 1\n1\n2 0\n3 0\n", [1, -1, 0, 0], None),
        ("0,dog\n1,big cat\n2,\n3,dog\n0,dog\n", [1, 0, -1, 1], ["big cat", "dog"]),
        ("id;name;Label\n0;Ann;é\n1;Bo;b\n", [1, 0, -1, -1], ["b", "é"]),
        ("0;0,5\n2;-1\n", [0.5, NAN, -1, NAN], None),
        ("id,p,q\n0,1,1\n1,0,\n3,False,True\n", [[1, 1], [0, NAN], [NAN, NAN], [0, 1]], ["p", "q"]),
        ("id,p,q\n0,1,0\n1,0,1\n", [0, 1, -1, -1], ["p", "q"]),
        ("label\n1\n0\n0\n2\n", [1, 0, 0, 2], None),
        ("Label\nb\na\na\nb\n", [1, 0, 0, 1], ["a", "b"]),
        (np.array([1, 0, 0, 2], np.uint8), [1, 0, 0, 2], None),
        (np.array([[1], [NAN], [0], [2]]), [1, -1, 0, 2], None),
        (np.array([True, False, False, True]), [1, 0, 0, 1], None),
        (np.array(["b", "a", "", "b"]), [1, 0, -1, 1], ["a", "b"]),
    ],
    ids=str,
)
def test_kinds_of_labels(load, content, y, names):
    data = load(labels=content)
    assert same(data.y, y)
    assert data.get("label_names") == names


ROWS = np.arange(4.0)
COLUMN = [[0.0], [1.0], [2.0], [3.0]]


@pytest.mark.parametrize(
    ("graph", "role", "content", "message", "options", "expected"),
    [
        ("from 0", "features", "0,1\n1,2\n3,6\n", "no row for the node '2'", "missing='mean'", [[1.0], [2], [3], [6]]),
        ("from 0", "features", "0,0,a\n1,1,7\n2,2,8\n3,3,9\n", "line 1: in the column '2'", "ignore=2", COLUMN),
        ("from 0", "features", "id,a,label\n0,0,1\n1,1,1\n2,2,0\n3,3,0\n", "answers away", "ignore='label'", COLUMN),
        ("from 0", "features", "0.5,1\n1250.25,0\n-3,2\n2,7\n", "line 1: '0.5' is not", "first_id=0", X),
        (
            "from 0",
            "features",
            "1,0\n2,1\n3,2\n4,3\n",
            "from 0 and this file's from 1",
            "order='ascending',ignore=0",
            COLUMN,
        ),
        ("from 0", "features", "0;0\n1;1.000\n2;2.000\n3;3.000\n", "may be 1 or 1000", "decimal='.'", COLUMN),
        ("sparse", "features", ROWS, "4 rows without ids.* 5 to 4000", "order='ascending'", COLUMN),
        ("names", "features", ROWS, "4 rows without ids", "order='ascending'", COLUMN),
        ("sparse", "features", np.array([[20, 1], [5, 0], [300, 2], [4000, 3]]), "without ids", "id_column=0", COLUMN),
        ("1 2\n2 3\n", "features", ROWS, "without ids", "first_id=0,unknown=drop", COLUMN[1:]),
        ("from 0", "labels", "0,1\n9,1\n", "line 2: .*no node '9'", "unknown='drop'", [1, -1, -1, -1]),
        ("from 0", "labels", "0,1\n1,1\n0,2\n", "line 3: .*'0'.* line 1", "duplicates='last'", [2, 1, -1, -1]),
        ("from 0", "labels", "0,1\n1,1\n0,2\n", "line 3", "duplicates='first'", [1, 1, -1, -1]),
        ("0 1\n", "labels", "0,10\n1,10\n0,2\n", "line 3", "kind='multi-label'", [[1.0, 1], [0, 1]]),
        ("0 1\n1 2\n", "labels", "0,a|b\n1,b\n", "line 1: .*list", "kind='multi-label'", [[1, 1], [0, 1], [NAN, NAN]]),
        ("from 0", "labels", "0,1\n1,-1\n", "line 2: the label -1", "kind='classes'", [1, 0, -1, -1]),
        ("from 0", "labels", "0,1\n1,-1\n", "line 2: the label -1", "kind='values'", [1, -1, NAN, NAN]),
        ("from 0", "labels", np.array([1, -1, 0, 0]), "row 1: the label -1", "unlabelled='-1'", [1, -1, 0, 0]),
        ("from 0", "labels", "0,1\n1,?\n2,0\n", "line 2: .*among numbers", "unlabelled='?'", [1, -1, 0, -1]),
        ("from 0", "labels", "0,EU\n1,NA\n", "line 2: .*missing", "kind='classes'", [0, 1, -1, -1]),
        ("from 0", "labels", "0,cat\n1,cat.\n", "line 2: .*spelling", "kind='classes'", [0, 1, -1, -1]),
        ("from 0", "features", "id,a,b\n0,0,\n1,1,\n2,2,\n3,3,\n", "'b' has no value", "ignore=b", COLUMN),
        ("from 0", "labels", "0,cat\n1,Cat\n", "line 2: .*spelling", "kind='classes'", [1, 0, -1, -1]),
        ("from 0", "labels", "id,p,q\n0,a,b\n1,c,a\n", "line 2: in the column 'p'", "columns=q", [1, 0, -1, -1]),
        ("names", "labels", "wer,was\nBo,a\n", "line 1: .*titles", "header=True", [-1, 0, -1, -1]),
        ("names", "labels", "id,y\nZoë,1\n".encode("cp1252"), "line 2: .*UTF-8", "encoding='cp1252'", [-1, -1, 1, -1]),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" in value else "",
)
def test_a_doubt_names_the_option_that_settles_it(load, graph, role, content, message, options, expected):
    option = options.partition("=")[0]
    with pytest.raises(ValueError, match=rf"{message}.*\b{option}=.*as in {role}:"):
        load(graph, **{role: content})
    assert same(load(graph, options, **{role: content})["x" if role == "features" else "y"], expected)


def test_whole_numbers_that_seldom_repeat_may_be_values(load):
    graph, prices = "".join(f"0 {i}\n" for i in range(30)), np.arange(30) * 7
    with pytest.raises(ValueError, match=r"30 different whole numbers.*kind='values'"):
        load(graph, labels=prices)
    assert same(load(graph, "kind=values", labels=prices).y, prices.astype(np.float32))


@pytest.mark.parametrize("graph", ["from 0", "from 1", "matrix"])
@pytest.mark.parametrize("dtype", ["f2", ">f8", "i8"])
def test_an_array_has_a_row_for_each_id(load, graph, dtype):
    x = np.asfortranarray(np.arange(8).reshape(4, 2).astype(dtype))
    assert same(load(graph, features=x).x, x.astype(np.float32))


@pytest.mark.parametrize(
    ("graph", "content", "node_id"),
    [
        ("0 2\n", "3,3\n2,2\n1,1\n0,0\n", None),
        ("0 2\n", ROWS, None),
        ("10 30\n", "40,3\n30,2\n20,1\n10,0\n", [10, 20, 30, 40]),
        ("from,to\na,c\n", "id,x\nd,3\nc,2\nb,1\na,0\n", ["a", "b", "c", "d"]),
    ],
    ids=str,
)
def test_nodes_in_no_edge_can_be_kept(load, graph, content, node_id):
    data = load(graph, "" if isinstance(content, str) else "unknown=add", features=content)
    assert (data.edge_index.tolist(), data.num_nodes, data.x.tolist()) == ([[0], [2]], 4, COLUMN)
    assert (list(data.node_id) if "node_id" in data else None) == node_id


@pytest.mark.parametrize(
    ("graph", "content"),
    [
        *(("names", f"id,label\nAnn,0\nBo,1\nZoë,0\n北京,1\n{odd},1\n") for odd in ("Total", "ANN", "#Bo", "--")),
        ("names", "Knoten,2024\nAnn,0\nBo,1\nZoë,0\n北京,1\n"),
        ("".join(f"0 {i}\n" for i in range(40)), "".join(f"{i},1\n" for i in range(10, 41))),
        ("0 1\n", "".join(f"{i},1\n" for i in range(9))),
    ],
    ids=["total", "case", "comment", "rule", "titles", "counted from 1", "most rows"],
)
def test_an_unknown_id_that_may_be_a_slip_makes_no_node(load, graph, content):
    with pytest.raises(ValueError, match=r"the graph has no node.*unknown='add'"):
        load(graph, labels=content)


def test_one_file_for_both_keeps_the_labels_out_of_the_features(tmp_path):
    (tmp_path / "e").write_text("0 1\n")
    (path := tmp_path / "n").write_text("id,x,y,label\n1,3,4,b\n0,1,2,a\n")
    data = fg.load(tmp_path / "e", features=path, labels=path)
    assert (data.x.tolist(), data.y.tolist()) == ([[1, 2], [3, 4]], [0, 1])
    data = fg.load(tmp_path / "e", features=f"{path}:ignore=label", labels=f"{path}:columns=x,kind=values")
    assert (data.x.tolist(), data.y.tolist()) == ([[2], [4]], [1, 3])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", "", "holds no rows"),
        ("id,a\n", "", "no rows below its header"),
        ("0,1,2\n1,1,2\n2,1\n3,1,2\n", "", "line 3: expected 3 fields"),
        ("0,1\n1,1\n2,1\n3,1\n4,1,1\n", "", "line 5: expected 2 fields"),
        ("0,1\n1,1e39\n", "", "line 2: .*too large"),
        ("id\n0\n1\n2\n3\n", "", "no column is left"),
        ("0,1\n1,1\n2,1\nTotal,3\n", "", "line 4: 'Total' .*delete the line"),
        ("1\n\n2\n3\n", "first_id=0,missing=zeros", "blank or comment lines between rows"),
        ("0,1\n,1\n", "", "line 2: the id is missing"),
        ('0,1\n1,"1\n', "", "line 2: a quotation mark"),
        ("7,1\n8,1\n", "unknown=drop", "no node '7'.*id_column="),
        ("0,1\n", "kind=classes", "has no option kind="),
        ("0,1\n", "missing=none", "missing must be"),
        ("0,1\n", "id_column=a", "id_column= names 'a'"),
        ("0,1\n", "id_column=0,first_id=0", "exclude one another"),
        (ROWS, "header=True", "does not apply to a .npy"),
        (ROWS[:3], "order=ascending", "3 rows without ids, and the graph has 4"),
        (np.array([1, np.inf, 1, 1]), "", "infinite"),
        (np.zeros((4, 2, 2)), "", "shape"),
        (np.array([{}] * 4), "", "Object arrays cannot be loaded"),
        (b"\xd0\xcf\x11\xe0", "", "save the sheet as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tables(load, content, options, message):
    with pytest.raises(ValueError, match=message):
        load(options=options, features=content)


def test_what_cannot_take_a_table(load, tmp_path):
    with pytest.raises(ValueError, match="is for edge lists"):
        load("matrix", "unknown=add", labels="5,1\n")
    with pytest.raises(ValueError, match="is not a file"):
        fg.load("demo", labels=tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="features must be a path, a table"):
        fg.load("demo", features=3)


def test_a_command_takes_the_option_as_its_error_spells_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e.csv").write_text("who,whom\na,b\n")
    assert main(["bfs", "e.csv"]) == 1
    suggested = re.search(r"as in (.*)\)", capsys.readouterr().err)[1]
    assert suggested == "e.csv:header=False"
    assert main(["bfs", "e.csv:header=True", "-o", "out.csv"]) == 0
    assert (tmp_path / "out.csv").read_text() == "node,distance,parent\na,0,a\nb,1,a\n"
    assert main(["bfs", suggested, "-o", "e.csv"]) == 1
    assert "is the input" in capsys.readouterr().err
