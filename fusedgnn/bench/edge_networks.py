"""A training step of layers that put a network on every edge, written as their authors write them for PyG."""

import copy
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.nn.models.schnet import CFConv, ShiftedSoftplus
from torch_geometric.typing import OptTensor

from fusedgnn.bench.case import FLOAT_BYTES, OURS, Case, Rival, Spec, Step
from fusedgnn.bench.checks import CheckFailed
from fusedgnn.bench.workload import Workload
from fusedgnn.nn import accelerate

_GAUSSIANS = 50
_RELATIONS = 120
_EDGE_TENSORS = 16  # of edges x width: an upper bound on what a stock step holds at once


def _network(*widths: int, between: Callable[[], nn.Module] = nn.SiLU) -> list[nn.Module]:
    return [module for pair in pairwise(widths) for module in (between(), nn.Linear(*pair))][1:]


class _Layer(pyg.MessagePassing):
    """`first` takes both ends and `extra` more columns. With `split` it runs on each end per node, as by hand."""

    split = False

    def __init__(self, width: int, extra: int = 0, aggr: str = "sum") -> None:
        super().__init__(aggr)
        self.width, self.first = width, nn.Linear(2 * width + extra, width)

    def ends(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.split:
            return x, x
        of_target, of_source = self.first.weight[:, : 2 * self.width].chunk(2, 1)
        return x @ of_source.T, nn.functional.linear(x, of_target, self.first.bias)

    def hidden(self, x_i: Tensor, x_j: Tensor, *extra: Tensor) -> Tensor:
        if not self.split:
            return self.first(torch.cat([x_i, x_j, *extra], -1))
        return sum((each @ self.first.weight[:, 2 * self.width :].T for each in extra), x_i + x_j)

    def forward(self, x: Tensor, edge_index: Tensor, **_: Tensor) -> Tensor:
        return self.propagate(edge_index, x=self.ends(x))


class _TwoLayers(_Layer):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(width, width, bias=False), nn.SiLU())

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.rest(self.hidden(x_i, x_j))


class _EdgeConv(_Layer):
    def __init__(self, width: int) -> None:
        super().__init__(width, aggr="max")
        self.rest = nn.Sequential(nn.ReLU(), *_network(width, width, width, between=nn.ReLU))

    def ends(self, x: Tensor) -> tuple[Tensor, Tensor]:
        source, target = super().ends(x)
        return (source, target - source) if self.split else (x, x)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.rest(self.hidden(x_i, x_j if self.split else x_j - x_i))


class _MeshGraphNet(_Layer):
    def __init__(self, width: int) -> None:
        super().__init__(width, extra=width)
        self.rest = nn.Sequential(nn.ReLU(), *_network(width, width, width, between=nn.ReLU), nn.LayerNorm(width))
        self.node = nn.Sequential(*_network(2 * width, width, width, width, between=nn.ReLU), nn.LayerNorm(width))

    def forward(self, x: Tensor, edge_index: Tensor, state: Tensor, **_: Tensor) -> Tensor:  # type: ignore[override]
        state = self.edge_updater(edge_index, x=self.ends(x), state=state)
        return x + self.node(torch.cat([x, self.propagate(edge_index, state=state, size=(len(x), len(x)))], -1))

    def edge_update(self, x_i: Tensor, x_j: Tensor, state: Tensor) -> Tensor:
        return state + self.rest(self.hidden(x_i, x_j, state))

    def message(self, state: Tensor) -> Tensor:
        return state


class _Egnn(_Layer):
    def __init__(self, width: int) -> None:
        super().__init__(width, extra=1, aggr="mean")
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.push = nn.Sequential(*_network(width, width, 1))

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor, **_: Tensor) -> Tensor:  # type: ignore[override]
        return self.propagate(edge_index, x=self.ends(x), pos=pos)

    def message(self, x_i: Tensor, x_j: Tensor, pos_i: Tensor, pos_j: Tensor) -> Tensor:
        offset = pos_i - pos_j
        message = self.rest(self.hidden(x_i, x_j, offset.square().sum(-1, keepdim=True)))
        return torch.cat([message, offset * self.push(message)], -1)


class _GateBatchNorm(_Layer):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor, edge_index: Tensor, **_: Tensor) -> Tensor:
        return self.propagate(edge_index, x=self.ends(x), value=x if self.split else None)

    def message(self, x_i: Tensor, x_j: Tensor, value_j: OptTensor) -> Tensor:
        # Split by hand, x_j is already projected, so the features are gathered apart.
        return torch.sigmoid(self.norm(self.hidden(x_i, x_j))) * (x_j if value_j is None else value_j)


class _Filtered(CFConv):
    """With the filter network in `message`, where it can be fused."""

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor, edge_attr: Tensor) -> Tensor:
        return self.lin2(self.propagate(edge_index, x=self.lin1(x), length=edge_weight, basis=edge_attr))

    def message(self, x_j: Tensor, length: Tensor, basis: Tensor) -> Tensor:
        return x_j * (self.nn(basis) * (0.5 * (torch.cos(length * math.pi / self.cutoff) + 1)).view(-1, 1))


class _SchNet(nn.Module):
    def __init__(self, width: int, convolution: type[CFConv] = _Filtered) -> None:
        super().__init__()
        network = nn.Sequential(*_network(_GAUSSIANS, width, width, between=ShiftedSoftplus))
        self.convolution = convolution(width, width, width, network, cutoff=10.0)

    def forward(self, x: Tensor, edge_index: Tensor, length: Tensor, basis: Tensor, **_: Tensor) -> Tensor:
        return self.convolution(x, edge_index, length, basis)


class _Rgcn(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = pyg.RGCNConv(width, width, _RELATIONS)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor, **_: Tensor) -> Tensor:
        return self.convolution(x, edge_index, edge_type)


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "two-layers": _TwoLayers,
    "edgeconv": _EdgeConv,
    "meshgraphnet": _MeshGraphNet,
    "egnn": _Egnn,
    "egnn-forces": _Egnn,
    "schnet": _SchNet,
    "schnet-pyg": lambda width: _SchNet(width, CFConv),
    "gate-batchnorm": _GateBatchNorm,
    "rgcn": _Rgcn,
}


def _inputs(spec: Spec, work: Workload) -> dict[str, Tensor]:
    nodes, edges = work.num_nodes, work.num_edges
    shapes = {
        "x": (nodes, spec.width),
        "pos": (nodes, 3),
        "state": (edges, spec.width * (spec.model == "meshgraphnet")),
    }
    learned = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    return learned | {
        "length": 10 * torch.rand(edges),
        "basis": torch.rand(edges, _GAUSSIANS * str(spec.model).startswith("schnet")),
        "edge_type": torch.randint(_RELATIONS, (edges,)),
    }


def build(spec: Spec, work: Workload) -> Case:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        stock, inputs = MODELS[str(spec.model)](spec.width), _inputs(spec, work)

    def stepper(convert: Callable[[Any], Any]) -> Callable[[], Step]:
        def prepare() -> Step:
            model = copy.deepcopy(stock)
            parameters, run = list(model.parameters()), convert(model)

            def step() -> Sequence[Tensor]:
                out = run(edge_index=work.edge_index, **inputs)
                loss = out.square().mean()
                if spec.model == "egnn-forces":
                    loss = (
                        loss + torch.autograd.grad(loss * len(out), inputs["pos"], create_graph=True)[0].square().mean()
                    )
                learned = [*parameters, inputs["x"], inputs["state"]]
                *weights, of_x, _ = torch.autograd.grad(loss, learned, allow_unused=True)
                return out.detach(), torch.cat([each.flatten() for each in weights]), of_x

            return step

        return prepare

    def by_hand(model: Any) -> Any:
        model.split = True
        return model

    def no_check() -> None:
        raise CheckFailed("edge networks are checked against a peer, so one must run")

    memory = _EDGE_TENSORS * (1 + (spec.model == "egnn-forces")) * work.num_edges * spec.width * FLOAT_BYTES
    ours = memory / 3
    if spec.model == "rgcn":  # PyG keeps an aggregate of all the nodes for each relation
        memory += _RELATIONS * work.num_nodes * spec.width * FLOAT_BYTES
    rivals = {OURS: Rival(stepper(accelerate), ours), "pyg": Rival(stepper(lambda model: model), memory)}
    if isinstance(stock, _Layer):
        rivals["pyg-split"] = Rival(stepper(by_hand), memory)
    if spec.model != "egnn-forces":  # compiled code has no second derivative
        rivals["pyg-compiled"] = Rival(stepper(torch.compile), memory)
    return Case(rivals, no_check, kinked=True)
