"""The `fusedgnn` command. Subcommands import torch only when they run, so that `--help` answers at once."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from fusedgnn import __version__
from fusedgnn.cli.answers import predict, recommend
from fusedgnn.cli.bench import bench
from fusedgnn.cli.bfs import bfs
from fusedgnn.cli.embed import embed
from fusedgnn.cli.info import info
from fusedgnn.cli.layout import layout
from fusedgnn.cli.output import report, showing_the_reading
from fusedgnn.cli.pagerank import pagerank
from fusedgnn.cli.partition import partition
from fusedgnn.cli.profile import profile
from fusedgnn.cli.run import run
from fusedgnn.cli.simulate import simulate
from fusedgnn.cli.train import train
from fusedgnn.cli.tune import tune

__all__ = ["main"]

_INTERRUPTED = 130

# Plain help text: Rich's takes longer to import than all the rest.
app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
for _command in (train, predict, recommend, embed, layout, bfs, pagerank, partition, simulate, profile, tune, info):
    app.command()(_command)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.add_typer(bench, name="bench")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Fused sparse kernels for graph neural networks."""
    if version or context.invoked_subcommand is None:
        print(f"fusedgnn {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status. An error is one line, unless FUSEDGNN_DEBUG is set."""
    try:
        with showing_the_reading():
            status = typer.main.get_command(app).main(arguments, prog_name="fusedgnn", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        status = _INTERRUPTED
    except Exception as error:
        if os.environ.get("FUSEDGNN_DEBUG"):
            raise
        report(" ".join(["error:", *_describe(error).split()]))
        return getattr(error, "exit_code", 1)
    if status == _INTERRUPTED:
        report("interrupted")
    return status


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):  # a usage error, whose class depends on Typer's version
        return error.format_message()
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | IndexError | ImportError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (FUSEDGNN_DEBUG=1 shows the traceback)"
