"""The task of ranking items for users, in a bipartite graph."""

from collections.abc import Callable, Iterator
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from fusedgnn.training.features import Fitted, data_name
from fusedgnn.training.metrics import Scores, finite, led_by, recall_and_ndcg
from fusedgnn.training.models import LightGCN
from fusedgnn.training.placement import Placement
from fusedgnn.training.ranking import top_unseen
from fusedgnn.training.settings import Settings
from fusedgnn.training.splits import PairSet, split_pairs

_VALIDATION_USERS = 2000  # ranking all items for all users after each epoch would cost far more than training
_REDRAWS = 3
_PENALTY = 1e-4  # on the squared embeddings of a batch, as in LightGCN's paper


def users_and_items(data: Data) -> tuple[Tensor, Tensor]:
    if "node_type" not in data:
        raise ValueError(
            f"LightGCN needs users and items, and {data_name(data)} has one kind of node: pass --bipartite"
        )
    if (alike := data.node_type[data.edge_index].bool().diff(dim=0).logical_not().nonzero()).numel():
        raise ValueError(f"edge {int(alike[0, 1])} joins two nodes of one node_type, so the graph is not bipartite")
    return (data.node_type == 0).nonzero().flatten(), (data.node_type != 0).nonzero().flatten()


def user_first(pairs: Tensor, data: Data) -> Tensor:
    return pairs.where(data.node_type[pairs[:, :1]] == 0, pairs.flip(1))


class RecommendTask:
    """Trains with the BPR loss, and ranks all the items that a user has not met. No edge helps to find itself."""

    own_split = False

    def __init__(self, place: Placement, settings: Settings, layers: ModuleType) -> None:
        if place.ranks > 1:
            raise ValueError("--model lightgcn cannot serve shards: train on the whole data in one process instead")
        data, self.place, self.settings = place.data, place, settings
        self.fitted: Fitted = {"features": "learned"}
        self._items = users_and_items(data)[1]
        parts = split_pairs(PairSet(data.edge_index.T.long(), data.num_nodes).pairs(), data, settings)
        self.parts = {part: user_first(pairs, data) for part, pairs in parts.items()}
        self._known = PairSet(self.parts["train"], data.num_nodes)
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
        self.graph = place.model_input(LightGCN.graph_of(self.parts["train"], data.num_nodes))

    def losses(self) -> Iterator[tuple[Tensor, int]]:
        training = self.parts["train"]
        for pairs in training[torch.randperm(len(training))].split(self.settings.batch_size or len(training)):
            ids = torch.cat([pairs.T.flatten(), self._unmet_items(pairs[:, 0])]).to(self.place.device)
            users, liked, others = self.model(self.graph).index_select(0, ids).chunk(3)
            penalty = self.model.embedding.index_select(0, ids).square().sum() / (2 * len(pairs))
            yield F.softplus((users * (others - liked)).sum(1)).mean() + _PENALTY * penalty, len(pairs)

    def _unmet_items(self, users: Tensor) -> Tensor:
        """A few redraws suffice, and still end for a user who has met every item."""
        items, pending = torch.empty_like(users), torch.arange(len(users))
        for _ in range(1 + _REDRAWS):
            items[pending] = self._items[torch.randint(len(self._items), pending.shape)]
            pending = pending[self._known.contains(torch.stack([users[pending], items[pending]], 1))]
        return items

    def score(self, part: str) -> Scores:
        graph = self.graph
        if part == "test":
            graph = self.place.model_input(LightGCN.graph_of(self._seen[part], graph.num_nodes))
        vectors = finite(self.model(graph))
        items = vectors[self._items]
        return self._judge(part, lambda users: self.model.score_all(vectors[users], items))

    def baselines(self) -> dict[str, Scores]:
        counts = self._seen["test"][:, 1].bincount(minlength=self.place.data.num_nodes)[self._items].float()
        return {"popularity": self._judge("test", lambda users: counts.repeat(len(users), 1))}

    def _judge(self, part: str, score: Callable[[Tensor], Tensor]) -> Scores:
        users, wanted, count = self._judged[part], self.parts[part], self.place.data.num_nodes
        top = self.settings.top or len(self._items)
        _, best = top_unseen(score, users, self._items, self._seen[part], top)
        is_hit = PairSet(wanted, count).contains(torch.stack([users[:, None].expand_as(best), best], -1))
        recall, ndcg = recall_and_ndcg(is_hit, wanted[:, 0].bincount(minlength=count)[users])
        first = "recall" if self.settings.metric == "recall" else "ndcg"
        return led_by(f"{first}@{top}", {f"ndcg@{top}": ndcg, f"recall@{top}": recall})
