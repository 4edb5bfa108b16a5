import csv
import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch

import fusedgnn as fg
from fusedgnn.data.datasets.ogb import DATA_SETS
from tests.ogb_folder import PARTS, write_csv, write_ogb_folder

MASKS = dict(zip(PARTS, ("train_mask", "val_mask", "test_mask"), strict=True))


def table(folder, stem, dtype=np.int64):
    return np.loadtxt(folder / f"{stem}.csv.gz", dtype, delimiter=",")


def both_ways(edges):
    return [pair for u, v in edges.tolist() for pair in ([u, v], [v, u])]


def assert_masks(data, split):
    for part, key in MASKS.items():
        assert data[key].dtype == torch.bool
        assert data[key].nonzero().flatten().tolist() == sorted(table(split, part))


def test_node_task(tmp_path):
    folder = write_ogb_folder(tmp_path, "node")
    before = sorted(tmp_path.rglob("*"))
    data = fg.load(folder)
    assert sorted(tmp_path.rglob("*")) == before
    assert (data.name, data.num_nodes) == ("ogbn-arxiv", 300)
    assert np.array_equal(data.edge_index.t(), table(folder, "raw/edge"))
    assert np.array_equal(data.x, table(folder, "raw/node-feat", np.float32))
    assert np.array_equal(data.y, table(folder, "raw/node-label"))
    assert np.array_equal(data.node_year, table(folder, "raw/node_year"))
    assert (data.x.dtype, data.x.is_contiguous(), data.y.dtype) == (torch.float32, True, torch.int64)
    assert_masks(data, folder / "split/time")
    assert fg.load(folder.rename(tmp_path / "renamed") / "raw").name == "ogbn-arxiv"


@pytest.mark.parametrize("zipped", [True, False])
def test_link_task(tmp_path, zipped):
    folder = write_ogb_folder(tmp_path, "link")
    paths = {part: folder / f"split/target/{part}.pt" for part in PARTS}
    saved = {part: torch.load(path, weights_only=False) for part, path in paths.items()}
    for part, path in paths.items():
        torch.save(saved[part], path, _use_new_zipfile_serialization=zipped)
        if not zipped:  # As old as OGB's own files, which NumPy 1 wrote.
            path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    allowed = set(torch.serialization.get_safe_globals())
    data = fg.load(folder)
    assert set(torch.serialization.get_safe_globals()) == allowed
    assert data.edge_index.t().tolist() == both_ways(saved["train"]["edge"])
    torch.testing.assert_close(
        data.link_split, {part: {key: torch.tensor(value) for key, value in saved[part].items()} for part in PARTS}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"edge": np.array([[0, 300]])}, "outside 0 to 299"),
        ({"edge": np.zeros((2, 5), int)}, "shape"),
        ({"edges": np.zeros((5, 2), int)}, "no entry 'edge'"),
        ({"edge": np.zeros((5, 2), int), "note": Path("x")}, "more than a dict of numeric arrays"),
    ],
)
def test_bad_link_split(tmp_path, content, message):
    folder = write_ogb_folder(tmp_path, "link")
    torch.save(content, folder / "split/target/test.pt")
    with pytest.raises(ValueError, match=rf"test\.pt: .*{message}"):
        fg.load(folder)


def test_graph_task(tmp_path):
    folder = write_ogb_folder(tmp_path, "graph", size=20)
    batch = fg.load(folder)
    graphs = batch.to_data_list()
    assert isinstance(batch, Batch)
    assert [graph.num_nodes for graph in graphs] == table(folder, "raw/num-node-list").tolist()
    assert [pair for graph in graphs for pair in graph.edge_index.t().tolist()] == both_ways(table(folder, "raw/edge"))
    assert np.array_equal(batch.edge_attr, table(folder, "raw/edge-feat").repeat(2, axis=0))
    assert [graph.y.item() for graph in graphs] == table(folder, "raw/graph-label").tolist()
    assert_masks(batch, folder / "split/scaffold")


@pytest.mark.parametrize("tasks", [1, 3])
def test_missing_labels_are_nan(tmp_path, tasks):
    folder = write_ogb_folder(tmp_path, "graph", size=20)
    labels = np.random.default_rng(0).choice([0, 1, np.nan], (20, tasks))
    labels[3] = np.nan
    write_csv(folder / "raw/graph-label.csv.gz", labels)
    torch.testing.assert_close(fg.load(folder).y, torch.tensor(labels).float().squeeze(1), equal_nan=True)


def test_several_splits(tmp_path):
    folder = write_ogb_folder(tmp_path, "node", name="ogbn-mine")
    shutil.copytree(folder / "split/time", folder / "split/random")
    write_csv(folder / "split/random/train.csv.gz", [4, 7])
    with pytest.raises(ValueError, match=r"split=.*random, time"):
        fg.load(folder)
    assert_masks(fg.load(folder, split="random"), folder / "split/random")


@pytest.mark.parametrize(
    ("stem", "rows", "message"),
    [
        ("raw/edge", [[0, 1]], "edge.csv.gz, line 1: .*truncated"),
        ("raw/num-node-list", [9], r"edge.csv.gz, line \d+: .*outside its graph"),
        ("raw/num-node-list", [10**12], "num-node-list.csv.gz, line 1: "),
        ("raw/node-feat", [[1.5]] * 301, "node-feat.csv.gz, line 301: goes on"),
        ("raw/node-label", [[1, np.nan]] * 300, "node-label.csv.gz, line 1: .*end in a comma"),
        ("split/time/test", [1, -1], "test.csv.gz, line 2: node -1"),
    ],
)
def test_bad_folders(tmp_path, stem, rows, message):
    folder = write_ogb_folder(tmp_path, "node")
    write_csv(folder / f"{stem}.csv.gz", rows)
    with pytest.raises(ValueError, match=message):
        fg.load(folder)


def test_the_table_of_data_sets_agrees_with_ogb():
    package = importlib.util.find_spec("ogb")  # Importing it would start its version check.
    if package is None:
        pytest.skip("ogb is not installed")
    known = {}
    for path in Path(package.origin).parent.glob("*proppred/master.csv"):
        keys, *columns = zip(*csv.reader(path.read_text().splitlines()), strict=True)
        known |= {column[0]: dict(zip(keys, column, strict=True)) for column in columns}
    for name, (archive, split, is_listed_once) in DATA_SETS.items():
        assert known[name]["url"].endswith(f"/ogb/data/{archive}.zip")
        assert (known[name]["split"], known[name]["add_inverse_edge"]) == (split, str(is_listed_once))


def test_real_ddi(real_data):
    data = fg.load(real_data / "ogbl_ddi")
    assert (data.name, data.num_nodes, data.num_edges) == ("ogbl-ddi", 4267, 2_135_822)
    assert np.array_equal(data.edge_index[:, ::2].t(), table(real_data / "ogbl_ddi", "raw/edge"))
    assert torch.equal(data.edge_index[:, 1::2], data.edge_index[:, ::2].flip(0))
