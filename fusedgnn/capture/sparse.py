"""Products of a torch.sparse matrix and a dense one. They need no recording, so a kernel runs them at once."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import log
from fusedgnn.capture import compact, idle
from fusedgnn.capture.lazy import Lazy, mapped, real
from fusedgnn.capture.recorder import Recorder
from fusedgnn.capture.starts import Starts
from fusedgnn.graph import Graph, internal
from fusedgnn.tape import costs
from fusedgnn.tape.form import TraceError

_MM, _ADDMM = torch.sparse.mm.__name__, torch.sparse.addmm.__name__  # only these give the matrix a sparse gradient
_KEEP_THE_ENTRIES = ("coalesce", "t", "transpose")
_ON_THE_WAY = ("CoalesceBackward0", "TBackward0", "TransposeBackward0")
_CONSTRUCTORS = ("SparseCooTensorWithDimsAndTensorsBackward0", "SparseCompressedTensorBackward0")
_REDUCERS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min", "max": "max", "min": "min"}
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_OWNER = "fusedgnn.owner"
NAMES = frozenset({"mm", "mv", "matmul", "__matmul__", "addmm", _MM, _ADDMM, *_KEEP_THE_ENTRIES})


def has_matrix(args: Any) -> bool:
    return any(type(each) in (Tensor, torch.nn.Parameter) and each.layout in _LAYOUTS for each in args[:2])


def start(starts: Starts, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """None if the call is for the recorder or for torch."""
    recorder = starts.recorder
    if not (recorder.regime.is_eager and name in NAMES and has_matrix(args)):
        return compact.follow(starts, name, function, args, kwargs)
    if name in _KEEP_THE_ENTRIES:
        _note_owner(args[0])
        return None
    starts.constants.use(args, kwargs)
    starts.has_graph = True
    try:
        return _product(recorder, name, mapped(Lazy, real, args), dict(kwargs))
    except TraceError as error:
        recorder.kernels.note("spmm", str(error))
        return None


def _product(recorder: Recorder, name: str, args: Any, options: dict[str, Any]) -> Tensor | None:
    added, args = (args[:1], args[1:]) if name in ("addmm", _ADDMM) else ((), args)
    alpha, beta = (options.pop("alpha", 1), options.pop("beta", 1)) if added else (1, 1)
    given = (*args[2:], *([options.pop("reduce")] if "reduce" in options else []))
    if len(args) < 2 or options or (given and name != _MM) or {type(alpha), type(beta)} - {int, float} or not beta:
        raise TraceError("a sparse product with out=, beta=0 or operands given by name; pass them by position")
    tensors = (*args[:2], *added)
    if not (has_matrix(args[:1]) and all(map(recorder.regime.is_plain, tensors[1:]))):
        raise TraceError("only a sparse matrix times a dense one is fused; write x @ A as (A.t() @ x.t()).t()")
    if not all(each.is_cpu for each in tensors):
        raise TraceError("torch's sparse library is used off the CPU; fusedgnn.spmm on a Graph runs a kernel there")
    if torch.is_autocast_enabled("cpu") and not given:
        low = torch.get_autocast_dtype("cpu")
        tensors = tuple(t.to(low) if t.is_floating_point() and t.dtype is not torch.float64 else t for t in tensors)
    matrix, x, *added = tensors
    if matrix.dim() != 2 or matrix.dense_dim() or x.dim() > 2:
        raise TraceError("a batch of sparse products; put the batch side by side, as [nodes, batch * width]")
    if not (x.is_floating_point() and (x.itemsize > 2 or (x.itemsize == 2 and (matrix.is_sparse or given)))):
        raise TraceError(f"a sparse product in {x.dtype}; use float32")
    shape, reduce = (matrix.shape[0], *x.shape[1:]), _REDUCERS.get(given[0]) if given else "sum"
    fits = x.dim() in {"mv": (1,), "matmul": (1, 2)}.get(name, (2,)) and len(x) == matrix.shape[1] and x.numel()
    fits = fits and all(each.shape in (shape, shape[1:], (1, shape[-1]), (shape[0], 1), ()) for each in added)
    if not (fits and reduce and len({t.dtype for t in tensors}) == 1) or (given and matrix.layout != torch.sparse_csr):
        return None  # mostly an error, which torch words

    learns, entries = torch.is_grad_enabled() and matrix.requires_grad, compat.stored_count(matrix)
    has_gradient, width = learns or (torch.is_grad_enabled() and x.requires_grad), x.numel() // len(x)
    if has_gradient and reduce in ("max", "min"):
        raise TraceError(f"torch gives the gradient of a tied {reduce} to one entry; fusedgnn.spmm shares it")
    if learns and matrix.layout == torch.sparse_csc:
        raise TraceError("a CSC matrix whose values are learned; use COO or CSR")
    is_bare = x.dim() == 2 and x.itemsize > 2 and not (learns or added or given or torch.is_autocast_enabled("cpu"))
    if is_bare and costs.compact_rows_pay(entries, shape[0], width):
        return compact.product(recorder, matrix, x)
    steps = entries + costs.steps_of_a_dense_gradient(matrix.numel()) if learns and matrix.is_sparse else entries
    beats_mkl = has_gradient or matrix.layout != torch.sparse_csr or costs.csr_forward_pays(shape[0], width)
    if not (entries and beats_mkl and costs.sparse_product_pays(steps, width)):
        raise TraceError(f"torch is faster on a sparse matrix of {entries} entries and {width} columns of features")
    if learns:
        _note_owner(matrix)
        node, matrix = matrix.grad_fn, matrix.clone()  # what autograd saves must not keep the code's own alive
    graph = _graph_of(matrix.coalesce() if learns and matrix.is_sparse else matrix, args[0])
    out = recorder.kernels.spmm(graph, x, reduce)
    idle.thread.gains += 1
    if learns:
        is_masked = name in (_MM, _ADDMM)
        stock = (lambda *pair: torch.sparse.mm(*pair, *given)) if is_masked else torch.matmul
        out = _AsInStock.apply(out, matrix, x, stock, lambda: is_masked or _only_entries_are_seen(node))
    out = out if alpha == 1 else out.mul_(alpha)
    return out.add_(added[0], alpha=beta) if added else out


def _graph_of(matrix: Tensor, holder: Tensor) -> Graph:
    """The cache keeps it for as long as `holder` lives."""
    try:
        if not matrix.is_sparse:
            return Graph.from_sparse(matrix)
        (rows, columns), values = compat.coo_parts(matrix)
        graph = internal.from_ends(columns, rows, (matrix.shape[1], matrix.shape[0]), holder)
    except (IndexError, ValueError) as error:
        raise TraceError(str(error)) from None
    graph.weight = matrix.values() if matrix.is_coalesced() else values
    return graph


def _note_owner(matrix: Tensor) -> None:
    """On its node of autograd's graph: the tensor, and the hooks that it has or will get."""
    node: Any = matrix.grad_fn
    if node is not None:
        with matrix.register_hook(lambda _: None) as handle:
            node.metadata[_OWNER] = weakref.ref(matrix), handle.hooks_dict_ref()


def _only_entries_are_seen(node: Any) -> bool:
    """Whether a matrix's gradient goes straight to the values that it was built from, with nobody to ask for it."""
    while node is not None and _OWNER in node.metadata:
        tensor, hooks = node.metadata[_OWNER]
        if tensor() is not None or hooks or node.name() not in _ON_THE_WAY:
            return tensor() is None and not hooks and node.name() in _CONSTRUCTORS
        node = node.next_functions[0][0]
    return False


class _AsInStock(torch.autograd.Function):
    """Hands the gradients of a learned matrix's product to torch, if the matrix's must be dense or differentiable."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, matrix: Tensor, x: Tensor, stock: Any, may_mask: Callable[[], bool]) -> Tensor:
        ctx.mark_dirty(out)
        ctx.save_for_backward(matrix, x)
        ctx.stock, ctx.may_mask = stock, may_mask
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (matrix, x), goes_on = ctx.saved_tensors, torch.is_grad_enabled()
        if not goes_on and ctx.may_mask():
            return grad, None, None, None, None
        why = "is differentiated again" if goes_on else "is dense in torch.mm, spmm and @; use torch.sparse.mm"
        log.record("spmm.backward", "torch", f"the gradient of the sparse matrix {why}")
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            pair = matrix.clone(), x.view_as(x)
            grads = torch.autograd.grad(ctx.stock(*pair), pair[: 1 + x.requires_grad], grad, create_graph=goes_on)
        return None, grads[0], grads[1] if x.requires_grad else None, None, None
