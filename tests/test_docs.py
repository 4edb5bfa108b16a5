"""Each page's Python samples run, top to bottom in one namespace, unless marked `<!-- not run -->`."""

import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from fusedgnn import native
from fusedgnn.backends.cpu.launch import Launch

ROOT = Path(__file__).parent.parent
SAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if SAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FUSEDGNN_DATA", raising=False)
    monkeypatch.setattr("fusedgnn.backends.winners.cache_folder", lambda: tmp_path)
    # PyG reads a layer's source back, through its module.
    module = ModuleType(f"samples_of_{page.stem.replace('-', '_')}")
    source, module.__file__ = "\n".join(SAMPLE.findall(page.read_text())), str(tmp_path / "samples.py")
    Path(module.__file__).write_text(source)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        exec(compile(source, module.__file__, "exec"), vars(module))
    Launch.winners.reload()


def links(page):
    return {(page.parent / link).resolve() for link in re.findall(r"\]\(([^)#:]+\.md)", page.read_text())}


def test_the_readme_links_every_page():
    linked = links(ROOT / "README.md") | links(ROOT / "docs/papers/index.md")
    assert linked == {page.resolve() for page in (ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"))}


def test_the_reference_has_every_environment_variable():
    def variables(*patterns):
        text = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
        return set(re.findall(r"\bFUSEDGNN_[A-Z_]+", text))

    in_code = variables("fusedgnn/**/*.py", "benchmarks/*.py", "tests/**/*.py", "setup.py")
    assert variables("docs/reference/environment.md") == in_code


def test_the_benchmarks_write_their_tables_into_the_pages(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    run_all = runpy.run_path(str(ROOT / "benchmarks" / "run_all.py"))
    scripts = {path.stem for path in ROOT.glob("benchmarks/*.py")} - {"common", "pyg_convolutions", "run_all"}
    scripts -= {"upstream_cases", "torch_cluster_speed"}
    assert sorted(name for _, name in run_all["sections"]()) == sorted(scripts)
    page = tmp_path / "page.md"
    page.write_text("<!-- benchmarks/a.py -->\nold\n<!-- end -->\ntext\n<!-- benchmarks/ab.py -->\n<!-- end -->\n")
    run_all["rewrite"](page, "a", r"new \1")
    assert page.read_text().startswith("<!-- benchmarks/a.py -->\n\nnew \\1\n\n<!-- end -->\ntext\n")
    assert page.read_text().endswith("ab.py -->\n<!-- end -->\n")
    timed = run_all["with_processor"]("a", "1 ms")
    assert timed == f"1 ms\n\nMeasured on {native.machine().cpu}, with {native.current_target().name} kernels."
    assert run_all["with_processor"]("a", timed) == timed
    assert run_all["with_processor"]("accuracy", "3 parts") == "3 parts"
