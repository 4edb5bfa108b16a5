"""The readers' options: what each may be, and how they are spelled after a path."""

import codecs
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**62


def _is_encoding(value: Any) -> bool:
    try:
        bytes(4).decode(value, "ignore")  # Unlike a look-up, this refuses codecs such as zip.
        codecs.getincrementaldecoder(value)
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _is_column(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, int) and _is_count(value))


def _unquoted(text: str) -> str:
    """Messages spell options as Python does, and a shell may or may not take the quotation marks off."""
    text = text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
    return "\t" if text in ("tab", "\\t") else text


def _count(text: str) -> int | str:
    return int(text) if re.fullmatch("[0-9]{1,30}", text) else _unquoted(text)


def _columns(text: str) -> tuple[int | str, ...]:
    inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    return tuple(_count(column.strip()) for column in inner.split(",") if column.strip())


class _Rule(NamedTuple):
    is_valid: Callable[[Any], object]
    wanted: str
    parse: Callable[[str], Any] = _unquoted


def _one_of(*choices: str) -> _Rule:
    return _Rule(lambda value: value in choices, " or ".join(map(repr, choices)))


_FORMATS: tuple[str, ...] = ("edge-list", "adjacency-list", "matrix-market", "metis", "npz", "parquet")
_FORMATS += ("graphml", "gexf", "gml", "pajek", "dimacs")
_FLAG_WORDS = {"true": True, "false": False}
_COUNT = _Rule(_is_count, "a whole number from 0", _count)
_FLAG = _Rule(lambda value: isinstance(value, bool), "True or False", lambda text: _FLAG_WORDS.get(text.lower(), text))
_TEXT = _Rule(lambda value: isinstance(value, str), "a string of characters")
_COLUMNS = _Rule(
    lambda v: isinstance(v, tuple | list) and v and all(map(_is_column, v)), "titles or positions from 0", _columns
)
_RULES = {
    **dict.fromkeys(("skip_rows", "first_id", "num_nodes"), _COUNT),
    **dict.fromkeys(("header", "undirected", "bipartite"), _FLAG),
    **dict.fromkeys(("comments", "unlabelled", "split", "date_format", "sheet"), _TEXT),
    **dict.fromkeys(("columns", "ignore", "edge_features", "categories"), _COLUMNS),
    **dict.fromkeys(("id_column", "time", "label"), _Rule(_is_column, "a title or a position from 0", _count)),
    "feature_encoding": _Rule(lambda value: isinstance(value, dict), "the feature_encoding of loaded data"),
    "format": _one_of(*_FORMATS),
    "side": _one_of("source", "target"),
    "delimiter": _Rule(
        lambda value: isinstance(value, str) and re.fullmatch('[^"\r\n\0]+', value), "one or more characters"
    ),
    "encoding": _Rule(_is_encoding, "the name of a text encoding"),
    "decimal": _one_of(".", ","),
    "ids": _one_of("integers", "names"),
    "order": _one_of("ascending"),
    "unknown": _one_of("add", "drop"),
    "duplicates": _one_of("first", "last"),
    "missing": _one_of("zeros", "mean"),
    "kind": _one_of("classes", "values", "multi-label"),
}
TEXT_ONLY = ("delimiter", "header", "skip_rows", "comments", "encoding", "sheet")
_NEXT_OPTION = re.compile(r", ?(?=[a-z_-]+=)")
_NAMED_OPTION = re.compile(rf"\bpass\b.*?\b((?:{'|'.join(_RULES)})=)('[^']*'|\w*)")


@dataclass(frozen=True)
class TextOptions:
    """How a table is written down."""

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    comments: str | None = None
    columns: Sequence[int | str] | None = None
    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    categories: Sequence[int | str] | None = None
    feature_encoding: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if not _RULES[name].is_valid(value):
                raise ValueError(f"{name} must be {_RULES[name].wanted}, not {value!r}")

    def given(self) -> dict[str, Any]:
        """The options that are not at their default."""
        return {name: value for name, value in vars(self).items() if value is not getattr(type(self), name)}

    def refuse(self, where: object, kind: str, *names: str, but: Collection[str] = ()) -> None:
        """An option that has no effect is an error. Without `names`, that is each one outside `but`."""
        for name in self.given():
            if name in names or not (names or name in (*but, "feature_encoding", "undirected")):
                raise ValueError(f"{where}: {name}= does not apply to {kind}")

    @property
    def comment_marks(self) -> tuple[str, ...]:
        return tuple("#%" if self.comments is None else self.comments)


@dataclass(frozen=True)
class Options(TextOptions):
    """`load`'s arguments for the graph."""

    ids: str | None = None
    first_id: int | None = None
    num_nodes: int | None = None
    undirected: bool = False
    bipartite: bool | None = None
    time: int | str | None = None
    edge_features: Sequence[int | str] | None = None
    format: str | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns is not None and len(self.columns) not in (2, 3):
            raise ValueError(f"columns must be two or three titles or positions from 0, not {self.columns!r}")


@dataclass(frozen=True)
class NodeOptions(TextOptions):
    """The options of a file of features or labels."""

    id_column: int | str | None = None
    first_id: int | None = None
    order: str | None = None
    ignore: Sequence[int | str] | None = None
    unknown: str | None = None
    duplicates: str | None = None
    missing: str | None = None
    kind: str | None = None
    unlabelled: str | None = None
    side: str | None = None
    label: int | str | None = None

    @property
    def is_by_row(self) -> bool:
        return self.first_id is not None or self.order is not None


def fold(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def split_path(text: str) -> tuple[str, str]:
    """The path and the options in "edges.csv:header=True", unless a file has that very name."""
    if not os.path.exists(os.path.expanduser(text)):
        for colon in re.finditer(":(?=[a-z_-]+=)", text):
            if os.path.exists(os.path.expanduser(text[: colon.start()])):
                return text[: colon.start()], text[colon.end() :]
    return text, ""


def parse(settings: str, allowed: Collection[str], where: object) -> dict[str, Any]:
    """Options as they follow a path: "header=True,columns=from,to,delimiter=;"."""
    parsed: dict[str, Any] = {}
    for setting in _NEXT_OPTION.split(settings) if settings else ():
        name, _, value = setting.partition("=")
        name = name.replace("-", "_")
        if name not in allowed:
            raise ValueError(f"{where}: has no option {name}=; its options are {', '.join(allowed)}")
        if name in parsed:
            raise ValueError(f"{where}: {name}= is given twice")
        parsed[name] = _RULES[name].parse(value)
    return parsed


@contextmanager
def showing_where_options_go(text: str) -> Iterator[None]:
    """Ends a message that asks for an option with the spelling that works in every call and command."""
    try:
        yield
    except ValueError as error:
        if text and (named := _NAMED_OPTION.search(str(error))):
            path, settings = split_path(text)
            example = f"{Path(path).name}:{settings}{',' * bool(settings)}{named[1]}{named[2] or '...'}"
            error.args = (f"{error} (options can follow the path, as in {example})",)
        raise
