"""Exact inference under a memory budget."""

import copy
import inspect
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data

from fusedgnn.backends import pool
from fusedgnn.capture import stack
from fusedgnn.capture.lazy import Lazy, real
from fusedgnn.graph import Graph
from fusedgnn.graph.graph import checked_index
from fusedgnn.graph.structure import plain_tensors
from fusedgnn.native.files import write_atomically
from fusedgnn.streaming.layers import recorded_layers
from fusedgnn.streaming.plan import Schedule
from fusedgnn.streaming.recipes import Recipe
from fusedgnn.streaming.scratch import Folder, bytes_of, disk_folder, naming_a_full_disk
from fusedgnn.streaming.sizes import parse_size
from fusedgnn.streaming.stand_ins import StandIns, recipe_of, refuse
from fusedgnn.streaming.tables import as_tensor


def infer(
    model: Module,
    x: Any,
    graph: Any,
    budget: int | str,
    *,
    out: str | os.PathLike[str] | None = None,
    folder: Folder = None,
    **arguments: Any,
) -> Tensor:
    """`model(x, graph, **arguments)` in evaluation mode: layer by layer over full neighbourhoods, in blocks.

    Args:
        model: On the CPU. Its `forward` may use the convolutions of `fusedgnn.nn` but `RGCNConv`, their PyG namesakes,
            layers whose `message` treats each edge on its own, and functions that treat each node on its own. It must
            return one tensor with a row per node.
        x: The features: the path of an .npy file, an array (which may be memory-mapped) or a tensor.
        graph: An `edge_index` in any of those forms, a `Graph`, or a PyG `Data`. If `forward` takes one argument, it
            is given the `Data`, with `x` in it. With a `Data`, `x` may be None for its own.
        budget: Bytes, or a text such as "2GiB": how far the process's resident memory may rise.
        out: An .npy file for the result. Without one, the result counts against the budget.
        folder: For intermediate results, in files that have no name. The default is the first temporary folder that
            is on a disk.
        arguments: For `forward`, such as `edge_weight` or `edge_attr`.

    Returns:
        The result. With `out`, it is mapped from that file, and changes to it do not reach the file.

    Raises:
        BudgetError: If the budget is too small. No block has been computed by then.
        ValueError: If the model cannot run exactly in blocks. The message names the layer or the function.
        OSError: If the disk is full.
    """
    if not isinstance(model, Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not all(parameter.is_cpu for parameter in model.parameters()):
        raise ValueError("the model must be on the CPU")
    if out is not None and (
        not isinstance(out, (str, os.PathLike)) or Path(out).suffix != ".npy" or Path(out).is_dir()
    ):
        raise ValueError(f"out must be the path of an .npy file, not {out!r}")
    size, disk = parse_size(budget), disk_folder(folder)
    with stack.suspended(), plain_tensors():
        result, nodes = _record(model, x, graph, arguments)
        schedule = Schedule(result, nodes, size, nodes * result.row_bytes if out is None else 0, disk)
        pool.suspend_for(schedule)
        if out is not None:
            return _into_file(schedule, result, nodes, Path(out))
        whole = torch.empty((nodes, *result.item), dtype=result.dtype)
        for start, block in schedule.blocks():
            whole[start : start + len(block)] = block
            del block
        return whole


def _record(model: Module, x: Any, graph: Any, arguments: dict[str, Any]) -> tuple[Recipe, int]:
    data = graph if isinstance(graph, Data) else None
    if data is not None:
        x, graph = data.x if x is None else x, data.edge_index
    if not isinstance(graph, Graph):
        graph = checked_index(as_tensor("graph", graph))
    if x is None and data is not None:  # the model has its own
        nodes = StandIns(data.num_nodes)
    else:
        nodes = StandIns(len(x := as_tensor("x", x)))
        x = nodes.rows("x", x)
    inputs: tuple[Any, ...] = (x, graph)
    if data is not None and _takes_one_argument(model):
        data = copy.copy(data)
        data.x, inputs = x, (data,)
    with recorded_layers(model, nodes):
        result = real(model(*inputs, **arguments))
    if not isinstance(result, Lazy) or result.recorder.are_edges:
        refuse(type(model).__name__, f"it returns a {type(result).__name__}, not one tensor computed for each node")
    nodes.check_constants()
    return recipe_of(result), nodes.count


def _takes_one_argument(model: Module) -> bool:
    with suppress(TypeError):
        return "edge_index" not in inspect.signature(model.forward).bind(None).signature.parameters
    return False


def _into_file(schedule: Schedule, result: Recipe, nodes: int, path: Path) -> Tensor:
    if result.dtype is torch.bfloat16:
        raise ValueError("an .npy file cannot hold the result's bfloat16; let the model return float32")
    header = {"descr": result.zeros(0).numpy().dtype.str, "fortran_order": False, "shape": (nodes, *result.item)}
    advice = "free some space, or choose another `out`"
    with naming_a_full_disk(path.absolute().parent, advice), write_atomically(path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _, block in schedule.blocks():
            file.write(bytes_of(block.contiguous()))
            del block  # before the next one is made
    return torch.from_numpy(np.load(path, mmap_mode="c"))
