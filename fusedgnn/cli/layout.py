"""`fusedgnn layout`."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fusedgnn.cli import flags
from fusedgnn.cli.nodes import Nodes
from fusedgnn.cli.output import JsonFlag, print_json, print_rows, progress_bar, summary

_COLOURS = 9


def layout(
    data: flags.Data = "demo",
    output: Annotated[Path | None, Option("--output", "-o", help="The coordinates: .csv or .parquet.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the graph in this .png or .svg file.")] = None,
    dim: Annotated[int, Option(min=2, max=3, help="A plot shows the first two.")] = 2,
    iterations: Annotated[int, Option(min=1, help="For each level.")] = 60,
    seed: flags.Seed = 0,
    label_file: flags.LabelFile = None,
    label_column: flags.LabelColumn = None,
    bipartite: flags.Bipartite = None,
    time_column: flags.TimeColumn = None,
    edge_features: flags.EdgeFeatures = None,
    as_json: JsonFlag = False,
) -> None:
    """Place the nodes by a force-directed layout. A plot colours them by their labels, or else by their side."""
    if not (output or plot):
        raise ValueError("give --output for the coordinates, --plot for a picture, or both")
    flags.check_results(output, data, label_file)
    flags.check_plot(plot, data, label_file)
    from fusedgnn import algorithms

    options = flags.load_options(bipartite, time_column, edge_features, None, label_file, label_column)
    nodes, start = Nodes(data, **options), time.perf_counter()
    with progress_bar("layout") as advance:
        points = algorithms.layout(nodes.graph, dim, iterations=iterations, seed=seed, progress=advance)
    report = nodes.report(seconds=time.perf_counter() - start, output=output and str(output), plot=plot and str(plot))
    if output:
        nodes.write(output, 7, **dict(zip("xyz", points.T, strict=False)))
    if plot:
        from fusedgnn.bench import plots

        plots.draw_graph(points.numpy()[:, :2], nodes.data.edge_index.numpy(), plot, _groups(nodes.data))
    print_json(report) if as_json else print_rows(summary(report))


def _groups(data: Any) -> dict[str, Any]:
    """The nodes of each colour, under its name in the legend. Numeric labels go by their quartiles."""
    import numpy as np

    y, names = data.y, data.get("label_names")
    if y is None or data.batch is not None or y.numel() != data.num_nodes:
        sides = enumerate(("source", "target")) if "node_type" in data and "node_id" in data else ()
        return {name: data.node_type.numpy() == side for side, name in sides}
    y = y.flatten().numpy()
    known = ~np.isnan(y) if y.dtype.kind == "f" else y >= 0
    values, counts = np.unique(y[known], return_counts=True)
    if y.dtype.kind == "f" and len(values) > _COLOURS:
        quarter = np.searchsorted(np.quantile(y[known], (0.25, 0.5, 0.75)), y)
        masks = [mask for index in range(4) if (mask := known & (quarter == index)).any()]
        return {f"{y[mask].min():.4g} to {y[mask].max():.4g}": mask for mask in masks}
    shown = np.sort(values[np.argsort(-counts, kind="stable")[: _COLOURS - (len(values) > _COLOURS)]])
    groups = {names[value] if names and y.dtype.kind != "f" else f"{value:.10g}": y == value for value in shown}
    rest = known & ~np.isin(y, shown)
    return groups | ({f"{len(values) - len(shown)} other labels": rest} if rest.any() else {})
