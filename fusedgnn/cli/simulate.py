"""`fusedgnn simulate`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fusedgnn.cli import flags
from fusedgnn.cli.nodes import Nodes
from fusedgnn.cli.output import JsonFlag, print_json, print_table, printable, progress_bar

if TYPE_CHECKING:
    from fusedgnn.graph import Graph
    from fusedgnn.sim import Device

Row = dict[str, Any]
_DTYPES = ("float32", "float64", "bfloat16", "float16")


def simulate(
    data: flags.Data = "demo",
    device: Annotated[str, Option(help="piuma or ipu.")] = "piuma",
    width: Annotated[str, Option(help="Feature widths.")] = "64",
    cores: Annotated[str | None, Option(help="PIUMA's cores. Default: 256, a node.")] = None,
    threads: Annotated[str | None, Option(help="PIUMA's threads per pipeline.")] = None,
    latency: Annotated[str | None, Option(help="PIUMA's DRAM latency, in ns.")] = None,
    bandwidth: Annotated[str | None, Option(help="PIUMA's DRAM bandwidth per core, in GB/s.")] = None,
    kernel: Annotated[str | None, Option(help="PIUMA's kernel: dma (the default) or unrolled.")] = None,
    parallel: Annotated[str | None, Option(help="PIUMA's threads share by edge (the default) or by vertex.")] = None,
    given: Annotated[list[str] | None, Option("--set", help="Any parameter, as in ipus=2; may be repeated.")] = None,
    dtype: Annotated[str, Option(help="float32, float64, bfloat16 or float16.")] = "float32",
    undirected: flags.Undirected = False,
    sample: Annotated[int | None, Option(min=1, help="On PIUMA, extrapolate from about this many edges.")] = None,
    check: Annotated[bool, Option("--check", help="Give each sampled run's error against a full one.")] = False,
    parameters: Annotated[bool, Option("--parameters", help="List the device's parameters and stop.")] = False,
    plot: Annotated[Path | None, Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    bipartite: flags.Bipartite = None,
    time_column: flags.TimeColumn = None,
    edge_features: flags.EdgeFeatures = None,
    as_json: JsonFlag = False,
) -> None:
    """Simulate SpMM on PIUMA or on IPUs.

    Give a setting several values, as in --cores 1,2,4, to sweep it. Every combination is run.
    """
    import torch

    from fusedgnn import sim
    from fusedgnn.sim.piuma.runs import Method
    from fusedgnn.sim.report import FORMAT_VERSION

    flags.check_choice("--device", device, ("piuma", "ipu"))
    flags.check_choice("--dtype", dtype, _DTYPES)
    base = sim.Piuma() if device == "piuma" else sim.Ipu()
    own = {"cores": cores, "threads": threads, "latency": latency, "bandwidth": bandwidth}
    for name, value in (own | {"kernel": kernel, "parallel": parallel, "sample": sample}).items():
        if value is not None and device != "piuma":
            raise ValueError(f"--{name} is for PIUMA; --set changes the IPU's parameters, and --parameters lists them")
    if check and sample is None:
        raise ValueError("--check compares a sampled run with a full one, so it needs --sample")

    named = zip(("cores", "threads", "dram_latency_ns", "dram_gbps"), own.values(), strict=True)
    sweep = _sweep([(name, text) for name, text in named if text is not None], given or [])
    devices = [base.replace(**settings) for settings in _combinations(sweep)]
    if parameters:
        return _list_parameters(devices, as_json)
    widths = _numbers("--width", width)
    if not all(isinstance(each, int) and each > 0 for each in widths):
        raise ValueError(f"--width must list positive integers, not {width!r}")
    methods: dict[str, list[Any]] = {}
    if device == "piuma":
        methods = {"kernel": _words(kernel or "dma"), "parallel": _words(parallel or "edge")}
        for method in _combinations(methods):
            Method(**method, sample=sample)
    flags.check_plot(plot, data)

    nodes = Nodes(data, undirected, **flags.load_options(bipartite, time_column, edge_features))
    axes = methods | {"width": widths} | sweep
    plan, runs = _combinations(axes), []
    with progress_bar("simulate") as advance:
        for done, settings in enumerate(plan, 1):
            chosen = base.replace(**{name: settings[name] for name in sweep})
            runs.append(_run(nodes.graph, chosen, settings, getattr(torch, dtype), sample, check))
            if len(plan) > 1:
                advance(done, len(plan))
    report = nodes.report(op="spmm", dtype=dtype, runs=runs) | {"version": FORMAT_VERSION}
    swept = [name for name, values in axes.items() if len(values) > 1]
    if as_json:
        print_json(report)
    else:
        _print(report, swept)
    if plot:
        _draw(report, swept, plot)


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


def _numbers(name: str, text: str) -> list[float]:
    try:
        return list(dict.fromkeys(int(word) if word.isdecimal() else float(word) for word in _words(text)))
    except ValueError:
        raise ValueError(f"{name} must be a number, or several with commas, not {text!r}") from None


def _sweep(named: list[tuple[str, str]], given: list[str]) -> dict[str, list[float]]:
    for item in given:
        name, equals, text = item.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {item!r}")
        named.append((name.strip().replace("-", "_"), text))
    sweep: dict[str, list[float]] = {}
    for name, text in named:
        if name in sweep:
            raise ValueError(f"{name} is given twice; to sweep it, list its values with commas")
        sweep[name] = _numbers(name, text)
    return sweep


def _combinations(axes: dict[str, list[Any]]) -> list[Row]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _run(graph: "Graph", device: "Device", settings: Row, dtype: Any, sample: int | None, check: bool) -> Row:
    import torch

    import fusedgnn
    from fusedgnn import sim

    width = settings["width"]
    row: Row = {"settings": settings, "device": device.as_dict()}
    if isinstance(device, sim.Piuma):
        options = {"kernel": settings["kernel"], "parallel": settings["parallel"], "dtype": dtype}
        run = sim.simulate_spmm(graph, width, device, sample=sample, **options)
        if check:
            full = sim.simulate_spmm(graph, width, device, **options) if run.sampled else run
            row["sampling_error"] = run.seconds / full.seconds - 1 if full.seconds else 0.0
        return row | run.as_dict()
    x, weight = torch.zeros(graph.num_sources, width, dtype=dtype), torch.zeros(graph.num_edges, dtype=dtype)
    with fusedgnn.backend(device.name, device=device) as backend:
        fusedgnn.spmm(graph, x, weight)
    report = backend.report()
    gflops = 2e-9 * graph.num_edges * width / report.seconds if report.seconds else 0.0
    return row | {"seconds": report.seconds, "gflops": gflops, **report.details}


def _list_parameters(devices: Sequence["Device"], as_json: bool) -> None:
    from fusedgnn.sim.report import FORMAT_VERSION

    if len(devices) > 1:
        raise ValueError("--parameters lists one device, so give each setting one value")
    rows = devices[0].parameters()
    if as_json:
        return print_json({"version": FORMAT_VERSION, "parameters": [row._asdict() for row in rows]})
    for row in rows:
        print(f"{row.name:<22}{f'{row.value:g} {row.unit}':<16}{row.standing:<12}{row.meaning}")


def _cells(run: Row) -> dict[str, str]:
    from fusedgnn.sim.report import format_seconds

    cells = {"time": format_seconds(run["seconds"]), "GFLOP/s": f"{run['gflops']:,.2f}"}
    if "thread_time" not in run:
        return cells
    state, share = max(run["thread_time"].items(), key=lambda item: item[1])
    cells["of model"], cells["DRAM busy"] = f"{run['model_fraction']:.0%}", f"{run['busy']['dram']:.0%}"
    cells["non-zero read"] = f"{run['non_zero_latency_ns']:,.0f} ns"
    cells["threads mostly"] = f"{state.replace('_', ' ')} {share:4.0%}"
    return cells | ({"sampling error": f"{run['sampling_error']:+.1%}"} if "sampling_error" in run else {})


def _heading(report: Row, swept: list[str]) -> str:
    from fusedgnn.sim.piuma.plots import label_of

    first = report["runs"][0]
    fixed = label_of(first["settings"], [name for name in first["settings"] if name not in swept])
    size = "{data}: {nodes:,} nodes, {edges:,} edges".format(**report)
    how = "simulated" + " from samples" * any(run.get("sampled") for run in report["runs"])
    return f"{size}\nSpMM on {first['device']['name']}, {how}: {', '.join(filter(None, (report['dtype'], fixed)))}"


def _print(report: Row, swept: list[str]) -> None:
    from fusedgnn.sim.report import detail_lines

    runs = report["runs"]
    print(*map(printable, _heading(report, swept).split("\n")), sep="\n")
    if not swept:
        details = {name: value for name, value in runs[0].items() if name not in ("settings", "device")}
        return print(*detail_lines(details), sep="\n")
    lines = [{name: str(run["settings"][name]) for name in swept} | _cells(run) for run in runs]
    print_table([list(lines[0]), *(list(line.values()) for line in lines)])


def _draw(report: Row, swept: list[str], path: Path) -> None:
    """Throughput over the swept number with the most values, beside where the time goes."""
    from fusedgnn.bench.plots import Figure, write
    from fusedgnn.sim.piuma.plots import draw_curves, draw_shares, label_of

    runs = report["runs"]
    numeric = [name for name in swept if not isinstance(runs[0]["settings"][name], str)]
    figure = Figure((12 if numeric else 7, 4.8), layout="constrained")
    *left, right = figure.subplots(1, 1 + bool(numeric), squeeze=False)[0]
    if numeric:
        across = max(numeric, key=lambda name: len({run["settings"][name] for run in runs}))
        curves: dict[str, dict[float, float]] = defaultdict(dict)
        models: dict[str, dict[float, float]] = defaultdict(dict)
        for run in runs:
            settings = run["settings"]
            label = label_of(settings, [name for name in swept if name != across]) or "simulated"
            curves[label][settings[across]] = run["gflops"]
            if run.get("model_fraction"):
                models[label][settings[across]] = run["gflops"] / run["model_fraction"]
        if models:
            draw_curves(left[0], models, linestyle=":", marker=None, label=None)
        draw_curves(left[0], curves)
        left[0].set(xlabel=across, ylabel="GFLOP/s" + " (dotted: the bandwidth model)" * bool(models))
        left[0].legend(fontsize=7, frameon=False)
    key = "thread_time" if "thread_time" in runs[0] else "cycles"
    draw_shares(right, {label_of(run["settings"], swept): run[key] for run in runs})
    right.set_xlabel(f"% of {key.replace('_', ' ')}")
    figure.suptitle(_heading(report, swept), fontsize=10, parse_math=False)
    write(figure, path)
