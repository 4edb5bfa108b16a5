"""Prove that the running code can no longer reach an object, though its local variables still refer to it.

Python keeps a local until its function returns, so `messages` is alive long after `out.index_add_(0, dst, messages)`.
Every doubt counts as reachable, which costs only speed. So does everything on an interpreter that has not been checked.
"""

import dis
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any

IS_CHECKED = sys.implementation.name == "cpython" and sys.version_info < (3, 15)
IS_CHECKED &= not sysconfig.get_config_var("Py_GIL_DISABLED")

_READ_ALL_LOCALS = frozenset({"locals", "vars", "eval", "exec", "f_locals", "breakpoint", "set_trace"})
_OVERWRITES = ("STORE_FAST", "STORE_FAST_STORE_FAST", "DELETE_FAST")
_ENDS_A_PATH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_REPLACE_THEIR_OPERANDS = ("BINARY_", "UNARY_", "BUILD_", "CALL", "COMPARE_OP", "LOAD_ATTR")
_MOST_ITEMS = 256  # of a container that is looked into


class _Flow:
    """A function's instructions, and which can follow which."""

    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.steps, self.handlers = list(bytecode), bytecode.exception_entries
        self.place = {step.offset: i for i, step in enumerate(self.steps)}

    def after(self, i: int) -> Iterator[tuple[int, bool]]:
        """Each with whether a jump leads there."""
        step = self.steps[i]
        if step.opname not in (*_ENDS_A_PATH, *_ALWAYS_JUMPS) and i + 1 < len(self.steps):
            yield i + 1, False
        if step.opcode in dis.hasjrel:
            yield self.place[step.argval], True

    def names(self, i: int) -> tuple[str, ...]:
        named = self.steps[i].argval if self.steps[i].opcode in dis.haslocal else ()
        return named if isinstance(named, tuple) else (named,)

    def is_read_after(self, current: int, name: str) -> bool:
        stack, seen = [current], set[int]()
        while stack:
            offset = self.steps[i := stack.pop()].offset
            raising = [self.place[each.target] for each in self.handlers if each.start <= offset < each.end]
            for following in {*dict(self.after(i)), *raising} - seen:
                seen.add(following)
                if name not in self.names(following):
                    stack.append(following)
                elif self.steps[following].opname not in _OVERWRITES:
                    return True
        return False

    def is_on_stack_at(self, current: int, load: int, above: int) -> bool:
        """Whether what an instruction has pushed, under that many other items, may still be there."""
        stack, seen = [(load + 1, above)], set()
        while stack:
            i, above = stack.pop()
            step = self.steps[i]
            if i == current or (step.opname == "SWAP" and step.arg > above):
                return True
            for following, jumps in self.after(i):
                left = above + dis.stack_effect(step.opcode, step.arg, jump=jumps)
                is_gone = left < 0 or (left == 0 and step.opname.startswith(_REPLACE_THEIR_OPERANDS))
                if not is_gone and following not in seen:
                    seen.add(following)
                    stack.append((following, left))
        return False


@lru_cache(maxsize=4096)
def _names(code: CodeType, offset: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The locals that are never read again, and those that the stack may hold without a reference of its own."""
    if not code.co_flags & CO_OPTIMIZED:
        return (), ()
    flow = _Flow(code)
    current = max(i for i, step in enumerate(flow.steps) if step.offset <= max(offset, 0))
    loads = [i for i, step in enumerate(flow.steps) if "BORROW" in step.opname]
    lent = {n for i in loads for above, n in enumerate(flow.names(i)[::-1]) if flow.is_on_stack_at(current, i, above)}
    if _READ_ALL_LOCALS.intersection(code.co_names):
        return (), tuple(lent)
    kept = {*code.co_cellvars, "self", *lent}  # closures and `super()` read them
    return tuple(n for n in code.co_varnames if n not in kept and not flow.is_read_after(current, n)), tuple(lent)


def _locals(frame: FrameType) -> tuple[list[Any], list[int]]:
    """One item for each reference that is never used again, and the ids of what is lent to the stack."""
    dead, lent = _names(frame.f_code, frame.f_lasti)
    if not (dead or lent):
        return [], []
    variables = frame.f_locals
    values = [variables[name] for name in dead if name in variables]
    ids = [id(variables[name]) for name in lent if name in variables]
    if type(variables) is dict:  # before Python 3.13 it is a copy, which the frame keeps
        if frame.f_trace:  # a debugger writes it back
            return [], ids
        variables.clear()
    return values, ids


def reachable(objects: Sequence[Any], outermost: FrameType) -> list[bool]:
    """For each object, whether anything refers to it but `objects` and dead locals of the frames within `outermost`."""
    dead: list[Any] = []
    lent: list[int] = []
    frame: FrameType | None = sys._getframe(1)
    while IS_CHECKED and (frame := frame and frame.f_back) is not None and frame is not outermost:
        if not frame.f_globals.get("__name__", "").startswith(__package__):
            for found, more in zip((dead, lent), _locals(frame), strict=True):
                found += more
            del more
    # A dead reference counts twice: in its frame, and in `dead`.
    known = Counter(map(id, dead * 2))
    holders = list({id(each): each for each in dead if type(each) in (list, tuple, dict)}.values())
    for holder, count in zip(holders, _other_references(holders), strict=True):
        if count == known[id(holder)] and id(holder) not in lent and len(holder) <= _MOST_ITEMS:
            known.update(map(id, holder.values() if type(holder) is dict else holder))
    ids = list(map(id, objects))
    return [not IS_CHECKED or i in lent or n != known[i] for i, n in zip(ids, _other_references(objects), strict=True)]


def _other_references(objects: Sequence[Any]) -> list[int]:
    """Beside the one in `objects`. What counting itself adds depends on the version of Python, so it is measured."""
    *counts, own = map(sys.getrefcount, [*objects, object()])
    return [count - own - 1 for count in counts]
