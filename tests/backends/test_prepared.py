import re

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends import selection
from fusedgnn.backends.cpu import CpuBackend
from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.reference import interpret
from fusedgnn.native import runtime
from fusedgnn.ops import run
from fusedgnn.program import catalogue

pytestmark = pytest.mark.needs_c


def problem(nodes, edges, width=5):
    index = torch.randint(nodes, (2, edges), generator=torch.Generator().manual_seed(edges))
    x = torch.randn(nodes, width, requires_grad=True)
    matrix = torch.zeros(nodes, nodes, dtype=torch.float64).index_put_(
        tuple(index.flip(0)), torch.ones(()).double(), True
    )
    return fg.Graph.from_edge_index(index, nodes), x, matrix / matrix.sum(1, keepdim=True).clamp(min=1)


def check_mean(graph, x, matrix, cotangent=torch.randn_like):
    with fg.explain() as log:
        out = fg.spmm(graph, x, reduce="mean")
        (gradient,) = torch.autograd.grad(out, x, grad := cotangent(out))
    torch.testing.assert_close([out, gradient], [(matrix @ x.double()).float(), (matrix.T @ grad.double()).float()])
    return log


def test_a_new_graph_of_a_known_kind_crosses_to_c_once_for_each_program(monkeypatch):
    check_mean(*problem(40, 200))
    crossings, cross = [], runtime().fg_run_passes
    for op in [
        op for plain, _ in run._operators.values() for forward in plain._forwards.values() for op in operators(forward)
    ]:
        if executable := op._executables.get("cpu"):
            monkeypatch.setattr(executable, "run", lambda *a: crossings.append(a[1]) or cross(*a), raising=False)
    monkeypatch.setattr(Launch, "__init__", None)
    assert all(entry.fused for entry in check_mean(*problem(43, 210)))
    assert crossings == [1, 2]  # passes


def operators(forward):
    return [forward.operator, *(each.operator for each in forward._backwards.values())]


def test_one_executable_serves_any_strides():
    graph, x, matrix = problem(40, 200, 12)
    views = [x[:, :6], x[:, ::2], x[:, :6].contiguous(), x[:1, :6].expand(40, 6), torch.cat([x, x], 1)[:, 3:9]]
    for view in views * 2:
        for cotangent in (torch.randn_like, lambda out: torch.ones(()).expand_as(out)):
            check_mean(graph, view, matrix, cotangent)


def test_a_known_call_still_refuses_wrong_shapes():
    graph, x, _ = problem(40, 200)
    fg.spmm(graph, x)
    with pytest.raises(ValueError, match="39 rows"):
        fg.spmm(graph, x[1:])


class OnlyRuns:
    name, differentiable, jobs = "old", False, 0

    def run(self, job, operands):
        self.jobs += 1
        return interpret(job, operands, "it is old")

    def prepare(self):
        raise AssertionError("this one means something else")


class Subclass(CpuBackend):
    jobs = 0

    def run(self, job, operands):
        self.jobs += 1
        return super().run(job, operands)


@pytest.mark.parametrize("kind", [OnlyRuns, Subclass])
def test_a_back_end_that_only_has_run_gets_every_job(kind, monkeypatch):
    monkeypatch.setitem(selection._FACTORIES, "old", kind)
    with fg.backend("old") as backend:
        for _ in range(2):
            check_mean(*problem(40, 200))
    assert backend.jobs == 4


@pytest.mark.parametrize("rows", [50, 5000])
@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda x: x.data.zero_(), lambda x: x.numpy().fill(0), "shared"])
def test_a_refilled_input_keeps_its_gradient(rows, write):
    x, index = torch.randn(rows, 64), torch.randint(rows, (2, 300))
    weight, array = torch.ones(300, requires_grad=True), x.numpy() if write == "shared" else None
    expected = x[index[0]].sum(1)
    out = fg.spmm(fg.Graph.from_edge_index(index, rows), x, weight)
    array.fill(0) if write == "shared" else write(x)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), weight)[0], expected)
    assert not x.any()


@pytest.mark.parametrize("private", [(), ("x",)])
def test_an_operand_is_kept_as_a_copy_unless_it_is_private(private):
    x, graph = torch.randn(5000, 64), fg.Graph.from_edge_index(torch.randint(5000, (2, 300)), 5000)
    tensors = {"x": x, "weight": torch.ones(300, requires_grad=True)}
    (out,) = run.run(run.signature(catalogue.spmm, "sum", True), graph, tensors, private=private)
    (saved,) = [each for each in out.grad_fn.saved_tensors if each is not None]
    assert torch.equal(saved, x)
    assert (saved.data_ptr() == x.data_ptr()) == bool(private)


def test_the_dump_has_each_form(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDGNN_DUMP", str(tmp_path / "dump"))
    graph, x, _ = problem(40, 200, 23)
    lin = torch.nn.Linear(46, 23)
    with torch.no_grad():
        fg.propagate(graph, lambda x_i, x_j: lin(torch.cat([x_i, x_j], 1)).erf() * x_j.cos(), "min", x=x)
    written = {path.suffix: path.read_text() for path in (tmp_path / "dump").iterdir()}
    assert re.search(r"as recorded.*cat\(.*split_product_over_concatenation", written[".tape"], re.DOTALL)
    assert "reduce('min'" in written[".program"]
    assert "for each target" in written[".passes"]
    assert "erf(" in written[".c"] or "cos(" in written[".c"]
