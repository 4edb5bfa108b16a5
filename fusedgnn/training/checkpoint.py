"""The checkpoint file: tensors and plain values only, so that it loads with `weights_only=True`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.serialization import config as serialization

from fusedgnn.native import verify_archive, write_atomically
from fusedgnn.training.metrics import Scores
from fusedgnn.training.settings import Settings, flag, spell

FORMAT = "fusedgnn-checkpoint"
VERSION = 1
_FREE_ON_RESUME = ("epochs", "runs", "patience")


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
        # A process may have turned the CRCs off, and `load` needs them.
        with_crcs = serialization.patch({"save.compute_crc32": True})  # type: ignore[attr-defined]
        with write_atomically(path) as file, with_crcs:
            torch.save({"format": FORMAT, "version": VERSION, **vars(self), **plain}, file)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        with path.open("rb") as file:
            try:
                verify_archive(file)
                stored = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # torch raises many types, by where the damage is
                raise ValueError(f"{path} is not a fusedgnn checkpoint, or is damaged") from error
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{path} is not a fusedgnn checkpoint")
        if stored.get("version") != VERSION:
            raise ValueError(f"{path} has checkpoint version {stored.get('version')}; this release reads {VERSION}")
        try:
            runs = [RunState(**run) for run in stored["runs"]]
            return cls(stored["data_name"], stored["data_checksum"], Settings(**stored["settings"]), runs)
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
