"""Neither the thread count nor the schedule changes a bit of a result."""

from functools import cache

import pytest
import torch

from fusedgnn.backends.cpu.schedule import Schedule
from fusedgnn.program import catalogue, expr
from fusedgnn.program import functions as fn
from fusedgnn.program.catalogue import EDGE, SOURCE, TARGET, WIDTH
from tests.oracles import random_graph
from tests.random_programs import Case, fused, scheduled
from tests.slow import slow_except


def with_table():
    table = expr.lookup(expr.operand("table", expr.Domain.TABLE, WIDTH), expr.integer("kind", EDGE))
    message = expr.operand("x", SOURCE, WIDTH) * table - expr.operand("y", TARGET, WIDTH)
    return catalogue.program("table", fn.aggregate("mean", fn.relu(message)))


PROGRAMS = {
    "gcn": (lambda: catalogue.spmm("sum", True, True, True), {2: 48}),
    "sum": (lambda: catalogue.spmm("sum", False), {2: 80}),
    "max": (lambda: catalogue.spmm("max", True), {2: 47}),
    "attention": (lambda: catalogue.attention(""), {1: 3, 2: 10, 3: 16}),
    "table": (with_table, {2: 21}),
}
SCHEDULES = [
    *(Schedule(block=block) for block in (1, 7, 33, 2047, 2048)),
    *(Schedule(prefetch=prefetch) for prefetch in (0, 64)),
    *(Schedule(panel=panel, stream=stream) for panel in (0, 5, 16, 32, 1000) for stream in (False, True)),
    Schedule(ordered=True),
    Schedule(ordered=True, panel=16, stream=True, block=5),
    Schedule(tile=1),
    Schedule(specialised=True, tile=2, prefetch=0),
    Schedule(specialised=True, tile=16, stream=True),
]


def bits(name, schedule, threads):
    build, extents = PROGRAMS[name]
    case = Case(build(), random_graph(700, 500, edges=9000, hubs=True), 0, torch.float32, extents)
    # The cotangent must not depend on the thread count either, as torch's sums do.
    inputs = [tensor.requires_grad_() for tensor in case.floats.values()]
    before = torch.get_num_threads()
    with scheduled(schedule), fused():
        torch.set_num_threads(threads)
        try:
            (out,) = case(*inputs)
            results = [out.detach(), *torch.autograd.grad(out, inputs, out.detach())]
        finally:
            torch.set_num_threads(before)
    return [tensor.view(torch.int32) for tensor in results]


@cache
def plain_bits(name):
    return bits(name, Schedule(), 1)


@pytest.mark.parametrize("name", PROGRAMS)
def test_thread_counts(name):
    for threads in (2, 3, 7):
        torch.testing.assert_close(bits(name, Schedule(), threads), plain_bits(name), rtol=0, atol=0)


@pytest.mark.parametrize("name", slow_except(PROGRAMS, "gcn", "table"))
def test_schedules(name):
    for schedule in SCHEDULES:
        assert all(map(torch.equal, bits(name, schedule, 2), plain_bits(name))), schedule
