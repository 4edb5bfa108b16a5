"""Zhu et al., "Performance Evaluation and Optimization of HBM-Enabled GPU for Data-Intensive Applications" (2017)."""

from collections.abc import Iterator
from statistics import geometric_mean

import torch

from fusedgnn import native
from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload
from fusedgnn.papers import panels
from fusedgnn.papers.hbm import searches
from fusedgnn.papers.hbm.training import AMPLE, BUDGETS, LAYERS, PAPERS, WIDTHS, Budgets, alexnet_layers
from fusedgnn.papers.panels import Panel
from fusedgnn.papers.ratios import NOISE, Band, gain, span
from fusedgnn.papers.study import Finding, Setup, Study
from fusedgnn.streaming.offloading import MERGES

_NO_GPUS = "It needs those GPUs."
_TIGHT = BUDGETS[1:]
_TIE = 1.03  # between means over all the tight budgets, which scatter less than one timing


def run(setup: Setup) -> Study:
    nodes, layers, rounds, batch, scales = (500, 8, 1, 1, (8,)) if setup.quick else (50_000, LAYERS, 3, 256, (18, 20))
    given = list(map(Workload.load, setup.data))
    work = given[0] if given else Workload.load(f"erdos-renyi:nodes={nodes},edges={16 * nodes}")
    budgets, alexnet = Budgets.run(work, layers, rounds), alexnet_layers(batch)
    searched = [
        searches.Searches.run(each) for each in given or (Workload.load(f"kronecker:scale={s}") for s in scales)
    ]

    shares, across = sorted(BUDGETS), "budget, over the peak in memory"
    curves = [
        Panel(title, across, unit, shares, {f"merge={m}": [budgets.runs[s, m][i] for s in shares] for m in MERGES}, "")
        for i, (title, unit) in enumerate(
            (
                ("Time against budget", "over the step in memory"),
                ("Peak", "over the peak in memory"),
                ("Stages", "moved"),
            )
        )
    ]
    bars = {name: [1e3 * times[i] for times in alexnet.values()] for i, name in enumerate(("forward pass", "transfer"))}
    curves.append(Panel(f"Fig. 7: AlexNet, batch of {batch}", "", "ms", list(alexnet), bars, "y"))
    panels.save(setup.folder / "hbm-budget.png", curves)
    panels.save(setup.folder / "hbm-search.png", [panel for each in searched for panel in each.panels()])

    rows = []
    for share in BUDGETS:
        runs = [budgets.runs[share, merge] for merge in MERGES]
        rows.append([f"{share:.2f}", *(f"{run.slowdown:.2f}, {run.peak:.2f}, {run.stages}" for run in runs)])
    caption = (
        f"Time, peak and stages moved for each `merge`, over a step in memory of {1e3 * budgets.seconds:.0f} ms and "
        f"{budgets.peak / 2**20:.0f} MiB. The gradients are bit-equal"
    )
    basis = (
        f"**Training is measured** on {native.machine().cpu} with {torch.get_num_threads()} threads. Single layers are "
        f"AlexNet's; steps are of a GCN with {layers} layers of widths {', '.join(map(str, WIDTHS))} in turn, on "
        f"{work.name}. **Search times are modelled**, on {' and '.join(each.name for each in searched)}."
    )
    findings = [*_training_findings(budgets, alexnet), *searches.findings(searched)]
    return Study(basis, findings, {caption: table(["Budget", *MERGES], rows, text_columns=0)})


def _training_findings(budgets: Budgets, alexnet: dict[str, tuple[float, float]]) -> Iterator[Finding]:
    runs = budgets.runs
    yield Finding.untestable("I", "HBM gives more bandwidth for less power", _NO_GPUS)
    yield Finding.untestable("Fig. 7", "Layers are 2x as fast on the Fury X as on the W7100", _NO_GPUS)
    yield Finding.untestable("Fig. 7", "Against the K40, it wins only some", _NO_GPUS)
    yield Finding.untestable("Fig. 8", "Beyond its 4 GB it is the slowest", _NO_GPUS)
    yield Finding.untestable("Fig. 8", "Pipelined, it is 1.63x as fast as the K40", _NO_GPUS)
    # One finding: on a CPU any layer outlasts its transfer, so the first half alone could not fail.
    convolutions, products = ([a / b for name, (a, b) in alexnet.items() if kind in name] for kind in ("conv", "fc"))
    yield Finding.tested(
        "III-B3",
        "Convolutions outlast their transfers; fully connected layers do not",
        f"{span(convolutions)}; {span(products)}",
        min(convolutions) > 1 > max(products),
        "A CPU computes far less than a GPU while a byte moves.",
        rule="over 1x; under 1x",
    )
    claim, cause = "The pipeline's bookkeeping is nearly free", "A budget turns off the pool of output buffers."
    yield Band(high=NOISE).judge("III-B3", claim, [runs[AMPLE, "profile"].slowdown], cause)
    cut = runs[PAPERS, "profile"]
    yield Finding.by_construction("IV-B", "It cuts memory to 0.81", f"{cut.peak:.2f}", f"The budget is {PAPERS}.")
    cause = "Another network, and a thread copies where a GPU has an engine."
    yield gain(1.18).judge("IV-B", "A step then takes 1.18x as long", [cut.slowdown], cause)

    means = {merge: geometric_mean(runs[share, merge].slowdown for share in _TIGHT) for merge in MERGES}
    claim, cause = "Merging layers into stages is faster (proposed)", "Layers outlast their transfers: little waits."
    yield Band(_TIE).judge("III-B3", claim, [means["none"] / means["profile"]], cause)
    claim, cause = "Stages from timed steps take the least time (proposed)", "Two whole stages must fit, so more moves."
    yield Band(high=_TIE).judge("III-B3", claim, [means["profile"] / min(means["none"], means["size"])], cause)
