"""Predict what a user buys next, from a typed graph in which no batch sees its own future."""

import time

import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero

import fusedgnn as fg
from fusedgnn.sampling import LinkNeighborLoader

torch.manual_seed(0)
USERS, ITEMS, PURCHASES, GENRES, WIDTH = 1000, 800, 20_000, 8, 128
BUYS = ("user", "buys", "item")

# Each user buys from one genre. Only items have features, so a user's taste shows only in earlier purchases.
users, day = torch.randint(USERS, (PURCHASES,)), torch.arange(PURCHASES)
items = torch.randint(ITEMS // GENRES, (PURCHASES,)) * GENRES + users % GENRES
data = HeteroData()
data["user"].x = torch.ones(USERS, GENRES)
data["item"].x = F.one_hot(torch.arange(ITEMS) % GENRES) + 0.1 * torch.randn(ITEMS, GENRES)
data[BUYS].edge_index, data[BUYS].time = torch.stack([users, items]), day
data["item", "rev_buys", "user"].edge_index, data["item", "rev_buys", "user"].time = torch.stack([items, users]), day


def loader(links, **options):
    return LinkNeighborLoader(
        data,
        num_neighbors=[5, 3],
        edge_label_index=(BUYS, data[BUYS].edge_index[:, links]),
        edge_label_time=day[links] - 1,  # an edge of the same time could be drawn, and that would be the answer
        time_attr="time",
        neg_sampling_ratio=1.0,
        batch_size=128,
        **options,
    )


def scores(batch):
    z, (user, item) = model(batch.x_dict, batch.edge_index_dict), batch[BUYS].edge_label_index
    return (z["user"][user] * z["item"][item]).sum(-1)


model = fg.accelerate(to_hetero(GraphSAGE(GENRES, WIDTH, num_layers=2), data.metadata()))
optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
start, training = time.perf_counter(), 0.0
for batch in loader(slice(14_000, 18_000), shuffle=True):
    before = time.perf_counter()
    optimiser.zero_grad()
    F.binary_cross_entropy_with_logits(scores(batch), batch[BUYS].edge_label).backward()
    optimiser.step()
    training += time.perf_counter() - before
print(f"sampling's share of a step: {1 - training / (time.perf_counter() - start):.0%}")

with torch.no_grad():
    correct = torch.cat([(scores(batch) > 0) == batch[BUYS].edge_label for batch in loader(slice(18_000, None))])
print(f"test accuracy: {correct.float().mean():.3f}")
