"""Section III: a GCN on the Xeon and on the A100."""

import warnings
from collections.abc import Iterator
from itertools import pairwise
from timeit import repeat

import torch

from fusedgnn.data import load
from fusedgnn.papers.piuma.inference import HIDDEN, ON_GPU, Inference, gpu_bytes, layer_share, share
from fusedgnn.papers.piuma.machines import xeon
from fusedgnn.papers.study import Finding
from fusedgnn.papers.wording import changes, listed, span
from fusedgnn.sim import OGB_GRAPHS


def _measured_share(nodes: int, density: float, width: int = 256) -> float:
    edge_index = load(f"erdos-renyi:nodes={nodes},edges={2 * round(density * nodes**2 / 2)}").edge_index
    with warnings.catch_warnings(action="ignore"):  # that torch's sparse layouts are in beta
        matrix = torch.sparse_coo_tensor(edge_index, torch.ones(edge_index.shape[1]), (nodes, nodes)).to_sparse_csr()
    x, weight = torch.ones(nodes, width), torch.ones(width, width)
    sparse, dense = (min(repeat(work, number=1, repeat=5)) for work in (lambda: matrix @ x, lambda: x @ weight))
    return sparse / (sparse + dense)


def measured(quick: bool) -> Iterator[Finding]:
    """In a bandwidth model these two are algebra, so they are timed with torch's own products."""
    nodes, density = (2**8, 2**-5) if quick else (2**14, 2**-10)
    for grows, fixed, cases in (
        ("density", "size", [(nodes, density * factor) for factor in (0.25, 1, 4)]),
        ("size", "density", [(round(nodes * factor), density) for factor in (0.25, 1, 4)]),
    ):
        shares = [_measured_share(*case) for case in cases]
        claim = f"On a CPU, SpMM's share of a layer grows with {grows}, at a fixed {fixed}"
        holds, cause = all(low < high for low, high in pairwise(shares)), "A busy machine can cause this"
        yield Finding.tested("Fig. 2", claim, f"Measured: {span(shares)}", holds, cause, rule="At two fourfold steps")


def on_xeon(inference: Inference) -> Iterator[Finding]:
    def trend(name: str, part: str) -> tuple[float, float]:
        return share(inference.on_xeon(name, HIDDEN[0]), part), share(inference.on_xeon(name, HIDDEN[-1]), part)

    def misses(name: str, width: int) -> float:
        return 1 - xeon().hits(inference.shape(name), width)[-1]

    shares = {name: layer_share(*OGB_GRAPHS[name]) for name in ("arxiv", "collab")}
    claim, rule = "On sparse graphs, SpMM's share of a layer is moderate", "Under 60% at width 256"
    cause = "Dense products are assumed to reach 80% of the peak"
    yield Finding.tested("Fig. 2", claim, listed(shares), max(shares.values()) < 0.6, cause, rule=rule)

    shares = {name: trend(name, "SpMM")[1] for name in ("ppa", "products", "ddi", "proteins", "papers")}
    claim, rule = "SpMM dominates on large or dense graphs", "Over 80% at width 256"
    cause = "The model gathers at the streaming rate, even across sockets"
    yield Finding.tested("Fig. 3", claim, listed(shares), min(shares.values()) > 0.8, cause, rule=rule)
    shares = {name: shares[name] for name in ("ppa", "products")}
    claim, holds = "It takes 80 to 90% on two of them", all(0.8 <= each <= 0.9 for each in shares.values())
    yield Finding.tested("V-B", claim, listed(shares), holds, rule="So at width 256")

    pairs = {name: trend(name, "SpMM") for name in ("ddi", "proteins")}
    claim, rule = "On graphs that fit the cache when narrow, its share grows with width", "From width 8 to 256"
    cause, holds = "The assumed output widths keep the last SpMM wide", all(low < high for low, high in pairs.values())
    yield Finding.tested("Fig. 3", claim, changes(pairs), holds, cause, rule=rule)

    pairs = {name: (misses(name, HIDDEN[0]), misses(name, HIDDEN[-1])) for name in ("products", "papers")}
    claim, rule = "On large graphs, the share of gathers off the chip grows little with width", "Under 25 points"
    cause, holds = "L3 holds 40% of products' narrow rows", all(high - low < 0.25 for low, high in pairs.values())
    yield Finding.tested("III-C", claim, changes(pairs), holds, cause, rule=rule)

    claim, ours = "Glue's share grows with width", changes({"papers": trend("papers", "glue")})
    yield Finding.by_construction("Fig. 3", claim, ours, "Only hidden layers have glue")
    yield Finding.by_construction("III-C", "Caches help less as graphs grow", "", "True of any cache")


def on_a100(inference: Inference) -> Iterator[Finding]:
    sizes = {name: gpu_bytes(name, HIDDEN[-1]) / 1e9 for name in OGB_GRAPHS}
    ours = f"papers {sizes.pop('papers'):.0f} GB, the others at most {max(sizes.values()):.0f}"
    yield Finding.tested(
        "Fig. 4", "All but papers fit the A100", ours, list(sizes) == ON_GPU, rule="40 GB at width 256"
    )

    runs = [inference.on_a100(name, hidden) for name in ON_GPU for hidden in HIDDEN]
    count = sum(seconds["offload"] == max(seconds.values()) for seconds in runs)
    claim, rule = "Offload is then its main cost", "The largest in most runs"
    yield Finding.tested("Fig. 4", claim, f"In {count} of {len(runs)}", 2 * count > len(runs), rule=rule)
    claim = "Its kernels' share and its speed-up grow with width"
    yield Finding.by_construction("Fig. 4, 9", claim, "", "The offload is fixed")

    runs = [inference.on_a100("papers", hidden) for hidden in HIDDEN]
    alone, both = ([share(run, *parts) for run in runs] for parts in (["sampling"], ["sampling", "offload"]))
    claim, rule = "On papers, sampling dominates", "Over 75% at every width, and over 99% with offload"
    holds, cause = min(alone) > 0.75 and min(both) > 0.99, "The sampler's rates are assumed"
    yield Finding.tested("Fig. 4", claim, f"{span(alone)}; {span(both, '.1%')}", holds, cause, rule=rule)
    slower = [1 / inference.a100_speedup("papers", hidden) for hidden in HIDDEN]
    claim, rule = "There it is much slower than the Xeon", "Over 2 times at every width"
    yield Finding.tested("V-B", claim, f"{span(slower, '.0f')} times", min(slower) > 2, rule=rule)

    speedup, count = inference.a100_speedup, len(ON_GPU)
    loses, wins = sum(speedup(n, HIDDEN[0]) < 1 for n in ON_GPU), sum(speedup(n, HIDDEN[-1]) > 1 for n in ON_GPU)
    claim, ours = "Elsewhere it loses when narrow, and wins when wide", f"Of {count}, loses {loses} and wins {wins}"
    yield Finding.tested("Fig. 9", claim, ours, 2 * min(loses, wins) > count, rule="Each on most graphs")
