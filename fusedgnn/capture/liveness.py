"""Tell which objects the running code can no longer reach, though its local variables still refer to them.

Python keeps a local until its function returns, so `messages` is alive long after `out.index_add_(0, dst, messages)`.
Every doubt counts as reachable, which costs only speed.
"""

import dis
import sys
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any

_READ_ALL_LOCALS = frozenset({"locals", "vars", "eval", "exec", "f_locals", "breakpoint", "set_trace"})
_OVERWRITES = ("STORE_FAST", "STORE_FAST_STORE_FAST", "DELETE_FAST")
_ENDS_A_PATH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_MOST_ITEMS = 256  # of a container that is looked into


@lru_cache(maxsize=4096)
def dead_names(code: CodeType, offset: int) -> tuple[str, ...]:
    """The locals that no path from the instruction at `offset` reads before it overwrites them."""
    if not code.co_flags & CO_OPTIMIZED or _READ_ALL_LOCALS.intersection(code.co_names):
        return ()
    bytecode: Any = dis.Bytecode(code)
    steps = list(bytecode)
    place = {step.offset: i for i, step in enumerate(steps)}

    def successors(i: int) -> list[int]:
        step = steps[i]
        after = [] if step.opname in (*_ENDS_A_PATH, *_ALWAYS_JUMPS) or i + 1 == len(steps) else [i + 1]
        jump = [place[step.argval]] if step.opcode in dis.hasjrel else []
        return after + jump + [place[e.target] for e in bytecode.exception_entries if e.start <= step.offset < e.end]

    following = list(map(successors, range(len(steps))))
    current = max(i for i, step in enumerate(steps) if step.offset <= max(offset, 0))

    def is_read(name: str) -> bool:
        stack, seen = list(following[current]), set()
        while stack:
            if (i := stack.pop()) not in seen:
                seen.add(i)
                named = steps[i].argval if steps[i].opcode in dis.haslocal else ()
                if name not in (named if isinstance(named, tuple) else (named,)):
                    stack += following[i]
                elif steps[i].opname not in _OVERWRITES:
                    return True
        return False

    shared = (*code.co_cellvars, "self")  # with closures, and with `super()`
    return tuple(name for name in code.co_varnames if name not in shared and not is_read(name))


def _dead_values(frame: FrameType) -> list[Any]:
    """One item for each reference that is never used again."""
    if not (names := dead_names(frame.f_code, frame.f_lasti)):
        return []
    variables = frame.f_locals
    values = [variables[name] for name in names if name in variables]
    if type(variables) is dict:  # before Python 3.13 it is a copy, which the frame keeps
        if frame.f_trace:  # a debugger writes it back
            return values * 2
        variables.clear()
    return values


def reachable(objects: Sequence[Any], outermost: FrameType | None) -> list[bool]:
    """For each object, whether anything refers to it but `objects` and dead locals of the frames within `outermost`."""
    dead: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    while (frame := frame and frame.f_back) is not None and frame is not outermost:
        if not frame.f_globals.get("__name__", "").startswith("fusedgnn.capture"):
            dead += _dead_values(frame)
    # A dead reference counts twice: in its frame, and in `dead`.
    known = Counter(map(id, dead * 2))
    holders = list({id(each): each for each in dead if type(each) in (list, tuple, dict)}.values())
    for holder, count in zip(holders, _other_references(holders), strict=True):
        if count == known[id(holder)] and len(holder) <= _MOST_ITEMS:
            known.update(map(id, holder.values() if type(holder) is dict else holder))
    return [count != known[id(objects[i])] for i, count in enumerate(_other_references(objects))]


def _other_references(objects: Sequence[Any]) -> list[int]:
    """Beside the one in `objects`. What counting itself adds depends on the version of Python, so it is measured."""
    *counts, own = map(sys.getrefcount, [*objects, object()])
    return [count - own - 1 for count in counts]
