"""Run a tape whose small axes are unrolled: fold its constants, cut up its inputs, and join the results."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from itertools import islice

import numpy as np
from torch import Tensor

from fusedgnn.backends.memory import snapshot
from fusedgnn.graph import Graph
from fusedgnn.native import find_compiler
from fusedgnn.ops.components import Components
from fusedgnn.ops.run import Scalar, run_in_order
from fusedgnn.program.form import signature_of
from fusedgnn.tape import costs
from fusedgnn.tape.form import Node, TraceError, walk
from fusedgnn.tape.regions import with_numbers_apart
from fusedgnn.tape.rewrites import rewritten
from fusedgnn.tape.unrolling import Sparse, Unrolled, unroll


def evaluate(
    graph: Graph,
    name: str,
    outputs: tuple[Node, ...],
    inputs: list[Tensor],
    borrowed: Collection[int],
    setting: costs.Setting,
) -> list[Tensor] | None:
    """None for a tape that is better lowered as it is."""
    constants = tuple(
        (each, _sparse(inputs[each.attr])) for each in _shared(outputs) if costs.is_sparse(inputs[each.attr])
    )
    learning = tuple([each.requires_grad for each in inputs])
    if not (constants or setting.has_forces or (setting.on_cpu and costs.unrolling_pays(outputs, learning))):
        return None
    tape, numbers = _folded(outputs, constants)
    found = _runner(name, tape, setting.on_cpu, costs.may_save_products(setting))
    if setting.on_cpu and find_compiler() is None:
        found = "small axes need a C compiler; install gcc or clang"
    if not isinstance(found, str):
        return found(graph, [snapshot(each) if i in borrowed else each for i, each in enumerate(inputs)], numbers)
    if constants and not costs.may_stay_dense(outputs):
        raise TraceError(found)
    return None


@lru_cache(maxsize=1024)
def _shared(outputs: tuple[Node, ...]) -> list[Node]:
    return [each for each in walk(outputs) if (each.op, each.domain) == ("input", "param") and each.floating]


def _sparse(tensor: Tensor) -> Sparse:
    values = tensor.numpy(force=True).ravel()
    positions = np.flatnonzero(values != 0)
    return Sparse(positions.astype(np.int64).tobytes(), values[positions].astype(np.float64).tobytes())


@lru_cache(maxsize=256)
def _folded(
    outputs: tuple[Node, ...], constants: tuple[tuple[Node, Sparse], ...]
) -> tuple[tuple[Node, ...], list[float]]:
    known = {each: each.but(op="sparse", attr=contents) for each, contents in constants}
    return with_numbers_apart(rewritten(outputs, known.get))


@lru_cache(maxsize=256)
def _runner(name: str, tape: tuple[Node, ...], on_cpu: bool, saves_products: bool) -> "_Runner | str":
    found = unroll(name, tape)
    if isinstance(found, str):
        return found
    found = found._replace(program=replace(found.program, saves_products=saves_products))
    return (
        _Runner(found)
        if on_cpu or costs.unrolling_pays_on_a_gpu(len(found.program.nodes))
        else "it is too long for a GPU's kernel"
    )


class _Runner:
    def __init__(self, unrolled: Unrolled) -> None:
        self.unrolled, self.signature = unrolled, signature_of(unrolled.program)
        self.cuts = [Components(node.shape, shape, positions) for node, shape, positions in unrolled.operands]
        self.joins = [Components(node.shape, shape, positions) for node, shape, positions in unrolled.outputs]

    def __call__(self, graph: Graph, inputs: list[Tensor], numbers: list[float]) -> list[Tensor]:
        unrolled, operands, dtype = self.unrolled, list[Tensor | Scalar](), self.unrolled.outputs[0].node.dtype
        for (node, _, _), components in zip(unrolled.operands, self.cuts, strict=True):
            operands += (
                [Scalar(numbers[node.attr])] if node.op == "number" else components.cut(inputs[node.attr].to(dtype))
            )
        counts = [each.count for each in self.joins]
        results = iter(
            run_in_order(self.signature, graph, operands, dtype, unrolled.extents, range(len(operands)), counts)
        )
        return [each.joined(list(islice(results, each.count))) for each in self.joins]
