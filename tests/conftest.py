import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of real graphs. Where FUSEDGNN_DATA is set, missing data is a failure, never a skip."""
    folder = os.environ.get("FUSEDGNN_DATA")
    if not folder:
        pytest.skip("set FUSEDGNN_DATA to the folder of real graphs")
    if not Path(folder).is_dir():
        pytest.fail(f"FUSEDGNN_DATA={folder} is not a folder")
    return Path(folder).resolve()
