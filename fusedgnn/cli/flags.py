"""The options that several commands have, and the checks of their values."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from fusedgnn.cli.tables import PLAIN_TEXT, TABLES

Data = Annotated[
    str, Argument(help="A file, a folder, or a name such as cora. Options follow a colon: edges.csv:header=True.")
]
Undirected = Annotated[bool, Option("--undirected", help="Add the reverse of each one-way edge.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.")]
FeatureFile = Annotated[str | None, Option(help="A table of node features, matched by node id.")]
LabelFile = Annotated[str | None, Option(help="A table of node labels, matched by node id.")]
LabelColumn = Annotated[str | None, Option(help="The labels' column, in --label-file or else --feature-file.")]
Bipartite = Annotated[bool | None, Option(help="Whether sources and targets are two kinds of node.")]
TimeColumn = Annotated[str | None, Option("--time", help="The edges' column of times: a title, or from 0.")]
EdgeFeatures = Annotated[str | None, Option(help="The edges' columns of features, as in amount,kind.")]


def load_options(
    bipartite: bool | None,
    time: str | None,
    edge_features: str | None,
    features: str | None = None,
    labels: str | None = None,
    label: str | None = None,
    split_column: str | None = None,
) -> dict[str, Any]:
    """The flags that were given, as arguments of `fusedgnn.load`."""

    def column(text: str | None) -> int | str | None:
        return int(text) if text and text.isascii() and text.isdigit() else text

    columns = edge_features and [column(text.strip()) for text in edge_features.split(",")]
    options = {"bipartite": bipartite, "time": column(time), "edge_features": columns}
    options |= {"features": features, "labels": labels, "label": column(label), "split_column": column(split_column)}
    return {name: value for name, value in options.items() if value is not None}


def listed(option: str, text: str, kind: Callable[[str], Any]) -> tuple[Any, ...]:
    try:
        return tuple(map(kind, text.split(",")))
    except ValueError:
        raise BadParameter(f"{text!r} is not a list of numbers with commas", param_hint=option) from None


def check_choice(option: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


def check_output(option: str, path: Path | None, *inputs: str | Path | None) -> None:
    """Before the work starts, so that none is lost."""
    from fusedgnn.data.options import split_path

    if path is not None and path.is_dir():
        raise ValueError(f"{option}: {path} is a folder, not a file")
    for source in (os.path.expanduser(split_path(str(name))[0]) for name in inputs if name):
        if path is not None and path.exists() and os.path.exists(source) and path.samefile(source):
            raise ValueError(f"{option}: {path} is the input")


def check_results(path: Path | None, *inputs: str | Path | None, formats: Sequence[str] = ()) -> None:
    """For --output, which takes a table, or one of the command's own `formats`."""
    check_output("--output", path, *inputs)
    known = (*TABLES, *(formats or PLAIN_TEXT))
    if path is not None and path.suffix.lower() not in known:
        raise ValueError(f"--output: cannot write {path.suffix} files; name one of {', '.join(filter(None, known))}")


def check_plot(path: Path | None, *inputs: str | Path | None) -> None:
    check_output("--plot", path, *inputs)
    if path:
        from fusedgnn.bench.plots import format_of

        format_of(path)
