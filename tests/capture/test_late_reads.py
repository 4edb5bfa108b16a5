"""A value that is read late is the value that the code meant, and the code's own tensors stay as they are."""

import ctypes
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fusedgnn as fg
from tests.capture.twice import EDGES, NODES, WIDTH, graph, random, same, summed, with_gradients

pytestmark = pytest.mark.usefixtures("thresholds_off")

halve = torch.jit.CompilationUnit("def halve(x: Tensor):\n  x.zero_()\n").halve
WRITERS = {
    "torch": lambda tensor: tensor.detach().zero_,
    "data": lambda tensor: tensor.data.zero_,
    "numpy": lambda tensor: partial(tensor.detach().numpy().fill, 0),
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()).zero_,
    "script": lambda tensor: lambda: halve(tensor.data),
    "pointer": lambda tensor: partial(ctypes.memset, tensor.data_ptr(), 0, tensor.nbytes),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("written", ["table", "operand", "ids", "stored"])
def test_a_write_after_use_is_not_seen(writer, written):
    def experiment(convert):
        (x, edge_index), extra = graph(), random(EDGES, WIDTH)
        table, operand, sources = x * 1, extra * 1, edge_index[0].clone()
        write = WRITERS[writer]({"table": table, "operand": operand, "ids": sources}.get(written, operand))

        def layer(table, targets):
            first = table[sources].detach() + table[targets] + operand
            second = first + 1
            if written == "stored":
                WRITERS[writer](first)()
            else:
                write()
            return summed(second.tanh() * table[targets] * table[sources].detach(), targets)

        return with_gradients(convert(layer)(table, edge_index[1]), x, extra)

    same(experiment)


def test_inference_tensors_are_read_when_they_are_used():
    def layer(x, edge_index):
        before = x[edge_index[0]]
        x += 1
        return summed(before * x[edge_index[0]], edge_index[1])

    same(torch.inference_mode()(lambda convert: convert(layer)(*graph())))


def test_a_list_of_arguments_may_be_changed_after_the_call():
    def layer(x, edge_index):
        parts = [x[edge_index[0]], x[edge_index[1]]]
        joined = torch.cat(parts, 1)
        parts.reverse()
        return summed(joined.tanh(), edge_index[1])

    same(lambda convert: convert(layer)(*graph()))


def test_zeros_that_native_code_has_filled_are_not_taken_for_zeros():
    def layer(x, edge_index):
        out = torch.zeros(NODES, WIDTH, dtype=x.dtype)
        ctypes.memmove(torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(out)).data_ptr(), x.data_ptr(), 64)
        return out.index_add_(0, edge_index[1], x[edge_index[0]].tanh())

    same(lambda convert: convert(layer)(*graph()), fuses=False)


def test_stored_edge_state_may_be_updated_in_place():
    def experiment(convert):
        def layer(x, edge_index):
            state = x[edge_index[0]] + x[edge_index[1]]
            squares = summed(state * 2 + x[edge_index[0]].sin(), edge_index[1]).cumsum(0)
            state += squares[edge_index[0]]
            return state

        x, edge_index = graph()
        return with_gradients(convert(layer)(x, edge_index), x)

    same(experiment)


def test_inputs_keep_their_memory_and_can_grow():
    x, weight, edge_index = torch.randn(5000, 16), torch.ones(16, requires_grad=True), torch.randint(NODES, (2, 9000))
    view = np.from_dlpack(x)
    with fg.explain() as log:
        out = fg.accelerate(lambda x, i: summed((x[i[0]] * weight).tanh(), i[1]))(x, edge_index)
    x.add_(1)
    assert [entry.fused for entry in log] == [True]
    assert view.ctypes.data == x.data_ptr()
    del view
    assert x.resize_(9000, 16).fill_(1).sum() == 9000 * 16
    out.sum().backward()


@pytest.mark.parametrize("make", [torch.Tensor.share_memory_, lambda tensor: tensor])
def test_a_scatter_onto_the_callers_tensor_goes_into_its_memory(make):
    (x, edge_index), out = graph(), make(torch.ones(NODES, WIDTH, dtype=torch.float64))
    address = out.data_ptr()
    fg.accelerate(lambda x, i: out.zero_().index_add_(0, i[1], x[i[0]].tanh()))(x.detach(), edge_index)
    assert out.data_ptr() == address
    torch.testing.assert_close(out, summed(x[edge_index[0]].tanh(), edge_index[1]))


def test_running_statistics_that_numpy_reads_are_updated_at_once():
    def experiment(convert):
        norm = nn.BatchNorm1d(WIDTH).double()
        array, seen = norm.running_mean.numpy(), []

        def layer(x, edge_index):
            messages = norm(x[edge_index[0]] * x[edge_index[1]])
            seen.append(array.copy())
            return summed(messages * x[edge_index[0]], edge_index[1])

        return convert(layer)(*graph()), seen

    same(experiment)
