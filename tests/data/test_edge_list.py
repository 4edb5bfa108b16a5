import bz2
import gzip
import io
import lzma

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.data import assembly, files
from fusedgnn.data.tables import text as text_files
from tests.data.results import edges_by_id

CLEAN = "0,1,0.5\n1,2,1250.25\n2,0,-3\n2,3,2\n"
EDGES = [(0, 1), (1, 2), (2, 0), (2, 3)]
WEIGHTS = [0.5, 1250.25, -3, 2]


@pytest.fixture
def load(write):
    return lambda content, **options: fg.load(write(content), **options)


def by_line(pattern):
    return "".join(pattern.format(*line.split(","), i=i) + "\n" for i, line in enumerate(CLEAN.split()))


def saved_by_numpy():
    text = io.StringIO()
    np.savetxt(text, np.column_stack([EDGES, WEIGHTS]), header="src dst weight")
    return text.getvalue()


SAME_GRAPH = {
    "clean": CLEAN,
    "no final newline": CLEAN.strip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": by_line("  {}   {}\t\t{} "),
    "comma and space": CLEAN.replace(",", ", "),
    "quoted": by_line('"{}","{}","{}"'),
    "trailing delimiter": by_line("{},{},{},") + ",,,\n",
    "empty margin": by_line(",{},{},{}"),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "decimal comma between spaces": CLEAN.replace(",", " ").replace(".", ","),
    "quoted decimal comma": '0,1,"0,5"\n1,2,"1.250,25"\n2,0,\u22123\n2,3,2\n',
    "thousands": CLEAN.replace("1250.25", '"1,250.25"'),
    "header": "source,target,weight\n" + CLEAN,
    "header in another language": "von,nach,weight\n" + CLEAN,
    "header in another order": "Weight,To,From\n" + by_line("{2},{1},{0}"),
    "commented header in another order": "# target source weight\n" + by_line("{1} {0} {2}"),
    "title and header": "Road network,,\nExported,2024,\n\nsource,target,weight\n" + CLEAN,
    "title alone": "Road network\n" + CLEAN,
    "excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "data frame": ",source,target,weight\n" + by_line("{i},{0},{1},{2}"),
    "gephi": "Source,Target,Type,Id,Label,Weight\n" + by_line("{0},{1},Directed,{i},,{2}"),
    "comments": "# one\n% two\n\n" + CLEAN.replace("\n", "\n\n  # more\n"),
    "trailing comment": CLEAN.replace(",", " ").replace("-3", "-3 # odd one"),
    "latin-1 comment": ("# café\n" + CLEAN).encode("latin-1"),
    "savetxt": saved_by_numpy(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    **{module.__name__: module.compress(CLEAN.encode()) for module in (gzip, bz2, lzma)},
}


@pytest.mark.parametrize("form", SAME_GRAPH)
def test_ordinary_forms_give_the_same_graph(load, form):
    data = load(SAME_GRAPH[form])
    assert edges_by_id(data) == EDGES
    assert data.edge_weight.tolist() == WEIGHTS
    assert (data.edge_index.dtype, data.edge_weight.dtype) == (torch.int64, torch.float32)
    assert (data.num_nodes, data.name, "node_id" in data) == (4, "edges", False)


@pytest.mark.parametrize(
    ("content", "edges", "node_id"),
    [
        ("1 2\n3 1\n", [(1, 2), (3, 1)], [1, 2, 3]),
        ("5 -2\n5 5\n5 -2\n", [(5, -2), (5, 5), (5, -2)], [-2, 5]),
        ("9007199254740993 7\n7.0 9007199254740992\n", [(2**53 + 1, 7), (7, 2**53)], [7, 2**53, 2**53 + 1]),
        (f"{10**20} 9\n", [(str(10**20), "9")], ["9", str(10**20)]),
        ("b a\na 北京\n", [("b", "a"), ("a", "北京")], ["a", "b", "北京"]),
        ("Zoë,a\na,Zoe\u0308\n", [("Zoë", "a"), ("a", "Zoë")], ["Zoë", "a"]),
        ("Node 1,Node 2\nNode 2,Node 1\n", [("Node 1", "Node 2"), ("Node 2", "Node 1")], ["Node 1", "Node 2"]),
        ('from,to\n"Lee, Ann","a ""b"""\n', [("Lee, Ann", 'a "b"')], ["Lee, Ann", 'a "b"']),
        ('"New York" Rome 2\n', [("New York", "Rome")], ["New York", "Rome"]),
        ("u v\nv w\n", [("u", "v"), ("v", "w")], ["u", "v", "w"]),
    ],
)
def test_nodes_are_the_ids_in_use_in_ascending_order(load, content, edges, node_id):
    data = load(content)
    assert edges_by_id(data) == edges
    assert list(data.node_id) == node_id
    assert data.num_nodes == len(node_id)


@pytest.mark.parametrize(
    ("content", "message", "options", "edges"),
    [
        ("who,whom\na,b\n", "line 1: .*header=True", {"header": True}, [("a", "b")]),
        ("a,b\nc,d\n", "line 1: .*header=False", {"header": False}, [("a", "b"), ("c", "d")]),
        ("3 2\n0 1\n1 2\n", "line 1: .*size.*skip_rows=1", {"skip_rows": 1}, [(0, 1), (1, 2)]),
        ("3 2\n0 1\n1 2\n", "header=False", {"header": False}, [(3, 2), (0, 1), (1, 2)]),
        ("2\n0 1\n1 2\n", "line 1: .*skip_rows=1", {"skip_rows": 1}, [(0, 1), (1, 2)]),
        ("0 1 1 99\n", "columns=", {"columns": (1, 0)}, [(1, 0)]),
        ("a likes b\nb likes a\n", "columns=", {"columns": (0, 2)}, [("a", "b"), ("b", "a")]),
        ("src,dst,time\n0,1,99\n", "columns=", {"columns": ("src", "dst")}, [(0, 1)]),
        ("# p q r s\n0 1 2 3\n", "columns=", {"columns": ("s", "p")}, [(3, 0)]),
        ("from to weight\n1 5 6 2\n", "3 titles for 4", {"columns": (1, 2, 3)}, [(5, 6)]),
        ("u,v,weight\n0,1,\n1,2,3\n", "line 2: .*columns=", {"columns": (0, 1)}, [(0, 1), (1, 2)]),
        ("0:1\n", "line 1: .*delimiter=", {"delimiter": ":"}, [(0, 1)]),
        ("1,2\n2,x\n", "line 2: .*'x'.*ids='names'", {"ids": "names"}, [("1", "2"), ("2", "x")]),
        ("a,b\nb,NA\n", "line 2: .*missing.*ids='names'", {"ids": "names"}, [("a", "b"), ("b", "NA")]),
        ("Al,b\nb,AL\n", "line 2: .*spelling.*ids='names'", {"ids": "names"}, [("Al", "b"), ("b", "AL")]),
        ("a b\nb a\n#tag a\n", "line 3: .*comments=", {"comments": ""}, [("a", "b"), ("b", "a"), ("#tag", "a")]),
        ("from,to\nb,é\n".encode("cp1252"), "line 2: .*encoding=", {"encoding": "cp1252"}, [("b", "é")]),
        ("# Nodes: 3 Edges: 2\n0 1\n", "line 1: .*truncated.*skip_rows=1", {"skip_rows": 1}, [(0, 1)]),
        ("from,to\n7,8\n007,9\n", "line 2: .*two nodes or one", {"ids": "names"}, [("7", "8"), ("007", "9")]),
        ("from,to\n7,8\n007,9\n", "ids='integers'", {"ids": "integers"}, [(7, 8), (7, 9)]),
        ("from,to\n1,2\n# 3,4\n", "line 3: .*a row or a comment.*comments='#'", {"comments": "#"}, [(1, 2)]),
        ("from,to\na,b\n#b,c\n", "spelling of '#b'", {"comments": "#"}, [("a", "b")]),
        ("from,to\na,b\nfrom,to\n", "line 3: .*repeated", {"ids": "names"}, [("a", "b"), ("from", "to")]),
        ("caller,callee,start,end\na,b,1,2\n", "columns=", {"columns": ("caller", "callee")}, [("a", "b")]),
        ("who,firm,from,to\na,b,2020-01-01,2021-01-01\n", "columns=", {"columns": (0, 1)}, [("a", "b")]),
        ("employee,company,from,to\na,b,2020,2021\n", "columns=", {"columns": (0, 1)}, [("a", "b")]),
        ("item_id,user_id\n1,2\n", "columns=", {"columns": ("user_id", "item_id")}, [(2, 1)]),
        ("from,to\nBo,c\nc,Bo.\n", "spelling", {"ids": "names"}, [("Bo", "c"), ("c", "Bo.")]),
        ("from,to,date\n1,2,45322\n", "spreadsheet's date", {"date_format": "serial"}, [(1, 2)]),
        ("% asym\n% 1 3 3\n1 2\n2 3\n", "line 2: announces 1 edges", {"skip_rows": 2}, [(1, 2), (2, 3)]),
        ("source,target\n", "num_nodes=", {"num_nodes": 2}, []),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(load, tmp_path, content, message, options, edges):
    with pytest.raises(ValueError, match=message):
        load(content)
    assert edges_by_id(load(content, **options)) == edges
    ((name, value),) = options.items()
    for spelled in (repr(value), str(value)):  # As the message has it, and as a shell passes it on.
        assert edges_by_id(fg.load(f"{tmp_path / 'edges.csv'}:{name}={spelled}")) == edges


@pytest.mark.parametrize(
    ("content", "edges", "weights"),
    [
        ("id,source,target\n1,a,b\n2,b,c\n", [("a", "b"), ("b", "c")], None),
        ("from,to,amount\n0,1,2.5\n1,0,4\n", [(0, 1), (1, 0)], [2.5, 4]),
        ("tx_id,sender,receiver,amount\n7,0,1,$2.50\n8,1,0,$4.00\n", [(0, 1), (1, 0)], [2.5, 4]),
        ("user_id,item_id,rating,note\n1,1,4,fine\n", [(1, 1)], [4]),
        ("from,to,value,weight\n0,1,5,7\n", [(0, 1)], [7]),
        ("start,end\n0,1\n1,0\n", [(0, 1), (1, 0)], None),
        ("order,from,to\n#1001,1,2\n1002,2,3\n%1003,3,4\n# the end\n", [(1, 2), (2, 3), (3, 4)], None),
        ("from,to\n#go,ann\nann,#rust\n", [("#go", "ann"), ("ann", "#rust")], None),
        ("0 1\n#1 2\n", [(0, 1)], None),
    ],
)
def test_the_titles_say_enough(load, content, edges, weights):
    data = load(content)
    assert (edges_by_id(data), data.edge_weight.tolist() if "edge_weight" in data else None) == (edges, weights)


def test_options_after_the_path(tmp_path):
    (path := tmp_path / "a:b=c.graph").write_text("p,q,r\n1,2,3\n")
    data = fg.load(f"{path}:format=edge-list,delimiter=,,columns=q,p,undirected=true,first-id=0")
    assert data.edge_index.tolist() == [[2, 1], [1, 2]]
    for settings, message in [
        ("heder=1", "has no option heder="),
        ("header=2", "header must be"),
        ("skip_rows=2", "twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            fg.load(f"{path}:{settings}", skip_rows=1)


@pytest.mark.parametrize("spread", [1, 2, 10**9])
def test_renumbering_in_chunks(load, monkeypatch, spread):
    monkeypatch.setattr(assembly, "_CHUNK", 7)
    edges = [(u, v) for u, v in (np.random.default_rng(0).integers(-9, 30, size=(100, 2)) * spread).tolist()]
    data = load("".join(f"{u} {v}\n" for u, v in edges), undirected=True)
    assert edges_by_id(data) == edges + [(v, u) for u, v in edges if (v, u) not in edges]


@pytest.mark.parametrize(("weight", "with_point", "with_comma"), [("1,250", 1250, 1.25), ("1.250", 1.25, 1250)])
def test_thousands_or_decimals(load, weight, with_point, with_comma):
    content = f"0;1;2\n1;0;{weight}\n"
    with pytest.raises(ValueError, match=r"line 2: .*decimal="):
        load(content)
    assert load(content, decimal=".").edge_weight.tolist() == [2, with_point]
    assert load(content, decimal=",").edge_weight.tolist() == [2, with_comma]


@pytest.mark.parametrize(
    "row",
    [
        "5",
        "5,6",
        "5,6,1,1",
        "5,,1",
        "5,6,x",
        "5,6,nan",
        "5,6,1e39",
        "5.5,6,1",
        "#N/A,6,1",
        '"5,6,1',
        "1.2E+11,6,1",
        "1.2345678901234568e+16,6,1",
        "9007199254740992.0,6,1",
        "\0",
    ],
)
def test_a_bad_row_is_named(load, row):
    with pytest.raises(ValueError, match=r"edges\.csv, line 6: "):
        load(f"# comment\n{CLEAN}{row}\n{CLEAN}")


def test_first_id_and_num_nodes_keep_isolated_nodes(load):
    data = load("1 4\n", first_id=1)
    assert (data.edge_index.tolist(), data.num_nodes, data.node_id.tolist()) == ([[0], [3]], 4, [1, 2, 3, 4])
    data = load("1 4\n", num_nodes=9)
    assert (data.edge_index.tolist(), data.num_nodes, "node_id" in data) == ([[1], [4]], 9, False)
    with pytest.raises(ValueError, match=r"line 2: .* 4 is outside 0 to 3"):
        load("0 1\n1 4\n", num_nodes=4)
    with pytest.raises(ValueError, match="need integer ids"):
        load("a b\nb a\n", first_id=0)


def test_undirected_adds_only_what_is_lacking(load):
    data = load("0 1 5\n1 0 6\n1 2 7\n2 2 8\n", undirected=True)
    assert edges_by_id(data) == [(0, 1), (1, 0), (1, 2), (2, 2), (2, 1)]
    assert data.edge_weight.tolist() == [5, 6, 7, 8, 7]


@pytest.mark.parametrize(
    "options",
    [
        *({"columns": value} for value in ((0,), (0, 7), (0, 0), (0, -1), ("a", "b"), "01")),
        *({"encoding": value} for value in ("no-such", "zip", 8)),
        *(
            {name: "xy"}
            for name in ("header", "skip_rows", "decimal", "ids", "undirected", "format", "bipartite", "time", "sheet")
        ),
        {"delimiter": ""},
        {"edge_features": [9]},
        {"first_id": -1},
        {"num_nodes": 10**12},
        {"split": "time"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(load, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load(CLEAN, **options)


@pytest.mark.parametrize("ids", [None, "names"])
def test_rows_and_line_numbers_survive_block_boundaries(load, monkeypatch, ids):
    monkeypatch.setattr(files, "BLOCK_BYTES", 37)
    monkeypatch.setattr(text_files, "_BYTES_PER_COLUMN", 0)
    edges = np.random.default_rng(0).integers(50, size=(300, 2)).tolist()
    text = "".join(f"{u}\t{v}\r\n" + "# é\r\n" * (i % 3 == 0) for i, (u, v) in enumerate(edges))
    assert [[int(u), int(v)] for u, v in edges_by_id(load(text.encode("utf-16"), ids=ids))] == edges
    with pytest.raises(ValueError, match="line 401: "):
        load(text + "7", ids=ids)


def test_quotations_survive_block_boundaries(load, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 13)
    monkeypatch.setattr(text_files, "_BYTES_PER_COLUMN", 0)
    notes = ['"a\n7,8,b\n# c"', '5" disk', "plain", '"x, ""y"""']
    text = "from,to,note\n" + "".join(f"{i},{i + 1},{notes[i % 4]}\n" for i in range(40))
    assert edges_by_id(load(text)) == [(i, i + 1) for i in range(40)]
    with pytest.raises(ValueError, match="line 62: a quotation mark is not closed"):
        load(text + '1,2,"open\n3,4,x\n')


def test_snap_file(real_data):
    path = real_data / "web-NotreDame.txt.gz"
    data = fg.load(path)
    assert (data.num_nodes, data.num_edges, data.name) == (325_729, 1_497_134, "web-NotreDame")
    assert np.array_equal(data.edge_index.t(), np.loadtxt(path, dtype=np.int64))
