"""Every table, then SpMM again with torch's own huge pages, which shows what the kernels alone give."""

import os
import subprocess
import sys
from pathlib import Path

from common import HUGE_PAGES

FOLDER = Path(__file__).parent
SCRIPTS = [
    script for script in sorted(FOLDER.glob("*.py")) if script.stem not in ("common", "pyg_convolutions", "run_all")
]

failed = []
for script, switches in [*((script, {}) for script in SCRIPTS), (FOLDER / "spmm.py", {HUGE_PAGES: "1"})]:
    print(f"## {script.stem}\n", flush=True)
    if subprocess.run([sys.executable, script, *sys.argv[1:]], env=os.environ | switches).returncode:
        failed.append(script.name)
if failed:
    sys.exit(f"failed: {', '.join(failed)}")
