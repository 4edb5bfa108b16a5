"""Edge types that run together, against stock PyG in float64."""

import copy
import pickle

import pytest
import torch
from torch_geometric import nn as pyg

import fusedgnn as fg

COUNTS, WIDTHS = {"a": 9, "b": 14, "c": 1}, {"a": 4, "b": 4, "c": 4}
TYPES = [(source, f"r{i}", target) for source in COUNTS for target in "ab" for i in range(2)] + [("a", "only", "c")]


def inputs(widths=WIDTHS):
    torch.manual_seed(0)
    x = {kind: torch.randn(count, widths[kind]).double().requires_grad_() for kind, count in COUNTS.items()}
    sizes = [0, *torch.randint(1, 40, (len(TYPES) - 1,)).tolist()]
    ends = [[torch.randint(COUNTS[end], (size,)) for end in kind[::2]] for kind, size in zip(TYPES, sizes, strict=True)]
    return x, dict(zip(TYPES, map(torch.stack, ends), strict=True))


def results(model, x, edges):
    """Two backward passes, so that gradients which shared memory would show."""
    for tensor in (*x.values(), *model.parameters()):
        tensor.grad = None
    for _ in range(2):
        out = model(x, edges)
        sum(each.sin().sum() for each in out.values()).backward()
    return out, [tensor.grad for tensor in (*x.values(), *model.parameters())]


def kernels_run(model, x, edges):
    with fg.explain() as log, torch.no_grad():
        model(x, edges)
    assert all(entry.fused for entry in log)
    return len(log)


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(4, 5), pyg.GraphConv(5, 2)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu_(), edge_index)


def converted(aggr="sum", **options):
    return pyg.to_hetero(pyg.GraphSAGE(4, 5, num_layers=2, **options), (list(COUNTS), TYPES), aggr).double()


def by_type(layer, aggr="sum"):
    return pyg.HeteroConv({kind: layer(kind) for kind in TYPES}, aggr).double()


def mixed(kind):
    return pyg.GATConv(4, 3, add_self_loops=False) if kind[0] == "c" else pyg.SAGEConv(4, 3, bias=kind[0] == "a")


MODELS = {
    "to_hetero": (lambda: pyg.to_hetero(TwoLayers(), (list(COUNTS), TYPES)).double(), 6),
    "to_hetero, sum": (converted, 6),
    "to_hetero, mean": (lambda: converted("mean", root_weight=False), 6),
    "to_hetero, max": (lambda: converted("max"), 26),
    "normalised": (lambda: converted(normalize=True), 26),
    "HeteroConv": (lambda: by_type(lambda kind: pyg.SAGEConv(4, 3, aggr="max")), 3),
    "HeteroConv, mean": (lambda: by_type(lambda kind: pyg.GraphConv(4, 3), "mean"), 3),
    "HeteroConv, cat": (lambda: by_type(lambda kind: pyg.GraphConv(4, 3), "cat"), 13),
    "mixed layers": (lambda: by_type(mixed), 7),
}


@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_are_stocks(name):
    (make, kernels), given = MODELS[name], inputs()
    stock = make()
    model = fg.accelerate(fg.accelerate(copy.deepcopy(stock)))
    torch.testing.assert_close(results(model, *given), results(stock, *given))
    assert kernels_run(model, *given) == kernels
    assert list(model.state_dict()) == list(stock.state_dict())
    assert kernels_run(fg.restore(model), *given) == 0
    assert type(model).__name__ == type(stock).__name__


def test_lazy_layers_of_several_widths_join_once_they_have_weights():
    given = inputs({"a": 4, "b": 4, "c": 7})
    model = fg.accelerate(by_type(lambda kind: pyg.SAGEConv((-1, -1), 3)))
    assert [kernels_run(model, *given) for _ in range(2)] == [13, 7]
    torch.testing.assert_close(results(model, *given), results(fg.restore(copy.deepcopy(model)), *given))


@pytest.mark.parametrize("name", ["to_hetero", "HeteroConv"])
def test_hooks_copies_and_bad_edges_behave_as_in_stock(name):
    (x, edges), stock = inputs(), MODELS[name][0]()
    model = fg.accelerate(copy.deepcopy(stock))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(x, edges), stock(x, edges))
    for each in (model, stock):
        first, second, *_ = (layer for layer in each.modules() if isinstance(layer, pyg.SAGEConv))
        first.register_forward_hook(lambda layer, args, out: 2 * out)
        second.lin_l.register_forward_hook(lambda layer, args, out: out + 1)
    torch.testing.assert_close(results(model, x, edges), results(stock, x, edges))
    edges["a", "r1", "b"][0, 0] = COUNTS["a"]  # which the joined graph would take for a node of the next type
    with pytest.raises(IndexError, match="has 9 source nodes"):
        model(x, edges)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["to_hetero", "HeteroConv"])
def test_compiled_models_run_their_types_one_by_one(name):
    given, stock = inputs(), MODELS[name][0]()
    compiled = torch.compile(fg.accelerate(copy.deepcopy(stock)), backend="eager")
    torch.testing.assert_close(compiled(*given), stock(*given))


def test_weights_of_an_unused_node_type_get_no_gradient():
    given, stock = inputs(), MODELS["HeteroConv"][0]()
    models = fg.accelerate(copy.deepcopy(stock)), stock
    for model in models:
        model(*given)["a"].sum().backward()
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))
