"""Which of torch's functions treat each row on its own, and with which arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fusedgnn.capture.lazy import found
from fusedgnn.tape.ops import pointwise
from fusedgnn.tape.ops.table import CONVERSIONS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Their operands broadcast, or are joined, so each may have a row per node.
BROADCASTING = _names("""
    floordiv floor_divide mod remainder fmod erfc clone detach contiguous zeros_like ones_like full_like
    cat concat concatenate stack cosine_similarity max min
""") | {name for name in pointwise.OPERATIONS if not name.endswith("_loss")}
CASTS = _names("half bfloat16 cpu") | (CONVERSIONS.keys() - {"dropout"})
RESHAPES = _names("view reshape")

# Where the dimension that they work along is given, and its default. None stands for all dimensions.
_ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(_names("sum mean prod amax amin max min argmax argmin std var logsumexp any all"), (1, None)),
    **dict.fromkeys(_names("softmax log_softmax softmin cumsum cumprod squeeze unsqueeze unflatten"), (1, None)),
    **dict.fromkeys(_names("narrow select index_select"), (1, None)),
    **dict.fromkeys(_names("cat concat concatenate stack unbind flatten"), (1, 0)),
    **dict.fromkeys(_names("norm linalg_norm linalg_vector_norm"), (2, None)),
    **dict.fromkeys(_names("normalize cosine_similarity"), (2, 1)),
    **dict.fromkeys(_names("chunk split"), (2, 0)),
    "glu": (1, -1),
    "topk": (2, -1),
}
# Where `training` is given.
_EVALUATING = {
    **dict.fromkeys(_names("dropout dropout1d alpha_dropout feature_alpha_dropout"), 2),
    "rrelu": 3,
    "batch_norm": 5,
}
_ON_FEATURES = _names("linear prelu group_norm")


def obstacle(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], dims: int) -> str:
    """Why this call, on node tensors of `dims` dimensions, cannot run block by block; empty if it can."""

    def argument(position: int, *keywords: str, default: Any = None) -> Any:
        given = [*args[position : position + 1], *(kwargs[keyword] for keyword in keywords if keyword in kwargs)]
        return given[0] if given else default

    def spares_rows(along: Any, count: int = dims) -> bool:
        along = along if isinstance(along, (tuple, list)) else [along]
        return len(along) > 0 and all(type(dim) is int and dim % count for dim in along)

    if name in ("max", "min") and isinstance(argument(1, "other"), Tensor):
        return ""
    if name in _EVALUATING:
        if not argument(_EVALUATING[name], "training", "train"):
            return ""
        return "it takes statistics over all nodes" if name == "batch_norm" else "it is random outside evaluation mode"
    if name in _ALONG:
        position, default = _ALONG[name]
        along = argument(position, "dim", "axis", "start_dim", default=default)
        fine = spares_rows(along, dims + (name in ("stack", "unsqueeze"))) or (name == "squeeze" and along is None)
    elif name == "transpose":
        fine = spares_rows([argument(1, "dim0"), argument(2, "dim1")])
    elif name == "permute":
        fine = found(int, (args[1:], kwargs))[0] % dims == 0
    elif name in ("layer_norm", "rms_norm"):
        fine = len(argument(1, "normalized_shape")) < dims
    elif name in ("matmul", "mm"):
        fine = dims > 1 and argument(1, "other", "mat2").dim() <= 2
    elif name == "where":
        fine = len(args) + len(kwargs) > 1  # else it lists positions
    elif name == "getitem":
        fine = _keeps_all_rows(args[1], dims)
    elif name == "embedding":
        return "max_norm changes the table" if argument(3, "max_norm") is not None else ""
    elif name in _ON_FEATURES:
        fine = dims > 1
    else:
        fine = name in BROADCASTING or name in CASTS or name in RESHAPES
        return "" if fine else "it is not known to treat each node on its own"
    return "" if fine else "it works across the nodes (dimension 0)"


def _keeps_all_rows(key: Any, dims: int) -> bool:
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    plain = all(part is None or part is ... or type(part) in (int, slice) for part in rest)
    if first is ...:
        return plain and sum(part is not None for part in rest) < dims
    return isinstance(first, slice) and first == slice(None) and (plain or len(rest) == 1)
