"""`fusedgnn bench`. Its subcommands are one function, each showing the options that apply to it."""

import importlib
import inspect
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

DEFAULT_DATA = "communities:nodes=20000,edges=400000"
_COMMON = {"data", "widths", "threads", "budget", "repeats", "json_file", "plot"}
_RIVALRY = {"peers", "memory", "first_call", "tuned", "tune_budget", "reorder"}
_OPERATION = _RIVALRY | {"backward"}
# Help, further options, and defaults that differ.
_COMMANDS: dict[str, tuple[str, set[str], dict[str, Any]]] = {
    "spmm": ("The sparse-dense product.", _OPERATION | {"reduce", "weighted"}, {}),
    "sddmm": ("The dot product of each edge's ends.", _OPERATION, {}),
    "softmax": ("Softmax over each target's edges; a width is a number of heads.", _OPERATION, {"widths": "4"}),
    "sigmoid": ("The embedding kernel: sum of sigmoid(x . y) y.", _OPERATION, {}),
    "layout": ("The force-layout kernel: sum of f(|x - y|) (x - y).", _OPERATION, {}),
    "mlp": ("Max of sigmoid(MLP(x, y)), with 32 hidden units.", _OPERATION, {}),
    "attention": ("Dot-product attention in 4 heads.", _OPERATION, {}),
    "gated": ("A user's message: sum of sigmoid(k_i + q_j) * v_j.", _OPERATION, {"first_call": True}),
    "roofline": ("Four kernels against this machine's bandwidth and FMA peak.", set(), {"peers": "none"}),
    "layers": ("A training step of a 3-layer model, beside PyG's.", _RIVALRY | {"models", "edge_dim"}, {}),
    "edges": ("A training step of a layer with a network on every edge.", _RIVALRY | {"models"}, {}),
    "plain": ("A training step of a whole model in plain indexing, eager and compiled.", _RIVALRY | {"models"}, {}),
}

bench = typer.Typer(
    help="Check operations and layers against their peers, then time them side by side.", rich_markup_mode=None
)


@bench.callback(invoke_without_command=True)
def _on_device(
    context: typer.Context,
    device: Annotated[str | None, Option(help="With no command: time SpMM and training steps on cuda, or cpu.")] = None,
    data: Annotated[str | None, Option(help="Its file, folder or name. Default: 2.7 million generated edges.")] = None,
    cases: Annotated[str | None, Option(help="Of spmm, gcn, sage-mean, sage-max, gat, gatv2, transformer.")] = None,
    widths: Annotated[str | None, Option(help="Feature widths, as in 32,128. Default: 128.")] = None,
    json_file: Annotated[Path | None, Option("--json", help="Write every sample here.")] = None,
) -> None:
    if context.invoked_subcommand is not None:
        if any(value is not None for value in context.params.values()):
            raise typer.BadParameter("options before a command are for `bench --device`, which takes --cases instead")
        return
    if device is None:
        raise typer.BadParameter("give a command, or --device; --help lists them")
    sizes = numbers("--widths", widths or "128")
    from fusedgnn.bench import suite

    _print(suite.run_on_device(device, data, names(cases), sizes, json_file))


def _print(result: dict[str, Any]) -> None:
    from fusedgnn.bench import report

    print(report.markdown(result))
    if errors := [row["error"] for row in result["cases"] if "error" in row]:
        raise ValueError(f"{len(errors)} of {len(result['cases'])} cases failed their check; the first: {errors[0]}")


def _run(
    command: str,
    data: Annotated[list[str] | None, typer.Argument(help=f"Files, folders or names. Default: {DEFAULT_DATA}")] = None,
    widths: Annotated[str, Option(help="Feature widths, as in 32,128.")] = "128",
    backward: Annotated[bool, Option("--backward", help="Include the gradients of the features.")] = False,
    reduce: Annotated[str, Option(help="sum, mean, max or min.")] = "sum",
    weighted: Annotated[bool, Option("--weighted", help="Give each edge a constant weight.")] = False,
    models: Annotated[
        str | None,
        Option(
            help="For layers: gcn, sage-mean, sage-max, graphconv, gin, gat, gatv2, transformer. For edges: "
            "two-layers, edgeconv, meshgraphnet, egnn, egnn-forces, schnet, schnet-pyg, gate-batchnorm, rgcn. "
            "For plain: mean, attention, rotate, link-decoder, meshgraphnet, egnn, painn, schnet-forces. Default: all."
        ),
    ] = None,
    edge_dim: Annotated[int | None, Option(min=1, help="Give the attention models edge features this wide.")] = None,
    peers: Annotated[
        str | None,
        Option(
            help="none, or some of: torch-csr (csr @ x), torch-reduce (torch.sparse.mm with a reduction), pyg (gather "
            "and scatter), pyg-csr, pyg-split (the first Linear split by hand), pyg-compiled, torch-sparse, scipy; "
            "for plain: eager, inductor, fusedgnn-compiled. Default: all that apply. "
            "For layers, only when named: pyg-compiled, csr (by hand, with its transpose built ahead), dgl."
        ),
    ] = None,
    threads: Annotated[str | None, Option(help="Thread counts, as in 1,2. Default: torch's choice.")] = None,
    memory: Annotated[bool, Option("--memory", help="Measure each rival's peak memory in a new process.")] = False,
    first_call: Annotated[bool, Option(help="Time a first call in a new process with an empty kernel cache.")] = False,
    tuned: Annotated[bool, Option("--tuned", help="Tune, and time the winners beside the default schedules.")] = False,
    tune_budget: Annotated[float, Option(min=0.1, help="Seconds of tuning for each case.")] = 10.0,
    reorder: Annotated[bool, Option(help="Let tuning visit rows in community order.")] = True,
    budget: Annotated[float, Option(min=0, help="Seconds of timing for each case.")] = 1.0,
    repeats: Annotated[
        int | None, Option(min=1, help="Timed calls of each rival, at least. Default: 3, but a peer stops after 5 s.")
    ] = None,
    json_file: Annotated[Path | None, Option("--json", help="Write every sample, and the set-up, here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
) -> None:
    sizes, counts = numbers("--widths", widths), None if threads is None else numbers("--threads", threads)
    with redirect_stdout(sys.stderr):
        import torch

        from fusedgnn.bench import runner, suite

        cases = suite.specs(command, sizes, backward, reduce, weighted, names(models), edge_dim)
        method = runner.Method(
            threads=counts or (torch.get_num_threads(),),
            peers=() if peers == "none" else names(peers),
            budget=budget,
            repeats=repeats or runner.Method.repeats,
            patience=None if repeats else runner.Method.patience,
            memory=memory,
            first_call=first_call,
            tune=tune_budget if tuned else None,
            reorder=reorder,
        )
        result = suite.run(command, data or [DEFAULT_DATA], cases, method, json_file, plot)
    _print(result)


def names(text: str | None) -> tuple[str, ...] | None:
    return None if text is None else tuple(dict.fromkeys(name.strip() for name in text.split(",")))


def numbers(option: str, text: str) -> tuple[int, ...]:
    words = names(text) or ()
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise typer.BadParameter(f"{text!r} is not a list of positive integers with commas", param_hint=option)
    return tuple(map(int, words))


def _register(name: str, summary: str, options: set[str], defaults: dict[str, Any]) -> None:
    def command(**given: Any) -> None:
        _run(name, **defaults | given)

    shown = [
        parameter.replace(default=defaults.get(parameter.name, parameter.default))
        for parameter in inspect.signature(_run).parameters.values()
        if parameter.name in _COMMON | options
    ]
    command.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    bench.command(name, help=summary)(command)


@bench.command("bfs")
def _bfs(
    data: Annotated[
        list[str] | None, typer.Argument(help="Files, folders or names. Default: a Kronecker graph.")
    ] = None,
    scale: Annotated[int, Option(min=1, help="The Kronecker graph has 2^scale nodes, and 16 edges for each.")] = 20,
    roots: Annotated[int, Option(min=1)] = 64,
    peers: Annotated[
        str, Option(help="none, or some of these; networkit if it is installed.")
    ] = "top-down,scipy,networkit",
    seed: Annotated[int, Option(min=0, help="Of the graph and the roots.")] = 0,
    json_file: Annotated[Path | None, Option("--json", help="Write the results here.")] = None,
) -> None:
    """Breadth-first search, by the method of Graph500."""
    from fusedgnn.bench import checks, graph500, report
    from fusedgnn.bench.workload import Workload

    rivals = () if peers == "none" else names(peers) or ()
    checks.check_names("--peers", rivals, graph500.PEERS)
    graphs = data or [f"graph500:scale={scale},seed={seed}"]
    rows = [graph500.measure(Workload.load(graph), roots, rivals, seed) for graph in graphs]
    report.store({"version": report.REPORT_VERSION, "command": "bfs", "cases": rows}, json_file)
    print(graph500.markdown(rows))


class Paper(StrEnum):
    FUSEDMM = "fusedmm"
    PIUMA = "piuma"
    IPU = "ipu"
    APU = "apu"
    HBM = "hbm"


@bench.command("paper")
def _paper(
    name: Annotated[Paper, typer.Argument(help="Whose experiments to run.")],
    data: Annotated[
        list[str] | None, typer.Argument(help="Files, folders or names. Default: generated graphs.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The folder for the table and the plots. Default: paper-NAME.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Tiny sizes: checks the command, not the paper.")] = False,
) -> None:
    """Run a paper's experiments, and list each of its findings beside ours."""
    from fusedgnn.native import write_atomically
    from fusedgnn.papers.study import Setup

    experiments = importlib.import_module(f"fusedgnn.papers.{name}")
    folder = output or Path(f"paper-{name}")
    folder.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(sys.stderr):
        text = experiments.run(Setup(folder, data or (), quick)).markdown()
    if quick:
        text = f"Run at tiny sizes, at which the verdicts mean nothing.\n\n{text}"
    with write_atomically(folder / f"{name}.md", "w") as stream:
        print(text, file=stream)
    print(text)


for _name, _description in _COMMANDS.items():
    _register(_name, *_description)
