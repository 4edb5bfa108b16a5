"""Which watcher sees this thread's torch calls. Torch's stack of function modes is the only record of that."""

from typing import Any

from torch.overrides import TorchFunctionMode

from fusedgnn import compat


class Stacked(TorchFunctionMode):
    """At most one is on the stack. Torch takes it off while it handles a call."""

    def enter(self, below: int = 0) -> None:
        """Under that many other modes."""
        above = [compat.pop_function_mode() for _ in range(min(below, compat.function_depth()))] if below else []
        for mode in (self, *reversed(above)):
            compat.push_function_mode(mode)

    def depth(self) -> int | None:
        """How many modes lie above it; None if it is not on the stack."""
        count = compat.function_depth()
        for i in range(count):
            if compat.function_mode_at(count - 1 - i) is self:
                return i
        return None

    def leave(self) -> int | None:
        if (depth := self.depth()) is not None:
            above = [compat.pop_function_mode() for _ in range(depth)] if depth else []
            compat.pop_function_mode()
            for mode in reversed(above):
                compat.push_function_mode(mode)
        return depth


def active() -> Any:
    for i in range(compat.function_depth()):
        if isinstance(mode := compat.function_mode_at(i), Stacked):
            return mode
    return None


def has_other_modes() -> bool:
    """Any of them may change what a call means, and would not see one that is deferred."""
    modes = map(compat.function_mode_at, range(compat.function_depth()))
    return not all(isinstance(mode, (Stacked, compat.DeviceContext)) for mode in modes)


class suspended:
    """No watcher sees the block's calls."""

    def __enter__(self) -> None:
        self._watcher = watcher = active()
        self._depth = watcher and watcher.leave()

    def __exit__(self, *error: object) -> None:
        if self._watcher:
            self._watcher.enter(self._depth)
