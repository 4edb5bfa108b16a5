"""Other tools' files of graphs: GraphML, GEXF and GML through NetworkX; Pajek, DIMACS and NetworkX's plain lists."""

import ast
import io
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data import edges, files, limits, objects, spelling
from fusedgnn.data.edge_layout import Columns
from fusedgnn.data.edges import Claims, Loaded
from fusedgnn.data.files import at, excerpt, warn
from fusedgnn.data.options import Options
from fusedgnn.data.tables import Cells
from fusedgnn.data.text import WHITESPACE, Layout, TextFile, split

WITH_DICT = re.compile(r"(.*?)([\s,;|]+)(\{(?:\s*['\"].*)?\})\s*")
_DIMACS_PROBLEM = re.compile(r"\s*p\s+\w+\s+([0-9]{1,30})\s+([0-9]{1,30})\s*", re.I)


def _numbered(file: TextFile) -> list[tuple[int, str]]:
    return [row for lines in file.lines() for row in zip(lines.numbers.tolist(), lines.text.to_pylist(), strict=True)]


def _own_ids(nodes: list[Any]) -> list[Any]:
    """These formats store ids as text. They are numbers where that changes no spelling."""
    return (
        [int(node) for node in nodes]
        if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", str(node)) for node in nodes)
        else nodes
    )


def networkx_format(start: bytes) -> str | None:
    """From the first bytes of a file. Without its zero bytes, UTF-16 shows the same marks."""
    found = re.search(
        rb"<(graphml|gexf)\b[^>]*\sxmlns|<(graphml|gexf)>|(?m:^)\W*graph\s*\[\s", start[: 2**14].replace(b"\0", b"")
    )
    return found and (found[1] or found[2] or b"gml").decode()


def read_by_networkx(path: Path, format: str, options: Options) -> Loaded:
    networkx = files.extra("networkx", "networkx", path)
    content = files.read_bytes(path, unzip=True)
    try:
        if format == "gml":
            text = b"".join(block for _, block in files.text_blocks(path, [content])).decode()
            # NetworkX refuses a repeated edge unless the file announces it, which only NetworkX does.
            text = (
                text if "multigraph" in text else re.sub(r"(?m)^\s*graph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
            )
            graph = networkx.parse_gml(text, label="id")
        else:
            graph = getattr(networkx, f"read_{format}")(io.BytesIO(content))
    except Exception as error:  # Its readers raise nearly anything on a damaged file.
        raise ValueError(f"{path}: is truncated, damaged or not {format}: {files.cause(error)}") from error
    # In GML, and in whatever igraph writes, the ids are running numbers, and an attribute holds the user's own.
    is_igraphs = b"Created by igraph" in content[:2000]
    nodes = list(range(len(graph))) if is_igraphs else list(graph)
    for key in ("label", "name") if format == "gml" else ("name",) * is_igraphs:
        names = [attributes.get(key) for attributes in graph.nodes.values()]
        if all(isinstance(name, str | int) for name in names) and len(set(names)) == len(names):
            nodes = [attributes.pop(key) for attributes in graph.nodes.values()]
            break
    for attributes in graph.nodes.values() if format == "gexf" else ():  # For display only.
        attributes.pop("label", None), attributes.pop("viz", None)
    return objects.from_networkx(graph, options, path, _own_ids(nodes))


def _with_dicts(file: TextFile, rows: list[tuple[int, str]], options: Options, listed: Any = None) -> Loaded:
    ends, attributes, numbers = [], [], {line: number for number, line in reversed(rows)}
    spelling.refuse_stray_bytes(pa.array(list(numbers), pa.string()), lambda line: at(file.path, numbers[line]))
    for number, line in rows:
        try:
            found: Any = WITH_DICT.fullmatch(line)
            source, target = split(found[1], options.delimiter or (found[2].strip() or WHITESPACE)[0])
            attributes.append(dict(ast.literal_eval(re.sub(r"np\.\w+\(([^()]*)\)", r"\1", found[3]))))
        except (TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
            raise ValueError(
                f"{at(file.path, number)}: expected a source, a target and a dict, found {excerpt(line)}"
            ) from None
        ends += [source, target]
    texts = pa.array(ends, pa.string())
    cells = objects.from_records([texts[::2], texts[1::2]], attributes, file.path, [[number for number, _ in rows]])
    return objects.with_attributes(replace(cells, delimiter=WHITESPACE), options, Claims(listed=listed))


def has_dicts(file: TextFile, options: Options) -> bool:
    """Whether it is NetworkX's default edge list, and no table whose last column happens to hold JSON."""
    lines = file.top[1]
    if not lines or (options.delimiter and options.columns and not any(isinstance(i, str) for i in options.columns)):
        return False
    is_below_title = not options.columns and re.fullmatch(r"[^\s,;|]+ [^\s,;|]+ \{'.*': .*\}", lines[-1])
    return bool(WITH_DICT.fullmatch(lines[0]) or is_below_title)


def read_networkx_edge_list(file: TextFile, options: Options) -> Loaded:
    return _with_dicts(file, _numbered(file), options)


def read_adjacency_list(file: TextFile, options: Options) -> Loaded:
    """A node and then its neighbours; or, as NetworkX also writes, "node count" above a line for each neighbour."""
    if any(map(WITH_DICT.fullmatch, file.top[1])):
        rows = []
        nodes: list[str] = []
        for number, line in _numbered(file):
            if WITH_DICT.fullmatch(line) and nodes:
                rows.append((number, f"{nodes[-1]} {line}"))
            elif (parts := line.strip().rpartition(" "))[2].isdigit():
                nodes.append(parts[0])
            else:
                fix = "" if nodes else f"; if it is a title, pass skip_rows={number}"
                raise ValueError(f"{at(file.path, number)}: expected a node and a count, found {excerpt(line)}{fix}")
        return _with_dicts(file, rows, options, pa.array(nodes, pa.string()))
    options.refuse(file.path, "an adjacency list", "header", "columns", "time", "edge_features")
    delimiter = options.delimiter or next(
        (mark for mark in ",;|" if any(mark in line for line in file.top[1])), WHITESPACE
    )
    are_numbers = [spelling.is_number("".join(split(line, delimiter)[:1])) for line in file.top[1]]
    if options.ids is None and len(are_numbers) > 1 and not are_numbers[0] and all(are_numbers[1:]):
        raise ValueError(
            f"{at(file.path, file.top[0][0])}: {excerpt(file.top[1][0])} may be a title or a node; "
            f"pass skip_rows={file.top[0][0]} or ids='names'"
        )
    sources, targets, listed, line_numbers = [], [], [pa.array([], pa.string())], []
    for lines in file.lines():
        starts, fields = file.fields(lines, delimiter)
        row = np.repeat(np.arange(len(lines.numbers)), np.diff(starts))
        is_neighbour = np.asarray(fields.to_numpy(False) != "") & ~np.isin(np.arange(len(fields)), starts)
        listed.append(fields.take(starts[:-1]))
        sources.append(listed[-1].take(row[is_neighbour]))
        targets.append(fields.filter(is_neighbour))
        line_numbers.append(lines.numbers[row[is_neighbour]])
    columns = {i: pa.chunked_array(parts, pa.string()) for i, parts in enumerate((sources, targets))}
    cells = Cells(file.path, line_numbers, columns, ["node", "neighbours"], delimiter)
    loaded = edges.build(cells, Columns((0, 1)), options, Claims(listed=pa.concat_arrays(listed) if sources else None))
    if options.ids is None and not options.skip_rows and len(are_numbers) > 1 and not are_numbers[0]:
        _warn_of_title(file, delimiter, pa.chunked_array([*listed, *targets], pa.string()))
    return loaded


def _warn_of_title(file: TextFile, delimiter: str, names: pa.ChunkedArray) -> None:
    """A title reads as a node and its neighbours. But unlike on most lines, its words seldom occur again."""
    numbers, lines = file.top[:2]
    rows = [[field for field in split(line, delimiter) if field] for line in lines]
    wanted = pa.array([field for row in rows for field in row], pa.string())
    counts = Counter(names.filter(pc.is_in(names, wanted)).to_pylist())
    are_strange = []
    for row in rows:
        are_new = [counts[field] <= row.count(field) for field in row]
        are_strange.append(2 * sum(are_new) > len(row) and are_new[0])
    # A comma in a title may also have been taken for the delimiter.
    is_lone_mark = delimiter != WHITESPACE and all(len(row) < 2 for row in rows[1:]) and " " in "".join(lines[1:])
    if are_strange[0] and (2 * sum(are_strange[1:]) < len(rows) - 1 or is_lone_mark):
        last = 0 if is_lone_mark else are_strange.index(False) - 1
        warn(
            f"{at(file.path, numbers[0])}: {excerpt(lines[0])} was taken for a node and its neighbours, but may be a "
            f"title; pass skip_rows={numbers[last]} if it is, or else ids='names'"
        )


def read_dimacs(path: Path, options: Options) -> Loaded:
    """The line "p KIND nodes edges", then arcs "a u v weight" or undirected edges "e u v"."""
    file = TextFile(path, replace(options, comments="cCnN%#"))
    rows = zip(*file.top[:2], strict=True)
    number, problem = next(((n, found) for n, line in rows if (found := _DIMACS_PROBLEM.fullmatch(line))), (0, None))
    if not problem:
        raise ValueError(f"{path}: lacks the DIMACS line 'p KIND nodes edges'")
    nodes, count = int(problem[1]), int(problem[2])
    limits.check_nodes_are_backed(nodes, count, at(path, number))
    first_number, line = next(rows, (0, "a 1 1"))
    letter, width = line.split()[0], len(line.split())
    if width not in (3, 4) or letter.lower() not in ("a", "e"):
        raise ValueError(f"{at(path, first_number)}: expected 'a u v weight' or 'e u v', found {excerpt(line)}")
    layout = Layout(WHITESPACE, width, ["", "source", "target", "weight"][:width], number, [])
    cells = file.read(layout, range(width), width, "is it truncated?")
    cells.refuse(cells.columns[0].to_numpy() != letter, f"expected {letter!r} first, as on the lines above")
    claims = Claims(undirected=letter in "eE", spans=(range(1, nodes + 1),))
    loaded = edges.build(cells, Columns((1, 2), 3 if width == 4 else None), options, claims)
    if count != loaded.data.num_edges or letter in "aA":  # Some files count an edge once for each of its ends.
        cells.check_count(len(cells), count, "edges")
    return loaded


def read_pajek(path: Path, options: Options) -> Loaded:
    """NetworkX's reader fails on the files that leave their vertices unnamed, as igraph's do."""
    file, section, nodes, labels, rows = TextFile(path, options), "", 0, {}, []
    for number, line in _numbered(file):
        fields, where = split(line, WHITESPACE), at(file.path, number)
        if line.lstrip().startswith("*"):
            section = fields[0][1:].lower()
            if section == "vertices" and re.fullmatch("[0-9]{1,30}", "".join(fields[1:2])):
                limits.check_nodes_are_backed(nodes := int(fields[1]), file.path.stat().st_size, where)
            elif section not in ("network", "arcs", "edges", "arcslist", "edgeslist"):
                raise ValueError(f"{where}: expected *Vertices with a count, *Arcs or *Edges, found {excerpt(line)}")
            continue
        if not section and not line.lstrip()[0].isdigit():  # A title.
            continue
        ends = fields if section.endswith("list") else fields[: 1 if section == "vertices" else 2]
        if not all(re.fullmatch("[0-9]{1,30}", end) and 1 <= int(end) <= nodes for end in ends) or (
            section in ("arcs", "edges") and len(ends) < 2
        ):
            raise ValueError(f"{where}: expected vertices from 1 to {nodes}, found {excerpt(line)}")
        if section == "vertices":
            labels[int(fields[0])] = fields[min(1, len(fields) - 1)]
        weight = "".join(fields[len(ends) :][:1])
        kind = "undirected" if section.startswith("edges") else "directed"
        rows += [(number, int(ends[0]) - 1, int(end) - 1, "" if weight.isalpha() else weight, kind) for end in ends[1:]]
    names = [labels.get(node, str(node)) for node in range(1, nodes + 1)]
    ids = pa.array(_own_ids(names) if len(set(names)) == nodes else range(1, nodes + 1))
    numbers, sources, targets, weights, kinds = zip(*rows, strict=True) if rows else [()] * 5
    columns = [*(ids.take(np.array(ends, np.int64)) for ends in (sources, targets))]
    columns += [pa.array(texts, pa.string()) for texts in ([weight or "1" for weight in weights], kinds)]
    cells = objects.from_table(
        pa.table(columns, ["source", "target", "weight" * any(weights), ""]), file.path, [numbers]
    )
    return edges.build(
        cells, Columns((0, 1), 2 if any(weights) else None, direction=3), options, Claims(listed=ids if nodes else None)
    )
