"""Whole models in plain indexing, eager and compiled; and what `accelerate` costs a model with no graph."""

import copy
import warnings

import torch
from common import PHOTO, cases, milliseconds, speedup
from torch import nn

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(2))

    def forward(self, x):
        return (x + self.norms[1](self.convs[1](self.norms[0](self.convs[0](x)).relu()))).relu()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(1000, 128), nn.Linear(128, 1000)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 4)

    def forward(self, tokens):
        return self.head(self.encoder(self.words(tokens)))


def cost(stock, x):
    models = (stock, fg.accelerate(copy.deepcopy(stock)))
    steps = {i: lambda model=model: model(x).square().mean().backward() for i, model in enumerate(models)}
    with warnings.catch_warnings(action="ignore"):
        before, after = medians(steps, 4, repeats=20).values()
    return after / before


simple = cases("plain_models", "plain --models mean,attention,rotate,link-decoder", PHOTO)
rows = []
for case in simple + cases("plain_networks", "plain --models meshgraphnet,egnn,painn --peers eager", PHOTO):
    gains = case["speedups"]
    compiled = f"{gains['inductor'] / gains['fusedgnn-compiled']:.1f}x" if "inductor" in gains else ""
    rows.append((case["model"], case["width"], milliseconds(case), speedup(case, "eager"), compiled))
print(table(("Model", "Width", "ms", "vs eager", "Our back end vs Inductor"), rows))
resnet = cost(nn.Sequential(*(Block(32) for _ in range(8))), torch.randn(8, 32, 16, 16))
transformer = cost(Language(), torch.randint(1000, (8, 64)))
print(f"\nAccelerated, a small ResNet takes {resnet:.2f} of its time, and a small Transformer {transformer:.2f}.")
