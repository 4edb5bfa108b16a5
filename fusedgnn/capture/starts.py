"""The calls at which regions and chains start, and the scatters at which regions end."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends.cpu import matmul
from fusedgnn.capture import idle, neighbours, spellings
from fusedgnn.capture.constants import Constants
from fusedgnn.capture.layouts import is_in_order
from fusedgnn.capture.lazy import Lazy, exchange, found, mapped, real
from fusedgnn.capture.modes import Modes
from fusedgnn.capture.recorder import Recorder, rows_of
from fusedgnn.capture.spellings import Gather, Scatter
from fusedgnn.capture.values import INPUT, EdgeSet, End
from fusedgnn.tape import costs, nodes
from fusedgnn.tape.form import TraceError
from fusedgnn.tape.ops.shapes import VIEWS
from fusedgnn.tape.ops.table import CONVERSIONS, OPERATIONS, is_random

PER_NODE = costs.CHAIN_STARTS | {"linear", "relu"}
WITH_A_WEIGHT = frozenset({"linear", "matmul", "__matmul__", "mm"})
_GATHERED_AGAIN = "indexing along the edges: a result per edge is stored once, for the next region to gather from"
_CHAIN_TYPES = (torch.float32, torch.float64, torch.bfloat16)


class Starts:
    """Each method gives the call's result, or None if the call is for the recorder or for torch.

    Attributes:
        edge_counts: A Linear over this many rows may be the start of a region.
        has_graph: Whether the call is known to be a graph model's. No other's work per node is touched.
        module: The one whose method is running, if that is known.
        model: The outermost of those.
        per_edge: The real tensors that a layer's `message` is known to have with a row per edge, by their ids.
    """

    def __init__(self, recorder: Recorder, edge_counts: Sequence[Any], module: Any) -> None:
        self.recorder, self.regime, self.kernels = recorder, recorder.regime, recorder.kernels
        self.edge_counts, self.has_graph = list(edge_counts), bool(edge_counts)
        self.constants, self.module, self.model = Constants(self.regime), module, module
        self.per_edge: dict[int, Tensor] = {}
        self.too_few: set[int] = set()  # numbers of edges
        self._last_gather: tuple[Any, int] = (None, 0)  # its table, weakly, and its number of ids
        self.expansion: tuple[weakref.ref[Tensor], Tensor] | None = None  # the last, and what it was made from
        self.node_counts: set[int] = set()  # the rows of tables that edges gather from
        self._weights: tuple[Any, list[torch.Size]] = None, []
        self._last: tuple[weakref.ref[Tensor], EdgeSet] | None = None  # gather's table

    def indexing(self, name: str, in_place: bool, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if self.too_few and name in spellings.SCATTERS:
            given = found(Tensor, (args[1:], kwargs))
            for count in self.too_few.intersection(self.regime.estimate(t.shape[0]) for t in given if t.dim()):
                if count not in self.node_counts:  # else it pools the nodes
                    self.kernels.note("region", costs.too_few(count))
                self.too_few.remove(count)
        spelling = spellings.read(name, args, kwargs)
        may_be_matrix = self.regime.is_eager and not _is_of_a_list(name, spelling)
        if may_be_matrix and (result := neighbours.gathered(self, name, args, kwargs)) is not None:
            return result
        if spelling is None or not self.regime.is_plain(spelling.ids):
            return None
        return self._gather(spelling, name) if isinstance(spelling, Gather) else self._scatter(spelling, name, in_place)

    def may_gain(self, name: str, args: Any) -> bool:
        """A cheap look at work per node, or at a Linear that may be on the edges."""
        if not (self.regime.is_eager and self.has_graph and args and isinstance(x := args[0], Tensor)):
            return False
        if name in PER_NODE and self._pays_per_node(name, *args[:2]):
            return True
        return name in WITH_A_WEIGHT and x.dim() > 1 and not x.is_nested and x.shape[0] in self.edge_counts

    def _pays_per_node(self, name: str, x: Tensor, weight: Any = None) -> bool:
        if costs.work_per_node_pays(name, x.numel(), not self.kernels.options.exact_dropout):
            return True
        is_product = name == "linear" and isinstance(weight, Tensor) and weight.dim() == 2
        is_large = is_product and costs.own_product_pays(x.numel() * weight.shape[0], not self.recorder.has_deferred)
        return is_large and matmul.suits(x, weight)

    def pays(self, count: Any, width: int) -> bool:
        """For a start that spares so many values for each edge. Joining a region that is under way always does."""
        if costs.region_pays(self.regime.edges_for_costs(count), width, self.recorder.ignores_sizes):
            return True
        return self.regime.is_eager and (self.recorder.is_given(count) or (width > 0 and self.recorder.is_busy(count)))

    def network_pays(self, count: Any, width: int) -> bool:
        """For a small gather, by the products that it may be on its way to."""
        if self.module is None or not costs.may_start_a_network(count, width):
            return False
        if self._weights[0] is not self.module:
            own = [each for each in self.module.parameters() if type(each) is torch.nn.Parameter and each.dim() == 2]
            self._weights = self.module, [each.shape for each in own]
        return self.pays(count, costs.spared_by_splitting(width, self._weights[1]))

    def _is_another_piece(self, table: Tensor, count: int) -> bool:
        if self._last is None or self.recorder.ignores_sizes or not self.regime.is_eager:
            return False
        last, edges = self._last
        return (
            compat.referent(last) is table
            and edges.is_lost
            and edges.count != count
            and costs.is_another_piece(count, edges.count)
        )

    def _selected(self, gather: Gather) -> Tensor | None:
        """A small `table[ids]` by torch's faster spelling, which makes up for the watching."""
        table, ids, wraps, within, dim = gather
        is_plain = wraps and not (within or dim or type(table) is Lazy) and ids.dim() == 1 and self.regime.may_read(ids)
        if is_plain and table.is_contiguous() and costs.respelling_pays(ids.shape[0] * table.numel() // len(table)):
            with suppress(IndexError, RuntimeError):  # it takes no negative id
                idle.thread.hastened += (rows := table.index_select(0, ids)).numel()
                return rows
        return None

    def _gather(self, gather: Gather, name: str) -> Tensor | None:
        (table, ids, wraps, within, dim), recorder, estimate = gather, self.recorder, self.regime.estimate
        is_usable = type(table) is Lazy or self.regime.is_plain(table)
        if not (is_usable and table.is_floating_point() and table.device == ids.device and (ids.is_cpu or ids.is_cuda)):
            return None
        count, rows = estimate(ids.shape[0]), estimate(table.shape[dim])
        self.node_counts.add(rows if rows < count else 0)
        if rows == 0 or (dim and dim == table.dim() - 1):  # the last dimension is features more often than nodes
            return None
        if rows < count == self._last_gather[1] and compat.referent(self._last_gather[0]) is table and ids.dim() == 1:
            self.note_graph(ids.shape[0])  # as in `positions[targets] - positions[sources]`
        self._last_gather, width = (weakref.ref(table), count), estimate(table.numel()) // rows
        if ids.dim() == 2 and (type(ids.shape[1]) is not int or ids.shape[1] != 2):
            if self.pays(ids.numel(), width):
                raise TraceError("a matrix of ids needs eager mode, and a table no longer than itself")
            return None
        is_constant = type(table) is not Lazy and not table.requires_grad
        spared = costs.spared_by_a_gather(count, rows if self.regime.is_eager else 0, width, is_constant)
        if not self.pays(ids.shape[0], spared):
            if name == "embedding" or width <= costs.NARROW:  # mostly a row for each node
                return None
            if not self.network_pays(count, width):
                self.too_few.add(count)
                return self._selected(gather)
        if self._is_another_piece(table, count):
            return self._selected(gather)
        ends: Any = [
            recorder.indices.end(each, table.shape[dim]) for each in (ids.unbind(1) if ids.dim() == 2 else [ids])
        ]
        if None in ends:
            return None
        edges = recorder.edge_set(ids.shape[0], ids.device)
        if _has_rows_of(recorder, table, edges, ends, dim) and not within:
            return moved_back(recorder.gather(edges, table.movedim(dim, 0) if dim else table, ends[0], wraps), dim)
        table = real(table, _GATHERED_AGAIN)
        if not self.regime.is_plain(table):
            return None
        if wraps and (dim or len(ends) > 1) and not is_in_order(table):
            return None
        self.constants.use(table, {})
        self._last = weakref.ref(table), edges
        table = table[(slice(None), *within)] if within else table
        if recorder.layer[1] is edges or costs.copying_the_table_pays(count, rows):
            copy = recorder.operands.copy(table, dim)
            parts: list[Any] = [recorder.gather(edges, copy, end, wraps) for end in ends]
        else:
            table = table.movedim(dim, 0) if dim else table
            parts = [recorder.adopt(edges, rows_of(table, end, wraps)) for end in ends]
        return torch.stack(parts, 1) if ids.dim() == 2 else moved_back(parts[0], dim)

    def _scatter(self, scatter: Scatter, name: str, in_place: bool) -> Tensor | None:
        start, ids, recorder = scatter.start, scatter.ids, self.recorder
        values: Any = scatter.values
        is_stored = name == "scatter_reduce" and self.regime.is_eager and self.regime.is_plain(values)
        if is_stored and not scatter.dim and is_in_order(values) and self.constants.value_of(start) is not None:
            values = recorder.adopt(recorder.edge_set(len(values), values.device), recorder.operands.copy(values))
        if not recorder.owns(values) or (value := values.value).is_per_node or value.edges.is_chain or value.lead:
            return None
        if Modes.now(ids.device.type) != value.edges.modes or ids.device != values.device:
            return None
        if nodes.edges_dim(value.node) != scatter.dim:
            return None
        if name != "scatter_reduce" and value.call.name == INPUT and not (value.layer or recorder.ignores_sizes):
            raise TraceError(costs.too_few(value.edges.count, ", gathered from more rows than that"))
        constant = self.constants.value_of(start)
        adds = constant is None and scatter.reduce == "sum" and scatter.include_self
        if not (adds or constant is not None):
            raise TraceError(f"a scatter with reduce={scatter.reduce} onto a tensor that is not freshly filled")
        sizes = self.regime.edges_for_costs(value.edges.count), self.regime.estimate(start.shape[scatter.dim])
        if adds and not (value.layer or self.recorder.ignores_sizes or costs.adding_to_a_sum_pays(*sizes)):
            raise TraceError(
                "torch is faster at adding so few edges onto an earlier sum; join them, and add them at once"
            )
        if (end := self._target(ids, start.shape[scatter.dim], values)) is None:
            return None
        values = values.movedim(scatter.dim, 0) if scatter.dim else values
        values = values if scatter.scale == 1 else values * scatter.scale
        if not recorder.owns(values):
            return None
        options = {"include_self": scatter.include_self, "counts_ties": value.edges.modes.grad}
        result = moved_back(
            recorder.scatter(values, end, scatter.reduce, constant or 0.0, name, **options), scatter.dim
        )
        self.note_graph(value.edges.count)
        self.constants.use(start, {})
        if adds:
            return start.add_(result) if in_place else start.contiguous().add(result)
        return self._in_place_of(start, result) if in_place else result

    def _target(self, ids: Tensor, rows: Any, values: Any) -> End | None:
        if values.value.node.domain == "looped":
            count, appended = values.value.edges.count, values.value.target.rows
            if not (self.regime.may_read(ids) and appended == rows and ids[count:].equal(torch.arange(rows).to(ids))):
                raise TraceError("rows that are appended to the edges go to other nodes than their own")
            ids = ids[:count]
        return self.recorder.indices.end(ids, rows)

    def _in_place_of(self, constant: Tensor, result: Any) -> Tensor:
        """The constant's own object becomes the lazy tensor, since a scatter in place is often not assigned."""
        if self.regime.replaced(constant, result):
            return result
        if self.recorder.owns(result) and exchange(result, constant):
            self.recorder.hold(constant.value, constant)  # type: ignore[attr-defined,arg-type]
            return constant
        return constant.copy_(real(result))

    def note_graph(self, count: Any) -> None:
        self.has_graph = True
        if not any(self.regime.are_equal(count, known) for known in self.edge_counts):
            self.edge_counts.append(count)

    def note_edge_lists(self, args: Sequence[Any]) -> None:
        with compat.without_function_modes():
            for each in args:
                if type(each) is Tensor and each.dtype is torch.int64 and each.dim() == 2 == len(each):
                    self.note_graph(each.shape[1])

    def on_edges(self, spelled: str, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Work on real features of the edges, which may end in a message."""
        x: Any = args[0] if args else None
        if given := [each for each in found(Tensor, args) if id(each) in self.per_edge] if self.per_edge else []:
            if name in VIEWS or name in CONVERSIONS:
                result = self.constants.run(name, function, args, kwargs)
                if (
                    self.regime.is_plain(result)
                    and result.is_floating_point()
                    and result.shape[:1] == given[0].shape[:1]
                ):
                    self.per_edge[id(result)] = result
                return result
            if (
                name not in OPERATIONS
                or name in ("batch_norm", "clone", "einsum")
                or name.endswith("_like")
                or "new_" in name
            ):
                return None
            x = given[0]
        elif not (name in WITH_A_WEIGHT and len(args) > 1 and self._may_start_a_network(name, x, args[1])):
            return None
        return self._adopted(self.recorder.edge_set(x.shape[0], x.device), x, spelled, function, args, kwargs)

    def _may_start_a_network(self, name: str, x: Any, weight: Tensor) -> bool:
        if not (self.regime.is_plain(x) and x.dim() > 1 and (x.is_cpu or x.is_cuda) and weight.dim() == 2):
            return False
        counts = [*self.edge_counts, *(self.recorder.gathered_counts() if self.has_graph else ())]
        if not any(self.regime.are_equal(x.shape[0], count) for count in counts):
            return False
        outputs, inputs = map(self.regime.estimate, weight.shape[:: 1 if name == "linear" else -1])
        return self.pays(x.shape[0], costs.spared_by_a_network(outputs, inputs, x.requires_grad))

    def on_nodes(self, spelled: str, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x, regime = args[0], self.regime
        kernels_draw = not self.kernels.options.exact_dropout
        if not (regime.is_eager and regime.is_plain(x) and self._pays_per_node(name, *args[:2])):
            return None
        gains = x.is_cpu or (x.is_cuda and costs.chain_pays_on_a_gpu(name, x.numel()))
        if not (gains and (x.dim() == 2 or name == "linear") and x.dtype in _CHAIN_TYPES and x.is_contiguous()):
            return None
        if name == "dropout" and not (kernels_draw and is_random(*args, **kwargs)):
            return None
        if not self.kernels.serves_nodes(None if x.is_cpu else x.device):
            return None
        if name in ("linear", "relu"):
            idle.thread.gains += 1
            return None if kwargs.keys() - {"inplace"} else getattr(self.kernels, name)(*args)
        return self._adopted(self.recorder.edge_set(len(x), x.device, True), x, spelled, function, args, kwargs)

    def _adopted(self, edges: EdgeSet, x: Tensor, spelled: str, function: Any, args: Any, kwargs: Any) -> Any:
        rows = self.recorder.adopt(edges, self.recorder.operands.copy(x))
        args = mapped(Tensor, lambda each: rows if each is x else each, args)
        return self.recorder.deferred(spelled, function, args, kwargs)


def _is_of_a_list(name: str, spelling: Gather | Scatter | None) -> bool:
    if not isinstance(spelling, Gather):
        return spelling is not None
    has_channels_first = name == "gather" and 1 < spelling.dim == spelling.table.dim() - 1
    return spelling.ids.shape[1:] in ((), (2,)) and not has_channels_first


def _has_rows_of(recorder: Recorder, table: Any, edges: EdgeSet, ends: list[End], dim: int) -> bool:
    if not (recorder.owns(table) and (value := table.value).is_per_node) or value.lead:
        return False
    return value.edges is edges and ends == [value.target] and nodes.edges_dim(value.node) == dim


def moved_back(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(0, dim).contiguous() if dim else tensor
