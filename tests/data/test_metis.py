import pytest

import fusedgnn as fg


def load(tmp_path, content):
    (tmp_path / "a.graph").write_text(content)
    return fg.load(tmp_path / "a.graph")


def test_a_blank_line_is_an_isolated_node(tmp_path):
    data = load(tmp_path, "% c\n5 2\n2\n1 4\n\n% c\n2\n\n\n\n")
    assert (data.edge_index.tolist(), data.num_nodes) == ([[0, 1, 1, 3], [1, 0, 3, 1]], 5)
    assert "edge_weight" not in data


def test_sizes_and_weights(tmp_path):
    data = load(tmp_path, "3 1 111 2\n9 1 2 3 7\n8 3 4\n6 5 6 1 7\n")
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[0, 2], [2, 0]], [7, 7])
    assert (data.node_size.tolist(), data.node_weight.tolist()) == ([9, 8, 6], [[1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a b\n", "line 1: expected the METIS header"),
        (f"{10**12} 1\n", "line 1: .*supported range"),
        ("3 1\n2\n1\n", "line 3: .*truncated"),
        ("2 1\n2\n1\n1\n", "line 4: goes on"),
        ("2 1\n2\n3\n", "line 3: neighbour 3 is outside"),
        ("2 1\n2\n1.0\n", "line 3: .*'1.0'"),
        (f"2 1\n2\n{2**64 + 1}\n", "line 3: expected whole numbers"),
        ("2 1 1\n2 5\n1\n", "line 3: a weight"),
        ("3 1\n\n1\n1\n", "line 3: node 2 lists node 1, which does not"),
        ("3 1\n2\n3\n\n", "line 2: node 1 lists node 2, which does not"),
        ("2 2\n2\n1\n", "line 1: announces 2 edges"),
    ],
)
def test_bad_files(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"a\.graph, {message}"):
        load(tmp_path, content)


def test_real_meshes(real_data):
    path = real_data / "meshes" / "4elt.graph"
    lines = path.read_text().splitlines()[1:]
    expected = [[node, int(other) - 1] for node, line in enumerate(lines) for other in line.split()]
    assert fg.load(path).edge_index.t().tolist() == expected
    mdual, weighted = fg.load(path.with_name("mdual.graph")), fg.load(path.with_name("test.mgraph"))
    assert (mdual.num_nodes, mdual.num_edges) == (258_569, 1_026_264)
    assert (weighted.num_edges, weighted.node_weight.shape) == (2628, (766, 2))
