"""Exact inference under a memory budget."""

import copy
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data

from fusedgnn.backends import pool
from fusedgnn.capture.lazy import Lazy
from fusedgnn.graph import Graph
from fusedgnn.graph.graph import checked_index
from fusedgnn.graph.structure import plain_tensors
from fusedgnn.native.files import write_atomically
from fusedgnn.streaming.layers import recorded_layers
from fusedgnn.streaming.plan import Plan
from fusedgnn.streaming.recording import Recording, refuse, value_of
from fusedgnn.streaming.scratch import Folder, bytes_of, disk_folder, naming_a_full_disk
from fusedgnn.streaming.sizes import parse_size
from fusedgnn.streaming.tables import as_tensor
from fusedgnn.streaming.values import Value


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
    with plain_tensors(), _evaluating(model):
        result, nodes = _record(model, x, graph, arguments)
        plan = Plan(result, nodes, size, nodes * result.row_bytes if out is None else 0, disk)
        pool.suspend_for(plan)
        if out is not None:
            return _into_file(plan, result, nodes, Path(out))
        whole = torch.empty((nodes, *result.item), dtype=result.dtype)
        for start, block in plan.blocks():
            whole[start : start + len(block)] = block
            del block
        return whole


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _record(model: Module, x: Any, graph: Any, arguments: dict[str, Any]) -> tuple[Value, int]:
    data = graph if isinstance(graph, Data) else None
    if data is not None:
        x, graph = data.x if x is None else x, data.edge_index
    if not isinstance(graph, Graph):
        graph = checked_index(as_tensor("graph", graph))
    if x is None and data is not None:  # the model has its own
        recording = Recording(data.num_nodes)
    else:
        x = as_tensor("x", x)
        recording = Recording(len(x))
        x = recording.rows("x", x)
    inputs: tuple[Any, ...] = (x, graph)
    if data is not None and _takes_one_argument(model):
        data = copy.copy(data)
        data.x, inputs = x, (data,)
    with recorded_layers(model, recording):
        result = model(*inputs, **arguments)
    if not isinstance(result, Lazy):
        refuse(type(model).__name__, f"it returns a {type(result).__name__}, not one tensor computed for each node")
    recording.check_constants()
    return value_of(result), recording.count


def _takes_one_argument(model: Module) -> bool:
    try:
        inspect.signature(model.forward).bind(None)
    except TypeError:
        return False
    return "edge_index" not in inspect.signature(model.forward).parameters


def _into_file(plan: Plan, result: Value, nodes: int, path: Path) -> Tensor:
    if result.dtype is torch.bfloat16:
        raise ValueError("an .npy file cannot hold the result's bfloat16; let the model return float32")
    header = {"descr": result.zeros(0).numpy().dtype.str, "fortran_order": False, "shape": (nodes, *result.item)}
    advice = "free some space, or choose another `out`"
    with naming_a_full_disk(path.absolute().parent, advice), write_atomically(path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _, block in plan.blocks():
            file.write(bytes_of(block.contiguous()))
            del block  # before the next one is made
    return torch.from_numpy(np.load(path, mmap_mode="c"))
