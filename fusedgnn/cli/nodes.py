"""What the commands that give a result for each node share: ids, progress and output files."""

import csv
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

DataArgument = Annotated[
    str, typer.Argument(help="A file, a folder, or a name such as cora. Options follow a colon: edges.csv:header=True.")
]
Undirected = Annotated[bool, typer.Option("--undirected", help="Add the reverse of each one-way edge.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
FeatureFile = Annotated[str | None, typer.Option(help="Node features: CSV or .npy, matched by node id.")]
LabelFile = Annotated[str | None, typer.Option(help="Node labels: CSV or .npy, matched by node id.")]
REPORT_VERSION = 1


def node_files(features: str | None, labels: str | None) -> dict[str, str]:
    """As arguments of `fusedgnn.load`."""
    return {name: path for name, path in (("features", features), ("labels", labels)) if path is not None}


class Nodes:
    """A loaded graph, and its nodes' ids as the file spells them."""

    def __init__(self, path_or_name: str, undirected: bool = False, **files: str) -> None:
        from torch_geometric.utils import to_undirected

        import fusedgnn

        data = self.data = fusedgnn.load(path_or_name, **files)
        if undirected:
            data.edge_index, data.edge_weight = to_undirected(data.edge_index, data.edge_weight, data.num_nodes, "max")
        self.graph = fusedgnn.Graph.from_edge_index(data.edge_index, data.num_nodes)
        first = data.get("first_id", 0)
        ids = data.get("node_id", range(first, first + data.num_nodes))
        self.has_own_ids = "node_id" in data or first != 0
        self.ids: Sequence[Any] = ids.tolist() if hasattr(ids, "tolist") else ids

    def position(self, option: str, text: str) -> int:
        try:
            return self.ids.index(text if self.ids and isinstance(self.ids[0], str) else int(text))
        except ValueError:
            known = f"its ids run from {self.ids[0]} to {self.ids[-1]}" if self.ids else "it has none"
            raise ValueError(f"{option}: {self.data.name} has no node {text}; {known}") from None

    def report(self, **results: Any) -> dict[str, Any]:
        data = self.data
        return {
            "version": REPORT_VERSION,
            "data": data.name,
            "nodes": data.num_nodes,
            "edges": data.num_edges,
            **results,
        }

    def write_csv(self, path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        from fusedgnn.native import write_atomically

        with write_atomically(path, "w") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["node", *header])
            writer.writerows([node, *row] for node, row in zip(self.ids, rows, strict=True))


def check_output(option: str, path: Path | None, data: str) -> None:
    """Before the work starts, so that none is lost."""
    from fusedgnn.data.options import split_path

    if path is not None and path.is_dir():
        raise ValueError(f"{option}: {path} is a folder, not a file")
    source = Path(os.path.expanduser(split_path(data)[0]))
    if path is not None and path.exists() and os.path.exists(source) and path.samefile(source):
        raise ValueError(f"{option}: {path} is the input")


def summary(report: dict[str, Any]) -> dict[str, object]:
    rows = {name: value for name, value in report.items() if name != "version" and not isinstance(value, list | None)}
    return {
        name.replace("_", " "): f"{value:.4g}" if isinstance(value, float) else value for name, value in rows.items()
    }


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A live bar on a terminal; in a log, a line for each tenth."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)

        def advance(done: int, total: int) -> None:
            if bar.disable and 10 * done // total > 10 * int(bar.tasks[task].completed) // total:
                print(f"{title} {done / total:.0%}", file=sys.stderr)
            bar.update(task, completed=done, total=total)

        yield advance
