"""The task of ranking items for users, in a bipartite graph."""

from collections.abc import Callable, Iterator
from itertools import product
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from fusedgnn.training.baselines import item_knn
from fusedgnn.training.features import Fitted, data_name
from fusedgnn.training.metrics import Scores, finite, led_by, merit, recall_and_ndcg
from fusedgnn.training.models import LightGCN
from fusedgnn.training.placement import Placement
from fusedgnn.training.ranking import top_unseen
from fusedgnn.training.settings import Settings
from fusedgnn.training.splits import PairSet, first_times, source_first, split_pairs

_VALIDATION_USERS = 2000  # ranking all items for all users after each epoch would cost far more than training
_REDRAWS = 3
_PENALTY = 1e-4  # on the squared embeddings of a batch, as in LightGCN's paper
# For --trend. Spans of time are shares of the known edges.
_NEARBY = 0.03
_HALF_LIVES, _TREND_WEIGHTS = (0.02, 0.2), (1.0, 2.5, 6.0)


def users_and_items(data: Data) -> tuple[Tensor, Tensor]:
    if "node_type" not in data:
        raise ValueError(
            f"LightGCN needs users and items, and {data_name(data)} has one kind of node: pass --bipartite"
        )
    if (alike := data.node_type[data.edge_index].bool().diff(dim=0).logical_not().nonzero()).numel():
        raise ValueError(f"edge {int(alike[0, 1])} joins two nodes of one node_type, so the graph is not bipartite")
    return (data.node_type == 0).nonzero().flatten(), (data.node_type != 0).nonzero().flatten()


def recent_popularity(pairs: Tensor, times: Tensor, num_nodes: int, half_life: float) -> Tensor:
    """The logarithm of each item's edges, an edge counting half once the share `half_life` of all has followed it."""
    later = 1 - torch.searchsorted(times.sort().values, times, right=True) / len(times)
    return torch.full((num_nodes,), 0.1).index_add(0, pairs[:, 1], 0.5 ** (later / half_life)).log()


class RecommendTask:
    """Trains with the BPR loss, and ranks all the items that a user has not met. No edge helps to find itself.

    With `trend`, negatives are what others chose at about the same time, so embeddings learn only how a user differs
    from the fashion of the day. Scores then add the items' recent popularity, by a weight that validation chooses.
    """

    own_split = False

    def __init__(self, place: Placement, settings: Settings, layers: ModuleType) -> None:
        if place.ranks > 1:
            raise ValueError("--model lightgcn cannot serve shards: train on the whole data in one process instead")
        data, self.place, self.settings = place.data, place, settings
        self.fitted: Fitted = {"features": "learned"}
        users, self._items = users_and_items(data)
        parts = split_pairs(PairSet(data.edge_index.T.long(), data.num_nodes).pairs(), data, settings)
        self.parts = {part: source_first(pairs, users) for part, pairs in parts.items()}
        self._all = torch.cat(list(self.parts.values()))
        self._times = first_times(self._all, data) if settings.split_by == "time" else torch.zeros(len(self._all))
        # What is known when each part is judged. As in `recommend`, only users with an edge by then get a list.
        self._seen = {"valid": self.parts["train"], "test": torch.cat([self.parts["train"], self.parts["valid"]])}
        self._judged = {}
        for part, seen in self._seen.items():
            users = self.parts[part][:, 0].unique()
            users = users[torch.isin(users, seen[:, 0])]
            if not len(users):
                raise ValueError(f"no user of the {part} part has an earlier edge, so there is nobody to recommend for")
            self._judged[part] = users[torch.randperm(len(users))[:_VALIDATION_USERS]] if part == "valid" else users
        self.model = place.model(LightGCN(layers, settings, data.num_nodes))
        self._learn_from(len(self.parts["train"]))

    def _learn_from(self, count: int) -> None:
        pairs, nodes = self._all[:count], self.place.data.num_nodes
        self._known, self.graph = PairSet(pairs, nodes), self.place.model_input(LightGCN.graph_of(pairs, nodes))
        if self.settings.trend:  # In order of time, with ties shuffled.
            order = torch.randperm(count)
            pairs = pairs[order[self._times[order].argsort(stable=True)]]
        self._training = pairs

    def learn_from_all_edges(self) -> None:
        self._learn_from(len(self._all))

    def scored(self) -> dict[str, Any]:
        held_out = len(self.parts["test"][:, 0].unique())
        return {"what": "users", **{part: len(users) for part, users in self._judged.items()}, "held_out": held_out}

    def losses(self) -> Iterator[tuple[Tensor, int]]:
        for places in torch.randperm(len(self._training)).split(self.settings.batch_size or len(self._training)):
            pairs = self._training[places]
            ids = torch.cat([pairs.T.flatten(), self._unmet_items(pairs[:, 0], places)]).to(self.place.device)
            users, liked, others = self.model(self.graph).index_select(0, ids).chunk(3)
            penalty = self.model.embedding.index_select(0, ids).square().sum() / (2 * len(pairs))
            yield F.softplus((users * (others - liked)).sum(1)).mean() + _PENALTY * penalty, len(pairs)

    def _unmet_items(self, users: Tensor, places: Tensor) -> Tensor:
        """A few redraws suffice, and still end for a user who has met every item."""
        items, pending = torch.empty_like(users), torch.arange(len(users))
        for _ in range(1 + _REDRAWS):
            if self.settings.trend:
                last = len(self._training) - 1
                nearby = places[pending] + (torch.randn(len(pending)) * max(_NEARBY * last, 50)).long()
                items[pending] = self._training[(last - (last - nearby.abs()).abs()).clamp(min=0), 1]
            else:
                items[pending] = self._items[torch.randint(len(self._items), pending.shape)]
            pending = pending[self._known.contains(torch.stack([users[pending], items[pending]], 1))]
        return items

    def score(self, part: str) -> Scores:
        graph = self.graph
        if part == "test":
            graph = self.place.model_input(LightGCN.graph_of(self._seen[part], graph.num_nodes))
        vectors = finite(self.model(graph))
        items = vectors[self._items]
        if not self.settings.trend:
            return self._judge(part, lambda users: self.model.score_all(vectors[users], items))

        def judge(half_life: float, weight: float) -> Scores:
            bias = weight * self._recent(part, half_life).to(items.device)
            return self._judge(part, lambda users: self.model.score_all(vectors[users], items) + bias)

        choices = product(_HALF_LIVES, _TREND_WEIGHTS) if part == "valid" else [self.fitted["trend"]]
        self.fitted["trend"], scores = max(((c, judge(*c)) for c in choices), key=lambda found: merit(found[1]))
        return scores

    def _recent(self, part: str, half_life: float) -> Tensor:
        seen = self._seen[part]
        return recent_popularity(seen, self._times[: len(seen)], self.place.data.num_nodes, half_life)[self._items]

    def baselines(self, trained: bool) -> dict[str, Scores]:
        def same_for_all(part: str, scores: Tensor) -> Scores:
            return self._judge(part, lambda users: scores.repeat(len(users), 1))

        seen, count = self._seen["test"], self.place.data.num_nodes
        found = {"popularity": same_for_all("test", seen[:, 1].bincount(minlength=count)[self._items].float())}
        if self.settings.split_by == "time":
            best = max(_HALF_LIVES, key=lambda each: merit(same_for_all("valid", self._recent("valid", each))))
            found["recent popularity"] = same_for_all("test", self._recent("test", best))
        if trained:
            found["item-kNN"] = self._judge("test", item_knn(seen, self._items, count))
        return found

    def _judge(self, part: str, score: Callable[[Tensor], Tensor]) -> Scores:
        users, wanted, count = self._judged[part], self.parts[part], self.place.data.num_nodes
        top = self.settings.top or len(self._items)
        _, best = top_unseen(score, users, self._items, self._seen[part], top)
        is_hit = PairSet(wanted, count).contains(torch.stack([users[:, None].expand_as(best), best], -1))
        recall, ndcg = recall_and_ndcg(is_hit, wanted[:, 0].bincount(minlength=count)[users])
        first = "recall" if self.settings.metric == "recall" else "ndcg"
        return led_by(f"{first}@{top}", {f"ndcg@{top}": ndcg, f"recall@{top}": recall})
