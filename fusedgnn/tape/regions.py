"""Cut a rewritten tape into regions, each one program, and the steps that are left to torch around them.

The result is a plan: plain values, which torch.compile can hold as a constant.
"""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch

from fusedgnn.program import dump
from fusedgnn.program.form import signature_of
from fusedgnn.tape import form, nodes
from fusedgnn.tape.costs import Setting, outgrows_rows, saves_products, stores_terms, weights_per_edge
from fusedgnn.tape.form import BUGS, VIEWS, Node, TraceError, refusal, walk
from fusedgnn.tape.integers import is_exact_in_kernel
from fusedgnn.tape.lowering import lower
from fusedgnn.tape.rewrites import REWRITES, applies, rewritten

# A step: its operation, the slots of its arguments, an attribute, the slots of its results, and those then dead.
Step = tuple[str, tuple[int, ...], Any, tuple[int, ...], tuple[int, ...]]
# The steps, the slots of the outputs, and the tape's numbers. Number i is in slot -1 - i, and input i in slot i.
Plan = tuple[tuple[Step, ...], tuple[int, ...], tuple[float, ...]]

_TORCHS_OWN = ("input", "linear", "spmm", "rows", "wrap", "apart", "slice", "positions", "narrowed", "read")
_AS_GIVEN, _AS_RETURNED = ("front", "half"), ("moved",)  # to and from the layouts that programs have
_MOST_CHOICES = 4  # a kernel that concatenates computes every part at each position
_FIRST_TEMPORARY = 1 << 20


@lru_cache(maxsize=1024)
def plan(name: str, outputs: tuple[Node, ...], setting: Setting) -> Plan | str:
    """Or why there is none. Finding that out again would take longer than torch does to run the calls."""
    try:
        tape, numbers = with_numbers_apart(outputs)
        return *_steps(name, tape, setting), tuple(numbers)
    except Exception as error:
        return str(refusal(error))


def with_numbers_apart(outputs: Sequence[Node]) -> tuple[tuple[Node, ...], list[float]]:
    """The tape with each number's position in place of its value, so that changing one changes no plan."""
    numbers: list[float] = []

    def numbered(each: Node) -> Node | None:
        if each.op != "number":
            return None
        numbers.append(nodes.value_of(each))
        return each.but(attr=len(numbers) - 1)

    return rewritten(outputs, numbered), numbers


@lru_cache(maxsize=1024)
def _history(outputs: tuple[Node, ...], setting: Setting) -> list[tuple[str, tuple[Node, ...]]]:
    """The tape, and then again after each rewrite that has changed it."""
    history = [("as recorded", outputs)]
    for rule in REWRITES:
        if applies(rule, outputs, setting):
            outputs = tuple(map(_whole, rewritten(outputs, rule)))
            if outputs != history[-1][1]:
                history.append((rule.__name__, outputs))
    return history


@lru_cache(maxsize=1024)
def saves_multiplications(outputs: tuple[Node, ...], setting: Setting) -> bool:
    """Whether the rewrites do, beyond leaving out columns that nothing reads."""
    try:
        steps = pairwise(_history(outputs, setting))
    except (TraceError, *BUGS):
        return False
    changes = [(old, new) for (_, old), (rule, new) in steps if rule not in ("push_slices_down", "lift_concatenations")]
    return any(sum(weights_per_edge(new)) < sum(weights_per_edge(old)) for old, new in changes)


@lru_cache(maxsize=1024)
def _steps(name: str, outputs: tuple[Node, ...], setting: Setting) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    outputs = (history := _history(outputs, setting))[-1][1]
    for _, version in history if os.environ.get("FUSEDGNN_VERIFY") == "1" else ():
        form.verify(version)
    dump.write(name, "tape", lambda: "\n".join(f"# {title}\n{form.text(version)}" for title, version in history))
    planner = _Planner(name, outputs, setting)
    lost = [varying_with(before) - varying_with(after) for before, after in zip(history[0][1], outputs, strict=True)]
    return planner.finished(list(map(planner.own_copy, outputs, lost)))


def varying_with(output: Node) -> set[int]:
    """The slots of the inputs that autograd would reach."""
    reached = walk([output], lambda each: each.op == "detach" or not each.floating)
    return {each.attr for each in reached if each.op == "input" and each.floating}


def _whole(output: Node) -> Node:
    """A rewrite may find that an output, or a part of it, depends on one end alone. It still needs a row per edge."""
    if output.op in _AS_RETURNED or (output.op, output.domain) == ("cat", "edge"):
        parts = tuple(map(_whole, output.args))
        return output.but(args=parts, domain="edge" if output.domain in form.ENDS else output.domain)
    return nodes.in_full(output)


def _root(each: Node) -> Node:
    return _root(each.args[0]) if each.op in (*VIEWS, *_AS_GIVEN, "apart") else each


class _Planner:
    def __init__(self, name: str, outputs: Sequence[Node], setting: Setting) -> None:
        self.name, self.stores_terms, self.on_cpu = name, stores_terms(outputs, setting), setting.on_cpu
        self.outgrows_rows, self.setting = outgrows_rows(outputs, setting), setting
        self.steps: list[tuple[str, tuple[int, ...], Any, tuple[int, ...]]] = []
        self.slots: dict[Node, int] = {}
        self.by_torch: set[Node] = set()
        every = walk(outputs)
        for each in every:
            if self._is_torchs(each):
                self.by_torch.add(each)
        self.results: set[Node] = set()  # that are stored whatever makes them
        for output in outputs:
            self._join_by_torch(output)
        for each in every:  # a view of what torch has just been given
            if each.op in VIEWS and each.args[0] in self.by_torch:
                self.by_torch.add(each)
        stored = {*outputs, *(arg for each in self.by_torch for arg in each.args)}
        read = [arg for each in every if each.op not in VIEWS for arg in each.args if {each, arg} & self.by_torch]
        self.uses = Counter(map(_root, (*outputs, *read)))
        # A region holds all the stored values that wait for the same number of earlier regions.
        level: dict[Node, int] = {}
        for each in every:
            waits = each in self.by_torch
            level[each] = max((level[arg] + (waits and self._is_computed(arg)) for arg in each.args), default=0)
        for turn in range(max(level.values()) + 1):
            now = [each for each in every if level[each] == turn]
            for each in now:
                if each in self.by_torch or (each in stored and not each.args):
                    self.slots[each] = self._by_torch(each)
            if region := [each for each in now if each in stored and self._is_computed(each)]:
                self._region(region)

    def _is_torchs(self, each: Node) -> bool:
        stored = [arg in self.by_torch for arg in each.args]
        if each.op == "cat":
            alike = len(each.args) <= _MOST_CHOICES or math.prod(each.args[0].shape) == 1
            return each.domain != "edge" or not alike or len({arg.shape for arg in each.args}) > 1 or each.integral
        if each.op in (*_TORCHS_OWN, *_AS_GIVEN, *_AS_RETURNED):
            return True
        if each.op == "cast":  # a wider copy per edge would only add traffic
            widens = each.args[0].floating and each.args[0].dtype.itemsize <= each.dtype.itemsize
            if stored[0] and not (widens and each.domain == "edge"):
                return True
        if each.op in VIEWS or (each.domain == "param" and each.op in ("add", "mul", "neg", "rsqrt")):
            return any(stored) and not any(map(self._is_computed, each.args))
        if each.op == "add" and all(stored) and all(arg.op in ("linear", "add") for arg in each.args):
            return each.domain in form.ENDS
        if each.op == "aggregate" and each.integral and not self.on_cpu:  # it needs float64, which most GPUs do slowly
            return True
        return bool(each.args) and not is_exact_in_kernel(each)

    def _join_by_torch(self, output: Node) -> None:
        self.results.add(output)
        if _root(output).op in ("cat", *_AS_RETURNED):
            self.by_torch.add(output)
            for part in output.args:
                self._join_by_torch(part)

    def _is_computed(self, each: Node) -> bool:
        return bool(each.args) and each not in self.by_torch

    def _add(self, op: str, args: Sequence[int], attr: Any = None, results: int = 1) -> int:
        first = self.steps[-1][3][-1] + 1 if self.steps else _FIRST_TEMPORARY
        self.steps.append((op, tuple(args), attr, tuple(range(first, first + results))))
        return first

    def _by_torch(self, each: Node) -> int:
        op, lead, args = each.op, int(each.domain != "param"), [self.slots[arg] for arg in each.args]
        copies = op == "cat" or (op == "slice" and self._is_computed(each.args[0]))
        if copies and each.domain == "edge" and each not in self.results:
            reason = "a cat of many or unequal parts" if op == "cat" else f"a slice of the result of {each.args[0].op}"
            self._add("note", [], (self.name, f"{reason} is stored for each edge"))
        match op:
            case "positions":
                return self._add(op, [], each.shape[0])
            case "input":
                return each.attr
            case "number":
                return -1 - each.attr
            case "const":
                return self._add("const", [], nodes.value_of(each))
            case "reshape":
                return self._add(op, args, (lead, each.shape))
            case "permute":
                return self._add(op, args, (*range(lead), *(lead + dim for dim in each.attr)))
            case "slice":
                dim, picked = each.attr
                if isinstance(picked, range):
                    return self._add(op, args, (lead + dim, picked.start, picked.stop, picked.step))
                return self._add("pick", args, (lead + dim, picked))
            case "cast" | "narrowed":
                return self._add("cast", args, each.dtype)
            case "linear":
                return self._add(op, args, (self.name, each.domain, each.dtype))
            case "half":
                return self._add(op, args, each.domain)
            case "spmm" | "rows" | "read" | "wrap" | "apart" | "front" | "moved":
                return self._add(op, args, each.attr)
            case "aggregate":
                return self._add(op, [self._aligned(each.args[0], "edge", each.shape)], (self.name, each.attr))
            case "gather":
                return self._add("at", args, "target")
        args = [self._aligned(arg, each.domain, each.shape) for arg in each.args]
        attr = (each.attr[0], tuple(lead + dim for dim in each.attr[1])) if op == "fold" else each.attr
        attr = lead + each.attr if op == "cat" else attr
        if op == "expand":
            return self._add(op, args, (each.domain, each.shape, each.dtype))
        return self._add(op, args, attr) if op in ("fold", "cat") else self._add("call", args, (op, each.dtype))

    def _aligned(self, arg: Node, domain: str, shape: tuple[int, ...]) -> int:
        """An argument with the rows and the dimensions that torch's broadcasting needs."""
        slot = self.slots[arg]
        if arg.domain == "param":
            return slot
        if len(arg.shape) < len(shape):
            slot = self._add("reshape", [slot], (1, (1,) * (len(shape) - len(arg.shape)) + arg.shape))
        return slot if arg.domain == domain else self._add("at", [slot], arg.domain)

    def _region(self, outputs: list[Node]) -> None:
        lowered = lower(self.name, outputs, self.by_torch, self.stores_terms)
        inside = [each for each in walk(outputs, self.by_torch.__contains__) if each.floating and each.args]
        wide = any(each.dtype is torch.float64 for each in inside)
        wide = wide or (self.on_cpu and any(output.integral for output in outputs))
        floats = {output.dtype for output in outputs if output.floating}
        dtype = torch.float64 if wide else floats.pop() if len(floats) == 1 else torch.float32
        operands = []
        for each, extents, order, is_index in lowered.operands:
            slot, lead = (
                self.slots[each] if each in self.by_torch else self._by_torch(each),
                int(each.domain != "param"),
            )
            if not (each.floating or is_index):
                slot = self._add("cast", [slot], dtype)
            if self.setting.autocast and not wide and any(p.op == "product" and p.args[1] is each for p in inside):
                slot = self._add("cast", [slot], self.setting.autocast)
            if each.shape != extents:
                slot = self._add("reshape", [slot], (lead, extents))
            operands.append(self._ordered(slot, lead, order))
        program = replace(lowered.program, saves_products=saves_products(inside, self.setting))
        if self.outgrows_rows and any(each.op == "product" for each in inside):
            program = replace(program, in_chunks=self.setting.saves_memory, in_tiles=not self.setting.saves_memory)
        first = self._add("program", operands, (signature_of(program), dtype, lowered.extents), len(outputs))
        extent_of = dict(zip(lowered.program.axes, lowered.extents, strict=True))
        for slot, (output, order) in enumerate(zip(outputs, lowered.orders, strict=True), first):
            sizes = [extent_of[axis] for axis in lowered.program.outputs[slot - first].axes]
            lead = int(output.domain != "param")
            ordered = self._ordered(slot, lead, order)
            ordered = ordered if ordered == slot else self._add("copy", [ordered])
            if tuple(sizes[i] for i in order) != output.shape:
                ordered = self._add("reshape", [ordered], (lead, output.shape))
            self.slots[output] = ordered if output.dtype is dtype else self._add("cast", [ordered], output.dtype)

    def _ordered(self, slot: int, lead: int, order: tuple[int, ...]) -> int:
        in_order = list(order) == sorted(order)
        return slot if in_order else self._add("permute", [slot], (*range(lead), *(lead + axis for axis in order)))

    def own_copy(self, output: Node, lost: set[int]) -> int:
        """The caller may write to each result or ask for its gradient, so none may be an input or feed another."""
        root, slot = _root(output), self.slots[output]
        shared = self.uses[root] > 1 or (root.op in ("input", "expand") and root in self.by_torch)
        if root.op in ("linear", "add"):  # autocast may have chosen their type
            slot = self._add("cast", [slot], output.dtype)
        slot = self._add("copy", [slot]) if shared else slot
        # Inputs that a rewrite has cut off still get zeros, which optimisers and DDP tell from no gradient.
        return self._add("tie", [slot, *sorted(lost)]) if lost else slot

    def finished(self, outputs: list[int]) -> tuple[tuple[Step, ...], tuple[int, ...]]:
        self.steps = _with_splits(self.steps)
        last_use = {slot: i for i, step in enumerate(self.steps) for slot in step[1] if slot not in outputs}
        dead = [tuple(slot for slot in set(step[1]) if last_use.get(slot) == i) for i, step in enumerate(self.steps)]
        return tuple((*step, dead[i]) for i, step in enumerate(self.steps)), tuple(outputs)


def _with_splits(steps: list[Any]) -> list[Any]:
    """Slices that tile a tensor become one split. Its gradient is one tensor, where each slice's is as large."""
    groups: dict[tuple[Any, int], list[Any]] = {}
    for step in steps:
        if step[0] == "slice" and step[2][3] == 1:
            groups.setdefault((step[1], step[2][0]), []).append(step)
    for (args, dim), group in groups.items():
        parts = sorted(group, key=lambda step: step[2])
        if len(parts) > 1 and [step[2][1] for step in parts] == [0, *(step[2][2] for step in parts[:-1])]:
            split = (
                "split",
                args,
                (dim, tuple(step[2][2] - step[2][1] for step in parts)),
                tuple(p[3][0] for p in parts),
            )
            steps = [split if step is group[0] else step for step in steps if step not in group[1:]]
    return steps
