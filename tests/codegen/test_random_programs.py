"""Random programs as kernels, against the float64 reference under torch's own autograd.

FUSEDGNN_SEEDS=100:500 tries other seeds; CC picks the compiler.
"""

import os
import random
from dataclasses import replace

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cpu.schedule import Schedule
from fusedgnn.native import supported_targets
from tests.random_programs import Case, assert_agree, fused, scheduled
from tests.slow import slow

SEEDS = range(*map(int, os.environ.get("FUSEDGNN_SEEDS", "0:20").split(":")))
QUICK = (3, 4, 7, 9, 10, 15)  # 9 has second derivatives, and 10 tangents


@pytest.mark.parametrize("seed", [seed if seed in QUICK else slow(seed) for seed in SEEDS])
def test_random_program(seed, monkeypatch):
    rng = random.Random(seed)
    target = rng.choice(supported_targets())
    schedule = Schedule(
        tile=rng.choice([1, 2, 8]),
        specialised=rng.random() < 0.5,
        block=rng.choice([1, 7, 64, 2048]),
        panel=rng.choice([0, 0, 4, 16]),
        stream=rng.random() < 0.5,
        ordered=rng.random() < 0.5,
    )
    monkeypatch.setenv("FUSEDGNN_TARGET", target.name)
    # Second derivatives are many times larger than their programs.
    order, depth = (2, 2) if seed % 4 == 1 else (1, 3)
    case = Case.random(seed, depth, hubs=rng.random() < 0.3, dtype=torch.float64)

    def results():
        return case.derivatives(order) + ([case.tangents()] if seed % 4 == 2 else [])

    with fg.backend("reference"):
        expected = results()
    with scheduled(schedule), fused() as log:
        actual = results()
    assert_agree(actual, expected)
    assert {entry.target for entry in log} == {target.name}
    schedule = replace(schedule, block=33, panel=0, stream=False, ordered=not schedule.ordered)
    with scheduled(schedule):
        assert_agree(results(), actual, tolerance=0)
