"""A PyG program with one changed import."""

import torch
import torch.nn.functional as F

import fusedgnn as fg
from fusedgnn.nn import GCNConv  # was: from torch_geometric.nn import GCNConv


class GCN(torch.nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.first, self.second = GCNConv(features, 32), GCNConv(32, classes)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


torch.manual_seed(0)
data = fg.load("demo")
model = GCN(data.num_features, int(data.y.max()) + 1)
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(30):
    optimiser.zero_grad()
    F.cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]).backward()
    optimiser.step()

correct = model(data.x, data.edge_index).argmax(1) == data.y
print(f"test accuracy: {correct[data.test_mask].float().mean():.3f}")
