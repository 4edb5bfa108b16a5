"""What decides the result of a training run: the options, their defaults for each task, and their checks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

ATTENTION_MODELS = ("gat", "gatv2", "transformer")
_AGGREGATORS = ("sum", "mean", "max", "min")
_DEFAULT_AGGREGATOR = {"sage": "mean", "graphconv": "sum", "gin": "sum"}
_CHOICES = {
    "task": ("node", "graph", "link"),
    "model": ("gcn", "sage", "graphconv", "gin", *ATTENTION_MODELS),
    "norm": ("none", "batch", "layer"),
    "pool": ("sum", "mean", "max"),
    "features": ("auto", "data", "structure", "random", "learned"),
    "normalize": ("auto", "rows", "columns", "none"),
}
_SMALLEST = {"hidden": 1, "layers": 1, "heads": 1, "epochs": 1, "runs": 1, "batch_size": 1, "patience": 1, "seed": 0}
# The fields' own defaults are the recipe for node tasks; these are the other tasks' departures from it.
_RECIPES: dict[str, dict[str, Any]] = {
    "graph": {"layers": 3, "norm": "batch", "pool": "mean", "dropout": 0.0, "lr": 0.005, "batch_size": 32},
    "link": {"norm": "batch", "dropout": 0.3, "batch_size": 65536},
}


@dataclass(frozen=True)
class Settings:
    """None stands for an option that does not apply, or that is off. docs/training.md describes each."""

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

    def __post_init__(self) -> None:
        self._check_each()
        self._check_together()

    def _require(self, name: str, holds: bool, demand: str) -> None:
        if not holds:
            raise ValueError(f"{flag(name)} must be {demand}, not {spell(getattr(self, name))}")

    def _check_each(self) -> None:
        for name, value in vars(self).items():
            if value is None:
                continue
            if name in _CHOICES:
                self._require(name, value in _CHOICES[name], f"one of {', '.join(_CHOICES[name])}")
            elif name in _SMALLEST:
                least = _SMALLEST[name]
                self._require(name, isinstance(value, int) and value >= least, f"a whole number, {least} or more")
            elif name.endswith("dropout"):
                self._require(name, 0 <= value < 1, "at least 0 and below 1")
        self._require("lr", 0 < self.lr < math.inf, "above 0")
        self._require("weight_decay", 0 <= self.weight_decay < math.inf, "0 or more")
        if self.aggr is not None:
            self._require("aggr", set() < set(self.aggr) <= set(_AGGREGATORS), f"among {', '.join(_AGGREGATORS)}")
        if self.fanout is not None:
            self._require("fanout", all(count > 0 or count == -1 for count in self.fanout), "above 0, or -1 for all")
        if self.split is not None:
            is_partition = len(self.split) == 3 and all(0 < share < math.inf for share in self.split)
            self._require("split", is_partition, "three shares above 0, as in 80,10,10")

    def _check_together(self) -> None:
        scopes = {
            "heads": ("model", ATTENTION_MODELS),
            "attention_dropout": ("model", ATTENTION_MODELS),
            "aggr": ("model", tuple(_DEFAULT_AGGREGATOR)),
            "pool": ("task", ("graph",)),
            "fanout": ("task", ("node",)),
            "directed": ("task", ("node", "graph")),
        }
        for name, (owner, scope) in scopes.items():
            if getattr(self, name) and getattr(self, owner) not in scope:
                raise ValueError(
                    f"{flag(name)} applies to {flag(owner)} {', '.join(scope)}, not {getattr(self, owner)}"
                )
        if self.heads:
            self._require("hidden", self.hidden % self.heads == 0, f"a multiple of --heads ({self.heads})")
        if self.aggr and self.model != "sage":
            self._require("aggr", len(self.aggr) == 1, f"a single aggregator for --model {self.model}")
        if self.fanout is not None:
            self._require("fanout", len(self.fanout) == self.layers, f"one number, or one per layer ({self.layers})")


def resolve(options: Mapping[str, Any]) -> Settings:
    """Completes `options`, which name the task, with the defaults for that task and model."""
    if unknown := sorted(set(options) - {field.name for field in fields(Settings)}):
        raise ValueError(f"unknown training option: {', '.join(unknown)}")
    chosen: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in options.items()}
    for name in ("aggr", "fanout"):
        if isinstance(chosen.get(name), str | int):
            chosen[name] = (chosen[name],)

    task, model = chosen["task"], chosen.get("model", Settings.model)
    defaults = {"weight_decay": 0.0, "epochs": 100, **_RECIPES[task]} if task in _RECIPES else {}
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
