"""Other libraries' tables and graphs as `Cells`. None of those libraries is imported to recognise its objects."""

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

from fusedgnn.data import assembly, edges, limits
from fusedgnn.data.edge_layout import choose_columns
from fusedgnn.data.edges import Claims, Loaded
from fusedgnn.data.files import cause, read_bytes, warn
from fusedgnn.data.ids import Ids
from fusedgnn.data.options import Options
from fusedgnn.data.tables import Cells, Located

PARQUET_MAGIC = b"PAR1"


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
            column = column.cast(_plain_type(column.type))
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
    titles, columns = zip(*named, strict=True)
    return Cells(where, list(line_numbers), dict(enumerate(columns)), list(titles), index=index)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.string() if pa.types.is_large_string(kind) or pa.types.is_string_view(kind) else kind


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
    if values.dtype.kind == "U" and np.ascontiguousarray(values).view(values.dtype.byteorder + "u4").max() > 0x10FFFF:
        raise ValueError(f"{where}: is damaged: its text is not Unicode")
    kind = {"b": np.uint8, "f": f"f{min(max(values.itemsize, 4), 8)}"}.get(
        values.dtype.kind, values.dtype.newbyteorder("=")
    )
    columns = values.reshape(len(values), -1).T.astype(kind, order="C")
    try:
        return Cells(where, [], {i: pa.chunked_array([column]) for i, column in enumerate(columns)}, None)
    except (UnicodeError, pa.ArrowException):
        raise ValueError(f"{where}: is damaged: its text is not Unicode") from None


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
        columns = cells.columns | {len(cells.columns): pa.chunked_array([Ids.of(value).values])}
        return Cells(role, [], columns, None, index=len(cells.columns))
    if isinstance(value, np.ndarray | torch.Tensor) or scipy.sparse.issparse(value):
        return from_array(value, role)
    raise ValueError(
        f"{role} must be a path, a table, an array, a NetworkX graph or a Data, not {type(value).__name__}"
    )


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


def _table(first: dict[str, pa.Array], rows: Sequence[Mapping[Any, Any]], **defaults: Any) -> pa.Table:
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [_array([row.get(key, defaults.get(key)) for row in rows]) for key in keys]
    return pa.table([*first.values(), *columns], [*first, *map(str, keys)])


def _node_table(graph: Any, ids: pa.Array, where: object) -> Cells:
    return from_table(_table({"node:ID": ids}, list(graph.nodes.values())), where)


def from_records(
    ends: Sequence[pa.Array], rows: Sequence[Mapping[Any, Any]], where: object, lines: Sequence[Any] = ()
) -> Cells:
    """Edges that each have a dict of attributes. As in NetworkX, one without a weight weighs 1."""
    return from_table(_table({"source": ends[0], "target": ends[1]}, rows, weight=1), where, lines)


def with_attributes(cells: Cells, options: Options, claims: Claims) -> Loaded:
    """The first two columns are the ends. Of the others, only one called "weight" counts unasked."""
    header = cells.header or []
    usual = (0, 1, "weight") if "weight" in header and options.time != "weight" else (0, 1)
    options = replace(options, columns=options.columns or usual)
    columns = choose_columns(header, [False] * len(header), [["?"] * len(header)], options, cells.path)
    return edges.build(cells, columns, options, claims)


def from_networkx(graph: Any, options: Options, where: object, nodes: list[Any] | None = None) -> Loaded:
    """`nodes` replaces the graph's own ids."""
    ids = _id_array(list(graph) if nodes is None else nodes, where)
    position, listed = {node: i for i, node in enumerate(graph)}, list(graph.edges(data=True))
    ends = [ids.take(np.array([position[edge[end]] for edge in listed], np.int64)) for end in (0, 1)]
    claims = Claims(not graph.is_directed(), listed=ids, node_table=_node_table(graph, ids, where))
    return with_attributes(from_records(ends, [edge[2] for edge in listed], where), options, claims)


def from_matrix(matrix: Any, options: Options, where: object, first: int = 0, has_values: bool = True) -> Loaded:
    """An entry (i, j) is the edge i -> j. `first` is the id of the first row."""
    matrix = scipy.sparse.coo_array(matrix)
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise ValueError(
            f"{where}: expected a matrix of real numbers, found the shape {matrix.shape} of {matrix.dtype}"
        )
    rows, columns = matrix.shape
    weight = Located(where, []).float32(matrix.data) if has_values and matrix.dtype.kind != "b" else None
    if options.bipartite:
        ids = [Ids(pa.array(np.arange(size) + first)) for size in matrix.shape]
        data = assembly.graph(matrix.row, matrix.col.astype(np.int64) + rows, rows + columns, edge_weight=weight)
        return Loaded(edges.set_ids(data, ids), sides=ids)
    if rows != columns and options.bipartite is None:
        warn(
            f"{where}: is {rows:,} x {columns:,}, and row k and column k were taken for one node; "
            "pass bipartite=True if these are two kinds of node, or else bipartite=False"
        )
    shape = None if rows == columns else (rows, columns)
    return Loaded(
        assembly.graph(
            matrix.row, matrix.col, max(rows, columns), edge_weight=weight, matrix_shape=shape, first_id=first or None
        )
    )
