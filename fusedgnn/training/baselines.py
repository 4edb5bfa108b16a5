"""The methods that an analyst would try before a graph network."""

from collections.abc import Callable
from copy import copy

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from fusedgnn.training.labels import Labels
from fusedgnn.training.metrics import Scores, merit
from fusedgnn.training.ranking import top_unseen

_TREES: tuple[dict[str, float], ...] = (
    {},
    {"max_depth": 4, "learning_rate": 0.05, "l2_regularization": 1.0, "min_samples_leaf": 5},
)
_NEAREST_ITEMS = 100


def boosting_scores(known: np.ndarray, x: np.ndarray, labels: Labels, parts: dict[str, Tensor]) -> Scores:
    """The test scores of scikit-learn's gradient boosting, with the trees that do best on the validation part.

    It learns from the rows in `known`, which are those of `x` as they were at the time of training.
    """
    results, training = [], parts["train"]
    for options in _TREES:
        output, judge = _boosted(known, x, labels, training, options), copy(labels)
        judge.set_threshold(output[parts["valid"]], parts["valid"])
        results.append([judge.score(output[parts[part]], parts[part]) for part in ("valid", "test")])
    return max(results, key=lambda scores: merit(scores[0]))[1]


def _boosted(known: np.ndarray, x: np.ndarray, labels: Labels, training: Tensor, options: dict[str, float]) -> Tensor:
    """Outputs for all nodes, in the form of a network's."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    options = options | {"early_stopping": False, "random_state": 0}
    output = torch.zeros(len(x), labels.num_outputs)
    for column, truth in enumerate(labels.values[training].reshape(len(training), -1).T):
        rows, truth = known[training[~truth.isnan()].numpy()], truth[~truth.isnan()]
        if labels.kind == "regression" and len(truth):
            found = HistGradientBoostingRegressor(**options).fit(rows, truth.numpy()).predict(x)
            output[:, column] = (torch.from_numpy(found) - labels.centre[column]) / labels.spread[column]
        elif len(truth.unique()) > 1:
            chances = HistGradientBoostingClassifier(**options).fit(rows, truth.numpy()).predict_proba(x)
            logs = torch.from_numpy(chances).clamp(min=1e-30).log().float()
            if labels.kind == "classes":
                return output.fill_(-torch.finfo().max / 2).index_copy_(1, truth.unique(), logs)
            output[:, column] = logs[:, 1] - logs[:, 0]
    return output


def item_knn(pairs: Tensor, items: Tensor, num_nodes: int) -> Callable[[Tensor], Tensor]:
    """Scores [users, items]: each of a user's items adds its cosine similarity to each of its nearest items."""
    users, columns = pairs[:, 0].numpy(), torch.searchsorted(items, pairs[:, 1].contiguous()).numpy()
    met = csr_array((np.ones(len(pairs), np.float32), (users, columns)), shape=(num_nodes, len(items)))
    unit = met.multiply(1 / np.sqrt(met.sum(0).clip(min=1))).tocsr()
    by_item, places = unit.T.tocsr(), torch.arange(len(items))
    cosines, nearest = top_unseen(
        lambda some: torch.from_numpy((by_item[some.numpy()] @ unit).toarray()),
        *(places, places, places[:, None].expand(-1, 2), _NEAREST_ITEMS),
    )
    kept = cosines > 0
    entries = cosines[kept].numpy(), (kept.nonzero()[:, 0].numpy(), nearest[kept].numpy())
    similar = csr_array(entries, shape=(len(items), len(items)))
    return lambda some: torch.from_numpy((met[some.numpy()] @ similar).toarray())
