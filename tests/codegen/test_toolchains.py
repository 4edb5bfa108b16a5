"""Generated kernels as stand-alone executables: on emulated targets, and under the sanitizers."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cpu.launch import Launch, new_output
from fusedgnn.backends.cpu.passes import typed_passes
from fusedgnn.codegen.c import kernel_source
from fusedgnn.native import TARGETS
from fusedgnn.program import catalogue
from tests.random_programs import Case, assert_agree, fused, random_graph, using
from tests.slow import slow_except
from tests.toolchains import TOOLCHAINS

MAIN = Path(__file__).with_name("main.c")


def raw(array):
    return array.reshape(-1).view(torch.uint8).numpy().tobytes() if torch.is_tensor(array) else array.tobytes()


def int64(values):
    return np.array(list(values), np.int64)


class Executables:
    """A back end that builds each pass with a toolchain, and pipes its call through the executable."""

    name = "executables"
    differentiable = False

    def __init__(self, toolchain, folder, specialised):
        self.toolchain, self.folder, self.specialised = toolchain, folder, specialised
        self.sources = []

    def run(self, job, operands):
        slots = dict(enumerate(operands))
        dtypes = tuple(None if operand is None else operand.dtype for operand in operands)
        for step in typed_passes(job, dtypes, TARGETS[self.toolchain.target]):
            launch = Launch(step, job.structure, [slots[slot] for slot in step.reads])
            slots.update(zip(step.writes, self._call(self._build(step), launch), strict=True))
        return [slots[len(operands) + i].to(dtype) for i, dtype in enumerate(job.dtypes)]

    def _build(self, step):
        variant = step.variant(2, step.extents if self.specialised else None, True)
        source = self.folder / "kernel.c"
        self.sources.append(kernel_source(step.program, step.side, variant))
        source.write_text(self.sources[-1])
        defines = {"KERNEL_FILE": f'"{source}"'}
        if "sanitized" in self.toolchain.name:
            defines["WITH_SANITIZERS"] = 1
        # Optimising emulated or instrumented vectors takes many seconds for each kernel.
        slow = "simde" in self.toolchain.name or "sanitized" in self.toolchain.name
        flags = ["-Wno-unknown-pragmas", "-O0" if slow else "-O2"]
        return self.toolchain.build([MAIN], defines, self.folder / "kernel", flags)

    def _call(self, executable, launch):
        step, layout, struct = launch.step, launch.layout, launch.layout.struct[0]
        inputs = [tensor.detach().contiguous() for tensor in launch.inputs]
        slots = dict(zip(step.reads, inputs, strict=True))
        # With no gaps to keep, a value that the kernel fails to write stays NaN.
        outputs = [new_output(step, buffer, launch.structure, slots) for buffer in step.outputs]
        outputs = outputs if launch.structure.loops else [tensor.fill_(torch.nan) for tensor in outputs]
        arrays = [
            int64([24, 64]),
            layout.offsets,
            layout.neighbours,
            *(int64([]) if ids is None else ids for ids in (layout.edge_ids, layout.row_ids)),
            int64(struct.chunks[0 : struct.num_chunks + 1]),
            int64(struct.hubs[0 : struct.num_hubs]),
            int64(struct.hub_segments[0 : struct.num_hubs + 1]),
            int64(Launch(step, launch.structure, inputs).strides(outputs)),
            int64(step.extents),
            *inputs,
            *outputs,
        ]
        after = self.toolchain.run(executable, stdin=b"".join(raw(int64([a.nbytes])) + raw(a) for a in arrays))
        untouched = b"".join(map(raw, inputs))
        assert after.startswith(untouched)
        written = torch.frombuffer(bytearray(after), dtype=torch.uint8)[len(untouched) :]
        for tensor, part in zip(outputs, written.split([tensor.nbytes for tensor in outputs]), strict=True):
            tensor.view(-1).view(torch.uint8).copy_(part)
        return outputs


# Each case, its tolerance, and whether its extents are compiled in.
CASES = {
    "max": (lambda: catalogue_case(catalogue.spmm("max", True), torch.bfloat16, {2: 35}), 3e-2, True),
    "attention": (lambda: catalogue_case(catalogue.attention(""), torch.float32, {1: 3, 2: 5, 3: 19}), 1e-4, False),
    "random": (lambda: Case.random(RANDOM_SEED, hubs=True), 1e-8, False),
}
RANDOM_SEED = 7
CHOSEN = [
    *(toolchain for toolchain in TOOLCHAINS if toolchain.name in ("qemu-neon", "simde-avx512", "gcc-avx512")),
    *(toolchain.sanitized() for toolchain in TOOLCHAINS if toolchain.name in ("gcc-portable", "clang-avx2")),
]


def catalogue_case(program, dtype, extents):
    return Case(program, random_graph(1, hubs=True), 1, dtype, extents)


@cache
def expected(name):
    case = CASES[name][0]()
    with fg.backend("reference"):
        reference = case.derivatives(1, torch.float64 if name != "max" else None)
    with pytest.MonkeyPatch.context() as patch, fused():
        patch.setenv("FUSEDGNN_TARGET", "portable")
        return reference, case.derivatives(1)


@pytest.mark.parametrize("name", slow_except(CASES, "attention"))
@pytest.mark.parametrize("toolchain", CHOSEN, ids=str)
def test_value_and_gradients(toolchain, name, tmp_path):
    toolchain.require()
    make, tolerance, specialised = CASES[name]
    with using(Executables(toolchain, tmp_path, specialised)):
        actual = make().derivatives(1)
    for other in expected(name):
        assert_agree(actual, other, tolerance)


@pytest.mark.thinned
@pytest.mark.parametrize("toolchain", CHOSEN, ids=str)
def test_products_on_edges(toolchain, tmp_path):
    toolchain.require()
    graph = random_graph(1)
    source, target = graph.edge_index
    x, weight = torch.randn(13, 21, dtype=torch.float64), torch.randn(21, 83, dtype=torch.float64) / 4

    def derivatives(function, *tensors):
        out = function(*(each.requires_grad_() for each in tensors))
        return [each.double() for each in (out, *torch.autograd.grad(out.sum(), tensors))]

    def on_kernels(x, weight):
        return fg.propagate(graph, lambda x_j, e: ((x_j * e) @ weight).tanh(), x=x, e=scale.float())

    def in_torch(x, weight):
        return x.new_zeros(11, 83).index_add(0, target, ((x[source] * scale) @ weight).tanh())

    scale, backend = torch.rand(len(source), 1, dtype=torch.float64), Executables(toolchain, tmp_path, True)
    with using(backend):
        actual = derivatives(on_kernels, x.float(), weight.float())
    torch.testing.assert_close(actual, derivatives(in_torch, x, weight), rtol=1e-4, atol=1e-3)
    assert "fg_multiply" in backend.sources[0]
    assert any("fg_add_outer" in each for each in backend.sources)


@pytest.mark.parametrize("toolchain", CHOSEN, ids=str)
@pytest.mark.parametrize("bits", slow_except([32, 64], 32))
def test_sparse_features(toolchain, bits, tmp_path):
    toolchain.require()
    source, flags = MAIN.with_name("sparse_features.c"), ["-Wno-unknown-pragmas", "-O0"]
    assert toolchain.run(toolchain.build([source], {"FG_REAL_BITS": bits}, tmp_path / "kernel", flags)) == b"0"
