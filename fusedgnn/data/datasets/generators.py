"""Seeded random graphs, named by strings such as "rmat:scale=16,seed=1".

All are symmetric, have no loops or duplicates, and list their edges by source and then target. While they are
drawn, the pair {u, v} is the single number min(u, v) * nodes + max(u, v), so a sort finds the duplicates.
"""

import inspect
import os
from collections.abc import Callable
from decimal import Decimal, InvalidOperation

import numpy as np
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits

_GRAPH500_QUADRANTS = (0.57, 0.19, 0.19, 0.05)
_DEGREE_EXPONENT = 2.5
_PEAK_BYTES_PER_EDGE = 40


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _check_size(nodes: int, edges: int, features: int = 0) -> None:
    _require(1 <= nodes <= limits.MAX_NODES, f"nodes must be from 1 to {limits.MAX_NODES:,}")
    _require(edges % 2 == 0, "edges counts both directions, so it must be even")
    limits.check_memory(_PEAK_BYTES_PER_EDGE * edges + (64 + 8 * features) * nodes, "a graph of this size")


def _pairs(u: np.ndarray, v: np.ndarray, nodes: int) -> np.ndarray:
    return (np.minimum(u, v) * nodes + np.maximum(u, v))[u != v]


def _distinct_pairs(draw: Callable[[int], np.ndarray], wanted: int, random: np.random.Generator) -> np.ndarray:
    """Exactly `wanted` pairs, from as many draws as it takes."""
    pairs = np.empty(0, np.int64)
    success = 1.0
    while (missing := wanted - len(pairs)) > 0:
        attempts = min(int(1.1 * missing / success), wanted) + 64
        fresh = assembly.distinct(draw(attempts))
        fresh = fresh[~assembly.contains(pairs, fresh)]
        success = max(len(fresh), 1) / attempts
        if len(fresh) > missing:
            fresh = np.delete(fresh, random.choice(len(fresh), len(fresh) - missing, replace=False))
        pairs = np.sort(np.concatenate([pairs, fresh]))
    return pairs


def _symmetric_graph(pairs: np.ndarray, new_id: np.ndarray) -> Data:
    nodes = len(new_id)
    u, v = (new_id[end] for end in np.divmod(pairs, nodes))
    keys = np.concatenate([u * nodes + v, v * nodes + u])
    del u, v
    keys.sort()
    edge_index = np.empty((2, len(keys)), np.int64)
    np.divmod(keys, nodes, out=(edge_index[0], edge_index[1]))
    return Data(edge_index=assembly.tensor(edge_index), num_nodes=nodes)


def _rmat(scale: int = 16, edge_factor: int = 16, seed: int = 0) -> Data:
    """Graph500's generator: each edge picks a quadrant of the matrix, `scale` times over."""
    _require(scale <= 30, "scale must be at most 30")
    nodes, draws = 2**scale, edge_factor * 2**scale
    _check_size(nodes, 2 * draws)
    random = np.random.default_rng(seed)
    top_left, top, not_bottom_right, _ = np.cumsum(_GRAPH500_QUADRANTS, dtype=np.float32)
    u, v = np.zeros((2, draws), np.int32)
    for _ in range(scale):
        chance = random.random(draws, dtype=np.float32)
        u += u + (chance >= top)
        v += v + ((chance >= top_left) ^ (chance >= top) ^ (chance >= not_bottom_right))
    pairs = assembly.distinct(_pairs(u.astype(np.int64), v, nodes))
    return _symmetric_graph(pairs, random.permutation(nodes))


def _erdos_renyi(nodes: int, edges: int, seed: int = 0) -> Data:
    _check_size(nodes, edges)
    _require(edges <= nodes * (nodes - 1), f"{nodes:,} nodes have room for at most {nodes * (nodes - 1):,} edges")
    random = np.random.default_rng(seed)

    def draw(count: int) -> np.ndarray:
        return _pairs(random.integers(nodes, size=count), random.integers(nodes, size=count), nodes)

    return _symmetric_graph(_distinct_pairs(draw, edges // 2, random), np.arange(nodes))


def _communities(
    nodes: int,
    edges: int,
    community_size: int = 1000,
    inside: float = 0.85,
    features: int = 0,
    classes: int = 8,
    noise: float = 1.0,
    seed: int = 0,
) -> Data:
    """Chung and Lu's model, inside and between communities: both ends of an edge are drawn by a power-law weight."""
    _check_size(nodes, edges, features)
    _require(inside <= 1, "inside must be from 0 to 1")
    _require(community_size >= 1 and classes >= 1, "community_size and classes must be at least 1")
    size = min(community_size, nodes)
    wanted_inside = round(inside * (edges // 2))
    wanted_between = edges // 2 - wanted_inside
    room_inside = nodes // size * size * (size - 1) + nodes % size * (nodes % size - 1)
    rooms = {"inside": (wanted_inside, room_inside), "between": (wanted_between, nodes * (nodes - 1) - room_inside)}
    for place, (wanted, room) in rooms.items():
        problem = f"{2 * wanted:,} edges do not fit {place} communities of {size:,} nodes, with room for {room:,}"
        _require(2 * wanted <= room, f"{problem}; change edges, community_size or inside")

    random = np.random.default_rng(seed)
    # A node holds tickets in proportion to its weight, so a weighted draw is one uniform draw and a look-up.
    weight = ((random.permutation(nodes) + 0.5) / nodes) ** (-1 / (_DEGREE_EXPONENT - 1))
    tickets = np.rint(4 * weight.clip(max=np.sqrt(nodes))).astype(np.int64)
    holder = np.repeat(np.arange(nodes, dtype=np.int32), tickets)
    first_ticket = np.searchsorted(holder, np.arange(0, nodes + size, size))

    def draw_sources(count: int) -> np.ndarray:
        return np.repeat(np.arange(nodes), random.multinomial(count, tickets / len(holder)))

    def draw_inside(count: int) -> np.ndarray:
        u = draw_sources(count)
        return _pairs(u, holder[random.integers(first_ticket[u // size], first_ticket[u // size + 1])], nodes)

    def draw_between(count: int) -> np.ndarray:
        u = draw_sources(count)
        start, own = first_ticket[u // size], np.diff(first_ticket)[u // size]
        ticket = random.integers(len(holder) - own)
        return _pairs(u, holder[ticket + own * (ticket >= start)], nodes)

    pairs = _distinct_pairs(draw_inside, wanted_inside, random)
    pairs = np.concatenate([pairs, _distinct_pairs(draw_between, wanted_between, random)])
    new_id = random.permutation(nodes)
    data = _symmetric_graph(pairs, new_id)
    if features:
        _add_task(data, np.argsort(new_id) // size % min(classes, nodes), features, noise, random)
    return data


def _add_task(data: Data, label: np.ndarray, features: int, noise: float, random: np.random.Generator) -> None:
    """Features are a class's centre, of length 1, under Gaussian noise that averaging over neighbours removes."""
    centres = random.standard_normal((label.max() + 1, features), dtype=np.float32)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    x = centres[label] + np.float32(noise) * random.standard_normal((len(label), features), dtype=np.float32)
    rank = random.permutation(len(label)) / len(label)
    data.x, data.y = assembly.tensor(x), assembly.tensor(label)
    data.update(assembly.masks(np.digitize(rank, (0.2, 0.4))))


_Settings = dict[str, int | float]
GENERATORS: dict[str, tuple[Callable[..., Data], _Settings]] = {
    "demo": (_communities, {"nodes": 4000, "edges": 48_000, "community_size": 250, "inside": 0.75, "features": 64}),
    "communities": (_communities, {}),
    "communities-30m": (_communities, {"nodes": 600_000, "edges": 30_000_000, "community_size": 3000}),
    "erdos-renyi": (_erdos_renyi, {}),
    **dict.fromkeys(("rmat", "graph500", "kronecker"), (_rmat, {})),
}


def _parse_settings(text: str, function: Callable[..., Data], preset: _Settings) -> _Settings:
    parameters = inspect.signature(function).parameters
    given: _Settings = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        _require(key in parameters, f"unknown parameter {key!r}; the parameters are {', '.join(parameters)}")
        _require(key not in given, f"{key} is given twice")
        kind = parameters[key].annotation
        try:
            number = Decimal(value)
            valid = 0 <= number < 2**64 and (kind is float or number == int(number))
        except InvalidOperation:
            valid = False
        _require(valid, f"{key} must be a {'whole ' * (kind is int)}number from 0 to 2^64, not {value!r}")
        given[key] = kind(number)
    settings = preset | given
    missing = [key for key, known in parameters.items() if known.default is known.empty and key not in settings]
    _require(not missing, f"give {' and '.join(missing)}, as in ':nodes=10000,edges=200000'")
    return settings


def fold(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def generate(text: str) -> Data | None:
    """None unless `text` names a generator, and no file."""
    name, _, settings = text.partition(":")
    if (name := fold(name)) not in GENERATORS or os.path.exists(os.path.expanduser(text)):
        return None
    (function, preset), name = GENERATORS[name], f"{name}:{settings}" if settings else name
    try:
        return function(**_parse_settings(settings, function, preset)).update({"name": name})
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
