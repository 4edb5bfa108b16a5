import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fusedgnn import native
from fusedgnn.native import sources

COUNT_THREADS = """
int FG_KERNEL(const void *call) {
  (void)call;
  int threads = 0;
#pragma omp parallel num_threads(2) reduction(+ : threads)
  threads += 1;
  return threads;
}"""


counts_threads = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux lists them")


@pytest.fixture
def no_openmp(tmp_path, monkeypatch):
    """CC names a compiler that refuses -fopenmp."""
    wrapper, real = tmp_path / "plain cc", " ".join(native.find_compiler().command)
    wrapper.write_text(f'#!/bin/sh\ncase " $* " in *" -fopenmp "*) exit 1;; esac\nexec {real} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))


def test_a_compiler_without_openmp_builds_for_one_thread_and_warns_once(no_openmp):
    assert not native.find_compiler().openmp
    with pytest.warns(RuntimeWarning, match="plain cc has no OpenMP, so the kernels run on one thread") as caught:
        kernels = [native.load_kernel(COUNT_THREADS + end, native.current_target()) for end in ("", "\n")]
    assert [kernel.function(native.ffi().NULL) for kernel in kernels] == [1, 1]
    assert len(caught) == 1


@pytest.mark.parametrize("has_openmp", [False, True])
def test_an_install_that_was_built_without_openmp_warns_when_it_is_used(has_openmp, start_python, tmp_path, request):
    if not has_openmp:
        request.getfixturevalue("no_openmp")
    elif not native.find_compiler().openmp:
        pytest.skip("needs a compiler with OpenMP")
    (tmp_path / "threads.c").write_text(COUNT_THREADS)
    library = tmp_path / f"{sources.runtime_name()}.so"
    native.find_compiler().link(native.TARGETS["portable"], [tmp_path / "threads.c"], library)
    script = """
import pathlib, warnings
from fusedgnn.native import runtime, sources

sources.PREBUILT = pathlib.Path.cwd()
with warnings.catch_warnings(record=True) as caught:
    runtime()
print(*(each.message for each in caught))
"""
    said = start_python(script, CC="false")()
    assert said == "" if has_openmp else "was built without OpenMP, so the kernels run on one thread" in said


@counts_threads
def test_kernels_share_a_runtime_that_torch_has_renamed(start_python, tmp_path, monkeypatch):
    """A stand-in for torch 2.8 on aarch64, whose copy of libgomp has a name of its own and is loaded privately."""
    monkeypatch.setenv("CC", "gcc")
    if not (shutil.which("gcc") and native.find_compiler().openmp):
        pytest.skip("needs gcc with OpenMP")
    system = Path(subprocess.check_output(["gcc", "-print-file-name=libgomp.so.1"], text=True).strip())
    (tmp_path / "libgomp-1.so").write_bytes(system.read_bytes().replace(b"libgomp.so.1\0", b"libgomp-1.so\0"))
    (tmp_path / "torch.c").write_text(COUNT_THREADS)
    subprocess.check_call(["gcc", "-fopenmp", "-fPIC", "-c", "torch.c"], cwd=tmp_path)
    subprocess.check_call(["gcc", "-shared", "torch.o", "libgomp-1.so", "-Wl,-rpath,$ORIGIN", "-o_C.so"], cwd=tmp_path)
    script = f"""
import ctypes, os, sys, types
from fusedgnn.native import *

sys.modules["torch._C"] = types.SimpleNamespace(__file__="./_C.so")
theirs, before = ctypes.CDLL("./_C.so").FG_KERNEL(None), set(os.listdir("/proc/self/task"))
ours = load_kernel({COUNT_THREADS!r}, current_target()).function(ffi().NULL)
print(theirs, ours, "new threads:", len(set(os.listdir("/proc/self/task")) - before))
"""
    assert start_python(script)() == "2 2 new threads: 0"


@counts_threads
def test_kernels_use_torchs_threads_or_keep_their_own_asleep(start_python, monkeypatch):
    for name in ("gcc", "clang"):
        monkeypatch.setenv("CC", name)
        if not (shutil.which(name) and native.find_compiler().openmp):
            pytest.skip(f"needs {name} with OpenMP")
    for name in ("KMP_BLOCKTIME", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    script = f"""
import ctypes, os, torch
from fusedgnn.native import *

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
before = set(os.listdir("/proc/self/task"))
for os.environ["CC"] in ("gcc", "clang"):
    load_kernel.cache_clear()
    threads = load_kernel({COUNT_THREADS!r}, current_target()).function(ffi().NULL)
    shared = set(os.listdir("/proc/self/task")) == before
    newest = max(cache_folder().glob("*/*.so"), key=os.path.getmtime)
    print(threads, "shared" if shared else ctypes.CDLL(str(newest)).kmp_get_blocktime())
"""
    gcc, clang = start_python(script)().splitlines()
    assert gcc == "2 shared"
    assert clang in ("2 shared", "2 0")
