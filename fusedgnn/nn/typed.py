"""Find where `HeteroConv` and `to_hetero` add up the edge types of a layer, and run those types together."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import fx
from torch.nn import Module

from fusedgnn.compat import is_jit_tracing, is_plain_eager
from fusedgnn.nn.together import FEWEST, JOINABLE, summed

_STOCK_FORWARD = "_fusedgnn_stock_forward"
_LAYERS = (*JOINABLE, *(layer._stock for layer in JOINABLE))


class HeteroConv(pyg.HeteroConv):
    def forward(self, *dicts: Any, **keywords: Any) -> Any:
        if len(dicts) != 2 or keywords or self.aggr not in ("sum", "mean") or not _runs_as_written():
            return super().forward(*dicts, **keywords)
        (features, edges), by_target = dicts, dict[str, list[Any]]()
        for edge_type, layer in self.convs.items():
            source, _, target = edge_type
            if edge_type in edges and source in features and target in features and edge_type not in features:
                x = features[source] if source == target else (features[source], features[target])
                by_target.setdefault(target, []).append((layer, (x, edges[edge_type])))
            elif edge_type in edges or edge_type in features:
                return super().forward(*dicts)
        if not any(sum(type(layer) in JOINABLE for layer, _ in calls) >= FEWEST for calls in by_target.values()):
            return super().forward(*dicts)
        totals = {target: summed(*zip(*calls, strict=True)) for target, calls in by_target.items()}
        return {key: total / len(by_target[key]) if self.aggr == "mean" else total for key, total in totals.items()}


def attach(module: Any) -> None:
    if type(module) is pyg.HeteroConv and sum(type(layer) in _LAYERS for layer in module.convs.values()) >= FEWEST:
        module.__class__ = HeteroConv
    elif isinstance(module, fx.GraphModule):
        detach(module)
        if (graph := _rewritten(module)) is not None:
            # Each such module has a class of its own. Its graph stays, since copies and pickles are made from that.
            type(module).forward = _either(type(module).forward, type(fx.GraphModule(module, graph)).forward)


def detach(module: Module) -> None:
    if type(module) is HeteroConv:
        module.__class__ = pyg.HeteroConv
    elif isinstance(module, fx.GraphModule) and hasattr(type(module).forward, _STOCK_FORWARD):
        type(module).forward = getattr(type(module).forward, _STOCK_FORWARD)


def _runs_as_written() -> bool:
    return is_plain_eager() and not is_jit_tracing()


def _either(stock: Callable[..., Any], joined: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (joined if _runs_as_written() else stock)(*args, **kwargs)

    setattr(forward, _STOCK_FORWARD, stock)
    return forward


def _rewritten(module: fx.GraphModule) -> fx.Graph | None:
    """A copy of the graph with one call for each sum of layers; None if there is no such sum."""
    graph = copy.deepcopy(module.graph)
    # Sums of layers' outputs that nothing else reads, with their parts. Layers may be put off only past other layers.
    sums: dict[fx.Node, list[fx.Node]] = {}
    found: list[list[fx.Node]] = []
    for node in graph.nodes:
        if _is_layer_call(module, node):
            sums[node] = [node]
        elif _adds(node, sums):
            first, second = node.all_input_nodes
            sums[node] = [*sums.pop(first), *sums.pop(second), node]
        elif node.target is not torch.div:  # which ends a mean
            found += sums.values()
            sums.clear()
    found = [parts for parts in found if sum(part.op == "call_module" for part in parts) >= FEWEST]
    for parts in found:
        calls = [part for part in parts if part.op == "call_module"]
        with graph.inserting_before(parts[-1]):
            layers = tuple(graph.get_attr(str(call.target)) for call in calls)
            parts[-1].replace_all_uses_with(graph.call_function(summed, (layers, tuple(c.args[:2] for c in calls))))
        for part in reversed(parts):
            graph.erase_node(part)
    return graph if found else None


def _is_layer_call(module: Module, node: fx.Node) -> bool:
    if node.op != "call_module" or type(module.get_submodule(str(node.target))) not in _LAYERS:
        return False
    return len(node.args) >= 2 and all(extra is None for extra in (*node.args[2:], *node.kwargs.values()))


def _adds(node: fx.Node, sums: dict[fx.Node, Any]) -> bool:
    terms = node.all_input_nodes
    is_sum = node.target is torch.add and not node.kwargs and len(node.args) == len(terms) == 2
    return is_sum and all(term in sums and len(term.users) == 1 for term in terms)
