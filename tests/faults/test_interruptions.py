"""Ctrl-C, a kill and a full disk, each a real one, in the middle of a checkpoint, a compile and a tune."""

import errno
import os
import resource
import shlex
import signal
import tempfile
import time

import pytest
import torch
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn import native
from fusedgnn.backends.cpu.launch import WINNERS
from fusedgnn.native import files, leftovers
from fusedgnn.training import train

pytestmark = pytest.mark.needs_c

FAULTS = {
    "ctrl-c": lambda: os.kill(os.getpid(), signal.SIGINT),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16)),
}
each_fault = pytest.mark.parametrize("fault", FAULTS)


def struck(fault, function, *arguments, after=100):
    """Calls the function, and sets the fault off once that many bytes have reached a file that is being replaced."""
    pending = [FAULTS[fault]]

    def opened(*given, **options):
        file = open(*given, **options)  # noqa: SIM115

        def write(content):
            if pending and file.tell() + len(content) > after:
                half = len(content) // 2
                type(file).write(file, content[:half])
                file.flush()
                pending.pop()()
                return half + type(file).write(file, content[half:])
            return type(file).write(file, content)

        file.write = write
        return file

    files.open = opened
    return function(*arguments)


def assert_stopped_by(fault, outcome, path):
    if fault == "full disk":
        assert isinstance(outcome, OSError), outcome
        assert (outcome.errno, outcome.filename) == (errno.EFBIG, str(path))
    else:
        assert outcome == -signal.SIGKILL if fault == "kill" else isinstance(outcome, KeyboardInterrupt), outcome


def aged_leftovers(folder):
    found = list(folder.rglob("*.partial"))
    for path in found:
        os.utime(path, (time.time() - leftovers.GRACE_SECONDS - 1,) * 2, follow_symlinks=False)
    return found


@pytest.fixture(scope="module")
def data():
    generator = torch.Generator().manual_seed(0)
    x, edge_index = torch.randn(60, 300, generator=generator), torch.randint(60, (2, 200), generator=generator)
    return Data(x=x, y=torch.arange(60) % 3, edge_index=edge_index, num_nodes=60)


@pytest.mark.thinned
@each_fault
def test_a_checkpoint(fault, data, in_child, tmp_path):
    path = tmp_path / "run.pt"

    def losses(epochs, checkpoint=path):
        train(data, epochs=epochs, checkpoint=checkpoint, resume=checkpoint.exists())
        return torch.load(checkpoint, weights_only=True)["runs"][0]["losses"]

    train(data, epochs=1)  # so that no child has anything to import or compile
    expected = in_child(losses, 4, tmp_path / "undisturbed.pt")
    assert in_child(losses, 2) == expected[:2]
    before = path.read_bytes()

    assert_stopped_by(fault, in_child(lambda: struck(fault, losses, 4, after=40_000)), path)
    if fault == "ctrl-c":  # the run saves again as it leaves
        assert torch.load(path, weights_only=True)["runs"][0]["losses"] == expected[:3]
    else:
        assert path.read_bytes() == before
    assert len(aged_leftovers(tmp_path)) == (fault == "kill")
    assert in_child(losses, 4) == expected
    assert not aged_leftovers(tmp_path)


@each_fault
def test_a_tune(fault, data, in_child, tmp_path, monkeypatch):
    path, graph = tmp_path / "tuning.json", fg.Graph.from_edge_index(data.edge_index, 60)
    fg.spmm(graph, data.x)
    monkeypatch.setattr(WINNERS, "path", lambda: path)

    def tuned_kernels(width):
        fg.tune(lambda: fg.spmm(graph, data.x[:, :width]), budget=0.001)
        return len(WINNERS.stored)

    assert in_child(tuned_kernels, 8) == 1
    before = path.read_bytes()
    assert_stopped_by(fault, in_child(struck, fault, tuned_kernels, 16), path)
    assert path.read_bytes() == before
    assert len(aged_leftovers(tmp_path)) == (fault == "kill")
    assert in_child(tuned_kernels, 16) == 2
    assert not aged_leftovers(tmp_path)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Loads and calls a kernel that returns a number. The compiler first runs the shell command in `fault`."""
    script = tmp_path / "cc"
    real = shlex.join(native.find_compiler().command)
    script.write_text(f'#!/bin/sh\ncase "$*" in *kernel.c*) eval "$FAULT";; esac\nexec {real} "$@"\n')
    script.chmod(0o700)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("FUSEDGNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))

    def call(number, fault=""):
        os.environ["FAULT"] = fault
        source = f"int FG_KERNEL(const void *call) {{ (void)call; return {number}; }}"
        return native.load_kernel(source, native.TARGETS["portable"]).function(native.ffi().NULL)

    native.ffi()
    return call


@pytest.mark.thinned
@each_fault
@pytest.mark.parametrize("during", ["compiling", "storing"])
def test_a_compile(fault, during, compiled, in_child, tmp_path):
    assert in_child(compiled, 7001) == 7001
    before = {path: path.read_bytes() for path in tmp_path.glob("cache/*/*")}
    if during == "storing":
        outcome = in_child(struck, fault, compiled, 7002)
    else:
        stop = f'touch "${{TMPDIR:?}}/own.s"; kill -s {"KILL" if fault == "kill" else "INT"} $PPID; exit 1'
        outcome = in_child(compiled, 7002, "ulimit -f 1" if fault == "full disk" else stop)
    if fault == "full disk":  # a cache that takes nothing only costs time
        assert outcome == 7002 if during == "storing" else isinstance(outcome, native.Unavailable), outcome
    else:
        assert_stopped_by(fault, outcome, None)
    assert len(before) == 2
    assert {path: path.read_bytes() for path in tmp_path.glob("cache/*/fg_*")} == before
    assert bool(aged_leftovers(tmp_path)) == (fault == "kill")
    assert in_child(compiled, 7001, "exit 1") == 7001
    assert in_child(compiled, 7002) == 7002
    assert not aged_leftovers(tmp_path)
    assert not list((tmp_path / "tmp").iterdir())


def test_a_full_disk_is_not_blamed_on_the_compiler_alone(compiled, in_child):
    outcome = in_child(lambda: FAULTS["full disk"]() or compiled(7003))
    assert isinstance(outcome, native.Unavailable)
    assert os.strerror(errno.EFBIG) in str(outcome)


def test_only_what_is_abandoned_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder, others = tmp_path / "folder", [tmp_path / "notes.partial", tmp_path / ".0123456789abcdef.partial"]
    folder.mkdir()
    for path in (folder / "kept", *others):
        path.touch()
    link = leftovers.new_path(tmp_path)
    link.symlink_to(folder)
    with native.write_atomically(tmp_path / "slow") as file, leftovers.scratch_folder() as scratch:
        kept = aged_leftovers(tmp_path)
        young = leftovers.new_path(tmp_path)
        young.touch()
        leftovers._sweep.cache_clear()
        with native.write_atomically(tmp_path / "quick"):
            pass
        assert {scratch, link, *others} < set(kept)
        assert all(path.exists() for path in (*kept, young, folder / "kept"))
        file.write(b"whole")
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_an_error_while_leaving_after_ctrl_c_is_not_hidden(tmp_path):
    def save_on_leaving():
        try:
            raise KeyboardInterrupt
        finally:
            with native.write_atomically(tmp_path / "run.pt"):
                raise ValueError("cannot be saved")

    with pytest.raises(ValueError, match="cannot be saved"):
        save_on_leaving()
