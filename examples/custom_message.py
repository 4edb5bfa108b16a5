"""Write a message in plain torch. It becomes one kernel, and so do its gradients."""

import torch

import fusedgnn as fg

torch.manual_seed(0)
data = fg.load("demo")
graph = fg.Graph.from_edge_index(data.edge_index, data.num_nodes)
weight = torch.rand(graph.num_edges, 1)
sharpness = torch.nn.Parameter(torch.ones(data.num_features))


def message(x_i, x_j, w):  # _i is the target, _j the source, and anything else belongs to the edge
    return w * torch.tanh(sharpness * (x_j - x_i))


out = fg.propagate(graph, message, reduce="sum", x=data.x, w=weight)
(gradient,) = torch.autograd.grad(out.square().mean(), sharpness)

# The same by gather and scatter, which stores several tensors of edges x features.
source, target = data.edge_index
plain = torch.zeros_like(out).index_add(0, target, message(data.x[target], data.x[source], weight))
(plain_gradient,) = torch.autograd.grad(plain.square().mean(), sharpness)
print(f"largest difference: {max((out - plain).abs().max(), (gradient - plain_gradient).abs().max()):.1e}")
