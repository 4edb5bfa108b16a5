"""`fusedgnn partition`."""

from __future__ import annotations

import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fusedgnn.cli import flags
from fusedgnn.cli.nodes import Nodes
from fusedgnn.cli.output import JsonFlag, print_json, print_table, printable
from fusedgnn.cli.tables import is_table

if TYPE_CHECKING:
    from fusedgnn.partition import Footprint, Partition, Topology

_METHODS = ("block", "metis", "scotch", "embedding", "balanced")
_METHOD_HELP = (
    "block, metis, scotch, embedding or balanced, or one for each level, as in scotch,balanced. Repeat it to compare; "
    "the last is written. By default all are compared, and balanced is written."
)


def partition(
    data: flags.Data = "demo",
    parts: Annotated[str, Option(help="A number, or a shape such as 4x1472, outermost level first.")] = "4",
    kind: Annotated[str, Option("--topology", help="How parts are linked: tree, mesh, torus or hypercube.")] = "tree",
    method: Annotated[list[str] | None, Option(help=_METHOD_HELP)] = None,
    costs: Annotated[str | None, Option(help="Of an entry on each level; 10,1 for two levels by default.")] = None,
    balance: Annotated[str, Option(help="Give each part equally many nodes, or edges.")] = "nodes",
    imbalance: Annotated[float, Option(help="The share by which balanced may stray from equal parts.")] = 0.05,
    effort: Annotated[float, Option(help="Scales the time that balanced spends on refinement.")] = 1.0,
    memory_limit: Annotated[str | None, Option(help="For each part, halo included, such as 624KiB.")] = None,
    width: Annotated[int, Option(min=1, help="The float32 values of a node, for counting memory.")] = 1,
    undirected: flags.Undirected = False,
    feature_file: flags.FeatureFile = None,
    label_file: flags.LabelFile = None,
    seed: flags.Seed = 0,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the partition: .npz, or each node's part as .csv or .parquet.")
    ] = None,
    shards: Annotated[Path | None, Option(help="Write a shard for each rank in this folder, for train.")] = None,
    plot: Annotated[Path | None, Option(help="Draw volumes, message sizes and memory in this .png or .svg.")] = None,
    label_column: flags.LabelColumn = None,
    bipartite: flags.Bipartite = None,
    time_column: flags.TimeColumn = None,
    edge_features: flags.EdgeFeatures = None,
    as_json: JsonFlag = False,
) -> None:
    """Cut a graph into parts, compare the methods, and write shards."""
    _check_spelling(parts, kind, method or (), balance)
    _check_destinations(output, shards, plot, data, feature_file, label_file)
    from fusedgnn import partition as library
    from fusedgnn.partition.partitioning import NoFitError, level_methods
    from fusedgnn.streaming import parse_size

    topologies = {name: _topology(parts, kind, costs, name) for name in method or library.METHODS}
    for topology in topologies.values():
        level_methods(topology, "balanced")
    chosen = (method or library.METHODS)[-1]
    limit = None if memory_limit is None else parse_size(memory_limit)
    footprint = library.Footprint.of_width(width)

    options = flags.load_options(bipartite, time_column, edge_features, feature_file, label_file, label_column)
    nodes = Nodes(data, undirected, **options)
    settings: dict[str, Any] = {"balance": balance, "imbalance": imbalance, "effort": effort, "seed": seed}
    found, rows = {}, []
    for name, topology in topologies.items():
        print(f"partitioning with {name}", file=sys.stderr)
        try:
            _import_libraries(topology)
            start = time.perf_counter()
            with _ended_by_ctrl_c():
                found[name] = library.partition(
                    nodes.graph, topology, memory_limit=limit, footprint=footprint, **settings
                )
            rows.append({"method": name, "seconds": time.perf_counter() - start, **_figures(found[name], footprint)})
        except (ImportError, NoFitError) as error:
            # One method's failure need not end a comparison.
            if name == chosen and (output or shards or not found):
                raise
            rows.append({"method": name, "error": str(error)})

    if output and is_table(output):
        nodes.write(output, part=found[chosen].assignment)
    elif output:
        found[chosen].save(output)
    if shards:
        from fusedgnn.distributed import write_shards

        write_shards(nodes.data, found[chosen], shards)
    title = f"{nodes.data.name} in {topology} part{'s' * (topology.num_parts > 1)}"
    if plot:
        from fusedgnn.bench.plots import write
        from fusedgnn.partition.plots import figure

        write(figure(found, title, footprint, limit), plot)

    files = {name: path and str(path) for name, path in {"output": output, "shards": shards, "plot": plot}.items()}
    memory = {"memory_limit": limit, "footprint": asdict(footprint)}
    report = nodes.report(parts=topology.shape, topology=kind, costs=topology.costs, **settings, **memory, methods=rows)
    if as_json:
        print_json(report | files | {"written": chosen if output or shards else None})
        return
    print(f"{printable(title)}: {report['nodes']:,} nodes, {report['edges']:,} edges\n")
    _print_comparison(rows, balance, kind)
    for name, path in files.items():
        if path:
            print(f"{name}: {path}" + f" ({chosen})" * (name != "plot"))


@contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Python's handler would wait for METIS or SCOTCH to return. No file is open yet, so the system may end us."""
    is_ours = current_thread() is main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _check_spelling(parts: str, kind: str, methods: Sequence[str], balance: str) -> None:
    if not re.fullmatch(r"\s*[0-9]+\s*([xX]\s*[0-9]+\s*)*", parts):
        raise ValueError(f"--parts must be a number, or numbers joined by x as in 4x1472, not {parts!r}")
    for name in (name.strip() for text in methods for name in text.split(",")):
        flags.check_choice("--method", name, _METHODS)
    flags.check_choice("--topology", kind, ("tree", "mesh", "torus", "hypercube"))
    flags.check_choice("--balance", balance, ("nodes", "edges"))


def _topology(parts: str, kind: str, costs: str | None, methods: str) -> Topology:
    from fusedgnn.partition import Topology

    shape = Topology([int(count) for count in parts.lower().split("x")], kind=kind).shape
    prices = None if costs is None else flags.listed("--costs", costs, float)
    names = [name.strip() for name in methods.split(",")]
    return Topology(shape, prices, names * len(shape) if len(names) == 1 else names, kind=kind)


def _check_destinations(output: Path | None, shards: Path | None, plot: Path | None, data: str, *tables: Any) -> None:
    flags.check_results(output, data, *tables, formats=(".npz", ""))
    flags.check_plot(plot, data, *tables)
    if shards and shards.exists() and not shards.is_dir():
        raise ValueError(f"--shards: {shards} is a file, not a folder")
    if shards and shards.exists() and Path(data).exists() and shards.samefile(data):
        raise ValueError(f"--shards: {shards} is the input")
    paths = [path.resolve() for path in (output, shards, plot) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("--output, --shards and --plot must name different paths")


def _import_libraries(topology: Topology) -> None:
    """So that the time of an import is not charged to a method."""
    from fusedgnn.partition.cutters import library

    for method in topology.methods:
        library(str(method))


def _figures(result: Partition, footprint: Footprint) -> dict[str, Any]:
    sizes = result.messages.entries.numpy()
    spread = {"nodes": result.node_counts, "edges": result.edge_counts, "volume": result.part_volumes}
    spread["memory_bytes"] = result.memory(footprint)
    return {
        "total_volume": result.total_volume,
        "traffic": result.traffic,
        "cost": result.cost,
        "messages": len(sizes),
        "largest_message": int(sizes.max(initial=0)),
        "columns": {kind: int(counts.sum()) for kind, counts in result.columns._asdict().items()},
        "per_part": {
            name: {"min": int(values.min()), "mean": float(values.double().mean()), "max": int(values.max())}
            for name, values in spread.items()
        },
    }


def _print_comparison(rows: list[dict[str, Any]], balance: str, kind: str) -> None:
    table = [{"method": row["method"]} | _cells(row, balance, kind) for row in rows if "error" not in row]
    print_table([list(table[0]), *(list(cells.values()) for cells in table)])
    for row in rows:
        if "error" in row:
            print(f"{row['method']}: {row['error']}")
    print("\nVolumes are in vector entries. A part's volume is what it sends plus what it receives.")


def _cells(row: dict[str, Any], balance: str, kind: str) -> dict[str, str]:
    from fusedgnn.streaming.sizes import format_size

    load, volume, memory = (row["per_part"][name] for name in (balance, "volume", "memory_bytes"))
    levels = {f"level {level}": f"{entries:,}" for level, entries in enumerate(row["traffic"])}
    return {
        "exchanged": f"{row['total_volume']:,}",
        **({"hops": f"{row['cost']:,.0f}"} if kind != "tree" else levels if len(levels) > 1 else {}),
        "mean volume": f"{volume['mean']:,.0f}",
        "max volume": f"{volume['max']:,}",
        "messages": f"{row['messages']:,}",
        f"{balance} per part": f"{load['min']:,} to {load['max']:,}",
        "max memory": format_size(memory["max"], round_up=True),
        "seconds": f"{row['seconds']:.2f}",
    }
