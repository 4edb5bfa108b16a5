"""The shard files: one `.npz` of plain arrays for each rank, whose member `header` is JSON."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from fusedgnn.data.files import ARCHIVE_ERRORS
from fusedgnn.distributed import ranks
from fusedgnn.distributed.folders import current_shards, replacing_shards, shard_name
from fusedgnn.distributed.whole import check_graph, checksum
from fusedgnn.native import verify_archive, write_atomically

if TYPE_CHECKING:
    from fusedgnn.partition import Partition

FORMAT = "fusedgnn-shard"
VERSION = 1
NODE_KEYS = ("x", "y", "train_mask", "val_mask", "test_mask", "node_time")
EDGE_KEYS = ("edge_weight", "edge_attr", "edge_time")
_FACTS = {"name": str, "part": int, "num_parts": int, "num_nodes": int, "num_edges": int, "checksum": int}


@dataclass(frozen=True)
class Shard:
    """What one rank holds of a data set. Node ids are those of the whole graph.

    Attributes:
        data: The rank's nodes `n_id`, in ascending order, with their `x`, `y` and masks; and as `edge_index` the
            edges that end at them, with their `edge_weight` and `edge_attr`.
        outgoing: The edges from these nodes to those of other ranks, with the same edge data.
        link_split: This rank's slice of each list of the data's own link split; empty if there is none.
        name: The name of the data set.
        part: The rank.
        num_parts: The number of ranks.
        num_nodes: The number of nodes in the whole graph.
        num_edges: The number of edges in the whole graph.
        checksum: The CRC-32 of the whole data set, which checkpoints also store.
    """

    data: Data
    outgoing: Data
    link_split: dict[str, dict[str, Tensor]]
    name: str
    part: int
    num_parts: int
    num_nodes: int
    num_edges: int
    checksum: int


def write_shards(data: Data, partition: "Partition", folder: str | os.PathLike[str]) -> list[Path]:
    """Write one file for each part, in place of any shards that the folder held, and return their paths.

    If the process is killed, the folder holds either the old set or the new one.

    Args:
        data: A single graph, as `fusedgnn.load` returns it.
        partition: A partition of its nodes.
    """
    check_graph(data)
    if data.batch is not None:
        raise ValueError("shards hold a single graph, not a collection of graphs")
    assignment, parts = torch.as_tensor(partition.assignment).cpu().long(), partition.num_parts
    if len(assignment) != data.num_nodes:
        raise ValueError(f"the partition is of {len(assignment)} nodes, but the data has {data.num_nodes}")
    for key in NODE_KEYS:
        if key in data and data[key].shape[:1] != (data.num_nodes,):
            raise ValueError(f"{key} has shape {list(data[key].shape)}, not a row for each of {data.num_nodes} nodes")
    header = {"format": FORMAT, "version": VERSION, "name": str(getattr(data, "name", "data")), "num_parts": parts}
    header |= {"num_nodes": data.num_nodes, "num_edges": data.edge_index.shape[1], "checksum": checksum(data)}
    header["assignment"] = zlib.crc32(assignment.contiguous().numpy().data)

    with replacing_shards(Path(folder)) as new:
        for part, tensors in enumerate(_contents(data, assignment, parts)):
            text = json.dumps(header | {"part": part}).encode()
            arrays: dict[str, Any] = {
                key: (t.float() if t.dtype is torch.bfloat16 else t).numpy() for key, t in tensors.items()
            }
            with write_atomically(new / shard_name(part, parts)) as file:
                np.savez(file, header=np.frombuffer(text, np.uint8), **arrays)
    return [Path(folder, shard_name(part, parts)) for part in range(parts)]


def _contents(data: Data, assignment: Tensor, parts: int) -> Iterator[dict[str, Tensor]]:
    def grouped(owners: Tensor) -> tuple[Tensor, ...]:
        return owners.argsort(stable=True).split(owners.bincount(minlength=parts).tolist())

    dense = {key: data[key].detach().cpu().to_dense() for key in (*NODE_KEYS, *EDGE_KEYS) if key in data}
    links = {
        f"link_split.{name}.{key}": torch.as_tensor(values).tensor_split(parts)
        for name, lists in getattr(data, "link_split", {}).items()
        for key, values in lists.items()
    }
    edge_index = data.edge_index.cpu().long()
    senders, receivers = assignment[edge_index]
    cut = (senders != receivers).nonzero()[:, 0]
    groups = zip(grouped(assignment), grouped(receivers), grouped(senders[cut]), strict=True)
    for part, (nodes, incoming, leaving) in enumerate(groups):
        tensors = {"n_id": nodes} | {key: dense[key][nodes] for key in NODE_KEYS if key in dense}
        for prefix, edges in (("", incoming), ("outgoing.", cut[leaving])):
            tensors[f"{prefix}edge_index"] = edge_index[:, edges]
            tensors |= {prefix + key: dense[key][edges] for key in EDGE_KEYS if key in dense}
        yield tensors | {key: stretches[part] for key, stretches in links.items()}


def holds_shards(path: str | os.PathLike[str]) -> bool:
    return bool(current_shards(Path(os.path.expanduser(path))))


def load_shard(folder: str | os.PathLike[str]) -> Shard:
    """Read this rank's shard, and no other. All ranks call it together, inside `join`.

    Raises:
        ValueError: On every rank, if a shard is missing or damaged, the shards are for another number of ranks, or
            they come from different runs of `write_shards`.
    """
    folder, loaded = Path(os.path.expanduser(folder)), []

    def read() -> dict[str, Any]:
        header, shard = _read(_own_path(folder))
        loaded.append(shard)
        return header | {"part": 0}

    headers = ranks.on_each(read)
    for part, header in enumerate(headers):
        if header != headers[0]:
            raise ValueError(f"{folder}: shards 0 and {part} are of different data or partitions; write all anew")
    return loaded[0]


def _own_path(folder: Path) -> Path:
    shards = current_shards(folder)
    counts = sorted({parts for _, parts in shards})
    if not counts:
        raise ValueError(f"{folder} is not a folder of shards; `fusedgnn partition` writes one")
    if len(counts) > 1:
        raise ValueError(f"{folder}: mixes shards for {counts[0]} and for {counts[1]} ranks; write all anew")
    if counts[0] != ranks.size():
        raise ValueError(
            f"{folder}: the shards are for {counts[0]} ranks, but the world size is {ranks.size()}; "
            f"start them with torchrun --nproc-per-node {counts[0]}, or partition again"
        )
    own = ranks.rank(), counts[0]
    path = shards.get(own, folder / shard_name(*own))
    if not path.is_file():
        raise ValueError(f"{path}, the shard of rank {ranks.rank()}, is missing")
    return path


def _read(path: Path) -> tuple[dict[str, Any], Shard]:
    with path.open("rb") as file:
        try:
            verify_archive(file)
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                is_ours = isinstance(header, dict) and header.get("format") == FORMAT
                keys = set(archive.files) - {"header"} if is_ours and header.get("version") == VERSION else ()
                tensors = {key: torch.from_numpy(archive[key]) for key in keys}
        except (*ARCHIVE_ERRORS, KeyError, TypeError, AttributeError, MemoryError) as error:
            raise ValueError(f"{path} is not a fusedgnn shard, or is damaged: {error}") from error
    if not is_ours:
        raise ValueError(f"{path} is not a fusedgnn shard")
    if header.get("version") != VERSION:
        raise ValueError(f"{path} has shard version {header.get('version')}; this release reads {VERSION}")
    if fault := _fault(header, tensors):
        raise ValueError(f"{path} is a damaged shard: {fault}")
    if path.name != shard_name(header["part"], header["num_parts"]):
        raise ValueError(f"{path} has been renamed: it holds part {header['part']} of {header['num_parts']}")

    def collected(prefix: str, keys: tuple[str, ...]) -> dict[str, Tensor]:
        return {key: tensors[prefix + key] for key in ("edge_index", *EDGE_KEYS, *keys) if prefix + key in tensors}

    links: dict[str, dict[str, Tensor]] = {}
    for key in sorted(tensors):
        if match := re.fullmatch(r"link_split\.(.*?)\.(.*)", key):
            links.setdefault(match[1], {})[match[2]] = tensors[key]
    data = Data(num_nodes=len(tensors["n_id"]), **collected("", ("n_id", *NODE_KEYS)))
    shard = Shard(data, Data(**collected("outgoing.", ())), links, **{key: header[key] for key in _FACTS})
    return header | {"arrays": {key: (t.dtype, t.dim()) for key, t in tensors.items()}}, shard


def _fault(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """What is inconsistent in a shard; empty if nothing is."""
    for key, kind in _FACTS.items():
        if type(header.get(key)) is not kind:
            return f"its header has no {key}"
    for key, leading in (("n_id", ()), ("edge_index", (2,)), ("outgoing.edge_index", (2,))):
        ids = tensors.get(key)
        if ids is None or ids.dtype is not torch.int64 or ids.dim() == 0 or ids.shape[:-1] != leading:
            return f"{key} is missing, or has the wrong type or shape"
        if ((ids < 0) | (ids >= header["num_nodes"])).any():
            return f"{key} names a node outside the graph"
    nodes = tensors["n_id"]
    if (nodes.diff() <= 0).any():
        return "n_id is not in ascending order"
    counts = {key: len(nodes) for key in NODE_KEYS if key in tensors}
    for prefix, own_end in (("", 1), ("outgoing.", 0)):
        ends = tensors[f"{prefix}edge_index"][own_end]
        if not np.isin(ends.numpy(), nodes.numpy()).all():
            return f"{prefix}edge_index holds an edge of another part"
        counts |= {prefix + key: len(ends) for key in EDGE_KEYS if key in tensors}
    wrong = (key for key, count in counts.items() if key not in tensors or tensors[key].shape[:1] != (count,))
    return next((f"{key} does not have {counts[key]} rows" for key in wrong), "")
