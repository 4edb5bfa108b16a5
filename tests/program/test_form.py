import copy
import math
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from fusedgnn.codegen import prebuilt_sources
from fusedgnn.native import TARGETS
from fusedgnn.native.sources import digest
from fusedgnn.program import catalogue, derive
from fusedgnn.program.expr import Domain, const, operand, walk
from fusedgnn.program.form import parse
from fusedgnn.program.passes import split
from tests.random_programs import random_program


def test_equal_expressions_are_one_object():
    x = operand("x", Domain.SOURCE)
    assert x * 2 + 1 is operand("x", Domain.SOURCE) * 2.0 + 1
    assert const(math.nan) is const(math.nan)
    assert const(0.0) is not const(-0.0)


def test_a_long_chain_needs_no_recursion():
    value = operand("x", Domain.SOURCE)
    for _ in range(5000):
        value = value + value
    assert len(walk([value])) == 5001


@pytest.mark.parametrize("seed", range(10))
def test_text_holds_the_whole_program(seed):
    program = random_program(seed)
    program = derive.saving(program, tuple(value.op == "operand" for value in program.operands))
    assert parse(program.text) == pickle.loads(pickle.dumps(program)) == copy.deepcopy(program) == program
    assert program.digest != random_program(seed + 1).digest


def test_attention_walks_the_graph_once_forward_and_twice_backward():
    program = catalogue.attention("")
    wanted = tuple(value.attr != "scale" for value in program.operands)
    forward = derive.saving(program, wanted)
    backward, _ = derive.gradient(forward, wanted, (True,) + (False,) * forward.saved)
    assert [each.side for each in split(forward)] == [Domain.TARGET]
    assert [each.side for each in split(backward)] == [Domain.TARGET, Domain.SOURCE]
    stored = [out for whole in (forward, backward) for each in split(whole) for out in each.program.outputs]
    assert not any(value.domain is Domain.EDGE for value in stored)


def test_another_process_without_torch_generates_the_same_kernels():
    """Prebuilt kernels are found by their text, which must not depend on hashing or on addresses."""
    script = (
        "import sys; from fusedgnn import codegen, native; "
        "print(native.sources.digest(*codegen.prebuilt_sources(native.TARGETS['avx2'])), 'torch' in sys.modules)"
    )
    root = Path(__file__).parents[2]
    printed = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == [digest(*prebuilt_sources(TARGETS["avx2"])), "False"]
