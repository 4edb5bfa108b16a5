"""What the subcommands share in printing their results."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]

# A terminal would obey control characters, and the surrogates of an undecodable file name cannot be printed.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_rows(rows: Mapping[str, object]) -> None:
    """Names and values in two columns, never wrapped, so that a script can search them."""
    width = max(len(_printable(name)) for name in rows)
    for name, value in rows.items():
        print(f"{_printable(name):<{width}}  {_printable(value)}")


def _printable(value: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))
