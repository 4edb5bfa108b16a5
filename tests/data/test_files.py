"""Damaged, oversized and misplaced input, whatever the format."""

import bz2
import gzip
import io
import lzma
import os
import random

import numpy as np
import pytest

import fusedgnn as fg
from fusedgnn.data import limits


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_truncated_compressed_file(tmp_path, module):
    (tmp_path / "a.txt").write_bytes(module.compress(b"0 1\n" * 100)[:-6])
    with pytest.raises(ValueError, match=r"a\.txt: .*truncated"):
        fg.load(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [("FREE_EXPANSION_BYTES", b"0 1\n", "expands to more than"), ("MAX_LINE_LENGTH", b"0123", "line 1: is longer")],
)
def test_endless_content(tmp_path, monkeypatch, limit, content, message):
    monkeypatch.setattr(limits, limit, 1000)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(content * 10**6))
    with pytest.raises(ValueError, match=message):
        fg.load(tmp_path / "a.txt.gz")


def test_what_is_not_a_graph(tmp_path):
    with pytest.raises(ValueError, match="holds no Planetoid files"):
        fg.load(tmp_path)
    with pytest.raises(ValueError, match="path_or_name must be"):
        fg.load(3)
    (tmp_path / "a.xlsx").write_bytes(b"PK\3\4")
    with pytest.raises(ValueError, match="save the sheet as CSV"):
        fg.load(tmp_path / "a.xlsx")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        fg.load(tmp_path / "pipe")


def test_format_overrides_the_suffix_and_options_are_never_ignored(tmp_path):
    path = tmp_path / "a.graph"
    path.write_text("0 1\n1 2\n")
    assert fg.load(path, format="edge-list").num_edges == 2
    for source in (path, tmp_path, "demo"):
        with pytest.raises(ValueError, match="undirected= does not apply"):
            fg.load(source, undirected=True)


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
    "arrays.npz": small_npz(),
}
PIECES = [b"", b"9" * 19, b"\r\n", b"1e999", "\u0663".encode(), *(bytes([byte]) for byte in b'019 \t\n,;"#%-.e\0\xff')]


@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_files_give_a_valid_graph_or_name_the_file(tmp_path, name):
    chance, path = random.Random(0), tmp_path / name
    for _ in range(int(os.environ.get("FUSEDGNN_FUZZ_ROUNDS", "200"))):
        content = bytearray(SAMPLES[name])
        for _ in range(chance.randint(1, 4)):
            start = chance.randrange(len(content) + 1)
            content[start : start + chance.choice([0, 1, 1, 1, 3, 20])] = chance.choice(PIECES)
        path.write_bytes(content)
        try:
            sound = fg.load(path).validate()
        except ValueError as error:
            sound = str(error).startswith(str(path)) and "\n" not in str(error)
        assert sound, content
