"""The schedules that tuning found, stored for each machine.

The file is JSON: {"version": 1, "schedules": {key: {field of Schedule: value}}}. A key names a pass, its types and
extents, the instruction set, the thread count and the kind of graph.
"""

import hashlib
import json
import warnings
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path

from fusedgnn.backends.cpu.schedule import GraphKind, Schedule, default_schedule
from fusedgnn.backends.cpu.steps import Step
from fusedgnn.native import cache_folder, find_compiler, machine, write_atomically

FORMAT_VERSION = 1


def path() -> Path:
    return cache_folder() / "tuning" / f"{hashlib.sha256(repr(machine()).encode()).hexdigest()[:16]}.json"


def key_of(step: Step, kind: GraphKind, threads: int) -> str:
    types = ",".join(str(b.dtype).removeprefix("torch.") for b in (*step.inputs, *step.outputs))
    extents, graph = "x".join(map(str, step.extents)), ",".join(map(str, kind))
    kernel = f"{step.program.digest} {step.side} {types} extents={extents}"
    return f"{kernel} {step.target.name} threads={threads} graph={graph}"


@lru_cache(maxsize=4096)
def schedule_for(step: Step, kind: GraphKind, threads: int) -> Schedule:
    """The stored winner, else the cost model's choice."""
    winner = _loaded().get(key_of(step, kind, threads))
    if winner is None or (winner.needs_compiler and find_compiler() is None):
        return default_schedule(step, kind)
    return winner


def store(winners: dict[str, Schedule]) -> None:
    """Add to the file. One that this release cannot read is left alone, with an error."""
    schedules = {key: asdict(schedule) for key, schedule in sorted((_read(path()) | winners).items())}
    with write_atomically(path(), "w") as file:
        json.dump({"version": FORMAT_VERSION, "schedules": schedules}, file, indent=1)
    reload()


def reload() -> None:
    _loaded.cache_clear()
    schedule_for.cache_clear()


@cache
def _loaded() -> dict[str, Schedule]:
    try:
        return _read(path())
    except ValueError as error:
        warnings.warn(f"fusedgnn is using default schedules: {error}", RuntimeWarning, stacklevel=2)
        return {}


def _read(file: Path) -> dict[str, Schedule]:
    try:
        stored = json.loads(file.read_text(encoding="utf-8"))
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(f"its format version is {stored['version']}, and this release reads {FORMAT_VERSION}")
        return {key: Schedule(**fields) for key, fields in stored["schedules"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"cannot read the tuning file {file} ({error}); delete it to start afresh") from error
