"""`load`: deciding what a path or name stands for, and handing it to its reader."""

import os
from pathlib import Path

from torch_geometric.data import Data

from fusedgnn.data import generators, matrix_market, planetoid
from fusedgnn.data.files import plain_name


def load(path_or_name: str | os.PathLike[str]) -> Data:
    """Read a graph from a file or folder, or generate one by name."""
    path = Path(path_or_name)
    if path.is_dir():
        for name in filter(None, map(planetoid.data_set_of, path.iterdir())):
            return planetoid.read(path, name)
    elif path.exists():
        data = matrix_market.read(path)
        data.name = Path(plain_name(path)).stem
        return data
    name, _, settings = str(path_or_name).partition(":")
    if name in generators.GENERATORS:
        return generators.generate(name, settings)
    raise ValueError(f"{path_or_name}: not a graph file or a known name ({', '.join(generators.GENERATORS)})")
