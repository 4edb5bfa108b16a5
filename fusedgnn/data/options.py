"""The readers' options. Their annotations say what each may be, and how it is spelled after a path."""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

Column = int | str
Columns = Sequence[Column]
Matrices = Literal["matrix-market", "metis", "npz"]
Format = Literal["edge-list", "adjacency-list", "parquet", "graphml", "gexf", "gml", "pajek", "dimacs", Matrices]
TEXT_ONLY = ("delimiter", "header", "skip_rows", "comments", "encoding", "sheet")
_WORDS = {int: "a whole number from 0", str: "text", bool: "True or False", Columns: "titles or positions from 0"}


@dataclass(frozen=True)
class TextOptions:
    """How a table is written down."""

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    comments: str | None = None
    columns: Columns | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    categories: Columns | None = None
    feature_encoding: dict | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if not _fits(value, _KINDS[name]) or (name == "delimiter" and not re.fullmatch('[^"\r\n\0]+', value)):
                kinds = (kind for kind in get_args(_KINDS[name]) or [_KINDS[name]] if kind is not type(None))
                wanted = " or ".join(_WORDS.get(kind) or str(get_args(kind) or kind) for kind in kinds)
                raise ValueError(f"{name} must be {wanted}, not {value!r}")

    @classmethod
    def of(cls, source: Any, given: dict[str, Any], without: Collection[str] = ()) -> tuple[Any, Self]:
        """A path without the options that follow it, as in "a.csv:header=True,columns=from,to"; and all options."""
        source, settings = split_path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else (source, "")
        pairs = (setting.partition("=") for setting in re.split(", ?(?=[a-z_-]+=)", settings) if setting)
        typed = [(name := key.replace("-", "_"), _parse(text, _KINDS.get(name))) for key, _, text in pairs]
        allowed, options = [name for name in vars(cls()) if name not in without], dict[str, Any]()
        for name, value in [*given.items(), *typed]:
            where = source if isinstance(source, str) else f"the {type(source).__name__}"
            if name not in allowed:
                raise ValueError(f"{where}: has no option {name}=; its options are {', '.join(allowed)}")
            if options.setdefault(name, value) is not value and options[name] != value:
                raise ValueError(f"{where}: {name}= is given twice")
        return source, cls(**options)

    def given(self) -> dict[str, Any]:
        """The options that are not at their default."""
        return {name: value for name, value in vars(self).items() if value is not getattr(type(self), name)}

    def refuse(self, where: object, kind: str, *names: str, but: Collection[str] = ()) -> None:
        """An option that has no effect is an error. Without `names`, that is each one outside `but`."""
        for name, value in self.given().items():
            holds_for_any = name in ("feature_encoding", "undirected") or (name, value) == ("bipartite", False)
            if name in names or not (names or name in but or holds_for_any):
                raise ValueError(f"{where}: {name}= does not apply to {kind}")


@dataclass(frozen=True)
class Options(TextOptions):
    """`load`'s arguments for the graph."""

    ids: Literal["integers", "names"] | None = None
    first_id: int | None = None
    num_nodes: int | None = None
    undirected: bool = False
    bipartite: bool | None = None
    time: Column | None = None
    edge_features: Columns | None = None
    format: Format | None = None
    split: str | None = None


@dataclass(frozen=True)
class NodeOptions(TextOptions):
    """The options of a table of features or labels."""

    id_column: Column | None = None
    first_id: int | None = None
    order: Literal["ascending"] | None = None
    ignore: Columns | None = None
    unknown: Literal["add", "drop"] | None = None
    duplicates: Literal["first", "last"] | None = None
    missing: Literal["zeros", "mean"] | None = None
    kind: Literal["classes", "values", "multi-label"] | None = None
    unlabelled: str | None = None
    side: Literal["source", "target"] | None = None
    label: Column | None = None

    @property
    def is_by_row(self) -> bool:
        return self.first_id is not None or self.order is not None


_KINDS = get_type_hints(Options) | get_type_hints(NodeOptions)


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return isinstance(value, str) and value in get_args(kind)
    if kind == Columns:
        return isinstance(value, tuple | list) and bool(value) and all(_fits(item, Column) for item in value)
    if kind is int:
        return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**62
    return any(_fits(value, each) for each in get_args(kind)) if get_args(kind) else isinstance(value, kind)


def _parse(text: str, kind: Any) -> Any:
    """Messages spell options as Python does, and a shell may or may not take the quotation marks off."""
    if Columns in (kinds := get_args(kind) or [kind]):
        items = (text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text).split(",")
        return tuple(_parse(item.strip(), Column) for item in items if item.strip())
    if int in kinds and re.fullmatch("[0-9]{1,30}", text):
        return int(text)
    text = text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
    words: dict[str, Any] = {"true": True, "false": False} if bool in kinds else {"tab": "\t", "\\t": "\t"}
    return words.get(text.lower(), text)


def split_path(text: str) -> tuple[str, str]:
    """The path and the options in "edges.csv:header=True", unless a file has that very name."""
    ends = [len(text), *(colon.start() for colon in re.finditer(":(?=[a-z_-]+=)", text))]
    end = next((end for end in ends if os.path.exists(os.path.expanduser(text[:end]))), len(text))
    return text[:end], text[end + 1 :]


def remember(data: Any, role: str, source: Any, options: dict[str, Any]) -> None:
    """Keeps the options that were given for a file in `data.reading`, as plain values."""
    if options := {name: value for name, value in options.items() if name not in ("feature_encoding", "split")}:
        plain = json.loads(json.dumps(options, default=int))
        data.reading = getattr(data, "reading", {}) | {role: {"suffix": suffix_of(source), "options": plain}}


def suffix_of(source: Any) -> str | None:
    return Path(split_path(os.fsdecode(source))[0]).suffix.lower() if isinstance(source, str | os.PathLike) else None


def with_example(message: str, sources: Sequence[Any]) -> str:
    """Ends a message that asks for an option with the spelling that works in every call and command."""
    named = re.search(rf"\bpass\b.*?\b((?:{'|'.join(_KINDS)})=)('[^']*'|\w*)", message)
    for path, settings in (split_path(os.fsdecode(each)) for each in sources if isinstance(each, str | os.PathLike)):
        if named and re.match(rf"{re.escape(str(Path(os.path.expanduser(path))))}[:,]", message):
            example = f"{Path(path).name}:{settings}{',' if settings else ''}{named[1]}{named[2] or '...'}"
            return message if named[1] == "label=" else f"{message} (options can follow the path, as in {example})"
    return message
