import mmap
import os
import re
from pathlib import Path

import pytest

from fusedgnn import native
from fusedgnn.native import hardware, targets


def test_importing_needs_no_third_party_package(start_python):
    script = "import sys, fusedgnn.native; print({'torch', 'numpy', 'cffi'} & set(sys.modules))"
    assert start_python(script)() == "set()"


def test_the_runtime_defines_all_that_it_declares():
    library = native.runtime()
    names = set(re.findall(r"\b(fg_\w+)\(", native.sources.declarations()))
    assert names
    assert all(callable(getattr(library, name)) for name in names)


def test_the_environment_forces_a_target(monkeypatch):
    monkeypatch.delenv("FUSEDGNN_TARGET", raising=False)
    assert native.current_target() == native.supported_targets()[-1]
    monkeypatch.setenv("FUSEDGNN_TARGET", "portable")
    assert native.current_target().name == "portable"
    monkeypatch.setenv("FUSEDGNN_TARGET", "mmx")
    with pytest.raises(ValueError, match="'mmx' is not a known target; choose one of portable"):
        native.current_target()


def test_a_foreign_target_is_refused(monkeypatch, returning):
    foreign = next(target for target in native.TARGETS.values() if target not in native.platform_targets())
    monkeypatch.setenv("FUSEDGNN_TARGET", foreign.name)
    with pytest.raises(ValueError, match="not supported by this processor"):
        native.current_target()
    with pytest.raises(native.Unavailable, match="cannot run"):
        native.load_kernel(returning(1), foreign)


@pytest.mark.parametrize(
    ("architecture", "features", "best"),
    [
        ("x86_64", "sse2 avx2 f16c", "portable"),
        ("x86_64", "avx2 fma f16c avx512f", "avx2"),
        ("x86_64", "avx2 fma f16c avx512f avx512dq avx512bw avx512vl", "avx512"),
        ("arm64", "", "neon"),
        ("riscv64", "", "portable"),
    ],
)
def test_a_target_needs_all_its_extensions(architecture, features, best, monkeypatch):
    monkeypatch.setattr(targets.platform, "machine", lambda: architecture)
    monkeypatch.setattr(targets, "cpu_features", features.split)
    assert native.supported_targets.__wrapped__()[-1].name == best


def test_unreported_caches_get_defaults(tmp_path, monkeypatch):
    for index, fields in enumerate([("1", "Data", "48K"), ("1", "Instruction", "16K"), ("2", "Unified", "2M")]):
        (tmp_path / f"cache/index{index}").mkdir(parents=True)
        for name, text in zip(("level", "type", "size"), fields, strict=True):
            (tmp_path / f"cache/index{index}" / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "_LINUX_CPU", tmp_path)
    monkeypatch.setattr(hardware, "_sysctl", lambda name: "")
    machine = native.machine.__wrapped__()
    assert (machine.l1, machine.l2, machine.l3) == (48 << 10, 2 << 20, 8 << 20)


@pytest.mark.parametrize("before_fork", ["import fusedgnn.native", ""], ids=["imported", "not yet imported"])
def test_a_forked_child_uses_one_thread(before_fork, start_python):
    if not before_fork and not os.path.exists("/proc/self/stat"):
        pytest.skip("only Linux tells a process that it is a fork")
    script = f"""
import os
{before_fork}
if os.fork():
    os.wait()
from fusedgnn.native import usable_threads
print(usable_threads(4))
"""
    assert start_python(script)().split() == ["1", "4"]


@pytest.mark.skipif(not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="needs transparent huge pages")
def test_huge_pages_are_advised_for_whole_pages_only():
    with mmap.mmap(-1, 8 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as memory:
        with native.ffi().from_buffer(memory) as buffer:
            address = int(native.ffi().cast("uintptr_t", buffer))
        native.advise_huge_pages(address + 1, 10)
        native.advise_huge_pages(address + 1, 5 * mmap.PAGESIZE)
        region = f"{address + mmap.PAGESIZE:x}-{address + 5 * mmap.PAGESIZE:x}"
        flags = re.search(rf"{region} .*?VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.DOTALL)[1]
    assert "hg" in flags.split()


def test_the_cache_folder_follows_the_environment(cache, tmp_path, monkeypatch):
    assert native.cache_folder() == cache
    monkeypatch.delenv("FUSEDGNN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert native.cache_folder() == tmp_path / "xdg/fusedgnn"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert native.cache_folder() == tmp_path / ".cache/fusedgnn"


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "new/notes.txt"
    with native.write_atomically(path, "w") as file:
        file.write("old")

    def interrupt():
        with native.write_atomically(path) as file:
            file.write(b"ne")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt()
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "old"


def test_writing_replaces_neither_a_link_nor_a_pipe(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to(tmp_path / "real")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in (link, pipe):
            with native.write_atomically(path) as file:
                file.write(b"content")
        assert reader.read() == (tmp_path / "real").read_bytes() == b"content"
    assert link.is_symlink()
    assert pipe.is_fifo()
