"""Where a training step's time goes, beside this machine's limits for arithmetic and bandwidth."""

import math
import statistics
import time
from collections import Counter
from functools import partial

import torch
from common import PHOTO, TWITTER, located
from torch_geometric.nn import GCN

import fusedgnn as fg
from fusedgnn.backends.cpu.backend import _Executable
from fusedgnn.backends.tuning import observing
from fusedgnn.bench import models, training
from fusedgnn.bench.case import OURS, Spec
from fusedgnn.bench.roofline import limits
from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload
from fusedgnn.ops.dense import _Linear
from fusedgnn.program.products import with_products

PARTS = ("edges", "products", "chains")
seconds, work = Counter(), Counter()


def timed(owner, name, part_of):
    function = getattr(owner, name)

    def run(*args):
        start, before = time.perf_counter(), seconds.total()
        result = function(*args)
        elapsed = time.perf_counter() - start - (seconds.total() - before)  # they may call one another
        seconds[part_of(*args)] += elapsed
        return result

    setattr(owner, name, run if owner is _Executable else staticmethod(run))


def of_forward(ctx, x, weight, *_):
    work["node flops"] += 2 * len(x) * weight.numel() * (1 + sum(ctx.needs_input_grad[:2]))
    return "products"


def count(name, launch):
    step, edges = launch.step, launch.layout.num_edges * (not name.startswith("chain"))
    extents = dict(zip(step.program.axes, step.extents, strict=True))
    work["gathered bytes"] += edges * sum(step.inputs[i].bytes for i in step.gathered)
    for value in with_products(step.program).nodes:
        if value.op in ("product", "outer"):
            work["edge flops"] += 2 * edges * math.prod(map(extents.get, {*value.args[0].axes, *value.args[1].axes}))


class Normalised(GCN):
    """PyG's model, with BatchNorm and dropout between its layers."""

    def __init__(self):
        super().__init__(128, 128, 3, models.CLASSES, dropout=0.5, norm="batch_norm")

    def forward(self, x, edge_index, **_):
        return super().forward(x, edge_index)


def normalised_step(graph):
    spec, model = Spec("layers", 128), Normalised()
    batches = training.make_batches(spec, model, graph)
    return training.training_step(spec, model, batches, partial(fg.accelerate, exact_dropout=False))


def step_of(family, name, graph):
    return training.build(Spec(family, 128, True, model=name), graph).rivals[OURS].prepare()


def row(name, step):
    for _ in range(4):
        step()
    work.clear()
    with observing(count):
        step()
    once, samples = work.copy(), []
    for _ in range(5):
        seconds.clear()
        start = time.perf_counter()
        step()
        samples.append([time.perf_counter() - start, *(seconds[part] for part in PARTS)])
    whole, *parts = map(statistics.median, zip(*samples, strict=True))
    shares = [f"{each / whole:.0%}" for each in (*parts, whole - sum(parts))]
    peak, on_edges = roofs["flops_per_second"], once["edge flops"] / parts[0]
    edges = f"{on_edges / peak:.0%} of peak" if on_edges else f"{once['gathered bytes'] / parts[0] / 1e9:.0f} GB/s"
    products = f"{once['node flops'] / parts[1] / peak:.0%} of peak" if parts[1] else ""
    return name, *shares, edges, products


timed(_Executable, "__call__", lambda self, *_: "chains" if self.job.program.name.startswith("chain") else "edges")
timed(_Linear, "forward", of_forward)
timed(_Linear, "backward", lambda *_: "products")
roofs, (twitter, photo) = limits(torch.get_num_threads()), (Workload.load(located(name)) for name in TWITTER + PHOTO)
rows = [row("gcn-norm-dropout", normalised_step(twitter))]
rows += [row(name, step_of("layers", name, twitter)) for name in ("gcn", "sage-mean", "gat", "transformer")]
rows += [row(name, step_of("edges", name, photo)) for name in ("two-layers", "meshgraphnet")]
print(
    table(("Model", "Edge kernels", "Node products", "Chains", "The rest", "Edge kernels run at", "Products at"), rows)
)
print(
    f"\nThe limits on {roofs['threads']} threads: {roofs['flops_per_second'] / 1e9:.0f} GFLOP/s from registers, "
    f"and {roofs['bytes_per_second'] / 1e9:.0f} GB/s from memory."
)
