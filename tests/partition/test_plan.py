"""A partition's figures against a count over the edges, and its file."""

import io
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.partition import Footprint, Partition, Topology
from tests.oracles import random_graph

VERSION_1 = Path(__file__).parents[1] / "formats" / "partition-v1.npz"


def random_case(seed, shape):
    """Directed, with loops, repeated edges, isolated nodes and, at many parts, empty ones."""
    random = np.random.default_rng(seed)
    nodes = int(random.integers(1, 40))
    edges = random.integers(nodes, size=(2, random.integers(4 * nodes)))
    graph = fg.Graph.from_edge_index(torch.from_numpy(edges), nodes + 2)
    return graph, random.integers(np.prod(shape), size=nodes + 2).tolist()


@pytest.mark.parametrize("shape", [(1,), (3,), (50,), (2, 3), (2, 1, 2, 3)])
@pytest.mark.parametrize("seed", range(6))
def test_every_figure_matches_a_brute_force_count(seed, shape):
    graph, owner = random_case(seed, shape)
    result = Partition.from_assignment(graph, owner, shape)
    parts, nodes, edges = range(result.num_parts), range(len(owner)), graph.edge_index.T.tolist()
    readers = [{owner[target] for source, target in edges if source == node} for node in nodes]
    needs = sorted((owner[node], part, node) for node in nodes for part in readers[node] - {owner[node]})
    sizes = Counter((sender, receiver) for sender, receiver, _ in needs)

    def level(sender, receiver):
        return int(np.argmax(np.not_equal(np.unravel_index(sender, shape), np.unravel_index(receiver, shape))))

    assert result.volumes.tolist() == [[sizes[sender, receiver] for receiver in parts] for sender in parts]
    assert torch.stack(result.messages, 1).tolist() == [[*pair, size, level(*pair)] for pair, size in sizes.items()]
    assert result.traffic == tuple(sum(level(s, r) == each for s, r, _ in needs) for each in range(len(shape)))
    assert result.cost == sum(10 ** (len(shape) - 1 - level(s, r)) for s, r, _ in needs)
    assert result.total_volume == len(needs)
    columns, memory = torch.stack(result.columns, 1), result.memory(Footprint(3, 5, 7))
    for part in parts:
        halo, owned = result.halo(part), [node for node in nodes if owner[node] == part]
        assert halo.owned.tolist() == owned
        assert halo.receive.tolist() == [node for _, receiver, node in needs if receiver == part]
        assert halo.send.tolist() == [node for sender, _, node in needs if sender == part]
        assert halo.receive_counts.tolist() == [sizes[sender, part] for sender in parts]
        assert halo.send_counts.tolist() == [sizes[part, receiver] for receiver in parts]
        assert result.part_volumes[part] == len(halo.send) + len(halo.receive)
        exclusive, shared = sum(readers[n] == {part} for n in owned), sum(bool(readers[n] - {part}) for n in owned)
        assert columns[part].tolist() == [exclusive, shared, len(halo.receive)]
        stored = sum(owner[target] == part for _, target in edges)
        assert memory[part] == 3 * stored + 5 * len(owned) + 7 * len(halo.receive)


@pytest.mark.parametrize("parts", [5888, 200_000])
def test_volumes_can_be_indexed_at_many_parts(parts):
    graph = fg.Graph.from_edge_index(torch.tensor([[0, 1, 2], [2, 2, 0]]))
    result = Partition.from_assignment(graph, [parts - 1, parts - 1, 7], parts)
    assert [int(result.volumes[pair]) for pair in ((parts - 1, 7), (7, parts - 1), (3, 4))] == [2, 1, 0]
    assert result.halo(parts - 1).send.tolist() == [0, 1]


def test_results_share_no_memory_with_the_partition():
    graph, owner = random_case(0, (3,))
    given = torch.tensor(owner)
    result = Partition.from_assignment(graph, given, 3)
    for tensor in (given, *result.halo(1), *result.messages, *result.columns, result.edge_counts):
        tensor.zero_()
    fresh = Partition.from_assignment(graph, owner, 3)
    assert all(map(torch.equal, result.halo(1), fresh.halo(1)))
    assert torch.equal(result.volumes, fresh.volumes)
    assert torch.equal(result.memory(), fresh.memory())


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [([0, 1], "each of the 3 nodes"), ([0, 1, 2], "from 0 to 1"), ([0, -1, 1], "from 0 to 1"), ([0.0] * 3, "integers")],
)
def test_bad_assignments(assignment, cause):
    with pytest.raises(ValueError, match=cause):
        Partition.from_assignment(random_graph(3, 3, 4), assignment, 2)


@pytest.mark.parametrize("part", [-1, 4])
def test_halo_of_a_part_that_does_not_exist(part):
    with pytest.raises(IndexError, match="from 0 to 3"):
        Partition.load(VERSION_1).halo(part)


def test_version_1_opens():
    result = Partition.load(VERSION_1)
    assert result.topology == Topology((2, 2), (5, 1), ("metis", None))
    assert result.assignment.tolist() == [0, 0, 1, 3, 3, 1]
    assert result.volumes.tolist() == [[0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0]]
    assert (result.traffic, result.edge_counts.tolist()) == ((3, 1), [3, 2, 0, 2])


@pytest.mark.parametrize("seed", range(4))
def test_saving_keeps_everything(tmp_path, seed):
    saved = Partition.from_assignment(*random_case(seed, (2, 3)), Topology((2, 3), (2.5, 1)))
    saved.save(tmp_path / "parts")
    loaded = Partition.load(tmp_path / "parts")
    assert [path.name for path in tmp_path.iterdir()] == ["parts"]
    assert loaded.topology == saved.topology
    ours, theirs = ([p.assignment, p.volumes, p.memory(), *p.columns, *p.halo(4)] for p in (saved, loaded))
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "version 3"),
        ({"version": 2, "kind": "ring"}, "kind must be"),
        ({"format": "other"}, "something else"),
        ({"shape": [2, 3]}, "6 parts"),
        ({"assignment": [0, 0, 1, 3, 3, 4]}, "does not exist"),
        ({"assignment": [3, 0, 1, 3, 0, 1]}, "do not match"),
        ({"assignment": np.zeros(6)}, "int64"),
        ({"assignment": np.array([None] * 6)}, "allow_pickle"),
        ({"halo_sizes": [1, 1, 0, 1]}, "add up"),
        ({"edges": [0, 0, 0, 0]}, "contradict"),
    ],
)
def test_inconsistent_files_are_refused(tmp_path, change, cause):
    np.savez(tmp_path / "bad.npz", **dict(np.load(io.BytesIO(VERSION_1.read_bytes()))) | change)
    with pytest.raises(ValueError, match=f"bad.npz.*{cause}"):
        Partition.load(tmp_path / "bad.npz")


def test_damage_is_never_misread(tmp_path):
    whole, path, expected = VERSION_1.read_bytes(), tmp_path / "bad.npz", Partition.load(VERSION_1)
    for at in range(0, len(whole), 13):
        path.write_bytes(whole[:at])
        with pytest.raises(ValueError, match="cannot read"):
            Partition.load(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        with suppress(ValueError):  # some bytes, such as dates, mean nothing
            assert torch.equal(Partition.load(path).volumes, expected.volumes)
