import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.data.conftest import start_child  # noqa: F401


@pytest.fixture
def in_child(start_child):  # noqa: F811
    """Calls a function in a fork of this process. Gives what it returned or raised, or else the exit code."""

    def call(function, *arguments):
        def prepared():
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
            torch.set_num_threads(1)
            return function(*arguments)

        return start_child(prepared)[1]()

    return call


@pytest.fixture
def run_as_script(request):
    """Runs the test's own module in a new interpreter, and gives what it printed."""

    def run(*arguments):
        command = [sys.executable, "-m", f"tests.faults.{request.path.stem}", *arguments]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
