"""What is known of a tensor's contents: all of them in eager code, and in an export those that follow from buffers."""

from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.multiprocessing.reductions import StorageWeakRef

from fusedgnn import compat


def contents(tensor: Tensor) -> Any:
    """As an array, or None."""
    if not torch.compiler.is_compiling():
        return tensor.numpy(force=True)
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    if (slot := get_proxy_slot(tensor, tracer, None)) is None:
        return None
    nodes, changed = _history(slot.proxy.node), written(tracer.graph)
    held = {node: attrgetter(str(node.target))(tracer.root) for node in nodes if node.op == "get_attr"}
    varies = any(node.op == "placeholder" or isinstance(held.get(node), torch.nn.Parameter) for node in nodes)
    if varies or draws(nodes) or changed & memories(nodes):
        return None
    with compat.without_dispatch_modes():
        for node in nodes:
            node.meta["is_compiled_in"] = node in held
            if node not in held:
                args, kwargs = fx.map_arg((node.args, node.kwargs), held.get)
                held[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return held[nodes[-1]].numpy(force=True)


def _history(last: fx.Node) -> list[fx.Node]:
    wanted = {last}
    for node in reversed(last.graph.nodes):
        wanted.update(node.all_input_nodes if node in wanted else ())
    return sorted(wanted)


def draws(nodes: Any) -> bool:
    return any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes)


def memories(nodes: Any) -> set[Any]:
    """The storages of their values. A constant's is not its views' there, so it also goes by its name."""
    found: set[Any] = set()
    for node in [each for each in compat.tree_leaves(nodes) if isinstance(each, fx.Node)]:
        tensors = [each for each in compat.tree_leaves(node.meta.get("val")) if isinstance(each, Tensor)]
        found.update(StorageWeakRef(each.untyped_storage()) for each in tensors if each.layout is torch.strided)
        is_view = node.target is getitem or getattr(node.target, "is_view", False)
        bases = node.args[:1] if is_view else compat.written_arguments(node.target, node.args, node.kwargs)
        found |= {node.target} if node.op == "get_attr" else memories(bases)
    return found


def written(graph: fx.Graph) -> set[Any]:
    return memories([compat.written_arguments(node.target, node.args, node.kwargs) for node in graph.nodes])
