"""The schedules that tuning found, stored for each machine and each kind of GPU.

A file is JSON: {"version": 1, "schedules": {key: {field of the schedule: value}}}. A key names a kernel, its types and
extents, and the kind of graph; on a CPU also the instruction set and the thread count.
"""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from fusedgnn.backends.buffers import Buffer
from fusedgnn.native import cache_folder, write_atomically
from fusedgnn.program.form import Program

FORMAT_VERSION = 1
Schedule = TypeVar("Schedule", bound=Any)


class GraphKind(NamedTuple):
    """A graph, roughly: powers of two, rounded up."""

    log_rows: int
    log_columns: int
    log_degree: int

    @classmethod
    def of(cls, rows: int, columns: int, edges: int) -> GraphKind:
        return cls(rows.bit_length(), columns.bit_length(), (edges // max(rows, 1)).bit_length())


def key_of(
    program: Program, side: str, buffers: Iterable[Buffer], extents: Iterable[int], setting: str, kind: GraphKind
) -> str:
    types = ",".join(str(buffer.dtype).removeprefix("torch.") for buffer in buffers)
    sizes, graph = "x".join(map(str, extents)), ",".join(map(str, kind))
    return f"{program.digest} {side} {types} extents={sizes} {setting} graph={graph}"


def check_limits(schedule: object, limits: Mapping[str, tuple[int, int]]) -> None:
    """Stored schedules come from a file, and kernels trust them."""
    for name, (least, most) in limits.items():
        value = getattr(schedule, name)
        if not isinstance(value, int) or not least <= value <= most:
            raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")


class Stored(dict[str, Schedule]):
    """One reading of a file. Executables tell by its identity whether their schedules are current."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


class Winners(Generic[Schedule]):
    def __init__(self, hardware: Callable[[], str], schedule: type[Schedule]) -> None:
        self._hardware, self._schedule = hardware, schedule

    def path(self) -> Path:
        return cache_folder() / "tuning" / f"{hashlib.sha256(self._hardware().encode()).hexdigest()[:16]}.json"

    @cached_property
    def stored(self) -> Stored[Schedule]:
        try:
            return Stored(self._read())
        except ValueError as error:
            warnings.warn(f"fusedgnn is using default schedules: {error}", RuntimeWarning, stacklevel=2)
            return Stored()

    def add(self, winners: Mapping[str, Schedule]) -> None:
        """A file that this release cannot read is left alone, with an error."""
        schedules = {key: asdict(schedule) for key, schedule in sorted({**self._read(), **winners}.items())}
        with write_atomically(self.path(), "w") as file:
            json.dump({"version": FORMAT_VERSION, "schedules": schedules}, file, indent=1)
        self.reload()

    def reload(self) -> None:
        vars(self).pop("stored", None)

    def _read(self) -> dict[str, Schedule]:
        file = self.path()
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            if stored["version"] != FORMAT_VERSION:
                raise ValueError(f"its format version is {stored['version']}, and this release reads {FORMAT_VERSION}")
            return {key: self._schedule(**fields) for key, fields in stored["schedules"].items()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"cannot read the tuning file {file} ({error}); delete it to start afresh") from error
