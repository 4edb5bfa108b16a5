"""Tracers and compilers record a search as a call, so that it follows new positions."""

import io

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import fusedgnn as fg
from fusedgnn.sampling import knn, knn_graph, radius, radius_graph
from tests.sampling.test_searches import brute_force, needs_no_search

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Searches(nn.Module):
    def forward(self, x, batch, box):
        return (
            knn(x, -x, 3, batch, batch),
            knn_graph(x, 2, batch, cosine=True),
            radius(x, -x, 1.1, batch, batch, max_num_neighbors=4),
            radius_graph(x, 1.1, batch, flow="target_to_source"),
            radius_graph(x, 2.5, batch, box=box),
        )


class ComputedArguments(nn.Module):
    def forward(self, x, batch, box):
        index, shifts = radius_graph(x, x.std(), batch, box=box, return_shifts=True)
        return x[index[0]] + shifts.to(x.dtype) @ box - x[index[1]], knn_graph(x, x.shape[0] // 4)


def inputs(count):
    return torch.randn(count, 3), torch.randint(2, (count,)).sort().values, torch.diag(2 + torch.rand(3))


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model, example):
    points = {0: torch.export.Dim.AUTO}
    shapes = [points if each.shape[0] > 3 else None for each in example]
    return torch.export.export(model, example, dynamic_shapes=shapes).module()


RECORDERS = {
    "trace": lambda model, example: reloaded(torch.jit.trace(model, example)),
    "export": exported,
    "compile": lambda model, example: torch.compile(model, backend="aot_eager"),
    "fullgraph": lambda model, example: torch.compile(model, backend="aot_eager", fullgraph=True),
    "script": lambda model, example: reloaded(torch.jit.script(model)),
    "inductor": lambda model, example: torch.compile(model, fullgraph=True),
}
ANY_CODE = ("trace", "export", "compile", "fullgraph")


@pytest.fixture(autouse=True)
def _fresh(request, monkeypatch):
    if torch.__version__ < "2.10" and request.node.callspec.params.get("recorder") in ("fullgraph", "inductor"):
        monkeypatch.setattr("torch._dynamo.config.capture_dynamic_output_shape_ops", True)
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("model", "recorder"),
    [
        *((model, recorder) for model in (Searches, ComputedArguments) for recorder in ANY_CODE),
        (Searches, "script"),
        pytest.param(ComputedArguments, "inductor", marks=[pytest.mark.slow, pytest.mark.needs_inductor]),
    ],
)
def test_a_recorded_search_follows_its_inputs(model, recorder):
    recorded = RECORDERS[recorder](model(), inputs(20))
    for count in (20, 20, 33):
        x, batch, _ = given = inputs(count)
        found = recorded(*given)
        torch.testing.assert_close(found, model()(*given))
        if model is Searches:
            assert torch.equal(found[0], brute_force(x, -x, 3, None, batch, batch))


@pytest.mark.thinned
@needs_no_search
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("recorder", ANY_CODE)
def test_a_recorded_schnet_follows_its_atoms(recorder):
    model = fg.accelerate(pyg.SchNet(8, 8, 1, 5, cutoff=2.0)).eval()
    z = torch.randint(1, 9, (30,))
    recorded = RECORDERS[recorder](Energy(model), (z, 5 * torch.rand(30, 3)))
    for _ in range(2):
        pos = 5 * torch.rand(30, 3)
        torch.testing.assert_close(recorded(z, pos), Energy(model)(z, pos), atol=1e-4, rtol=1e-4)


class Energy(nn.Module):
    """SchNet without its readout, whose size depends on the values in `batch`."""

    def __init__(self, schnet):
        super().__init__()
        self.schnet = schnet

    def forward(self, z, pos):
        index, lengths = self.schnet.interaction_graph(pos, None)
        return self.schnet.interactions[0](
            self.schnet.embedding(z), index, lengths, self.schnet.distance_expansion(lengths)
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_names_the_search_that_it_lacks(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    with pytest.raises(RuntimeError, match="neighbour_search"):
        torch.onnx.export(Searches().eval(), inputs(20), str(tmp_path / "model.onnx"), dynamo=dynamo)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_forces_can_be_taken_by_a_transform(transform):
    def energy(x):
        source, target = knn_graph(x, 3)
        return (x[source] - x[target]).square().sum()

    x = torch.randn(9, 3, requires_grad=True)
    torch.testing.assert_close(transform(energy)(x), torch.autograd.grad(energy(x), x)[0])
