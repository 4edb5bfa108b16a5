"""`fusedgnn tune`."""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from fusedgnn.cli.bench import DEFAULT_DATA, names, numbers
from fusedgnn.cli.output import JsonFlag, print_json, print_rows, title

_REPORT_VERSION = 1


def tune(
    data: Annotated[str, typer.Argument(help="A file, a folder or a name.")] = DEFAULT_DATA,
    ops: Annotated[
        str, Option(help="Operations of `fusedgnn bench`, such as spmm or attention, or models, such as gcn or gatv2.")
    ] = "spmm",
    widths: Annotated[str, Option(help="Feature widths, as in 32,128.")] = "128",
    backward: Annotated[bool, Option(help="Tune the operations' gradients too.")] = True,
    budget: Annotated[float, Option(min=0.01, help="Seconds of tuning in all.")] = 30.0,
    reorder: Annotated[bool, Option(help="Try visiting rows in community order.")] = True,
    device: Annotated[str, Option(help="cpu, or cuda for spmm and the models.")] = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Find the fastest schedules for graphs like this one on this machine, and store them."""
    sizes = numbers("--widths", widths)
    from fusedgnn.backends.cpu.launch import WINNERS
    from fusedgnn.backends.cuda.launch import winners_on
    from fusedgnn.bench.suite import checked_device, tune_cases

    results = tune_cases(data, names(ops) or (), sizes, backward, budget, reorder, device)
    winners = WINNERS if device == "cpu" else winners_on(checked_device(device))
    if as_json:
        print_json({"version": _REPORT_VERSION, "file": str(winners.path()), "kernels": list(map(asdict, results))})
        return
    rows = {}
    for number, found in enumerate(results, 1):
        schedule = ", ".join(f"{title(name)} {value:d}" for name, value in asdict(found.schedule).items())
        times = f"{found.default_seconds * 1e3:9.3f} -> {found.tuned_seconds * 1e3:9.3f} ms"
        rows[f"{number}. {found.op} {list(found.extents)}"] = f"{times}, best of {found.candidates:2}: {schedule}"
    print_rows(rows | {"stored in": str(winners.path())})
