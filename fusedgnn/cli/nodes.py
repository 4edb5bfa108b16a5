"""What the commands that give a result for each node share: ids, progress and output files."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedgnn.cli.output import title
from fusedgnn.cli.tables import PLAIN_TEXT, TABLES, write_table

DataArgument = Annotated[
    str, typer.Argument(help="A file, a folder, or a name such as cora. Options follow a colon: edges.csv:header=True.")
]
Undirected = Annotated[bool, typer.Option("--undirected", help="Add the reverse of each one-way edge.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
FeatureFile = Annotated[str | None, typer.Option(help="A table of node features, matched by node id.")]
LabelFile = Annotated[str | None, typer.Option(help="A table of node labels, matched by node id.")]
LabelColumn = Annotated[str | None, typer.Option(help="The labels' column, in --label-file or else --feature-file.")]
Bipartite = Annotated[bool | None, typer.Option(help="Whether sources and targets are two kinds of node.")]
TimeColumn = Annotated[str | None, typer.Option("--time", help="The edges' column of times: a title, or from 0.")]
EdgeFeatures = Annotated[str | None, typer.Option(help="The edges' columns of features, as in amount,kind.")]
REPORT_VERSION = 1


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


class Nodes:
    """A loaded graph, and its nodes' ids as the file spells them."""

    def __init__(self, path_or_name: str, undirected: bool = False, **options: Any) -> None:
        import fusedgnn

        data = self.data = fusedgnn.load(path_or_name, undirected=undirected, **options)
        self.graph = fusedgnn.Graph.from_edge_index(data.edge_index, data.num_nodes)
        first = data.get("first_id", 0)
        ids = data.get("node_id", range(first, first + data.num_nodes))
        self.has_own_ids = "node_id" in data or first != 0
        self.ids: Sequence[Any] = ids.tolist() if hasattr(ids, "tolist") else ids
        is_bipartite = "node_type" in data and "node_id" in data
        self.sides = [("source", "target")[side] for side in data.node_type.tolist()] if is_bipartite else None

    def name(self, node: int) -> Any:
        """Where it must stand alone, an id of a bipartite graph comes after its side: "target:7"."""
        return f"{self.sides[node]}:{self.ids[node]}" if self.sides else self.ids[node]

    def position(self, option: str, text: str) -> int:
        if self.sides:
            found = [node for node, own in enumerate(self.ids) if text in (str(own), self.name(node))]
            if len(found) > 1:
                raise ValueError(f"{option}: both sides have a node {text}; write source:{text} or target:{text}")
            if found:
                return found[0]
        with suppress(ValueError):
            return self.ids.index(text if self.ids and isinstance(self.ids[0], str) else int(text))
        with suppress(ValueError):  # 12 also finds the id typed as 0012.
            return [int(own) for own in self.ids].index(int(text))
        known = f"its ids run from {self.ids[0]} to {self.ids[-1]}" if self.ids else "it has none"
        raise ValueError(f"{option}: {self.data.name} has no node {text}; {known}")

    def report(self, **results: Any) -> dict[str, Any]:
        data = self.data
        return {
            "version": REPORT_VERSION,
            "data": data.name,
            "nodes": data.num_nodes,
            "edges": data.num_edges,
            **results,
        }

    def write(self, path: Path, digits: int | None = None, **results: Any) -> None:
        from fusedgnn.data import to_table

        write_table(path, to_table(self.data, **results), digits)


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


def summary(report: dict[str, Any]) -> dict[str, object]:
    rows = {name: value for name, value in report.items() if name != "version" and not isinstance(value, list | None)}
    return {title(name): f"{value:.4g}" if isinstance(value, float) else value for name, value in rows.items()}


@contextmanager
def progress_bar(name: str) -> Iterator[Callable[[int, int], None]]:
    """A live bar on a terminal; in a log, a line for each tenth."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    with nullcontext() if bar.disable else bar:  # some versions of rich end even a disabled bar with a blank line
        task = bar.add_task(name, total=None)

        def advance(done: int, total: int) -> None:
            if bar.disable and 10 * done // total > 10 * int(bar.tasks[task].completed) // total:
                print(f"{name} {done / total:.0%}", file=sys.stderr)
            bar.update(task, completed=done, total=total)

        yield advance
