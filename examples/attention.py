"""Attention over a graph's edges: in one kernel, and in three steps that expose the weights."""

import torch

import fusedgnn as fg

torch.manual_seed(0)
data = fg.load("demo")
graph = fg.Graph.from_edge_index(data.edge_index, data.num_nodes)
heads, width = 4, 16
project = torch.nn.Linear(data.num_features, 3 * heads * width)
query, key, value = project(data.x).view(-1, 3, heads, width).unbind(1)

out = fg.attention(graph, query, key, value)  # [nodes, heads, width]

weights = fg.edge_softmax(graph, fg.sddmm(graph, key, query) / width**0.5)  # [edges, heads], in edge_index's order
in_steps = torch.stack([fg.spmm(graph, value[:, head], weights[:, head]) for head in range(heads)], dim=1)
print(f"largest difference: {(out - in_steps).abs().max():.1e}")
