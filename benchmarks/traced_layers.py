"""Layers that `accelerate` traces, beside their stock selves: five on ego-Twitter, then every one on Cora."""

import copy
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from common import TWITTER, located
from pyg_convolutions import CONVOLUTIONS, build, inputs, tensors_in
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

import fusedgnn as fg
from fusedgnn.bench import checks, memory
from fusedgnn.bench.runner import interleave

WIDTH = 64
LARGE = ("APPNP", "AGNNConv", "ResGatedGraphConv", "CGConv", "custom gated")


class Gated(MessagePassing):
    def __init__(self, width: int) -> None:
        super().__init__(aggr="mean")
        self.gate = nn.Linear(2 * width, width)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return torch.sigmoid(self.gate(torch.cat([x_i, x_j], dim=-1))) * x_j


def steps(name: str, data: object) -> dict[str, Callable[[], Sequence[Tensor]]]:
    """Forward and backward of one layer, stock and accelerated, on the same weights and features."""
    torch.manual_seed(0)
    x = torch.randn(data.num_nodes, WIDTH, requires_grad=True)
    stock = build(name, WIDTH).eval() if name in CONVOLUTIONS else Gated(WIDTH)
    arguments = inputs(name if name in CONVOLUTIONS else "GCNConv", x, data.edge_index)
    upstream = [torch.randn_like(out) for out in tensors_in(fg.accelerate(copy.deepcopy(stock))(**arguments))]

    def step(layer: nn.Module) -> Sequence[Tensor]:
        outputs, learned = tensors_in(layer(**arguments)), [*tensors_in(arguments), *layer.parameters()]
        gradients = torch.autograd.grad(outputs, learned, upstream, allow_unused=True)
        return [*(output.detach() for output in outputs), gradients[0]]

    fused = fg.accelerate(copy.deepcopy(stock))
    return {"stock": lambda: step(stock), "fused": lambda: step(fused)}


def milliseconds(name: str, data: object, budget: float) -> tuple[float, float]:
    rivals = steps(name, data)
    checks.compare(rivals["fused"](), rivals["stock"](), name, kinked=True)
    samples = interleave(rivals, budget, repeats=3)
    return statistics.median(samples["stock"]) * 1e3, statistics.median(samples["fused"]) * 1e3


def peak_mib(name: str, rival: str) -> float:
    step = steps(name, fg.load(located(TWITTER[0])))[rival]
    fg.graph.cache.clear()  # building the graph counts
    before = memory.reset_peak()
    step()
    return (memory.peak() - before) / 2**20


def main() -> None:
    twitter, cora = fg.load(located(TWITTER[0])), fg.load(located("cora"))
    print("| Layer | Stock ms | Fused ms | Speed-up | Stock MiB | Fused MiB |\n|---|--:|--:|--:|--:|--:|")
    for name in LARGE:
        stock, fused = milliseconds(name, twitter, budget=0)
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
            peaks = " | ".join(f"{peak:,.0f}" for peak in fresh.map(peak_mib, [name] * 2, ["stock", "fused"]))
        print(f"| {name} | {stock:,.0f} | {fused:,.0f} | {stock / fused:.1f}x | {peaks} |", flush=True)

    ratios = {}
    for name in CONVOLUTIONS:
        try:
            stock, fused = milliseconds(name, cora, budget=0.8)
        except ImportError:
            continue
        ratios[name] = stock / fused
    print(f"\nOn Cora, {len(ratios)} layers: geometric mean {statistics.geometric_mean(ratios.values()):.2f}x.")
    print(", ".join(f"{name} {ratios[name]:.2f}x" for name in sorted(ratios, key=ratios.__getitem__)))


if __name__ == "__main__":
    main()
