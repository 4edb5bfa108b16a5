"""How long the PIUMA simulator takes on ego-Twitter at 32 cores, and how far its sampled runs are from full ones."""

import time

from common import TWITTER, located

import fusedgnn as fg

SAMPLES = (100_000, 1_000_000)

data = fg.load(located(TWITTER[0]))
graph, device = fg.Graph.from_edge_index(data.edge_index, data.num_nodes), fg.sim.Piuma(cores=32)
print(f"ego-Twitter, {graph.num_edges:,} edges, float32, 32 cores.\n")
titles = ["kernel", "parallel", "width", "wall s", "CPU s", "simulated ms", "of the model"]
titles += [f"error from {sample:,} edges" for sample in SAMPLES]
print("|", " | ".join(titles), "|\n|---|---|" + "--:|" * (len(titles) - 2))
for kernel, parallel, width in (
    ("dma", "edge", 8),
    ("dma", "edge", 64),
    ("dma", "edge", 256),
    ("dma", "vertex", 64),
    ("unrolled", "edge", 8),
):
    options = {"kernel": kernel, "parallel": parallel}
    wall, cpu = time.perf_counter(), time.process_time()
    full = fg.sim.simulate_spmm(graph, width, device, **options)
    cells = [kernel, parallel, str(width), f"{time.perf_counter() - wall:.1f}", f"{time.process_time() - cpu:.1f}"]
    cells += [f"{full.seconds * 1e3:.2f}", f"{full.model_fraction:.0%}"]
    sampled = (fg.sim.simulate_spmm(graph, width, device, sample=sample, **options) for sample in SAMPLES)
    print("|", " | ".join(cells + [f"{run.seconds / full.seconds - 1:+.1%}" for run in sampled]), "|", flush=True)
