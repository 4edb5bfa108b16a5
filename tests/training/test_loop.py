import pytest
import torch

from fusedgnn.training import train

MODELS = ["gcn", "sage", "graphconv", "gin", "gat", "gatv2", "transformer"]


def outcome(report):
    return [{key: value for key, value in run.items() if key != "seconds_per_epoch"} for run in report["runs"]]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_nodes_and_graphs(model, communities, shapes):
    assert train(communities, stock=True, model=model, epochs=25, dropout=0.1)["test"]["accuracy"] > 0.9
    assert train(shapes, stock=True, model=model, epochs=25, hidden=16, lr=0.02)["test"]["accuracy"] == 1


def test_links_are_learned_without_features(communities):
    del communities.x, communities.y
    report = train(communities, stock=True, epochs=30)
    assert report["settings"]["task"] == "link"
    assert report["test"]["auc"] > 0.75  # knowing the communities gives about 0.86


def test_links_of_a_random_graph_cannot_be_predicted(communities):
    """Held-out edges that leaked into training would be remembered, and score far above chance."""
    communities.edge_index = torch.randint(120, (2, 1200), generator=torch.Generator().manual_seed(1))
    report = train(communities, stock=True, task="link", features="learned", dropout=0.0, epochs=60, split=(2, 1, 1))
    assert report["runs"][0]["losses"][-1] < 0.5
    assert report["test"]["auc"] == pytest.approx(0.5, abs=0.08)


def test_sampled_mini_batches_learn(communities):
    report = train(communities, stock=True, model="sage", fanout=(4, 3), batch_size=16, epochs=4, dropout=0.0)
    assert report["test"]["accuracy"] > 0.85


def test_the_test_score_is_that_of_the_best_validation_epoch(communities):
    seen = []
    communities.y = communities.y.sort().values  # nothing to learn, so the last epoch is not the best
    options = {"stock": True, "model": "graphconv", "lr": 0.2, "hidden": 4}
    (run,) = train(communities, epochs=20, on_epoch=lambda now: seen.append(now.valid), **options)["runs"]
    assert run["valid"] == max(seen, key=lambda valid: (valid["accuracy"], -valid["loss"]))
    assert run["best_epoch"] == seen.index(run["valid"]) + 1 < 20
    assert train(communities, epochs=run["best_epoch"], **options)["test"] == run["test"]


def test_patience_stops_a_run(communities):
    (run,) = train(communities, stock=True, patience=3, lr=0.5)["runs"]
    assert run["epochs"] == run["best_epoch"] + 3


def test_runs_take_consecutive_seeds_and_leave_the_caller_alone(communities):
    generator, before = torch.get_rng_state(), communities.clone()
    both = outcome(train(communities, stock=True, epochs=3, seed=4, runs=2))
    assert both[1:] == outcome(train(communities, stock=True, epochs=3, seed=5))
    assert both[0]["losses"] != both[1]["losses"]
    assert torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(before[key], communities[key]) for key in ("x", "y", "edge_index"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "mlp"}, "--model must be one of gcn, sage"),
        ({"task": "edge"}, "--task must be one of"),
        ({"epochs": 0}, "--epochs must be a whole number, 1 or more"),
        ({"layers": 0, "fanout": 3}, "--layers must be"),
        ({"dropout": 1.0}, "--dropout must be"),
        ({"lr": float("nan")}, "--lr must be above 0"),
        ({"heads": 2}, "--heads applies to --model gat"),
        ({"model": "gat", "heads": 5}, "--hidden must be a multiple of --heads"),
        ({"model": "gin", "aggr": ["sum", "max"]}, "--aggr must be a single"),
        ({"fanout": (5, 5), "layers": 3}, "one per layer"),
        ({"task": "link", "fanout": 5}, "--fanout applies to --task node"),
        ({"split": (1, 1)}, "--split must be three shares"),
        ({"task": "graph"}, "needs a collection of graphs"),
        ({"backend": "cpu"}, "no --backend"),
        ({"resume": True}, "--resume needs"),
        ({"lr": 1e30}, "diverged"),
        ({"hiden": 3}, "unknown training option: hiden"),
    ],
)
def test_bad_options_are_named(options, message, communities):
    with pytest.raises(ValueError, match=message):
        train(communities, stock=True, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": None}, "needs a label for each of the 120 nodes"),
        ({"y": torch.full((120,), -1)}, "0 labelled nodes are too few"),
        ({"x": torch.full((120, 2), torch.nan)}, "x holds NaN"),
        ({"x": torch.ones(7, 2)}, "x has 7 rows"),
        ({"edge_index": torch.tensor([[0, 1], [1, 120]])}, "edge 1"),
        ({"edge_index": torch.tensor([[0], [1]]), "edge_weight": -torch.ones(1)}, "negative edge weights"),
        ({"train_mask": torch.ones(120, dtype=torch.bool)}, "test_mask must hold"),
        (dict.fromkeys(["train_mask", "val_mask", "test_mask"], torch.ones(120, dtype=torch.bool)), "overlap"),
    ],
)
def test_bad_data_is_named(changes, message, communities):
    for name, value in changes.items():
        setattr(communities, name, value)
    with pytest.raises((ValueError, IndexError), match=message):
        train(communities, stock=True, task="node", model="gcn")


class TestCheckpoints:
    @pytest.mark.parametrize(
        ("data", "options"),
        [
            ("communities", {"model": "gat", "attention_dropout": 0.3, "features": "random"}),
            ("communities", {"model": "sage", "fanout": 3, "batch_size": 40, "features": "learned"}),
            ("communities", {"task": "link", "batch_size": 300}),
            ("shapes", {"model": "gin", "batch_size": 16, "dropout": 0.2}),
        ],
        ids=["node", "sampled", "link", "graph"],
    )
    def test_an_interrupted_run_resumes_to_the_same_result(self, data, options, request, tmp_path):
        def interrupt(now):
            if (now.run, now.epoch) == (2, 2):
                raise KeyboardInterrupt

        data, path = request.getfixturevalue(data), tmp_path / "new folder" / "run.pt"
        with pytest.raises(KeyboardInterrupt):
            train(data, stock=True, runs=2, epochs=3, checkpoint=path, on_epoch=interrupt, **options)
        stored = torch.load(path, weights_only=True)
        assert (stored["version"], [len(run["losses"]) for run in stored["runs"]]) == (2, [3, 2])

        resumed = train(data, stock=True, checkpoint=path, resume=True, epochs=5)
        assert outcome(resumed) == outcome(train(data, stock=True, runs=2, epochs=5, **options))
        assert outcome(train(data, stock=True, checkpoint=path, resume=True)) == outcome(resumed)
        assert list(path.parent.iterdir()) == [path]

    def test_a_checkpoint_is_neither_overwritten_nor_misapplied(self, communities, shapes, tmp_path):
        path = tmp_path / "run.pt"
        train(communities, stock=True, epochs=2, checkpoint=path)
        content = path.read_bytes()
        for data, options, message in [
            (communities, {}, "exists: pass --resume"),
            (communities, {"resume": True, "lr": 0.5}, "has --lr 0.01, not 0.5"),
            (communities, {"resume": True, "epochs": 1}, "already holds 2"),
            (shapes, {"resume": True}, "trained on other data"),
        ]:
            with pytest.raises(ValueError, match=message):
                train(data, stock=True, checkpoint=path, **options)
        assert path.read_bytes() == content

    def test_other_files_are_refused(self, communities, tmp_path):
        path = tmp_path / "run.pt"
        for stored, message in [
            ([1], "not a fusedgnn"),
            ({"format": "fusedgnn-checkpoint", "version": 3}, "version 3"),
        ]:
            torch.save(stored, path)
            with pytest.raises(ValueError, match=message):
                train(communities, stock=True, checkpoint=path, resume=True)
        path.write_bytes(path.read_bytes()[:100])
        with pytest.raises(ValueError, match="damaged"):
            train(communities, stock=True, checkpoint=path, resume=True)
