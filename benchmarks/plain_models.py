"""Whole models in plain indexing, eager and compiled; and what `accelerate` costs a model with no graph."""

import copy
import json
import statistics
import warnings

import torch
from common import RESULTS, table
from torch import nn

import fusedgnn as fg
from fusedgnn.bench.timing import interleave

PHOTO = ("amazon-photo.npz",)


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
        samples = interleave(steps, 10, repeats=20)
    return statistics.median(samples[1]) / statistics.median(samples[0])


table("plain_models", "plain --models mean,attention,rotate,link-decoder", PHOTO)
speedups = [case["speedups"] for case in json.loads((RESULTS / "plain_models.json").read_text())["cases"]]
gain = statistics.geometric_mean(each["inductor"] / each["fusedgnn-compiled"] for each in speedups)
print(f"In the geometric mean, the back end is {gain:.1f}x as fast as Inductor.\n", flush=True)
table("plain_networks", "plain --models meshgraphnet,egnn,painn --peers eager,message-passing", PHOTO)
table("plain_schnet", "plain --models schnet-forces --widths 64", PHOTO)
resnet = cost(nn.Sequential(*(Block(32) for _ in range(8))), torch.randn(8, 32, 16, 16))
transformer = cost(Language(), torch.randint(1000, (8, 64)))
print(f"Accelerated, a small ResNet takes {resnet:.3f} of its time, and a small Transformer {transformer:.3f}.")
