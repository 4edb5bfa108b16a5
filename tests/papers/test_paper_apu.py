import numpy as np
import pytest

from fusedgnn.backends.selection import by_key
from fusedgnn.papers import apu
from fusedgnn.papers.apu import sweeps
from fusedgnn.papers.apu.alone import generated
from fusedgnn.papers.apu.devices import Modelled
from fusedgnn.papers.gpu_model import Gpu
from fusedgnn.papers.study import Setup, Verdict

pytestmark = pytest.mark.needs_c


@pytest.mark.slow
def test_the_study(tmp_path):
    study = apu.run(Setup(tmp_path, ["erdos-renyi:nodes=200,edges=1000"], quick=True))
    assert "modelled, not measured" in study.basis
    assert len(study.findings) == 22
    assert all(each.cause for each in study.findings if each.verdict is Verdict.UNTESTABLE)
    on_the_fit = [each for each in study.findings if "slowdown" in each.cause]
    assert len(on_the_fit) == 5
    assert {each.verdict for each in on_the_fit} <= {Verdict.CALIBRATED, Verdict.MISFIT}
    assert "| erdos-renyi:nodes=200,edges=1000 |" in study.markdown()
    assert {path.name for path in tmp_path.iterdir()} == {"apu-devices.png", "apu-levels.png", "apu-hybrid.png"}


def test_the_sweeps_charge_each_edge_to_one_device():
    subject = generated("RMAT", 1024, 16, 1)
    edges = subject.work.num_edges
    pair = [Modelled(str(rate), lambda d, rate=rate: rate * float(d.sum()), subject.degrees) for rate in (3, 1)]
    split, share, seconds = sweeps.split_times(subject, pair)
    np.testing.assert_allclose(split @ [1 / 3, 1], edges)
    assert (np.diff(split[:, 1]) >= 0).all()
    assert (share, seconds) == pytest.approx((0.75, 0.75 * edges), rel=0.08)

    times, own = sweeps.switch_times(subject, pair)
    levels = [(level.sum(), level.sum() + len(level)) for level in subject.levels]
    assert times == [sum(n * (1 if work >= limit else 3) for n, work in levels) for limit in sweeps.THRESHOLDS]
    assert own == pytest.approx(times[0], rel=0.05)


def test_the_sweeps_take_real_back_ends():
    subject, pair = generated("ER", 256, 8, 1), [by_key("cpu")] * 2
    assert (sweeps.split_times(subject, pair)[0] > 0).all()
    assert min(sweeps.switch_times(subject, pair)[0]) > 0


def test_each_bound_of_a_modelled_gpu():
    gpu, even = Gpu(memory_gbps=64.0, link_gbps=1.0, step_ns=10.0, launch_us=1.0), np.full(6400, 8)
    assert gpu.seconds(even, 6400) == pytest.approx(1e-6 + 6400 * (8 * 64 + 8) / 64e9)
    assert gpu.seconds(even, 6400, lanes=8) == pytest.approx(1e-6 + 6400 * (64 + 8) / 64e9)
    assert gpu.seconds(even, 6400, zero_copy=True, copies=2) == pytest.approx(1e-6 + 2 * 6400 * (8 * 64 + 8) / 1e9)
    assert gpu.seconds(np.array([1, 5000]), 6400) == pytest.approx(1e-6 + 5000 * 10e-9)
    narrow = gpu.replace(units=1, resident=1, step_ns=1000.0)
    assert narrow.seconds(even, 6400) == pytest.approx(1e-6 + 100 * 8 * 1e-6)
