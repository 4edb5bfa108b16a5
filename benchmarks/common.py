"""What the scripts share. Each passes its own arguments on to `fusedgnn bench`, where they override the script's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IMAGES = ROOT / "docs" / "images"
RESULTS = Path(os.environ.get("FUSEDGNN_RESULTS", ROOT / "benchmarks" / "results"))
GENERATED = "communities-30m"
FIVE_GRAPHS = ("pubmed", "ogbl_ddi", "ego-twitter.mtx.gz", "web-NotreDame.txt.gz", GENERATED)
TWITTER = ("ego-twitter.mtx.gz",)
PHOTO = ("amazon-photo.npz",)
TORCH = "--peers torch-csr,torch-reduce"


def located(graph: str) -> str:
    if graph == GENERATED:
        return graph
    folder = os.environ.get("FUSEDGNN_DATA")
    if not folder or not Path(folder, graph).exists():
        sys.exit(f"set FUSEDGNN_DATA to a folder that holds {graph}")
    return str(Path(folder, graph))


def _bench(name: str, command: str, graphs: tuple[str, ...]) -> str:
    """The Markdown table, which is kept with its JSON and its plot. FUSEDGNN_GRAPHS replaces the graphs."""
    data = os.environ.get("FUSEDGNN_GRAPHS", "").split() or [located(graph) for graph in graphs]
    stem = RESULTS / name
    arguments = [*command.split(), *data, "--json", f"{stem}.json", "--plot", f"{stem}.png", *sys.argv[1:]]
    run = subprocess.run([sys.executable, "-m", "fusedgnn", "bench", *arguments], stdout=subprocess.PIPE, text=True)
    if run.returncode:
        sys.exit(run.stdout or run.returncode)
    Path(f"{stem}.md").write_text(run.stdout)
    return run.stdout


def table(name: str, command: str, graphs: tuple[str, ...]) -> None:
    print(_bench(name, command, graphs), flush=True)


def cases(name: str, command: str, graphs: tuple[str, ...]) -> list[dict]:
    """For a script that makes a table of its own."""
    _bench(name, command, graphs)
    return kept(name)


def kept(name: str) -> list[dict]:
    return json.loads((RESULTS / f"{name}.json").read_text())["cases"]


def milliseconds(case: dict) -> str:
    return f"{1e3 * case['rivals']['fusedgnn']['seconds']:,.0f}"


def speedup(case: dict, rival: str) -> str:
    return f"{case['speedups'][rival]:.1f}x" if rival in case["speedups"] else ""


def over_the_best(case: dict) -> str:
    best = min(case["speedups"], key=case["speedups"].get)
    return f"{speedup(case, best)} `{best}`"


def paper(name: str, *graphs: str) -> None:
    """Print the findings of a paper, and keep its plots among the docs' pictures."""
    print(command("bench", "paper", name, *map(located, graphs), "--output", RESULTS / name))
    for plot in (RESULTS / name).glob("*.png"):
        shutil.copy(plot, IMAGES)


def command(*arguments: object) -> str:
    """What `fusedgnn ARGUMENTS` prints."""
    return subprocess.check_output([sys.executable, "-m", "fusedgnn", *map(str, arguments)], text=True)
