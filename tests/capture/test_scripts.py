"""TorchScript and fx: their graphs are followed, and mean what they mean to torch."""

import copy
import gc
import io
import pickle
import weakref
from typing import NamedTuple

import pytest
import torch
import torch_geometric.nn as pyg
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg

NODES, EDGES, WIDTH = 30, 200, 8
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("thresholds_off")]


def inputs(edges=EDGES):
    generator = torch.Generator().manual_seed(edges)
    x = torch.randn(NODES, WIDTH, dtype=torch.float64, generator=generator)
    sources, steps = torch.randint(1, NODES, (2, edges), generator=generator)
    return x.requires_grad_(), torch.stack([sources, (sources + steps) % NODES])


def results(model, edges=EDGES):
    torch.manual_seed(0)
    x, edge_index = inputs(edges)
    out = model(x, edge_index)
    learned = [x, *getattr(model, "parameters", tuple)()]
    gradients = torch.autograd.grad(out.sin().sum(), learned, allow_unused=True)
    return out, out.stride(), gradients, torch.rand(3), list(getattr(model, "buffers", tuple)())


def check(stock, model=None, calls=1):
    """Returns the reasons for what was not fused."""
    if model is None:
        model = fg.accelerate(copy.deepcopy(stock) if isinstance(stock, nn.Module) else stock)
    for edges in range(EDGES, EDGES + calls):
        with fg.explain() as log:
            got = results(model, edges)
        torch.testing.assert_close(got, results(stock, edges))
        assert any(entry.fused for entry in log)
    return [entry.reason for entry in log if not entry.fused]


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def total(values: Tensor, ids: Tensor, rows: int, dim: int = 0) -> Tensor:
    shape = list(values.shape)
    shape[dim] = rows
    return torch.zeros(shape, dtype=values.dtype, device=values.device).index_add(dim, ids, values)


def average(values: Tensor, ids: Tensor, rows: int | None = None) -> Tensor:
    index = ids
    for _ in range(1, values.dim()):
        index = index.unsqueeze(-1)
    size = list(values.size())
    size[0] = int(ids.max()) + 1 if rows is None else rows
    out = values.new_zeros(size)
    out.scatter_add_(0, index.expand(values.size()), values)
    return out.true_divide_(torch.bincount(ids, minlength=size[0]).clamp(min=1)[:, None])


def softplus(values: Tensor, shift: float = 0.5) -> Tensor:
    return functional.softplus(values) - shift


@pytest.mark.parametrize("scatter", [total, average])
@pytest.mark.parametrize("rows", [NODES, torch.tensor(NODES)])
def test_scripted_helpers_join_the_region_around_them(scatter, rows):
    scatter, activation = torch.jit.script(scatter), torch.jit.script(softplus)
    assert not check(lambda x, index: scatter(activation(x[index[0]] - x[index[1]], shift=1), index[1], rows=rows))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.SiLU(), nn.LayerNorm(WIDTH), nn.Dropout(0.25))
        self.kinds, self.norm = nn.Embedding(3, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x, edge_index):
        source, target = edge_index[0], edge_index[1, :]
        difference = x[source] - x.index_select(0, target)
        message = self.message(torch.cat([x[target], difference], dim=-1)) + self.kinds(source % 3)
        message *= difference[:, :3].norm(p=2, dim=-1, keepdim=True).cos().to(x.dtype)
        first, second = message.split(message.size(1) // 2, dim=1)
        return self.norm(total(torch.cat([functional.leaky_relu(second, 0.1), 1 - first], 1), target, x.size(0)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()]).double()

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = x + layer(x, edge_index)
        return x


FORMS = {
    "scripted": torch.jit.script,
    "loaded": lambda model: reloaded(torch.jit.script(model)),
    "traced": lambda model: torch.jit.trace(model, inputs(), check_trace=False),
    "traced and loaded": lambda model: reloaded(torch.jit.trace(model, inputs(), check_trace=False)),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model.eval())),
}


@pytest.mark.thinned
@pytest.mark.parametrize("form", FORMS)
def test_a_whole_model_fuses_also_once_torch_has_optimised_it(form):
    assert not check(FORMS[form](Model()), calls=4)


@pytest.mark.parametrize("form", FORMS)
def test_an_accelerated_script_is_saved_copied_and_restored(form):
    stock = FORMS[form](Model().eval())
    model = copy.deepcopy(stock)
    before, code = [set(vars(each)) for each in model.modules()], model.code
    fg.accelerate(model)
    check(stock, copy.deepcopy(model))
    assert model.code == code
    saved = reloaded(model)
    with fg.explain() as log:
        for plain in (saved, fg.restore(model)):
            torch.testing.assert_close(results(plain)[0], results(stock)[0])
    assert not log
    assert all(set(vars(each)) <= {*names, "forward"} for each, names in zip(model.modules(), before, strict=True))
    assert isinstance(model.forward, torch.ScriptMethod)


def is_freed_at_once(convert):
    model = convert(torch.jit.script(Model()))
    model(*inputs())
    weight = weakref.ref(next(model.parameters()).untyped_storage())
    gc.disable()
    try:
        del model
        return weight() is None
    finally:
        gc.enable()


def test_an_accelerated_script_is_freed_at_once():
    if not is_freed_at_once(lambda model: model):
        pytest.skip("this torch leaves a script to the garbage collector")
    assert is_freed_at_once(fg.accelerate)


def test_scripted_parts_of_a_model_fuse_and_are_scripted_again():
    stock = Model()
    stock.layers[0], stock.layers[1].message = (
        torch.jit.script(stock.layers[0]),
        torch.jit.script(stock.layers[1].message),
    )
    model = fg.accelerate(copy.deepcopy(stock))
    assert not check(stock, model)
    torch.testing.assert_close(results(torch.jit.script(model))[0], results(stock)[0])


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GraphConv", "TransformerConv", "ResGatedGraphConv"])
def test_pygs_scripted_layers_fuse(name):
    stock = Model()
    stock.layers = nn.ModuleList([getattr(pyg, name)(WIDTH, WIDTH).double()])
    check(torch.jit.script(stock))


class Forces(nn.Module):
    steps: int

    def __init__(self):
        super().__init__()
        self.layer, self.steps, self.widths = Layer().double(), 0, [1, 2]
        self.register_buffer("last", torch.zeros(NODES, WIDTH).double())

    def forward(self, x, edge_index):
        self.steps += 1
        energy = self.layer(x, edge_index)[:, : self.widths[1]].sin().sum()
        force = torch.autograd.grad([energy], [x], create_graph=True)[0]
        assert force is not None
        self.last = total(x[edge_index[0]].detach().exp(), edge_index[1], len(x))
        return force * self.steps

    @torch.jit.export
    def decode(self, x: Tensor, pairs: Tensor) -> Tensor:
        return (x[pairs[0]] * x[pairs[1]]).sum(-1)


def test_forces_attributes_and_exported_methods():
    stock = reloaded(torch.jit.script(Forces()))
    model = fg.accelerate(copy.deepcopy(stock))
    check(stock, model, calls=2)
    check(stock.decode, model.decode)
    assert model.steps == 2


def iterated(x: Tensor, edge_index: Tensor) -> Tensor:
    state, outs, named = x[edge_index[0]] * 1, [x], {"x": x}
    while len(outs) < 10:
        if len(outs) == 4:
            break
        outs.append(total(state.tanh(), edge_index[1], x.size(0)))
        if len(outs) % 2:
            continue
        state += outs[-1][edge_index[0]]
        named[str(len(outs))] = outs[-1]
    a, b = outs[1], outs[2]
    for i in range(5, 0, -2):
        a, b = b, a / i
    a[:, 1:3] = 0.5
    for key, value in named.items():
        a = a + value * len(key)
    return a + torch.stack(outs[1:]).sum(0)


def test_loops_branches_containers_and_writes():
    assert check(torch.jit.script(iterated)) == check(iterated)


def numbers(values: Tensor, ids: Tensor, sizes: list[int], big: int, scale: float):
    sizes.append(big * big)
    torch.rand(5)
    facts = sizes, scale, 1 / (scale - scale), round(2.5), 2**-1, values.dtype, values.shape, -7 // 2, -7 % 2
    return total(values.exp(), ids, 30), facts


def test_numbers_and_lists_keep_torchscripts_rules():
    script, seen = torch.jit.script(numbers), []

    def model(x, index):
        out, facts = script(x[index[0]], index[1], sizes := [1], (1 << 40) + 1, 2)
        seen.append(repr((sizes, facts)))
        return out

    check(model)
    assert seen[0] == seen[1]


def guarded(values: Tensor, case: int) -> Tensor:
    if case == 0:
        raise ValueError("a width of {}".format(values.size(1)))  # noqa: UP032
    return [values][case - 1].select(1, 99)


@pytest.mark.parametrize("case", [0, 1, 2, "wrong"])
def test_errors_keep_their_types(case):
    script = torch.jit.script(guarded)

    def model(x, index):
        return script(x[index[0]], case)

    with pytest.raises((RuntimeError, torch.jit.Error)) as expected:
        model(*inputs())
    with pytest.raises(expected.type, match="a width of 8" if case == 0 else None):
        fg.accelerate(model)(*inputs())


@torch.jit.ignore
def in_python(values: Tensor) -> Tensor:
    return values.tanh()


def calls_back(values: Tensor):
    return (in_python(values),)


def without_gradients(values: Tensor):
    with torch.no_grad():
        scale = values.tanh()
    return (values * scale,)


class Named(NamedTuple):
    first: Tensor


def named(values: Tensor):
    return Named(values.tanh())


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = [0]

    def forward(self, values):
        self.seen.append(1)
        return (values.tanh(),)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (calls_back, "into Python"),
        (without_gradients, "no_grad"),
        (named, "named tuple"),
        (Remembers(), "list or dict"),
    ],
)
def test_what_cannot_be_followed_runs_as_it_is_and_says_why(code, reason):
    script, types = torch.jit.script(code), set()

    def model(x, index):
        result = script(x[index[0]] * x[index[1]] + x[index[0]].sin())
        types.add(type(result).__name__)
        return total(result[0] * x[index[0]], index[1], NODES)

    assert reason in " ".join(check(model))
    assert len(types) == 1
    assert len(getattr(script, "seen", "abc")) == 3


def test_a_script_in_a_checkpoint_or_under_autocast_is_left_alone():
    script = torch.jit.script(Layer())

    def model(x, index):
        x = checkpoint(script, x.float(), index, use_reentrant=True)
        with torch.autocast("cpu"):
            return script(x, index)

    with fg.explain() as log, torch.no_grad():
        torch.manual_seed(0)
        got = fg.accelerate(model)(*inputs())
        torch.manual_seed(0)
        torch.testing.assert_close(got, model(*inputs()))
    assert "autocast" in " ".join(entry.reason for entry in log)


def test_a_small_graph_is_left_to_torchscript(monkeypatch):
    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", False)
    model = fg.accelerate(torch.jit.script(Model()))
    for edges in (EDGES, 1 << 14):
        with fg.explain() as log:
            model(*inputs(edges))
        assert any(entry.fused for entry in log) == bool(log) == (edges > EDGES)


def test_parts_of_a_stored_operand_get_one_gradient():
    weights = torch.randn(EDGES, 4 * WIDTH, dtype=torch.float64)

    def model(x, index):
        first, second, third, _ = ((weights * x.sum()).sin() * x.repeat(1, 4)[index[0]]).chunk(4, 1)
        return total(first * second + third, index[1], NODES)

    assert not check(model)


class Symbolic(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH).double()

    def forward(self, x, edge_index):
        return torch.zeros_like(x).index_add(0, edge_index[1], self.linear(x[edge_index[0]] * x[edge_index[1]]).tanh())


@pytest.mark.parametrize("copied", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_an_fx_module_its_copies_and_its_edits_fuse(copied):
    stock = fx.symbolic_trace(Symbolic())
    model = copy.deepcopy(copied(fg.accelerate(copy.deepcopy(stock))))
    assert not check(stock, model)
    for each in (stock, model):
        next(node for node in each.graph.nodes if node.target == "tanh").target = "sigmoid"
        each.recompile()
    assert not check(stock, model)
    torch.testing.assert_close(results(torch.jit.script(model)), results(stock))
    fg.restore(model)
    assert vars(model).keys() == vars(stock).keys()
    added = vars(type(model)).keys() - vars(type(stock)).keys()
    assert all(name.startswith(("__slotnames", "__annotat")) for name in added)  # which Python caches there
