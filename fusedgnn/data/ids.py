"""Node ids: numbering those of a table, finding them again, and giving them back as they were typed."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch_geometric.data import Data

from fusedgnn.data import assembly, distinct, spelling
from fusedgnn.data.files import excerpt, warn
from fusedgnn.data.tables import Cells

SIDES = ("source", "target")
_PADDED = re.compile(r"(?:\+|-?0)[0-9]+")
_ADDRESS = r"[0-9]+(?:\.[0-9]+){3}"
_CHUNK = 2**16


@dataclass(frozen=True)
class Ids:
    values: pa.Array  # In the order of the nodes: int64, or text.
    spellings: dict[int, str] = field(default_factory=dict)  # Of the whole numbers that are typed like 0012.

    @classmethod
    def of(cls, data: Data) -> "Ids":
        own = data.get("node_id")
        own = np.arange(data.num_nodes) + data.get("first_id", 0) if own is None else own
        return cls(pa.array(own if isinstance(own, list) else np.asarray(own)))

    @property
    def are_names(self) -> bool:
        return not pa.types.is_integer(self.values.type)

    @cached_property
    def _names(self) -> set[str]:
        return set(self.values.to_pylist())

    def fits(self, text: str) -> bool:
        """Whether a row that starts with `text` is surely a node's."""
        if self.are_names:
            return text in self._names or unicodedata.normalize("NFC", text) in self._names
        return spelling.integer(text) is not None

    def nodes(self, ids: pa.Array) -> np.ndarray:
        """The first node that has each id, or -1."""
        return pc.index_in(ids, self.values).fill_null(-1).to_numpy().astype(np.int64)

    def texts(self) -> list[str]:
        texts = self.values.to_pylist()
        return texts if self.are_names else [self.spellings.get(value) or str(value) for value in texts]

    def node_id(self) -> Any:
        """As `Data` holds them: None for 0 to n - 1."""
        if self.are_names or self.spellings:
            return self.texts()
        return (
            None
            if np.array_equal(self.values, np.arange(len(self.values)))
            else assembly.tensor(self.values.to_numpy())
        )


def spellings_of(texts: Sequence[str]) -> dict[int, str]:
    return {int(text): text for text in texts if _PADDED.fullmatch(text)}


def plain_integers(columns: Sequence[pa.ChunkedArray]) -> np.ndarray | None:
    """The columns end to end, if they hold only whole numbers that lose nothing by becoming int64."""
    values, start = np.empty(sum(map(len, columns)), np.int64), 0
    for chunk in (chunk for column in columns for chunk in column.chunks if len(chunk)):
        try:
            if chunk.null_count or not (pa.types.is_string(chunk.type) or pa.types.is_integer(chunk.type)):
                return None
            whole = chunk.cast(pa.int64())
        except pa.ArrowInvalid:
            return None
        if not whole.cast(chunk.type).equals(chunk):
            return None
        values[start : start + len(chunk)], start = whole, start + len(chunk)
    return values


def number(cells: Cells, columns: Sequence[int], kind: str | None, listed: Any = None) -> tuple[np.ndarray, Ids]:
    """The node of each cell, column after column. Nodes are the ids there and those `listed`, in ascending order."""
    listed = [] if listed is None else [pa.chunked_array([listed])]
    if kind is None and cells.delimiter is None and any(pa.types.is_string(cells.columns[i].type) for i in columns):
        kind = "names"  # Text in a typed column is no guess.
    count = len(columns) * len(cells)
    if kind != "names" and (whole := plain_integers([*(cells.columns[i] for i in columns), *listed])) is not None:
        values = _number_integers(whole)
        return whole[:count], Ids(pa.array(values))

    parts = [*map(cells.text, columns), *(ids.cast(pa.string()) for ids in listed)]
    codes, texts = distinct.encode(pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string()))
    locate = partial(cells.locate, columns=columns, titled=False)
    for text in texts.filter(spelling.matches(texts, r"(?s)(?:.*\n.*)?"))[:1].to_pylist():
        problem = f"a quotation mark is not closed before the end of the line in {excerpt(text)}"
        if not text or cells.delimiter:
            raise ValueError(f"{locate(text)}: {problem if text else 'an id is missing'}")
    numeric = 0 if kind == "names" else len(texts.filter(spelling.matches(texts, spelling.NUMBER)))
    if numeric:
        numeric -= len(texts.filter(spelling.matches(texts, _ADDRESS)))
    if kind == "integers" or (kind is None and 2 * numeric >= len(texts)):
        ranks, ids = _rank_integers(texts.to_pylist(), codes, locate, kind is None)
    else:
        names = spelling.parse_names(texts, locate) if cells.delimiter else texts
        if kind is None:
            spelling.refuse_likely_slips(texts, names, locate, "id", "if it is a node of its own, pass ids='names'")
        order = pc.sort_indices(names).to_numpy().astype(np.int64)
        names = names.take(order)
        is_new = np.append(True, pc.not_equal(names[1:], names[:-1]))[: len(names)].astype(bool)
        ranks, ids = np.empty(len(order), np.int32), Ids(names.filter(is_new))
        ranks[order] = np.cumsum(is_new) - 1
    return renumber(codes[:count], ranks), ids


def renumber(codes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`numbers[codes]`, in place."""
    for start in range(0, len(codes), _CHUNK):
        codes[start : start + _CHUNK] = numbers.take(codes[start : start + _CHUNK])
    return codes


def _number_integers(values: np.ndarray) -> np.ndarray:
    """Gives the distinct values, and overwrites each value with its position among them."""
    low, high = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    if high - low < len(values):  # Dense ids need no sort.
        values -= low
        used = assembly.mask(values, high - low + 1)
        if not used.all():
            renumber(values, np.cumsum(used) - 1)
        return np.flatnonzero(used) + low
    halves = np.array_split(values, 2)  # Views, for the sake of peak memory.
    ids = assembly.distinct(np.concatenate([assembly.distinct(half) for half in halves]))
    for half in halves:
        assembly.positions(ids, half, out=half)
    return ids


def _rank_integers(texts: list[str], codes: np.ndarray, locate: spelling.Locate, warns: bool) -> tuple[np.ndarray, Ids]:
    values: list[Any] = [spelling.integer(text) for text in texts]
    if None in values:
        odd = texts[codes[np.array([value is None for value in values])[codes].argmax()]]
        raise ValueError(
            f"{locate(odd)}: the id {excerpt(odd)} is not a plain whole number; "
            "if the line is no edge, delete it; if ids are to be compared as text, pass ids='names'"
        )
    spellings = spellings_of(texts)
    for text, value in zip(texts, values, strict=True):
        if spellings.get(value, text) != text:
            if warns:
                problem = f"the ids {excerpt(text)} and {excerpt(spellings[value])} were taken for one node"
                warn(f'{locate(text)}: {problem}; to keep them apart, pass ids="names", or else ids="integers"')
            spellings = {}
    ordered = sorted(set(values))
    position = {value: i for i, value in enumerate(ordered)}
    ids = Ids(pa.array([spellings.get(value) or str(value) for value in ordered], pa.string()))
    if all(abs(value) < 2**63 for value in ordered[:1] + ordered[-1:]):
        ids = Ids(pa.array(ordered, pa.int64()), spellings)
    return np.array([position[value] for value in values], np.int64), ids
