"""What the subcommands share in printing their results."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
REPORT_VERSION = 1

# A terminal would obey control characters, and the surrogates of an undecodable file name cannot be printed.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_TITLES = {
    "ap": "average precision",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "dim": "dimensions",
    "held_out_edges": "held-out edges",
}


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_rows(rows: Mapping[str, object]) -> None:
    """Names and values in two columns, never wrapped, so that a script can search them."""
    width = max(len(printable(name)) for name in rows)
    for name, value in rows.items():
        print(f"{printable(name):<{width}}  {printable(value)}")


def summary(report: dict[str, Any]) -> dict[str, object]:
    rows = {name: value for name, value in report.items() if name != "version" and not isinstance(value, list | None)}
    return {title(name): f"{value:.4g}" if isinstance(value, float) else value for name, value in rows.items()}


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Columns aligned to the right, never wrapped or cut either."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.rjust, row, widths)))


@contextmanager
def progress_bar(name: str) -> Iterator[Callable[..., None]]:
    """A live bar on a terminal; in a log, a line for each tenth. A step's `note` is shown with its count."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (name, progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(
        *columns, "{task.description}", console=console, transient=True, disable=not console.is_terminal
    )
    task = bar.add_task("", total=None)

    def advance(done: int, total: int, note: str = "") -> None:
        if done <= bar.tasks[task].completed and note:  # the next run
            bar.reset(task)
        if bar.disable and 10 * done // total > 10 * int(bar.tasks[task].completed) // total:
            print(f"{name} {done}/{total}  {note}" if note else f"{name} {done / total:.0%}", file=sys.stderr)
        bar.update(task, completed=done, total=total, description=note)

    with nullcontext() if bar.disable else bar:  # some versions of rich end even a disabled bar with a blank line
        yield advance


def report(text: str) -> None:
    """One line on standard error. The ranks under torchrun share it unbuffered, so the line is one write."""
    is_rank = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    whose = f" [rank {os.environ['RANK']}]" if is_rank else ""
    sys.stderr.write(f"fusedgnn: {text}{whose}\n")


def title(name: str) -> str:
    """A field of a JSON report, in words."""
    return _TITLES.get(name, name.replace("_", " "))


class _ReadingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{printable(record.getMessage())}\n")


@contextmanager
def showing_the_reading() -> Iterator[None]:
    """What `load` took from a file and the steps of a partition, as one line each on standard error."""
    logger, handler = logging.getLogger("fusedgnn"), _ReadingHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def printable(value: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))
