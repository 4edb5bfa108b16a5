"""One training step of a three-layer model, built from fusedgnn's layers and from PyG's."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import cycle, pairwise
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_geometric.nn
from torch import Tensor, nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import subgraph

from fusedgnn.bench import checks, products
from fusedgnn.bench.case import FLOAT_BYTES, HEADS, OURS, Case, Rival, Spec, Step
from fusedgnn.bench.workload import Csr, Workload
from fusedgnn.graph import cache

CLASSES = 40
BATCH_SIZE = 32
_BATCHES = 32
_NODE_TENSORS = 24  # an upper bound on the tensors of nodes x width in a step
_GRAPH_BYTES_PER_EDGE = 96


class Model(NamedTuple):
    layer: str
    edge_tensors: float  # of edges x width, that PyG's step holds at once
    options: dict[str, Any] = {}  # noqa: RUF012
    attends: bool = False


MODELS = {
    "gcn": Model("GCNConv", 2.2),
    "sage-mean": Model("SAGEConv", 1.2),
    "sage-max": Model("SAGEConv", 7.5, {"aggr": "max"}),
    "graphconv": Model("GraphConv", 1.2),
    "gin": Model("GINConv", 1.2),
    "gat": Model("GATConv", 5.5, attends=True),
    "gatv2": Model("GATv2Conv", 9.5, attends=True),
    "transformer": Model("TransformerConv", 9.3, attends=True),
}


class Batch(NamedTuple):
    x: Tensor
    graph: Tensor
    edge_data: dict[str, Tensor]
    labels: Tensor


def _network(layers: ModuleType, spec: Spec, **options: Any) -> nn.ModuleList:
    model = MODELS[str(spec.model)]
    layer = getattr(layers, model.layer)

    def convolution(inputs: int, outputs: int, heads: int) -> nn.Module:
        if spec.model == "gin":
            return layer(nn.Sequential(nn.Linear(inputs, inputs), nn.ReLU(), nn.Linear(inputs, outputs)))
        if model.attends:
            return layer(inputs, outputs // heads, heads=heads, edge_dim=spec.edge_dim)
        return layer(inputs, outputs, **model.options, **options)

    widths = pairwise([spec.width] * 3 + [CLASSES])
    return nn.ModuleList(convolution(*pair, heads) for pair, heads in zip(widths, (HEADS, HEADS, 1), strict=True))


def _scores(network: nn.ModuleList, x: Tensor, graph: Any, **edge_data: Tensor) -> Tensor:
    for depth, convolution in enumerate(network):
        x = convolution(x.relu() if depth else x, graph, **edge_data)
    return x


def _training_step(network: nn.ModuleList, batches: Sequence[Batch], scores: Callable[..., Tensor] = _scores) -> Step:
    optimiser = torch.optim.Adam(network.parameters())
    # In order of name: two libraries may register the same parameters in different orders.
    parameters = [parameter for _, parameter in sorted(network.named_parameters())]
    upcoming = cycle(batches)

    def step() -> Sequence[Tensor]:
        x, graph, edge_data, labels = next(upcoming)
        if len(batches) > 1:
            cache.clear()  # a shuffled batch never comes back in real training
        optimiser.zero_grad()
        x = scores(network, x, graph, **edge_data)
        F.cross_entropy(x, labels).backward()
        optimiser.step()
        return x.detach(), torch.cat([each.grad.flatten() for each in parameters if each.grad is not None])

    return step


def _batches(spec: Spec, work: Workload) -> list[Batch]:
    """The whole graph, or shuffled batches of a collection. Collating is the same for all, so is done ahead."""
    random = torch.Generator().manual_seed(0)

    def batch(edge_index: Tensor, nodes: int) -> Batch:
        x, labels = torch.randn(nodes, spec.width, generator=random), torch.randint(CLASSES, (nodes,), generator=random)
        edge_data = {}
        if spec.edge_dim:
            edge_data["edge_attr"] = torch.randn(edge_index.shape[1], spec.edge_dim, generator=random)
        device = edge_index.device
        return Batch(x.to(device), edge_index, {k: v.to(device) for k, v in edge_data.items()}, labels.to(device))

    if work.graph_of is None:
        return [batch(work.edge_index, work.num_nodes)]
    members = torch.arange(work.num_nodes).split(torch.bincount(work.graph_of).tolist())
    batches = []
    for _ in range(_BATCHES):
        nodes = torch.cat([members[graph] for graph in torch.randperm(len(members), generator=random)[:BATCH_SIZE]])
        edge_index, _ = subgraph(nodes, work.edge_index, relabel_nodes=True, num_nodes=work.num_nodes)
        batches.append(batch(edge_index, len(nodes)))
    return batches


def build(spec: Spec, work: Workload, compiled: bool = False) -> Case:
    fused_layers, stock_layers = import_module("fusedgnn.nn"), torch_geometric.nn
    batches = _batches(spec, work)
    first = batches[0]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        state = _network(stock_layers, spec).state_dict()

    def network(layers: ModuleType, **options: Any) -> nn.ModuleList:
        built = _network(layers, spec, **options)
        built.load_state_dict(state)
        return built.to(first.x.device)

    def prepare_normalised() -> Step:
        (source, target), weight = gcn_norm(first.graph, num_nodes=work.num_nodes)
        csr = Csr(target, source, work.num_nodes)
        matrix = csr.matrix(weight[csr.order])
        return _training_step(network(stock_layers, normalize=False), [first._replace(graph=matrix)])

    def prepare_compiled() -> Step:
        torch.compiler.reset()
        # With more threads Inductor scatters by atomics, which is several times slower.
        options: dict[str, Any] = {"cpp.threads": 1} if first.x.is_cpu else {}
        return _training_step(network(stock_layers), batches, torch.compile(_scores, options=options))

    def by_product(make: Callable[[Tensor, Tensor, int], products.Product]) -> Step:
        if spec.model == "gcn":
            edges, weight = gcn_norm(first.graph, num_nodes=work.num_nodes)
        else:
            edges, weight = first.graph, 1 / torch.bincount(first.graph[1])[first.graph[1]]
        return _training_step(
            network(stock_layers), batches, partial(products.scores, make(edges, weight, work.num_nodes))
        )

    def spot_check() -> None:
        """Of the first layer alone: three of them reach most of a graph from any sample."""
        fused, stock = network(fused_layers)[0], network(stock_layers)[0].double()
        inputs = {"x": ("node", first.x.detach().requires_grad_())}
        inputs |= {name: ("edge", tensor) for name, tensor in first.edge_data.items()}
        checks.spot_check(
            lambda **tensors: fused(edge_index=first.graph, **tensors),
            lambda index, nodes, **tensors: stock(edge_index=index, **tensors),
            first.graph,
            len(first.x),
            inputs,
            kinked=True,
            hops=2 if spec.model == "gcn" else 1,  # it needs the degrees of the sources too
        )

    model = MODELS[str(spec.model)]
    nodes, edges = max(len(batch.x) for batch in batches), max(batch.graph.shape[1] for batch in batches)
    row_bytes = FLOAT_BYTES * max(spec.width, CLASSES)
    lean = _NODE_TENSORS * nodes * row_bytes + _GRAPH_BYTES_PER_EDGE * edges
    unfused = lean + (model.edge_tensors + 2.2 * bool(spec.edge_dim)) * (edges + nodes) * row_bytes
    rivals = {
        OURS: Rival(lambda: _training_step(network(fused_layers), batches), lean),
        "pyg": Rival(lambda: _training_step(network(stock_layers), batches), unfused),
    }
    rivals["pyg-compiled"] = Rival(prepare_compiled, unfused, only_if_named=not compiled)
    if spec.model == "gcn" and work.graph_of is None:
        rivals["pyg-csr"] = Rival(prepare_normalised, lean)
    if spec.model in ("gcn", "sage-mean") and work.graph_of is None and first.x.is_cpu:
        rivals["csr"] = Rival(partial(by_product, products.by_csr), lean, only_if_named=True)
        rivals["dgl"] = Rival(partial(by_product, products.by_dgl), lean, "dgl", only_if_named=True)
    return Case(rivals, spot_check, kinked=True, heads=HEADS if model.attends else 1)
