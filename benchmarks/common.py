"""What the scripts share. Those that run `fusedgnn bench` pass their arguments on, which override the script's.

FUSEDGNN_GRAPHS names a graph to use in place of every other, such as a small one for a trial.
"""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

from fusedgnn import cli

ROOT = Path(__file__).resolve().parent.parent
IMAGES = ROOT / "docs" / "images"
RESULTS = Path(os.environ.get("FUSEDGNN_RESULTS", ROOT / "benchmarks" / "results"))
GENERATED = "communities-30m"
FIVE_GRAPHS = ("pubmed", "ogbl_ddi", "ego-twitter.mtx.gz", "web-NotreDame.txt.gz", GENERATED)
TWITTER = ("ego-twitter.mtx.gz",)
PHOTO = ("amazon-photo.npz",)
RIVALS = {
    "pyg": "PyG",
    "eager": "eager torch",
    "pyg-compiled": "`torch.compile`",
    "inductor": "`torch.compile`",
    "pyg-csr": "PyG given a CSR matrix",
    "pyg-split": "PyG split by hand",
    "csr": "a hand-written CSR product",
    "dgl": "DGL",
}


def located(graph: str) -> str:
    if graph == GENERATED or os.environ.get("FUSEDGNN_GRAPHS"):
        return os.environ.get("FUSEDGNN_GRAPHS") or graph
    folder = os.environ.get("FUSEDGNN_DATA")
    if not folder or not Path(folder, graph).exists():
        sys.exit(f"set FUSEDGNN_DATA to a folder that holds {graph}")
    return str(Path(folder, graph))


def cases(name: str, command: str, graphs: tuple[str, ...]) -> list[dict]:
    """The rows of the report of `fusedgnn bench COMMAND`, which is kept under `name`."""
    data = dict.fromkeys(map(located, graphs))
    with redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["bench", *command.split(), *data, "--json", str(RESULTS / f"{name}.json"), *sys.argv[1:]])
    if status:
        sys.exit(printed.getvalue() or status)
    (RESULTS / f"{name}.md").write_text(printed.getvalue())
    return kept(name)


def kept(name: str):
    if not (file := RESULTS / f"{name}.json").exists():
        sys.exit(f"{file} is missing: first run the script that writes it")
    return json.loads(file.read_text())["cases"]


def milliseconds(case: dict) -> str:
    return f"{1e3 * case['rivals']['fusedgnn']['seconds']:,.0f}"


def speedup(case: dict, rival: str) -> str:
    return f"{case['speedups'][rival]:.1f}x" if rival in case["speedups"] else ""


def over_the_best(case: dict) -> str:
    best = min(case["speedups"].keys() & RIVALS, key=case["speedups"].get)
    return f"{speedup(case, best)} over {RIVALS[best]}"


def paper(name: str, *graphs: str) -> None:
    """Print the findings of a paper, and keep its plots among the docs' pictures."""
    print(command("bench", "paper", name, *map(located, graphs), "--output", RESULTS / name))
    for plot in (RESULTS / name).glob("*.png"):
        shutil.copy(plot, IMAGES)


def command(*arguments: object) -> str:
    """What `fusedgnn ARGUMENTS` prints."""
    return subprocess.check_output([sys.executable, "-m", "fusedgnn", *map(str, arguments)], text=True)
