"""`fusedgnn.export`: the oracle is the stock model in float64, on other sizes and data than the example's."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_geometric import nn as pyg
from torch_geometric.utils import _scatter

import fusedgnn as fg
from fusedgnn.sampling import knn_graph

pytestmark = [pytest.mark.needs_c, pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*torch.jit")]

NODES, EDGES = Dim("nodes"), Dim("edges")
SHAPES = ({0: NODES}, {1: EDGES})
SIZES = [(50, 300), (8, 8), (3, 3), (1, 1), (5, 0)]


def inputs(nodes=13, edges=41, width=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(nodes)
    return torch.randn(nodes, width, generator=generator).to(dtype), torch.randint(
        nodes, (2, edges), generator=generator
    )


def check(exported, model, given, programs=1):
    expected = copy.deepcopy(model).double()(given[0].double(), *given[1:])
    with fg.explain() as log:
        results = exported(*given)
    assert len(log) >= programs
    assert all(entry.fused for entry in log)
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=1e-3, atol=1e-4)


def reloaded(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return fg.load_exported(folder / "model.pt2")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, edge_index):
        return self.function(x, edge_index)


def summed(x, edge_index):
    out = torch.zeros_like(x)
    out.index_add_(0, edge_index[1], x[edge_index[0]] * x[edge_index[1]])
    return out


def scatter(values: torch.Tensor, ids: torch.Tensor, like: torch.Tensor):
    shape = list(values.shape)
    shape[0] = (2 * like.size(0) + 1) // 2
    return values.new_zeros(shape).index_add(0, ids, values)


class Potential(nn.Module):
    def __init__(self, reports_weights=False):
        super().__init__()
        self.reports_weights = reports_weights
        self.embed, self.radial = nn.Linear(3, 32), nn.Linear(8, 32)
        self.readout = torch.jit.script(nn.Linear(32, 1))
        self.register_buffer("centres", torch.linspace(0, 3, 8))

    def forward(self, x, edge_index):
        if not torch.compiler.is_compiling():
            x.requires_grad_(True)
        sources, targets = edge_index
        lengths = (x[targets] - x[sources] + 0.1).norm(dim=-1, keepdim=True)
        weights = self.radial(torch.exp(-((lengths - self.centres) ** 2)))
        hidden = SCATTER(self.embed(x)[sources] * weights, targets, x).tanh().flip(1)
        energy = self.readout(hidden).sum() + (hidden[:, :20] * hidden[:, 4:24] * hidden[:, 12:]).sum()
        slopes = torch.autograd.grad(energy, [x, weights] if self.reports_weights else [x])
        if self.reports_weights:
            return weights, *slopes
        return {"energy": energy, "forces": -slopes[0], "stress": None}


SCATTER = torch.jit.script(scatter)


@pytest.fixture(scope="module")
def gat():
    torch.manual_seed(0)
    return pyg.GAT(8, 32, 2, 7, heads=4).eval()


@pytest.fixture(scope="module")
def potential(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Potential(), tmp_path_factory.mktemp("export") / "potential.pt2"
    torch.export.save(fg.export(model, inputs(width=3), dynamic_shapes=SHAPES, carry_kernels=True), path)
    return model, path


def test_gat_serves_other_sizes_and_layouts_and_the_model_is_left_alone(gat, tmp_path):
    program = fg.export(gat, inputs(), dynamic_shapes={"x": {0: NODES}, "edge_index": {1: EDGES}})
    assert program.state_dict.keys() == gat.state_dict().keys()
    assert type(gat.convs[0]) is pyg.GATConv
    assert all(each.requires_grad for each in gat.parameters())
    exported = reloaded(program, tmp_path)
    for size in SIZES:
        check(exported, gat, inputs(*size), programs=2)
    check(exported, gat, [each.t().contiguous().t() for each in inputs(20, 70)])
    with pytest.raises(IndexError, match="has 4 source nodes"):
        exported(inputs(4)[0], torch.tensor([[0, 9], [1, 1]]))
    with pytest.raises(RuntimeError, match="has no gradient"):
        exported.requires_grad_()(*inputs())


def test_forces_and_scripts(potential):
    model, path = potential
    exported = fg.load_exported(path)
    for size in SIZES:
        check(exported, model, inputs(*size, width=3), programs=2)
    with torch.inference_mode():
        assert exported(*inputs(width=3))["forces"].shape == (13, 3)


@pytest.mark.slow
def test_a_value_that_kernels_compute_past_can_still_be_returned_and_derived():
    model = Potential(reports_weights=True)
    check(fg.export(model, inputs(width=3), dynamic_shapes=SHAPES).module(), model, inputs(30, 90, width=3))


ELSEWHERE = """
import os, sys, torch, fusedgnn as fg
given, expected = torch.load(sys.argv[2])
for trusts, target in [(False, ""), (True, "portable"), (True, "")]:
    os.environ["FUSEDGNN_TARGET"] = target
    with fg.explain() as log:
        results = fg.load_exported(sys.argv[1], trust_kernels=trusts)(*given)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
    print(*{entry.tier for entry in log})
"""


def run_without_a_compiler(model, path, folder):
    given = inputs(70, 500, width=3)
    torch.save((given, {name: x if x is None else x.detach() for name, x in model(*given).items()}), folder / "case.pt")
    environment = os.environ | {"CC": "missing", "FUSEDGNN_CACHE": str(folder / "cache")}
    command = [sys.executable, "-c", ELSEWHERE, path, folder / "case.pt"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=Path(fg.__file__).parents[1])
    assert not done.returncode, done.stderr
    return done.stdout.split()


def test_carried_kernels_run_only_if_trusted_and_on_their_instruction_set(potential, tmp_path):
    assert run_without_a_compiler(*potential, tmp_path) == ["None", "None", "carried"]


@pytest.mark.slow
@pytest.mark.needs_inductor
def test_aotinductor(potential, tmp_path):
    model, path = potential
    package = str(tmp_path / "package.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.load(path), package_path=package)
    assert run_without_a_compiler(model, package, tmp_path) == ["None", "None", "carried"]
    with pytest.raises(RuntimeError):
        fg.load_exported(package)(*inputs(width=4))


@pytest.mark.parametrize(
    "function",
    [
        summed,
        pytest.param(
            lambda x, edge_index: pyg.global_mean_pool(summed(x, edge_index), torch.arange(x.shape[0]) // 5),
            marks=pytest.mark.skipif(torch.__version__ < "2.9", reason="torch cannot broadcast such a size"),
        ),
        lambda x, edge_index: summed(x, knn_graph(x, 3)) + edge_index.sum(),
        lambda x, edge_index: fg.propagate(fg.Graph.from_edge_index(edge_index, x.shape[0]), lambda x_j: x_j, x=x),
    ],
    ids=["in place", "pooling", "search", "propagate"],
)
def test_plain_code(function):
    exported = fg.export(model := Function(function), inputs(), dynamic_shapes=SHAPES).module()
    for size in SIZES[:3]:
        check(exported, model, inputs(*size))
    assert "int" not in vars(_scatter)


class Coupled(nn.Module):
    def __init__(self, writes=None):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("table", torch.randn(4, 4, 8) * (torch.rand(4, 4, 8) < 0.2))
        self.writes = writes

    def forward(self, x, edge_index):
        if self.writes == "first":
            self.table[0].mul_(2)
        x = summed(x, edge_index).cumsum(1).view(-1, 16, 4)
        out = torch.einsum("ncik,nci->nck", torch.einsum("ijk,ncj->ncik", self.table * 2, x), x)
        out = torch.cat([out.reshape(x.shape[0], -1), x[:, 0]], 1).cumsum(0)
        if self.writes == "last":
            self.table[0].mul_(2)
        return out


@pytest.mark.slow
def test_sparse_tables_are_compiled_in_unless_they_change():
    example = inputs(width=64)
    check(fg.export(Coupled(), example, dynamic_shapes=SHAPES).module(), Coupled(), inputs(30, 20, 64), programs=2)
    exported, model = fg.export(Coupled("first"), example, dynamic_shapes=SHAPES).module(), Coupled("first")
    for _ in range(2):
        torch.testing.assert_close(exported(*example), model(*example), rtol=1e-3, atol=1e-2)
    with pytest.raises(ValueError, match="changes table"):
        fg.export(Coupled("last"), example, dynamic_shapes=SHAPES)


def test_a_branch_on_a_size_is_refused_or_checked():
    model = Function(lambda x, edge_index: summed(x, edge_index) * (2 if x.shape[0] > 20 else 1))
    with pytest.raises(Exception, match="nodes"):
        fg.export(model, inputs(), dynamic_shapes=SHAPES)
    exported = fg.export(model, inputs(), dynamic_shapes=({0: Dim.AUTO}, {1: Dim.AUTO})).module()
    check(exported, model, inputs(20, 50))
    with pytest.raises((AssertionError, RuntimeError), match="20"):
        exported(*inputs(21, 50))


class Recurrent(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.state = in_place, nn.Buffer(torch.ones(8))

    def forward(self, x, edge_index):
        messages = x[edge_index[0]] * x[edge_index[1]] * self.state
        if self.in_place:
            self.state[:4].add_(1)
        else:
            self.state = self.state + 1
        return torch.zeros_like(x).index_add(0, edge_index[1], messages)


def test_state_is_kept_or_refused():
    exported, model = fg.export(Recurrent(True), inputs()).module(), Recurrent(True)
    for _ in range(2):
        torch.testing.assert_close(exported(*inputs()), model(*inputs()))
    with pytest.raises(ValueError, match="reads state and then replaces it"):
        fg.export(Recurrent(False), inputs())


def unseen(x, edge_index):
    x = x + 1
    x.data = x * 3
    return summed(x, edge_index)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, edge_index: x if int(edge_index.max()) > 5 else -x, r"test_export.py:\d+ depends on a tensor's"),
        (unseen, "differs on the example"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        fg.export(Function(function), inputs())


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_plain_export_needs_no_fusedgnn(gat, strict):
    program = torch.export.export(fg.accelerate(copy.deepcopy(gat)), inputs(), strict=strict)
    assert not [node for node in program.graph.nodes if "fusedgnn" in str(node.target)]
    torch.testing.assert_close(program.module()(*inputs()), gat(*inputs()))
