"""Writing a table of results, as CSV or Parquet by the file's suffix."""

import csv
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow

_PARQUET = (".parquet", ".pq")
_ROWS_AT_ONCE = 1 << 14
# A signed number is no formula, and must stay what it is for every other reader.
_FORMULA = re.compile(r"(?![-+][0-9]+(?:\.[0-9]+)?\Z)(?:[\t\r]|\s*[-+=@])")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", *_PARQUET)


def write_table(path: Path | None, table: "pyarrow.Table", digits: int | None = None) -> None:
    """Without a path, CSV goes to standard output. `digits` is how many of a fraction's the CSV keeps."""
    from fusedgnn.native import write_atomically

    if path is not None and path.suffix.lower() in _PARQUET:
        import pyarrow.parquet

        with write_atomically(path) as file:
            pyarrow.parquet.write_table(table, file)
        return

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return f"'{value}" if _FORMULA.match(value) else value
        return f"{value:.{digits}g}" if digits and isinstance(value, float) else value

    with nullcontext(sys.stdout) if path is None else write_atomically(path, "w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(cell, table.column_names))
        for batch in table.to_batches(_ROWS_AT_ONCE):
            writer.writerows(zip(*(map(cell, column.to_pylist()) for column in batch.columns), strict=True))
