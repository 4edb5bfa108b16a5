"""The operators of pyg-lib and torch-cluster that PyG calls, in terms of ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedgnn import sampling
from fusedgnn.sampling.operators import random_seed
from fusedgnn.sampling.searches import batch_of
from fusedgnn.sampling.walks import walk

_POINTS = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
_WALK = "random_walk(Tensor rowptr, Tensor col, Tensor start, int walk_length, float p=1., float q=1.)"


def offsets_of(batch: Tensor | None, size: int | None = None) -> Tensor | None:
    """In place of PyG's conversion, which takes any batch for sorted, and leaves its size in a trace."""
    return None if batch is None else torch.ops.fusedgnn.batch_offsets(batch)


def _batched(search: Callable[..., Tensor], arguments: Callable[..., dict[str, Any]]) -> Callable[..., Tensor]:
    def call(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, *rest: Any) -> Tensor:
        return search(x, y, batch_x=batch_of(ptr_x, x), batch_y=batch_of(ptr_y, y), **arguments(*rest))

    return call


#: By PyG's flag for each: its namespace, its schema and what it does.
OPERATORS: dict[str, tuple[str, str, Callable[..., Any]]] = {
    "WITH_KNN": (
        "pyg",
        f"knn({_POINTS}, SymInt k, bool cosine, int num_workers) -> Tensor",
        _batched(sampling.knn, lambda k, cosine, _: {"k": k, "cosine": cosine}),
    ),
    "WITH_RADIUS": (
        "pyg",
        f"radius({_POINTS}, float r, SymInt max_num_neighbors, int num_workers, bool ignore_same_index) -> Tensor",
        _batched(
            sampling.radius, lambda r, most, _, same: {"r": r, "max_num_neighbors": most, "ignore_same_index": same}
        ),
    ),
    "WITH_NEAREST": ("pyg", f"nearest({_POINTS}) -> Tensor", _batched(sampling.nearest, dict)),
    "WITH_FPS": (
        "pyg",
        "fps(Tensor src, Tensor ptr, float ratio, bool random_start) -> Tensor",
        lambda src, ptr, ratio, random_start: sampling.fps(src, None, ratio, random_start, ptr=ptr),
    ),
    "WITH_GRID_CLUSTER": (
        "pyg",
        "grid_cluster(Tensor pos, Tensor size, Tensor? start, Tensor? end) -> Tensor",
        sampling.grid_cluster,
    ),
    "WITH_GRACLUS": (
        "pyg",
        "graclus_cluster(Tensor rowptr, Tensor col, Tensor? weight) -> Tensor",
        lambda *rows: torch.ops.fusedgnn.matching(*rows, random_seed()),
    ),
    "WITH_PYG_LIB": ("pyg", f"{_WALK} -> Tensor", lambda *arguments: walk(*arguments)[0]),
    "WITH_TORCH_CLUSTER": (
        "torch_cluster",
        f"{_WALK} -> (Tensor, Tensor)",
        lambda *arguments: walk(*arguments, with_edges=True),  # type: ignore[misc]
    ),
}
_libraries: list[torch.library.Library] = []  # torch forgets an operator with its library


def define(flag: str) -> None:
    namespace, schema, function = OPERATORS[flag]
    if not hasattr(getattr(torch.ops, namespace), schema.partition("(")[0]):
        _libraries.append(library := torch.library.Library(namespace, "FRAGMENT"))
        library.impl(library.define(schema), function, "CompositeImplicitAutograd")
