"""Speed up a stock PyG model in place, and see what ran."""

import torch
from torch_geometric.nn import GAT

import fusedgnn as fg

torch.manual_seed(0)
data = fg.load("demo")
model = GAT(data.num_features, hidden_channels=64, num_layers=2, heads=4)
before = model(data.x, data.edge_index)

fg.accelerate(model)  # the same parameters, hooks and state_dict; fg.restore(model) undoes it
with fg.explain() as log:
    after = model(data.x, data.edge_index)

for entry in log:
    print(entry.op, "ran fused on" if entry.fused else f"was not fused ({entry.reason}) on", entry.backend)
print(f"largest difference: {(after - before).abs().max():.1e}")
