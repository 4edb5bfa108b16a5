"""Planetoid, gnn-benchmark and TUDataset files, against PyG's own readers."""

import collections
import gzip
import pickle
import shutil

import numpy as np
import pytest
import scipy.sparse
import torch
from torch_geometric.data import Batch
from torch_geometric.datasets import TUDataset
from torch_geometric.io import read_npz, read_planetoid_data
from torch_geometric.utils import remove_self_loops

import fusedgnn as fg

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*align should be passed")


def assert_same_tensors(found, expected):
    assert found.num_nodes == expected.num_nodes
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(found[key], value, rtol=0, atol=0)


def write_planetoid(folder, name="citeseer", protocol=2):
    """As in CiteSeer, some nodes of the test range are not listed."""
    random = np.random.default_rng(0)
    x = scipy.sparse.csr_matrix(random.random((560, 6), dtype=np.float32).round())
    y = np.eye(3, dtype=np.int32)[random.integers(3, size=560)]
    graph = collections.defaultdict(list, enumerate(random.integers(570, size=(570, 4)).tolist()))
    parts = {"x": x[:20], "allx": x[:540], "tx": x[540:], "y": y[:20], "ally": y[:540], "ty": y[540:], "graph": graph}
    for part, value in parts.items():
        (folder / f"ind.{name}.{part}").write_bytes(pickle.dumps(value, protocol))
    np.savetxt(folder / f"ind.{name}.test.index", [569, *random.permutation(np.arange(541, 569))[:18], 540], "%d")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_planetoid_with_gaps(tmp_path, protocol):
    write_planetoid(tmp_path, protocol=protocol)
    assert_same_tensors(fg.load(tmp_path), read_planetoid_data(str(tmp_path), "citeseer"))


@pytest.mark.parametrize(("name", "edges"), [("cora", 10_556), ("pubmed", 88_648)])
def test_real_planetoid(real_data, name, edges):
    data = fg.load(real_data / name)
    assert_same_tensors(data, read_planetoid_data(str(real_data / name), name))
    assert (data.name, data.num_edges, data.x.is_contiguous()) == (name, edges, True)


def test_one_file_picks_among_data_sets(tmp_path):
    write_planetoid(tmp_path, "one")
    write_planetoid(tmp_path, "two")
    with pytest.raises(ValueError, match="several data sets"):
        fg.load(tmp_path)
    assert fg.load(tmp_path / "ind.two.graph").name == "two"


def test_pickles_run_nothing(tmp_path, capsys):
    class Prints:
        def __reduce__(self):
            return print, ("ran",)

    write_planetoid(tmp_path)
    (tmp_path / "ind.citeseer.graph").write_bytes(pickle.dumps(Prints()))
    with pytest.raises(ValueError, match=r"citeseer\.graph: .*print is not on the allow-list"):
        fg.load(tmp_path)
    assert capsys.readouterr().out == ""


def test_damaged_planetoid(tmp_path):
    write_planetoid(tmp_path)
    path = tmp_path / "ind.citeseer.allx"
    matrix = pickle.loads(path.read_bytes())
    matrix.indices[0] = 10**9
    for content, message in [
        (path.read_bytes()[:500], "allx: is truncated"),
        (pickle.dumps(matrix), "allx: not a valid sparse matrix"),
        (pickle.dumps(np.ones((3, 6))), "allx: its shape.*does not fit"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            fg.load(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match="allx is missing"):
        fg.load(tmp_path)


def npz_arrays():
    adjacency = {"adj_data": [1.0, 2.0, 3.0], "adj_indices": [1, 0, 0], "adj_indptr": [0, 1, 2, 3], "adj_shape": [3, 3]}
    return adjacency | {"attr_matrix": np.arange(6).reshape(2, 3).T, "labels": [1, 0, 1], "idx_to_node": {0: "a"}}


def test_npz_with_weights_and_dense_features(tmp_path):
    np.savez(tmp_path / "a.npz", **npz_arrays())
    (tmp_path / "a.npz.gz").write_bytes(gzip.compress((tmp_path / "a.npz").read_bytes()))
    data = fg.load(tmp_path / "a.npz.gz")
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[0, 0, 1, 2], [1, 2, 0, 0]], [2, 3, 2, 3])
    assert (data.x.tolist(), data.y.tolist()) == ([[0, 3], [1, 4], [2, 5]], [1, 0, 1])
    assert (data.x.dtype, data.x.is_contiguous()) == (torch.float32, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"adj_indices": [1, 0, 7]}, "adj: not a valid"),
        ({"adj_indptr": [0, 9, 2, 3]}, "adj: not a valid"),
        ({"adj_shape": [10**12, 10**12]}, "adj: not a valid"),
        ({"adj_shape": [3, 4]}, "square"),
        ({"labels": [1, 0]}, "labels has shape"),
        ({"labels": [None] * 3}, "Object arrays cannot be loaded"),
        ({"attr_data": [1]}, "attr_indices is not a file"),
    ],
)
def test_bad_npz(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **npz_arrays() | change)
    with pytest.raises(ValueError, match=rf"a\.npz.*{message}"):
        fg.load(tmp_path / "a.npz")


def test_real_npz(real_data):
    data = fg.load(real_data / "amazon-photo.npz")
    assert (data.name, data.num_edges) == ("amazon-photo", 238_163)
    data.edge_index = remove_self_loops(data.edge_index)[0]  # PyG drops the file's one loop.
    assert_same_tensors(data, read_npz(real_data / "amazon-photo.npz"))


TU_FILES = {
    "A": "2, 1\n1, 2\n1, 2\n3, 3\n5, 3\n3, 4\n",
    "graph_indicator": "1\n1\n2\n2\n2\n",
    "graph_labels": "1\n-1\n",
    "node_labels": "3\n5\n3\n4\n3\n",
    "node_attributes": "0.5\n1\n2\n3\n4\n",
    "edge_labels": "0\n1\n1\n0\n2\n0\n",
    "edge_attributes": "1, 2\n3, 4\n5, 6\n7, 8\n9, 10\n11, 12\n",
}


def write_tu(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    for part, content in (TU_FILES | changes).items():
        if content is not None:
            (folder / f"T_{part}.txt").write_text(content)


def assert_read_as_by_pyg(root, name):
    batch = fg.load(root / name)
    assert isinstance(batch, Batch)
    assert batch.name == name
    expected = TUDataset(str(root), name, use_node_attr=True, use_edge_attr=True)
    assert_same_tensors(batch, Batch.from_data_list(list(expected)))
    assert_same_tensors(batch.to_data_list()[-1], expected[-1])


@pytest.mark.parametrize(
    "changes", [{}, {"graph_attributes": "0.5\n2\n"}, {"node_labels": None, "node_attributes": None}], ids=str
)
def test_tu(tmp_path, changes):
    write_tu(tmp_path / "T" / "raw", **changes)
    assert_read_as_by_pyg(tmp_path, "T")


def test_tu_graphs_without_edges(tmp_path):
    write_tu(tmp_path, A="1, 2\n", edge_labels=None, edge_attributes=None)
    assert [(graph.num_nodes, graph.num_edges) for graph in fg.load(tmp_path).to_data_list()] == [(2, 1), (3, 0)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": "1, 2\n2, 3\n"}, "A.txt, line 2: .*different graphs"),
        ({"A": "1, 6\n"}, "A.txt, line 1: node 6 is outside"),
        ({"A": ""}, "A.txt: holds no edges"),
        ({"graph_indicator": "1\n2\n1\n2\n2\n"}, "indicator.txt, line 3: "),
        ({"graph_labels": "1\n"}, "labels.txt, line 1: .*truncated"),
        ({"node_attributes": "1\n2\n3, 4\n5\n6\n"}, "attributes.txt, line 3: "),
        ({"node_labels": f"1\n1\n1\n1\n{10**15}\n"}, "labels.txt, one-hot: needs about"),
    ],
)
def test_bad_tu(tmp_path, changes, message):
    write_tu(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        fg.load(tmp_path)


@pytest.mark.parametrize("name", ["MUTAG", "ENZYMES"])
def test_real_tu(real_data, tmp_path, name):
    (tmp_path / name / "raw").mkdir(parents=True)
    for path in (real_data / name).iterdir():
        shutil.copyfile(path, tmp_path / name / "raw" / path.name)
    assert_read_as_by_pyg(tmp_path, name)
