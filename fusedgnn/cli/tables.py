"""Writing a table of results, in the format that the file's suffix names."""

import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow

_PARQUET = (".parquet", ".pq")
TABLES = (".csv", ".tsv", *_PARQUET)
PLAIN_TEXT = (".txt", "")  # Each command's usual text format.
_ROWS_AT_ONCE = 1 << 14
# What some reader would take for a delimiter, the end of a row, a comment or padding.
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^[#%\s]|\s\Z')


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES


def write_table(path: Path | None, table: "pyarrow.Table", digits: int | None = None) -> None:
    """Without a path, CSV goes to standard output. `digits` is how many of a fraction's the text keeps."""
    from fusedgnn.data.tables.ids import guarded
    from fusedgnn.native import write_atomically

    suffix = "" if path is None else path.suffix.lower()
    if path is not None and suffix in _PARQUET:
        import pyarrow.parquet

        with write_atomically(path) as file:
            pyarrow.parquet.write_table(table, file)
        return

    def cell(value: Any) -> str:
        if isinstance(value, str):
            text = guarded(value)
            return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
        return "" if value is None else f"{value:.{digits}g}" if digits and isinstance(value, float) else str(value)

    delimiter = "\t" if suffix == ".tsv" else ","
    with nullcontext(sys.stdout) if path is None else write_atomically(path, "w") as file:
        file.write(delimiter.join(map(cell, table.column_names)) + "\n")
        for batch in table.to_batches(_ROWS_AT_ONCE):
            rows = zip(*(map(cell, column.to_pylist()) for column in batch.columns), strict=True)
            file.writelines(delimiter.join(row) + "\n" for row in rows)
