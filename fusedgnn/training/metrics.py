"""Scores of predictions, and OGB's evaluators for OGB's own splits."""

import csv
import sys
from importlib import import_module
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

Scores = dict[str, float]
"""Metrics by name. The first chooses the best epoch; the others break its ties."""

_OGB_PACKAGES = {
    "node": ("ogbn-", "nodeproppred"),
    "graph": ("ogbg-", "graphproppred"),
    "link": ("ogbl-", "linkproppred"),
}
_OUR_NAMES = {"acc": "accuracy", "rocauc": "auc", "mrr_list": "mrr"}


def merit(scores: Scores) -> tuple[float, ...]:
    """A key under which better scores compare greater."""
    return tuple(-value if name in ("rmse", "loss") else value for name, value in scores.items())


def finite(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise ValueError("training diverged (the model's output is not finite): lower --lr or add --norm layer")
    return output


def auc(positive: Tensor, negative: Tensor) -> float:
    """The area under the ROC curve: how often a positive outscores a negative, a tie counting half."""
    ordered, positive = negative.flatten().sort().values, positive.contiguous()
    beaten = torch.searchsorted(ordered, positive) + torch.searchsorted(ordered, positive, right=True)
    return int(beaten.sum()) / (2 * len(positive) * len(ordered))


def average_precision(positive: Tensor, negative: Tensor) -> float:
    """The mean, over the positives, of the share of positives among all that score at least as high."""
    positive, negative = positive.flatten().sort().values, negative.flatten().sort().values
    right, wrong = (len(scores) - torch.searchsorted(scores, positive) for scores in (positive, negative))
    return float((right.double() / (right + wrong)).mean())


def macro_f1(truth: Tensor, predicted: Tensor, classes: int) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    right, claimed, actual = (ids.bincount(minlength=classes) for ids in (truth[predicted == truth], predicted, truth))
    return float((2 * right.double() / (claimed + actual)).nanmean())


def recall_and_ndcg(is_hit: Tensor, wanted: Tensor) -> tuple[float, float]:
    """Means over users, each with a row of `is_hit` for its top list, and `wanted` held-out items."""
    gains = 1 / torch.arange(2, is_hit.shape[1] + 2, dtype=torch.float64).log2()
    ideal = gains.cumsum(0)[wanted.clamp(max=len(gains)) - 1]
    return float((is_hit.sum(1).double() / wanted).mean()), float((is_hit.double() @ gains / ideal).mean())


def led_by(metric: str, scores: Scores) -> Scores:
    return {metric: scores[metric]} | scores


def hits(positive: Tensor, negative: Tensor, k: int) -> float:
    """The share of positives that outscore all but k - 1 of the negatives."""
    if negative.numel() < k:
        return 1.0
    return float((positive > negative.flatten().topk(k).values[-1]).double().mean())


class OgbEvaluator:
    """The official evaluator of one OGB data set."""

    def __init__(self, name: str, package: str) -> None:
        self.name = name
        self._evaluator = import_module(package).Evaluator(name)
        self.metric: str = _OUR_NAMES.get(self._evaluator.eval_metric, self._evaluator.eval_metric)

    def check(self, metric: str | None) -> None:
        if metric not in (None, "auto", self.metric):
            raise ValueError(f"{self.name} is scored by {self.metric} on its own split; --metric needs a --split")

    def __call__(self, **arrays: Tensor) -> Scores:
        try:
            results: dict[str, Any] = self._evaluator.eval(arrays)
        except RuntimeError as error:
            raise ValueError(f"OGB's evaluator for {self.name} refuses this data: {error}") from error
        by_our_name = {_OUR_NAMES.get(name, name): value for name, value in results.items()}
        return {self.metric: float(torch.as_tensor(by_our_name[self.metric], dtype=torch.float64).mean())}


def find_ogb_evaluator(data_name: str, task: str) -> OgbEvaluator | None:
    """The evaluator for the data of this name, or None if OGB does not know it."""
    name = data_name.replace("_", "-")
    prefix, package = _OGB_PACKAGES[task]
    if not name.startswith(prefix):
        return None
    _import_ogb_offline(name)
    with files("ogb").joinpath(package).joinpath("master.csv").open() as table:
        known = {column.lower(): column for column in next(csv.reader(table))}
    return OgbEvaluator(known[name.lower()], f"ogb.{package}") if name.lower() in known else None


def _import_ogb_offline(data_name: str) -> None:
    """On import, ogb starts a thread that asks the network for its newest version, unless `outdated` is missing."""
    hidden = sys.modules.get("outdated")
    sys.modules["outdated"] = None  # type: ignore[assignment]
    try:
        import_module("ogb")
    except ImportError as error:
        raise ImportError(
            f"{data_name} is scored by OGB's evaluator: pip install '.[ogb]' in fusedgnn's clone"
        ) from error
    finally:
        del sys.modules["outdated"]
        if hidden is not None:
            sys.modules["outdated"] = hidden
