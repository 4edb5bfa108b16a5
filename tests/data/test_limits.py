"""Small files that ask for much, at the real limits and under a cap on memory and processor time."""

import bz2
import gzip
import io
import lzma
import pickle
import re
import struct
import sys
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.data import files, limits
from fusedgnn.data.datasets.pickles import read_pickle, read_torch_arrays

MATRIX = "%%MatrixMarket matrix coordinate pattern general\n"
MOST = limits.MAX_NODES
HEADROOM = 400 * 2**20


@pytest.fixture
def refusal(start_child):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on address space")
    import resource

    def message(function):
        def capped():
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + HEADROOM,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
            function()

        error = start_child(capped)[1]()
        assert isinstance(error, ValueError), error
        assert not isinstance(error.__cause__, MemoryError)
        return str(error)

    return message


def npy_header(shape):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


def lying_npz(method):
    """Its member claims a thousand bytes, and holds more than the cap allows."""
    packer = zlib.compressobj(wbits=-15)
    block = packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("adj_data.npy", block * 1000)
        archive.filelist[0].compress_type, archive.filelist[0].file_size = method, 1000
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.mtx", f"{MATRIX}{10**12} {10**12} 1\n1 1\n", "supported range"),
        ("a.mtx", f"{MATRIX}{MOST} {MOST} 1\n1 1\n", f"per edge.*num_nodes={MOST}"),
        ("a.mtx", f"{MATRIX}{MOST} {MOST} {10**12}\n1 1\n", "truncated"),
        ("a.mtx", f"%%MatrixMarket matrix array real symmetric\n{MOST} {MOST}\n1\n", "truncated"),
        ("a.mtx", f"%%MatrixMarket matrix array real general\n0 {MOST}\n", "per edge"),
        ("a.graph", f"{10**12} 1\n2\n1\n", "supported range"),
        ("a.graph", f"{MOST} 1\n2\n1\n", "per edge"),
        ("a.graph", f"{MOST} {10**12}\n2\n1\n", "truncated"),
        ("a.txt", f"# Nodes: {10**12} Edges: {10**12}\n0 1\n", "truncated"),
        ("a.txt:first_id=1", f"1 {MOST}\n", "per edge"),
        ("a.txt", "0 " * (limits.MAX_COLUMNS + 1), "more than 1,048,576 columns"),
        ("a.txt", "0 1\n" * 9 + "0" + " " * 10**6 + '1" 2\n', "line 10: "),
        ("a.npz", lying_npz(zipfile.ZIP_DEFLATED), "damaged"),
        ("a.npz", lying_npz(zipfile.ZIP_BZIP2), "another method than deflate"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_tiny_file_that_claims_much(tmp_path, refusal, name, content, message):
    (tmp_path / name.partition(":")[0]).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert re.search(message, refusal(lambda: fg.load(tmp_path / name)))


@pytest.mark.parametrize(("nodes", "message"), [(10**12, "outside 0 to"), (MOST, "per edge")])
def test_an_ogb_folder_that_claims_much(tmp_path, refusal, nodes, message):
    for name, text in {"edge": "0,1", "num-node-list": nodes, "num-edge-list": 1}.items():
        (tmp_path / f"{name}.csv").write_text(f"{text}\n")
    assert message in refusal(lambda: fg.load(tmp_path))


@pytest.mark.parametrize("shape", [(10**12, 10**12), (MOST, 2), (-1, 2)])
def test_an_array_that_claims_much(tmp_path, refusal, shape):
    (tmp_path / "e").write_text("0 1\n")
    (tmp_path / "x.npy").write_bytes(npy_header(shape) + bytes(16))
    assert "damaged" in refusal(lambda: fg.load(tmp_path / "e", features=tmp_path / "x.npy"))


@pytest.mark.parametrize(
    "content",
    [b"\x80\x02Nr" + struct.pack("<I", 2**31), b"\x80\x05\x96" + struct.pack("<Q", 2**33)],
    ids=["label", "byte array"],
)
def test_a_pickle_that_claims_much(tmp_path, refusal, content):
    (tmp_path / "a").write_bytes(content)
    assert "truncated" in refusal(lambda: read_pickle(tmp_path / "a"))


def test_pickles_that_repeat_themselves(tmp_path, refusal):
    for part in ("tx", "allx", "y", "ty", "ally"):
        (tmp_path / f"ind.a.{part}").write_bytes(pickle.dumps(np.ones((1, 2))))
    (tmp_path / "ind.a.test.index").write_text("1\n")
    (tmp_path / "ind.a.graph").write_bytes(pickle.dumps(dict.fromkeys(range(10**4), [0] * 10**4)))
    assert "expands to more than" in refusal(lambda: fg.load(tmp_path))
    torch.save({"edge": torch.zeros(1).expand(10**10, 2)}, tmp_path / "a.pt")
    assert "oversized" in refusal(lambda: read_torch_arrays(tmp_path / "a.pt"))


@pytest.mark.thinned
@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_file_that_expands_to_many_gigabytes(tmp_path, refusal, monkeypatch, module):
    if module is not gzip:  # The same guard; these take longer to reach it.
        monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 2**22)
    (tmp_path / "a.txt").write_bytes(module.compress(b"0 1\n" * 2**16) * 2 ** (12 if module is gzip else 9) * 2)
    assert "expands to more than 250 times" in refusal(lambda: fg.load(tmp_path / "a.txt"))


def test_the_cap_counts_as_the_memory_there_is(refusal, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda _: 2**30)
    assert "is all there is" in refusal(lambda: fg.load("erdos-renyi:nodes=2e9,edges=2e10"))


def test_num_nodes_vouches_for_a_nearly_empty_graph(tmp_path):
    (tmp_path / "a.mtx").write_text(f"{MATRIX}{MOST} {MOST} 1\n1 {MOST}\n")
    data = fg.load(tmp_path / "a.mtx", num_nodes=MOST)
    assert (data.num_nodes, data.edge_index.tolist()) == (MOST, [[0], [MOST - 1]])
    with pytest.raises(ValueError, match="but num_nodes= is 5"):
        fg.load(tmp_path / "a.mtx", num_nodes=5)


@pytest.mark.parametrize("name", ["dense.txt", "sparse.txt", "a.mtx", "a.graph"])
def test_memory_is_a_small_multiple_of_the_result(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "BLOCK_BYTES", 2**12)
    nodes, steps, spread = 1000, [*range(-15, 0), *range(1, 16)], 1000 if name == "sparse.txt" else 1
    lists = [[(node + step) % nodes + 1 for step in steps] for node in range(nodes)]
    edges = np.array([(node + 1, other) for node, others in enumerate(lists) for other in others])
    header = {"a.mtx": f"{MATRIX}{nodes} {nodes} {len(edges)}", "a.graph": f"{nodes} {len(edges) // 2}"}.get(name, "")
    np.savetxt(tmp_path / name, lists if name == "a.graph" else edges * spread, "%d", header=header, comments="")
    tracemalloc.start()
    try:
        data = fg.load(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(data.edge_index.t(), edges - 1)
    assert peak < 3 * data.edge_index.nbytes
