"""`load` and `to_table`: graphs in, and results out. Arrow is imported only once there is a table to read or write."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch_geometric.data import Batch, Data

from fusedgnn.data.datasets import generators
from fusedgnn.data.options import Options, fold, parse, showing_where_options_go, split_path

if TYPE_CHECKING:
    import pyarrow

_OPTIONS = [name for name in vars(Options()) if name != "feature_encoding"]


def load(
    path_or_name: Any,
    *,
    features: Any = None,
    labels: Any = None,
    format: str | None = None,
    split: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
    comments: str | None = None,
    columns: Sequence[int | str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    ids: str | None = None,
    first_id: int | None = None,
    num_nodes: int | None = None,
    undirected: bool = False,
    bipartite: bool | None = None,
    time: int | str | None = None,
    edge_features: Sequence[int | str] | None = None,
    label: int | str | None = None,
    feature_encoding: dict[str, Any] | None = None,
    date_format: str | None = None,
    sheet: str | None = None,
    split_column: int | str | None = None,
) -> Data:
    """Read a graph from a file, a folder or an object, download a public one by name, or generate one.

    An existing path takes precedence over a name. A file's entry (i, j) is the edge i -> j. A collection of graphs is
    returned as a `Batch`. An option left at None is inferred from the file; if that is ambiguous, the error names it.
    Options can also follow a path, as commands take them: "edges.csv:header=True,columns=from,to".

    Args:
        path_or_name: A file, a folder, a name such as "cora", a generator such as "rmat:scale=16,seed=1", a pandas,
            Polars or Arrow table of edges, a NetworkX graph, a SciPy sparse matrix or a PyG `Data`.
        features: A file or an object with a row for each node, which becomes `x`. Rows are matched by node id. Its
            own options follow a path, "nodes.csv:unknown=add", or come in a pair: `(frame, {"unknown": "add"})`.
        labels: The same for `y`: classes, numbers, or several yes-or-no columns. Nodes left out are unlabelled.
        format: For a file, "edge-list", "adjacency-list", "matrix-market", "metis", "npz", "parquet", "graphml",
            "gexf", "gml", "pajek" or "dimacs".
        split: For an OGB folder, the folder under split/ to use.
        delimiter: The field separator; " " is any run of spaces and tabs.
        header: Whether the first row, after skipped lines, comments and blank lines, holds column titles.
        skip_rows: How many lines to ignore at the top of the file.
        comments: The characters that start a comment line; "" for none. By default "#" and "%".
        columns: (source, target) or (source, target, weight), each a title or a position from 0.
        decimal: The weights' decimal mark, "." or ",".
        encoding: The text encoding, where it is not UTF-8, UTF-16 or UTF-32.
        ids: "integers" compares ids as numbers, "names" as text.
        first_id: Makes node k the one with id first_id + k, so that unused ids are isolated nodes. By default only
            the ids in use become nodes, in ascending order.
        num_nodes: The number of nodes, with ids counted from first_id, or else from 0. For Matrix Market, it confirms
            a size far beyond the number of entries.
        undirected: Add the reverse of each edge whose reverse the file does not list.
        bipartite: Sources and targets are two kinds of node, so equal ids are two nodes. By default as the titles say.
        time: The column that becomes `edge_time`: numbers, or dates as seconds since 1970.
        edge_features: The columns that become `edge_attr`.
        label: The column of `labels`, or else of `features`, that becomes `y`.
        feature_encoding: The `feature_encoding` of data loaded earlier, to encode the same columns in the same way.
        date_format: The format of the edges' dates, as for `strptime`; or "serial" or "number" for a spreadsheet's.
        sheet: The name of a workbook's sheet, if it has several.
        split_column: A column of `features`, or else of `labels`, that gives the split. The words train, valid and
            test in it become the three masks; dates or numbers become `node_time`.

    Raises:
        ValueError: The input is missing, malformed or ambiguous. The message names the file and line.
        OSError: A download failed.
    """
    given = Options(**{name: value for name, value in locals().items() if hasattr(Options, name)}).given()
    tables = {role: table for role, table in (("features", features), ("labels", labels)) if table is not None}
    text = os.fsdecode(path_or_name) if isinstance(path_or_name, str | os.PathLike) else ""
    path, settings = split_path(text)
    for name, value in parse(settings, _OPTIONS, path).items():
        if given.setdefault(name, value) != value:
            raise ValueError(f"{path}: {name}= is given twice")
    options, (name, _, parameters) = Options(**given), path.partition(":")
    is_generated = fold(name) in generators.GENERATORS and not os.path.exists(os.path.expanduser(path))
    if is_generated:
        options.refuse(path, "a generator")
        path_or_name = generators.generate(fold(name), parameters)
        if not tables and label is None and split_column is None:
            return path_or_name

    from fusedgnn.data import sources
    from fusedgnn.data.tables import node_data

    with showing_where_options_go(text):
        loaded = sources.read(path if text and not is_generated else path_or_name, options)
    if tables or label is not None or split_column is not None:
        node_data.attach(loaded, tables, label, feature_encoding, split_column)
    data = loaded.data
    nodes = " + ".join(f"{len(side.values):,}" for side in loaded.sides) or f"{data.num_nodes:,}"
    graphs = f"{data.num_graphs:,} graphs, " if isinstance(data, Batch) else ""
    reading = [f"{graphs}{nodes} nodes, {data.num_edges:,} edges", *loaded.notes]
    line = f"read {data.name}: {'; '.join(reading)}"  # a file's name need not be valid text
    logging.getLogger("fusedgnn.data").info(line.encode(errors="backslashreplace").decode())
    return data


def to_table(data: Data, **results: Any) -> "pyarrow.Table":
    """Results for each node as an Arrow table, with the nodes' own ids in the column "node".

    A bipartite graph's table also has the column "side". `.to_pandas()` or `polars.from_arrow` converts it.

    Args:
        data: What `load` returned.
        **results: Tensors, arrays or lists with a row for each node. A matrix becomes NAME_0, NAME_1 and so on.
    """
    import pyarrow

    from fusedgnn.data.tables.ids import SIDES, Ids

    columns = [("node", Ids.of(data).values)]
    if "node_type" in data and "node_id" in data:
        columns.append(("side", pyarrow.array(SIDES).take(data.node_type.cpu().numpy())))
    for name, values in results.items():
        if isinstance(values, torch.Tensor):
            values = (values.float() if values.dtype in (torch.half, torch.bfloat16) else values).detach().cpu()
        values = np.asarray(values)
        if values.shape[:1] != (data.num_nodes,) or values.ndim > 2 or name in dict(columns):
            raise ValueError(
                f"{name}: needs a new name and a row for each of {data.num_nodes:,} nodes, not {values.shape}"
            )
        columns += [(name, values)] if values.ndim == 1 else [(f"{name}_{i}", row) for i, row in enumerate(values.T)]
    return pyarrow.table(dict(columns))
