"""`fusedgnn run`."""

import multiprocessing
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

from fusedgnn.cli.output import report


def run(
    script: Annotated[str, typer.Argument(help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    accelerate: Annotated[bool, typer.Option(help="Accelerate each model at its first call.")] = True,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT is a module, as for python -m.")] = False,
) -> None:
    """Run a script unedited, with stand-ins for pyg-lib, torch-scatter and torch-cluster, and its models fused."""
    home = Path.cwd() if module else Path(script).resolve(strict=True).parent
    from fusedgnn import companions
    from fusedgnn.companions import automatic

    automatic.accelerate_all() if accelerate else companions.enable()
    multiprocessing.set_forkserver_preload(["torch_geometric"])  # not the script, which needs the switch first
    sys.argv = [script, *(arguments or ())]
    sys.path[: not sys.flags.safe_path] = [str(home)]
    try:
        if module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except Exception as error:  # the script's, so it gets its traceback
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise typer.Exit(1) from None
    finally:
        report(automatic.summary())
