"""What the subcommands share in printing their results."""

import json
import re
from collections.abc import Mapping, Sequence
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


def printable(value: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))
