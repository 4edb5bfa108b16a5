"""What a tensor of labels asks for: classes, several yes-or-no answers, or numbers; with the loss and the score."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedgnn.training.features import is_off_scale
from fusedgnn.training.metrics import OgbEvaluator, Scores, auc, average_precision, led_by, macro_f1
from fusedgnn.training.settings import Settings

_KIND_FOR_METRIC = {"accuracy": "classes", "auc": "binary", "ap": "binary", "rmse": "regression"}
# The first is the usual one.
_METRICS_FOR_KIND = {"classes": ("accuracy", "macro_f1", "auc", "ap"), "binary": ("auc", "ap"), "regression": ("rmse",)}
_KIND_IN_WORDS = {"classes": "classes", "binary": "columns of 0 and 1", "regression": "numbers"}
_RARE = 1 / 4  # of an even share
_AREAS = {"auc": auc, "ap": average_precision}


class Labels:
    """The labels of nodes or graphs. NaN, or a negative class, marks a missing one."""

    def __init__(self, y: Tensor | None, count: int, what: str, evaluator: OgbEvaluator | None) -> None:
        if y is None or y.dim() not in (1, 2) or len(y) != count or y.numel() == 0:
            found = "none" if y is None else f"labels of shape {list(y.shape)}"
            raise ValueError(f"this task needs a label for each of the {count} {what}, and the data has {found}")
        if y.isinf().any():
            raise ValueError("the labels hold infinity")
        y = y.reshape(count, -1)
        if evaluator and evaluator.metric not in _KIND_FOR_METRIC:
            raise ValueError(f"{evaluator.name} is scored by {evaluator.metric}, for which there is no model here")
        self._evaluator = evaluator
        self.kind = _KIND_FOR_METRIC[evaluator.metric] if evaluator else _infer_kind(y)
        self.metric = _METRICS_FOR_KIND[self.kind][0]
        self.classes: list[int] = []
        self.has_rare_class = False
        self.weights: Tensor | None = None  # of each class, or of each column's positives
        # An output means `output * spread + centre`. For two weighted classes, the centre sets the threshold.
        self.centre, self.spread = torch.zeros(y.shape[1]), torch.ones(y.shape[1])

        if self.kind == "classes":
            if y.shape[1] != 1:
                raise ValueError(f"classes must come in one column, not {y.shape[1]}")
            self.present = y[:, 0] >= 0
            # Classes are numbered afresh, so that sparse ids such as years do not widen the model.
            names, numbers = y[self.present, 0].unique(return_inverse=True)
            self.values = torch.full((count,), -1).masked_scatter(self.present, numbers)
            self.num_outputs, self.classes = len(names), names.long().tolist()
        else:
            self.values = y.float()
            self.present = ~self.values.isnan().all(1)
            self.num_outputs = y.shape[1]

    def suit(self, parts: dict[str, Tensor], settings: Settings) -> None:
        """Chooses the metric, the weights and the scale that suit the training items."""
        values, is_free = self.values[parts["train"]], self._evaluator is None
        is_weighted = settings.class_weights == "balanced"
        if self.kind == "classes":
            self._counts = counts = values.bincount(minlength=self.num_outputs)
            self._rarer = int(counts[-1] <= counts[0])
            even = len(values) / int((counts > 0).sum())
            is_pair = self.num_outputs == 2
            self.has_rare_class = is_free and int((counts if is_pair else counts[counts > 0]).min()) < _RARE * even
            if is_weighted or (self.has_rare_class and settings.class_weights == "auto"):
                self.weights = even / counts.where(counts > 0, even)
            lacking = [part for part, items in parts.items() if is_pair and len(self.values[items].unique()) < 2]
            if self.has_rare_class and lacking:
                raise ValueError(
                    f"only one of the two classes occurs in the {' and '.join(lacking)} part, so no score can show "
                    "whether the other is found: pass --split-by random or another --split, or label more examples"
                )
            if self.has_rare_class and settings.metric == "auto":
                self.metric = "ap" if is_pair else "macro_f1"
        elif self.kind == "binary" and is_weighted:
            self.weights = (values == 0).sum(0).clamp(min=1) / (values == 1).sum(0).clamp(min=1)
        elif is_weighted:
            raise ValueError("--class-weights needs classes, and these labels are numbers")
        elif self.kind == "regression" and settings.rescale and is_free:
            centre = values.nanmean(0).nan_to_num()
            spread = (values - centre).square().nanmean(0).sqrt().nan_to_num()
            if is_off_scale(spread, centre):
                self.centre, self.spread = centre, spread.where(spread > 0, 1.0)
        if settings.metric not in (None, "auto"):
            if self._evaluator:
                self._evaluator.check(settings.metric)
            elif settings.metric not in (known := _METRICS_FOR_KIND[self.kind]):
                raise ValueError(
                    f"--metric {settings.metric} does not suit labels that are {_KIND_IN_WORDS[self.kind]}: choose "
                    f"{' or '.join(known)}, or say what they are with kind= after their table's path"
                )
            self.metric = str(settings.metric)

    def loss(self, output: Tensor, items: Tensor, batch: Tensor | None = None) -> Tensor:
        """The mean over the items, or their share of the mean over a larger `batch`."""
        truth, batch = self.values[items], items if batch is None else batch
        weights = None if self.weights is None else self.weights.to(output.device)
        if self.kind == "classes":
            return F.cross_entropy(output, truth.to(output.device), weights, reduction="sum") / len(batch)
        truth = ((truth - self.centre) / self.spread).to(output.device)
        known, count = ~truth.isnan(), int((~self.values[batch].isnan()).sum())
        if self.kind == "regression":
            return F.mse_loss(output[known], truth[known], reduction="sum") / count
        weights = None if weights is None else weights.expand_as(truth)[known]
        total = F.binary_cross_entropy_with_logits(output[known], truth[known], pos_weight=weights, reduction="sum")
        return total / count

    def set_threshold(self, output: Tensor, items: Tensor) -> None:
        """Weights make a model raise many false alarms, so cut where the rarer of two classes has its best F2.

        F1's best cut among a few validation examples often misses most of the others; F2 leans towards finding them.
        """
        if self.kind != "classes" or self.num_outputs != 2 or self.weights is None:
            return
        margins, order = (output[:, self._rarer] - output[:, 1 - self._rarer]).sort(descending=True)
        found = (self.values[items[order]] == self._rarer).cumsum(0)
        f2 = (5 * found / (torch.arange(1, len(found) + 1) + 4 * found[-1]))[:-1] * (margins[:-1] > margins[1:])
        self.centre = torch.zeros(2)
        if f2.any():
            cut = int(f2.argmax())
            self.centre[self._rarer] = -margins[cut : cut + 2].mean()

    def calibration(self, output: Tensor, items: Tensor) -> list[Tensor] | None:
        """With class weights, a scale and shifts that turn outputs into log-odds: Platt's scaling on held-out items.

        Where the items say little, a prior keeps them near the exact inverse of the weights.
        """
        if self.weights is None:
            return None
        output, truth, usual = output.double(), self.values[items], -self.weights.double().log()
        change = torch.zeros(1 + self.num_outputs, dtype=torch.float64, requires_grad=True)
        optimiser = torch.optim.LBFGS([change], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            odds, known = change[0].exp() * (output + usual) + change[1:], ~truth.isnan()
            if self.kind == "classes":
                total = F.cross_entropy(odds, truth, reduction="sum")
            else:
                total = F.binary_cross_entropy_with_logits(odds[known], truth[known].double(), reduction="sum")
            (value := (total + change.square().sum() / 2) / len(items)).backward()
            return value.detach()

        optimiser.step(loss)
        scale, shifts = change.detach()[0].exp(), change.detach()[1:]
        return [scale, scale * usual + shifts]

    def score(self, output: Tensor, items: Tensor) -> Scores:
        truth = self.values[items].reshape(len(items), -1)
        if self._evaluator:
            prediction = output.argmax(1, keepdim=True) if self.kind == "classes" else output
            return self._evaluator(y_true=truth, y_pred=prediction)
        if self.kind == "regression":
            errors = output * self.spread + self.centre - truth
            return {"rmse": float(errors.square().nanmean(0).sqrt().nanmean())}
        if self.kind == "binary":
            return {self.metric: _mean_area(self.metric, output, truth)}
        return self._score_classes(output + self.centre, truth[:, 0])

    def _score_classes(self, output: Tensor, truth: Tensor) -> Scores:
        predicted, scores = output.argmax(1), {}
        if self.metric in _AREAS:
            # Of two classes the rarer is the one to find; of more, each is set against the rest.
            sought = torch.arange(self.num_outputs)
            sought = sought[None, self._rarer] if self.num_outputs == 2 else sought
            ranking, answers = output.double().log_softmax(1)[:, sought], truth[:, None] == sought
            scores = {name: _mean_area(name, ranking, answers) for name in _AREAS}
            if self.num_outputs == 2:
                claimed = predicted == sought
                right = int((claimed & answers[:, 0]).sum())
                scores |= {"precision": right / max(int(claimed.sum()), 1), "recall": right / int(answers.sum())}
        if self.metric != "accuracy":
            scores["macro_f1"] = macro_f1(truth, predicted, self.num_outputs)
        return led_by(self.metric, scores | {"accuracy": float((predicted == truth).double().mean())})

    def constant_scores(self, training: Tensor, items: Tensor) -> dict[str, Scores]:
        """Of one answer for all items, under that answer's name."""
        if self.kind == "classes":
            name, output = "majority class", self._counts - self.centre
        else:
            name, output = "mean", (self.values[training].nanmean(0).nan_to_num() - self.centre) / self.spread
        return {name: self.score(output.repeat(len(items), 1), items)}


def _mean_area(metric: str, output: Tensor, truth: Tensor) -> float:
    columns = [(scores[answers == 1], scores[answers == 0]) for scores, answers in zip(output.T, truth.T, strict=True)]
    areas = [_AREAS[metric](positive, negative) for positive, negative in columns if len(positive) and len(negative)]
    if not areas:
        raise ValueError(
            f"{metric.upper()} needs a label that has both answers among the held-out items: "
            "change the split, or choose another --metric"
        )
    return sum(areas) / len(areas)


def _infer_kind(y: Tensor) -> str:
    is_binary = bool(((y == 0) | (y == 1) | y.isnan()).all())
    if y.shape[1] == 1 and not y.is_floating_point():
        return "classes"
    return "binary" if is_binary else "regression"
