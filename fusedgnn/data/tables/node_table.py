"""Reading a table with a row for each node, from a file or an object: its header, and which column holds the ids."""

import io
import os
import re
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data import files
from fusedgnn.data.files import ARCHIVE_ERRORS, at, cause, excerpt
from fusedgnn.data.formats import markup
from fusedgnn.data.options import TEXT_ONLY, NodeOptions, Options
from fusedgnn.data.tables import objects, text, titles
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.ids import Ids
from fusedgnn.data.tables.sample import Sample
from fusedgnn.data.tables.titles import KEY_TITLE, LABEL_TITLE

# In order of precedence: a table with both "id" and "name" is matched by its ids.
_ID_TITLES = ("(?:node|vertex)?id", "node|vertex", "(?:node|vertex)?name", "(?:node|vertex)?index")


def read(source: Any, role: str, options: NodeOptions, sides: list[Ids]) -> Cells:
    if not isinstance(source, Path):
        cells = source if isinstance(source, Cells) else objects.node_cells(source, role)
    elif not os.path.isfile(source):
        raise ValueError(f"{source}: is not a file, so no {role} can be read from it")
    elif objects.is_parquet(start := next(files.byte_blocks(source), b"")):
        cells = objects.read_parquet(source)
    elif start.startswith(np.lib.format.MAGIC_PREFIX):
        options.refuse(source, "a .npy file", *TEXT_ONLY, "decimal")
        try:
            values = np.load(io.BytesIO(files.read_bytes(source, unzip=True)), allow_pickle=False)
        except (*ARCHIVE_ERRORS, MemoryError) as error:
            raise ValueError(f"{source}: is damaged, or not an array of numbers or text: {cause(error)}") from error
        cells = objects.from_array(values, source)
    elif format := markup.format_of(start):
        cells = cast(Cells, markup.read(source, format, Options(columns=(0, 1))).node_table)
    else:
        return _read_text(text.open_text(source, options, start), options, sides)
    options.refuse(cells.path, "a table with typed columns", *TEXT_ONLY)
    if not len(cells):
        raise ValueError(f"{cells.path}: holds no rows")
    return cells


def _read_text(file: text.TextFile, options: NodeOptions, sides: list[Ids]) -> Cells:
    if not file.first_lines:
        raise ValueError(f"{file.path}: holds no rows")
    sample = Sample(file, lambda text: any(side.fits(text) for side in sides))
    by_row = options.is_by_row or max(map(len, sample.rows)) == 1
    margin = min(next((i for i, field in enumerate(row) if field), 0) for row in sample.rows[len(sample.rows) // 2 :])
    first = options.id_column if isinstance(options.id_column, int) else margin

    def is_node(row: list[str]) -> bool:
        return not sample.has_titles(row) if by_row else any(side.fits("".join(row[first:][:1])) for side in sides)

    def is_header(row: list[str]) -> bool:
        if titles.are_among([*(options.columns or ()), options.id_column, options.label], row):
            return True
        has_label = by_row and any(LABEL_TITLE.fullmatch(titles.normal(title)) and len(title) > 1 for title in row)
        has_id = has_label or _titled_ids(row) or any(map(KEY_TITLE.fullmatch, row[:1]))
        # A node may well be called "name".
        return bool(has_id) and len(row) >= sample.width and (by_row or sample.has_titles(row) or not is_node(row))

    sample.settle(is_header, is_node)
    if sample.in_doubt:
        problem = f"{excerpt(sample.top[0].line)} may be a node or the columns' titles"
        raise ValueError(f"{at(file.path, sample.top[0].number)}: {problem}; pass header=False or header=True")
    if not sample.rows:
        raise ValueError(f"{file.path}: holds no rows below its header")
    sample.header = sample.header and sample.header + [""] * (sample.layout.width - len(sample.header))
    # A missing field shifts the others, unless it is the only one.
    return sample.read(1 if sample.layout.width == 2 else sample.layout.width)


def _titled_ids(row: list[str]) -> list[int]:
    return [i for words in _ID_TITLES for i, title in enumerate(row) if re.fullmatch(words, titles.normal(title))]


def id_column(cells: Cells, options: NodeOptions, sides: list[Ids]) -> int | None:
    """None where a row's position says which node it is for."""
    header, is_typed, index = cells.header or [], not cells.delimiter, cells.index
    if options.id_column is not None:
        return cells.find("id_column", [options.id_column])[0]
    titled, keys = _titled_ids(header), [i for i, title in enumerate(header) if KEY_TITLE.fullmatch(title)]
    if options.is_by_row or (len(cells.columns) == 1 and not titled):
        return None
    if index is not None and not titled and (not header or header[index]):
        return index
    first = [i for i in cells.columns if is_typed or any(cells.columns[i][:200].to_pylist())][:1] + cells.filled()[:1]
    first = [i for i in first if not is_typed or (header and not pa.types.is_floating(cells.columns[i].type))]
    rivals = list(dict.fromkeys(titled + keys + ([] if titled else ([] if index is None else [index]) + first)))
    if len(rivals) > 1:
        known = pa.array([name for side in sides for name in side.texts()], pa.string())
        found = {i: pc.count_distinct(pc.index_in(cells.text(i), known)).as_py() for i in rivals}
        rivals = [i for i in rivals if found[i] >= 0.8 * max(found.values()) > 0] or rivals[:1]
        named = [i for i in rivals if not titles.is_untitled(header[i]) and header[i] != "index"]
        # A data frame's row numbers give way to a column of ids, and so does a copy.
        rivals = named if set(named) & {*titled, *keys} else named + [i for i in rivals if i not in named]
        for other in (i for i in rivals if not cells.text(i).equals(cells.text(rivals[0]))):
            one, another = (repr(header[i]) if header[i] else i for i in (rivals[0], other))
            problem = f"the columns {one} and {another} both hold the graph's ids"
            raise ValueError(f"{cells.path}: {problem}; pass id_column={one} or id_column={another}")
    elif is_typed and rivals and rivals[0] not in (*titled, *keys, index) and not sides[0].are_names:
        problem = f"the column {header[rivals[0]]!r} may hold the ids or a feature"
        raise ValueError(f"{cells.path}: {problem}; pass id_column={header[rivals[0]]!r} or order='ascending'")
    return next(iter(rivals), None)
