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
from fusedgnn.papers.ratios import MARGIN, RULE, span
from fusedgnn.papers.study import Finding, Setup, Study
from fusedgnn.streaming.offloading import MERGES

_NO_GPUS = "It needs the paper's GPUs and their libraries."
_TIGHT = BUDGETS[1:]
_NOISE = 1.03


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

    titles = [f"{what}: {merge}" for what in ("Time", "Peak", "Stages") for merge in MERGES]
    rows = []
    for share in BUDGETS:
        slowdowns, peaks, stages = zip(*(budgets.runs[share, merge] for merge in MERGES), strict=True)
        rows.append([f"{share:.2f}", *(f"{value:.2f}" for value in (*slowdowns, *peaks)), *stages])
    caption = (
        f"Time against budget for each `merge`, over a step in memory of {1e3 * budgets.seconds:.0f} ms and "
        f"{budgets.peak / 2**20:.0f} MiB. The gradients are bit-equal"
    )
    basis = (
        f"**Training is measured** on {native.machine().cpu} with {torch.get_num_threads()} threads. Its memory "
        "stands for the GPU's, and a spill file in the page cache for the host's. Single layers are AlexNet's; whole "
        f"steps are of a GCN with {layers} layers of widths {', '.join(map(str, WIDTHS))} in turn, on {work.name}. "
        "**Search times are modelled**, with nothing fitted, from the edges that each level reads on "
        f"{' and '.join(each.name for each in searched)}. The model is the APU paper's, with 64 units, 512 GB/s and 2 "
        f"MiB of cache for the Fury X, and an assumed 28 units and 160 GB/s for the W7100. {RULE}"
    )
    findings = [*_training_findings(budgets, alexnet), *searches.findings(searched)]
    return Study(basis, findings, {caption: table(["Budget", *titles], rows, text_columns=0)})


def _training_findings(budgets: Budgets, alexnet: dict[str, tuple[float, float]]) -> Iterator[Finding]:
    runs = budgets.runs
    yield Finding.untestable("Sec. I", "HBM gives more bandwidth for less power than GDDR5", _NO_GPUS)
    yield Finding.untestable("Fig. 7", "Each layer takes half as long on the Fury X as on the W7100", _NO_GPUS)
    yield Finding.untestable("Fig. 7", "Against the K40, the Fury X wins some layers and loses others", _NO_GPUS)
    yield Finding.untestable(
        "Fig. 8",
        "A batch of 256 outgrows 4 GB, and the Fury X becomes the slowest of the three",
        "It comes from OpenCL's placing of buffers in the host's memory.",
    )
    yield Finding.untestable("Fig. 8", "With the pipeline, the Fury X is 1.63x as fast as the K40", _NO_GPUS)
    convolutions, products = ([a / b for name, (a, b) in alexnet.items() if kind in name] for kind in ("conv", "fc"))
    yield Finding.tested(
        "Sec. III-B3",
        "Each convolution computes for at least as long as its data takes to move",
        f"{span(convolutions)} as long",
        min(convolutions) >= 1,
        "This machine writes a file slowly for its rate of arithmetic.",
    )
    yield Finding.tested(
        "Sec. IV-B",
        "Fully connected layers do not",
        f"{span(products)} as long",
        max(products) < 1,
        "A CPU does far less arithmetic than a GPU in the time that a byte takes to move.",
    )
    ample = runs[AMPLE, "profile"].slowdown
    yield Finding.tested(
        "Sec. III-B3",
        "The pipeline's own bookkeeping costs next to nothing (here: under 5% when nothing moves)",
        f"{ample:.2f}x the time",
        ample < 1.05,
        "Under a budget the pool of output buffers is off, so the system clears new pages for every layer.",
    )
    cut = runs[PAPERS, "profile"]
    yield Finding.tested(
        "Sec. IV-B",
        "The pipeline cuts memory to 0.81 of the whole, with the same training",
        f"{cut.peak:.2f}, at a budget of {PAPERS}",
        cut.peak <= 0.81,
        "`offload` may pass its budget by 64 MiB, and uses that room.",
    )
    yield Finding.tested(
        "Sec. IV-B",
        "That makes a step 1.18x as long as with enough memory",
        f"{cut.slowdown:.2f}x",
        cut.slowdown <= 1.18 * MARGIN,
        "A thread copies on the cores that compute, where a GPU has an engine for it; and the buffer pool is off.",
    )
    means = {merge: geometric_mean(runs[share, merge].slowdown for share in _TIGHT) for merge in MERGES}
    stages = {merge: sum(runs[share, merge].stages for share in _TIGHT) for merge in MERGES}
    yield Finding.tested(
        "Sec. III-B3",
        "Merging layers into stages lowers the cost of waiting (here: by over 3% of a step); not measured there",
        f"{means['profile']:.2f}x in {stages['profile']} stages, against {means['none']:.2f}x in {stages['none']}",
        means["profile"] * _NOISE < means["none"],
        "A handover takes microseconds and each layer outlasts its transfer, so there is little waiting to remove.",
    )
    yield Finding.tested(
        "Sec. III-B3",
        "Stages chosen from a few timed steps are the best that fit (here: within 3%); not measured there",
        ", ".join(f"{merge} {mean:.2f}x" for merge, mean in means.items()),
        means["profile"] <= _NOISE * min(means.values()),
        "Two whole stages must fit at once, so the plan moves more bytes than the other ways do.",
    )
