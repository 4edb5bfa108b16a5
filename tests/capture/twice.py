"""Run an experiment on stock and on accelerated code, in float64 and from one seed."""

import numpy as np
import torch

import fusedgnn as fg

NODES, EDGES, WIDTH = 30, 200, 8


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def graph():
    return random(NODES, WIDTH), torch.randint(NODES, (2, EDGES))


def summed(messages, targets):
    return messages.new_zeros(NODES, *messages.shape[1:]).index_add_(0, targets, messages)


def with_gradients(out, *owners):
    out.sin().sum().backward()
    leaves = [leaf for each in owners for leaf in (each.parameters() if isinstance(each, torch.nn.Module) else [each])]
    return [out.detach(), *(leaf.grad for leaf in leaves)]


def same(experiment, fuses=True, tolerance=None):
    """`experiment` is given the identity, and then `accelerate`. Returns the log of the second run."""
    results = []
    for convert in (lambda model: model, fg.accelerate):
        torch.manual_seed(0)
        np.random.seed(0)
        with fg.explain() as log:
            results.append((experiment(convert), torch.get_rng_state()))
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    assert not fuses or any(entry.fused for entry in log)
    assert not [entry.reason for entry in log if entry.reason.startswith("internal error")]
    return log
