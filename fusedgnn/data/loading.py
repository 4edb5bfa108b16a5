"""`load`: deciding what a path or name stands for, and handing it to its reader."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch_geometric.data import Data

from fusedgnn.data import downloads, edge_list, generators, matrix_market, metis, npz, ogb, planetoid, tu
from fusedgnn.data.edge_options import Options
from fusedgnn.data.files import byte_blocks, numbered_lines, plain_name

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
    as a `Batch`. An option left at None is worked out from the file, or else asked for by the error.

    Args:
        path_or_name: A file, a folder, a name such as "cora", or a generator such as "rmat:scale=16,seed=1".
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
        num_nodes: The number of nodes, with ids counted from first_id, or else from 0.
        undirected: Add the reverse of each edge whose reverse the file does not list.

    Raises:
        ValueError: The input is missing, malformed or ambiguous. The message names the file and line.
        OSError: A download failed.
    """
    if not isinstance(path_or_name, str | os.PathLike):
        raise ValueError(f"path_or_name must be a string or a path, not {type(path_or_name).__name__}")
    if format not in (None, *_FILE_FORMATS):
        raise ValueError(f"format must be one of {', '.join(_FILE_FORMATS)}, not {format!r}")
    options = Options(
        delimiter, header, skip_rows, comments, columns, decimal, encoding, ids, first_id, num_nodes, undirected
    )
    text = os.fspath(path_or_name)
    if os.path.exists(path := os.path.expanduser(text)):
        return _read_path(Path(path), format, split, options)

    known = {_fold(name): name for name in (*generators.GENERATORS, *downloads.SOURCES)}
    given, colon, settings = text.partition(":")
    name = known.get(_fold(given))
    if name in generators.GENERATORS:
        _refuse_unused(text, "a generator", options, format=format, split=split)
        return generators.generate(name, settings)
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


def _read_path(path: Path, format: str | None, split: str | None, options: Options, name: str | None = None) -> Data:
    # One file of a Planetoid or TU data set stands for it all, unless the caller asks for that file.
    is_part = format is None and not options.given() and (planetoid.data_set_of(path) or tu.data_set_of(path))
    if path.is_dir() or is_part:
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
    _refuse_unused(path, f"the format {format}", options)
    return {"matrix-market": matrix_market.read, "metis": metis.read, "npz": npz.read}[format](path)


def _detect_format(path: Path, options: Options) -> str:
    by_suffix = _SUFFIXES.get(Path(plain_name(path)).suffix.lower())
    start = next(byte_blocks(path), b"")
    if by_suffix == "npz":
        return by_suffix
    if start.startswith(b"PK\3\4") or start[257:262] == b"ustar":
        raise ValueError(f"{path}: is an archive or a workbook; unpack it, or save the sheet as CSV")
    first_line = next((line for _, line in numbered_lines(path, encoding=options.encoding) if line.strip()), "")
    return "matrix-market" if matrix_market.BANNER.match(first_line) else by_suffix or "edge-list"
