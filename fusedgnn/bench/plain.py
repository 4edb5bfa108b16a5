"""A training step of whole models in plain indexing: eager, compiled, and written as a `MessagePassing`."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing, SchNet

from fusedgnn.bench import plain_models
from fusedgnn.bench.case import FLOAT_BYTES, OURS, Case, Rival, Spec, Step
from fusedgnn.bench.checks import CheckFailed
from fusedgnn.bench.workload import Workload
from fusedgnn.graph import cache
from fusedgnn.nn import accelerate, compiling

_EDGE_TENSORS = 24  # of edges x width: an upper bound on what an eager step holds at once
_DECODERS = ("rotate", "link-decoder")


class _Passing(MessagePassing):
    """A plain model's weights, in a layer that computes the same."""

    def __init__(self, model: Any) -> None:
        super().__init__("sum", node_dim=0)
        self.model = model


class _PassingMeshGraphNet(_Passing):
    def forward(self, x: Tensor, edge_index: Tensor, state: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        state = self.edge_updater(edge_index, x=x, state=state)
        received = self.propagate(edge_index, state=state, size=(len(x), len(x)))
        return x + self.model.node(torch.cat([x, received], -1)), state

    def edge_update(self, x_i: Tensor, x_j: Tensor, state: Tensor) -> Tensor:
        return state + self.model.edge(torch.cat([x_i, x_j, state], -1))

    def message(self, state: Tensor) -> Tensor:
        return state


class _PassingEgnn(_Passing):
    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        received, moves = self.propagate(edge_index, x=x, pos=pos).split([x.shape[1], 3], 1)
        return x + self.model.node(torch.cat([x, received], 1)), pos + moves / 100

    def message(self, x_i: Tensor, x_j: Tensor, pos_i: Tensor, pos_j: Tensor) -> Tensor:
        offset = pos_i - pos_j
        message = self.model.edge(torch.cat([x_i, x_j, offset.square().sum(1, keepdim=True)], 1))
        return torch.cat([message, offset * self.model.push(message)], 1)


class _PassingPainn(_Passing):
    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor, vector: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        sums = self.propagate(edge_index, context=self.model.context(x), vector=vector, pos=pos)
        return x + sums[:, 0], vector + sums[:, 1:]

    def message(self, context_j: Tensor, vector_j: Tensor, pos_i: Tensor, pos_j: Tensor) -> Tensor:
        scalars, vectors = self.model.parts(context_j, vector_j, pos_j - pos_i)
        return torch.cat([scalars[:, None], vectors], 1)


class _SchNetWithForces(nn.Module):
    """PyG's own model, on the given edges in place of a radius search."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = SchNet(width, width, num_interactions=3, readout="mean")
        del self.network.interaction_graph

    def forward(self, edge_index: Tensor, pos: Tensor, kind: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        row, col = edge_index
        self.network.interaction_graph = lambda pos, batch: (edge_index, (pos[row] - pos[col]).norm(dim=-1))
        energy = self.network(kind, pos)
        return energy, -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "mean": plain_models.MeanConvolution,
    "attention": plain_models.Attention,
    "rotate": plain_models.RotatE,
    "link-decoder": plain_models.LinkDecoder,
    "meshgraphnet": plain_models.MeshGraphNet,
    "egnn": plain_models.Egnn,
    "painn": plain_models.Painn,
    "schnet-forces": _SchNetWithForces,
}
_PASSING = {"meshgraphnet": _PassingMeshGraphNet, "egnn": _PassingEgnn, "painn": _PassingPainn}


def _inputs(spec: Spec, work: Workload) -> dict[str, Tensor]:
    nodes, edges, width = work.num_nodes, work.num_edges, spec.width
    shapes: dict[str, tuple[int, ...]] = {"x": (nodes, width), "pos": (nodes, 3), "vector": (nodes, 3, width)}
    shapes["state"] = edges, width * (spec.model == "meshgraphnet")
    return {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()} | {
        "edge_index": work.edge_index,
        "relation": torch.randint(plain_models.RELATIONS, (edges,)),
        "kind": torch.randint(1, 10, (nodes,)),
    }


def build(spec: Spec, work: Workload) -> Case:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        stock, inputs = MODELS[str(spec.model)](spec.width), _inputs(spec, work)
        # A decoder gets shuffled edges, of which half have a random tail, and never the same ones twice.
        batches = [work.edge_index[:, torch.randperm(work.num_edges)] for _ in range(2)]
        for pairs in batches:
            pairs[1, ::2] = torch.randint_like(pairs[1, ::2], work.num_nodes)

    def prepare(convert: Callable[[Any], Any]) -> Step:
        model, upcoming = copy.deepcopy(stock), cycle(batches)
        parameters, run = list(model.parameters()), convert(model)

        def step() -> Sequence[Tensor]:
            if spec.model in _DECODERS:
                cache.clear()
            outputs = run(pairs=next(upcoming), **inputs)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            loss: Any = sum(each.square().mean() for each in outputs)
            learned = [*parameters, *(inputs[name] for name in ("x", "state", "vector"))]
            gradients = torch.autograd.grad(loss, learned, allow_unused=True)[: len(parameters) + 1]
            return outputs[0].detach(), torch.cat([each.flatten() for each in gradients if each is not None])

        return step

    def no_check() -> None:
        raise CheckFailed("whole models are checked against a peer, so one must run")

    memory = _EDGE_TENSORS * work.num_edges * spec.width * FLOAT_BYTES
    converters: dict[str, Callable[[Any], Any]] = {OURS: accelerate, "eager": lambda model: model}
    if spec.model != "schnet-forces":  # compiled code has no second derivative
        converters["inductor"] = partial(torch.compile, fullgraph=True)
        converters["fusedgnn-compiled"] = partial(torch.compile, backend=compiling.backend, fullgraph=True)
    if spec.model in _PASSING:
        converters["message-passing"] = lambda model: accelerate(_PASSING[str(spec.model)](model))
    rivals = {name: Rival(partial(prepare, convert), memory) for name, convert in converters.items()}
    return Case(rivals, no_check, kinked=True)
