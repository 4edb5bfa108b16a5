import numpy as np
import pytest
import scipy.io
import scipy.sparse

import fusedgnn as fg

BANNER = "%%MatrixMarket matrix coordinate real general\n"


def assert_read_as_by_scipy(path):
    expected, data = scipy.sparse.coo_array(scipy.io.mmread(path)), fg.load(path, bipartite=False)
    weight = data.edge_weight.numpy() if "edge_weight" in data else np.ones(data.num_edges)
    found = np.stack([*data.edge_index.numpy(), weight])
    wanted = np.stack([expected.row, expected.col, expected.data.astype(np.float32)])
    assert np.array_equal(found[:, np.lexsort(found)], wanted[:, np.lexsort(wanted)]), path
    assert data.num_nodes == max(expected.shape)
    assert data.get("matrix_shape", (data.num_nodes,) * 2) == expected.shape


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_what_scipy_writes(tmp_path, layout, symmetry, dtype):
    random = np.random.default_rng(0)
    matrix = (random.normal(0, 9, (7, 7)) * (random.random((7, 7)) < 0.4)).astype(dtype)
    matrix = {"general": matrix[:4], "symmetric": matrix + matrix.T, "skew-symmetric": matrix - matrix.T}[symmetry]
    scipy.io.mmwrite(tmp_path / "a.mtx", layout(matrix), symmetry=symmetry)
    assert_read_as_by_scipy(tmp_path / "a.mtx")


def test_the_banner_decides_whatever_the_suffix(tmp_path):
    (tmp_path / "a.txt").write_text(BANNER + "3 3 1\n1 3 2.5", encoding="utf-16")
    data = fg.load(tmp_path / "a.txt")
    assert (data.edge_index.tolist(), data.edge_weight.tolist(), data.num_nodes) == ([[0], [2]], [2.5], 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: expected a banner"),
        ("1 2\n", "format='edge-list'"),
        (BANNER.replace("real", "complex"), "line 1: .*complex values"),
        (BANNER + "% only this\n", "truncated"),
        (BANNER + "2 2\n", "line 2: expected the size"),
        (BANNER + f"{10**12} {10**12} 1\n1 1 1\n", "line 2: .*supported range"),
        (BANNER + f"2 2 {10**12}\n1 1 1\n", "line 3: .*truncated"),
        (BANNER + "2 2 1\n1 1 1\n\n2 2 1\n", "line 5: goes on"),
        (BANNER + "2 2 2\n1 1 1\n% c\n0 1 1\n", "line 5: the row 0.* is outside"),
        (BANNER + "3 2 1\n1 3 1\n", "line 3: the column 3.* is outside"),
        (BANNER + "2 2 2\n1 1 1\n1 2 1,5\n", "line 4: .*1,5"),
        (BANNER + "2 2 1\n1.5 2 1\n", "line 3: expected"),
        (BANNER + "2 2 1\n1 2\n", "line 3: expected"),
        (BANNER + "2 2 1\n1 2 1e300\n", "line 3: .*float32"),
        (BANNER.replace("general", "symmetric") + "2 3 0\n", "line 2: .*square"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "a.mtx").write_text(content)
    with pytest.raises(ValueError, match=rf"a\.mtx.*{message}"):
        fg.load(tmp_path / "a.mtx")


def test_real_files(real_data):
    paths = [*real_data.glob("mtx-variants/*.mtx*"), *real_data.glob("matrices/*"), real_data / "road-luxembourg.mtx"]
    assert len(paths) > 30
    for path in paths:
        if "complex" in path.name:
            with pytest.raises(ValueError, match="complex values"):
                fg.load(path)
        else:
            assert_read_as_by_scipy(path)
    data = fg.load(real_data / "ego-twitter.mtx.gz")
    assert (data.num_nodes, data.num_edges, data.name) == (81_306, 2_684_606, "ego-twitter")
