import errno
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.streaming import BudgetError, offload, parse_size, scratch
from fusedgnn.streaming.stores import DiskStore
from fusedgnn.training.models import NodeEncoder
from fusedgnn.training.settings import Settings

ROWS, WIDTH = 256, 16
ACTIVATION = ROWS * WIDTH * 4
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def traffic(monkeypatch):
    """("write", sizes) and ("read", sizes), in the order in which they were started."""
    log, write, read = [], DiskStore.write, DiskStore.read
    monkeypatch.setattr(DiskStore, "write", lambda s, c: log.append(("write", list(map(len, c)))) or write(s, c))
    monkeypatch.setattr(DiskStore, "read", lambda s, e: log.append(("read", e.sizes)) or read(s, e))
    return log


def written(traffic):
    return sum(sum(sizes) for kind, sizes in traffic if kind == "write")


def perceptron(layers=8):
    torch.manual_seed(0)
    model = nn.Sequential(*[part for _ in range(layers) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())])
    return model, torch.randn(ROWS, WIDTH)


def assert_same_gradients(model, run, budget=2 * ACTIVATION, merge="size"):
    results = []
    for context in (nullcontext(), offload(model, budget, merge=merge)):
        torch.manual_seed(1)
        model.zero_grad()
        with context:
            run()
        results.append([parameter.grad for parameter in model.parameters()])
    assert any(gradient is not None and gradient.any() for gradient in results[0])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def open_files(folder, process="self"):
    links = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(OSError):
            links += [link] * str(link.readlink()).startswith(str(folder))
    return links


@pytest.mark.parametrize("name", ["gcn", "sage", "graphconv", "gin", "gat", "gatv2", "transformer"])
def test_the_training_models_keep_their_gradients(name, traffic):
    graph = Data(x=torch.randn(ROWS, WIDTH), edge_index=torch.randint(ROWS, (2, 2000)))
    heads = 2 if name in ("gat", "gatv2", "transformer") else None
    settings = Settings(model=name, layers=4, hidden=WIDTH, heads=heads, attention_dropout=heads and 0.2, norm="batch")
    model = NodeEncoder(fg.nn, settings, graph, 4)
    with fg.explain() as log:
        assert_same_gradients(model, lambda: model(graph).square().sum().backward())
    assert {entry.fused for entry in log} == {True}
    assert written(traffic) > 4 * ACTIVATION


def twice(model, x):
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()


def penalty(model, x):
    x = x.clone().requires_grad_()
    torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()


def oldest_first(model, x):
    for loss in [model(x * scale).sum() for scale in (1, 2, 3)]:
        loss.backward()


def views(model, x):
    for layer in model:
        x = layer(x)
        x = x * x.T[3].unsqueeze(1) + x[5:6].expand_as(x).sin() + x.view(torch.int32).bool() * x
    x.sum().backward()


def unusual(model, x):
    z = torch.complex(model(x), x)
    sparse = torch.eye(ROWS).to_sparse()
    torch.sparse.mm(sparse, (z.conj() * z.conj().imag).real).max(dim=1).values.bfloat16().exp().sum().backward()


def checkpointed(model, x):
    model(checkpoint(model, model(x), use_reentrant=False)).sum().backward()


def in_another_thread(model, x):
    thread = threading.Thread(target=model(x).sum().backward)
    thread.start()
    thread.join()


@pytest.mark.parametrize("use", [twice, penalty, oldest_first, views, unusual, checkpointed, in_another_thread])
def test_ways_of_using_autograd(use, traffic):
    model, x = perceptron()
    assert_same_gradients(model, lambda: use(model, x), 4 * ACTIVATION)
    assert written(traffic)
    for _ in range(5):  # timed, then planned
        assert_same_gradients(model, lambda: use(model, x), 4 * ACTIVATION, "profile")


def test_a_cell_that_changes_parts_of_a_saved_storage_behind_autograds_back(traffic):
    model, x = nn.GRU(WIDTH, WIDTH), torch.randn(12, ROWS, WIDTH)
    assert_same_gradients(model, lambda: model(x)[0].sum().backward(), 24 * ACTIVATION)
    assert written(traffic)


def test_backward_after_the_block_and_after_later_steps():
    model, x = perceptron()
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    with offload(model, 2 * ACTIVATION):
        loss = model(x).sum()
    with offload(model, 2 * ACTIVATION):
        model(-x).sum().backward()
    assert torch.equal(*torch.autograd.grad(loss, model[0].weight), *expected)


def test_each_activation_is_written_once_and_nothing_else_is(traffic):
    model, x = perceptron()  # Tanh and the next Linear save the same storage
    with offload(model, 2 * ACTIVATION):
        twice(model, x)
    assert 5 * ACTIVATION <= written(traffic) <= 8 * ACTIVATION
    assert all(sizes == [ACTIVATION] for _, sizes in traffic)


def test_what_fits_stays(traffic):
    model, x = perceptron()
    with offload(model, "1MiB"):
        model(x).sum().backward()
    assert not traffic


def test_small_layers_share_a_stage(traffic):
    model, x = perceptron(40)
    assert_same_gradients(model, lambda: model(x).sum().backward(), 16 * ACTIVATION)
    assert {len(sizes) for _, sizes in traffic} == {4}


def test_a_stage_is_read_while_the_layer_after_it_computes(traffic):
    model, x = perceptron()
    reads = []
    model[0].register_forward_hook(lambda *call: call[2].register_hook(lambda _: reads.append(len(traffic))) and None)
    model[2].register_forward_hook(lambda *call: call[2].register_hook(lambda _: reads.append(len(traffic))) and None)
    with offload(model, 2 * ACTIVATION):
        model(x).sum().backward()
    assert reads == [len(traffic)] * 2  # the first layer's activation was on its way before the second's Linear ran


@pytest.mark.parametrize("changed", ["activation", "view", "parameter", "input"])
def test_a_change_in_place_raises(changed):
    model, x = perceptron()
    with offload(model, 2 * ACTIVATION):
        hidden = model(x)
        loss = model(hidden).sum()
        with torch.no_grad():
            {"activation": hidden, "view": hidden[3], "parameter": model[2].weight, "input": x}[changed].add_(1)
        del hidden
        loss = loss + model(-x).sum()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_change_before_the_second_backward_raises():
    model, x = perceptron()
    with offload(model, 2 * ACTIVATION):
        out = model(x.requires_grad_())
        (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        out.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(gradient.sum(), model[-2].weight)


def test_a_small_budget_names_one_that_works():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 99), nn.Tanh(), nn.Linear(99, 1))
    x = torch.randn(ROWS, WIDTH)
    with pytest.raises(BudgetError, match="1KiB is too small: at least 198KiB") as caught, offload(model, "1KiB"):
        model(x).sum().backward()
    assert model[0].weight.grad is None
    assert_same_gradients(model, lambda: model(x).sum().backward(), caught.value.needed)


def test_a_full_disk_is_named_and_the_next_step_works(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, x = perceptron()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        with pytest.raises(OSError, match=r"the disk of .* is full"), offload(model, 2 * ACTIVATION):
            model(x).sum().backward()
    assert_same_gradients(model, lambda: model(x).sum().backward())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interruption_leaves_nothing_behind(error, traffic):
    def stop(*_):
        raise error

    model, x = perceptron()
    with model[-1].register_forward_hook(stop), pytest.raises(error), offload(model, 2 * ACTIVATION):
        model(x)
    traffic.clear()
    model(x).sum().backward()
    assert not traffic
    assert_same_gradients(model, lambda: model(x).sum().backward())


@linux
def test_the_file_is_reused_and_goes_with_the_model(tmp_path):
    model, x = perceptron()
    for _ in range(10):
        with offload(model, 2 * ACTIVATION, folder=tmp_path):
            model(x).sum().backward()
    assert 0 < open_files(tmp_path)[0].stat().st_size <= 10 * ACTIVATION
    assert not list(tmp_path.iterdir())
    del model
    gc.collect()
    assert not open_files(tmp_path)


KILLED = """
import sys, torch
from fusedgnn.streaming import offload
model = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(8)])
with offload(model, "8KiB", folder=sys.argv[1]):
    loss = model(torch.ones(1024, requires_grad=True)).sum()
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
@linux
def test_no_file_outlives_a_killed_process(tmp_path):
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        status = open_files(tmp_path, child.pid)[0].stat()
        child.send_signal(signal.SIGKILL)
    assert (status.st_nlink, status.st_size > 0, list(tmp_path.iterdir())) == (0, True, [])


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a tmpfs")
def test_a_folder_in_memory_is_not_a_disk(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with pytest.raises(ValueError, match="held in memory"), offload(nn.Tanh(), 1, folder=folder):
            pass
        monkeypatch.setattr(tempfile, "tempdir", folder)
        assert scratch.disk_folder(None) != Path(folder)


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match=r"must be a torch\.nn\.Module"), offload(len, 1):
        pass
    with pytest.raises(ValueError, match="is not a folder"), offload(nn.Tanh(), 1, folder=tmp_path / "missing"):
        pass


def test_sizes():
    sizes = {
        "2GiB": 2 << 30,
        " 1.5 gb ": 1_500_000_000,
        "512M": 512 << 20,
        "7": 7,
        "7B": 7,
        ".5Ki": 512,
        2e9: 2 * 10**9,
    }
    assert {text: parse_size(text) for text in sizes} == sizes
    for bad in ("", "GiB", "-1", "0", "2 GiBs", "1,5G", "2iB", 0, -5, 0.5, True, None, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="positive number of bytes"):
            parse_size(bad)


def test_the_running_layer_comes_out_of_the_budget(monkeypatch):
    def written(budget):
        sizes.clear()
        with offload(model, budget * x.nbytes):
            model(x).sum().backward()
        return sum(sizes) // x.nbytes

    model, x = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(11)]), torch.randn(64, 64, requires_grad=True)
    sizes, write = [], DiskStore.write
    monkeypatch.setattr(
        DiskStore, "write", lambda store, chunks: sizes.extend(map(len, chunks)) or write(store, chunks)
    )
    monkeypatch.setattr("fusedgnn.streaming.pages.anonymous_bytes", lambda: 0)
    assert written(12) == 0
    monkeypatch.setattr("fusedgnn.streaming.pipeline.SLACK", 1)
    assert written(12) >= 2
    with pytest.raises(BudgetError, match=r"48KiB is too small: at least 64KiB .* one layer's own tensors"):
        written(3)
    assert written(4) >= 10
