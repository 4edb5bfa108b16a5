"""Run a tape whose small axes are unrolled: fold its constants, cut up its inputs, and join the results."""

from collections.abc import Callable, Collection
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
from fusedgnn.program import derive
from fusedgnn.program.form import signature_of
from fusedgnn.tape import costs
from fusedgnn.tape.form import ENDS, Node, TraceError, walk
from fusedgnn.tape.regions import saves_multiplications, varying_with, with_numbers_apart
from fusedgnn.tape.rewrites import rewritten
from fusedgnn.tape.unrolling import Sparse, Unrolled, unroll


def evaluate(
    graph: Graph,
    name: str,
    outputs: tuple[Node, ...],
    inputs: list[Tensor],
    borrowed: Collection[int],
    setting: costs.Setting,
    steps: dict[str, Callable[..., Tensor]],
) -> list[Tensor] | None:
    """None for a tape that is better lowered as it is. `steps` are those of a plan."""
    sparse = [each for each in _shared(outputs) if costs.is_sparse(inputs[each.attr])]
    learning = tuple([each.requires_grad for each in inputs])
    if not (sparse or setting.has_forces or (setting.on_cpu and costs.unrolling_pays(outputs, learning))):
        return None
    constants = tuple((each, _contents(inputs[each.attr])) for each in sparse)
    tape, numbers, products = _prepared(outputs, constants, len(inputs))
    if not sparse and saves_multiplications(tape, setting):
        return None
    found = _runner(name, tape, setting.on_cpu, costs.may_save_products(setting))
    if setting.on_cpu and find_compiler() is None:
        found = "small axes need a C compiler; install gcc or clang"
    if isinstance(found, str):
        if sparse and not costs.may_stay_dense(outputs):
            raise TraceError(found)
        return None
    inputs = [snapshot(each) if i in borrowed else each for i, each in enumerate(inputs)]
    for each in products:
        inputs.append(steps["linear"](graph, (name, each.domain, each.dtype), *(inputs[x.attr] for x in each.args)))
    results = found(graph, inputs, numbers)
    for i, lost in enumerate(found.lost):  # inputs that only meet zeros still get a gradient
        results[i] = steps["tie"](graph, None, results[i], *map(inputs.__getitem__, lost)) if lost else results[i]
    return results


@lru_cache(maxsize=1024)
def _shared(outputs: tuple[Node, ...]) -> list[Node]:
    return [each for each in walk(outputs) if (each.op, each.domain) == ("input", "param") and each.floating]


def _contents(tensor: Tensor) -> Sparse:
    values = tensor.numpy(force=True).ravel()
    positions = np.flatnonzero(values != 0)
    return Sparse(positions.astype(np.int64).tobytes(), values[positions].astype(np.float64).tobytes())


@lru_cache(maxsize=256)
def _prepared(
    outputs: tuple[Node, ...], constants: tuple[tuple[Node, Sparse], ...], inputs: int
) -> tuple[tuple[Node, ...], list[float], list[Node]]:
    """The tape with its constants, its numbers, and the products per node, which become further inputs."""
    known = {each: each.but(op="sparse", attr=contents) for each, contents in constants}
    products: list[Node] = []

    def replaced(each: Node) -> Node | None:
        if each.op != "linear" or each.domain not in ENDS or any(arg.op != "input" for arg in each.args):
            return known.get(each)
        products.append(each)
        return each.but(op="input", args=(), attr=inputs + len(products) - 1)

    return *with_numbers_apart(rewritten(outputs, replaced)), products


@lru_cache(maxsize=256)
def _runner(name: str, tape: tuple[Node, ...], on_cpu: bool, saves_products: bool) -> "_Runner | str":
    if isinstance(found := unroll(name, tape), str):
        return found
    if not (on_cpu or costs.unrolling_pays_on_a_gpu(len(found.program.nodes))):
        return "a polynomial with a sparse constant is too long for a GPU's kernel"
    return _Runner(found._replace(program=replace(found.program, saves_products=saves_products)))


class _Runner:
    def __init__(self, unrolled: Unrolled) -> None:
        self.unrolled, self.signature = unrolled, signature_of(unrolled.program)
        self.cuts = [Components(node.shape, shape, positions) for node, shape, positions in unrolled.operands]
        self.joins = [Components(node.shape, shape, positions) for node, shape, positions in unrolled.outputs]
        owners = [
            parts.node for parts, each in zip(unrolled.operands, self.cuts, strict=True) for _ in range(each.count)
        ]
        outputs, self.lost = iter(unrolled.program.outputs), []
        for parts, each in zip(unrolled.outputs, self.joins, strict=True):
            unreached = derive.unreached(replace(unrolled.program, outputs=tuple(islice(outputs, each.count))))
            reached = {node.attr for i, node in enumerate(owners) if i not in unreached and node.op == "input"}
            self.lost.append(sorted(varying_with(parts.node) - reached))

    def __call__(self, graph: Graph, inputs: list[Tensor], numbers: list[float]) -> list[Tensor]:
        unrolled, operands, dtype = self.unrolled, list[Tensor | Scalar](), self.unrolled.outputs[0].node.dtype
        for (node, _, _), components in zip(unrolled.operands, self.cuts, strict=True):
            is_number = node.op == "number"
            operands += [Scalar(numbers[node.attr])] if is_number else components.cut(inputs[node.attr].to(dtype))
        counts, private = [each.count for each in self.joins], range(len(operands))
        results = iter(run_in_order(self.signature, graph, operands, dtype, unrolled.extents, private, counts))
        return [each.joined(list(islice(results, each.count))) for each in self.joins]
