"""Whole training runs, which only a real GPU can do."""

import pytest
import torch

import fusedgnn as fg
from fusedgnn.streaming import offload
from fusedgnn.training import train

pytestmark = pytest.mark.skipif("config.getoption('kernels') != 'gpu'", reason="needs a GPU")


def losses(report):
    return report["runs"][0]["losses"]


@pytest.mark.parametrize("options", [{}, {"model": "gatv2"}, {"task": "link"}, {"memory_budget": "64MiB"}])
def test_a_gpu_follows_plain_torch_and_hands_over_its_checkpoint(options, tmp_path):
    data, path = fg.load("demo"), tmp_path / "run.pt"
    report = train(data, device="cuda", dropout=0.0, epochs=2, checkpoint=path, **options)
    assert (report["backend"], report["fused"]) == ("cuda", True)
    resumed = train(data, checkpoint=path, resume=True, epochs=3, backend="reference")
    expected = train(data, dropout=0.0, epochs=3, backend="reference", **options)
    assert losses(resumed) == pytest.approx(losses(expected), rel=5e-3)


def test_activations_wait_in_pinned_memory():
    model = torch.nn.Sequential(*[part for _ in range(16) for part in (torch.nn.Linear(256, 256), torch.nn.Tanh())])
    model, x = model.cuda(), torch.randn(1 << 15, 256, device="cuda")

    def step():
        torch.cuda.reset_peak_memory_stats()
        return torch.autograd.grad(model(x).square().sum(), [*model.parameters()]), torch.cuda.max_memory_allocated()

    expected, whole = step()
    with offload(model, 2 * x.nbytes):
        actual, peak = step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert peak < 0.75 * whole
