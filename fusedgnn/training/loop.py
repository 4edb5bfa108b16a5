"""Runs and epochs: optimises, keeps the model of the best validation epoch, writes checkpoints and reports."""

import logging
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from fusedgnn import compat
from fusedgnn.distributed import Shard, join, ranks
from fusedgnn.distributed.joining import current, own_device
from fusedgnn.training.checkpoint import Checkpoint, RunState
from fusedgnn.training.defaults import candidates
from fusedgnn.training.execution import Execution, kept_randomness, reseed
from fusedgnn.training.features import data_name
from fusedgnn.training.metrics import Scores, merit
from fusedgnn.training.models import WITHOUT_THE_GRAPH
from fusedgnn.training.placement import Placement, T
from fusedgnn.training.recommender import RecommendTask
from fusedgnn.training.saved import SavedModel
from fusedgnn.training.settings import Settings, flag, resolve, spell
from fusedgnn.training.sharded import ShardPlacement
from fusedgnn.training.tasks import LabelledTask, LinkTask, Task, make_task

REPORT_VERSION = 1
_SECONDS_BETWEEN_CHECKPOINTS = 10.0
_TRIAL_EPOCHS, _SAMPLED_TRIAL_EPOCHS = 50, 5
_SET_UP, _TRAINING, _SCORING = range(3)


@dataclass(frozen=True)
class Progress:
    """Where training stands after an epoch. Runs and epochs count from 1."""

    settings: Settings
    run: int
    epoch: int
    loss: float
    valid: Scores


def train(
    data: Data | Shard,
    *,
    stock: bool = False,
    backend: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    device: str | torch.device = "cpu",
    memory_budget: int | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_epoch: Callable[[Progress], None] | None = None,
    save: str | os.PathLike[str] | None = None,
    baseline: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Trains on `data` and returns the report that `fusedgnn train --json` prints.

    `options` are that command's, spelled with underscores; None means the default. Neither `data` nor the state of
    torch's random generator is changed. To train across ranks, each passes its `Shard` and the same options.

    `save` names a file for the best model, which `predict` and `recommend` read. `baseline` also trains the
    baselines that take time, as the command does.
    """
    execution = Execution(stock, backend, backend_options or {}, memory_budget)
    path = None if checkpoint is None else Path(checkpoint)
    options = {name: value for name, value in options.items() if value is not None}
    with execution.selected(), _placed(data, own_device(device), execution, options) as place:
        if save is not None:
            _check_saving(Path(save), path, data)
        choices = [] if resume else candidates(place, options)
        book = place.once(lambda: _open_checkpoint(place, path, choices, options))
        place.check(book.settings)
        with kept_randomness(place.device), torch.enable_grad():
            if len(choices) > 1:
                if place.is_first:
                    logging.getLogger("fusedgnn.data").info(
                        "trying --aggregates and --no-aggregates; pass one to skip this"
                    )
                book.settings = max(choices, key=lambda settings: merit(_trial(place, settings, execution)))
            report, best = _train_runs(place, book, execution, path if place.is_first else None, on_epoch, baseline)
            if save is not None:
                result = report["runs"][best.seed - book.settings.seed]
                SavedModel.of(data, book.settings, *best.to_keep(), result).save(Path(save))
                report["saved"] = {"path": os.fspath(save), "seed": best.seed, "test": result["test"]}
            has_own_features = isinstance(best.task, LabelledTask) and best.task.fitted["features"] == "data"
            del best
            if baseline and has_own_features:
                report["baselines"]["MLP"] = _perceptron_scores(place, book.settings, execution.budget)
    return report | execution.report()


def _check_saving(path: Path, checkpoint: Path | None, data: Data | Shard) -> None:
    if isinstance(data, Shard):
        raise ValueError(
            "--save needs the ids and columns that shards lack: train with a --checkpoint, "
            "then --resume it with --save on the whole data"
        )
    if path.is_dir() or (checkpoint and path.resolve() == checkpoint.resolve()):
        raise ValueError(f"--save: {path} is {'a folder' if path.is_dir() else 'the --checkpoint'}")
    _check_writable(path, "model")


def _check_writable(path: Path, what: str) -> None:
    """Finds out now, not after the training, that the result cannot be kept."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write the {what}: {path.parent} is read-only")


def _trial(place: Placement, settings: Settings, execution: Execution) -> Scores:
    """The best validation scores of a short run. Its length is fixed, since --epochs may change on resuming."""
    epochs = _SAMPLED_TRIAL_EPOCHS if settings.fanout else _TRIAL_EPOCHS
    run = _Run(place, replace(settings, epochs=epochs, patience=None), settings.seed, execution)
    return max(run.epochs(keep_latest=False), key=merit)


def _perceptron_scores(place: Placement, settings: Settings, budget: int | None) -> Scores:
    """The same runs on the same splits, with layers that read each node's own features only."""
    fanout = settings.fanout and (1,) * settings.layers
    settings = replace(settings, model="gcn", heads=None, aggr=None, attention_dropout=None, fanout=fanout)
    if settings.aggregates:  # This rate would also fall on the columns, which the network's does not.
        settings = replace(settings, dropout=min(settings.dropout, 0.1))
    settings = replace(settings, aggregates=False, two_way=False)
    execution = Execution(True, None, {}, budget)
    execution.layers = WITHOUT_THE_GRAPH
    place = copy(place)
    place.data = copy(place.data)
    del place.data.edge_weight  # a GCN would refuse negative ones
    return _train_runs(place, Checkpoint("", 0, settings, []), execution, None, None, False)[0]["test"]


@contextmanager
def _placed(
    data: Data | Shard, device: torch.device, execution: Execution, options: dict[str, Any]
) -> Iterator[Placement]:
    if isinstance(data, Shard):
        with join(device):
            ranks.on_each(execution.check_across_ranks)
            ranks.agree("options", lambda: {flag(name): spell(value) for name, value in options.items()})
            yield ShardPlacement(data, device)
    else:
        with current(device):
            yield Placement(data, device, execution.budget)


def _train_runs(
    place: Placement,
    book: Checkpoint,
    execution: Execution,
    path: Path | None,
    on_epoch: Callable[[Progress], None] | None,
    baseline: bool,
) -> tuple[dict[str, Any], "_Run"]:
    """The report, and the run with the best validation score."""
    settings, results, best = book.settings, [], None
    last_saved, unsaved = -math.inf, False  # the first epoch is saved, so that even an early kill leaves a file
    try:
        for index in range(settings.runs):
            run = _Run(place, settings, settings.seed + index, execution)
            if index < len(book.runs):
                run.restore(book.runs[index])
            for valid in run.epochs(keep_latest=path is not None):
                book.runs[index : index + 1], unsaved = [run.state], True
                if path and time.monotonic() - last_saved >= _SECONDS_BETWEEN_CHECKPOINTS:
                    book.save(path)
                    last_saved, unsaved = time.monotonic(), False
                if on_epoch:
                    on_epoch(Progress(settings, index + 1, len(run.state.losses), run.state.losses[-1], valid))
            results.append(run.result(baseline))
            if best is None or merit(run.state.best_scores) > merit(best.state.best_scores):
                best = run
    finally:  # an interrupted run keeps every epoch that it finished
        if path and unsaved:
            book.save(path)
    assert best is not None
    return _report(place, settings, run.task, results), best


class _Run:
    """Training from one seed."""

    def __init__(self, place: Placement, settings: Settings, seed: int, execution: Execution) -> None:
        self.place, self.settings, self.seed, self.execution = place, settings, seed, execution
        reseed(place.device, seed, _SET_UP)
        self.task = make_task(place, settings, execution.layers)
        self.model = self.task.model
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), lr=settings.lr, weight_decay=settings.weight_decay, fused=True
        )
        self.state = RunState()

    def restore(self, state: RunState) -> None:
        try:
            self.model.load_state_dict(state.best_model)
            state = replace(state, best_scores=self._score("valid"))  # version 1 drew other negative links
            self.model.load_state_dict(state.model)
            self.optimizer.load_state_dict(deepcopy(state.optimizer))  # it would share, and change, the tensors
        except (RuntimeError, KeyError) as error:
            raise ValueError(f"the checkpoint does not fit the model: {error}") from error
        self.state = state

    def epochs(self, *, keep_latest: bool) -> Iterator[Scores]:
        """Trains to the end. After each epoch, replaces `state` in one step and yields the validation scores."""
        while not self._is_finished():
            epoch, start = len(self.state.losses) + 1, time.perf_counter()
            with self.execution.recorded():
                with self.execution.costed():
                    loss = self._optimise(epoch)
                seconds = time.perf_counter() - start
                valid = self._score("valid")
            state = replace(self.state, losses=[*self.state.losses, loss], seconds=[*self.state.seconds, seconds])
            if epoch == 1 or merit(valid) > merit(state.best_scores):
                state = replace(
                    state, best_epoch=epoch, best_scores=valid, best_model=_host_copy(self.model.state_dict())
                )
            if keep_latest:
                model, optimizer = _host_copy((self.model.state_dict(), self.optimizer.state_dict()))
                state = replace(state, model=model, optimizer=optimizer)
            self.state = state
            yield valid

    def _is_finished(self) -> bool:
        done, patience = len(self.state.losses), self.settings.patience
        return done >= self.settings.epochs or (patience is not None and done - self.state.best_epoch >= patience)

    def _optimise(self, epoch: int) -> float:
        reseed(self.place.device, self.seed, _TRAINING, epoch)
        self.model.train()
        total, count = 0.0, 0
        for share, size in self._budgeted(self.task.losses()):
            self.optimizer.zero_grad()
            share.backward()
            loss = self.place.whole_loss(self.model, share)
            if not math.isfinite(loss):
                raise ValueError(f"training diverged in epoch {epoch}: lower --lr or add --norm layer")
            self.optimizer.step()
            total, count = total + loss * size, count + size
        return total / count

    def _budgeted(self, steps: Iterator[T]) -> Iterator[T]:
        """Each step's forward pass runs as it is taken from the iterator."""
        while True:
            with self.execution.budgeted(self.model):
                step = next(steps, None)
            if step is None:
                return
            yield step

    @torch.no_grad()
    def _score(self, part: str) -> Scores:
        reseed(self.place.device, self.seed, _SCORING)  # every epoch is judged on the same sampled neighbourhoods
        self.model.eval()
        return self.task.score(part)

    def result(self, baseline: bool) -> dict[str, Any]:
        """Scores the model of the best validation epoch: the only look at the test part."""
        self.model.load_state_dict(self.state.best_model)
        with self.execution.recorded():
            valid, test = self._score("valid"), self._score("test")
        losses = self.state.losses
        return {
            "seed": self.seed,
            "epochs": len(losses),
            "best_epoch": self.state.best_epoch,
            "valid": valid,
            "test": test,
            "baselines": self.task.baselines(baseline),
            "seconds_per_epoch": statistics.median(self.state.seconds),  # the first may include compiling
            "losses": losses,
        }

    def to_keep(self) -> tuple[Task, dict[str, torch.Tensor]]:
        """The task and the weights to save. A model of edges is trained anew on all of them, for as many epochs."""
        if isinstance(self.task, LabelledTask):
            return self.task, self.state.best_model
        anew = _Run(self.place, self.settings, self.seed, self.execution)
        assert isinstance(anew.task, LinkTask | RecommendTask)
        anew.task.fitted |= self.task.fitted
        anew.task.learn_from_all_edges()
        for epoch in range(1, self.state.best_epoch + 1):
            anew._optimise(epoch)
        return anew.task, _host_copy(anew.model.state_dict())


def _host_copy(state: T) -> T:
    """In host memory, so that a checkpoint opens on any machine."""
    return compat.tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf, deepcopy(state))


def _open_checkpoint(place: Placement, path: Path | None, new: list[Settings], options: dict[str, Any]) -> Checkpoint:
    """The runs so far: none with `new` settings, and else those in the file."""
    data, resume = place.data, not new
    if resume:
        if path is None:
            raise ValueError("--resume needs the --checkpoint to resume from")
        saved = Checkpoint.load(path)
        if saved.data_checksum != place.checksum():
            raise ValueError(f"{path} was trained on other data ({saved.data_name}) than this ({data_name(data)})")
        options = {name: value for name, value in options.items() if value != "auto"}
        book = saved.continued(resolve(asdict(saved.settings) | options))
    else:
        book = Checkpoint(data_name(data), place.checksum() if path else 0, new[0], [])
    if path is not None:
        if not resume and path.exists():
            raise ValueError(f"{path} exists: pass --resume to continue from it, or choose another --checkpoint")
        _check_writable(path, "checkpoint")
    return book


def _report(place: Placement, settings: Settings, task: Task, runs: list[dict[str, Any]]) -> dict[str, Any]:
    def over_runs(summarise: Callable[[list[float]], float], part: str) -> Scores:
        return {metric: summarise([run[part][metric] for run in runs]) for metric in runs[0][part]}

    def mean_baseline(name: str) -> Scores:
        scores = [run["baselines"][name] for run in runs]
        return {metric: statistics.fmean(each[metric] for each in scores) for metric in scores[0]}

    source = "data" if task.own_split else "time" if settings.split_by == "time" else "seed"
    labels = task.labels if isinstance(task, LabelledTask) else None
    return {
        "version": REPORT_VERSION,
        "data": {"name": data_name(place.data), "nodes": place.data.num_nodes, "edges": place.num_edges},
        "split": {"source": source} | {part: len(items) for part, items in task.parts.items()},
        "scored": task.scored(),
        "metric": next(iter(runs[0]["test"])),
        "rare_classes": labels is not None and labels.has_rare_class,
        "class_weights": None if labels is None or labels.weights is None else labels.weights.tolist(),
        "baselines": {name: mean_baseline(name) for name in runs[0]["baselines"]},
        "saved": None,
        "settings": asdict(settings),
        "parameters": sum(parameter.numel() for parameter in task.model.parameters()),
        "valid": over_runs(statistics.fmean, "valid"),
        "test": over_runs(statistics.fmean, "test"),
        "test_std": over_runs(statistics.stdev, "test") if len(runs) > 1 else None,
        "seconds_per_epoch": statistics.fmean(run["seconds_per_epoch"] for run in runs),
        "runs": runs,
        "device": place.device.type,
        "ranks": place.ranks,
    }
