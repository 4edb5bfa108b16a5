"""The tasks. Each splits its data, builds its model, yields the losses of one epoch and scores a part."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from fusedgnn.training.baselines import boosting_scores
from fusedgnn.training.features import RANDOM_WIDTH, Fitted, data_name, edge_data_of, prepare
from fusedgnn.training.labels import Labels
from fusedgnn.training.metrics import Scores, auc, average_precision, find_ogb_evaluator, finite, hits, led_by
from fusedgnn.training.models import GraphPredictor, LinkPredictor, NodeEncoder
from fusedgnn.training.placement import Placement
from fusedgnn.training.recommender import RecommendTask
from fusedgnn.training.settings import Settings
from fusedgnn.training.splits import (
    PARTS,
    CrossPairs,
    PairSet,
    first_times,
    has_masks,
    masked_split,
    own_horizons,
    part_horizons,
    random_split,
    sides_of,
    split_in_time,
    split_pairs,
    times_of,
)

_PAIRS_SCORED_AT_ONCE = 65536
_LASSO = 0.01  # without it, a few labels are memorised through the many inputs that say nothing


class Task(Protocol):
    """Every random choice, from the split on, follows torch's seed."""

    parts: dict[str, Tensor]
    own_split: bool
    fitted: Fitted
    graph: Data

    @property
    def model(self) -> nn.Module: ...

    def losses(self) -> Iterator[tuple[Tensor, int]]:
        """This process's share of the mean loss of each training batch, and the batch's size."""

    def score(self, part: str) -> Scores: ...

    def scored(self) -> dict[str, Any]:
        """What the scores are taken over, and how many of them in the validation and the test part."""

    def baselines(self, trained: bool) -> dict[str, Scores]:
        """The test scores of simpler methods, by name. Unless `trained`, only those that take no time."""


def make_task(place: Placement, settings: Settings, layers: ModuleType) -> Task:
    tasks: dict[str, Callable[..., Task]] = {"node": NodeTask, "graph": GraphTask, "link": LinkTask}
    return (tasks | {"recommend": RecommendTask})[settings.task](place, settings, layers)


class LabelledTask:
    """What node and graph tasks share; they differ in how they compute the outputs for a part."""

    def __init__(self, place: Placement, settings: Settings, count: int, shares: tuple[float, ...]) -> None:
        data, what = place.data, f"{settings.task}s"
        self.place, self.settings = place, settings
        self.own_split = settings.split is None and settings.split_by is None and has_masks(data)
        self.fitted: Fitted = {}
        evaluator = find_ogb_evaluator(data_name(data), settings.task) if self.own_split else None
        self.labels = Labels(data.y, count, what, evaluator)
        if self.own_split:
            classes = self.labels.values if self.labels.kind == "classes" else None
            self.parts = masked_split(data, self.labels.present, classes)
        elif settings.split_by == "time":
            items = self.labels.present.nonzero().flatten()
            self._times = times_of(data if "node_time" in data else place.whole(), "node_time")
            self.parts = split_in_time(items, self._times[items], settings.split or shares, f"labelled {what}")
        else:
            items = self.labels.present.nonzero().flatten()
            classes = self.labels.values[items] if self.labels.kind == "classes" else None
            self.parts = random_split(items, settings.split or shares, f"labelled {what}", classes)
        self.labels.suit(self.parts, settings)

    def scored(self) -> dict[str, Any]:
        return {"what": f"{self.settings.task}s"} | {part: len(self.parts[part]) for part in PARTS[1:]}

    def baselines(self, trained: bool) -> dict[str, Scores]:
        return self.labels.constant_scores(self.parts["train"], self.parts["test"])

    def _outputs(self, part: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each batch of the part: this process's outputs, the items that they belong to, and all of the batch's."""
        raise NotImplementedError

    def losses(self) -> Iterator[tuple[Tensor, int]]:
        for output, items, batch in self._outputs("train"):
            yield self.labels.loss(output, items, batch), len(batch)

    def score(self, part: str) -> Scores:
        outputs, own, _ = zip(*self._outputs(part), strict=True)
        output, items = (self.place.gather(torch.cat(each)).cpu() for each in (outputs, own))

        def judge() -> Scores:
            if part == "valid":
                self.validation = output, items
                self.labels.set_threshold(output, items)
            # On a small part, many epochs have the same accuracy; the loss tells them apart.
            return self.labels.score(finite(output), items) | {"loss": float(self.labels.loss(output, items))}

        return self.place.once(judge)


class NodeTask(LabelledTask):
    """Predicts node labels, on the whole graph or on sampled neighbourhoods."""

    def __init__(self, place: Placement, settings: Settings, layers: ModuleType) -> None:
        super().__init__(place, settings, place.data.num_nodes, (60, 20, 20))
        horizons = fit_nodes = None
        if settings.split_by == "time" and not settings.future_edges:
            self.fitted["node_time"] = "node_time" in place.data
            horizons = own_horizons(place.data) if "node_time" in place.data else part_horizons(self._times, self.parts)
            fit_nodes = place.own(self.parts["train"])[1]
        graph = prepare(place.data, settings, place, fit_nodes, self.fitted, horizons)
        self.model = place.model(NodeEncoder(layers, settings, graph, self.labels.num_outputs))
        self._own = {part: place.own(nodes) for part, nodes in self.parts.items()}
        self._use(graph)
        self._training_x = self.graph.x

    def score(self, part: str) -> Scores:
        if part == "test" and self.fitted.get("node_time") is False:
            # The test comes last, and sees the whole graph as `predict` does. Counts have grown by then, so the
            # threshold and the calibration are taken anew.
            graph = prepare(self.place.data, self.settings, self.place, fitted=self.fitted)
            if self.fitted["features"] == "random":
                graph.x[:, :RANDOM_WIDTH] = self.graph.x[:, :RANDOM_WIDTH]
            self._use(graph)
            super().score("valid")
        return super().score(part)

    def _use(self, graph: Data) -> None:
        settings = self.settings
        self.graph = graph if settings.fanout else self.place.model_input(graph)  # sampling reads host memory
        self._loaders: dict[str, Any] = {}
        if settings.fanout:
            from fusedgnn.sampling import NeighborLoader

            # Held-out nodes are sampled too: a model trained on sums over ten neighbours misreads sums over all.
            for part, nodes in self.parts.items():
                self._loaders[part] = NeighborLoader(
                    self.graph,
                    num_neighbors=list(settings.fanout),
                    input_nodes=nodes,
                    batch_size=settings.batch_size,
                    shuffle=part == "train",
                )

    def losses(self) -> Iterator[tuple[Tensor, int]]:
        for share, size in super().losses():
            if self.settings.aggregates and self.settings.model == "sage":
                share = share + _LASSO / self.place.ranks * self.model.lasso(len(self.fitted["aggregates"][0]))
            yield share, size

    def baselines(self, trained: bool) -> dict[str, Scores]:
        found = super().baselines(trained)
        if trained and self.settings.aggregates and self.place.ranks == 1 and find_spec("sklearn"):
            first = 0 if self.fitted["features"] == "data" else -len(self.fitted["aggregates"][0])
            known, x = (each[:, first:].cpu().numpy() for each in (self._training_x, self.graph.x))
            found["boosting"] = boosting_scores(known, x, self.labels, self.parts)
        return found

    def _outputs(self, part: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        if not self._loaders:
            nodes, rows = self._own[part]
            output = self.place.encode(self.model, self.graph).index_select(0, rows.to(self.place.device))
            yield output, nodes, self.parts[part]
            return
        for batch in self._loaders[part]:
            nodes = batch.n_id[: batch.batch_size]
            yield self.model(self.place.model_input(batch))[: len(nodes)], nodes, nodes


class _Segments:
    """Finds the members of chosen groups in time proportional to their number."""

    def __init__(self, group_of_member: Tensor, num_groups: int) -> None:
        self._members = group_of_member.argsort(stable=True)
        self._sizes = torch.bincount(group_of_member, minlength=num_groups)
        self._starts = self._sizes.cumsum(0) - self._sizes

    def select(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The members, group by group, and the place of each one's group in `groups`."""
        sizes = self._sizes[groups]
        place = torch.repeat_interleave(sizes)
        shift = self._starts[groups] - (sizes.cumsum(0) - sizes)
        return self._members[torch.arange(len(place)) + shift[place]], place


class GraphTask(LabelledTask):
    """Predicts one label for each graph of a collection."""

    def __init__(self, place: Placement, settings: Settings, layers: ModuleType) -> None:
        data = place.data
        if data.batch is None:
            raise ValueError(f"--task graph needs a collection of graphs, and {data_name(data)} is a single graph")
        count = getattr(data, "num_graphs", None) or int(data.batch.max()) + 1
        super().__init__(place, settings, count, (80, 10, 10))
        owners = data.batch[data.edge_index]
        if not torch.equal(owners[0], owners[1]):
            raise ValueError(f"edge {int((owners[0] != owners[1]).nonzero()[0])} joins two graphs of the collection")
        self._nodes = _Segments(data.batch, count)
        training_nodes, _ = self._nodes.select(self.parts["train"])
        self.graph = prepare(data, settings, place, training_nodes, self.fitted)
        self._edges = _Segments(data.batch[self.graph.edge_index[0]], count)
        self._place_in_batch = torch.empty(data.num_nodes, dtype=torch.long)
        self.model = place.model(GraphPredictor(layers, settings, self.graph, self.labels.num_outputs))

    def collate(self, items: Tensor) -> Data:
        """The chosen graphs as one. A few gathers, where PyG's collation loops over the graphs in Python."""
        nodes, owners = self._nodes.select(items)
        edges, _ = self._edges.select(items)
        self._place_in_batch[nodes] = torch.arange(len(nodes))
        edge_index = self._place_in_batch[self.graph.edge_index[:, edges]]
        edge_data = {name: values[edges] for name, values in edge_data_of(self.graph).items()}
        return Data(x=self.graph.x[nodes], edge_index=edge_index, batch=owners, num_graphs=len(items), **edge_data)

    def _outputs(self, part: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for items in _batches(self.parts[part], self.settings, shuffle=part == "train"):
            yield self.model(self.place.model_input(self.collate(items))), items, items


class LinkTask:
    """Tells edges from absent pairs, regardless of direction.

    Held-out edges reach neither the graph that messages pass over, nor the features, nor the choice of negatives
    for training.
    """

    def __init__(self, place: Placement, settings: Settings, layers: ModuleType) -> None:
        data = place.data
        if data.batch is not None:
            raise ValueError(f"--task link needs a single graph, and {data_name(data)} is a collection")
        self.place, self.settings = place, settings
        self.own_split = settings.split is None and settings.split_by is None and "link_split" in data
        self.fitted: Fitted = {}
        self._evaluator = find_ogb_evaluator(data_name(data), "link") if self.own_split else None
        if self._evaluator:
            self._evaluator.check(settings.metric)
        self._sides: tuple[Tensor, Tensor] | None = None
        self._end: Tensor | None = None  # of the training period
        if self.own_split:
            self.parts = {part: _given_pairs(data, part, "edge") for part in PARTS}
            self.negatives = {part: _given_pairs(data, part, "edge_neg") for part in PARTS[1:]}
        else:
            self._draw_split(place.whole())
        graph = self._learn_from(self.parts["train"], self._end)
        self.model = place.model(LinkPredictor(layers, settings, graph))
        self.graph = place.model_input(graph)

    def _draw_split(self, whole: Data) -> None:
        pairs, self._sides = PairSet(whole.edge_index.T.long(), whole.num_nodes).pairs(), sides_of(whole)
        self.parts, edges = split_pairs(pairs, whole, self.settings), self._complement_of(pairs)
        self.fitted["has_sides"] = self._sides is not None
        if self.settings.split_by == "time":
            self._end = first_times(torch.cat(list(self.parts.values())), whole)[len(self.parts["train"])]
        if edges.num_absent < 2:
            raise ValueError("link prediction needs pairs of nodes without an edge, and the graph is all but complete")
        counts = [min(len(self.parts[part]), edges.num_absent // 2) for part in PARTS[1:]]
        self.negatives = dict(zip(PARTS[1:], edges.draw_absent(sum(counts), distinct=True).split(counts), strict=True))

    def _complement_of(self, pairs: Tensor) -> PairSet:
        """In a bipartite graph, two sources or two targets would be too easy a negative."""
        return CrossPairs(pairs, *self._sides) if self._sides else PairSet(pairs, self.place.data.num_nodes)

    def _learn_from(self, pairs: Tensor, end: Tensor | None) -> Data:
        data, self._training, self._known = self.place.data, pairs, PairSet(pairs, self.place.data.num_nodes)
        self._absent = self._complement_of(pairs) if self._sides else self._known
        if self._absent.num_absent == 0:
            raise ValueError("link prediction needs pairs of nodes without an edge, and the graph is complete")
        return link_input(data, self._known, self.settings, self.place, self.fitted, end)

    def learn_from_all_edges(self) -> None:
        self.graph = self.place.model_input(self._learn_from(torch.cat(list(self.parts.values())), None))

    def scored(self) -> dict[str, Any]:
        return {"what": "links"} | {part: len(self.parts[part]) for part in PARTS[1:]}

    def losses(self) -> Iterator[tuple[Tensor, int]]:
        for positive in _batches(self._training, self.settings, shuffle=True):
            count = len(positive)
            pairs = self.place.share(torch.cat([positive, self._absent.draw_absent(count)]))
            truth = self.place.share(torch.arange(2 * count) < count)
            nodes = self.place.encode(self.model.encoder, self.graph)
            scores = self.model.score(*self.place.vectors(self.graph, nodes, pairs))
            yield F.binary_cross_entropy_with_logits(scores, truth.to(scores), reduction="sum") / (2 * count), count

    def score(self, part: str) -> Scores:
        nodes = self.place.encode(self.model.encoder, self.graph)
        positive, negative = (self._score_pairs(nodes, pairs[part]) for pairs in (self.parts, self.negatives))
        return self.place.once(lambda: self._judge(positive, negative))

    def _judge(self, positive: Tensor, negative: Tensor) -> Scores:
        if self._evaluator:
            official = self._evaluator(y_pred_pos=positive, y_pred_neg=negative)
            return official | {"auc": official.get("auc", auc(positive, negative))}
        scores, metric = {"hits@20": hits(positive, negative, 20), "auc": auc(positive, negative)}, self.settings.metric
        if metric == "ap":
            scores["ap"] = average_precision(positive, negative)
        if metric == "auto":  # A few true links among negatives that we drew would decide hits@20.
            metric = "hits@20" if self.own_split else "auc"
        return led_by(metric or "hits@20", scores)

    def baselines(self, trained: bool) -> dict[str, Scores]:
        degrees = self._known.pairs().flatten().bincount(minlength=self.place.data.num_nodes).double()
        return {"popularity": self._judge(*(degrees[pairs["test"]].prod(-1) for pairs in (self.parts, self.negatives)))}

    def _score_pairs(self, nodes: Tensor, pairs: Tensor) -> Tensor:
        table, rows = self.place.vectors(self.graph, nodes, self.place.share(pairs.reshape(-1, 2)))
        scores = torch.cat([self.model.score(table, chunk) for chunk in rows.split(_PAIRS_SCORED_AT_ONCE)])
        return finite(self.place.gather(scores).cpu()).view(pairs.shape[:-1])


def link_input(
    data: Data, known: PairSet, settings: Settings, place: Placement, fitted: Fitted, end: Tensor | None = None
) -> Data:
    """Messages pass over the known pairs, in both directions. Aggregates are of those pairs' edges before `end`."""
    edges, history = known.pairs().T, None
    graph = Data(x=data.x, edge_index=torch.cat([edges, edges.flip(0)], dim=1), num_nodes=data.num_nodes)
    if settings.aggregates:
        kept = known.contains(data.edge_index.T.long()) & (data.edge_index[0] != data.edge_index[1])
        if end is not None:
            kept &= data.edge_time.flatten() < end
        edge_data = {name: values[kept] for name, values in edge_data_of(data).items()}
        history = Data(edge_index=data.edge_index[:, kept], num_nodes=data.num_nodes, **edge_data)
    return prepare(graph, settings, place, fitted=fitted, history=history)


def _batches(items: Tensor, settings: Settings, *, shuffle: bool) -> tuple[Tensor, ...]:
    return (items[torch.randperm(len(items))] if shuffle else items).split(settings.batch_size or len(items))


def _given_pairs(data: Data, part: str, key: str) -> Tensor:
    """Node pairs from the data's own split: [pairs, 2], or [edges, negatives of each, 2] for ranking."""
    where = f"link_split[{part!r}][{key!r}]"
    links = data.link_split.get(part, {})
    pairs = torch.as_tensor(links.get(key, [])).long()
    if key == "edge_neg" and "target_node_neg" in links:  # each edge's source, with wrong targets of its own
        targets = torch.as_tensor(links["target_node_neg"]).long()
        pairs = torch.stack([_given_pairs(data, part, "edge")[:, :1].expand_as(targets), targets], dim=-1)
    if pairs.dim() not in ((2,) if key == "edge" else (2, 3)) or pairs.shape[-1] != 2 or pairs.numel() == 0:
        raise ValueError(f"{where} must hold pairs of nodes, one to a row; --split draws a new split instead")
    if pairs.min() < 0 or pairs.max() >= data.num_nodes:
        raise IndexError(f"{where} names a node outside 0 to {data.num_nodes - 1}")
    return pairs
