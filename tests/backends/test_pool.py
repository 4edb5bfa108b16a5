import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import fusedgnn as fg
from fusedgnn.backends import memory, pool

SHAPE = (1024, 1024)


@pytest.fixture(autouse=True)
def _empty_pool(monkeypatch):
    monkeypatch.setattr(pool, "_budgets", weakref.WeakSet())  # other tests may have left one behind
    fg.empty_cache()


def new(rows=SHAPE[0]):
    return memory.empty((rows, SHAPE[1]), torch.float32)


def test_a_freed_buffer_is_used_again_until_the_pool_is_emptied():
    first = StorageWeakRef(new().untyped_storage())
    assert StorageWeakRef(new().untyped_storage()) == first
    fg.empty_cache()
    assert first.expired()


@pytest.mark.parametrize(
    "keep",
    [
        lambda x: x,
        lambda x: x[5:].detach(),
        lambda x: x.numpy(),
        lambda x: x.untyped_storage(),
        memory.snapshot,
        lambda x: torch._lazy_clone(x),
        lambda x: torch.from_dlpack(x),
        lambda x: x.share_memory_(),
    ],
)
def test_whatever_still_refers_to_a_buffer_keeps_its_values(keep):
    kept = keep(new().fill_(1))
    graph = fg.Graph.from_edge_index(torch.arange(SHAPE[0]).repeat(2, 1))
    for _ in range(3):
        assert fg.spmm(graph, torch.full(SHAPE, 2.0)).eq(2).all()
    values = torch.empty(0).set_(kept) if isinstance(kept, torch.UntypedStorage) else torch.as_tensor(kept)
    assert values.eq(1).all()


@pytest.mark.parametrize("change", [lambda x: x.resize_(2048, 1024), torch.Tensor.share_memory_, torch.Tensor.numpy])
def test_a_buffer_that_was_changed_is_not_handed_out(change):
    change(new())
    storage = new().untyped_storage()
    assert (storage.nbytes(), storage.is_shared(), storage.resizable()) == (4 * 2**20, False, True)


def test_nothing_is_kept_while_a_budget_lives():
    budget = torch.nn.Module()
    pool.suspend_for(budget)
    storage = StorageWeakRef(new().untyped_storage())
    del budget
    kept = StorageWeakRef(new().untyped_storage())
    assert (storage.expired(), kept.expired()) == (True, False)


def test_the_pool_holds_little_more_than_was_in_use_at_once():
    storages = [weakref.ref(new(rows).untyped_storage()) for rows in range(1000, 1100)]
    assert sum(each() is not None for each in storages) == 1
    with pool.bypassed():
        storage = StorageWeakRef(new().untyped_storage())
    assert storage.expired()
