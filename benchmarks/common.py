"""What the scripts share. Each passes its own arguments on to `fusedgnn bench`, where they override the script's."""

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
TORCH = "--peers torch-csr,torch-reduce"


def located(graph: str) -> str:
    if graph == GENERATED:
        return graph
    folder = os.environ.get("FUSEDGNN_DATA")
    if not folder or not Path(folder, graph).exists():
        sys.exit(f"set FUSEDGNN_DATA to a folder that holds {graph}")
    return str(Path(folder, graph))


def table(name: str, command: str, graphs: tuple[str, ...]) -> None:
    """Print a Markdown table, and keep it with its JSON and its plot. FUSEDGNN_GRAPHS replaces the graphs."""
    data = os.environ.get("FUSEDGNN_GRAPHS", "").split() or [located(graph) for graph in graphs]
    stem = RESULTS / name
    arguments = [*command.split(), *data, "--json", f"{stem}.json", "--plot", f"{stem}.png", *sys.argv[1:]]
    run = subprocess.run([sys.executable, "-m", "fusedgnn", "bench", *arguments], stdout=subprocess.PIPE, text=True)
    if run.stdout:
        print(run.stdout, flush=True)
        Path(f"{stem}.md").write_text(run.stdout)
    if run.returncode:
        sys.exit(run.returncode)


def paper(name: str, *graphs: str) -> None:
    """Print the findings of a paper, and keep its plots among the docs' pictures."""
    print(command("bench", "paper", name, *map(located, graphs), "--output", RESULTS / name))
    for plot in (RESULTS / name).glob("*.png"):
        shutil.copy(plot, IMAGES)


def command(*arguments: object) -> str:
    """What `fusedgnn ARGUMENTS` prints."""
    return subprocess.check_output([sys.executable, "-m", "fusedgnn", *map(str, arguments)], text=True)
