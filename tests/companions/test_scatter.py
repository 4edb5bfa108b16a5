"""The stand-in for torch-scatter, against a loop over the groups in float64."""

import pytest
import torch

import fusedgnn as fg
from fusedgnn.companions import scatter as ours

GROUPS = 7  # of which the first and the last are empty
OF_A_GROUP = {
    "sum": lambda rows: rows.sum(0),
    "mul": lambda rows: rows.prod(0),
    "mean": lambda rows: rows.mean(0),
    "min": lambda rows: rows.min(0).values,
    "max": lambda rows: rows.max(0).values,
    "logsumexp": lambda rows: rows.logsumexp(0),
    "std": lambda rows: rows.std(0),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def looped(name, src, index):
    if name.endswith("softmax"):
        parts = [getattr(src[index == group], name)(0) for group in range(GROUPS)]
        return torch.cat(parts)[index.argsort(stable=True).argsort()]
    empty = src.new_full(src.shape[1:], name == "mul")
    return torch.stack([OF_A_GROUP[name](src[index == i]) if i in index else empty for i in range(GROUPS)])


def values(result):
    return result[0] if isinstance(result, tuple) else result


def assert_same(found, expected, leaf):
    gradients = [torch.autograd.grad(each.sin().sum(), leaf, retain_graph=True) for each in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", [*OF_A_GROUP, "softmax", "log_softmax"])
def test_scatters_along_any_dimension_and_in_torchscript(name):
    src, index = torch.randn(40, 2, 3).double().requires_grad_(), torch.randint(1, GROUPS - 1, (40,))
    function, expected = getattr(ours, f"scatter_{name}"), looped(name, src, index)
    assert_same(values(torch.jit.script(function)(src, index, 0, dim_size=GROUPS)), expected, src)
    for ids in (index, index.view(1, -1), index.view(1, -1, 1).repeat(2, 1, 3)):
        found = values(function(src.transpose(0, 1), ids, -2, dim_size=GROUPS))
        assert_same(found.transpose(0, 1), expected, src)


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max"])
def test_segments(name):
    src, index = torch.randn(45, 3).double().requires_grad_(), torch.randint(1, GROUPS - 1, (40,)).sort().values
    indptr = 2 + torch.searchsorted(index, torch.arange(GROUPS + 1))  # which leaves out rows at both ends
    expected = looped(name, src[2:42], index)
    assert_same(values(getattr(ours, f"segment_{name}_coo")(src[2:42], index, dim_size=GROUPS)), expected, src)
    assert_same(values(torch.jit.script(getattr(ours, f"segment_{name}_csr"))(src, indptr)), expected, src)
    assert_same(ours.segment_csr(src.t(), indptr[None], reduce=name).t(), expected, src)
    assert_same(torch.jit.script(ours.gather_csr)(expected, indptr - 2), expected[index], src)
    assert_same(ours.gather_coo(expected.t(), index[None]).t(), expected[index], src)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_keeps_no_size():
    def calls(src, index, indptr):
        scattered = [ours.scatter(src, index, 0, None, size, name) for size in (None, src.shape[0]) for name in names]
        return *scattered, ours.gather_csr(ours.segment_csr(src, indptr, reduce="max"), indptr)

    def inputs(count):
        return torch.randn(2 * count, 3), torch.arange(2 * count) // 2, torch.arange(count + 1) * 2

    names = ("mean", "max")
    torch.testing.assert_close(torch.jit.trace(calls, inputs(5))(*(given := inputs(3))), calls(*given))


def test_the_first_extreme_wins_and_must_beat_what_out_holds():
    src, index = torch.tensor([1, 3, 3, torch.nan, -2], requires_grad=True), torch.tensor([0, 0, 0, 1, 2])
    found, places = ours.scatter_max(src, index, dim_size=4)
    assert (found.tolist(), places.tolist()) == ([3, 0, -2, 0], [1, 5, 4, 5])
    assert torch.autograd.grad(found.sum(), src)[0].tolist() == [0, 1, 0, 0, 1]
    found, places = ours.scatter_min(src, index, out=(out := torch.tensor([1.0, 7, 0])))
    assert found is out
    assert (out.tolist(), places.tolist()) == ([1, 7, -2], [5, 5, 4])


def test_integers_stay_exact():
    src, index = torch.tensor([2**60 + 1, 2**60, -3, -4]), torch.tensor([0, 0, 1, 1])
    assert ours.scatter_max(src, index)[0].tolist() == [2**60 + 1, -3]
    assert ours.scatter_mean(src, index).tolist() == [2**60, -4]
    assert ours.segment_mean_csr(src, torch.tensor([0, 2, 4])).tolist() == [2**60, -3]


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max", "softmax", "log_softmax", "logsumexp", "std", "csr"])
def test_they_fuse(name, monkeypatch):
    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", True)
    x = torch.randn(GROUPS, 4).double().requires_grad_()
    sources, targets = torch.randint(GROUPS, (60,)), torch.randint(1, GROUPS - 1, (60,)).sort().values
    indptr = torch.searchsorted(targets, torch.arange(GROUPS + 1))

    def layer(x, scatter):
        out = scatter(x[sources] * x[targets].cos())
        return ours.scatter_sum(out * x[sources], targets, 0, dim_size=GROUPS) if "softmax" in name else out

    def scatter(messages):
        if name == "csr":
            return ours.segment_csr(messages, indptr)
        return values(getattr(ours, f"scatter_{name}")(messages, targets, 0, dim_size=GROUPS))

    with fg.explain() as log:
        found = fg.accelerate(layer)(x, scatter)
    assert log
    assert [entry.reason for entry in log if not entry.fused] == []
    assert_same(found, layer(x, lambda messages: looped(name.replace("csr", "sum"), messages, targets)), x)
