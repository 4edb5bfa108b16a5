"""A run as a list of steps that any device can cost: recorded from a model, or written down for a GCN."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch_geometric.nn import MessagePassing

from fusedgnn import compat
from fusedgnn.backends import backend
from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.protocol import Job
from fusedgnn.backends.tuning import observing
from fusedgnn.graph.structure import Structure
from fusedgnn.nn import accelerate
from fusedgnn.program import layers
from fusedgnn.program.expr import Domain
from fusedgnn.sim.bandwidth import Traffic, product_traffic
from fusedgnn.sim.dense import Watcher
from fusedgnn.sim.ipu.counts import demand_at_width
from fusedgnn.sim.ipu.demand import Demand
from fusedgnn.sim.ipu.fitting import counts_of
from fusedgnn.sim.profiling.running import Model, check_model, run_once, tensors_in, unchanged


class Pass(NamedTuple):
    """A pass of a graph operation. Without a structure, its edges are taken to be uniformly random."""

    demand: Demand
    rows: int
    columns: int
    edges: int
    structure: Structure | None = None

    @property
    def traffic(self) -> Traffic:
        return self.demand.work.traffic(self.rows, self.edges)

    @property
    def bytes_held(self) -> int:
        return self.demand.data_bytes(self.rows, self.columns, self.edges)


class Operator(NamedTuple):
    """One of torch's operations."""

    category: str
    traffic: Traffic
    allocates: bool = True

    @property
    def bytes_held(self) -> float:
        return self.traffic.bytes if self.allocates else self.traffic.read


class Workload(NamedTuple):
    passes: list[Pass]
    operators: list[Operator]
    features: float  # bytes of the floating-point inputs
    output: float
    compared: float  # bytes that layers on a CPU read, to see that an `edge_index` is the one that they know

    @property
    def graph_bytes(self) -> int:
        """The largest graph in CSR."""
        return max((8 * (each.rows + 1) + 4 * each.edges for each in self.passes), default=0)

    @property
    def offloaded(self) -> float:
        """The bytes that go to an accelerator and come back."""
        return self.features + self.graph_bytes + self.output

    @property
    def least_memory(self) -> float:
        """The inputs, or the arrays of the largest step."""
        steps: list[Pass | Operator] = [*self.passes, *self.operators]
        return max([self.features + self.graph_bytes, *(step.bytes_held for step in steps)])


def gcn_workload(nodes: int, edges: int, widths: Sequence[int]) -> Workload:
    """Inference as `fusedgnn.nn.GCNConv` does it: with a loop per node, and aggregating on a layer's narrower side."""
    passes, operators = [], []
    for inputs, outputs in pairwise(widths):
        program = layers.aggregation(("sum",), False, True, inputs > outputs)
        passes.append(Pass(demand_at_width(program, min(inputs, outputs)), nodes, nodes, edges + nodes))
        operators.append(Operator("dense", product_traffic(nodes, inputs, outputs)))
    operators += [Operator("glue", Traffic(4 * nodes * width, 4 * nodes * width, 0)) for width in widths[1:-1]]
    return Workload(passes, operators, 4 * nodes * widths[0], 4 * nodes * widths[-1], len(passes) * 2 * (8 + 4) * edges)


class _Recorder(Watcher):
    def __init__(self) -> None:
        super().__init__(self.add_operator)
        self.passes: list[Pass] = []
        self.operators: list[Operator] = []
        self.compared = 0
        self._allocates = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._allocates = not compat.is_mutable(func)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def add_operator(self, category: str, _name: str, traffic: Traffic) -> None:
        self.operators.append(Operator(category, traffic, self._allocates or category == "dense"))

    def add_layer(self, _layer: torch.nn.Module, args: Any, kwargs: Any) -> None:
        for tensor in tensors_in((args, kwargs)):
            if tensor.dim() == 2 and len(tensor) == 2 and not tensor.is_floating_point():
                self.compared += tensor.numel() * (tensor.element_size() + 4)

    def add_pass(self, _name: str, launch: Launch) -> None:
        step, structure = launch.step, launch.structure
        if step.side is not Domain.PARAM:
            job = Job(step.program, structure, step.extents, tuple(output.dtype for output in step.outputs))
            self.passes.append(
                Pass(Demand.of(step.side, job, launch.inputs), *counts_of(structure, step.side), structure)
            )


def recorded_workload(model: Model, inputs: Sequence[Any], backward: bool) -> Workload:
    """The steps of the second run, since the first also prepares what is kept with the graph."""
    check_model(model)
    given = tensors_in(inputs)
    if not all(tensor.is_cpu for tensor in given):
        raise ValueError("a projection records the model on the CPU, so its inputs must be there")
    if isinstance(model, torch.nn.Module):
        model = accelerate(copy.deepcopy(model))
    recorder = _Recorder()
    with unchanged(model), backend("cpu"):
        run_once(model, inputs, backward)
        for layer in model.modules() if isinstance(model, torch.nn.Module) else ():
            if isinstance(layer, MessagePassing):
                layer.register_forward_pre_hook(recorder.add_layer, with_kwargs=True)
        with observing(recorder.add_pass), recorder:
            outputs = run_once(model, inputs, backward)
    return Workload(recorder.passes, recorder.operators, _dense_bytes(given), _dense_bytes(outputs), recorder.compared)


def _dense_bytes(tensors: list[torch.Tensor]) -> int:
    return sum(each.nbytes for each in tensors if each.is_floating_point() and each.layout is torch.strided)
