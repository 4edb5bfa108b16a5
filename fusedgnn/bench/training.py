"""A training step of any of the models: accelerated, stock, compiled, and as an expert would write it by hand."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import subgraph

from fusedgnn.bench import checks, models, products
from fusedgnn.bench.case import FLOAT_BYTES, HEADS, OURS, Case, Rival, Spec, Step
from fusedgnn.bench.workload import Csr, Workload
from fusedgnn.graph import cache
from fusedgnn.nn import accelerate, compiling

Batch = dict[str, Tensor]
_BATCHES, _BATCH_SIZE = 32, 32
# Upper bounds on what a stock step holds at once. Tensors of edges x width go by model, or else by family.
_EDGE_TENSORS = {"gcn": 2.2, "sage-max": 7.5, "gat": 5.5, "gatv2": 9.5, "transformer": 9.3, "egnn-forces": 32}
_EDGE_TENSORS |= {"layers": 1.2, "edges": 16, "plain": 24}
_NODE_TENSORS, _GRAPH_BYTES_PER_EDGE = 24, 96


def _inputs(spec: Spec, model: nn.Module, edge_index: Tensor, nodes: int, device: torch.device) -> Batch:
    """Random values for the arguments that the model names, and labels for a classifier."""
    edges, width, learned = edge_index.shape[1], spec.width, spec.op != "layers"
    makers: dict[str, Callable[[], Tensor]] = {
        "x": partial(torch.randn, nodes, width),
        "pos": partial(torch.randn, nodes, 3),
        "vector": partial(torch.randn, nodes, 3, width),
        "state": partial(torch.randn, edges, width),
        "length": lambda: 10 * torch.rand(edges),
        "basis": partial(torch.rand, edges, models.GAUSSIANS),
        "kind": partial(torch.randint, 1, 10, (nodes,)),
        **dict.fromkeys(("edge_type", "relation"), partial(torch.randint, models.RELATIONS, (edges,))),
        **({"edge_attr": partial(torch.randn, edges, spec.edge_dim)} if spec.edge_dim else {}),
    }
    batch = {name: makers[name]() for name in inspect.signature(model.forward).parameters if name in makers}
    batch |= {"edge_index": edge_index} | ({} if learned else {"labels": torch.randint(models.CLASSES, (nodes,))})
    return {
        name: each.to(device).requires_grad_(learned and name in ("x", "pos", "vector", "state"))
        for name, each in batch.items()
    }


def make_batches(spec: Spec, model: nn.Module, work: Workload) -> list[Batch]:
    """The whole graph, or for a classifier shuffled batches of a collection. Collating is done ahead for all rivals."""
    if spec.op == "layers" and work.graph_of is not None:
        members, batches = torch.arange(work.num_nodes).split(torch.bincount(work.graph_of).tolist()), []
        for _ in range(_BATCHES):
            nodes = torch.cat([members[graph] for graph in torch.randperm(len(members))[:_BATCH_SIZE]])
            edge_index, _ = subgraph(nodes, work.edge_index.cpu(), relabel_nodes=True, num_nodes=work.num_nodes)
            batches.append(_inputs(spec, model, edge_index, len(nodes), work.device))
        return batches
    batch = _inputs(spec, model, work.edge_index, work.num_nodes, work.device)
    if "pairs" not in inspect.signature(model.forward).parameters:
        return [batch]
    # A decoder gets shuffled edges, of which half have a random tail, and never the same ones twice.
    shuffled = [work.edge_index[:, torch.randperm(work.num_edges)] for _ in range(2)]
    for pairs in shuffled:
        pairs[1, ::2] = torch.randint_like(pairs[1, ::2], work.num_nodes)
    return [batch | {"pairs": pairs} for pairs in shuffled]


def training_step(spec: Spec, model: nn.Module, batches: Sequence[Batch], convert: Callable[[Any], Any]) -> Step:
    """Of a converted copy of the model: cross-entropy and Adam for a classifier, and otherwise the gradients alone."""
    model, upcoming = copy.deepcopy(model), cycle(batches)
    parameters, run = list(model.parameters()), convert(model)
    optimiser = torch.optim.Adam(parameters) if "labels" in batches[0] else None

    def step() -> Sequence[Tensor]:
        batch = next(upcoming)
        if spec.new_graphs or len(batches) > 1:
            cache.clear()  # a shuffled batch never comes back in real training
        model.zero_grad()
        out = run(**batch)
        outputs = out if isinstance(out, tuple) else (out,)
        loss: Any
        if optimiser:
            loss = nn.functional.cross_entropy(out, batch["labels"])
        else:
            loss = sum(each.square().mean() for each in outputs)
        if spec.model == "egnn-forces":
            loss = loss + torch.autograd.grad(loss * len(out), batch["pos"], create_graph=True)[0].square().mean()
        features = [batch[name] for name in ("x", "state", "vector") if name in batch and batch[name].requires_grad]
        gradients = torch.autograd.grad(loss, parameters + features, allow_unused=True)
        of_weights, of_features = gradients[: len(parameters)], gradients[len(parameters) :]
        if optimiser:
            for parameter, gradient in zip(parameters, of_weights, strict=True):
                parameter.grad = gradient
            optimiser.step()
        flat = torch.cat([each.flatten() for each in of_weights if each is not None])
        return outputs[0].detach(), flat, *of_features[:1]

    return step


def _split(model: Any) -> Any:
    model.split = True
    return model


def _given_a_matrix(work: Workload, model: Any) -> Callable[..., Tensor]:
    (source, target), weight = gcn_norm(work.edge_index, num_nodes=work.num_nodes)
    csr = Csr(target, source, work.num_nodes)
    matrix = csr.matrix(weight[csr.order])
    for layer in model.layers:
        layer.normalize = False
    return lambda x, **_: model(x, matrix)


def _compiled(spec: Spec, work: Workload, model: nn.Module) -> Callable[..., Any]:
    torch.compiler.reset()
    # With more threads Inductor scatters by atomics, which is several times slower.
    options: Any = {"cpp.threads": 1} if spec.op == "layers" and work.device.type == "cpu" else None
    return torch.compile(model, fullgraph=spec.op == "plain", options=options)


def _spot_check(spec: Spec, model: Any, batch: Batch) -> None:
    """Of a classifier's first layer alone: three of them reach most of a graph from any sample."""
    if spec.op != "layers":
        raise checks.CheckFailed("this model is checked against a peer, so one must run")
    fused, stock = accelerate(copy.deepcopy(model.layers[0])), copy.deepcopy(model.layers[0]).double()
    inputs = {"x": ("node", batch["x"].detach().requires_grad_())}
    checks.spot_check(
        lambda **tensors: fused(edge_index=batch["edge_index"], **tensors),
        lambda index, nodes, **tensors: stock(edge_index=index, **tensors),
        batch["edge_index"],
        len(batch["x"]),
        inputs | ({"edge_attr": ("edge", batch["edge_attr"])} if spec.edge_dim else {}),
        kinked=True,
        hops=2 if spec.model == "gcn" else 1,  # it needs the degrees of the sources too
    )


def build(spec: Spec, work: Workload) -> Case:
    name, is_classifier = str(spec.model), spec.op == "layers"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = models.FAMILIES[spec.op][name](spec.width, **({"edge_dim": spec.edge_dim} if spec.edge_dim else {}))
        batches = make_batches(spec, model.to(work.device), work)
    nodes = max(len(batch["x"]) for batch in batches) if is_classifier else work.num_nodes
    edges = max(batch["edge_index"].shape[1] for batch in batches)
    row_bytes = FLOAT_BYTES * max(spec.width, models.CLASSES)
    lean = _NODE_TENSORS * nodes * row_bytes + _GRAPH_BYTES_PER_EDGE * edges
    edge_tensors = _EDGE_TENSORS.get(name, _EDGE_TENSORS[spec.op]) + (2.2 if spec.edge_dim else 0)
    unfused = edge_tensors * (edges + nodes) * row_bytes
    if name == "rgcn":  # PyG keeps an aggregate of all the nodes for each relation
        unfused += models.RELATIONS * nodes * row_bytes

    def rival(convert: Callable[[Any], Any], memory: float = unfused, **options: Any) -> Rival:
        return Rival(partial(training_step, spec, model, batches, convert), lean + memory, **options)

    stock, compiled = ("eager", "inductor") if spec.op == "plain" else ("pyg", "pyg-compiled")
    rivals = {OURS: rival(accelerate, 0 if is_classifier else unfused / 3), stock: rival(lambda model: model)}
    if isinstance(model, models.EdgeLayer):
        rivals["pyg-split"] = rival(_split)
    if not name.endswith("forces"):  # compiled code has no second derivative
        rivals[compiled] = rival(partial(_compiled, spec, work), only_if_named=is_classifier)
        if spec.op == "plain":
            rivals["fusedgnn-compiled"] = rival(partial(torch.compile, backend=compiling.backend, fullgraph=True))
    if name in ("gcn", "sage-mean") and len(batches) == 1 and not spec.new_graphs:
        if name == "gcn":
            rivals["pyg-csr"] = rival(partial(_given_a_matrix, work), 0)
        rivals["csr"] = rival(partial(products.by_hand, products.by_csr, work), 0, only_if_named=True)
        rivals["dgl"] = rival(partial(products.by_hand, products.by_dgl, work), 0, needs="dgl", only_if_named=True)
    heads = HEADS if name in models.ATTENDING else 1
    return Case(rivals, partial(_spot_check, spec, model, batches[0]), kinked=True, heads=heads)
