"""Nilakant and Yoneki, "On the Efficacy of APUs for Heterogeneous Graph Computation"."""

import torch

from fusedgnn.backends.selection import by_key
from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload
from fusedgnn.papers import panels
from fusedgnn.papers.apu import findings
from fusedgnn.papers.apu.alone import ITERATIONS, KINDS, Alone, generated
from fusedgnn.papers.apu.devices import CPU, DISCRETE, INTEGRATED
from fusedgnn.papers.apu.sweeps import Subject
from fusedgnn.papers.apu.together import COLUMNS, Together, modelled_panels
from fusedgnn.papers.study import Fitted, Setup, Study


def run(setup: Setup) -> Study:
    copies = 4096 if setup.quick else 16
    subjects = {kind: generated(kind, 2**22, 16, copies) for kind in KINDS}
    subjects |= {work.name: Subject(work) for work in map(Workload.load, setup.data)}
    alone = Alone.run(copies)
    swept = {name: Together.run(name, s, s.modelled(), s.modelled(alone.slowdown)) for name, s in subjects.items()}

    panels.save(setup.folder / "apu-devices.png", alone.panels())
    levels = range(len(alone.by_level["CPU"]))
    trace = panels.Panel("Fig. 3: BFS, ER of degree 4", "level", "modelled seconds", levels, alone.by_level, "y")
    panels.save(setup.folder / "apu-levels.png", [trace])
    sweeps = [panel for name in swept for panel in modelled_panels(swept[name], subjects[name], alone.slowdown)]
    panels.save(setup.folder / "apu-hybrid.png", sweeps)

    tables = {
        "The hybrid of the CPU and the integrated GPU, modelled": table(COLUMNS, map(Together.row, swept.values()))
    }
    if torch.cuda.is_available():
        pair = by_key("cpu"), by_key("cuda")
        rows = [Together.run(name, subject, pair, pair).row() for name, subject in subjects.items()]
        tables[f"The hybrid of this CPU and {torch.cuda.get_device_name()}, measured"] = table(COLUMNS, rows)
    parameters = [(f"CPU: {p.meaning}", f"{p.value:g} {p.unit}", str(p.standing)) for p in CPU.parameters()]
    for one, other in zip(INTEGRATED.parameters(), DISCRETE.parameters(), strict=True):
        values = "; ".join(dict.fromkeys(f"{p.value:g}" for p in (one, other)))
        parameters.append((f"GPUs: {one.meaning}", f"{values} {one.unit}", one.standing))
    tables["The model"] = table(("Parameter", "Value", "Standing"), parameters, text_columns=3)
    basis = (
        "**The findings' times are modelled, not measured.** Searches (top-down) and ranks are computed on the paper's "
        f"graphs, {copies} times smaller, with the work scaled back up. PageRank has {ITERATIONS} iterations."
    )
    fitted = Fitted("The slowdown of the CPU's search", f"{alone.slowdown:.1f}x", "The iGPU's 6x in Fig. 2")
    return Study(basis, [*findings.single_devices(alone), *findings.hybrids(swept)], tables, [fitted])
