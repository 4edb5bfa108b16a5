import pytest
import torch
from torch_geometric.data import Batch, Data


@pytest.fixture
def communities():
    """120 nodes in 3 classes; edges stay within a class, and the features are too noisy to tell it alone."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(120) % 3
    upper = ((torch.rand(120, 120, generator=generator) < 0.25) & (y[:, None] == y)).triu(1)
    x = torch.randn(120, 6, generator=generator) + 1.5 * torch.eye(3, 6)[y]
    return Data(x=x, y=y, edge_index=(upper | upper.T).nonzero().T.contiguous(), num_nodes=120)


@pytest.fixture
def shapes():
    """40 graphs without node features: rings (class 0) and stars (class 1)."""
    graphs = []
    for index in range(40):
        nodes = torch.arange(5 + index % 7)
        edges = torch.stack([nodes, nodes.roll(1)]) if index % 2 == 0 else torch.stack([nodes[1:], 0 * nodes[1:]])
        edges = torch.cat([edges, edges.flip(0)], dim=1)
        attributes = edges.T.float()
        graphs.append(Data(edge_index=edges, edge_attr=attributes, y=torch.tensor([index % 2]), num_nodes=len(nodes)))
    return Batch.from_data_list(graphs)
