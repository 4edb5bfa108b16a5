"""`load` and `to_table`: graphs in, and results out. Arrow is imported only once there is a table to read or write."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch_geometric.data import Batch, Data

from fusedgnn.data.datasets import generators
from fusedgnn.data.options import Options, remember, with_example

if TYPE_CHECKING:
    import pyarrow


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

    A collection of graphs is returned as a `Batch`. An option left at None is inferred from the file; if that is
    ambiguous, the error names it. "Loading graphs" in the manual describes each option.

    Args:
        path_or_name: A path, perhaps with options, as in "edges.csv:header=True"; a name, such as "cora" or
            "rmat:scale=16"; a data frame or Arrow table of edges, a NetworkX graph, a sparse matrix or a `Data`.
        features: A file or an object with a row for each node, which becomes `x`. Rows are matched by node id. Its
            own options follow a path, "nodes.csv:unknown=add", or come in a pair: `(frame, {"unknown": "add"})`.
        labels: The same for `y`: classes, numbers, or several yes-or-no columns. Nodes left out are unlabelled.

    Raises:
        ValueError: The input is missing, malformed or ambiguous. The message names the file and line.
        OSError: A download failed.
    """
    given = Options(**{name: value for name, value in locals().items() if hasattr(Options, name)}).given()
    tables = {role: table for role, table in (("features", features), ("labels", labels)) if table is not None}
    source, options = Options.of(path_or_name, given)
    has_tables = bool(tables) or label is not None or split_column is not None
    if isinstance(source, str) and (generated := generators.generate(source)) is not None:
        options.refuse(source, "a generator")
        if not has_tables:
            return generated
        source = generated

    from fusedgnn.data import sources
    from fusedgnn.data.tables import node_data

    try:
        loaded = sources.read(source, options)
        remember(loaded.data, "graph", source, options.given())
        if has_tables:
            node_data.attach(loaded, tables, label, feature_encoding, split_column)
    except ValueError as error:
        error.args = (with_example(str(error), [path_or_name, *tables.values()]),)
        raise
    data, sides = loaded.data, " + ".join(f"{len(side.values):,}" for side in loaded.sides)
    graphs = f"{data.num_graphs:,} graphs, " if isinstance(data, Batch) else ""
    notes = "; ".join([f"{graphs}{sides or f'{data.num_nodes:,}'} nodes, {data.num_edges:,} edges", *loaded.notes])
    logging.getLogger("fusedgnn.data").info(f"read {data.name}: {notes}".encode(errors="backslashreplace").decode())
    return data


def to_table(data: Data, **results: Any) -> "pyarrow.Table":
    """Results for each node as an Arrow table, with the nodes' own ids in the column "node".

    Each of `results` has a row for each node; a matrix becomes NAME_0, NAME_1 and so on. A bipartite graph's table
    also has the column "side". `.to_pandas()` or `polars.from_arrow` converts it.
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
            raise ValueError(f"{name}: needs a new name and a row for each of {data.num_nodes:,} nodes")
        columns += [(name, values)] if values.ndim == 1 else [(f"{name}_{i}", row) for i, row in enumerate(values.T)]
    return pyarrow.table(dict(columns))
