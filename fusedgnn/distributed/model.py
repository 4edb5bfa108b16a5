"""One model on every rank: the same weights, summed gradients, and batch statistics over all nodes."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing, norm

from fusedgnn import compat
from fusedgnn.distributed import layers, ranks
from fusedgnn.distributed.exchange import refuse_second_derivatives
from fusedgnn.distributed.pooling import PoolingCheck
from fusedgnn.distributed.randomness import OwnRandomness
from fusedgnn.nn.layer import FusedLayer

Model = TypeVar("Model", bound=nn.Module)

_OVER_ALL_NODES = (
    norm.GraphNorm,
    norm.GraphSizeNorm,
    norm.HeteroBatchNorm,
    norm.InstanceNorm,
    norm.MeanSubtractionNorm,
    norm.PairNorm,
    norm.DiffGroupNorm,
)


def replicate(model: Model) -> Model:
    """Give every rank the weights of rank 0, and make batch norms take their statistics over all ranks' rows.

    The model is changed in place and returned; its `state_dict` keeps its form. Its `MessagePassing` layers then
    take a `ShardGraph`, your own too. Other normalisations over all nodes, such as PyG's `GraphNorm`, are refused,
    and so is pooling, at the first call. Within the model, each rank draws random numbers of its own.
    """
    synchronise(model)
    if ranks.size() > 1:
        OwnRandomness(model)
        if not isinstance(model, MessagePassing):
            PoolingCheck(model)
    return model


def synchronise(model: Model) -> Model:
    for name, module in model.named_modules():
        per_graph = isinstance(module, norm.LayerNorm) and module.mode == "graph"
        unknown = isinstance(module, compat.BatchNormRoot) and type(module) not in _BATCH_NORMS
        if per_graph or unknown or isinstance(module, _OVER_ALL_NODES):
            raise ValueError(
                f"{name or 'the model'} is a {type(module).__name__}, which would see one rank's nodes only: "
                "use BatchNorm1d or torch.nn.LayerNorm"
            )
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("the model has lazy weights: give its layers their input sizes, or run it once first")
    if len({str(each) for each in ranks.on_each(lambda: [(t.shape, t.dtype) for t in tensors])}) > 1:
        raise ValueError("the ranks' models differ in the shapes or types of their weights")
    ranks.agree("models", lambda: _layer_options(model))
    for module in model.modules():
        if isinstance(module, MessagePassing):
            layers.prepare(module)
        if type(module) is nn.BatchNorm1d:
            module.__class__ = _BatchNorm
        elif isinstance(module, norm.BatchNorm):
            module.allow_single_element = False  # a rank with one node must still take part
    for tensor in tensors:
        values = tensor.detach().contiguous()
        ranks.from_first(values)
        tensor.detach().copy_(values)
    return model


def _layer_options(model: nn.Module) -> dict[str, Any]:
    """Whether a layer is one of ours decides what it exchanges."""
    facts = {}
    for path, layer in model.named_modules():
        if isinstance(layer, MessagePassing):
            name = path or "the layer"
            facts[name] = ("fusedgnn's " if isinstance(layer, FusedLayer) else "") + type(layer).__name__
            plain = {key: value for key, value in vars(layer).items() if type(value) in (bool, str)}
            facts |= {f"{key} of {name}": value for key, value in plain.items() if not key.startswith("_")}
    return facts


def sum_gradients(model: nn.Module, loss: Tensor | None = None) -> Tensor | None:
    """Replace each parameter's gradient by its sum over the ranks, in one message. Call it once before each step.

    Args:
        loss: This rank's share of the loss: its own terms, divided by the number of all ranks' terms.

    Returns:
        The whole loss, if a share was given.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("the model has no parameter that requires a gradient")
    parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    reached = torch.tensor([p.grad is not None for p in parameters], dtype=torch.float32, device=parts[0].device)
    parts += [reached, reached[:0] if loss is None else loss.detach()]
    flat = ranks.total(torch.cat([part.flatten() for part in parts]))
    *sums, reached, whole = flat.split([part.numel() for part in parts])
    for parameter, values, count in zip(parameters, sums, reached.tolist(), strict=True):
        if count:  # an optimiser skips a parameter without a gradient, but decays one whose gradient is zero
            parameter.grad = torch.empty_like(parameter).copy_(values.view_as(parameter))
    return None if loss is None else whole.view_as(loss)


class _BatchNorm(nn.BatchNorm1d):
    """torch's own SyncBatchNorm needs CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return super().forward(x)
        self._check_input_dim(x)
        x = x.contiguous()
        with torch.no_grad():
            values = x.to(torch.promote_types(x.dtype, torch.float32))
            nothing = values.new_zeros(x.shape[1])
            local = torch.batch_norm_update_stats(values, None, None, 0.0) if x.numel() else (nothing, nothing)
            count, mean, variance = ranks.pooled_moments(x.numel() // x.shape[1], *local)
            if self.training and self.running_mean is not None:
                self._track(mean, variance * (count / (count - 1).clamp(min=1)))
        weight = torch.ones_like(mean) if self.weight is None else self.weight
        return _Normalise.apply(x, weight, nothing if self.bias is None else self.bias, mean, variance, count, self.eps)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches, means, variances = map(self.get_buffer, ("num_batches_tracked", "running_mean", "running_var"))
        batches += 1
        share = 1 / int(batches) if self.momentum is None else self.momentum
        means.lerp_(mean.to(means), share)
        variances.lerp_(variance.to(variances), share)


_BATCH_NORMS = (nn.BatchNorm1d, _BatchNorm)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, count: Tensor, eps: float
    ) -> Tensor:
        weight, bias, ctx.eps = weight.to(mean), bias.to(mean), eps
        ctx.save_for_backward(x, weight, mean, variance, count)
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        x, weight, mean, variance, count = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        sums = [torch.zeros_like(mean), torch.zeros_like(mean)]
        if x.numel():
            only_sums = (True, ctx.eps, [False, True, True])
            _, *sums = torch.ops.aten.native_batch_norm_backward(grad, x, weight, None, None, mean, inverse, *only_sums)
        # The statistics' share of the gradient is an affine function of the normalised input.
        scale = weight * inverse
        slope, shift = ranks.total(torch.stack(sums)) * (-scale / count)
        through_statistics = F.batch_norm(x, mean, variance, slope, shift, eps=ctx.eps)
        return through_statistics.addcmul_(grad, scale.view(-1, *[1] * (x.dim() - 2))), *sums, None, None, None, None
