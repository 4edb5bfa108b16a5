"""Turning a table of edges, whatever it came from, into a graph."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import Data

from fusedgnn.data import assembly, features, ids, limits, spelling
from fusedgnn.data.edge_layout import GEPHI_TYPES, Columns, roles
from fusedgnn.data.files import excerpt, warn
from fusedgnn.data.ids import Ids
from fusedgnn.data.options import Options, TextOptions
from fusedgnn.data.tables import Cells

# Dates written as 20240131, and Unix times from 1973 to 2096 in seconds or their thousandths, millionths or billionths.
_TIMES = [(1.9e7, 2.1e7), *((1e8 * unit, 4e9 * unit) for unit in (1, 1e3, 1e6, 1e9))]
_KINDS_OF_NODE = re.compile(r"([a-z]+?)[12ab]?id[12ab]?|(user|customer|author|item|product|movie|paper)[12ab]?")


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


def build(cells: Cells, columns: Columns, options: Options, claims: Claims) -> Loaded:
    if not len(cells) and options.num_nodes is None and claims.listed is None and not claims.spans:
        raise ValueError(f"{cells.path}: holds no edges; for a graph without any, pass num_nodes=")
    is_bipartite = claims.bipartite if options.bipartite is None else options.bipartite
    ends, sides, nodes = _number_nodes(cells, columns.ends, options, claims, is_bipartite)
    if options.bipartite is None and not is_bipartite:
        _warn_of_two_kinds(cells, columns.ends, ends)
    values: dict[str, np.ndarray] = {}
    data = Data(num_nodes=nodes)
    if columns.weight is not None:
        fix = "to leave the weights out, pass columns=(source, target)"
        values["edge_weight"] = spelling.numbers(cells, [columns.weight], options, "weight", fix, np.float32)[0]
        cells.refuse(np.isnan(values["edge_weight"]), f"the weight is missing; {fix}")
        if not cells.header and options.columns is options.time is None:
            _warn_of_third_column(cells, columns.weight, values["edge_weight"], ends[0])
    if columns.time is not None:
        values["edge_time"] = _times(cells, columns.time, options)
    if columns.features:
        encoded = features.Encoder(cells, list(columns.features), options, "edges")
        values["edge_attr"] = encoded.finish(encoded.values, data)

    both_ways: np.ndarray | np.bool_ = np.bool_(options.undirected or claims.undirected)
    if columns.direction is not None and not both_ways:
        both_ways = _typed_undirected(cells, columns.direction)
    if both_ways.any():
        lacking = both_ways & _lacks_reverse(ends, nodes, values.get("edge_time"))
        ends = np.concatenate([ends, ends[::-1, lacking]], axis=1)
        values = {key: np.concatenate([value, value[lacking]]) for key, value in values.items()}
    data.update({key: assembly.tensor(value) for key, value in (values | {"edge_index": ends}).items()})

    direction = "undirected" if both_ways.all() else "partly undirected" if both_ways.any() else "directed"
    notes = [_describe(cells, columns), f"{direction}, {len(cells):,} edges listed"]
    can_grow = options.first_id is options.num_nodes is claims.listed is None and not is_bipartite
    return Loaded(set_ids(data, sides), notes, sides, can_grow, claims.node_table)


def set_ids(data: Data, sides: list[Ids]) -> Data:
    if len(sides) == 2:
        data.node_type = (torch.arange(data.num_nodes) >= len(sides[0].values)).long()
        if any(side.are_names or side.spellings for side in sides):
            data.node_id = sides[0].texts() + sides[1].texts()
        else:
            data.node_id = assembly.tensor(np.concatenate([side.values for side in sides]))
    elif sides:
        data.node_id = sides[0].node_id()
    return data


def _describe(cells: Cells, columns: Columns) -> str:
    def title(column: int) -> str:
        return cells.title(column) if cells.header else f"column {column}"

    parts = [" -> ".join(map(title, columns.ends))]
    parts += [f"{role} from {title(i)}" for role in ("weight", "time") if (i := getattr(columns, role)) is not None]
    parts += [f"edge features from {spelling.listing(map(title, columns.features))}"] * bool(columns.features)
    dropped = [name for i, name in enumerate(cells.header or ()) if name and i not in columns.used]
    return ", ".join(parts) + f"; dropped {spelling.listing(dropped)}" * bool(dropped)


def _number_nodes(
    cells: Cells, columns: tuple[int, ...], options: Options, claims: Claims, is_bipartite: bool
) -> tuple[np.ndarray, list[Ids], int]:
    """The edges' ends as 0 to n - 1, the ids of each side, and n."""
    groups = [columns[:1], columns[1:]] if is_bipartite else [columns]
    if is_bipartite:
        options.refuse(cells.path, "a bipartite graph", "first_id", "num_nodes")
    parts, sides, nodes = [], [], 0
    for side, group in enumerate(groups):
        codes, found = ids.number(cells, group, options.ids, None if is_bipartite else claims.listed)
        span = claims.spans[side] if len(claims.spans) == len(groups) and options.ids != "names" else None
        is_given = options.first_id is not None or options.num_nodes is not None
        if is_given or span is not None:
            if found.are_names:
                what = "first_id and num_nodes" if is_given else "its counts"
                raise ValueError(f"{cells.path}: {what} need integer ids, not ids like {found.texts()[-1]!r}")
            values = found.values.to_numpy()
            span = _given_span(cells, values, options) if is_given or span is None else span
            if len(values) and not span.start <= int(values[0]) <= int(values[-1]) < span.stop:
                what = "with this first_id and num_nodes, the id" if is_given else "by the file's counts, the id"
                cells.check_range(values[codes].reshape(len(group), -1).T, span.start, span.stop - 1, what)
            codes = ids.renumber(codes, values - span.start)
            if not (span.start or is_bipartite or found.spellings):  # The ids are the nodes, and take no memory.
                return codes.reshape(2, -1), [], len(span)
            limits.check_memory(16 * len(span), cells.path)
            found = Ids(pa.array(np.arange(span.start, span.stop)), found.spellings)
        parts.append(codes + nodes if nodes else codes)
        sides.append(found)
        nodes += len(found.values)
    return np.stack(parts) if is_bipartite else parts[0].reshape(2, -1), sides, nodes


def _given_span(cells: Cells, values: np.ndarray, options: Options) -> range:
    first, nodes = int(options.first_id or 0), options.num_nodes
    if nodes is None:
        nodes = min(max(int(values[-1]) + 1 - first, 0), limits.MAX_NODES)
        limits.check_nodes_are_backed(nodes, len(cells), cells.path, f"; if that is right, pass num_nodes={nodes}")
    limits.check_nodes(nodes, "num_nodes")
    return range(first, first + int(nodes))


def _times(cells: Cells, column: int, options: Options) -> np.ndarray:
    """Numbers stay as they are, and dates become seconds since 1970. int64 where that loses nothing."""
    are_numbers = options.date_format in (None, spelling.PLAIN_NUMBER) and not spelling.may_be_serials(cells, column)
    times: Any = ids.plain_integers([cells.columns[column]]) if are_numbers else None
    if times is None:
        times = read_times(cells, column, options)
        cells.refuse(np.isnan(times), "the time is missing")
        times = times.astype(np.int64) if ((times == np.rint(times)) & (abs(times) < 2**63)).all() else times
    return times


def read_times(cells: Cells, column: int, options: TextOptions) -> np.ndarray:
    """In float64, with NaN for the missing."""
    if options.date_format not in (None, spelling.PLAIN_NUMBER) or features.kind_of(cells, column) == "date":
        return spelling.seconds(cells, column, options.date_format)
    if options.date_format is None and spelling.may_be_serials(cells, column):
        spelling.warn_of_serials(cells, column)
    return spelling.numbers(cells, [column], options, "time", "if it is a date, pass date_format=")[0]


def _typed_undirected(cells: Cells, column: int) -> np.ndarray:
    """The rows that Gephi's Type column calls undirected."""
    codes, kinds = spelling.texts_of(cells, column)
    for odd in [kind for kind in kinds if kind.lower() not in (*GEPHI_TYPES, "")][:1]:
        warn(
            f"{cells.locate(odd, [column])}: {excerpt(odd)} is neither Directed nor Undirected, and was taken for "
            "Directed; correct it, or pass undirected=True"
        )
    return np.array([kind.lower() in GEPHI_TYPES[1:] for kind in kinds], bool)[codes]


def _lacks_reverse(ends: np.ndarray, nodes: int, times: np.ndarray | None) -> np.ndarray:
    """A reverse at another time is another edge."""
    keys = np.stack([ends[0] * nodes + ends[1], ends[1] * nodes + ends[0]])
    if times is not None:
        pairs, moments = (np.unique(values, return_inverse=True)[1] for values in (keys, times))
        keys = pairs.reshape(2, -1) * len(times) + moments
    return ~assembly.contains(np.sort(keys[0]), keys[1])


def _warn_of_third_column(cells: Cells, column: int, weights: np.ndarray, sources: np.ndarray) -> None:
    """Without titles, it was taken for weights."""
    if len(weights) and any(low <= weights.min() <= weights.max() < high for low, high in _TIMES):
        warn(
            f"{cells.path}: the column {column} was taken for weights, but looks like times; "
            f"pass time={column} if it holds times, or else columns=(source, target, weight)"
        )
    elif len(weights) > 3 and sources[0] == 0 and (np.diff(sources) == 1).all():
        targets = ids.plain_integers([cells.columns[column - 1]])
        if targets is not None and np.isin(weights, targets).mean() >= 0.5 and np.ptp(weights):
            warn(
                f"{cells.path}: the first column was taken for sources, but looks like a data frame's row numbers; "
                "pass columns=(1, 2) if it is, or else columns=(0, 1, 2)"
            )


def _warn_of_two_kinds(cells: Cells, columns: tuple[int, ...], ends: np.ndarray) -> None:
    titles = [cells.title(column) for column in columns]
    kinds = {
        found and (found[1] or found[2])
        for found in (_KINDS_OF_NODE.fullmatch(spelling.normal_title(t)) for t in titles)
    }
    if len(kinds - {None}) == 2 and not roles(titles) and np.isin(ends[1], ends[0]).any():
        warn(
            f"{cells.path}: equal ids under {titles[0]!r} and {titles[1]!r} were taken for one node; "
            "pass bipartite=True if these are two kinds of node, or else bipartite=False"
        )
