"""What a user names or sets is only ever text: not code, not a shell's words, not markup."""

import shlex
import tempfile

import pytest
import torch
from torch_geometric.nn import MessagePassing

import fusedgnn as fg
from fusedgnn import native
from fusedgnn.backends.cpu import passes
from fusedgnn.backends.cpu.backend import CpuBackend
from fusedgnn.backends.cuda import stages
from fusedgnn.cli import main
from fusedgnn.codegen.c import kernel_source
from fusedgnn.codegen.triton import Tile

pytestmark = pytest.mark.needs_c

SHELL = "a b; touch made $(touch made) `touch made` 'q\" *"
MATH = r"_$\nosuchsymbol{$ [red]"


def sources_of(class_name, argument, monkeypatch):
    """The C and the Triton source of a layer and of a message function, with their gradients."""
    names = {}
    exec(f"def message(self, {argument}_i, {argument}_j): return ({argument}_i * {argument}_j).tanh()", names)
    layer = fg.accelerate(type(class_name, (MessagePassing,), {"message": names["message"]})())
    found, run = [], CpuBackend.run

    def generate(self, job, operands):
        dtypes = tuple(None if operand is None else operand.dtype for operand in operands)
        for step in passes.typed_passes(job, dtypes, native.current_target()):
            found.append(kernel_source(step.program, step.side, step.variant(8, None, True)))
        for step in stages.typed_stages(job.program, job.extents, dtypes + job.dtypes):
            found.append(stages.source_of(step, Tile(1, 4), False))
        return run(self, job, operands)

    edge_index, data = torch.tensor([[0, 1, 2], [1, 2, 0]]), {argument: torch.ones(3, 4, requires_grad=True)}
    with monkeypatch.context() as patch, fg.explain() as log:
        patch.setattr(CpuBackend, "run", generate)
        patch.setattr(CpuBackend, "prepares", False)
        layer.propagate(edge_index, **data).sum().backward()
        fg.propagate(fg.Graph.from_edge_index(edge_index, 3), layer.message, **data).sum().backward()
    assert [(entry.op, entry.fused) for entry in log[:2]] == [(class_name, True), (f"{class_name}.backward", True)]
    return found


def test_names_do_not_change_the_generated_source(monkeypatch):
    usual = sources_of("Layer", "x", monkeypatch)
    assert {"def kernel" in source for source in usual} == {True, False}
    assert sources_of('Odd */ "\n#error {{ 1 }}', "größe", monkeypatch) == usual


@pytest.mark.parametrize("options", ["", "-DUNUSED=$(touch${IFS}made);"])
def test_paths_and_options_reach_the_compiler_as_they_are(options, in_child, tmp_path, monkeypatch):
    folder = tmp_path / SHELL
    folder.mkdir()
    (folder / "cc").symlink_to(native.find_compiler().command[0])
    compiler = f"{shlex.quote(str(folder / 'cc'))} {options}" if options else str(folder / "cc")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("FUSEDGNN_CACHE", f"-o {SHELL}")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(tmp_path)
    source = "int FG_KERNEL(const void *call) { (void)call; return 7010; }"
    assert in_child(lambda: native.load_kernel(source, native.TARGETS["portable"]).function(native.ffi().NULL)) == 7010
    assert len(list((tmp_path / f"-o {SHELL}").glob("*/*.so"))) == 1
    assert not list(tmp_path.rglob("made"))


@pytest.fixture
def graphs(tmp_path):
    paths = [tmp_path / f"{name}.txt" for name in (MATH, "plain")]
    for path in paths:
        path.write_text("".join(f"{node} {(node * 7 + 1) % 40}\n" for node in range(40)))
    return list(map(str, paths))


@pytest.mark.parametrize("command", ["one graph", "two graphs", "roofline", "simulate"])
def test_a_graphs_name_is_drawn_as_it_is(command, graphs, tmp_path, capsys, monkeypatch):
    matplotlib = pytest.importorskip("matplotlib")
    from fusedgnn.bench import plots

    bench = ["--budget", "0", "--widths", "8", "--threads", "1", "--peers", "none"]
    arguments = {"one graph": ["bench", "spmm", graphs[0], *bench], "simulate": ["simulate", graphs[0]]}
    if command == "roofline":  # on made-up roofs, since measuring them takes seconds
        roofs, save = [{"threads": 1, "flops_per_second": 1e10, "bytes_per_second": 1e9}], plots.save
        monkeypatch.setattr(plots, "save", lambda report, path: save(report | {"limits": roofs}, path))
    path = tmp_path / "plot.svg"
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        status = main([*arguments.get(command, ["bench", "spmm", *graphs, *bench]), "--plot", str(path)])
    assert status == 0, capsys.readouterr().err
    assert MATH in path.read_text()


def test_names_are_printed_as_they_are_but_for_control_characters(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    path = tmp_path / "[bold]\udcff.csv"  # its name is not UTF-8
    path.write_text("source,target\n[/red],:smile:\n:smile:,a\x1b[2Jb\na\x1b[2Jb,[/red]\n")
    assert main(["pagerank", str(path)]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("[bold]\\udcff", "node [/red]", "node :smile:", "node a\\x1b[2Jb"))
    assert "\x1b" not in output
