"""Models with no `MessagePassing`: what fuses, and what their code can see of it."""

import copy
import gc
import io
import threading
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.utils import scatter, softmax

import fusedgnn as fg
from fusedgnn.bench import models
from fusedgnn.capture import storing
from fusedgnn.tape import costs

NODES, EDGES, WIDTH = 30, 200, 8
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@pytest.fixture(autouse=True)
def _tiny_graphs_fuse(monkeypatch):
    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", True)


def inputs(nodes=NODES, edges=EDGES):
    shapes = {"x": (nodes, WIDTH), "pos": (nodes, 3), "vector": (nodes, 3, WIDTH), "state": (edges, WIDTH)}
    given = {name: torch.randn(shape, dtype=torch.float64, requires_grad=True) for name, shape in shapes.items()}
    sources = torch.randint(nodes, (edges,))
    edge_index = torch.stack([sources, (sources + torch.randint(1, nodes, (edges,))) % nodes])
    kinds = {"relation": torch.randint(5, (edges,)), "kind": torch.randint(1, 9, (nodes,))}
    return given | kinds | {"edge_index": edge_index, "pairs": torch.randint(nodes, (2, edges))}


def results(model, given):
    outputs = model(**given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    learned = [each for each in given.values() if each.requires_grad] + list(getattr(model, "parameters", tuple)())
    return outputs, torch.autograd.grad(sum(each.sin().sum() for each in outputs), learned, allow_unused=True)


def check(stock, given=None, model=None, whole=True):
    """Returns the log."""
    given, model = given or inputs(), fg.accelerate(copy.deepcopy(stock)) if model is None else model
    with fg.explain() as log:
        got = results(model, given)
    torch.testing.assert_close(got, results(stock, given))
    assert any(entry.fused for entry in log)
    assert not whole or [entry.reason for entry in log if not entry.fused] == []
    return log


def mean(x, edge_index, **_):
    return scatter(x[edge_index[0]] * x[edge_index[1]].tanh(), edge_index[1], 0, len(x), "mean")


class Stack(nn.Module):
    def __init__(self, call=lambda layer, *args: layer(*args)):
        super().__init__()
        self.layers = nn.ModuleList([models.Attention(WIDTH), models.MeanConvolution(WIDTH)]).double()
        self.call = call

    def forward(self, x, edge_index, **_):
        for layer in self.layers:
            x = self.call(layer, x, edge_index)
        return x

    def decode(self, x, pairs, **_):
        return (x[pairs[0]] * x[pairs[1]]).sum(-1)


@pytest.mark.parametrize("name", [name for name in models.PLAIN if name != "schnet-forces"])
def test_research_models_fuse_whole(name):
    check(models.PLAIN[name](WIDTH).double(), inputs(edges=1000 if name == "rotate" else EDGES))


def test_pygs_schnet_with_forces_fuses_its_filters():
    stock = models.PLAIN["schnet-forces"](16).double()
    with fg.backend("reference"):
        model, given = fg.accelerate(copy.deepcopy(stock)), inputs()
        with fg.explain() as log:
            got = results(model, given)
    torch.testing.assert_close(got, results(stock, given))
    assert sum(entry.op == "CFConv" and entry.backend == "reference" for entry in log) >= 3


GATHERS = [
    lambda x, i: x[i],
    lambda x, i: x[i, :],
    lambda x, i: x[i.int()],
    lambda x, i: x.index_select(0, i),
    lambda x, i: torch.index_select(x, dim=-2, index=i),
    lambda x, i: x.gather(0, i[:, None].expand(-1, WIDTH)),
    lambda x, i: x.gather(0, i[:, None].repeat(1, WIDTH)),
    lambda x, i: nn.functional.embedding(i, x),
]
SCATTERS = [
    lambda z, i, m: z.index_add_(0, i, m),
    lambda z, i, m: torch.index_add(z, 0, i, m, alpha=2),
    lambda z, i, m: (z + 1).index_add(0, i, m),
    lambda z, i, m: z.scatter_add_(0, i[:, None].expand_as(m), m),
    lambda z, i, m: z.scatter_reduce(0, i[:, None].expand_as(m), m, "amax", include_self=False),
    lambda z, i, m: z.index_reduce(0, i, m, "mean"),
    lambda z, i, m: z.index_put_((i,), m, accumulate=True),
    lambda z, i, m: scatter(m, i, 0, NODES, "min"),
    lambda z, i, m: scatter(m * softmax(m, i, num_nodes=NODES), i, 0, NODES),
]


def stored_per_edge(function, given):
    """The shapes of the floating tensors with a row per edge that are kept for the gradient."""
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append((t.shape, t.dtype)) or t, lambda t: t):
        function(**given)
    return [shape for shape, dtype in shapes if shape[:1] == (EDGES,) and dtype.is_floating_point]


@pytest.mark.parametrize(
    ("gather", "reduce"), [*((each, SCATTERS[0]) for each in GATHERS), *((GATHERS[0], each) for each in SCATTERS[1:])]
)
@pytest.mark.parametrize("end", [0, 1])
def test_every_spelling_stores_nothing_per_edge(gather, reduce, end):
    def layer(x, edge_index, **_):
        ends = edge_index.t().contiguous().unbind(1) if end else (edge_index[0, :], edge_index[1, :])
        return reduce(torch.zeros_like(x), ends[end], gather(x, ends[1 - end]) * gather(x, ends[end]).cos())

    check(layer, model=fg.accelerate(layer))
    assert stored_per_edge(layer, inputs())
    assert not stored_per_edge(fg.accelerate(layer), inputs())


@pytest.mark.parametrize("name", ["scatter_add", "scatter_mean", "scatter_softmax", "scatter_max", "scatter_min"])
def test_torch_scatter(name):
    function = getattr(pytest.importorskip("torch_scatter"), name)

    def layer(x, edge_index, **_):
        out = function(x[edge_index[0]] * x[edge_index[1]].cos(), edge_index[1], dim=0)
        return out[0] if isinstance(out, tuple) else out.sum(-1)

    check(layer, model=fg.accelerate(layer))


@pytest.mark.parametrize(
    "score",
    [
        lambda h, r, t: (h * r * t).sum(-1),
        lambda h, r, t: -(h + r - t).norm(p=1, dim=1),
        lambda h, r, t: torch.stack([h * r.cos() - t, h * r.sin()], dim=0).norm(dim=0).sum(1),
        lambda h, r, t: nn.functional.cosine_similarity(h + r, t),
    ],
)
def test_decoders(score):
    def decoder(x, vector, pairs, relation, **_):
        return score(x[pairs[0]], vector[:5, 0][relation], x[pairs[1]])

    check(decoder, model=fg.accelerate(decoder))
    assert not stored_per_edge(fg.accelerate(decoder), inputs())


@pytest.mark.parametrize("nodes", [3 * EDGES, 20 * EDGES])
def test_few_pairs_from_a_large_table(nodes):
    check(models.RotatE(WIDTH).double(), inputs(nodes))


@pytest.mark.parametrize("name", ["scatter_max", "scatter_min"])
def test_torch_scatter_gives_ties_to_the_first_edge(name):
    function = getattr(pytest.importorskip("torch_scatter"), name)

    def layer(x, state, edge_index, **_):
        tied = (x[edge_index[0]] - x[edge_index[0]].detach() + state.sign()).masked_fill(state > 1, torch.nan)
        return function(tied, edge_index[1], dim=0, dim_size=NODES + 2)

    given = inputs()
    given["state"] = given["state"].detach()
    check(layer, given, fg.accelerate(layer), whole=False)
    check(lambda **given: layer(**given)[0], given, fg.accelerate(lambda **given: layer(**given)[0]))


def test_a_leading_batch_axis():
    def layer(vector, state, edge_index, **_):
        fields = vector.transpose(0, 1).contiguous()
        moved = fields[:, edge_index[0]] - fields.index_select(-2, edge_index[1])
        moved *= state[:, 0].detach().unsqueeze(-1)
        return scatter(moved.tanh(), edge_index[1], dim=-2, dim_size=NODES).view(-1)

    assert [entry.op for entry in check(layer, model=fg.accelerate(layer))] == ["region", "region.backward"]


def test_a_table_that_numpy_writes_and_one_that_is_replaced():
    def layer(x, edge_index, change, **_):
        table = change(None, x.detach().clone())
        gathered = table[edge_index[0]]
        change(table, None)
        return torch.zeros_like(x).index_add_(0, edge_index[1], gathered * x[edge_index[1]])

    def by_numpy(table, new):
        return arrays[-1].fill(0) if new is None else arrays.append(new.numpy()) or new

    def by_set(table, new):
        return table.set_(table * 2) if new is None else new

    arrays, fused = [], fg.accelerate(layer)
    given = inputs(600, 2000)
    check(partial(layer, change=by_numpy), given, partial(fused, change=by_numpy))
    check(partial(layer, change=by_set), given, partial(fused, change=by_set))


def test_what_is_kept_before_an_exception_is_an_ordinary_tensor_with_its_attributes():
    def layer(x, edge_index, **_):
        kept.append(x[edge_index[0]] * 2)
        kept[0].tag = "mine"
        raise KeyError

    kept, given = [], inputs()
    with pytest.raises(KeyError):
        fg.accelerate(layer)(**given)
    assert (type(kept[0]), kept[0].tag) == (torch.Tensor, "mine")
    torch.testing.assert_close(kept[0], given["x"][given["edge_index"][0]] * 2)


def test_the_edges_go_without_a_collection():
    given, fused = inputs(), fg.accelerate(mean)
    fused(**given)
    gc.disable()
    try:
        fused(**given).sum().backward()
        edges = weakref.ref(given.pop("edge_index"))
        assert edges() is None
    finally:
        gc.enable()


def test_methods_beside_forward_fuse():
    stock = Stack()
    check(stock.decode, model=fg.accelerate(copy.deepcopy(stock)).decode)


def test_a_data_object_and_edge_work_before_propagate():
    class Conv(pyg.MessagePassing):
        def forward(self, data):
            row, col = data.edge_index
            basis = (data.pos[row] - data.pos[col]).norm(dim=-1, keepdim=True) * torch.arange(2 * WIDTH)
            return self.propagate(data.edge_index, x=data.x, basis=basis.sin())

        def message(self, x_j, basis):
            return x_j * basis[:, ::2] + basis[:, 1::2]

    def called(layer):
        return lambda x, pos, edge_index, **_: layer(Data(x, edge_index, pos=pos))

    check(called(Conv()), model=called(fg.accelerate(Conv())))
    assert not stored_per_edge(called(fg.accelerate(Conv())), inputs())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    stock = Stack(lambda layer, *args: checkpoint(layer, *args, use_reentrant=reentrant))
    model, given = fg.accelerate(copy.deepcopy(stock)), inputs()
    for _ in range(2):
        with fg.explain() as log:
            for each in (stock, model):
                each(**given).sin().sum().backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])
        assert [entry.fused for entry in log] == [True] * 6


def test_a_compiled_function_within_may_take_and_write_anything():
    def double(messages, table):
        table.mul_(2)
        return messages.sin()

    def layer(x, edge_index, inner, **_):
        x = x * 1
        waiting, given = x[edge_index[0]] * 3, (x[edge_index[1]] * 2).cos().sum(-1, keepdim=True)
        return scatter(inner(given, x) * waiting, edge_index[1], 0, NODES) + x

    inner, fused = torch.compile(double, backend="aot_eager"), fg.accelerate(layer)
    for _ in range(2):
        check(lambda **given: layer(**given, inner=double), None, lambda **given: fused(**given, inner=inner), False)
    assert torch._C._len_torch_function_stack() == 0


def test_copies_and_pickles_stay_fused_and_apart():
    stock = Stack(nn.Module.__call__)
    model, file = fg.accelerate(copy.deepcopy(stock)), io.BytesIO()
    del model.call
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        other.call = stock.call
        check(stock, model=other)
    assert type(model) is Stack
    assert list(model.state_dict()) == list(stock.state_dict())


def test_other_objects_of_the_class_and_restored_ones_are_stock():
    model = fg.accelerate(Stack())
    for other in (Stack(), fg.restore(model), fg.restore(fg.accelerate(mean))):
        with fg.explain() as log:
            other(**inputs())
        assert not log
    assert vars(model).keys() == vars(Stack()).keys()
    assert not model._forward_hooks


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, edge_index):
        return torch.zeros_like(x).index_add(0, edge_index[1], self.linear(x)[edge_index[0]])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "export",
    [
        lambda model, given: torch.jit.script(model),
        lambda model, given: torch.jit.trace(model, given),
        lambda model, given: torch.fx.symbolic_trace(model),
        lambda model, given: torch.export.export(model, given).module(),
        lambda model, given: torch.export.export(model, given, strict=True).module(),
    ],
)
def test_an_exported_model_is_plain_torch(export):
    stock, given = Scriptable(), (torch.randn(NODES, WIDTH), inputs()["edge_index"])
    exported, given = export(fg.accelerate(copy.deepcopy(stock)), given), (-given[0], given[1].flip(0))
    with fg.explain() as log:
        torch.testing.assert_close(exported(*given), stock(*given))
    assert not log


def test_transforms_get_stocks_code():
    given = inputs()
    found = [torch.func.jacrev(f)(given["x"], given["edge_index"]) for f in (mean, fg.accelerate(mean))]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("bad", [NODES, -NODES - 1])
def test_a_bad_index_raises_as_in_stock_and_leaves_nothing_behind(bad):
    given, fused = inputs(), fg.accelerate(mean)
    given["edge_index"][0, 7] = bad
    with pytest.raises(IndexError, match="out of bounds"):
        fused(**given)
    assert torch._C._len_torch_function_stack() == 0
    check(mean, model=fused)


def test_a_value_that_only_garbage_holds(monkeypatch):
    def layer(x, edge_index, **_):
        first = x[edge_index[0]].sin()
        garbage = [x[edge_index[1]].cos() * x[0], first.sum(-1) * x[edge_index[1], 0]]
        garbage.append(garbage)
        return torch.zeros_like(x).index_add_(0, edge_index[1], first.exp())

    choose_ends = storing.choose_ends
    monkeypatch.setattr(storing, "choose_ends", lambda *args: (gc.collect(1), choose_ends(*args))[1])
    gc.disable()
    try:
        check(layer, model=fg.accelerate(layer))
    finally:
        gc.enable()


def test_threads_share_a_model():
    stock = Stack()
    model, failures = fg.accelerate(copy.deepcopy(stock)), []

    def work(given):
        try:
            for _ in range(5):
                check(stock, given, model)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(inputs(edges=EDGES + i),)) for i in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert not failures


def test_a_model_with_no_graph_warns_once():
    class Dense(nn.Module):
        def forward(self, x):
            return x.sin()

    model = fg.accelerate(Dense())
    with pytest.warns(UserWarning, match="nothing in Dense was fused") as caught:
        model(torch.ones(3))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        model(torch.ones(3))
        fg.accelerate(Stack())(**inputs())


def test_a_tiny_graph_is_left_to_torch_unless_memory_is_preferred(monkeypatch):
    monkeypatch.undo()
    with fg.explain() as log:
        fg.accelerate(mean)(**inputs())
    assert [(entry.fused, entry.reason) for entry in log] == [(False, costs.too_few(EDGES))]
    check(mean, model=fg.accelerate(mean, prefer="memory"))
