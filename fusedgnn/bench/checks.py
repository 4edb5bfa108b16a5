"""Nothing is timed until it has agreed with an independent result."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fusedgnn.backends.log import Entry, explain

# Of a row's largest value: ten times float32's error on a hub, and a tenth of what one lost edge of 10,000 does.
TOLERANCE = 5e-4
# Of the whole tensor's norm. Where two candidates for a maximum differ by rounding, either may get the gradient.
KINKED_TOLERANCE = 2e-2
# The same for the output and for a gradient, where products keep 8 bits.
ROUGH_TOLERANCES = 3e-2, 2e-1
_BLOCK_VALUES = 1 << 18
_SAMPLE_EDGES = 20_000


class CheckFailed(ValueError):
    """A result is wrong, or did not come from the kernels."""


def check_names(option: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{option}: {name!r} is not one of {', '.join(known)}")


@contextmanager
def must_fuse() -> Iterator[None]:
    with explain() as log:
        yield
    check_fused(log)


def check_fused(log: Sequence[Entry]) -> None:
    # A step between kernels that the cost model gives to torch is no fallback.
    reasons = sorted({f"{entry.op}: {entry.reason}" for entry in log if not entry.fused and entry.backend != "torch"})
    if reasons or not any(entry.fused for entry in log):
        raise CheckFailed(f"fusedgnn did not run fused ({'; '.join(reasons) or 'no kernel ran'})")


@torch.no_grad()
def compare(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], rival: str, kinked: bool = False, exact: bool = True
) -> None:
    """Raise unless the output, and each gradient after it, agree. Not `exact` are products in TF32 or a half type."""
    for position, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        what = f"fusedgnn and {rival} differ in {f'gradient {position}' if position else 'the output'}"
        if got.shape != wanted.shape:
            raise CheckFailed(f"{what}: shapes {list(got.shape)} and {list(wanted.shape)}")
        if not exact:
            error = float(torch.dist(got.float(), wanted.float()) / wanted.float().norm())
            limit = ROUGH_TOLERANCES[position > 0]
        elif kinked and position:
            error, limit = float(torch.dist(got, wanted) / wanted.norm().clamp(min=1e-30)), KINKED_TOLERANCE
        else:
            error, limit = _worst_row_error(got, wanted), TOLERANCE
        if not error <= limit:
            raise CheckFailed(f"{what}: relative error {error:.1e}, where {limit:.0e} is allowed")


def _worst_row_error(got: Tensor, wanted: Tensor) -> float:
    """Row by row, so that hubs hide nothing; the typical magnitude is added for rows whose terms cancel."""
    got, wanted = got.reshape(len(got), -1), wanted.reshape(len(wanted), -1)
    typical = (wanted.norm() / wanted.numel() ** 0.5).clamp(min=1e-30)
    rows = max(_BLOCK_VALUES // wanted.shape[1], 1)
    errors = [
        ((a - b).abs_().amax(1) / (b.abs().amax(1) + typical)).max()
        for a, b in zip(got.split(rows), wanted.split(rows), strict=True)
    ]
    return float(torch.stack(errors).max())


def spot_check(
    fused: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    edge_index: Tensor,
    num_nodes: int,
    inputs: Mapping[str, tuple[str, Tensor]],
    *,
    per_edge: bool = False,
    kinked: bool = False,
    hops: int = 1,
) -> None:
    """Check `fused(**inputs)` on the whole graph against `formula(edge_index, nodes, **inputs)` on a part, in float64.

    The part holds the edges into some random targets and the largest hub. Only those targets pass a gradient back,
    so it determines every gradient too. An input comes with what it has a row for: "node", "edge" or "param".
    """
    random = torch.Generator().manual_seed(0)
    source, target = edge_index
    chosen = torch.rand(num_nodes, generator=random).to(target.device) < _SAMPLE_EDGES / len(target) / 20 ** (hops - 1)
    chosen[torch.bincount(target).argmax()] = True
    reached = chosen.clone()
    for _ in range(hops - 1):
        reached[source[reached[target]]] = True
    edges = reached[target].nonzero()[:, 0]
    nodes, part_index = edge_index[:, edges].unique(return_inverse=True)
    rows: dict[str, Tensor | slice] = {"node": nodes, "edge": edges, "param": slice(None)}

    whole = {name: tensor for name, (_, tensor) in inputs.items()}
    part = {
        name: tensor.detach()[rows[kind]].double().requires_grad_(tensor.requires_grad)
        for name, (kind, tensor) in inputs.items()
    }
    with must_fuse():
        got = fused(**whole)
    wanted = formula(part_index, len(nodes), **part)
    got, wanted = (got[edges], wanted) if per_edge else (got[nodes[chosen[nodes]]], wanted[chosen[nodes]])
    ours, theirs = [got], [wanted]
    if learned := [name for name, tensor in whole.items() if tensor.requires_grad]:
        upstream = torch.randn(got.shape, generator=random).to(got.device)
        gradients = torch.autograd.grad(got, [whole[name] for name in learned], upstream)
        ours += [gradient[rows[inputs[name][0]]] for name, gradient in zip(learned, gradients, strict=True)]
        theirs += torch.autograd.grad(wanted, [part[name] for name in learned], upstream.double())
    compare([tensor.detach().double() for tensor in ours], theirs, "the float64 formula", kinked)
