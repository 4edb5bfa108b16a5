"""Our classes stay out of registries, and converting a layer changes nothing else."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch_geometric import nn as pyg

import fusedgnn as fg
from tests.layer_cases import LAYERS, build, random_edges

NAMES = (*LAYERS, "RGCNConv", "DynamicEdgeConv")


def below(cls):
    return {cls}.union(*map(below, cls.__subclasses__()))


class Users(fg.nn.GCNConv):
    pass


@pytest.mark.parametrize("name", NAMES)
def test_a_registry_finds_no_namesake(name):
    ours, stock = getattr(fg.nn, name), getattr(pyg, name)
    assert issubclass(ours, stock)
    assert ours.__name__ == name
    found = [cls for cls in below(pyg.MessagePassing) if cls.__module__.startswith(("fusedgnn.nn", "torch_geometric"))]
    assert [cls for cls in found if cls.__name__ == name] == [stock]


def test_a_registry_finds_a_users_subclass_and_no_public_name_of_ours():
    names = [cls.__name__ for cls in below(pyg.MessagePassing) if cls.__module__.startswith("fusedgnn.nn")]
    assert len(names) == len(set(names))
    assert all(name.startswith("_") for name in names)
    assert Users in below(pyg.MessagePassing)


def test_a_later_patch_of_the_stock_class_is_seen():
    layer, x, index = fg.nn.GCNConv(5, 3, bias=False), torch.randn(11, 5), random_edges()
    assert layer(x, index).any()
    with mock.patch.object(pyg.GCNConv, "message", lambda self, x_j, edge_weight: 0 * x_j):
        assert not layer(x, index).any()


@pytest.mark.parametrize("explained", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_restore_gives_back_the_object_and_nothing_else_changes(name, explained):
    layer = build(pyg, name)
    if explained:  # which leaves the layer a `propagate` of its own
        layer.explain = True
        layer.explain = False
    sibling, classes = copy.copy(layer), (type(layer), pyg.MessagePassing)

    def others():
        return [dict(vars(each)) for each in (sibling, sibling.inspector, *classes)]

    own, before = list(vars(layer).items()), others()
    fg.accelerate(layer)
    assert type(layer) is getattr(fg.nn, name)
    assert others() == before
    loaded = fg.restore(pickle.loads(pickle.dumps(layer)))
    assert vars(loaded.inspector).keys() == vars(sibling.inspector).keys()
    assert type(loaded) is loaded.inspector._cls is type(fg.restore(layer)) is classes[0]
    assert (list(vars(layer).items()), others()) == (own, before)
