"""Give each output of a program a history of its own, as if torch had computed them one by one.

    operands -> a gate for each set of outputs that they reach -> empty tokens -> a node for each output

An output's node saves what its gradient reads. In the backward pass it only hands that in, with its cotangent. A gate
runs the gradient program for all that has been handed in since the last run, and adds up the results. That is right in
any order. Autograd runs younger nodes first, so the first gate usually finds every cotangent, and there is one run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fusedgnn import compat
from fusedgnn.program import derive
from fusedgnn.program.form import Program

#: From the saved tensors, the cotangents and the operands' nodes in autograd's graph:
#: gradients by operand, and the positions of those that are new tensors.
Gradients = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], tuple[list[Any], Sequence[int]]]


class _Share(NamedTuple):
    """The part in the gradient of some public outputs that are used together."""

    outputs: tuple[int, ...]  # those, then the private outputs that their higher derivatives pass through
    reads: tuple[int, ...]  # among the operands and then the private outputs
    reaches: tuple[int, ...]  # the operands that it gives a gradient


@lru_cache(maxsize=4096)
def _shares(program: Program, wanted: derive.Mask, groups: tuple[int, ...]) -> list[_Share]:
    varying, public = derive.varying_outputs(program, wanted), len(program.outputs) - program.saved
    private = {i: len(wanted) + i - public for i in range(public, len(varying)) if varying[i]}

    def share(*outputs: int) -> _Share:
        backward, reaches = derive.gradient(program, wanted, tuple(i in outputs for i in range(len(varying))))
        for output, position in private.items():
            alone = tuple(i == position for i in range(len(backward.operands)))
            if output not in outputs and any(derive.varying_outputs(backward, alone)):
                return share(*outputs, output)
        return _Share(outputs, tuple(i for i in range(len(wanted) + program.saved) if backward.reads[i]), reaches)

    runs = [[i for i in range(*bounds) if varying[i]] for bounds in pairwise(accumulate(groups, initial=0))]
    return [share(*run) for run in runs if run]


@dataclass(eq=False)
class _Call:
    """What the nodes of one call share. It holds no tensor that has a history, so it closes no cycle."""

    program: Program
    gradients: Gradients
    first: list[int]  # for each operand, the first position of the same tensor
    histories: list[Any]  # the operands'
    nothing: Tensor  # the gradient of a token, which keeps the gates on their device's thread


@dataclass
class _Task:
    """What they share during one backward pass."""

    saved: dict[int, Tensor] = field(default_factory=dict)
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    sums: dict[int, Tensor] = field(default_factory=dict)

    def run(self, call: _Call) -> None:
        saved = [self.saved.pop(i, None) for i in range(len(call.first) + call.program.saved)]
        cotangents = [self.cotangents.pop(i, None) for i in range(len(call.program.outputs))]
        gradients, new = call.gradients(saved, cotangents, call.histories)
        for i, gradient in enumerate(gradients):
            if gradient is not None:
                if (before := self.sums.get(call.first[i])) is not None:
                    in_place = i in new and not (torch.is_grad_enabled() or compat.is_legacy_batched(before))
                    gradient = gradient.add_(before) if in_place else gradient + before
                self.sums[call.first[i]] = gradient


_tasks: WeakValueDictionary[tuple[int, _Call], _Task] = WeakValueDictionary()


def _task_of(call: _Call) -> _Task:
    key = compat.graph_task(), call
    if (task := _tasks.get(key)) is None:
        task = _tasks[key] = _Task()
        compat.after_backward(lambda: task)  # the pass owns the task, which so goes with it, even after an error
    return task


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, positions: list[int], *operands: Tensor) -> Tensor:
        ctx.call, ctx.positions = call, positions
        return torch.empty_like(call.nothing)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        task = _task_of(ctx.call)
        if task.cotangents:
            task.run(ctx.call)
        return None, None, *[task.sums.pop(i, None) for i in ctx.positions]


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, share: _Share, tensors: list[Tensor], *tokens: Tensor) -> tuple[Tensor, ...]:
        """`tensors` are the operands and then all outputs."""
        ctx.call, ctx.share, count = call, share, len(call.first)
        first_private = len(tensors) - call.program.saved
        # A private output may serve several nodes, and each gives it a history.
        public = [tensors[count + i] for i in share.outputs if count + i < first_private]
        own = {count + i: tensors[count + i].detach() for i in share.outputs[len(public) :]}
        reads = [i if i < count else first_private + i - count for i in share.reads]
        ctx.save_for_backward(*[own.get(i, tensors[i]) for i in reads])
        ctx.set_materialize_grads(False)
        return *public, *own.values()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if given := {i: each for i, each in zip(ctx.share.outputs, cotangents, strict=True) if each is not None}:
            saved, task = ctx.saved_tensors, _task_of(ctx.call)
            for i, tensor in zip(ctx.share.reads, saved, strict=True):
                if i not in task.saved or tensor.requires_grad:
                    task.saved[i] = tensor
            for i, cotangent in given.items():
                task.cotangents[i] = task.cotangents[i] + cotangent if i in task.cotangents else cotangent
        return None, None, None, *[ctx.call.nothing] * (len(ctx.needs_input_grad) - 3)


_gate, _output = compat.direct_apply(_Gate), compat.direct_apply(_Output)


def attach(
    program: Program,
    wanted: derive.Mask,
    groups: tuple[int, ...],
    operands: Sequence[Any],
    outputs: list[Tensor],
    gradients: Gradients,
) -> list[Tensor]:
    """The public ones of `outputs`, which `program` has computed outside autograd, with their histories."""
    shares, seen = _shares(program, wanted, groups), dict[int, int]()
    first = [seen.setdefault(id(operand), i) for i, operand in enumerate(operands)]
    histories = [
        get_gradient_edge(each).node if flag and program.is_costly else None
        for each, flag in zip(operands, wanted, strict=True)
    ]
    call = _Call(program, gradients, first, histories, torch.empty(0, device=outputs[0].device))
    users: dict[int, int] = {}  # by operand, a bit for each share that reaches it
    for bit, share in enumerate(shares):
        for i in share.reaches:
            users[first[i]] = users.get(first[i], 0) | 1 << bit
    gated: dict[int, list[int]] = {}
    for i, bits in users.items():
        gated.setdefault(bits, []).append(i)
    tokens = {bits: _gate(call, group, *[operands[i] for i in group]) for bits, group in gated.items()}
    tensors, public = [*operands, *outputs], outputs[: len(outputs) - program.saved]
    for bit, share in enumerate(shares):
        own = [token for bits, token in tokens.items() if bits >> bit & 1]
        for i, tensor in zip(share.outputs, _output(call, share, tensors, *own), strict=True):
            if i < len(public):
                public[i] = tensor
    return public
