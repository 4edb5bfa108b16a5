"""The options of the edge-list reader, and what each may be."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from fusedgnn.data.files import COMMENT_MARKS


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**62


def _is_delimiter(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in '"\r\n'


def _is_encoding(value: Any) -> bool:
    try:
        bytes(4).decode(value, "ignore")  # Unlike a look-up, this refuses codecs such as zip.
        codecs.getincrementaldecoder(value)
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _are_columns(value: Any) -> bool:
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        return False
    return all(isinstance(column, str) or (isinstance(column, int) and _is_count(column)) for column in value)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("skip_rows", "first_id", "num_nodes"), (_is_count, "a whole number from 0")),
    **dict.fromkeys(("header", "undirected"), (lambda value: isinstance(value, bool), "True or False")),
    "delimiter": (_is_delimiter, "one character"),
    "comments": (lambda value: isinstance(value, str), "a string of characters"),
    "columns": (_are_columns, "two or three titles or positions from 0"),
    "decimal": (lambda value: value in (".", ","), "'.' or ','"),
    "encoding": (_is_encoding, "the name of a text encoding"),
    "ids": (lambda value: value in ("integers", "names"), "'integers' or 'names'"),
}


@dataclass(frozen=True)
class Options:
    """`load`'s arguments for edge lists."""

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    comments: str | None = None
    columns: Sequence[int | str] | None = None
    decimal: str | None = None
    encoding: str | None = None
    ids: str | None = None
    first_id: int | None = None
    num_nodes: int | None = None
    undirected: bool = False

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            is_valid, wanted = _RULES[name]
            if not is_valid(value):
                raise ValueError(f"{name} must be {wanted}, not {value!r}")

    def given(self) -> dict[str, Any]:
        """The options that are not at their default."""
        return {name: value for name, value in vars(self).items() if value is not getattr(Options, name)}

    @property
    def comment_marks(self) -> tuple[str, ...]:
        return COMMENT_MARKS if self.comments is None else tuple(self.comments)
