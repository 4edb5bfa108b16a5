"""Putting the stand-ins in place. PyG is changed below its public names, so the order of imports does not matter."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from multiprocessing import spawn
from types import ModuleType
from typing import Any

import torch_geometric.typing as flags
from torch_geometric.loader import ClusterData, graph_saint
from torch_geometric.nn.models import dimenet, gnnff, node2vec
from torch_geometric.sampler import NeighborSampler

from fusedgnn.companions import cluster, operators, samplers, scatter
from fusedgnn.sampling import triplets

_SUBMODULES = {
    "torch_scatter": "utils scatter segment_coo segment_csr composite "
    "composite.std composite.logsumexp composite.softmax",
    "torch_cluster": "fps graclus grid knn nearest radius rw sampler",
}
#: The names that PyG 2.7 imports from torch-cluster, by module of `torch_geometric.nn`.
_IMPORTED = {
    "conv.x_conv": "knn_graph",
    "conv.edge_conv": "knn",
    "conv.gravnet_conv": "knn",
    "pool.graclus": "graclus_cluster",
    "pool.voxel_grid": "grid_cluster",
}
#: The modules that are told that pyg-lib and torch-sparse are there. A script asks before it starts, and `dropout_path`
#: only needs walks. Others ask to choose between the package and a fallback, and would lose one that works.
_TOLD = ("__main__", "__mp_main__", "torch_geometric.utils.dropout")
_ABSENT = object()
_undo: ExitStack | None = None


def enable() -> None:
    """Let PyG use our kernels where it needs a companion, and make `torch_scatter` and `torch_cluster` importable.

    A companion that can be imported is left alone. Processes that `multiprocessing` starts inherit the switch.
    """
    global _undo
    if _undo is not None:
        return
    _undo = ExitStack()
    _stand_in("torch_scatter", scatter)
    if _stand_in("torch_cluster", cluster):
        _for_torch_cluster()
    if not flags.WITH_TORCH_SPARSE:
        replace(graph_saint, SparseTensor=samplers.SaintMatrix)
        replace(dimenet, triplets=triplets)
        replace(gnnff, triplets=triplets)
    replace(ClusterData, _metis=samplers.clusters)
    _for_pyg_lib()
    missing = [name for name in ("WITH_PYG_LIB", "WITH_TORCH_SPARSE") if not getattr(flags, name)]

    def flag(name: str) -> bool:
        if name not in missing:
            raise AttributeError(f"module {flags.__name__!r} has no attribute {name!r}")
        return sys._getframe(1).f_globals.get("__name__") in _TOLD

    replace(flags, __getattr__=flag, **dict.fromkeys(missing, _ABSENT))
    inherit(enable)


def disable() -> None:
    """Undo `enable`. What has been imported from a stand-in keeps working."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def replace(owner: Any, **values: Any) -> None:
    """Set attributes of a module or class, until `disable`."""
    for name, value in values.items():
        _undo.callback(_set, owner, name, vars(owner).get(name, _ABSENT))  # type: ignore[union-attr]
        _set(owner, name, value)


def _set(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def inherit(function: Callable[[], None]) -> None:
    """Have a spawned process call this before it imports the script. It does so as it unpickles its instructions."""
    stock = spawn.get_preparation_data
    replace(spawn, get_preparation_data=lambda name: {**stock(name), function.__name__: _Call(function)})


class _Call:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


def _stand_in(package: str, source: ModuleType) -> bool:
    """Whether it was needed. A build for another torch fails to load, and counts as missing."""
    try:
        import_module(package)
    except (ImportError, OSError, RuntimeError):
        for name in (package, *(f"{package}.{part}" for part in _SUBMODULES[package].split())):
            module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
            vars(module).update({each: getattr(source, each) for each in (*source.__all__, "__version__")})
            parent, _, part = name.rpartition(".")
            if parent:
                vars(sys.modules[parent]).setdefault(part, module)
            _undo.callback(sys.modules.pop, name, None)  # type: ignore[union-attr]
        return True
    return False


def _for_torch_cluster() -> None:
    operators.define("WITH_TORCH_CLUSTER")
    if hasattr(flags, "WITH_TORCH_CLUSTER_BATCH_SIZE"):  # later releases call pyg-lib instead
        replace(flags, WITH_TORCH_CLUSTER=True, WITH_TORCH_CLUSTER_BATCH_SIZE=True, torch_cluster=cluster)
        replace(node2vec, WITH_TORCH_CLUSTER=True)
        replace(sys.modules["torch_geometric.nn.pool"], torch_cluster=cluster)
        for home, name in _IMPORTED.items():
            replace(sys.modules[f"torch_geometric.nn.{home}"], **{name: getattr(cluster, name)})


def _for_pyg_lib() -> None:
    for name, (namespace, _, _) in operators.OPERATORS.items():
        if namespace == "pyg" and not getattr(flags, name, True):
            operators.define(name)
            if name != "WITH_PYG_LIB":
                replace(flags, **{name: True})
    if not flags.WITH_PYG_LIB:
        for home in ("pool", "conv.x_conv", "conv.edge_conv", "conv.gravnet_conv"):
            module = sys.modules[f"torch_geometric.nn.{home}"]
            replace(module, **dict.fromkeys(vars(module).keys() & {"index2ptr", "_batch_to_ptr"}, operators.offsets_of))
        replace(node2vec, WITH_PYG_LIB=True)
        replace(flags, WITH_EDGE_TIME_NEIGHBOR_SAMPLE=True, WITH_WEIGHTED_NEIGHBOR_SAMPLE=True)
        replace(NeighborSampler, __init__=samplers.init, _sample=samplers.sample)
