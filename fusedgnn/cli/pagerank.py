"""`fusedgnn pagerank`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fusedgnn.cli import flags
from fusedgnn.cli.nodes import Nodes
from fusedgnn.cli.output import JsonFlag, print_json, print_rows, progress_bar, summary


def pagerank(
    data: flags.Data = "demo",
    damping: Annotated[float, Option(min=0, max=1, help="The probability of following an edge.")] = 0.85,
    personalize: Annotated[list[str] | None, Option(help="Jump only to this node; may be repeated.")] = None,
    weights: Annotated[bool, Option(help="Use the file's edge weights, if it has any.")] = True,
    undirected: flags.Undirected = False,
    tolerance: Annotated[float, Option(min=0, help="Of an iteration's change, summed over the nodes.")] = 1e-8,
    max_iterations: Annotated[int, Option(min=1)] = 1000,
    top: Annotated[int, Option(min=0, help="How many nodes to print.")] = 10,
    output: Annotated[Path | None, Option("--output", "-o", help="Write every rank here: .csv or .parquet.")] = None,
    bipartite: flags.Bipartite = None,
    time_column: flags.TimeColumn = None,
    edge_features: flags.EdgeFeatures = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank the nodes by PageRank."""
    flags.check_results(output, data)
    import torch

    from fusedgnn import algorithms

    nodes, jumps = Nodes(data, undirected, **flags.load_options(bipartite, time_column, edge_features)), None
    if personalize:
        jumps = torch.zeros(len(nodes.ids))
        jumps[[nodes.position("--personalize", node) for node in personalize]] = 1
    steps = []
    with progress_bar("pagerank") as advance:

        def count(done: int, total: int) -> None:
            steps.append(done)
            advance(done, total)

        weight = nodes.data.edge_weight if weights else None
        limits: dict[str, Any] = {"tolerance": tolerance, "max_iterations": max_iterations}
        ranks = algorithms.pagerank(
            nodes.graph, damping, weight=weight, personalization=jumps, progress=count, **limits
        )
    if output:
        nodes.write(output, rank=ranks)
    best = ranks.argsort(descending=True, stable=True)[:top].tolist()
    report = nodes.report(iterations=len(steps), top=[{"node": nodes.name(i), "rank": float(ranks[i])} for i in best])
    if as_json:
        print_json(report)
    else:
        print_rows(summary(report) | {f"node {row['node']}": f"{row['rank']:.6g}" for row in report["top"]})
