"""`fusedgnn train`."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from fusedgnn.cli import flags
from fusedgnn.cli.output import JsonFlag, print_json, print_rows, progress_bar, title

if TYPE_CHECKING:
    from fusedgnn.training.loop import Progress

_LISTS: dict[str, Callable[[str], object]] = {"aggr": str.strip, "fanout": int, "split": float}
_FOR_LOADING = ("data", "feature_file", "label_file", "label_column", "bipartite", "time_column", "edge_features")
_SPLIT_SOURCES = {"data": "from the data", "seed": "from the seed", "time": "by time"}
_NOT_FOR_TRAINING = (*_FOR_LOADING, "split_column", "backend_option", "timeout", "threads", "as_json")


def train(
    context: typer.Context,
    data: Annotated[str, typer.Argument(help="A file, a folder, a folder of shards, or a name such as cora.")] = "demo",
    feature_file: flags.FeatureFile = None,
    label_file: flags.LabelFile = None,
    save: Annotated[Path | None, Option(help="Store the best model here, for predict and recommend.")] = None,
    model: Annotated[
        str | None,
        Option(help="gcn, sage, graphconv, gin, gat, gatv2, transformer or lightgcn. Default: what suits."),
    ] = None,
    task: Annotated[str | None, Option(help="node, graph, link or recommend. Default: what suits.")] = None,
    hidden: Annotated[int | None, Option(help="Width of the hidden layers, all heads together. Default: 64.")] = None,
    layers: Annotated[int | None, Option(help="Number of convolutions. Default: 2; graph tasks 3.")] = None,
    heads: Annotated[int | None, Option(help="Attention heads. Default: 4.")] = None,
    aggr: Annotated[str | None, Option(help="sum, mean, max or min; sage also takes a list: mean,max.")] = None,
    norm: Annotated[
        str | None,
        Option(help="none, batch or layer. Default: node tasks none, on tables layer; others batch."),
    ] = None,
    residual: Annotated[
        bool | None, Option(help="Add each layer's input to its output. Default: only on tables.")
    ] = None,
    pool: Annotated[str | None, Option(help="Pooling in graph tasks: mean (default), sum or max.")] = None,
    dropout: Annotated[
        float | None, Option(help="Before each layer. Default: node 0.5, on tables 0.3; link 0.3; graph 0.")
    ] = None,
    attention_dropout: Annotated[float | None, Option(help="On attention weights. Default: 0.")] = None,
    exact_dropout: Annotated[
        bool | None, Option("--exact-dropout", help="Draw the masks of --stock on large graphs too, more slowly.")
    ] = None,
    lr: Annotated[float | None, Option(help="Adam's learning rate. Default: 0.01; graph tasks 0.005.")] = None,
    weight_decay: Annotated[float | None, Option(help="Default: node tasks 0.0005, others 0.")] = None,
    epochs: Annotated[int | None, Option(help="Default: node tasks 200 (sampled: 50), others 100.")] = None,
    patience: Annotated[int | None, Option(help="Stop after this many epochs with no better validation.")] = None,
    batch_size: Annotated[int | None, Option(help="Nodes, graphs or edges in a step.")] = None,
    fanout: Annotated[str | None, Option(help="Neighbours to sample at each hop, as in 15,10; -1 is all.")] = None,
    features: Annotated[str | None, Option(help="auto (default), data, structure, random or learned.")] = None,
    normalize: Annotated[str | None, Option(help="Feature scaling: auto (default), rows, columns or none.")] = None,
    split: Annotated[str | None, Option(help="Draw a new split in these shares, as in 80,10,10.")] = None,
    split_by: Annotated[str | None, Option(help="time or random. Default: time, if the data has times.")] = None,
    future_edges: Annotated[
        bool | None, Option("--future-edges", help="Split nodes by time, but pass messages over all edges.")
    ] = None,
    aggregates: Annotated[
        bool | None, Option(help="Add counts and statistics of each node's edges to its input. Default: what suits.")
    ] = None,
    two_way: Annotated[
        bool | None, Option(help="Separate weights for incoming and outgoing edges. Default: what suits.")
    ] = None,
    trend: Annotated[
        bool | None, Option(help="lightgcn: add the items' recent popularity. Default: if split by time.")
    ] = None,
    split_column: Annotated[
        str | None, Option(help="A column of the nodes' table with train, valid and test, or with times.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            help="accuracy, macro-f1, auc, ap (average precision), rmse, hits@20, ndcg or recall. Default: what suits."
        ),
    ] = None,
    class_weights: Annotated[str | None, Option(help="balanced or none. Default: balanced if a class is rare.")] = None,
    top: Annotated[int | None, Option(help="lightgcn: the k of recall and NDCG. Default: 20.")] = None,
    baseline: Annotated[bool, Option(help="Also train baselines: an MLP, boosting, item-kNN.")] = True,
    directed: Annotated[bool | None, Option("--directed", help="Do not add the reverse of one-way edges.")] = None,
    seed: Annotated[int | None, Option(help="Seed of the first run. Default: 0.")] = None,
    runs: Annotated[int | None, Option(help="Train from this many consecutive seeds and report the mean.")] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    backend: Annotated[
        str | None, Option(help="cpu, cuda, hybrid, reference; simulated: piuma, ipu. Default: the device's own.")
    ] = None,
    backend_option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A parameter of the back end, as cores=32. Repeatable.")
    ] = None,
    memory_budget: Annotated[
        str | None, Option(metavar="SIZE", help="The memory for a step's saved and working tensors, as 512M or 2GiB.")
    ] = None,
    timeout: Annotated[float, Option(help="On shards: the seconds that a rank waits for another.")] = 300.0,
    stock: Annotated[bool, Option("--stock", help="Build the same model from PyG's own layers.")] = False,
    threads: Annotated[int | None, Option(min=1, help="Default: torch's choice.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Keep the state of the training in this file.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from --checkpoint, with its options.")] = False,
    label_column: flags.LabelColumn = None,
    bipartite: flags.Bipartite = None,
    time_column: flags.TimeColumn = None,
    edge_features: flags.EdgeFeatures = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a graph neural network and report its test score at the best validation epoch."""
    options = {name: value for name, value in context.params.items() if name not in _NOT_FOR_TRAINING}
    for name, kind in _LISTS.items():
        options[name] = None if options[name] is None else flags.listed(f"--{name}", options[name], kind)
    options["backend_options"] = dict(map(_parse_setting, backend_option or ()))
    files = flags.load_options(
        bipartite, time_column, edge_features, feature_file, label_file, label_column, split_column
    )
    from fusedgnn.training.settings import check_each

    check_each(options)
    flags.check_output("--save", save, data, feature_file, label_file)
    if "torch" not in sys.modules and memory_budget is None:
        # Touching new small pages costs torch's own operations more than their arithmetic, and ranks queue for it.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with redirect_stdout(sys.stderr):  # whatever a library prints must not end up in the report
        import torch

        from fusedgnn import training

        if threads:
            torch.set_num_threads(threads)
        with _opened(data, files, device, timeout) as (graph, is_first):
            if checkpoint and int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):  # torchrun repeats the command
                options["resume"] = resume or checkpoint.exists()
            with progress_bar("epoch") if is_first else nullcontext() as advance:
                report = training.train(graph, on_epoch=advance and partial(_show_epoch, advance), **options)
    if is_first and as_json:
        print_json(report)
    elif is_first:
        print_rows(_summary(report))
        if report["simulated"]:
            print(f"\nOne training epoch, simulated:\n{report['simulated']['text']}")


@contextmanager
def _opened(name: str, files: dict[str, Any], device: str, timeout: float) -> Iterator[tuple[Any, bool]]:
    """The data or this rank's shard, and whether this process is the one that reports."""
    import fusedgnn
    from fusedgnn.distributed import joining, load_shard, ranks, shards

    own = joining.own_device(device)  # before the wait for the data
    is_rank = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not (is_rank or shards.holds_shards(name)):
        yield fusedgnn.load(name, **files), True
        return
    if files:
        raise ValueError("shards hold their own features and labels: to read others, write the shards anew")
    # torchrun ends the survivors of a dead rank with SIGTERM, which must leave rank 0 the time for its checkpoint.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with joining.current(own), ranks.group(own, timeout):
            shard = load_shard(name)
            yield shard, shard.part == 0
    finally:
        signal.signal(signal.SIGTERM, previous)


def _parse_setting(text: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise typer.BadParameter(f"{text!r} is not of the form NAME=VALUE", param_hint="--backend-option")
    for kind in (int, float):
        with suppress(ValueError):
            return name, kind(value)
    return name, {"true": True, "false": False}.get(value.lower(), value)


def _show_epoch(advance: Callable[..., None], now: "Progress") -> None:
    run = f"run {now.run}/{now.settings.runs}  " if now.settings.runs > 1 else ""
    advance(now.epoch, now.settings.epochs, f"{run}loss {now.loss:.4f}  valid {_scores(now.valid)}")


def _scores(scores: dict[str, float], spread: dict[str, float] | None = None) -> str:
    def show(metric: str, value: float) -> str:
        return f"{value:.4f}" if metric == "rmse" else f"{value:.2%}"

    # Unless it leads, accuracy was passed over for a reason: it flatters a model that never finds a rare class.
    return ", ".join(
        f"{title(metric)} {show(metric, value)}" + (f" +- {show(metric, spread[metric])}" if spread else "")
        for place, (metric, value) in enumerate(scores.items())
        if metric != "loss" and (metric != "accuracy" or place == 0)
    )


def _summary(report: dict[str, Any]) -> dict[str, str]:
    kernels = ", ".join(report[name] for name in ("backend", "target", "tier") if report[name])
    reasons = sorted({str(operation["reason"]) for operation in report["operations"] if not operation["fused"]})
    fusion = "all fused" if report["fused"] else f"not fused ({'; '.join(reasons) or 'PyG layers'})"
    threads = f"{report['threads']}" + (f" on each of {report['ranks']} ranks" if report["ranks"] > 1 else "")
    simulating = " (of the simulation itself)" if report["simulated"] else ""
    weights, saved = report["class_weights"], report["saved"]
    settings, scored = report["settings"], report["scored"]
    extras = [name.replace("_", "-") for name in ("aggregates", "two_way", "trend") if settings[name]]
    lacks_boosting = settings["task"] == "node" and settings["aggregates"] and not find_spec("sklearn")
    unscored = scored.get("held_out", scored["test"]) - scored["test"]
    rows = {
        "data": "{name}: {nodes:,} nodes, {edges:,} edges".format(**report["data"]),
        "split": "{train:,} / {valid:,} / {test:,}, ".format(**report["split"])
        + _SPLIT_SOURCES[report["split"]["source"]],
        "scored": "{valid:,} {what} in validation, {test:,} in the test".format(**scored)
        + (f"; {unscored:,} more have no earlier edge" if unscored else ""),
        "class weights": weights and f"balanced, from {min(weights):.3g} to {max(weights):.3g}",
        "model": ", ".join(["{model}, {task} task, {layers} layers, {hidden} wide".format(**settings), *extras]),
        "ran on": f"{kernels}; {fusion}",
        "time": f"{report['seconds_per_epoch'] * 1000:,.1f} ms per epoch{simulating}, threads: {threads}",
        "best epoch": ", ".join(f"{run['best_epoch']} of {run['epochs']}" for run in report["runs"]),
        "saved": saved and saved["path"] + f" (seed {saved['seed']})" * (len(report["runs"]) > 1),
        "validation": _scores(report["valid"]),
        **{f"baseline, {name}": _scores(scores) for name, scores in report["baselines"].items()},
        **({"baseline, boosting": "needs pip install '.[baselines]' in fusedgnn's clone"} if lacks_boosting else {}),
        "test": _scores(report["test"], report["test_std"]),
    }
    return {name: text for name, text in rows.items() if text}
