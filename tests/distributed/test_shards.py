import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

import fusedgnn as fg
from fusedgnn.cli import main
from fusedgnn.distributed import load_shard, write_shards
from fusedgnn.distributed.folders import current_shards
from fusedgnn.partition import Partition
from fusedgnn.training import train
from tests.distributed.launcher import on_ranks


def ring(count=8, **tensors):
    nodes = torch.arange(count)
    return Data(edge_index=torch.stack([nodes, nodes.roll(1)]), num_nodes=count, **({"y": nodes % 2} | tensors))


def dealt(parts, shift=0):
    graph = fg.Graph.from_edge_index(ring().edge_index)
    return Partition.from_assignment(graph, (torch.arange(8) + shift) % parts, parts)


def test_new_shards_replace_the_old_and_leave_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    write_shards(ring(), dealt(3), tmp_path)
    paths = write_shards(ring(x=torch.eye(8, dtype=torch.bfloat16).to_sparse()), dealt(1), tmp_path)
    assert sorted(tmp_path.iterdir()) == [tmp_path / "notes.txt", *paths]
    assert torch.equal(load_shard(tmp_path).data.x, torch.eye(8))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ring(9), "partition is of 8 nodes"),
        (ring(y=torch.ones(3)), "y has shape"),
        (ring(edge_weight=torch.ones(3)), "edge_weight has 3 rows"),
        (Batch.from_data_list([ring(4), ring(4)]), "not a collection"),
    ],
)
def test_unfit_data_writes_nothing(data, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_shards(data, dealt(2), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": {"version": 2}}, "has shard version 2"),
        ({"header": {"format": "other"}}, "not a fusedgnn shard"),
        ({"header": {"num_nodes": "8"}}, "header has no num_nodes"),
        ({"header": {"part": 1}}, "renamed"),
        ({"y": np.array([None] * 8)}, "or is damaged"),
        ({"y": np.ones(3)}, "y does not have 8 rows"),
        ({"edge_weight": np.ones(8)}, "outgoing.edge_weight does not have 0 rows"),
        ({"n_id": np.arange(8.0)}, "n_id is missing, or has the wrong type"),
        ({"n_id": np.arange(8)[::-1]}, "ascending"),
        ({"n_id": np.arange(7)}, "an edge of another part"),
        ({"edge_index": np.array([[8], [0]])}, "outside the graph"),
    ],
)
def test_a_damaged_shard_is_refused(changes, message, tmp_path):
    (path,) = write_shards(ring(), dealt(1), tmp_path)
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.dumps(json.loads(arrays["header"].tobytes()) | changes.get("header", {}))
    np.savez(path, **arrays | changes | {"header": np.frombuffer(header.encode(), np.uint8)})
    with pytest.raises(ValueError, match=message):
        load_shard(tmp_path)


def test_cut_or_altered_files_are_refused(tmp_path):
    (path,) = write_shards(ring(x=torch.full((8, 4), 1.5)), dealt(1), tmp_path)
    content = path.read_bytes()
    for damaged in (b"", content[: len(content) // 2], content.replace(np.float32(1.5).tobytes(), bytes(4), 1)):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_shard(tmp_path)


def check_refusals(rank, folders):
    for folder, message in folders:
        with pytest.raises(ValueError, match=message):
            load_shard(folder)


def test_every_rank_refuses_a_set_that_does_not_belong_together(tmp_path):
    others = [
        (ring(), dealt(2, shift=1), "different data or partitions"),
        (ring(y=torch.arange(8)), dealt(2), "different data or partitions"),
        (ring(), dealt(3), "mixes shards for 2 and for 3 ranks"),
    ]
    folders = [(tmp_path / "other", "for 3 ranks, but the world size is 2"), (tmp_path / "none", "not a folder of")]
    for i, (data, partition, message) in enumerate(others):
        write_shards(ring(), dealt(2), tmp_path / str(i))
        shutil.copy(write_shards(data, partition, tmp_path / "other")[1], tmp_path / str(i))
        folders.append((tmp_path / str(i), message))
    write_shards(ring(), dealt(2), tmp_path / "short")[1].unlink()
    on_ranks(2, check_refusals, [*folders, (tmp_path / "short", "the shard of rank 1, is missing")])


def test_train_says_how_to_start_shards(tmp_path, capsys):
    write_shards(ring(), dealt(2), tmp_path)
    assert main(["train", str(tmp_path)]) == 1
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().err
    assert main(["train", str(tmp_path), "--label-file", "labels.csv"]) == 1
    assert "shards hold their own" in capsys.readouterr().err


@pytest.mark.parametrize(("old", "new"), [(2, 2), (3, 2), (2, 3)])
def test_a_kill_at_any_step_leaves_the_old_set_or_the_new(old, new, tmp_path, monkeypatch):
    """A copy of the folder before each change of a name is what a kill at that moment would leave."""
    folder, moments = tmp_path / "shards", []
    write_shards(ring(y=torch.zeros(8)), dealt(old), folder)

    def watched(change):
        def call(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return change(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        write_shards(ring(y=torch.ones(8)), dealt(new), folder)
    seen = []
    for moment in [*moments, folder]:
        files = current_shards(moment)
        (label,) = {np.load(path)["y"][0] for path in files.values()}
        parts = new if label else old
        assert sorted(files) == [(part, parts) for part in range(parts)]
        assert len({np.load(path)["y"][0] for path in moment.glob("shard-*")}) <= 1
        seen.append(label)
    assert seen == sorted(seen)
    assert {*seen} == {0, 1}
    for moment in moments[seen.index(1) :: 2]:
        write_shards(ring(y=torch.full((8,), 2)), dealt(1), moment)
        assert load_shard(moment).data.y.tolist() == [2] * 8


def test_a_set_that_is_not_yet_in_place_is_read(tmp_path):
    write_shards(ring(y=torch.zeros(8)), dealt(2), tmp_path)
    write_shards(ring(y=torch.ones(8)), dealt(1), tmp_path / "incoming-shards")
    assert load_shard(tmp_path).data.y.tolist() == [1] * 8


def train_differently(rank, folder):
    shard = load_shard(folder)
    for options, message in [
        ({"hidden": [8, 16][rank]}, "options differ: --hidden is 8 on rank 0, but 16 on rank 1"),
        ({"lr": [None, 0.5][rank]}, "options differ: --lr is not given on rank 0, but 0.5 on rank 1"),
        ({"stock": rank == 1}, "--stock cannot serve shards"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(shard, **options)
    with pytest.raises(ValueError, match="data sets differ: the CRC is 0 on rank 0, but 1 on rank 1"):
        train(replace(shard, checksum=rank))


def test_ranks_with_different_options_or_data_all_stop_with_one_message(tmp_path):
    write_shards(ring(), dealt(2), tmp_path)
    on_ranks(2, train_differently, tmp_path)
