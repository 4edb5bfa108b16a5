"""The checkpoint file: all that is needed to go on training."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from fusedgnn.training import archives
from fusedgnn.training.metrics import Scores
from fusedgnn.training.settings import Settings, flag, spell

VERSION = 2
_FREE_ON_RESUME = ("epochs", "runs", "patience")
# A file that lacks these settings was trained so, and must go on in the same way.
_WHERE_ABSENT = {"metric": None, "class_weights": "none", "rescale": False, "exact_dropout": True}


@dataclass(frozen=True)
class RunState:
    """One run after a whole number of epochs. Each epoch is seeded anew, so there is no generator state to keep."""

    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    best_epoch: int = 0
    best_scores: Scores = field(default_factory=dict)
    best_model: dict[str, Tensor] = field(default_factory=dict)
    model: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)


@dataclass
class Checkpoint:
    data_name: str
    data_checksum: int
    settings: Settings
    runs: list[RunState]

    def save(self, path: Path) -> None:
        plain = {"settings": asdict(self.settings), "runs": [vars(run) for run in self.runs]}
        archives.write(path, "checkpoint", VERSION, vars(self) | plain)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        stored = archives.read(path, "checkpoint", VERSION)
        try:
            runs = [RunState(**run) for run in stored["runs"]]
            is_timed = stored["settings"].get("split_by") == "time" and stored["settings"]["task"] == "node"
            settings = Settings(**_WHERE_ABSENT | {"future_edges": is_timed} | stored["settings"])
            return cls(stored["data_name"], stored["data_checksum"], settings, runs)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is a damaged checkpoint: {error!r}") from error

    def continued(self, settings: Settings) -> "Checkpoint":
        """This checkpoint under `settings`, which may train for longer but must describe the same runs."""
        for name, saved in vars(self.settings).items():
            if name not in _FREE_ON_RESUME and getattr(settings, name) != saved:
                raise ValueError(
                    f"the checkpoint has {flag(name)} {spell(saved)}, not {spell(getattr(settings, name))}"
                )
        reached = {"runs": len(self.runs), "epochs": max((len(run.losses) for run in self.runs), default=0)}
        for name, count in reached.items():
            if getattr(settings, name) < count:
                raise ValueError(f"{flag(name)} is {getattr(settings, name)}, but the checkpoint already holds {count}")
        return Checkpoint(self.data_name, self.data_checksum, settings, self.runs)
