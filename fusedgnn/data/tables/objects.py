"""Other libraries' tables and graphs as `Cells`. None of those libraries is imported to recognise its objects."""

import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import cause, read_bytes
from fusedgnn.data.options import Options
from fusedgnn.data.tables import edges, titles
from fusedgnn.data.tables.cells import Cells, Located
from fusedgnn.data.tables.edges import Claims, Loaded
from fusedgnn.data.tables.ids import Ids


def is_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1") and b"\0" in start


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_table(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__") or is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series")


def from_table(table: Any, where: object, line_numbers: Sequence[Any] = ()) -> Cells:
    """A column of vectors becomes the columns NAME_0, NAME_1 and so on. pandas' index comes last."""
    try:
        table = table.to_frame() if hasattr(table, "to_frame") else table
        table = pa.Table.from_pandas(table) if is_a(table, "pandas", "DataFrame") else pa.table(table)
        indexes = (table.schema.pandas_metadata or {}).get("index_columns", [])
        named: list[tuple[str, pa.ChunkedArray]] = []
        index = None
        for title, column in zip(table.column_names, table.columns, strict=True):
            index = len(named) if index is None and title in indexes else index
            kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            column = column.cast(pa.string() if kind in (pa.large_string(), pa.string_view()) else kind)
            if hasattr(column.type, "value_type") and len(lengths := pc.unique(pc.list_value_length(column))) == 1:
                named += [(f"{title}_{i}", pc.list_element(column, i)) for i in range(lengths[0].as_py() or 0)]
            else:
                named.append(("" if title.startswith("__index_level_") else title, column))
        for span in (span for span in indexes if isinstance(span, dict)):  # Only its bounds are stored.
            if len(numbers := np.arange(span["start"], span["stop"], span["step"])) == len(table):
                index = len(named)
                named.append((str(span["name"] or ""), pa.chunked_array([numbers])))
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{where}: cannot be read as a table: {cause(error)}") from error
    if not named:
        raise ValueError(f"{where}: has no columns")
    header, cells = zip(*named, strict=True)
    return Cells(where, list(line_numbers), dict(enumerate(cells)), list(header), index=index)


def read_parquet(path: Path) -> Cells:
    import pyarrow.parquet

    content = pa.BufferReader(read_bytes(path, unzip=True))
    try:
        file = pyarrow.parquet.ParquetFile(content)
        limits.check_memory(8 * file.metadata.num_rows * file.metadata.num_columns, path)
        return from_table(file.read(), path)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path}: is truncated, damaged or not a Parquet file: {cause(error)}") from error


def from_array(values: Any, where: object) -> Cells:
    if scipy.sparse.issparse(values):
        limits.check_memory(3 * values.dtype.itemsize * int(np.prod(values.shape, dtype=object)), where)
        values = values.toarray()
    if isinstance(values, torch.Tensor):
        values = (values.double() if values.dtype == torch.bfloat16 else values).detach().cpu().to_dense().numpy()
    if values.ndim not in (1, 2) or not values.size or values.dtype.kind not in "biufU":
        found = f"the shape {values.shape} of {values.dtype}"
        raise ValueError(f"{where}: expected a number, a text or a row of them for each node, found {found}")
    kinds = {"b": np.uint8, "f": f"f{min(max(values.itemsize, 4), 8)}"}
    rows = values.reshape(len(values), -1).T.astype(kinds.get(values.dtype.kind, values.dtype.newbyteorder("=")), "C")
    with suppress(UnicodeError, pa.ArrowException):
        if rows.dtype.kind != "U" or rows.view("u4").max() <= 0x10FFFF:
            return Cells(where, [], {i: pa.chunked_array([row]) for i, row in enumerate(rows)}, None)
    raise ValueError(f"{where}: is damaged: its text is not Unicode")


def node_cells(value: Any, role: str) -> Cells:
    """The table of features or labels that an object holds."""
    if is_table(value):
        return from_table(value, role)
    if is_a(value, "networkx", "Graph"):
        return _node_table(value, _id_array(list(value), role), role)
    if isinstance(value, Data):
        if (values := value.x if role == "features" else value.y) is None:
            raise ValueError(f"{role}: this Data has no {'x' if role == 'features' else 'y'}")
        cells = from_array(values, role)
        if "node_id" not in value and "first_id" not in value:
            return cells
        keyed = cells.columns | {len(cells.columns): pa.chunked_array([Ids.of(value).values])}
        return Cells(role, [], keyed, None, index=len(cells.columns))
    if isinstance(value, np.ndarray | torch.Tensor) or scipy.sparse.issparse(value):
        return from_array(value, role)
    raise ValueError(f"{role} must be a path, a table, an array, a graph or a Data, not {type(value).__name__}")


def own_ids(nodes: list[Any]) -> list[Any]:
    """Many formats store ids as text. They are numbers where that changes no spelling."""
    return list(map(int, nodes)) if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", str(node)) for node in nodes) else nodes


def _array(values: list[Any]) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.array(values)
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _id_array(nodes: list[Any], where: object) -> pa.Array:
    """Whole numbers, or else each node as text."""
    if all(isinstance(node, int | np.integer) and abs(int(node)) < 2**63 for node in nodes):
        return pa.array(map(int, nodes), pa.int64())
    ids = pa.array(map(str, nodes), pa.string())
    if len(ids.unique()) < len(ids):
        raise ValueError(f"{where}: two nodes have the same id as text, as 1 and '1' do; rename one")
    return ids


def _table(first: dict[str, pa.Array], rows: Sequence[Mapping[Any, Any]], weight: str | None = None) -> pa.Table:
    """As in NetworkX, a row without the `weight` weighs 1."""
    keys = dict.fromkeys(key for row in rows for key in row)
    cells = [_array([row.get(key, 1 if key == weight else None) for row in rows]) for key in keys]
    return pa.table([*first.values(), *cells], [*first, *map(str, keys)])


def _node_table(graph: Any, ids: pa.Array, where: object) -> Cells:
    return from_table(_table({"node:ID": ids}, list(graph.nodes.values())), where)


def from_records(ends: list, rows: list, options: Options, claims: Claims, where: object, lines: Any = ()) -> Loaded:
    """Edges that each have a dict of attributes. Of those, only a weight counts unasked."""
    keys = [key for key in dict.fromkeys(str(key) for row in rows for key in row) if key != options.time]
    weights = sorted(keys, key=lambda key: (key != "weight", "value" in key.lower()))
    weight = next((key for key in weights if "weight" in titles.roles([key])), None)
    cells = from_table(_table({"source": ends[0], "target": ends[1]}, rows, weight), where, lines)
    options = replace(options, columns=options.columns or ((0, 1, weight) if weight else (0, 1)))
    return edges.build(replace(cells, delimiter=" " if lines else None), options, claims)


def from_networkx(graph: Any, options: Options, where: object, nodes: list[Any] | None = None) -> Loaded:
    """`nodes` replaces the graph's own ids."""
    ids = _id_array(list(graph) if nodes is None else nodes, where)
    position, listed = {node: i for i, node in enumerate(graph)}, list(graph.edges(data=True))
    ends = [ids.take(np.array([position[edge[end]] for edge in listed], np.int64)) for end in (0, 1)]
    claims = Claims(not graph.is_directed(), listed=ids, node_table=_node_table(graph, ids, where))
    return from_records(ends, [edge[2] for edge in listed], options, claims, where)


def from_matrix(matrix: Any, options: Options, where: object, first: int = 0) -> Loaded:
    """An entry (i, j) is the edge i -> j. `first` is the id of the first row."""
    if (matrix := scipy.sparse.coo_array(matrix)).ndim != 2 or matrix.dtype.kind == "c":
        raise ValueError(f"{where}: expected a matrix of real numbers, not the shape {matrix.shape} of {matrix.dtype}")
    (rows, width), weight = matrix.shape, None if matrix.dtype.kind == "b" else Located(where, []).float32(matrix.data)
    if options.bipartite:
        ids = [Ids(pa.array(np.arange(size) + first)) for size in matrix.shape]
        data = assembly.graph(matrix.row, matrix.col.astype(np.int64) + rows, rows + width, edge_weight=weight)
        return Loaded(edges.set_ids(data, ids), sides=ids)
    if rows != width and options.bipartite is None:
        raise ValueError(f"{where}: has {rows:,} rows and {width:,} columns; {edges.TWO_KINDS}")
    known = {"edge_weight": weight, "matrix_shape": None if rows == width else (rows, width), "first_id": first or None}
    return Loaded(assembly.graph(matrix.row, matrix.col, max(rows, width), **known))
