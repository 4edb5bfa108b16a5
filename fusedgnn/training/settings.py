"""What decides the result of a training run: the options, their defaults for each task, and their checks."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

ATTENTION_MODELS = ("gat", "gatv2", "transformer")
_AGGREGATORS = ("sum", "mean", "max", "min")
_DEFAULT_AGGREGATOR = {"sage": "mean", "graphconv": "sum", "gin": "sum"}
_CHOICES = {
    "task": ("node", "graph", "link", "recommend"),
    "model": ("gcn", "sage", "graphconv", "gin", *ATTENTION_MODELS, "lightgcn"),
    "metric": ("auto", "accuracy", "macro_f1", "auc", "ap", "rmse", "hits@20", "ndcg", "recall"),
    "class_weights": ("auto", "balanced", "none"),
    "split_by": ("time", "random"),
    "norm": ("none", "batch", "layer"),
    "pool": ("sum", "mean", "max"),
    "features": ("auto", "data", "structure", "random", "learned"),
    "normalize": ("auto", "rows", "columns", "none"),
}
_SMALLEST = dict.fromkeys(("hidden", "layers", "heads", "epochs", "runs", "batch_size", "patience", "top"), 1)
_SMALLEST["seed"] = 0
_METRICS_OF_EDGES = {"link": ("auc", "ap", "hits@20"), "recommend": ("ndcg", "recall")}
_METRICS_OF_LABELS = ("accuracy", "macro_f1", "auc", "ap", "rmse")
_METRIC_SPELLINGS = {"f1": "macro_f1", "average_precision": "ap", "roc_auc": "auc"}
# The fields' own defaults are the recipe for node tasks; these are the other tasks' departures from it.
_RECIPES: dict[str, dict[str, Any]] = {
    "graph": {"layers": 3, "norm": "batch", "pool": "mean", "dropout": 0.0, "lr": 0.005, "batch_size": 32},
    "link": {"norm": "batch", "dropout": 0.3, "batch_size": 65536},
    "recommend": {"model": "lightgcn", "layers": 3, "dropout": 0.0, "lr": 0.02, "batch_size": 16384, "top": 20},
}
# A table's row often says more than its neighbours' do, and each of its few columns counts.
_TABLE_RECIPE = {"residual": True, "norm": "layer", "dropout": 0.1}
_AGGREGATES_RECIPE = _TABLE_RECIPE | {"model": "sage", "dropout": 0.3}


@dataclass(frozen=True)
class Settings:
    """None stands for an option that does not apply, or that is off. docs/guides/training.md describes each."""

    task: str = "node"
    model: str = "gcn"
    hidden: int = 64
    layers: int = 2
    heads: int | None = None
    aggr: tuple[str, ...] | None = None
    norm: str = "none"
    pool: str | None = None
    dropout: float = 0.5
    attention_dropout: float | None = None
    lr: float = 0.01
    weight_decay: float = 5e-4
    epochs: int = 200
    patience: int | None = None
    batch_size: int | None = None
    fanout: tuple[int, ...] | None = None
    features: str = "auto"
    normalize: str = "auto"
    split: tuple[float, ...] | None = None
    directed: bool = False
    seed: int = 0
    runs: int = 1
    residual: bool = False
    metric: str | None = "auto"  # None: the labels' usual one, however rare a class is; hits@20 for links
    class_weights: str = "auto"
    rescale: bool = True
    split_by: str | None = None
    top: int | None = None
    exact_dropout: bool = False
    aggregates: bool = False
    two_way: bool = False
    future_edges: bool = False
    trend: bool = False

    def __post_init__(self) -> None:
        check_each(vars(self))
        self._check_together()

    def _require(self, name: str, holds: bool, demand: str) -> None:
        _require(name, getattr(self, name), holds, demand)

    def _check_together(self) -> None:
        scopes = {
            "heads": ("model", ATTENTION_MODELS),
            "attention_dropout": ("model", ATTENTION_MODELS),
            "aggr": ("model", tuple(_DEFAULT_AGGREGATOR)),
            "pool": ("task", ("graph",)),
            "fanout": ("task", ("node",)),
            "directed": ("task", ("node", "graph")),
            "split_by": ("task", ("node", "link", "recommend")),
            "top": ("task", ("recommend",)),
            "aggregates": ("task", ("node", "graph", "link")),
            "two_way": ("task", ("node",)),
            "future_edges": ("task", ("node",)),
            "trend": ("split_by", ("time",)),
        }
        for name, (owner, scope) in scopes.items():
            if getattr(self, name) and getattr(self, owner) not in scope:
                raise ValueError(
                    f"{flag(name)} applies to {flag(owner)} {', '.join(scope)}, not {getattr(self, owner)}"
                )
        metrics = _METRICS_OF_EDGES.get(self.task, _METRICS_OF_LABELS)
        self._require("metric", self.metric in (None, "auto", *metrics), f"one of {', '.join(metrics)} in this task")
        if self.task in _METRICS_OF_EDGES and self.class_weights == "balanced":
            raise ValueError(f"--class-weights applies to --task node, graph, not {self.task}")
        if (self.model == "lightgcn") != (self.task == "recommend"):
            raise ValueError(f"--task recommend and --model lightgcn go together, not {self.task} and {self.model}")
        for name in ("residual", "norm", "dropout", "features", "normalize") if self.task == "recommend" else ():
            if getattr(self, name) not in (0, "none", "auto", "learned"):
                raise ValueError(f"{flag(name)} does not apply to --model lightgcn; --task link has the other models")
        if self.trend and self.task != "recommend":
            raise ValueError(f"--trend applies to --task recommend, not {self.task}")
        if self.two_way and self.directed:
            raise ValueError("--two-way passes messages against the edges too, which --directed forbids")
        if self.heads:
            self._require("hidden", self.hidden % self.heads == 0, f"a multiple of --heads ({self.heads})")
        if self.aggr and self.model != "sage":
            self._require("aggr", len(self.aggr) == 1, f"a single aggregator for --model {self.model}")
        if self.fanout is not None:
            self._require("fanout", len(self.fanout) == self.layers, f"one number, or one per layer ({self.layers})")


def _require(name: str, value: object, holds: bool, demand: str) -> None:
    if not holds:
        raise ValueError(f"{flag(name)} must be {demand}, not {spell(value)}")


def check_each(options: Mapping[str, Any]) -> None:
    """The checks that need neither the data nor the other options."""
    for name, value in options.items():
        if value is None:
            continue
        require = partial(_require, name, value)
        if name in _CHOICES:
            choice = _metric_name(value) if name == "metric" else value
            require(choice in _CHOICES[name], f"one of {', '.join(_CHOICES[name])}")
        elif name in _SMALLEST:
            require(isinstance(value, int) and value >= _SMALLEST[name], f"a whole number, {_SMALLEST[name]} or more")
        elif name in ("dropout", "attention_dropout"):
            require(0 <= value < 1, "at least 0 and below 1")
        elif name == "lr":
            require(0 < value < math.inf, "above 0")
        elif name == "weight_decay":
            require(0 <= value < math.inf, "0 or more")
        elif name == "aggr":
            require(set() < set(value) <= set(_AGGREGATORS), f"among {', '.join(_AGGREGATORS)}")
        elif name == "fanout":
            require(all(count > 0 or count == -1 for count in value), "above 0, or -1 for all")
        elif name == "split":
            is_partition = len(value) == 3 and all(0 < share < math.inf for share in value)
            require(is_partition, "three shares above 0, as in 80,10,10")


def _metric_name(text: object) -> str:
    name = re.sub("[- ]", "_", str(text).lower())
    return _METRIC_SPELLINGS.get(name, name)


def resolve(options: Mapping[str, Any], *, is_table: bool = False) -> Settings:
    """Completes `options`, which name the task, with the defaults for that task and model, and for labelled tables."""
    if unknown := sorted(set(options) - {field.name for field in fields(Settings)}):
        raise ValueError(f"unknown training option: {', '.join(unknown)}")
    chosen: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in options.items()}
    if chosen.get("metric") is not None:
        chosen["metric"] = _metric_name(chosen["metric"])
    for name in ("aggr", "fanout"):
        if isinstance(chosen.get(name), str | int):
            chosen[name] = (chosen[name],)

    task = chosen["task"]
    defaults = {"weight_decay": 0.0, "epochs": 100, **_RECIPES[task]} if task in _RECIPES else {}
    if task == "node" and (is_table or chosen.get("aggregates")):
        defaults |= _AGGREGATES_RECIPE if chosen.get("aggregates") else _TABLE_RECIPE
    model = (defaults | chosen).get("model", Settings.model)
    if model in ATTENTION_MODELS:
        defaults |= {"heads": 4, "attention_dropout": 0.0}
    if model in _DEFAULT_AGGREGATOR:
        defaults["aggr"] = (_DEFAULT_AGGREGATOR[model],)
    if task == "node" and (chosen.get("batch_size") is not None or chosen.get("fanout") is not None):
        defaults |= {"batch_size": 1024, "fanout": (10,), "epochs": 50}
    if len(chosen.get("fanout") or ()) > 1:
        defaults["layers"] = len(chosen["fanout"])

    chosen = defaults | chosen
    if len(chosen.get("fanout") or ()) == 1:
        chosen["fanout"] *= chosen.get("layers", Settings.layers)
    return Settings(**chosen)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spell(value: object) -> str:
    """A value as it is typed on the command line."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
