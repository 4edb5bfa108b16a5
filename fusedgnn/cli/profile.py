"""`fusedgnn profile`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fusedgnn.cli import flags
from fusedgnn.cli.bench import names, numbers
from fusedgnn.cli.output import REPORT_VERSION, JsonFlag, print_json, print_table, printable, progress_bar

if TYPE_CHECKING:
    from fusedgnn.sim.devices import Device

Report = dict[str, Any]
_FEATURES, _CLASSES = 128, 40


def profile(
    data: Annotated[str | None, Argument(help="A file, a folder, or a name such as cora. Default: demo.")] = None,
    model: Annotated[str, Option(help="gcn, sage, graphconv, gin, gat, gatv2 or transformer.")] = "gcn",
    widths: Annotated[str, Option(help="The hidden widths to sweep.")] = "8,16,32,64,128,256",
    layers: Annotated[int, Option(min=1, help="Number of convolutions.")] = 3,
    features: Annotated[int | None, Option(min=1, help="Input width. Default: the data's, or 128.")] = None,
    classes: Annotated[int, Option(min=1, help="Output width.")] = _CLASSES,
    stock: Annotated[bool, Option("--stock", help="Measure PyG's own layers.")] = False,
    backward: Annotated[bool, Option("--backward", help="Take the gradients too.")] = False,
    fanout: Annotated[str | None, Option(help="Measure sampled batches, with these neighbours a hop: 15,10,5.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Seed nodes of a sampled batch. Default: 1024.")] = None,
    repeats: Annotated[int, Option(min=1, help="Timed runs at each width.")] = 5,
    threads: Annotated[int | None, Option(min=1, help="Default: torch's choice.")] = None,
    devices: Annotated[
        str, Option(help="Project to these, or none. host is this machine.")
    ] = "host,xeon,a100,piuma,ipu",
    ipus: Annotated[int, Option(min=1, help="How many IPUs to project to.")] = 1,
    ogb: Annotated[bool, Option("--ogb", help="Project a GCN for nine OGB graphs, from their sizes.")] = False,
    nodes: Annotated[int | None, Option(min=1, help="With --edges: project a GCN for a graph of this size.")] = None,
    edges: Annotated[int | None, Option(min=0, help="See --nodes.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the measured split and the map of SpMM's share here.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure where a model's time goes, and project it to other devices."""
    hidden = list(dict.fromkeys(numbers("--widths", widths)))
    from_counts = ogb or nodes is not None or edges is not None
    if (nodes is None) != (edges is None):
        raise ValueError("--nodes and --edges go together")
    if from_counts and (data or model != "gcn" or stock or backward or fanout or devices == "none"):
        raise ValueError("--ogb and --nodes project a GCN's inference from sizes: they need devices, and run no data")
    flags.check_plot(plot, data or "demo")

    with redirect_stdout(sys.stderr):  # whatever a library prints must not end up in the report
        import torch

        from fusedgnn.sim import profiling
        from fusedgnn.sim.profiling.projecting import resolve

        if threads:
            torch.set_num_threads(threads)
        chosen = resolve(() if devices == "none" else names(devices) or ())
        chosen = [device.replace(ipus=ipus) if device.name == "ipu" else device for device in chosen]
        if from_counts:
            graphs = dict(profiling.OGB_GRAPHS) if ogb else {}
            graphs |= {} if nodes is None or edges is None else {"your graph": (nodes, edges)}
            shapes = {width: [features or _FEATURES, *[width] * (layers - 1), classes] for width in hidden}
            runs = [
                _run(
                    name, size, width, None, profiling.project_gcn(*size, shape, devices=chosen, batch_size=batch_size)
                )
                for name, size in graphs.items()
                for width, shape in shapes.items()
            ]
        else:
            options = {"model": model, "layers": layers, "batch_size": batch_size}
            options["fanout"] = None if fanout is None else flags.listed("--fanout", fanout, int)
            sweep = _Sweep(data or "demo", features, classes, hidden, options)
            features = sweep.graph.x.shape[1]
            runs = []
            with progress_bar("profiling") as advance:
                for width in hidden:
                    runs.append(sweep.run(width, stock, backward, repeats, chosen))
                    advance(len(runs), len(hidden))
        shape = {"layers": layers, "features": features or _FEATURES, "classes": classes}
        how = {"stock": stock, "backward": backward, "threads": torch.get_num_threads()}
        report = {"version": REPORT_VERSION, "model": model, **shape, **how, "runs": runs}
    if as_json:
        print_json(report)
    else:
        _print_tables(report)
    if plot:
        _draw(report, chosen, plot)


class _Sweep:
    """The models of `fusedgnn train`, untrained, on a graph's edges."""

    def __init__(self, data: str, features: int | None, classes: int, widths: list[int], options: Report) -> None:
        import torch
        from torch_geometric.data import Data

        import fusedgnn
        from fusedgnn.training.settings import resolve

        given = {name: value for name, value in options.items() if value is not None}
        self.settings = {width: resolve({"task": "node", "hidden": width, **given}) for width in widths}
        loaded = fusedgnn.load(data)
        if not loaded.num_nodes:
            raise ValueError(f"{data}: has no nodes, so there is nothing to measure")
        features = features or loaded.num_node_features or _FEATURES
        x = torch.randn(loaded.num_nodes, features, generator=torch.Generator().manual_seed(0))
        self.name, self.classes, self.graph = loaded.name, classes, Data(x, loaded.edge_index)

    def run(self, width: int, stock: bool, backward: bool, repeats: int, devices: Sequence["Device"]) -> Report:
        import torch_geometric

        import fusedgnn
        from fusedgnn.sim import profiling
        from fusedgnn.training.models import NodeEncoder

        settings, graph = self.settings[width], self.graph
        model = NodeEncoder(torch_geometric.nn if stock else fusedgnn.nn, settings, graph, self.classes).eval()
        loader = None
        if settings.fanout:
            loader = fusedgnn.sampling.NeighborLoader(
                graph, settings.fanout, batch_size=settings.batch_size, shuffle=True
            )
        inputs = [graph] if loader is None else []
        measured = profiling.profile(model, *inputs, batches=loader, backward=backward, repeats=repeats)
        batch = graph if loader is None else next(iter(loader))
        projections = profiling.project(model, batch, devices=devices, backward=backward) if devices else []
        return _run(self.name, (graph.num_nodes, graph.num_edges), width, measured.as_dict(), projections)


def _run(name: str, size: tuple[int, int], width: int, measured: Report | None, projections: Sequence[Any]) -> Report:
    graph = {"data": name, "nodes": size[0], "edges": size[1], "width": width}
    return graph | {"measured": measured, "projected": [each.as_dict() for each in projections]}


def _print_tables(report: Report) -> None:
    from fusedgnn.sim.report import format_seconds

    runs, first = report["runs"], report["runs"][0]
    work = "forward and backward" if report["backward"] else "inference"
    print("{model}, {layers} layers, {features} features, {classes} classes,".format(**report), work)

    def share(result: Report, category: str) -> str:
        return f"{result['breakdown'][category] / result['seconds']:.0%}"

    if first["measured"]:
        print(printable("{data}: {nodes:,} nodes, {edges:,} edges".format(**first)))
        print(f"\nMeasured, with {'PyG' if report['stock'] else 'fused'} layers; threads: {report['threads']}")
        kinds = [kind for kind in first["measured"]["breakdown"] if any(r["measured"]["breakdown"][kind] for r in runs)]
        _print_table(
            ["time", *kinds],
            runs,
            lambda run: [format_seconds(run["measured"]["seconds"]), *(share(run["measured"], kind) for kind in kinds)],
        )

    def cell(each: Report) -> str:
        if each["misfit"]:
            return each["misfit"].partition(";")[0]
        return f"{format_seconds(each['seconds'])} ({share(each, 'sparse')})"

    def fastest(run: Report) -> str:
        fitting = [each for each in run["projected"] if not each["misfit"]]
        return min(fitting, key=lambda each: each["seconds"])["device"]["name"] if fitting else "none"

    if first["projected"]:
        print('\nModelled, for fused layers: time (sparse share). A run that "needs" something does not fit.')
        titles = [each["device"]["name"] for each in first["projected"]]
        _print_table([*titles, "fastest"], runs, lambda run: [*map(cell, run["projected"]), fastest(run)])


def _print_table(titles: list[str], runs: list[Report], cells: Callable[[Report], list[str]]) -> None:
    rows = [["graph", "width", *titles], *([run["data"], str(run["width"]), *cells(run)] for run in runs)]
    print_table([row[1:] for row in rows] if runs[0]["measured"] else rows)  # the heading names a measured graph


def _draw(report: Report, devices: Sequence["Device"], path: Path) -> None:
    from fusedgnn.bench.plots import Figure, write
    from fusedgnn.sim import Xeon, profiling
    from fusedgnn.sim.profiling import plots

    runs = report["runs"]
    measured = {run["width"]: run["measured"]["breakdown"] for run in runs if run["measured"]}
    sizes = {run["data"]: (run["nodes"], run["edges"]) for run in runs}
    marked = {name: size for name, size in sizes.items() if profiling.OGB_GRAPHS.get(name) != size}
    figure = Figure((12 if measured else 7, 4.8), layout="constrained")
    *bars, contours = figure.subplots(1, 1 + bool(measured), squeeze=False)[0]
    if measured:
        plots.draw_breakdowns(bars[0], measured)
    plots.draw_map(contours, next((device for device in devices if device.name != "ipu"), Xeon()), marked)
    write(figure, path)
