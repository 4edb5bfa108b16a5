"""Turning a table of edges, whatever it came from, into a graph."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import excerpt
from fusedgnn.data.options import Options, TextOptions
from fusedgnn.data.tables import dates, features, ids, numbers, titles
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.columns import GEPHI_TYPES, Columns, choose
from fusedgnn.data.tables.ids import Ids

TWO_KINDS = "pass bipartite=True if these are two kinds of node, or else bipartite=False"


class Claims(NamedTuple):
    """What a file or an object says of itself."""

    undirected: bool = False
    bipartite: bool = False
    listed: pa.Array | None = None  # The nodes' ids, with those of no edge.
    spans: tuple[range, ...] = ()  # The same for each side, where they are a range.
    node_table: Cells | None = None


@dataclass
class Loaded:
    data: Data
    notes: list[str] = field(default_factory=list)  # What was taken, for the user.
    sides: list[Ids] = field(default_factory=list)  # Two in a bipartite graph; none if `data` has all there is to know.
    can_grow: bool = False  # The source does not list its nodes.
    node_table: Cells | None = None
    titles: tuple[str, ...] = ()  # Of the sources and the targets.


def build(cells: Cells, options: Options, claims: Claims | None = None, columns: Columns | None = None) -> Loaded:
    claims, columns = claims or Claims(), columns or choose(cells, options)
    if not len(cells) and options.num_nodes is None and claims.listed is None and not claims.spans:
        raise ValueError(f"{cells.path}: holds no edges; for a graph without any, pass num_nodes=")
    can_grow = options.first_id is options.num_nodes is claims.listed is None
    names = tuple(map(cells.title, columns.ends))
    spaces = {found[3] for name in names if (found := titles.NEO4J_TITLE.fullmatch(name))}
    said = options.bipartite if options.bipartite is not None else claims.bipartite or len(spaces) == 2 or None
    two_kinds = titles.are_two_kinds(*names) if said is None else said
    if is_bipartite := said or (two_kinds and can_grow):
        options.refuse(cells.path, "a bipartite graph", "first_id", "num_nodes")
    groups = [columns.ends[:1], columns.ends[1:]] if is_bipartite else [columns.ends]
    ends, sides, nodes = _number_nodes(cells, groups, options, claims)
    if said is None and two_kinds is not False and _may_be_confused(ends, sides, nodes):
        raise ValueError(f"{cells.path}: some ids stand under both {names[0]!r} and {names[1]!r}; {TWO_KINDS}")

    values: dict[str, np.ndarray] = {"edge_index": ends}
    data, notes = Data(num_nodes=nodes), [_describe(cells, columns)]
    if columns.weight is not None:
        fix = "correct it, or to leave a table's weights out pass columns=(source, target)"
        values["edge_weight"] = numbers.read(cells, [columns.weight], options, "weight", fix, np.float32)[0]
        cells.refuse(np.isnan(values["edge_weight"]), f"the weight is missing; {fix}")
        if options.columns is options.time is None and not titles.roles([cells.title(columns.weight)]):
            _check_third_column(cells, columns, values["edge_weight"])
    if columns.time is not None:
        values["edge_time"] = read_times(cells, columns.time, options)
        cells.refuse(np.isnan(values["edge_time"]), "the time is missing; to leave times out, pass columns= alone")
    if columns.features:
        encoder = features.Encoder(cells, list(columns.features), options, "edges")
        values["edge_attr"], notes = encoder.finish(encoder.values, data), notes + encoder.notes
    data.update({key: assembly.tensor(value) for key, value in values.items()})

    both_ways: Any = np.bool_(options.undirected or claims.undirected)
    if columns.direction is not None and not both_ways:
        codes, kinds = cells.distinct(columns.direction)
        for odd in (kind for kind in kinds if kind.lower() not in (*GEPHI_TYPES, "")):
            problem = f"{excerpt(odd)} is neither Directed nor Undirected; correct it, or pass undirected=True"
            raise cells.error(odd, [columns.direction], problem)
        both_ways = np.array([kind.lower() in GEPHI_TYPES[1:] for kind in kinds], bool)[codes]
    if both_ways.any():
        assembly.add_reverses(data, both_ways, by_time=options.time is not None)
    direction = "undirected" if both_ways.all() else "partly undirected" if both_ways.any() else "directed"
    notes.append(f"{direction}, {len(cells):,} edges listed")
    return Loaded(set_ids(data, sides), notes, sides, can_grow, claims.node_table, names)


def set_ids(data: Data, sides: list[Ids]) -> Data:
    if len(sides) == 2:
        data.node_type = (torch.arange(data.num_nodes) >= len(sides[0].values)).long()
    if any(side.are_names or side.spellings for side in sides):
        data.node_id = [text for side in sides for text in side.texts()]
    elif sides:
        values = np.concatenate([side.values for side in sides])
        is_plain = len(sides) == 1 and np.array_equal(values, np.arange(len(values)))
        data.node_id = None if is_plain else assembly.tensor(values)
    return data


def _may_be_confused(ends: np.ndarray, sides: list[Ids], nodes: int) -> bool:
    """Two kinds of node may well share a number. One name is most likely one node."""
    are_names = [side.are_names and not pc.all(numbers.matches(side.values, "[0-9]+")).as_py() for side in sides]
    if len(sides) == 2:
        return all(are_names) and bool((sides[0].nodes(sides[1].values) >= 0).any())
    return not any(are_names) and bool(assembly.mask(ends[0], nodes)[ends[1]].any())


def _describe(cells: Cells, columns: Columns) -> str:
    named: dict[str, Any] = {"weight": [columns.weight], "time": [columns.time]}
    named["edge features"] = columns.features or [None]
    parts = [f"{role} from {titles.listing(map(cells.title, ii))}" for role, ii in named.items() if None not in ii]
    used = [*columns.ends, *columns.features, columns.weight, columns.time, columns.direction]
    dropped = titles.listing(cells.title(i) for i in cells.filled() if i not in used)
    taken = ", ".join([" -> ".join(map(cells.title, columns.ends)), *parts])
    return f"{taken}; dropped {dropped}" if dropped else taken


def _number_nodes(cells: Cells, groups: list, options: Options, claims: Claims) -> tuple[np.ndarray, list[Ids], int]:
    """`groups` has the columns of each side. Gives the edges' ends as 0 to n - 1, the ids of each side, and n."""
    parts, sides, nodes, is_given = [], [], 0, options.first_id is not None or options.num_nodes is not None
    for side, group in enumerate(groups):
        codes, found = ids.number(cells, group, options.ids, claims.listed if len(groups) == 1 else None)
        if is_given or (len(claims.spans) == len(groups) and options.ids != "names"):
            what = "first_id and num_nodes" if is_given else "the file's counts"
            if found.are_names:
                raise ValueError(f"{cells.path}: {what} need integer ids, not ids like {found.texts()[-1]!r}")
            values, first, count = found.values.to_numpy(), int(options.first_id or 0), options.num_nodes
            if is_given and count is None:
                count = min(max(int(values.max(initial=0)) + 1 - first, 0), limits.MAX_NODES)
                limits.check_nodes_are_backed(count, len(cells), cells.path, f"; if so, pass num_nodes={count}")
            limits.check_nodes(count or 0, "num_nodes")
            span = claims.spans[side] if count is None else range(first, first + count)
            if len(values) and not span.start <= int(values[0]) <= int(values[-1]) < span.stop:
                cells.check_range(values[codes].reshape(len(group), -1).T, span.start, span.stop - 1, f"by {what}, id")
            codes = assembly.renumber(codes, values - span.start)
            if not (span.start or len(groups) > 1 or found.spellings):  # The ids are the nodes, and take no memory.
                return codes.reshape(2, -1), [], len(span)
            limits.check_memory(16 * len(span), cells.path)
            found = Ids(pa.array(np.arange(span.start, span.stop)), found.spellings)
        parts.append(codes + nodes if nodes else codes)
        sides.append(found)
        nodes += len(found.values)
    return np.stack(parts) if len(groups) > 1 else parts[0].reshape(2, -1), sides, nodes


def read_times(cells: Cells, column: int, options: TextOptions) -> np.ndarray:
    """Numbers stay as they are, and dates become seconds since 1970. int64 if none is missing or has a fraction."""
    are_dates = options.date_format not in (None, dates.PLAIN_NUMBER) or features.kind_of(cells, column) == "date"
    if are_dates or dates.are_serials(cells, column, options.date_format):
        times = dates.seconds(cells, column, options.date_format)
    elif (whole := ids.plain_integers([cells.columns[column]])) is not None:
        return whole  # Nanoseconds do not fit float64.
    else:
        times = numbers.read(cells, [column], options, "time", "if it is a date, pass date_format=")[0]
    return times.astype(np.int64) if ((times == np.rint(times)) & (abs(times) < 2**63)).all() else times


def _check_third_column(cells: Cells, columns: Columns, weights: np.ndarray) -> None:
    """No title says that it holds weights."""
    first, second, third = (*columns.ends, columns.weight)
    as_weights = f"or else columns=({first}, {second}, {third})"
    if dates.look_like_times(weights):
        raise ValueError(f"{cells.path}: the column {third} may hold times; pass time={third} if so, {as_weights}")
    if len(cells) > 2 and cells.text(first)[:3].to_pylist() in (["0", "1", "2"], ["1", "2", "3"]) and np.ptp(weights):
        sources, targets = (ids.plain_integers([cells.columns[i]]) for i in columns.ends)
        are_counted = sources is not None and (np.diff(sources) == 1).all()
        if are_counted and targets is not None and np.isin(weights, targets).mean() > 0.5:
            problem = f"the column {first} may hold row numbers; pass columns=({second}, {third}) if so"
            raise ValueError(f"{cells.path}: {problem}, {as_weights}")
