"""Our GCN's inference time beside its projection from this machine's measured rates, on the graphs of over 1M edges."""

import math
import statistics
from functools import partial

import torch
from common import located
from torch_geometric.nn.models import GCN

import fusedgnn as fg
from fusedgnn.bench.runner import interleave
from fusedgnn.sim.profiling import Host, project, project_gcn

GRAPHS = ("ogbl_ddi", "ego-twitter.mtx.gz", "web-NotreDame.txt.gz", "meshes/mdual.graph")
FEATURES, WIDTHS, CLASSES = 128, (32, 128, 256), 40

host = Host.measure()
without_caches = host.replace(l2_mb=1e-9, l3_mb=1e-9)
rates = f"{host.memory_gbps:.0f} GB/s and {host.gflops:.0f} GFLOP/s"
print(f"Three layers, {FEATURES} features, {CLASSES} classes, {torch.get_num_threads()} threads. Measured: {rates}.\n")
print("| Graph | Width | Measured, ms | Projected, ms | Ratio | From counts alone | Without caches |")
print("|---|--:|--:|--:|--:|--:|--:|")
errors = []
for name in GRAPHS:
    data = fg.load(located(name))
    x = torch.randn(data.num_nodes, FEATURES)
    models = {width: fg.accelerate(GCN(FEATURES, width, 3, CLASSES)).eval() for width in WIDTHS}
    with torch.no_grad():
        samples = interleave({width: partial(model, x, data.edge_index) for width, model in models.items()}, 3, 7)
    for width, model in models.items():
        measured = statistics.median(samples[width])
        full, uncached = project(model, x, data.edge_index, devices=[host, without_caches])
        (counted,) = project_gcn(data.num_nodes, data.num_edges, (FEATURES, width, width, CLASSES), devices=host)
        ratios = " | ".join(f"{each.seconds / measured:.2f}" for each in (full, counted, uncached))
        print(f"| {data.name} | {width} | {measured * 1e3:.1f} | {full.seconds * 1e3:.1f} | {ratios} |", flush=True)
        errors.append(math.exp(abs(math.log(full.seconds / measured))))
print(f"\nThe worst error is {max(errors):.2f}x; {sum(error <= 2 for error in errors)} of {len(errors)} are within 2x.")
