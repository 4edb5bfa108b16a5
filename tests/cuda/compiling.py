"""Compile the kernels of a run for a GPU that is not there, by the route that a real launch takes."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from fusedgnn.backends.cuda import runtime
from fusedgnn.graph import cache as cache_of_graphs


class Compiled(NamedTuple):
    registers: int
    spilled: int  # bytes
    ptx: str


@cache
def _resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    return Compiled(registers, runtime.spilled(stack, binary.asm["ptx"]), binary.asm["ptx"])


@contextmanager
def compiling(architecture, shared_memory=160 << 10):
    """The cuda back end takes CPU tensors, and compiles each kernel in place of running it."""
    found = {}
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def launch(kernel, grid, arguments, device, warps):
        binary = kernel.warmup(*arguments, grid=grid, num_warps=warps, **runtime.OPTIONS)
        if binary.hash not in found:
            found[binary.hash] = _resources(binary)

    def loaded(binary):
        return runtime.Resources(_resources(binary).spilled, binary.metadata.shared <= shared_memory)

    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)),
        mock.patch.object(runtime, "check_device"),
        mock.patch.object(runtime, "check_launcher"),
        mock.patch.dict("fusedgnn.backends.cuda.launch._fitted", clear=True),
        mock.patch.dict("fusedgnn.backends.cuda.executable._refused", clear=True),
        mock.patch.multiple(
            runtime,
            launch=launch,
            _loaded=loaded,
            target_name=lambda _: f"sm_{architecture}",
            device_name=lambda _: "absent",
        ),
    ):
        cache_of_graphs.clear()  # which hold the calls that were bound to them
        yield found.values()
