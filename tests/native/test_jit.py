import errno
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusedgnn import native
from fusedgnn.native import jit, progress

PORTABLE = native.TARGETS["portable"]


def run(source):
    native.load_kernel.cache_clear()
    return native.load_kernel(source, PORTABLE).function(native.ffi().NULL)


def script_running(source):
    return f"from fusedgnn.native import *\nprint(load_kernel({source!r}, TARGETS['portable']).function(ffi().NULL))"


def only_library(cache):
    [library] = cache.glob("*/*.so")
    return library


@pytest.mark.parametrize("target", native.supported_targets(), ids=lambda target: target.name)
def test_kernels_get_their_argument_and_their_target(target):
    source = f"#ifdef FG_TARGET_{target.name.upper()}\nint FG_KERNEL(const void *c) {{ return *(int *)c + 1; }}\n#endif"
    kernel = native.load_kernel(source, target)
    assert (kernel.function(native.ffi().new("int *", 41)), kernel.tier) == (42, "jit")
    assert not native.is_prebuilt(source, target)


def test_many_kernels_load_in_order(returning):
    kernels = native.load_kernels([returning(number) for number in (3, 1, 3, 2)], PORTABLE)
    assert [kernel.function(native.ffi().NULL) for kernel in kernels] == [3, 1, 3, 2]


def test_a_cached_kernel_is_not_compiled_again(returning, monkeypatch):
    run(returning(5))
    monkeypatch.setattr(native.Compiler, "run", lambda *_: pytest.fail("compiled again"))
    assert run(returning(5)) == 5


def test_racing_processes_and_threads_all_get_the_kernel(returning, start_python, cache):
    processes = [start_python(script_running(returning(6))) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [returning(6)] * 3)) == [6] * 3
    assert [finish() for finish in processes] == ["6"] * 3
    assert sorted(path.suffix for path in cache.glob("*/*")) == [".sha256", ".so"]


@pytest.mark.parametrize("damage", [lambda good: good[:5000], lambda good: bytes(len(good))], ids=["cut", "zeroed"])
def test_a_damaged_entry_is_rebuilt(damage, returning, start_python, cache):
    script = script_running(returning(7))
    start_python(script)()
    library = only_library(cache)
    damaged = damage(library.read_bytes())
    library.write_bytes(damaged)
    assert start_python(script)() == "7"
    assert library.read_bytes() != damaged


def test_a_cache_that_cannot_be_created_is_done_without(returning, cache):
    cache.write_text("a file is in the way")
    assert run(returning(8)) == 8


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_is_done_without(code, returning, cache, monkeypatch):
    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    assert run(returning(9)) == 9
    assert not list(cache.glob("*/*"))


@pytest.mark.parametrize("weakness", ["mode", "owner"])
@pytest.mark.parametrize("levels_up", [0, 1, 2], ids=["file", "folder", "parent"])
def test_nothing_is_loaded_from_where_others_can_write(weakness, levels_up, returning, cache, monkeypatch):
    if weakness == "owner" and os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    run(returning(10))
    library = only_library(cache)
    weak_spot = [library, *library.parents][levels_up]
    if weakness == "mode":
        weak_spot.chmod(0o777)
    else:
        os.chown(weak_spot, 54321, -1)
    opened = []
    original = native.loading.open_library
    monkeypatch.setattr(native.loading, "open_library", lambda path: opened.append(path) or original(path))
    with pytest.warns(RuntimeWarning, match="other users") as caught:
        assert [run(returning(10)), run(returning(10))] == [10, 10]
    assert len(caught) == 1
    assert str(weak_spot) in str(caught[0].message)
    assert opened
    assert not any(path.startswith(str(cache)) for path in opened)


def test_a_lax_umask_still_gives_a_private_cache(returning, cache):
    previous = os.umask(0)
    try:
        with warnings.catch_warnings(action="error"):
            assert [run(returning(11)), run(returning(11))] == [11, 11]
    finally:
        os.umask(previous)
    assert not only_library(cache).stat().st_mode & 0o077


def test_failures_say_why(returning, monkeypatch, tmp_path):
    with pytest.raises(native.Unavailable, match="misspelt"):
        run(returning("misspelt"))
    with pytest.raises(native.Unavailable, match="does not define FG_KERNEL"):
        run("int other(void) { return 0; }")
    monkeypatch.setenv("CC", "false")
    with pytest.raises(native.Unavailable, match="CC='false'"):
        run(returning(12))
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert native.find_compiler() is None
    with pytest.raises(native.Unavailable, match="no working C compiler"):
        run(returning(12))


def test_warnings_are_errors_only_on_request(returning, monkeypatch):
    source = returning(13, head="static int unused;\n")
    monkeypatch.setenv("FUSEDGNN_WERROR", "1")
    with pytest.raises(native.Unavailable, match="unused"):
        run(source)
    monkeypatch.delenv("FUSEDGNN_WERROR")
    assert run(source) == 13


def test_a_long_wait_for_the_compiler_is_explained(returning, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_so_far", progress._Progress())
    monkeypatch.setattr(progress, "_SECONDS", (0, 1000))
    for number in (77, 77, 78):  # the second comes from the cache, and the third needs no line of its own
        assert run(returning(number)) == number
    (line,) = caplog.messages
    assert "compiled 1 kernels" in line


def test_the_cache_drops_what_was_used_least_recently(returning, monkeypatch, cache):
    libraries = []
    for number in (1, 2):
        run(returning(number))
        (new,) = set(cache.glob("*/*.so")) - set(libraries)
        libraries.append(new)
    for path in libraries[0].parent.iterdir():
        os.utime(path, (0, int(path.stem == libraries[1].stem)))
    run(returning(1))
    monkeypatch.setattr(jit, "_MOST_BYTES", 2.5 * libraries[0].stat().st_size)
    jit._prune.cache_clear()
    assert run(returning(3)) == 3
    assert [each.exists() for each in libraries] == [True, False]
    assert len(list(libraries[0].parent.iterdir())) == 4
    assert run(returning(2)) == 2
