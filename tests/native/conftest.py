import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusedgnn import native
from fusedgnn.native import loading


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache folder, and no memory of what other tests loaded."""
    monkeypatch.setenv("FUSEDGNN_CACHE", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    native.load_kernel.cache_clear()
    loading._prebuilt_library.cache_clear()


@pytest.fixture
def returning():
    """The source of a kernel that returns a number. Its helper has the same name in all of them."""
    return lambda number, head="": (
        f"{head}static int helper(void) {{ return {number}; }}\n"
        "int FG_KERNEL(const void *call) { (void)call; return helper(); }"
    )


@pytest.fixture
def start_python(tmp_path):
    """Start a script in a new interpreter. Calling the result waits, and gives what the script printed."""

    def start(script, **variables):
        root = Path(native.__file__).parents[2]
        process = subprocess.Popen(
            [sys.executable, "-c", script],
            env={**os.environ, "PYTHONPATH": str(root), **variables},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

        def finish():
            try:
                output, errors = process.communicate(timeout=120)
            finally:
                process.kill()
            assert process.returncode == 0, errors
            return output.strip()

        return finish

    return start
