"""Products of torch.sparse matrices, and work by type."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.capture.twice import EDGES, NODES, WIDTH, graph, random, same, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
small = pytest.mark.usefixtures("thresholds_off")
TYPES = 20


def coo(index, values=None, rows=NODES, columns=NODES):
    values = random(index.shape[1]).detach() if values is None else values
    return torch.sparse_coo_tensor(index, values, (rows, columns))


def csr(index, values):
    pattern = coo(index).to_sparse_csr()
    offsets, columns = pattern.crow_indices(), pattern.col_indices()
    return torch.sparse_csr_tensor(offsets, columns, values[: len(columns)], pattern.shape)


def reasons(log):
    return "".join(entry.reason for entry in log)


MATRICES = {
    "uncoalesced": coo,
    "coalesced": lambda *parts: coo(*parts).coalesce(),
    "transposed": lambda *parts: coo(*parts).t(),
    "csr": csr,
}
PRODUCTS = {
    "spmm": torch.spmm,
    "sparse.mm": torch.sparse.mm,
    "matmul": torch.matmul,
    "operator": lambda a, x: a @ x,
    "method": lambda a, x: a.mm(x),
    "vector": lambda a, x: a @ x[:, 0],
    "addmm": lambda a, x: torch.addmm(x[0], a, x, beta=0.5, alpha=2),
    "sparse.addmm": lambda a, x: torch.sparse.addmm(x, a, x),
}


@small
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("matrix", MATRICES)
def test_products(matrix, product, learns):
    def experiment(convert):
        (x, index), values = graph(), random(EDGES).requires_grad_(learns)
        out = convert(lambda: PRODUCTS[product](MATRICES[matrix](index, values), x).mul_(2))()
        return out.stride(), with_gradients(out, x, values)

    assert not reasons(same(experiment))


@small
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("trains", [False, True])
def test_reductions_with_ties_and_empty_rows(reduce, trains):
    def experiment(convert):
        (x, index), values = graph(), torch.ones(EDGES, dtype=torch.float64, requires_grad=True)
        with torch.set_grad_enabled(trains):
            out = convert(lambda: torch.sparse.mm(csr(index // 2, values), x.clamp(max=0.1), reduce=reduce))()
        return with_gradients(out, x, values) if trains else out

    has_ties = trains and reduce in ("amax", "amin")
    assert ("tied" in reasons(same(experiment, fuses=not has_ties))) == has_ties


@small
@pytest.mark.parametrize("product", ["spmm", "sparse.mm"])
@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("way", ["leaf", "kept", "hook", "hook on the way"])
def test_the_gradient_of_the_matrix_has_the_layout_of_stock(way, matrix, product):
    def experiment(convert):
        (x, index), values, seen = graph(), random(EDGES), []

        def model():
            first = MATRICES[matrix](index, values)
            first = first.detach().requires_grad_() if way == "leaf" else first
            out = PRODUCTS[product](first.t().t() if way == "hook on the way" else first, x)
            if way.startswith("hook"):
                first.register_hook(seen.append)
                return out, values
            return out, first

        out, wanted = convert(model)()
        return torch.autograd.grad(out.sin().sum(), (wanted, x)), seen

    if (way, matrix) != ("hook on the way", "csr"):
        same(experiment)


@small
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("product", ["spmm", "sparse.mm"])
def test_second_derivatives(product, learns):
    def experiment(convert):
        x, index = graph()
        out = convert(lambda: PRODUCTS[product](coo(index, x[index[0], 0] if learns else None), x))()
        (force,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return with_gradients(force, x)

    same(experiment)


@small
@pytest.mark.parametrize("product", ["operator", "addmm"])
def test_autocast(product):
    def experiment(convert):  # small integers, which no order of summing rounds
        index = graph()[1]
        x, values = torch.randint(2, (NODES, WIDTH)).float().requires_grad_(), torch.ones(EDGES)
        with torch.autocast("cpu"):
            out = convert(lambda: PRODUCTS[product](coo(index, values), x))()
        return out, torch.autograd.grad(out.sum(), x)

    same(experiment)


@small
def test_a_matrix_that_is_written_between_calls():
    def experiment(convert):
        x, index = graph()
        matrix, model = coo(index).coalesce(), convert(lambda matrix: matrix @ x)
        first = model(matrix)
        matrix.indices().numpy()[1, 0] = NODES - 1 - matrix.indices()[1, 0]
        matrix.values().numpy()[1] = 5
        return first, model(matrix)

    same(experiment)


@small
@pytest.mark.parametrize(
    ("product", "reason"), [(lambda a, x: x.t() @ a, "write x @ A as"), (lambda a, x: a.long() @ x.long(), "int64")]
)
def test_what_is_left_to_torch_is_explained(product, reason):
    def experiment(convert):
        x, index = graph()
        return convert(lambda: product(coo(index), x))()

    (entry,) = same(experiment, fuses=False)
    assert reason in entry.reason
    assert entry.file == __file__


@small
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_message_and_aggregate(aggr):
    class Layer(pyg.GraphConv):
        def message_and_aggregate(self, edge_index, x, edge_weight):
            return torch.sparse.mm(edge_index, x[0].tanh(), aggr)

    def experiment(convert):
        (x, index), layer = graph(), convert(Layer(WIDTH, WIDTH).double())
        return with_gradients(layer(x, coo(index).to_sparse_csr()), x, layer)

    assert not reasons(same(experiment))


class Typed(nn.Module):
    def __init__(self, work, nodes=NODES, width=WIDTH):
        super().__init__()
        self.work, self.x, self.index = work, nn.Parameter(random(nodes, width)), torch.randint(nodes, (2, EDGES))
        self.types, self.weight = torch.randint(TYPES - 1, (EDGES,)), nn.Parameter(random(TYPES, width, width))
        self.mix, self.linear = nn.Parameter(random(TYPES, 3)), nn.Linear(width, width).double()

    def stacked(self, by_node=False):
        rows = self.index[0] * TYPES + self.types if by_node else self.types * NODES + self.index[0]
        out = torch.spmm(coo(torch.stack([rows, self.index[1]]), rows=TYPES * NODES), self.x)
        return out.view(NODES, TYPES, -1) if by_node else out.view(TYPES, NODES, -1)

    def products(self):
        for kind in range(TYPES):
            yield coo(self.index[:, self.types == kind], None, len(self.x), len(self.x)) @ self.x, self.weight[kind]

    def forward(self):
        return self.work(self)


def typed(work, **sizes):
    def experiment(convert):
        model = convert(Typed(work, **sizes))
        out = model()
        return out.stride(), with_gradients(out, model)

    return same(experiment)


def on_few_rows(work, **sizes):
    """The log, and how many times rows were split by type."""
    with torch.profiler.profile() as profile:
        log = typed(work, **sizes)
    return log, sum(event.name == "aten::split_with_sizes" for event in profile.events())


def looped(model):
    out = 0
    for rows, weight in model.products():
        out = out + rows @ weight
    return out


def by_tensordot(model):
    mixed = torch.tensordot(model.stacked(), model.mix, ([0], [0]))
    return torch.tensordot(model.weight[:3], mixed, ([0, 1], [2, 1])).permute(1, 0)


CONTRACTIONS = {
    "full": lambda m: torch.einsum("rio,rni->no", m.weight, m.stacked()),
    "bases": lambda m: torch.einsum("rb,bio,rni->no", m.mix, m.weight[:3], m.stacked()),
    "blocks": lambda m: torch.einsum(
        "rbio,rnbi->nbo", m.weight.view(TYPES, 2, 4, 8), m.stacked().view(TYPES, -1, 2, 4)
    ),
    "diagonal": lambda m: torch.einsum("rni,ri->in", [m.stacked(), m.weight[:, 0]]),
    "by node": lambda m: torch.einsum("nri,rio->no", m.stacked(True), m.weight),
    "bmm": lambda m: torch.bmm(m.stacked(True).transpose(0, 1), m.weight).sum(0),
    "types kept": lambda m: m.stacked() @ m.weight,
    "sum, then linear": lambda m: m.linear(m.stacked().sum(dim=0)).relu(),
    "tensordot": by_tensordot,
}


@small
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_stacked_types_stay_compact(name):
    log, splits = on_few_rows(CONTRACTIONS[name])
    assert not reasons(log)
    assert ([entry.op for entry in log].count("spmm"), splits) == (2, 1)


@small
def test_a_loop_over_types():
    assert on_few_rows(looped)[1] > TYPES // 2  # a few have too many edges, and the last has none


def test_few_entries_in_a_large_matrix():
    assert on_few_rows(looped, nodes=1 << 14, width=64)[1] == TYPES - 1


@small
@pytest.mark.parametrize("use", ["gradient", "write", "weight", "not finite"])
def test_a_compact_product_that_is_not_left_alone(use):
    def experiment(convert):
        kept = []

        def work(model):
            rows, weight = model.stacked(), model.weight * 1
            if use == "not finite":
                weight[-1, 0, 0] = torch.inf
            out = torch.einsum("rni,rio->no", rows, weight)
            if use == "gradient":
                kept.append(rows)
            elif use != "not finite":
                (rows if use == "write" else weight).detach().zero_()
            del rows
            return out.nan_to_num(7)

        out = convert(Typed(work))()
        return out, kept, kept and torch.autograd.grad(out.sin().sum(), kept)

    log = same(experiment)
    assert {"gradient": "is kept", "not finite": "not finite"}.get(use, "") in reasons(log)


def accumulated(model):
    out = torch.zeros_like(model.x)
    for kind in range(3):
        sources, targets = model.index[:, model.types % 3 == kind]
        out.index_add_(0, targets, model.x[sources] @ model.weight[kind])
    return out


def written_back(model):
    gathered = model.x[model.index[0]]
    messages = gathered.new_empty(EDGES, WIDTH)
    for kind in range(3):
        mask = model.types % 3 == kind
        messages[mask] = functional.linear(gathered[mask], model.weight[kind])
    return torch.zeros_like(model.x).index_add_(0, model.index[1], messages * model.x[model.index[1]])


@small
@pytest.mark.parametrize("work", [accumulated, written_back])
def test_masked_edges(work):
    typed(work)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def without_gradients(rows):
    with torch.no_grad():
        total = rows.sum(0)
    return rows.sum(0) * total


def through_a_view(rows):
    rows.transpose(0, 1)[0] += 1
    return rows.sum(0)


USES = {
    "returned": lambda rows: rows,
    "a permuted view": lambda rows: rows.permute(2, 0, 1),
    "flattened": lambda rows: rows.transpose(0, 1).reshape(NODES, -1),
    "with itself": lambda rows: torch.einsum("rni,rni->n", rows, rows),
    "a function": lambda rows: Doubled.apply(rows.sum(0)),
    "a checkpoint": lambda rows: checkpoint(torch.sin, rows.sum(0), use_reentrant=False),
    "gathered": lambda rows: rows.sum(0)[torch.arange(EDGES) % NODES].sin() * 2,
    "without gradients": without_gradients,
    "through a view": through_a_view,
}


@small
@pytest.mark.parametrize("use", USES)
def test_other_uses_of_a_compact_product(use):
    typed(lambda model: USES[use](model.stacked()))


@small
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("rows", [NODES, 20 * NODES])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_layouts_and_modes(layout, rows, mode):
    def experiment(convert):
        (x, index), weight = graph(), random(WIDTH, 3)
        with mode():
            matrix = getattr(coo(index, rows=rows), f"to_sparse_{layout}")()
            out = convert(lambda: matrix @ x @ weight)()
        return with_gradients(out, x, weight) if out.requires_grad else out

    assert not reasons(same(experiment))
