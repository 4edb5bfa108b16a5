"""`fusedgnn bfs`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fusedgnn.cli import flags
from fusedgnn.cli.nodes import Nodes
from fusedgnn.cli.output import JsonFlag, print_json, print_rows, summary

_LEVELS_SHOWN = 20


def bfs(
    data: flags.Data = "demo",
    source: Annotated[str | None, Option(help="A node, by the file's own id. Default: the first.")] = None,
    direction: Annotated[str, Option(help="auto, top-down or bottom-up.")] = "auto",
    undirected: flags.Undirected = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Distances and parents: .csv or .parquet.")] = None,
    bipartite: flags.Bipartite = None,
    time_column: flags.TimeColumn = None,
    edge_features: flags.EdgeFeatures = None,
    as_json: JsonFlag = False,
) -> None:
    """Search breadth first, along the edges' direction."""
    flags.check_choice("--direction", direction, ("auto", "top-down", "bottom-up"))
    flags.check_results(output, data)
    from fusedgnn import algorithms

    nodes = Nodes(data, undirected, **flags.load_options(bipartite, time_column, edge_features))
    start = 0 if source is None else nodes.position("--source", source)
    found = algorithms.bfs(nodes.graph, start, direction)
    if output:
        parents = [nodes.name(parent) if parent >= 0 else None for parent in found.parent.tolist()]
        nodes.write(output, distance=found.distance, parent=parents)
    reached, levels = sum(level.nodes for level in found.trace), [level._asdict() for level in found.trace]
    report = nodes.report(source=nodes.name(start), reached=reached, depth=len(levels) - 1, levels=levels)
    if as_json:
        print_json(report)
        return
    shown = {
        f"level {depth}": f"{level.nodes:,} nodes, {level.edges:,} edges, {level.direction}"
        for depth, level in enumerate(found.trace[:_LEVELS_SHOWN])
    }
    print_rows(summary(report) | shown | ({"further levels": "see --json"} if len(levels) > _LEVELS_SHOWN else {}))
