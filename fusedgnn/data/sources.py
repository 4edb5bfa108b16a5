"""Deciding what a path, a name or an object holds, and handing it to its reader."""

import copy
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import scipy.sparse
from torch_geometric.data import Data

from fusedgnn.data import assembly, files
from fusedgnn.data.datasets import downloads, generators, ogb, planetoid, tu
from fusedgnn.data.formats import lists, markup, matrix_market, metis, npz
from fusedgnn.data.options import TEXT_ONLY, Options
from fusedgnn.data.tables import edge_list, edges, features, objects, text
from fusedgnn.data.tables.edges import Loaded

_SUFFIXES = {"mtx": "matrix-market", "mm": "matrix-market", "graph": "metis", "mgraph": "metis", "metis": "metis"}
_SUFFIXES |= {"adjlist": "adjacency-list", "multiline_adjlist": "adjacency-list"}
_SUFFIXES |= {format: format for format in ("npz", "parquet", "graphml", "gexf")}
# What the first lines of a file say of it, whatever its name. A title may stand above them.
_MARKS = {
    "matrix-market": re.compile(rf"\A{matrix_market.BANNER}", re.I),
    "pajek": re.compile(r"^[ \t]*\*vertices[ \t]+[0-9]", re.I | re.M),
    "dimacs": re.compile(r"^p[ \t]+[a-z]+(?:[ \t]+[0-9]+){2}\s*?\n(?:c\b.*\n|[ \t]*\n)*(?:[aen]\s|\Z)", re.I | re.M),
}


def read(source: Any, options: Options) -> Loaded:
    if stored := features.stored_names(options.feature_encoding, "edges"):
        options = replace(options, edge_features=stored)
    elif stored is not None and options.edge_features:
        raise ValueError("feature_encoding has no columns for edges, so edge_features= does not apply")
    loaded = _read_named(source, options) if isinstance(source, str) else _read_object(source, options)
    loaded.data.name = loaded.data.get("name", "graph")
    if options.undirected and not loaded.titles:  # A table of edges has seen to it.
        assembly.add_reverses(loaded.data)
    return loaded


def _read_named(source: str, options: Options) -> Loaded:
    if os.path.exists(path := os.path.expanduser(source)):
        return _read_path(Path(path), options)
    given, _, split = source.partition(":split=")
    if not (name := {generators.fold(name): name for name in downloads.SOURCES}.get(generators.fold(given))):
        names = ", ".join((*generators.GENERATORS, *downloads.SOURCES))
        raise ValueError(f"{source!r} is neither a file, a folder nor a known name. Names: {names}")
    options = replace(options, split=options.split or split.strip("'\"") or None)
    options.refuse(source, "a named data set", but=["split"] if name in ogb.DATA_SETS else [])
    return Loaded(downloads.fetch(name, lambda path: _read_path(path, options, name).data))


def _read_object(source: Any, options: Options) -> Loaded:
    where = f"the {type(source).__name__}"
    options.refuse(where, "an object", *TEXT_ONLY, "format", "split")
    if isinstance(source, Data):
        options.refuse(where, "a Data")
        if source.edge_index is None:
            raise ValueError(f"{where}: has no edge_index")
        source.validate()
        return Loaded(copy.copy(source))
    if scipy.sparse.issparse(source):
        options.refuse(where, "a matrix", but=["bipartite"])
        return objects.from_matrix(source, options, where)
    if objects.is_a(source, "networkx", "Graph"):
        return objects.from_networkx(source, options, where)
    if objects.is_table(source):
        return edges.build(objects.from_table(source, where), options)
    kinds = "a path, a name, a pandas, Polars or Arrow table, a NetworkX graph, a SciPy sparse matrix or a PyG Data"
    raise ValueError(f"path_or_name must be {kinds}, not {type(source).__name__}")


def _read_path(path: Path, options: Options, name: str | None = None) -> Loaded:
    # One file of a Planetoid or TU data set stands for it all, unless the caller asks for that file.
    is_plain = not options.given().keys() - {"split", "feature_encoding", "undirected", "bipartite"}
    if path.is_dir() or (is_plain and (planetoid.data_set_of(path) or tu.data_set_of(path))):
        options.refuse(path, "a folder", but=["split"])
        loaded = Loaded(_read_folder(path, options, name))
    else:
        options.refuse(path, "a file", "split")
        loaded = _read_file(path, options)
    loaded.data.name = name or loaded.data.get("name") or Path(files.plain_name(path)).stem
    return loaded


def _read_folder(path: Path, options: Options, name: str | None) -> Data:
    for place in (path, path / "raw"):
        if ogb.is_raw_folder(place):
            return ogb.read(place, options.split, name)
        for reader in (planetoid, tu):
            found = {key: file for file in sorted([place, *place.glob("*")]) if (key := reader.data_set_of(file))}
            if len(found) > 1:
                raise ValueError(f"{place}: holds several data sets; pass a file of one, such as {min(found.values())}")
            for data_set, file in found.items():
                options.refuse(path, "a folder that is not OGB's")
                return reader.read(file.parent, data_set)
    raise ValueError(f"{path}: holds no Planetoid files (ind.*), TUDataset files (*_A.txt) or OGB files (raw/edge.*)")


def _read_file(path: Path, options: Options) -> Loaded:
    if not path.is_file():
        raise ValueError(f"{path}: is a pipe or a device, which cannot be read twice; save it to a file first")
    by_suffix = _SUFFIXES.get(Path(files.plain_name(path)).suffix[1:].lower())
    start = b"" if (options.format or by_suffix) == "npz" else next(files.byte_blocks(path), b"")
    head = start[: 2**14].decode("ascii", "ignore").replace("\0", "").replace("\r", "\n")  # The same for any Unicode.
    marked = (name for name, mark in _MARKS.items() if not (options.columns or options.skip_rows) and mark.search(head))
    by_content = "parquet" if objects.is_parquet(start) else next(marked, markup.format_of(start))
    format = options.format or by_content or by_suffix or "edge-list"
    kind, options = f"the format {format}", replace(options, format=None)
    if format in ("metis", "npz"):
        options.refuse(path, kind)
        return Loaded(metis.read(path) if format == "metis" else npz.read(path), ["undirected"])
    if format == "matrix-market":
        options.refuse(path, kind, but=["num_nodes", "bipartite"])
        return matrix_market.read(path, options)
    if format in ("dimacs", "pajek"):
        options.refuse(path, kind, but=["encoding", "decimal"])
        return (lists.read_dimacs if format == "dimacs" else lists.read_pajek)(path, options)
    if format not in ("edge-list", "adjacency-list"):
        options.refuse(path, kind, *TEXT_ONLY)
        if format == "parquet":
            return edges.build(objects.read_parquet(path), options)
        return markup.read(path, format, options)
    file = text.open_text(path, options, start)
    is_table = format == "edge-list" and not lists.has_dicts(file, options)
    return edge_list.read(file, options) if is_table else lists.read_lists(file, format, options)
