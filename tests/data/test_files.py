"""Damaged, oversized and misplaced input, whatever the format."""

import bz2
import gzip
import lzma
import os
import random

import pytest

import fusedgnn as fg
from fusedgnn.data import files, limits


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_truncated_compressed_file(tmp_path, module):
    (tmp_path / "a.txt").write_bytes(module.compress(b"0 1\n" * 100)[:-6])
    with pytest.raises(ValueError, match=r"a\.txt: .*truncated"):
        fg.load(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [("FREE_EXPANSION_BYTES", b"0 1\n", "expands to more than"), ("MAX_LINE_LENGTH", b"0123", "a line of more than")],
)
def test_endless_content(tmp_path, monkeypatch, limit, content, message):
    monkeypatch.setattr(limits, limit, 1000)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(content * 10**6))
    with pytest.raises(ValueError, match=message):
        fg.load(tmp_path / "a.txt.gz")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_beyond_half_the_memory_is_refused_before_it_is_parsed(write, monkeypatch, pack):
    monkeypatch.setattr(limits, "usable_memory", lambda: 2**20)
    with pytest.raises(ValueError, match="MiB is all there is"):
        fg.load(write(pack(b"no edge at all\n\0" + random.Random(0).randbytes(2**18).hex().encode())))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_file_shows_a_progress_bar_on_a_terminal(write, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(files, "_PROGRESS_BYTES", 100)
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    fg.load(write("0 1\n" * 50))
    assert ("100%" in capsys.readouterr().err) == is_terminal


def test_what_is_not_a_graph(tmp_path):
    with pytest.raises(ValueError, match="holds no Planetoid files"):
        fg.load(tmp_path)
    with pytest.raises(ValueError, match="path_or_name must be"):
        fg.load(3)
    (tmp_path / "a.xlsx").write_bytes(b"PK\3\4")
    with pytest.raises(ValueError, match=r"cannot be read: .*not a zip"):
        fg.load(tmp_path / "a.xlsx")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        fg.load(tmp_path / "pipe")


def test_format_overrides_the_suffix_and_options_are_never_ignored(tmp_path):
    path = tmp_path / "a.graph"
    path.write_text("0 1\n1 2\n")
    assert fg.load(path, format="edge-list").num_edges == 2
    for source in (path, tmp_path, "demo"):
        with pytest.raises(ValueError, match="header= does not apply"):
            fg.load(source, header=True)
