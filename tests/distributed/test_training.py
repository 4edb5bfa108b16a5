"""Training from shards, against the same training in one process."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.distributed import RankError, load_shard, ranks, write_shards
from fusedgnn.partition import Partition
from fusedgnn.training import train
from fusedgnn.training.sharded import ShardPlacement
from tests.distributed.launcher import on_ranks
from tests.slow import slow


def sharded(data, assignment, parts, folder):
    graph = fg.Graph.from_edge_index(data.edge_index, data.num_nodes)
    write_shards(data, Partition.from_assignment(graph, assignment, parts), folder)
    return folder


def small(**changes):
    """Mostly one-way edges, with weights and features; class ids with gaps; some nodes unlabelled."""
    random = torch.Generator().manual_seed(0)
    edges = torch.randint(90, (2, 400), generator=random).unique(dim=1)
    y = 10 * torch.randint(-1, 3, (90,), generator=random)
    x = torch.randn(90, 5, generator=random) + 100 * torch.arange(5) + y[:, None] / 10
    x[:, 4] = 0.1
    weights = torch.rand(edges.shape[1], 3, generator=random)
    tensors = {"x": x, "y": y, "edge_weight": weights[:, 0].clone(), "edge_attr": weights[:, 1:].clone()} | changes
    return Data(edge_index=edges, num_nodes=90, name="small", **tensors)


def variants():
    torch.manual_seed(0)
    numbers = torch.randn(90, 2).masked_fill(torch.rand(90, 2) < 0.3, torch.nan)
    words = (torch.rand(90, 100) < 0.05).float()
    words[::7] = 1  # so that one rank alone would not take it for a bag of words
    pairs = small().edge_index.T
    links = {
        name: {"edge": pairs[i::3], "edge_neg": (pairs[i::3] + 7) % 90}
        for i, name in enumerate(("train", "valid", "test"))
    }
    return [
        *((small(), {"model": model}) for model in ("gcn", "sage", "graphconv", "gin", "gat", "gatv2", "transformer")),
        (small(), {"directed": True, "norm": "batch", "model": "graphconv", "runs": 2}),
        (small(), {"features": "structure", "norm": "layer", "split": (2, 1, 1)}),
        (small(), {"features": "learned", "patience": 1, "lr": 0.1}),
        (small(x=None, edge_attr=None), {"memory_budget": "64M", "aggregates": False}),
        (small(x=words, y=numbers, edge_attr=None), {}),
        (small(y=(numbers > 0).float().where(~numbers.isnan(), numbers)), {}),
        (small(edge_time=torch.randperm(small().num_edges)), {}),
        (small(node_time=torch.randperm(90)), {"model": "gat"}),
        (small(y=None, edge_time=torch.randperm(small().num_edges)), {"norm": "none"}),
        (small(x=None, y=None), {"batch_size": 100, "norm": "none"}),
        (small(y=None, link_split=links), {"features": "random", "norm": "layer"}),
    ]


def train_each(rank, jobs):
    return [train(load_shard(folder), **options) for folder, options in jobs]


def assert_same_training(ours, theirs):
    for key in ("data", "split", "settings", "parameters", "fused"):
        assert ours[key] == theirs[key]
    for run, expected in zip(ours["runs"], theirs["runs"], strict=True):
        assert run["losses"] == pytest.approx(expected["losses"], abs=1e-4), ours["settings"]
        assert run["best_epoch"] == expected["best_epoch"]
        assert run["test"] == pytest.approx(expected["test"], abs=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [slice(7, None), slow(slice(7))], ids=["data", "models"])
def test_every_kind_of_data_trains_as_in_one_process(chosen, tmp_path):
    assignment = torch.where(torch.arange(90) % 7 == 0, 0, 3)  # part 2 is empty
    assignment[5] = 1
    cases = [(data, options | {"dropout": 0.0, "epochs": 4, "hidden": 8}) for data, options in variants()[chosen]]
    jobs = [(sharded(data, assignment, 4, tmp_path / str(i)), options) for i, (data, options) in enumerate(cases)]
    for (data, options), *reports in zip(cases, *on_ranks(4, train_each, jobs), strict=True):
        expected = train(data, **options)
        for report in reports:
            assert (report["ranks"], report["fused"]) == (4, True)
            assert_same_training(report, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "models"), [("cora", ("sage", "gat")), ("pubmed", ("gcn",))])
def test_the_loss_follows_one_process_on_real_data(name, models, real_data, tmp_path):
    data = fg.load(real_data / name)
    cases = [{"model": model, "dropout": 0.0, "epochs": 20} for model in models]
    expected = [train(data, **options) for options in cases]
    for size in (2, 4):
        folder = sharded(data, torch.arange(data.num_nodes) * size // data.num_nodes, size, tmp_path)
        reports = on_ranks(size, train_each, [(folder, options) for options in cases])[0]
        for report, single in zip(reports, expected, strict=True):
            assert_same_training(report, single)


def test_made_up_features_are_those_of_one_process_however_many(tmp_path):
    count = 70001
    data = Data(edge_index=torch.zeros(2, 0, dtype=torch.long), num_nodes=count)
    place = ShardPlacement(load_shard(sharded(data, torch.zeros(count).long(), 1, tmp_path)), torch.device("cpu"))
    torch.manual_seed(0)
    ours = place.random_rows(count, 128), torch.rand(3)
    torch.manual_seed(0)
    assert all(map(torch.equal, ours, (torch.randn(count, 128), torch.rand(3))))


@pytest.fixture
def halves(tmp_path):
    return sharded(small(), torch.arange(90) % 2, 2, tmp_path / "shards")


def train_until_killed(rank, folder, victim, options):
    def kill(now):
        if (rank, now.epoch) == (victim, 3):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RankError, match="lost another rank"):
        train(load_shard(folder), on_epoch=kill, **options)
    return "stopped"


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, slow(1)])
def test_a_restart_after_a_kill_ends_at_the_same_loss(victim, halves, tmp_path):
    path, options = tmp_path / "run.pt", {"model": "gat", "attention_dropout": 0.2, "norm": "batch", "epochs": 8}
    outcomes = on_ranks(2, train_until_killed, halves, victim, options | {"checkpoint": path})
    assert (outcomes[victim], outcomes[1 - victim]) == (None, "stopped")
    assert 1 <= len(torch.load(path, weights_only=True)["runs"][0]["losses"]) <= 3
    resumed, unbroken = on_ranks(2, train_each, [(halves, {"checkpoint": path, "resume": True}), (halves, options)])[0]
    assert resumed["runs"][0]["losses"] == unbroken["runs"][0]["losses"]
    assert resumed["test"] == unbroken["test"]


def test_a_checkpoint_moves_between_one_process_and_ranks(halves, tmp_path):
    path = tmp_path / "run.pt"
    train(small(), dropout=0.0, epochs=2, checkpoint=path)
    on_ranks(2, train_each, [(halves, {"checkpoint": path, "resume": True, "epochs": 4})])
    assert_same_training(train(small(), checkpoint=path, resume=True, epochs=6), train(small(), dropout=0.0, epochs=6))


def wait_for_a_silent_rank(rank, flag):
    if rank == 0:
        with pytest.raises(RankError, match="did not answer in time"):
            ranks.gather(torch.ones(1))
        flag.touch()
    while not flag.exists():
        time.sleep(0.05)


def test_a_silent_rank_gives_an_error_after_the_time_out(tmp_path):
    on_ranks(2, wait_for_a_silent_rank, tmp_path / "gave up", timeout=0.5)


def check_refusals(rank, folder, taken):
    shard = load_shard(folder)
    for options, message in [
        ({"stock": True}, "--stock cannot serve shards"),
        ({"backend": "piuma"}, "simulated --backend piuma cannot"),
        ({"fanout": 3}, "--fanout"),
        ({"task": "graph"}, "needs a collection"),
        ({"checkpoint": taken}, "exists: pass --resume"),
        ({"checkpoint": taken, "resume": True}, "trained on other data"),
        ({"lr": 1e30}, "diverged"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(shard, **options)


def test_every_rank_refuses_what_cannot_work(halves, tmp_path):
    train(small(x=None), epochs=1, checkpoint=tmp_path / "other.pt")
    on_ranks(2, check_refusals, halves, tmp_path / "other.pt")


def test_torchrun_prints_one_report(halves):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m fusedgnn"
    command = [sys.executable, *launch.split(), "train", halves, "--epochs=3", "--dropout=0", "--json"]
    run = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert run.returncode == 0, run.stderr
    report, expected = json.loads(run.stdout), train(small(), epochs=3, dropout=0.0)
    assert (report["ranks"], run.stderr.count("epoch 3/3")) == (2, 1)
    assert report["runs"][0]["losses"] == pytest.approx(expected["runs"][0]["losses"], abs=1e-4)
