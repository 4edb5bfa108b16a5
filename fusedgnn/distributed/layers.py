"""Any `MessagePassing` layer on a `ShardGraph`.

`propagate` first fetches the halo of what is read at the sources. The rest is the layer's usual call, fused or not, on
the bipartite graph from the rank's nodes and their halo to the rank's nodes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.distributed.graph import ShardGraph
from fusedgnn.nn.layer import DRIVERS, FusedLayer
from fusedgnn.nn.opaque import OpaqueEdges, overridden, stage_arguments

_UNDO = "_fusedgnn_shard_calls"
_OF_ALL_SOURCES = ("edge_index", "edge_index_j", "size_j", "size")


def prepare(layer: Any) -> None:
    if _before not in compat.forward_hooks(layer)[0].values():
        layer.register_forward_pre_hook(_before, with_kwargs=True)
        layer.register_forward_hook(_after, always_call=True)


def _before(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(each, ShardGraph | OpaqueEdges) for each in (*args, *kwargs.values())):
        return None

    def shown(value: Any) -> Any:
        if isinstance(layer, FusedLayer):  # it overlaps the exchange with its work
            return value.graph if isinstance(value, OpaqueEdges) else value
        refusal = (
            f"{type(layer).__name__} reads edge_index outside propagate, as for self-loops or degrees, but a "
            "ShardGraph has none: prepare the edges before they are cut into shards"
        )
        return OpaqueEdges.of(value, value.num_edges, refusal) if isinstance(value, ShardGraph) else value

    if not isinstance(layer, FusedLayer):
        undo = vars(layer).setdefault(_UNDO, ExitStack())
        drivers: dict[str, Any] = {name: partial(_with_halo, layer, name, getattr(layer, name)) for name in DRIVERS}
        undo.enter_context(overridden(layer, drivers))
    return tuple(map(shown, args)), {name: shown(value) for name, value in kwargs.items()}


def _after(layer: Any, args: Any, output: Any) -> None:
    if _UNDO in vars(layer):
        vars(layer).pop(_UNDO).close()


def _with_halo(
    layer: Any, name: str, driver: Callable[..., Any], /, edge_index: Any, size: Any = None, **data: Any
) -> Any:
    if not isinstance(edge_index, OpaqueEdges):
        return driver(edge_index, size=size, **data)
    graph, stages = edge_index.graph, stage_arguments(layer, name)
    wanted = {argument for arguments in stages.values() for argument in arguments}
    if layer.flow != "source_to_target" or wanted.intersection(_OF_ALL_SOURCES):
        raise ValueError(
            f"{type(layer).__name__} has a reversed flow or takes one of {', '.join(_OF_ALL_SOURCES)}, but a rank "
            "has all edges of its targets only"
        )
    own = {key: value for key, value in data.items() if f"{key}_j" in wanted and value is not None}
    for key, value in own.items():  # in the caller's order, which is the same on all ranks
        sources, targets = value if isinstance(value, tuple | list) else (value, value)
        if isinstance(sources, Tensor):
            rows = sources.movedim(layer.node_dim, 0)
            graph._check_rows(rows)
            data[key] = torch.cat([rows, graph._exchange.fetch(rows)]).movedim(0, layer.node_dim), targets
    # A method that takes `x` itself, and not only `x_j`, gets it as it was given.
    whole = {stage: {key: own[key] for key in arguments if key in own} for stage, arguments in stages.items()}
    methods: dict[str, Any] = {
        stage: partial(_with_arguments, getattr(layer, stage), given) for stage, given in whole.items() if given
    }
    with overridden(layer, methods):
        size = graph.num_targets + graph._exchange.num_received, graph.num_targets
        return driver(graph._local_index, size=size, **data)


def _with_arguments(method: Callable[..., Any], given: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs | given)
