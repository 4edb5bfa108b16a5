"""The file of a trained model: its weights, and all that is needed to read new data as the training data was read."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch_geometric.data import Data

from fusedgnn.training import archives
from fusedgnn.training.features import RANDOM_WIDTH, Fitted, has_sides
from fusedgnn.training.settings import Settings
from fusedgnn.training.tasks import LabelledTask, Task

VERSION = 2


@dataclass(frozen=True)
class SavedModel:
    settings: Settings
    weights: dict[str, Tensor]
    fitted: Fitted
    feature_encoding: dict[str, Any] | None
    edge_data: list[str]  # The names of the per-edge tensors that the model reads.
    bipartite: bool
    labels: dict[str, Any] | None  # "kind" and "names"; an output means `output * "spread" + "centre"`.
    nodes: list[str] | None  # Where each node has a vector of its own, the ids that the rows belong to.
    random_features: Tensor | None
    scores: dict[str, Any]
    split: dict[str, Tensor] | None  # Of labelled items: their positions in the training data.
    reading: dict[str, Any] | None = None  # The options with which the training data's files were read.

    @classmethod
    def of(
        cls, data: Data, settings: Settings, task: Task, weights: dict[str, Tensor], result: dict[str, Any]
    ) -> "SavedModel":
        labels: dict[str, Any] | None = None
        kind, split = task.fitted["features"], None
        if isinstance(task, LabelledTask):
            names, own = data.get("label_names"), task.labels
            if own.kind == "classes":
                names = [str(names[number] if names else number) for number in own.classes]
            elif not names:
                names = [data.get("label_column", "1")] if own.num_outputs == 1 else range(own.num_outputs)
            labels = {"kind": own.kind, "names": list(map(str, names)), "centre": own.centre, "spread": own.spread}
            labels["calibration"] = own.calibration(*task.validation)
            split = {part: items.clone() for part, items in task.parts.items()}
        fitted = dict(task.fitted)
        edge_data, is_random = fitted.pop("edge_data", []), kind == "random" and settings.task != "graph"
        return cls(
            settings=settings,
            weights=weights,
            fitted=fitted,
            feature_encoding=data.get("feature_encoding"),
            edge_data=edge_data,
            bipartite=has_sides(data) or settings.task == "recommend",
            labels=labels,
            nodes=node_keys(data) if kind in ("random", "learned") and settings.task != "graph" else None,
            random_features=task.graph.x[:, :RANDOM_WIDTH].cpu().clone() if is_random else None,
            scores={name: result[name] for name in ("valid", "test")},
            split=split,
            reading=data.get("reading"),
        )

    def save(self, path: Path) -> None:
        archives.write(path, "model", VERSION, vars(self) | {"settings": asdict(self.settings)})

    @classmethod
    def load(cls, path: Path) -> "SavedModel":
        stored = archives.read(path, "model", VERSION)
        try:
            return cls(Settings(**stored.pop("settings")), **stored)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is a damaged model: {error!r}") from error


def node_keys(data: Data) -> list[str]:
    """Texts that tell the nodes apart, and find them again in another file."""
    from fusedgnn.data.tables.ids import SIDES, Ids

    texts = Ids.of(data).texts()
    if not has_sides(data):
        return texts
    return [f"{SIDES[bool(side)]}:{text}" for side, text in zip(data.node_type.tolist(), texts, strict=True)]
