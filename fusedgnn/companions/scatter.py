"""The functions of torch-scatter, in the spellings of plain torch that `accelerate` fuses and TorchScript compiles."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor

_REDUCTIONS = ("sum", "add", "mean", "min", "max")
__version__ = "2.1.2"
__all__ = ["broadcast", "gather_coo", "gather_csr", "scatter", "segment_coo", "segment_csr"]
__all__ += [f"scatter_{name}" for name in (*_REDUCTIONS, "mul", "std", "logsumexp", "softmax", "log_softmax")]
__all__ += [f"segment_{name}_{form}" for name in _REDUCTIONS for form in ("coo", "csr")]

Out = Tensor | None
Size = int | None
Pair = tuple[Tensor, Tensor]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    return _aligned(src, other, dim).expand(other.shape)


def _aligned(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """A vector runs along `dim`. Any other index is aligned with the first dimensions."""
    if not -src.dim() <= dim < src.dim():
        raise IndexError(f"dim {dim} is out of range for a tensor of {src.dim()} dimensions")
    shape = [1] * (dim % src.dim() if index.dim() == 1 else 0) + list(index.shape)
    return index.reshape(shape + [1] * (src.dim() - len(shape)))


def _number(value: Tensor) -> int:
    if torch.jit.is_scripting():
        return int(value)
    else:
        return cast(int, value if torch.jit.is_tracing() else value.item())  # a trace follows only tensors


def _start(src: Tensor, index: Tensor, dim: int, out: Out, dim_size: Size, value: float) -> Tensor:
    if out is not None:
        return out
    shape = list(src.shape)
    shape[dim] = (_number(index.max() + 1) if index.numel() > 0 else 0) if dim_size is None else dim_size
    return src.new_full(shape, value)


def _counts(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """The elements of each group, or 1 if it has none. Half types would stop counting early."""
    index = _aligned(index, src, dim)
    shape = list(index.shape)
    shape[dim] = src.shape[dim]
    ones = torch.ones(shape, dtype=torch.int64, device=index.device)
    return scatter_sum(ones, index, dim, None, size).clamp(min=1)


def scatter_sum(src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None) -> Tensor:
    return _start(src, index, dim, out, dim_size, 0.0).scatter_add_(dim, broadcast(index, src, dim), src)


def scatter_mul(src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None) -> Tensor:
    return _start(src, index, dim, out, dim_size, 1.0).scatter_reduce_(dim, broadcast(index, src, dim), src, "prod")


def scatter_mean(src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None) -> Tensor:
    return _mean(src, index, dim, out, dim_size, "floor")


def _mean(src: Tensor, index: Tensor, dim: int, out: Out, dim_size: Size, rounding: str) -> Tensor:
    sums = scatter_sum(src, index, dim, out, dim_size)
    counts = _counts(src, index, dim, sums.shape[dim])
    return sums.div_(counts.to(sums.dtype)) if sums.is_floating_point() else sums.div_(counts, rounding_mode=rounding)


def scatter_min(src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None) -> Pair:
    return _extreme_into("amin", src, index, dim, out, dim_size)


def scatter_max(src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None) -> Pair:
    return _extreme_into("amax", src, index, dim, out, dim_size)


def _extreme_into(reduce: str, src: Tensor, index: Tensor, dim: int, out: Out, dim_size: Size) -> Pair:
    start = None if out is None else out.clone()
    if not torch.jit.is_scripting() and torch.jit.is_tracing():  # an operator would keep the example's size
        values, places = _extreme(reduce, src, index, dim, start, dim_size)
    elif reduce == "amin":
        values, places = torch.ops.fusedgnn.scatter_min(src, index, dim, start, dim_size)
    else:
        values, places = torch.ops.fusedgnn.scatter_max(src, index, dim, start, dim_size)
    return values if out is None else out.copy_(values), places


def _extreme(reduce: str, src: Tensor, index: Tensor, dim: int, start: Out, dim_size: Size) -> Pair:
    """The first element to reach the extreme wins, and takes all of its gradient. NaN never wins."""
    info = torch.finfo(src.dtype) if src.is_floating_point() else torch.iinfo(src.dtype)
    worst, count, values = info.min if reduce == "amax" else info.max, src.shape[dim], src.detach()
    bar = _start(values, index, dim, start, dim_size, worst).detach()
    index = broadcast(index, src, dim)
    beats = (torch.gt if reduce == "amax" else torch.lt)(values, worst if start is None else bar.gather(dim, index))
    best = bar.scatter_reduce(dim, index, values.where(beats, worst), reduce)
    numbers = broadcast(torch.arange(count, device=src.device), src, dim)
    numbers = numbers.where(beats & (values == best.gather(dim, index)), count)
    places = index.new_full(bar.shape, count).scatter_reduce_(dim, index, numbers, "amin")
    picked = src.gather(dim, places.clamp(max=count - 1)) if count else src.sum(dim, keepdim=True, dtype=src.dtype)
    return picked.where(places < count, src.new_zeros(()) if start is None else start), places


def scatter(
    src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None, reduce: str = "sum"
) -> Tensor:
    if reduce in ("sum", "add"):
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    if reduce == "min":
        return scatter_min(src, index, dim, out, dim_size)[0]
    if reduce == "max":
        return scatter_max(src, index, dim, out, dim_size)[0]
    raise ValueError(f"reduce must be sum, add, mul, mean, min or max, not '{reduce}'")


def _centred(src: Tensor, index: Tensor, dim: int, out: Out, dim_size: Size) -> Pair:
    """The values less their group's maximum, and that maximum, which is 0 in place of minus infinity."""
    if not src.is_floating_point():
        raise ValueError("src must be a floating-point tensor")
    start, index = _start(src, index, dim, out, dim_size, -math.inf), broadcast(index, src, dim)
    tops = start.scatter_reduce(dim, index, src.detach(), "amax")
    tops = torch.where(tops == -math.inf, 0.0, tops)
    return src - tops.gather(dim, index), tops


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: Size = None) -> Tensor:
    centred, tops = _centred(src, index, dim, None, dim_size)
    powers = centred.exp()
    return powers / scatter_sum(powers, index, dim, None, tops.shape[dim]).gather(dim, broadcast(index, src, dim))


def scatter_log_softmax(src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: Size = None) -> Tensor:
    centred, tops = _centred(src, index, dim, None, dim_size)
    sums = scatter_sum(centred.exp(), index, dim, None, tops.shape[dim])
    return centred - (sums + eps).log().gather(dim, broadcast(index, src, dim))


def scatter_logsumexp(
    src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None, eps: float = 1e-12
) -> Tensor:
    centred, tops = _centred(src, index, dim, None if out is None else out.detach(), dim_size)
    sums = scatter_sum(centred.exp(), index, dim, None, tops.shape[dim])
    if out is None:
        return torch.where(sums == 0, 0.0, (sums + eps).log() + tops)
    return out.copy_(torch.where(sums == 0, out, (sums + (out - tops).exp() + eps).log() + tops))


def scatter_std(
    src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None, unbiased: bool = True
) -> Tensor:
    sums = scatter_sum(src, index, dim, None, dim_size if out is None else out.shape[dim])
    counts = _counts(src, index, dim, sums.shape[dim]).to(sums.dtype)
    deviations = src - (sums / counts).gather(dim, broadcast(index, src, dim))
    squares = scatter_sum(deviations * deviations, index, dim, out, sums.shape[dim])
    return (squares / ((counts - int(unbiased)).clamp(min=1) + 1e-6)).sqrt()


def segment_coo(src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None, reduce: str = "sum") -> Tensor:
    if reduce == "mean":
        return _mean(src, index, index.dim() - 1, out, dim_size, "trunc")
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def segment_sum_coo(src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None) -> Tensor:
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None) -> Tensor:
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None) -> Pair:
    return scatter_min(src, index, index.dim() - 1, out, dim_size)


def segment_max_coo(src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None) -> Pair:
    return scatter_max(src, index, index.dim() - 1, out, dim_size)


def gather_coo(src: Tensor, index: Tensor, out: Out = None) -> Tensor:
    dim, shape = index.dim() - 1, list(src.shape)
    shape[dim] = index.shape[dim]
    rows = src.index_select(0, index) if dim == 0 else src.gather(dim, _aligned(index, src, dim).expand(shape))
    return rows if out is None else out.copy_(rows)


def _segments(indptr: Tensor, places: Tensor) -> Tensor:
    """The segment at each place, from 1 on. Places before the first and behind the last have one of their own."""
    shape = list(indptr.shape)
    shape[-1] = -1
    return torch.searchsorted(indptr.contiguous(), places.expand(shape).contiguous(), right=True)


def _padded(src: Tensor, indptr: Tensor) -> tuple[Tensor, Tensor, Out, Size]:
    """The arguments of `segment_coo`, for all of `_segments`."""
    index = _segments(indptr, torch.arange(src.shape[indptr.dim() - 1], device=src.device))
    out: Out = None
    return src, index, out, indptr.shape[-1] + 1


def _trimmed(padded: Tensor, indptr: Tensor, out: Out) -> Tensor:
    dim = indptr.dim() - 1
    rows = padded.transpose(0, dim)[1:-1].transpose(0, dim)
    return rows.contiguous() if out is None else out.copy_(rows)


def segment_csr(src: Tensor, indptr: Tensor, out: Out = None, reduce: str = "sum") -> Tensor:
    return _trimmed(segment_coo(*_padded(src, indptr), reduce), indptr, out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Out = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Out = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Out = None) -> Pair:
    values, places = segment_min_coo(*_padded(src, indptr))
    return _trimmed(values, indptr, out), _trimmed(places, indptr, None)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Out = None) -> Pair:
    values, places = segment_max_coo(*_padded(src, indptr))
    return _trimmed(values, indptr, out), _trimmed(places, indptr, None)


def gather_csr(src: Tensor, indptr: Tensor, out: Out = None) -> Tensor:
    """Places that no segment covers keep what `out` holds, or get 0."""
    dim = indptr.dim() - 1
    count = (_number(indptr.max()) if indptr.numel() > 0 else 0) if out is None else out.shape[dim]
    index = _segments(indptr, torch.arange(count, device=src.device)) - 1
    inside = index.clamp(0, src.shape[dim] - 1)
    rows = gather_coo(src, inside)
    rows = torch.where(_aligned(index == inside, rows, dim), rows, src.new_zeros(()) if out is None else out)
    return rows if out is None else out.copy_(rows)


scatter_add, segment_add_coo, segment_add_csr = scatter_sum, segment_sum_coo, segment_sum_csr

# As operators with torch-scatter's names and arguments, these two are fused by `capture/extremes.py`.
_library = torch.library.Library("fusedgnn", "FRAGMENT")
for _name in ("min", "max"):
    _library.define(
        f"scatter_{_name}(Tensor src, Tensor index, int dim, Tensor? out, SymInt? size) -> (Tensor, Tensor)"
    )
    _library.impl(f"scatter_{_name}", partial(_extreme, f"a{_name}"), "CompositeImplicitAutograd")
