"""A stored file with a changed byte is refused, or else gives what the whole file gives."""

import random
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.distributed import load_shard, write_shards
from fusedgnn.partition import Partition, storage
from fusedgnn.training.checkpoint import Checkpoint
from fusedgnn.training.saved import SavedModel
from tests.slow import slow

HERE = Path(__file__).parent


def plain(value):
    """Something that `==` compares bit for bit."""
    if isinstance(value, torch.Tensor | np.ndarray):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    if isinstance(value, dict | Data):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def checkpoint(folder):
    return Path(shutil.copy(HERE / "checkpoint-1.pt", folder)), lambda path: asdict(Checkpoint.load(path))


def model(folder):
    return Path(shutil.copy(HERE / "model-1.pt", folder)), lambda path: asdict(SavedModel.load(path))


def partition(folder):
    return Path(shutil.copy(HERE / "partition-v1.npz", folder)), storage.read


def shard(folder):
    """Its features are more than `zipfile` reads ahead, and may have any width."""
    nodes = torch.arange(40)
    edges = torch.stack([nodes, (nodes + 1) % 40])
    data = Data(x=torch.arange(40 * 99.0).view(40, 99), y=nodes, edge_index=edges, num_nodes=40)
    data.link_split = {"train": {"edge": edges.T}}
    (path,) = write_shards(data, Partition.from_assignment(fg.Graph.from_edge_index(edges, 40), nodes * 0, 1), folder)
    return path, lambda path: vars(load_shard(path.parent))


def flips(content, count):
    """Bits anywhere, and as many where a change could pass for another file: in the directory and in shapes."""
    rng, directory = random.Random(0), content.index(b"PK\1\2")
    shapes = [at for match in re.finditer(rb"'shape': \(.*?\)", content) for at in range(*match.span())]
    for places in filter(None, (range(len(content)), range(directory, len(content)), shapes)):
        bits = [(at, 1 << bit) for at in places for bit in range(8)]
        yield from rng.sample(bits, min(count, len(bits)))


@pytest.mark.thinned
@pytest.mark.parametrize("count", [300, slow(3000)])
@pytest.mark.parametrize("stored", [checkpoint, model, partition, shard])
def test_a_flipped_bit_is_refused_or_harmless(stored, count, tmp_path):
    path, read = stored(tmp_path)
    content, expected, refusals = path.read_bytes(), plain(read(path)), []
    for at, bit in flips(content, count):
        path.write_bytes(content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :])
        try:
            found = read(path)
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert plain(found) == expected, (at, bit)
    assert refusals
    assert all(str(path) in message for message in refusals)


def test_a_checkpoint_has_its_checksums_where_torch_is_told_to_write_none(tmp_path):
    path, read = checkpoint(tmp_path)
    expected = plain(read(path))
    torch.serialization.set_crc32_options(False)
    try:
        Checkpoint.load(path).save(path)
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)
    assert plain(read(path)) == expected
