"""Refuses a model that reduces over its nodes, since each rank would see its own rows only."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch_geometric.data import Data

from fusedgnn.distributed import ranks
from fusedgnn.distributed.graph import ShardGraph

_REDUCTIONS = {"sum", "nansum", "mean", "nanmean", "prod", "max", "min", "amax", "amin", "median", "std", "var"}
_REDUCTIONS |= {"std_mean", "var_mean", "logsumexp", "softmax", "log_softmax", "cumsum", "topk", "sort"}
_SCATTERS = {"scatter_add", "scatter_reduce", "index_add", "index_reduce"}


class PoolingCheck(TorchFunctionMode):
    """Hooks that watch a model's first call on a `ShardGraph`, in training and in evaluation."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._passed: set[bool] = set()
        self._found: set[str] = set()
        self._rows: int | None = None
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after, always_call=True)

    def _before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if model.training in self._passed or self._rows is not None:
            return
        for value in (*args, *kwargs.values(), *vars(model).values()):
            if isinstance(graph := value.edge_index if isinstance(value, Data) else value, ShardGraph):
                self._rows, self._found = graph.num_targets, set()
                self.__enter__()
                return

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").rstrip("_"), kwargs or {}
        if args and name in _REDUCTIONS | _SCATTERS:
            rest, rows = args[1 + (name == "topk") :], args[0]
            axes = kwargs.get("dim", kwargs.get("axis", rest[0] if rest else None))
            if name in _SCATTERS:  # Into a row for each node, it aggregates messages.
                rows = args[3] if len(args) > 3 else kwargs.get("src", kwargs.get("source"))
                rows = None if len(args[0]) == self._rows else rows
            if isinstance(rows, Tensor) and not isinstance(rows, nn.Parameter) and rows.dim() > 1:
                axes = [axis for axis in (axes if isinstance(axes, tuple | list) else [axes]) if type(axis) is int]
                if len(rows) == self._rows and {0, -rows.dim()} & set(axes):
                    self._found.add(name)
        return func(*args, **kwargs)

    def _after(self, model: nn.Module, args: Any, output: Any) -> None:
        if self._rows is None:
            return
        self.__exit__(None, None, None)
        self._rows = None
        if output is None:  # The call failed.
            return
        # On a single rank, the number of rows may equal some width by chance.
        if found := set.intersection(*ranks.on_each(lambda: self._found)):
            raise ValueError(
                f"{type(model).__name__} pools over its nodes, with {min(found)}, which would see one rank's nodes "
                "only: pool the rows that graph.lookup(x, ids) gives"
            )
        self._passed.add(model.training)
