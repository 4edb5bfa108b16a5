"""Node ids: numbering those of a table, finding them again, and giving them back as they were typed."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch_geometric.data import Data

from fusedgnn.data import assembly
from fusedgnn.data.files import excerpt
from fusedgnn.data.tables import distinct
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.numbers import MISSING, NUMBER, looks_missing, matches

SIDES = ("source", "target")
_PADDED = re.compile(r"(?:\+|-?0)[0-9]+")
_ADDRESS = r"[0-9]+(?:\.[0-9]+){3}"
# Also 7.0 and 7.000000e+00, as NumPy and data frames write integers, but not 7.000, which may be seven thousand.
_INTEGER = re.compile(r"[-+]?[0-9]{1,200}(?:[.,](?!000$)0*)?|[-+]?[0-9](?:\.[0-9]{1,40})?e\+?[0-9]{1,2}", re.I)
_R_INTEGER = re.compile(r"-?[1-9](?:\.[0-9]{1,4})?e\+[01][0-9]")
# A signed number is no formula, and must stay what it is for every other reader.
_FORMULA = re.compile(r"(?![-+][0-9]+(?:\.[0-9]+)?\Z)'*(?:[\t\r\n]|\s*[-+=@])")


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
        return unicodedata.normalize("NFC", text) in self._names if self.are_names else integer(text) is not None

    def nodes(self, ids: pa.Array) -> np.ndarray:
        """The first node that has each id, or -1."""
        return pc.index_in(ids, self.values).fill_null(-1).to_numpy().astype(np.int64)

    def texts(self) -> list[str]:
        texts = self.values.to_pylist()
        return texts if self.are_names else [self.spellings.get(value) or str(value) for value in texts]


def guarded(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running a text as a formula. Texts that differ still do."""
    return f"'{text}" if _FORMULA.match(text) else text


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def spellings_of(texts: Sequence[str]) -> dict[int, str]:
    return {int(text): text for text in texts if _PADDED.fullmatch(text)}


def integer(text: str) -> int | None:
    """None also where a spreadsheet has cut digits off, as in 1.23457E+11, or where float64 may have rounded them."""
    if text.isascii() and text.lstrip("+-").isdigit() and _INTEGER.fullmatch(text):
        return int(text)
    if not _INTEGER.fullmatch(text) or abs(value := Decimal(text.replace(",", "."))) >= 2**53:
        return None
    is_from_r = _R_INTEGER.fullmatch(text) and len(text) < len(str(int(value)))  # R's 1e+05 is shorter, and exact.
    return int(value) if value == int(value) and (is_from_r or int(value.as_tuple().exponent) <= 0) else None


def plain_integers(columns: Sequence[pa.ChunkedArray]) -> np.ndarray | None:
    """The columns end to end, if they hold only whole numbers that lose nothing by becoming int64."""
    values, start = np.empty(sum(map(len, columns)), np.int64), 0
    for chunk in (chunk for column in columns for chunk in column.chunks if len(chunk)):
        if chunk.null_count or not (pa.types.is_string(chunk.type) or pa.types.is_integer(chunk.type)):
            return None
        try:
            whole = chunk.cast(pa.int64())
        except pa.ArrowInvalid:
            return None
        odd = chunk.filter(pc.less(chunk, "1")) if pa.types.is_string(chunk.type) else chunk[:0]  # As 007 or +7.
        if not odd.cast(pa.int64()).cast(odd.type).equals(odd):
            return None
        values[start : start + len(chunk)], start = whole, start + len(chunk)
    return values


def as_text(cells: Cells, column: int) -> pa.ChunkedArray:
    if pa.types.is_floating((values := cells.columns[column]).type):
        exact = 2.0 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
        problem = f"the id is too large for its type, {values.type}, and may be rounded; store ids as integers or text"
        cells.refuse(np.abs(values.to_numpy()) >= exact, problem)
    return cells.text(column)


def names(cells: Cells, columns: Sequence[int], texts: pa.Array) -> pa.Array:
    """`texts` of those columns, in one Unicode form: macOS stores an accent apart from its letter."""
    for text in texts.filter(pc.match_substring_regex(texts, r"\\udc[89a-f][0-9a-f]"))[:1].to_pylist():
        raise cells.error(text, columns, "the text is not UTF-8; pass its encoding, such as encoding='cp1252'")
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return texts
    return pa.array([unicodedata.normalize("NFC", text) for text in texts.to_pylist()], pa.string())


def likely_slip(texts: pa.Array) -> tuple[str, str] | None:
    """A name that looks missing, or differs from another only in case, spacing, a first # or a final stop; and why."""
    lower = pc.ascii_lower(texts)
    are_plain = not pc.any(matches(lower, rf"{MISSING.pattern}|(?s:[#%].*|.*\.|.*(?:[^ -~]|  ).*)")).as_py()
    if are_plain and (lower.equals(texts) or len(distinct.encode(pa.chunked_array([lower]))[1]) == len(texts)):
        return None
    spellings: dict[str, str] = {}
    for text in texts.to_pylist():
        if (other := spellings.setdefault(key := folded(text).lstrip("#%").rstrip("."), text)) != text or (
            key and looks_missing(key)
        ):
            doubt = "a missing value" if other == text else f"another spelling of {excerpt(other)}"
            return text, f"{excerpt(text)} looks like {doubt}"
    return None


def number(cells: Cells, columns: Sequence[int], kind: str | None, listed: Any = None) -> tuple[np.ndarray, Ids]:
    """The node of each cell, column after column. Nodes are the ids there and those `listed`, in ascending order."""
    listed, count = [] if listed is None else [pa.chunked_array([listed])], len(columns) * len(cells)
    if kind is None and cells.delimiter is None and any(pa.types.is_string(cells.columns[i].type) for i in columns):
        kind = "names"  # Text in a typed column is no guess.
    if kind != "names" and (whole := plain_integers([*(cells.columns[i] for i in columns), *listed])) is not None:
        return whole[:count], Ids(pa.array(_number_integers(whole)))

    parts = [*(as_text(cells, i) for i in columns), *(ids.cast(pa.string()) for ids in listed)]
    codes, texts = distinct.encode(pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string()))
    if pc.any(pc.equal(texts, "")).as_py():
        raise cells.error("", columns, "an id is missing; if the line is a title, pass skip_rows=")
    for text in texts.filter(pc.match_substring(texts, "\n"))[:1].to_pylist() if cells.delimiter and not kind else ():
        problem = f"the id {excerpt(text)} spans lines; close its quotation mark, or pass ids='names'"
        raise cells.error(text, columns, problem)
    numeric = texts[:0] if kind else texts.filter(matches(texts, NUMBER))
    count_of_numbers = len(numeric) - len(numeric.filter(matches(numeric, _ADDRESS)))
    if kind == "integers" or (not kind and 2 * count_of_numbers >= len(texts)):
        ranks, ids = _rank_integers(cells, columns, texts.to_pylist(), codes, kind is None)
        return assembly.renumber(codes[:count], ranks), ids
    texts = names(cells, columns, texts) if cells.delimiter else texts
    if cells.delimiter and cells.title(0) == "node":  # Our own results, unless a formula stands there unguarded.
        bare = [text[1:] if text[0] == "'" and guarded(text[1:]) == text else text for text in texts.to_pylist()]
        texts = pa.array(bare) if list(map(guarded, bare)) == texts.to_pylist() else texts
    if kind is None and (slip := likely_slip(texts)):
        raise cells.error(slip[0], columns, f"the id {slip[1]}; if it is a node of its own, pass ids='names'")
    texts = texts.take(order := pc.sort_indices(texts).to_numpy().astype(np.int64))
    is_new = np.append(True, pc.not_equal(texts[1:], texts[:-1]))[: len(texts)].astype(bool)
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.cumsum(is_new) - 1
    return assembly.renumber(codes[:count], ranks), Ids(texts.filter(is_new))


def _number_integers(values: np.ndarray) -> np.ndarray:
    """Gives the distinct values, and overwrites each value with its position among them."""
    low, high = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    if high - low < len(values):  # Dense ids need no sort.
        values -= low
        if not (used := assembly.mask(values, high - low + 1)).all():
            assembly.renumber(values, np.cumsum(used) - 1)
        return np.flatnonzero(used) + low
    halves = np.array_split(values, 2)  # Views, for the sake of peak memory.
    ids = assembly.distinct(np.concatenate([assembly.distinct(half) for half in halves]))
    for half in halves:
        assembly.positions(ids, half, out=half)
    return ids


def _rank_integers(cells: Cells, columns: Sequence[int], texts: list[str], codes: np.ndarray, is_guess: bool) -> tuple:
    values: list[Any] = [integer(text) for text in texts]
    if None in values:
        odd = texts[codes[np.array([value is None for value in values])[codes].argmax()]]
        problem = "may have lost digits" if re.fullmatch(r"(?i)[-+0-9.,]+(?:e\+?[0-9]+|\.0)", odd) else "is no integer"
        fix = "correct or delete the line; if ids are to be compared as text, pass ids='names'"
        raise cells.error(odd, columns, f"the id {excerpt(odd)} {problem}; {fix}")
    spellings = spellings_of(texts)
    for text, value in zip(texts, values, strict=True):
        if spellings.get(value, text) != text:
            if is_guess:
                problem = f"the ids {excerpt(text)} and {excerpt(spellings[value])} may be two nodes or one"
                raise cells.error(text, columns, f"{problem}; pass ids='names' for two, or ids='integers' for one")
            spellings = {}
    position = {value: i for i, value in enumerate(sorted(set(values)))}
    ids = Ids(pa.array([spellings.get(value) or str(value) for value in position], pa.string()))
    if all(abs(value) < 2**63 for value in position):
        ids = Ids(pa.array(position, pa.int64()), spellings)
    return np.array([position[value] for value in values], np.int64), ids
