import copy
import gc
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import fusedgnn as fg

X = torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
EDGES = torch.randint(9, (2, 40), generator=torch.Generator().manual_seed(0))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused, self.traced = pyg.SAGEConv(6, 6), pyg.EdgeConv(nn.Linear(12, 3), aggr="sum")

    def forward(self, x, edge_index):
        return self.traced(self.fused(x, edge_index).relu(), edge_index)


def test_weights_go_with_the_model_without_a_collection():
    fg.accelerate(Mixed())(X, EDGES).sum().backward()  # importing and compiling leave garbage of their own
    model = fg.accelerate(Mixed())
    gc.disable()
    try:
        with fg.explain() as log:
            model(X, EDGES).sum().backward()
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert [weight() for weight in weights] == [None] * 5
    finally:
        gc.enable()
    assert [entry.fused for entry in log] == [True] * 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_gives_stocks_result(dynamo, tmp_path):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    stock, results = Mixed().eval(), []
    for model in (stock, fg.accelerate(copy.deepcopy(stock))):
        path = str(tmp_path / f"{len(results)}.onnx")
        torch.onnx.export(model, (X, EDGES), path, input_names=["x", "edges"], dynamo=dynamo, opset_version=18)
        other = {"x": -X.numpy(), "edges": EDGES.flip(0).numpy()}
        results.append(torch.from_numpy(evaluator(path).run(None, other)[0]))
    torch.testing.assert_close(results[1], results[0])
    torch.testing.assert_close(results[1], stock(-X, EDGES.flip(0)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", ["fused", "traced", "all"])
def test_torchscript_compiles_the_model_as_written_and_leaves_it_fused(part):
    model = Mixed()
    expected = model(X, EDGES)
    fg.accelerate(getattr(model, part, model))
    scripted = torch.jit.script(model)
    with fg.explain() as log:
        torch.testing.assert_close(scripted(X, EDGES), expected)
        assert not log
        torch.testing.assert_close(model(X, EDGES), expected)
    assert part != "all" or [entry.fused for entry in log] == [True] * 2
    assert [each.data_ptr() for each in scripted.parameters()] == [each.data_ptr() for each in model.parameters()]
