"""One graph, as other libraries hold it and write it with their default options."""

import sys
import zipfile

import igraph
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
import torch
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.data import to_table
from tests.data.results import edges_by_id, ids_of, weights_by_edge

EDGES = [(0, 1, 0.5), (1, 2, 4.0), (2, 0, 1250.25), (2, 3, 3.0), (4, 2, 2.0)]
NAMES = {"numbers": [0, 1, 2, 3, 4], "names": ["ann", "bo", "cy", "di", "zoë"]}


def named(ids):
    return [(ids[u], ids[v], weight) for u, v, weight in EDGES]


def expected(ids, directed=True, weighted=True):
    edges = {(u, v): weight if weighted else None for u, v, weight in named(ids)}
    return edges if directed else edges | {(v, u): weight for (u, v), weight in edges.items()}


def columns(ids):
    return dict(zip(("source", "target", "weight"), map(list, zip(*named(ids), strict=True)), strict=True))


def networkx_graph(ids, directed=True):
    graph = nx.DiGraph() if directed else nx.Graph()
    graph.add_weighted_edges_from(named(ids))
    return graph


@pytest.mark.parametrize("ids", NAMES.values(), ids=NAMES)
@pytest.mark.parametrize(
    ("frame", "method", "name"),
    [
        *((pd.DataFrame, "to_csv", f"a.csv{suffix}") for suffix in ("", ".gz", ".bz2", ".xz", ".zip")),
        (pd.DataFrame, "to_parquet", "a.parquet"),
        (pd.DataFrame, "to_excel", "a.xlsx"),
        (pl.DataFrame, "write_csv", "a.csv"),
        (pl.DataFrame, "write_parquet", "a.parquet"),
        (pl.DataFrame, "write_excel", "a.xlsx"),
    ],
)
def test_files_of_data_frames(tmp_path, frame, method, name, ids):
    getattr(frame(columns(ids)), method)(tmp_path / name)
    assert weights_by_edge(fg.load(tmp_path / name)) == expected(ids)


@pytest.mark.parametrize("ids", NAMES.values(), ids=NAMES)
@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize(
    "format", ["graphml", "gexf", "gml", "pajek", "edgelist", "weighted_edgelist", "adjlist", "multiline_adjlist"]
)
def test_files_of_networkx(tmp_path, format, directed, ids):
    getattr(nx, f"write_{format}")(networkx_graph(ids, directed), path := tmp_path / f"a.{format}")
    # Its plain lists do not record whether the graph is directed.
    data = fg.load(path, undirected=not directed and format.endswith("list"))
    assert weights_by_edge(data) == expected(ids, directed, weighted=format != "adjlist")


@pytest.mark.parametrize("ids", NAMES.values(), ids=NAMES)
@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize("format", ["graphml", "graphmlz", "gml", "pajek", "ncol", "edgelist"])
@pytest.mark.filterwarnings("ignore:.*attribute")
def test_files_of_igraph(tmp_path, format, directed, ids):
    graph = igraph.Graph([edge[:2] for edge in EDGES], directed=directed, edge_attrs={"weight": columns(ids)["weight"]})
    if isinstance(ids[0], str):
        ids = [name.replace("ë", "e") for name in ids] if format == "ncol" else ids  # It refuses accents there.
        graph.vs["name"] = ids
    graph.write(str(path := tmp_path / f"a.{format}"))
    data = fg.load(path, undirected=not directed and format in ("ncol", "edgelist"))
    written = {"pajek": ids if "name" in graph.vs.attributes() else range(1, 6), "edgelist": range(5)}.get(format, ids)
    assert weights_by_edge(data) == expected(written, directed, weighted=format != "edgelist")


def test_dimacs_of_igraph(tmp_path):
    graph = igraph.Graph([edge[:2] for edge in EDGES], directed=True)
    graph.write_dimacs(str(path := tmp_path / "a.dimacs"), 0, 3, [edge[2] for edge in EDGES])
    assert weights_by_edge(fg.load(path)) == expected(range(1, 6))


@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize("form", ["coo", "csr", "csc", "dense"])
def test_matrices_of_scipy(tmp_path, form, directed):
    matrix = nx.to_scipy_sparse_array(networkx_graph(range(5), directed), range(5))
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix.toarray() if form == "dense" else matrix.asformat(form))
    assert weights_by_edge(fg.load(tmp_path / "a.mtx")) == expected(range(1, 6), directed)
    if form != "dense":
        assert weights_by_edge(fg.load(matrix.asformat(form))) == expected(range(5), directed)


@pytest.mark.parametrize(
    "text",
    [
        '"","from","to","weight"\n"1",5,1e+05,0.5\n"2",1e+05,7,2\n',
        '"";"from";"to";"weight"\n"1";5;1e+05;0,5\n"2";1e+05;7;2\n',
        '"from" "to" "weight"\n"1" 5 1e+05 0.5\n"2" 1e+05 7 2\n',
    ],
    ids=["write.csv", "write.csv2", "write.table"],
)
def test_tables_of_r(write, text):
    assert weights_by_edge(fg.load(write(text))) == {(5, 100_000): 0.5, (100_000, 7): 2}


@pytest.mark.parametrize("ids", NAMES.values(), ids=NAMES)
@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda table: pd.DataFrame(table).astype({"source": "category", "target": "category"}),
        lambda table: pd.DataFrame(table).iloc[::-1],
        lambda table: pd.DataFrame(table).set_index(["source", "target"]),
        lambda table: pd.DataFrame(zip(*table.values(), strict=True)),
        lambda table: nx.from_pandas_edgelist(pd.DataFrame(table), edge_attr=True, create_using=nx.DiGraph),
    ],
    ids=["pandas", "polars", "arrow", "categorical", "reordered", "indexed", "untitled", "networkx"],
)
def test_objects_as_edges(make, ids):
    assert weights_by_edge(fg.load(make(columns(ids)))) == expected(ids)


def test_a_networkx_graph_keeps_isolated_nodes_and_parallel_edges():
    graph = nx.MultiDiGraph([("b", "a"), ("b", "a")])
    graph.add_node("c")
    data = fg.load(graph)
    assert (ids_of(data), edges_by_id(data)) == (["a", "b", "c"], [("b", "a")] * 2)


def test_a_data_is_not_changed():
    own = Data(edge_index=torch.tensor([[0, 1], [1, 2]]), num_nodes=3)
    data = fg.load(own, features=np.eye(3))
    assert data.x.equal(torch.eye(3))
    assert data.edge_index.equal(own.edge_index)
    assert sorted(own.keys()) == ["edge_index", "num_nodes"]


NODES = {"name": ["zoë", "di", "cy", "bo", "ann"], "age": [5.0, 4, 3, 2, 1], "rank": [1, 1, 0, 1, 0]}
X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1]]


def graph_with_attributes():
    graph = networkx_graph(NAMES["names"])
    graph.add_nodes_from(pd.DataFrame(NODES).set_index("name").to_dict("index").items())
    return graph


@pytest.mark.parametrize(
    "features",
    [
        pd.DataFrame(NODES),
        pd.DataFrame(NODES).set_index("name"),
        pd.DataFrame(NODES).set_index("name").rename_axis(None),
        pl.DataFrame(NODES),
        pl.DataFrame({"name": NODES["name"], "vector": X[::-1]}),
        pa.table(NODES),
        graph_with_attributes(),
        Data(x=torch.tensor(X[::-1]), node_id=NODES["name"]),
        (scipy.sparse.csr_array(X), {"order": "ascending"}),
        (torch.tensor(X), {"order": "ascending"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_objects_as_features(features):
    assert fg.load(pa.table(columns(NAMES["names"])), features=features).x.tolist() == X


@pytest.mark.parametrize("method", ["to_csv", "to_parquet", "to_excel"])
def test_features_in_files_of_pandas(tmp_path, method):
    getattr(pd.DataFrame(NODES), method)(path := tmp_path / ("nodes.xlsx" if method == "to_excel" else "nodes"))
    assert fg.load(pa.table(columns(NAMES["names"])), features=path).x.tolist() == X


def test_features_and_labels_from_the_graphs_own_file(tmp_path):
    nx.write_graphml(graph_with_attributes(), path := tmp_path / "a.graphml")
    data = fg.load(path, features=path, label="rank")
    assert torch.column_stack([data.x, data.y]).tolist() == X
    assert fg.load(path, label="rank").y.equal(data.y)


def test_results_go_out_under_the_users_ids(write):
    data = fg.load(write("from,to\n0450,0012\n"))
    table = to_table(data, score=torch.tensor([0.25, 0.5], requires_grad=True), place=np.array([[1, 2], [3, 4]]))
    assert table.to_pydict() == {"node": ["0012", "0450"], "score": [0.25, 0.5], "place_0": [1, 3], "place_1": [2, 4]}
    both = fg.load(pd.DataFrame({"user": [7, 8], "item": [7, 7]}), bipartite=True)
    assert to_table(both).to_pydict() == {"node": [7, 8, 7], "side": ["source", "source", "target"]}
    with pytest.raises(ValueError, match=r"score: .*2 nodes"):
        to_table(data, score=[1])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"source": [1, 2], "target": [2, None]}), "row 1: .*an id is missing"),
        (pd.DataFrame({"source": [1, 2], "target": [2, 0.5]}), "row 1: .*the id '0.5'"),
        (pd.DataFrame({"source": [2**24 + 1], "target": [1]}, dtype="float32"), "row 0: .*may be rounded"),
        (pd.DataFrame({"source": [1, "a"], "target": [2, 3]}), "cannot be read as a table"),
        (pd.DataFrame({"a": [1], "b": [2], "c": [3]}), "pass columns="),
        (pa.table({"source": [1], "target": [2], "weight": pa.array([None], pa.float32())}), "weight is missing"),
        (nx.Graph([(1, "1")]), "same id as text"),
        (scipy.sparse.coo_array([[1j]]), "real numbers"),
        (Data(x=torch.ones(2, 2)), "no edge_index"),
        (Data(edge_index=torch.tensor([[0], [5]]), num_nodes=2), "larger indices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_object_is_explained(source, message):
    with pytest.raises(ValueError, match=message):
        fg.load(source)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1\0\0", "not a Parquet file"),
        ("a.graphml", "<graphml><graph>", "cannot be read as graphml"),
        ("a.gml", "graph [ node [ id 0 ]", "cannot be read as gml"),
        ("a.net", "*Vertices 2\n*Arcs\n1 3\n", "line 3: expected vertices from 1 to 2"),
        *(
            ("a.net", f"*Vertices 2\n*Arcs\n1 2 {gap}\n2 1 4\n", "line 3: the weight is missing")
            for gap in ("NaN", "NA")
        ),
        ("a.graphml", "<graphml><graph/><graph/></graphml>", "holds 2 graphs"),
        ("a.gr", "p sp 3 2\na 1 2 5\n", "1 of 2 edges"),
        ("a.gr", "p sp 3 1\na 1 4 5\n", "line 2: .*4 is outside 1 to 3"),
        ("a.adjlist", "Who knows whom\n1 2\n", "line 1: .*may be a title.*skip_rows=1"),
        ("a.edgelist", "Our roads\n0 1 {'weight': 1}\n", "line 1: .*found 'Our roads'"),
        ("a.edgelist", "0 1 {'weight': 1}\n1 2 {'weight': \n", "line 2: expected a source, a target and a dict"),
    ],
)
def test_a_damaged_file_is_explained(write, name, content, message):
    with pytest.raises(ValueError, match=message):
        fg.load(write(content, name))


def test_an_archive_of_several_files_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("edges.csv", "0,1\n")
        archive.writestr("nodes.csv", "0,5\n")
    with pytest.raises(ValueError, match="several files"):
        fg.load(path)


def test_a_workbook_of_several_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame(columns(NAMES["names"])).to_excel(book, sheet_name="links")
        pd.DataFrame(NODES).to_excel(book, sheet_name="people")
    with pytest.raises(ValueError, match="the sheets 'links', 'people'; pass sheet="):
        fg.load(path)
    assert fg.load(path, sheet="links", features=f"{path}:sheet=people").x.tolist() == X


def test_a_missing_extra_says_how_to_install_it(tmp_path, monkeypatch):
    pd.DataFrame(NODES).to_excel(tmp_path / "a.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[excel\]'"):
        fg.load(tmp_path / "a.xlsx")


GRAPHML = '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{}<graph edgedefault="directed">{}</graph></graphml>'
KEY = '<key id="{0}" for="{1}" attr.name="{0}" attr.type="double"><default>{2}</default></key>'
WITH_DEFAULTS = """<node id="p"><data key="size">1</data></node><node id="q"/>
<edge source="p" target="q"><data key="weight">3</data></edge><edge source="q" target="p"/>"""
GEXF = """<gexf xmlns="http://www.gexf.net/1.2draft" version="1.2"><graph defaultedgetype="directed">
<attributes class="node"><attribute id="0" title="size" type="double"><default>8</default></attribute></attributes>
<attributes class="edge"><attribute id="0" title="Weight" type="double"><default>6</default></attribute></attributes>
<nodes><node id="p"><attvalues><attvalue for="0" value="1"/></attvalues><nodes><node id="q"/></nodes></node></nodes>
<edges><edge id="0" source="p" target="q"><attvalues><attvalue for="0" value="3"/></attvalues></edge>
<edge id="1" source="q" target="p"/></edges></graph></gexf>"""


@pytest.mark.parametrize(
    "text",
    [
        GRAPHML.format(KEY.format("size", "node", 8) + KEY.format("weight", "edge", 6), WITH_DEFAULTS),
        GRAPHML.format(KEY.format("size", "node", 8) + KEY.format("weight", "all", 6), WITH_DEFAULTS),
        GEXF,
    ],
    ids=["graphml", "for all", "gexf"],
)
def test_defaults_count(write, text):
    path = write(text, "a.xml")
    data = fg.load(path, features=(path, {"columns": ["size"]}))
    assert (weights_by_edge(data), data.x.tolist()) == ({("p", "q"): 3, ("q", "p"): 6}, [[1], [8]])


def test_nested_graphs_count(write):
    def group(name, inside):
        return f'<node id="{name}"><graph edgedefault="directed">{inside}</graph></node>'

    inner = group("inner", '<node id="r"/><edge source="r" target="q"/>')
    content = '<node id="p"/>' + group("outer", f'<node id="q"/>{inner}<edge source="q" target="p"/>')
    data = fg.load(write(GRAPHML.format("", content), "a.graphml"))
    assert (ids_of(data), set(edges_by_id(data))) == (["inner", "outer", "p", "q", "r"], {("r", "q"), ("q", "p")})


@pytest.mark.parametrize("key", ["value", "Weight", "VALUE"])
@pytest.mark.parametrize("format", ["graphml", "gexf", "gml", "edgelist"])
def test_other_names_of_a_weight(tmp_path, format, key):
    graph = nx.DiGraph([(0, 1, {key: 7.5}), (1, 2, {})])
    getattr(nx, f"write_{format}")(graph, path := tmp_path / f"a.{format}")
    assert weights_by_edge(fg.load(path)) == weights_by_edge(fg.load(graph)) == {(0, 1): 7.5, (1, 2): 1}


def test_any_graph_can_be_made_undirected(write):
    own = Data(edge_index=torch.tensor([[0, 0], [1, 1]]), edge_weight=torch.tensor([2.0, 3]), num_nodes=2)
    for source in (own, write("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 2\n1 2 3\n")):
        data = fg.load(source, undirected=True)
        assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[0, 0, 1, 1], [1, 1, 0, 0]], [2, 3, 2, 3])
    assert own.num_edges == 2
