"""What a tensor of labels asks for: classes, several yes-or-no answers, or numbers; with the loss and the score."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedgnn.training.metrics import OgbEvaluator, Scores, auc

_KIND_FOR_METRIC = {"accuracy": "classes", "auc": "binary", "ap": "binary", "rmse": "regression"}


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

        if self.kind == "classes":
            if y.shape[1] != 1:
                raise ValueError(f"classes must come in one column, not {y.shape[1]}")
            self.present = y[:, 0] >= 0
            # Classes are numbered afresh, so that sparse ids such as years do not widen the model.
            names, numbers = y[self.present, 0].unique(return_inverse=True)
            self.values = torch.full((count,), -1).masked_scatter(self.present, numbers)
            self.num_outputs = len(names)
        else:
            self.values = y.float()
            self.present = ~self.values.isnan().all(1)
            self.num_outputs = y.shape[1]

    def loss(self, output: Tensor, items: Tensor, batch: Tensor | None = None) -> Tensor:
        """The mean over the items, or their share of the mean over a larger `batch`."""
        truth, batch = self.values[items].to(output.device), items if batch is None else batch
        if self.kind == "classes":
            return F.cross_entropy(output, truth, reduction="sum") / len(batch)
        known, count = ~truth.isnan(), int((~self.values[batch].isnan()).sum())
        criterion = F.binary_cross_entropy_with_logits if self.kind == "binary" else F.mse_loss
        return criterion(output[known], truth[known], reduction="sum") / count

    def score(self, output: Tensor, items: Tensor) -> Scores:
        truth = self.values[items].reshape(len(items), -1)
        prediction = output.argmax(1, keepdim=True) if self.kind == "classes" else output
        if self._evaluator:
            return self._evaluator(y_true=truth, y_pred=prediction)
        if self.kind == "classes":
            return {"accuracy": float((prediction == truth).double().mean())}
        if self.kind == "regression":
            return {"rmse": float((prediction - truth).square().nanmean(0).sqrt().nanmean())}
        columns = [
            (scores[answers == 1], scores[answers == 0]) for scores, answers in zip(output.T, truth.T, strict=True)
        ]
        areas = [auc(positive, negative) for positive, negative in columns if len(positive) and len(negative)]
        if not areas:
            raise ValueError("AUC needs a label that has both answers among the held-out items")
        return {"auc": sum(areas) / len(areas)}


def _infer_kind(y: Tensor) -> str:
    is_binary = bool(((y == 0) | (y == 1) | y.isnan()).all())
    if y.shape[1] == 1 and not y.is_floating_point():
        return "classes"
    return "binary" if is_binary else "regression"
