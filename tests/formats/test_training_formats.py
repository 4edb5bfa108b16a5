"""Files written by earlier releases must keep opening. Never write these anew: add a new version beside them."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

from fusedgnn.distributed import load_shard
from fusedgnn.training import predict, train
from tests.distributed.launcher import on_ranks

HERE = Path(__file__).parent


@pytest.fixture
def rings():
    nodes = torch.arange(12)
    x, edge_index = torch.stack([nodes % 2, nodes % 3], 1).float(), torch.stack([nodes, (nodes + 2) % 12])
    return Data(x=x, y=nodes % 2, edge_index=edge_index, edge_weight=1 + nodes / 4, num_nodes=12, name="rings")


def test_a_version_1_checkpoint_resumes(rings, tmp_path):
    path = shutil.copy(HERE / "checkpoint-1.pt", tmp_path)
    losses = train(rings, checkpoint=path, resume=True, epochs=4)["runs"][0]["losses"]
    assert losses[:2] == [0.5622520446777344, 0.5492919087409973]
    unbroken = train(rings, hidden=2, dropout=0.0, epochs=4, aggregates=False, two_way=False)
    assert losses == pytest.approx(unbroken["runs"][0]["losses"], abs=1e-5)


def test_a_version_1_model_predicts():
    edges = pd.DataFrame({"from": list("abcdef"), "to": list("bcaefd")})
    nodes = pd.DataFrame({"id": list("abcdef"), "age": [20, 30, None, 50, 60, 40], "plan": list("xyzxzy")})
    table = predict(HERE / "model-1.pt", edges, features=nodes)
    assert table["p_red"].to_pylist() == pytest.approx([0.18655, 0.21242, 0.40119, 0.53981, 0.71168, 0.39912], abs=1e-4)


def test_a_version_2_checkpoint_resumes(rings, tmp_path):
    path = shutil.copy(HERE / "checkpoint-2.pt", tmp_path)
    losses = train(rings, checkpoint=path, resume=True, epochs=4)["runs"][0]["losses"]
    assert losses[:2] == [1.447023868560791, 1.3912935256958008]
    unbroken = train(rings, hidden=2, dropout=0.0, epochs=4, aggregates=True)
    assert losses == pytest.approx(unbroken["runs"][0]["losses"], abs=1e-4)


def test_a_version_2_model_predicts():
    edges = pd.DataFrame({"a": list("abcdefa"), "b": list("bcaefdd"), "sum": [5, 20, 3, 70, 8, 1, 9]})
    nodes = pd.DataFrame({"id": list("abcdef"), "age": [20, 30, 45, 50, 60, 40]})
    table = predict(HERE / "model-2.pt", edges, features=nodes)
    assert table["p_y"].to_pylist() == pytest.approx([0.47077, 0.41917, 0.41917, 0.2369, 0.54542, 0.523], abs=1e-4)


def open_shard(rank):
    return load_shard(HERE / "shards-1")


def test_version_1_shards_open(rings):
    for part, shard in enumerate(on_ranks(2, open_shard)):
        nodes = torch.arange(6) + 6 * part
        edges = ((nodes - 2) % 12).sort().values
        assert (shard.name, shard.part, shard.num_parts, shard.num_nodes, shard.num_edges) == ("rings", part, 2, 12, 12)
        assert shard.checksum == torch.load(HERE / "checkpoint-1.pt", weights_only=True)["data_checksum"]
        assert torch.equal(shard.data.n_id, nodes)
        assert torch.equal(shard.data.x, rings.x[nodes])
        assert torch.equal(shard.data.y, rings.y[nodes])
        assert torch.equal(shard.data.edge_index, rings.edge_index[:, edges])
        assert torch.equal(shard.data.edge_weight, rings.edge_weight[edges])
        assert torch.equal(shard.outgoing.edge_index, rings.edge_index[:, nodes[4:]])
