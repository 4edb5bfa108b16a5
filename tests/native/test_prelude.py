"""The precompiled header and the driver that the cache keeps for all generated kernels."""

import shutil

import pytest

from fusedgnn import native
from fusedgnn.native import jit

PORTABLE = native.TARGETS["portable"]
ALONE, LINKED = 0, 1


def built_how(number):
    source = f"""#define FG_REAL_BITS 32
#include "kernel.h"
#ifdef FG_DRIVER_LINKED
int FG_KERNEL(const void *call) {{ (void)call; return {LINKED}; }}
#else
#include "driver.h"
int FG_KERNEL(const void *call) {{ (void)call; return {ALONE}; }}
#endif
/* {number} */"""
    return native.load_kernel(source, PORTABLE).function(native.ffi().NULL)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_later_kernels_take_one_command(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CC", compiler)
    assert built_how(0) == LINKED
    commands, original = [], native.Compiler.run
    monkeypatch.setattr(native.Compiler, "run", lambda *arguments: commands.append(arguments) or original(*arguments))
    assert built_how(1) == LINKED
    assert len(commands) == 1


@pytest.mark.parametrize("suffix", [".gch", ".o"])
def test_a_damaged_part_is_rebuilt(suffix, cache):
    built_how(0)
    [part] = cache.glob(f"*/prelude-*{suffix}")
    part.write_bytes(damaged := part.read_bytes()[:1000])
    assert built_how(1) == LINKED
    assert part.read_bytes() != damaged


def test_a_header_that_the_compiler_refuses_is_done_without_and_then_replaced(cache):
    built_how(0)
    jit._store(b"intact, but no header", next(cache.glob("*/*.gch")))
    assert [built_how(1), built_how(2)] == [ALONE, LINKED]


@pytest.mark.parametrize("suffix", [".gch", ".o"])
def test_a_part_that_others_can_write_is_not_used(suffix, cache):
    built_how(0)
    next(cache.glob(f"*/prelude-*{suffix}")).chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users"):
        assert built_how(1) == ALONE


def test_kernels_build_without_a_cache(cache):
    cache.write_text("a file is in the way")
    assert built_how(0) == ALONE
