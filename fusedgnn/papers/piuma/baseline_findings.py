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

_NO_SAMPLER = "The host's sampler is not modelled"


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
        yield Finding.tested(
            "Fig. 2",
            f"On a CPU, SpMM's share of a layer grows with {grows}, at a fixed {fixed}",
            f"Measured: {span(shares)} over 16 times the {grows}",
            all(low < high for low, high in pairwise(shares)),
            "The times on this machine do not follow the edges; a busy machine can cause that",
        )


def modelled(inference: Inference) -> Iterator[Finding]:
    yield from _on_xeon(inference)
    yield from _on_a100(inference)


def _on_xeon(inference: Inference) -> Iterator[Finding]:
    def trend(name: str, part: str) -> tuple[float, float]:
        return share(inference.on_xeon(name, HIDDEN[0]), part), share(inference.on_xeon(name, HIDDEN[-1]), part)

    def misses(name: str, width: int) -> float:
        return 1 - xeon().hits(inference.shape(name), width)[-1]

    shares = {name: layer_share(*OGB_GRAPHS[name]) for name in ("arxiv", "collab")}
    claim = "SpMM takes under 60% of a layer of width 256 on arxiv and collab"
    cause = "The model's dense products run at 80% of the peak. The paper's shares need about 60%"
    yield Finding.tested("Fig. 2", claim, listed(shares), max(shares.values()) < 0.6, cause)

    shares = {name: trend(name, "SpMM")[1] for name in ("ppa", "products", "ddi", "proteins", "papers")}
    claim = "SpMM takes over 80% on ppa, products, ddi, proteins and papers (tested at width 256)"
    cause = "The model gathers at the streaming rate, even across sockets. papers needs an SpMM 1.5 times as slow"
    yield Finding.tested("Fig. 3", claim, listed(shares), min(shares.values()) > 0.8, cause)
    shares = {name: shares[name] for name in ("ppa", "products")}
    claim = "It takes 80 to 90% on ppa and products at width 256"
    yield Finding.tested("Fig. 3, V-B", claim, listed(shares), all(0.8 <= each <= 0.9 for each in shares.values()))

    pairs = {name: trend(name, "SpMM") for name in ("ddi", "proteins")}
    claim = "ddi and proteins fit the cache when narrow, so their SpMM share grows from width 8 to 256"
    cause = "ddi has no features. Its assumed input width of 256 keeps the first SpMM wide; at 64 the claim holds"
    yield Finding.tested("Fig. 3", claim, changes(pairs), all(low < high for low, high in pairs.values()), cause)

    pairs = {name: (misses(name, HIDDEN[0]), misses(name, HIDDEN[-1])) for name in ("products", "papers")}
    claim = "On products and papers, the share of gathers that leave the chip grows little with width (under 25 points)"
    cause = "At width 8, L3 holds 40% of products' rows. The paper infers this claim from times, not from counters"
    holds = all(high - low < 0.25 for low, high in pairs.values())
    yield Finding.tested("III-C", claim, changes(pairs), holds, cause)

    low, high = trend("papers", "glue")
    claim = "On papers, glue's share grows with width"
    yield Finding.tested("Fig. 3", claim, f"From {low:.0%} to {high:.0%}", low < high)
    yield Finding.untestable("III-C", "Caches help less as graphs grow", "Any model of a cache has this built in")


def _on_a100(inference: Inference) -> Iterator[Finding]:
    sizes = {name: gpu_bytes(name, HIDDEN[-1]) / 1e9 for name in OGB_GRAPHS}
    ours = f"papers needs {sizes.pop('papers'):.0f} GB, the others at most {max(sizes.values()):.0f}"
    yield Finding.tested("Fig. 4", "Every graph but papers fits the A100's 40 GB", ours, list(sizes) == ON_GPU)

    runs = [inference.on_a100(name, hidden) for name in ON_GPU for hidden in HIDDEN]
    count = sum(seconds["offload"] == max(seconds.values()) for seconds in runs)
    claim = "Offload is the A100's main cost (the largest in most runs)"
    yield Finding.tested("Fig. 4", claim, f"The largest in {count} of {len(runs)}", 2 * count > len(runs))
    reason = "The offload is fixed by assumption, so this follows"
    yield Finding.untestable("Fig. 4", "The A100's kernels take a larger share as width grows", reason)
    claim = "On papers, sampling takes over 75% of the A100's time, and with offload over 99%"
    yield Finding.untestable("Fig. 4", claim, _NO_SAMPLER)
    yield Finding.untestable("III-C, V-B", "On papers, the A100 is much slower than the Xeon", _NO_SAMPLER)
