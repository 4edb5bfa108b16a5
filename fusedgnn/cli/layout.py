"""`fusedgnn layout`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from fusedgnn.cli.nodes import (
    Bipartite,
    DataArgument,
    EdgeFeatures,
    Nodes,
    Seed,
    TimeColumn,
    check_output,
    load_options,
    progress_bar,
    summary,
)
from fusedgnn.cli.output import JsonFlag, print_json, print_rows


def layout(
    data: DataArgument = "demo",
    output: Annotated[Path | None, Option("--output", "-o", help="Write the coordinates here, as CSV.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the graph in this .png or .svg file.")] = None,
    dim: Annotated[int, Option(min=2, max=3, help="A plot shows the first two.")] = 2,
    iterations: Annotated[int, Option(min=1, help="For each level.")] = 60,
    seed: Seed = 0,
    bipartite: Bipartite = None,
    time_column: TimeColumn = None,
    edge_features: EdgeFeatures = None,
    as_json: JsonFlag = False,
) -> None:
    """Place the nodes by a force-directed layout."""
    from fusedgnn import algorithms

    if not (output or plot):
        raise ValueError("give --output for the coordinates, --plot for a picture, or both")
    check_output("--output", output, data)
    check_output("--plot", plot, data)
    if plot:
        from fusedgnn.bench import plots

        plots.format_of(plot)
    nodes, start = Nodes(data, **load_options(bipartite, time_column, edge_features)), time.perf_counter()
    with progress_bar("layout") as advance:
        points = algorithms.layout(nodes.graph, dim, iterations=iterations, seed=seed, progress=advance)
    report = nodes.report(seconds=time.perf_counter() - start, output=output and str(output), plot=plot and str(plot))
    if output:
        nodes.write_csv(output, list("xyz"[:dim]), ([f"{value:.7g}" for value in row] for row in points.tolist()))
    if plot:
        plots.draw_graph(points.numpy()[:, :2], nodes.data.edge_index.numpy(), plot)
    print_json(report) if as_json else print_rows(summary(report))
