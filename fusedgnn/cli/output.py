"""What the subcommands share in printing their results."""

import json
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]

# A terminal would obey control characters, and the surrogates of an undecodable file name cannot be printed.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_rows(rows: Mapping[str, object]) -> None:
    """Names and values in two columns, never wrapped, so that a script can search them."""
    width = max(len(printable(name)) for name in rows)
    for name, value in rows.items():
        print(f"{printable(name):<{width}}  {printable(value)}")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Columns aligned to the right, never wrapped or cut either."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.rjust, row, widths)))


class _ReadingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


@contextmanager
def showing_the_reading() -> Iterator[None]:
    """What `load` took from a file, and its warnings, as one line each on standard error."""
    logger, handler, show_other = logging.getLogger("fusedgnn.data"), _ReadingHandler(), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *others: Any) -> None:
        if Path(filename).parent != Path(__file__).parents[1] / "data":
            return show_other(message, category, filename, *others)
        print(f"fusedgnn: warning: {printable(message)} (options follow the path after a colon)", file=sys.stderr)

    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show_other
        logger.removeHandler(handler)
        logger.setLevel(level)


def printable(value: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))
