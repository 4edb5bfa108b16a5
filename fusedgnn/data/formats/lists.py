"""Graphs written line by line: adjacency lists, NetworkX's edge lists with dicts, DIMACS and Pajek."""

import ast
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fusedgnn.data import limits
from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import Options
from fusedgnn.data.tables import edges, numbers, objects
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.columns import Columns
from fusedgnn.data.tables.edges import Claims, Loaded
from fusedgnn.data.tables.text import WHITESPACE, Layout, Row, TextFile, split

_WITH_DICT = re.compile(r"(.*?)([\s,;|]+)(\{(?:\s*['\"].*)?\})\s*")
_DIMACS_PROBLEM = re.compile(r"\s*p\s+\w+\s+([0-9]{1,30})\s+([0-9]{1,30})\s*", re.I)


def has_dicts(file: TextFile, options: Options) -> bool:
    """Whether it is NetworkX's default edge list, and no table whose last column happens to hold JSON."""
    lines = file.first_lines
    if not lines or (options.delimiter and options.columns and not any(isinstance(i, str) for i in options.columns)):
        return False
    is_below_title = not options.columns and re.fullmatch(r"[^\s,;|]+ [^\s,;|]+ \{'.*': .*\}", lines[-1])
    return bool(_WITH_DICT.fullmatch(lines[0]) or is_below_title)


def _read_with_dicts(path: Path, rows: list[Row], options: Options, listed: Any = None) -> Loaded:
    ends, attributes = [], []
    for row in rows:
        try:
            found: Any = "\\udc" not in row.line and _WITH_DICT.fullmatch(row.line)
            source, target = split(found[1], options.delimiter or (found[2].strip() or WHITESPACE)[0])
            attributes.append(dict(ast.literal_eval(re.sub(r"np\.\w+\(([^()]*)\)", r"\1", found[3]))))
        except Exception:  # A damaged literal can raise nearly anything.
            raise row.unexpected(
                path, "a source, a target and a dict", "for another code page, pass encoding="
            ) from None
        ends += [source, target]
    texts, lines = pa.array(ends, pa.string()), [[row.number for row in rows]]
    return objects.from_records([texts[::2], texts[1::2]], attributes, options, Claims(listed=listed), path, lines)


def read_lists(file: TextFile, format: str, options: Options) -> Loaded:
    """In an adjacency list, a node and then its neighbours; or "node count" above a line for each neighbour."""
    if format == "edge-list":
        return _read_with_dicts(file.path, list(file.rows()), options)
    if any(map(_WITH_DICT.fullmatch, file.first_lines)):
        rows, nodes = [], list[str]()
        for row in file.rows():
            if _WITH_DICT.fullmatch(row.line) and nodes:
                rows.append(row._replace(line=f"{nodes[-1]} {row.line}"))
            elif (parts := row.line.strip().rpartition(" "))[2].isdigit():
                nodes.append(parts[0])
            else:
                raise row.unexpected(file.path, "a node and a count", f"for a title, pass skip_rows={row.number}")
        return _read_with_dicts(file.path, rows, options, pa.array(nodes, pa.string()))
    options.refuse(file.path, "an adjacency list", "header", "columns", "time", "edge_features")
    marks = (mark for mark in ",;|" if any(mark in line for line in file.first_lines[-1:] + file.first_lines[1:]))
    rows = list(file.rows(delimiter := options.delimiter or next(marks, WHITESPACE)))
    lists = [[field for field in row.fields if field] for row in rows if row.fields]
    if options.ids is None and not options.skip_rows and len(lists) > 1 and not numbers.is_number(lists[0][0]):
        # A title reads as a node and its neighbours. But unlike on most lines, its words seldom occur again.
        counts = Counter(field for fields in lists for field in fields)
        strange = [counts[each[0]] == 1 and 2 * sum(counts[f] == 1 for f in each) > len(each) for each in lists]
        if strange[0] and (2 * sum(strange[1:]) < len(lists) - 1 or numbers.is_number(lists[-1][0])):
            problem = f"{at(file.path, rows[0].number)}: {excerpt(rows[0].line)} may be a title or a node"
            raise ValueError(f"{problem}; pass skip_rows={rows[0].number} or ids='names'")
    listed, degrees = pa.array([each[0] for each in lists], pa.string()), [len(each) - 1 for each in lists]
    owners = np.repeat(np.arange(len(lists)), degrees)
    ends = (listed.take(owners), pa.array([field for each in lists for field in each[1:]], pa.string()))
    lines, columns = np.array([row.number for row in rows])[owners], {i: pa.chunked_array([ends[i]]) for i in (0, 1)}
    cells = Cells(file.path, [lines], columns, ["source", "target"], delimiter)
    return edges.build(cells, options, Claims(listed=listed if lists else None), Columns((0, 1)))


def read_dimacs(path: Path, options: Options) -> Loaded:
    """The line "p KIND nodes edges", then arcs "a u v weight" or undirected edges "e u v"."""
    rows = (file := TextFile(path, replace(options, comments="cCnN%#"))).rows(WHITESPACE)
    if not (problem := next((row for row in rows if _DIMACS_PROBLEM.fullmatch(row.line)), None)):
        raise ValueError(f"{path}: lacks the DIMACS line 'p KIND nodes edges'")
    (nodes, count), first = map(int, problem.fields[2:]), next(rows, Row(0, "", ["a", "1", "1"], False))
    limits.check_nodes_are_backed(nodes, count, at(path, problem.number))
    if (width := len(first.fields)) not in (3, 4) or (letter := first.fields[0]).lower() not in ("a", "e"):
        raise first.unexpected(path, "'a u v weight' or 'e u v'")
    layout = Layout(WHITESPACE, width, problem.number, ["", "source", "target", "weight"][:width])
    cells = file.read(layout, width, "is it truncated?")
    cells.refuse(cells.columns[0].to_numpy() != letter, f"expected {letter!r} first, as on the lines above")
    claims = Claims(undirected=letter in "eE", spans=(range(1, nodes + 1),))
    loaded = edges.build(cells, options, claims, Columns((1, 2), 3 if width == 4 else None))
    if count != loaded.data.num_edges or letter in "aA":  # Some files count an edge once for each of its ends.
        cells.check_length(count, "edges")
    return loaded


def read_pajek(path: Path, options: Options) -> Loaded:
    """NetworkX's reader fails on unnamed vertices, as igraph writes them, and on lists of neighbours."""
    section, nodes, labels, rows = "", 0, dict[int, str](), []
    for row in TextFile(path, options).rows(WHITESPACE):
        fields = row.fields or [""]
        if fields[0].startswith("*"):
            if (section := fields[0][1:].lower()) == "vertices" and re.fullmatch("[0-9]{1,30}", "".join(fields[1:2])):
                limits.check_nodes_are_backed(nodes := int(fields[1]), path.stat().st_size, at(path, row.number))
            elif section not in ("network", "arcs", "edges", "arcslist", "edgeslist"):
                raise row.unexpected(path, "*Vertices with a count, *Arcs or *Edges")
        elif section or fields[0][:1].isdigit():  # Otherwise it is a title.
            ends = fields if section.endswith("list") else [*fields, ""][: 1 if section == "vertices" else 2]
            if not all(re.fullmatch("[0-9]{1,30}", end) and 1 <= int(end) <= nodes for end in ends):
                raise row.unexpected(path, f"vertices from 1 to {nodes}")
            labels |= {int(fields[0]): fields[:2][-1]} if section == "vertices" else {}
            weight = "".join(fields[len(ends) :][:1])
            is_style = weight.isalpha() and not (numbers.is_number(weight) or numbers.looks_missing(weight))
            kind = "undirected" if section.startswith("edges") else "directed"
            rows += [(row.number, int(ends[0]) - 1, int(end) - 1, "" if is_style else weight, kind) for end in ends[1:]]
    names = [labels.get(node, str(node)) for node in range(1, nodes + 1)]
    ids = pa.array(objects.own_ids(names) if len(set(names)) == nodes else range(1, nodes + 1))
    lines, sources, targets, weights, kinds = zip(*rows, strict=True) if rows else [()] * 5
    columns = [ids.take(np.array(ends, np.int64)) for ends in (sources, targets)]
    columns += [pa.array(texts, pa.string()) for texts in ([weight or "1" for weight in weights], kinds)]
    cells = objects.from_table(pa.table(columns, ["source", "target", "weight" * any(weights), ""]), path, [lines])
    chosen = Columns((0, 1), 2 if any(weights) else None, direction=3)
    return edges.build(cells, options, Claims(listed=ids if nodes else None), chosen)
