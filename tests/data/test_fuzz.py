"""Mutated files give a valid graph or a one-line ValueError. FUSEDGNN_FUZZ_ROUNDS makes the search longer."""

import gzip
import io
import os
import pickle
import random

import numpy as np
import pytest
import scipy.sparse

import fusedgnn as fg

ROUNDS = int(os.environ.get("FUSEDGNN_FUZZ_ROUNDS", "200"))


def small_npz():
    content = io.BytesIO()
    np.savez_compressed(content, adj_data=[1], adj_indices=[1], adj_indptr=[0, 1, 1], adj_shape=[2, 2])
    return content.getvalue()


SAMPLES = {
    "numbers.txt": b"# Nodes: 3 Edges: 3\n0 1 0.5\n1 2 1e3\n2 0 7\n",
    "names.csv": b'Title\nsource;target;weight\n"a b";c;0,5\nc;d;2\n',
    "sparse.mtx": b"%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 1.5\n3 3 2\n",
    "dense.mtx": b"%%MatrixMarket matrix array real skew-symmetric\n3 3\n1\n0\n2\n",
    "mesh.graph": b"3 2 011\n4 2 5\n1 1 5 3 7\n2 2 7\n",
    "out.konect": b"% bip positive\n% 2 2 2\n1 1 2 1200000000\n2 2 1 1200000001\n",
    "gephi.csv": b"Source,Target,Type\n01,02,Undirected\n02,03,Directed\n",
    "dicts.edgelist": b"0 1 {'weight': 2}\n1 2 {}\n",
    "lists.adjlist": b"0 1 2\n1 2\n3\n",
    "pajek.net": b'*Vertices 3\n1 "a b"\n*Arcs\n1 2 0.5\n*Edges\n2 3\n',
    "dimacs.gr": b"c roads\np sp 3 2\na 1 2 5\na 2 3 7\n",
    "nested.gml": b'graph [ node [ id 0 label "a" ] node [ id 1 label "b" ] edge [ source 0 target 1 weight 2 ] ]',
    "arrays.npz": small_npz(),
    "packed.txt.gz": gzip.compress(b"0 1\n1 2\n", mtime=0),
}
PIECES = [b"", b"9" * 19, b"\r\n", b"1e999", "\u0663".encode(), *(bytes([byte]) for byte in b'019 \t\n,;"#%-.e\0\xff')]


def saved(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


NODE_TABLES = {
    "numbers": b"id,a,b\n0,0.5,1\n1,2,0\n2,1e3,1\n",
    "spreadsheet": b'Title\nname;label\n"a b";0,5\nc;\nd;2\n',
    "mixed": b"id,town,since,vip\n0,Rome,2020-01-13,yes\n1,,13.01.2021,no\n2,Oslo,,no\n",
    "words": b"0 cat\n1 dog|cat\n2 cat\n",
    "column": b"1\n0\n2\n",
    "array": saved(np.eye(3, dtype="f4")),
    "array of words": saved(np.array(["a", "bc", "a"])),
}
NODE_OPTIONS = {
    "features": ["missing=mean", "unknown=add,missing=zeros", "ignore=1"],
    "labels": ["kind=multi-label", "kind=classes", "kind=values", "unlabelled=1", "unknown=add"],
}
SHARED_OPTIONS = [
    "",
    "",
    "",
    "first_id=0",
    "order=ascending",
    "id_column=1",
    "header=True",
    "columns=1",
    "duplicates=last",
]
FOLDERS = {
    "planetoid": {
        **{f"ind.a.{part}": pickle.dumps(np.eye(2), 2 + 3 * (part == "y")) for part in ("y", "ty", "ally")},
        **{f"ind.a.{part}": pickle.dumps(scipy.sparse.csr_matrix(np.eye(2)), 2) for part in ("tx", "allx")},
        "ind.a.graph": pickle.dumps({0: [1], 1: [0, 3], 2: [], 3: [1]}, 2),
        "ind.a.test.index": b"3\n2\n",
    },
    "tu": {
        "a_A.txt": b"1, 2\n2, 1\n3, 3\n",
        "a_graph_indicator.txt": b"1\n1\n2\n",
        "a_node_labels.txt": b"0\n1\n0\n",
        "a_edge_attributes.txt": b"0.5, 1\n2, 3\n4, 5\n",
        "a_graph_labels.txt": b"-1\n1\n",
    },
    "ogb": {
        "raw/edge.csv": b"0,1\n1,2\n",
        "raw/num-node-list.csv": b"3\n",
        "raw/num-edge-list.csv": b"2\n",
        "raw/node-feat.csv": b"0.5,1\n2,3\n4,5\n",
        "raw/node-label.csv": b"1\n0\nnan\n",
        **{f"split/a/{part}.csv": b"%d\n" % node for node, part in enumerate(("train", "valid", "test"))},
    },
}


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 4)):
        start = chance.randrange(len(content) + 1)
        piece = chance.choice(PIECES) if chance.random() < 0.9 else chance.randbytes(1)
        content[start : start + chance.choice([0, 1, 1, 1, 3, 20])] = piece
    return content


def assert_sound(folder, content, *arguments, **options):
    try:
        data = fg.load(*arguments, **options)
        sound = data.validate() and all(len(data[key]) == data.num_nodes for key in {"x", "y"} & set(data.node_attrs()))
        sound = sound and ("features" not in options or data.x.isfinite().all())
    except ValueError as error:
        sound = str(error).startswith(str(folder)) and "\n" not in str(error)
        content = (content, error)
    assert sound, (content, options)


@pytest.mark.thinned
@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_graphs(tmp_path, name):
    chance, path = random.Random(0), tmp_path / name
    for _ in range(ROUNDS):
        path.write_bytes(content := mutated(SAMPLES[name], chance))
        assert_sound(tmp_path, content, path)


@pytest.mark.thinned
@pytest.mark.parametrize("name", NODE_TABLES)
def test_mutated_features_and_labels(tmp_path, name):
    chance, graph, path = random.Random(0), tmp_path / "graph", tmp_path / "nodes"
    graph.write_bytes(SAMPLES["names.csv"] if name == "spreadsheet" else b"0 1\n1 2\n")
    for _ in range(ROUNDS // 2):
        path.write_bytes(content := mutated(NODE_TABLES[name], chance))
        role = chance.choice(list(NODE_OPTIONS))
        options = ",".join(filter(None, [chance.choice(SHARED_OPTIONS), chance.choice(["", *NODE_OPTIONS[role]])]))
        assert_sound(tmp_path, content, graph, **{role: f"{path}{':' * bool(options)}{options}"})


@pytest.mark.parametrize("name", FOLDERS)
def test_mutated_folders(tmp_path, name):
    chance, files = random.Random(0), FOLDERS[name]
    for file, content in files.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_bytes(content)
    assert fg.load(tmp_path).num_edges > 0
    for _ in range(ROUNDS // 2):
        file = chance.choice(list(files))
        (tmp_path / file).write_bytes(content := mutated(files[file], chance))
        assert_sound(tmp_path, content, tmp_path)
        (tmp_path / file).write_bytes(files[file])
