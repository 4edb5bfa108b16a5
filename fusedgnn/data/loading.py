"""`load`: deciding what a path or name stands for, and handing it to its reader."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch_geometric.data import Data

from fusedgnn.data import downloads, edge_list, generators, matrix_market, metis, node_data, npz, ogb, planetoid, tu
from fusedgnn.data.files import numbered_lines, plain_name, refuse_archive
from fusedgnn.data.options import Options, parse, showing_where_options_go, split_path

_FILE_FORMATS = ("edge-list", "matrix-market", "metis", "npz")
_SUFFIXES = {
    **dict.fromkeys((".mtx", ".mm"), "matrix-market"),
    **dict.fromkeys((".graph", ".mgraph", ".metis"), "metis"),
    ".npz": "npz",
}
_NO_OPTIONS = Options()


def load(
    path_or_name: str | os.PathLike[str],
    *,
    features: str | os.PathLike[str] | None = None,
    labels: str | os.PathLike[str] | None = None,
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
) -> Data:
    """Read a graph from a file or folder, download a public one by name, or generate one.

    An existing path wins over a name. A file's entry (i, j) is the edge i -> j. A collection of graphs comes back
    as a `Batch`. An option left at None is worked out from the file, or else asked for by the error. Options can also
    follow a path, which is how commands take them: "edges.csv:header=True,columns=from,to".

    Args:
        path_or_name: A file, a folder, a name such as "cora", or a generator such as "rmat:scale=16,seed=1".
        features: A CSV or .npy file with a row for each node, which becomes `x`. Rows are matched by node id. The
            file's own options follow its path: "features.csv:missing=mean".
        labels: The same for `y`: classes, numbers, or several yes-or-no columns. Nodes left out are unlabelled.
        format: For a file, "edge-list", "matrix-market", "metis" or "npz".
        split: For an OGB folder, the folder under split/ to use.
        delimiter: The character between fields; " " is any run of spaces and tabs. This and all later options are
            for edge lists.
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

    Raises:
        ValueError: The input is missing, malformed or ambiguous. The message names the file and line.
        OSError: A download failed.
    """
    options = Options(
        delimiter, header, skip_rows, comments, columns, decimal, encoding, ids, first_id, num_nodes, undirected
    )
    text = _as_text("path_or_name", path_or_name)
    tables = {
        name: _as_text(name, path) for name, path in (("features", features), ("labels", labels)) if path is not None
    }
    path, settings = split_path(text)
    given: dict[str, Any] = {
        name: value for name, value in (("format", format), ("split", split)) if value is not None
    } | options.given()
    for name, value in parse(settings, ("format", "split", *vars(options)), path).items():
        if given.setdefault(name, value) != value:
            raise ValueError(f"{path}: {name}= is given twice")
    format, split = given.pop("format", None), given.pop("split", None)
    if format not in (None, *_FILE_FORMATS):
        raise ValueError(f"format must be one of {', '.join(_FILE_FORMATS)}, not {format!r}")
    options = Options(**given)
    with showing_where_options_go(text):
        data = _load_graph(path, format, split, options)
    if tables:
        is_edge_list = os.path.isfile(file := Path(os.path.expanduser(path))) and not _is_part(file, format, options)
        is_edge_list = is_edge_list and (format or _detect_format(file, options)) == "edge-list"
        node_data.attach(data, tables, can_grow=is_edge_list and options.first_id is options.num_nodes is None)
    return data


def _as_text(argument: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{argument} must be a string or a path, not {type(path).__name__}")
    return os.fsdecode(path)


def _load_graph(text: str, format: str | None, split: str | None, options: Options) -> Data:
    if os.path.exists(path := os.path.expanduser(text)):
        return _read_path(Path(path), format, split, options)

    known = {_fold(name): name for name in (*generators.GENERATORS, *downloads.SOURCES)}
    given, colon, settings = text.partition(":")
    name = known.get(_fold(given))
    if name in generators.GENERATORS:
        _refuse_unused(text, "a generator", options, format=format, split=split)
        return generators.generate(name, settings)
    if name in ogb.DATA_SETS and settings.startswith("split=") and split is None:
        colon, split = "", parse(settings, ("split",), name)["split"]
    if name is None or colon:
        raise ValueError(f"{text!r} is neither a file, a folder nor a known name. Names: {', '.join(known.values())}")
    _refuse_unused(text, "a named data set", options, format=format, split=None if name in ogb.DATA_SETS else split)
    return downloads.fetch(name, partial(_read_path, format=None, split=split, options=options, name=name))


def _fold(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _refuse_unused(where: object, kind: str, options: Options = _NO_OPTIONS, **others: str | None) -> None:
    given = [*options.given(), *(name for name, value in others.items() if value is not None)]
    if given:
        raise ValueError(f"{where}: {given[0]}= does not apply to {kind}")


def _is_part(path: Path, format: str | None, options: Options) -> bool:
    """One file of a Planetoid or TU data set stands for it all, unless the caller asks for that file."""
    return format is None and not options.given() and bool(planetoid.data_set_of(path) or tu.data_set_of(path))


def _read_path(path: Path, format: str | None, split: str | None, options: Options, name: str | None = None) -> Data:
    if path.is_dir() or _is_part(path, format, options):
        _refuse_unused(path, "a folder", options, format=format)
        data = _read_folder(path, split, name)
    else:
        _refuse_unused(path, "a file", split=split)
        data = _read_file(path, format, options)
        data.name = Path(plain_name(path)).stem
    data.name = name or data.name
    return data


def _read_folder(path: Path, split: str | None, name: str | None) -> Data:
    for place in (path, path / "raw"):
        if ogb.is_raw_folder(place):
            return ogb.read(place, split, name)
        files = [place] if place.is_file() else sorted(place.glob("*"))
        for reader in (planetoid, tu):
            found = {data_set: file for file in files if (data_set := reader.data_set_of(file))}
            if len(found) > 1:
                examples = ", ".join(file.name for file in found.values())
                raise ValueError(f"{place}: holds several data sets; pass the path of a file of one: {examples}")
            for data_set, file in found.items():
                _refuse_unused(path, "a folder that is not OGB's", split=split)
                return reader.read(file.parent, data_set)
    raise ValueError(
        f"{path}: this folder holds no Planetoid files (ind.NAME.*), TUDataset files (NAME_A.txt, "
        "NAME_graph_indicator.txt) or OGB files (raw/edge.csv.gz, raw/num-node-list.csv.gz)"
    )


def _read_file(path: Path, format: str | None, options: Options) -> Data:
    if not path.is_file():
        raise ValueError(f"{path}: is a pipe or a device, which cannot be read twice; save it to a file first")
    format = format or _detect_format(path, options)
    if format == "edge-list":
        return edge_list.read(path, options)
    if format == "matrix-market":
        _refuse_unused(path, f"the format {format}", replace(options, num_nodes=None))
        return matrix_market.read(path, options.num_nodes)
    _refuse_unused(path, f"the format {format}", options)
    return {"metis": metis.read, "npz": npz.read}[format](path)


def _detect_format(path: Path, options: Options) -> str:
    by_suffix = _SUFFIXES.get(Path(plain_name(path)).suffix.lower())
    if by_suffix == "npz":
        return by_suffix
    refuse_archive(path)
    first_line = next((line for _, line in numbered_lines(path, encoding=options.encoding) if line.strip()), "")
    return "matrix-market" if matrix_market.BANNER.match(first_line) else by_suffix or "edge-list"
