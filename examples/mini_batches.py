"""Train GraphSAGE on sampled neighbourhoods, with neither pyg-lib nor torch-sparse installed."""

import torch
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE

import fusedgnn as fg
from fusedgnn.sampling import NeighborLoader

torch.manual_seed(0)
data = fg.load("demo")
loader = NeighborLoader(data, num_neighbors=[10, 5], input_nodes=data.train_mask, batch_size=128, shuffle=True)
model = fg.accelerate(GraphSAGE(data.num_features, 32, num_layers=2, out_channels=int(data.y.max()) + 1))
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(5):
    for batch in loader:
        optimiser.zero_grad()
        seeds = slice(batch.batch_size)  # the nodes that the batch was sampled for come first
        F.cross_entropy(model(batch.x, batch.edge_index)[seeds], batch.y[seeds]).backward()
        optimiser.step()

correct = model(data.x, data.edge_index).argmax(1) == data.y
print(f"test accuracy: {correct[data.test_mask].float().mean():.3f}")
