"""The double-buffered pipeline: which saved activations leave a device, and when they come back.

A storage leaves only once autograd alone holds it. Before that, moving it would free nothing; after that, nothing can
change it. So parameters, inputs and the graph stay where they are, and no copy is ever out of date.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor, UntypedStorage

from fusedgnn import compat
from fusedgnn.streaming.sizes import BudgetError, format_size
from fusedgnn.streaming.stores import Store, Transfer

_LARGEST_MERGE = 16 << 20  # bytes; a longer transfer is no more efficient
_LOOK_AHEAD = 64  # saved tensors
SLACK = 64 << 20  # bytes by which the peak may pass the budget
# In units of the largest activation: what a layer holds beyond what is seen as it saves or fetches a tensor.
_UNSEEN = 1
_LEAST_WORKING = 3


class Saved:
    """What autograd keeps in place of a tensor. With hooks set, it leaves the check for in-place changes to them."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias = tensor.detach()  # shares the version counter
        self._version = compat.version(tensor)
        self._shape = tensor.shape if not tensor.is_nested else ()

    def unpack(self) -> Tensor:
        if compat.version(self._alias) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"{self._alias.dtype} tensor of shape {list(self._shape)} is at version {compat.version(self._alias)}, "
                f"but was saved at version {self._version}"
            )
        return self._alias


class View(Saved):
    """A saved tensor that does not itself keep its storage alive."""

    def __init__(self, tensor: Tensor, activation: Activation, pipeline: Pipeline, position: int) -> None:
        super().__init__(tensor)
        self._alias.data = tensor.new_empty(0)
        self._place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self.activation, self._pipeline, self.position = activation, pipeline, position

    def unpack(self) -> Tensor:
        # On the original's version counter, since a double backward saves it again.
        tensor = super().unpack().detach()
        tensor.data = tensor.new_empty(0).set_(self._pipeline.fetch(self), *self._place)
        return tensor


class Activation:
    """A saved storage: in memory, or at an index of a stage."""

    def __init__(self, storage: UntypedStorage, number: int) -> None:
        self.number = number  # in the order of saving
        self.storage: UntypedStorage | None = storage
        self.size = storage.nbytes()
        self.stage: Stage | None = None
        self.index = 0
        self.versions: set[int | None] = set()  # at which it was saved

    def is_idle(self) -> bool:
        return self.storage is not None and compat.storage_users(self.storage) == 0


class Stage:
    """Activations that travel together."""

    def __init__(self, written: Transfer, size: int) -> None:
        self.written = written
        self.size = size
        self.loaded: Transfer | None = None


class Pipeline:
    def __init__(self, store: Store, budget: int, rise: Callable[[], int], merges: bool = True) -> None:
        """`rise` tells by how many bytes the device's memory in use has grown since the step began."""
        self._store, self._budget, self._rise = store, budget, rise
        self._working = 0  # the most that was seen in use beside the activations that could move
        self._merge = min(budget // 4, _LARGEST_MERGE) if merges else 0
        self._count = 0  # of activations
        self._largest = 0  # of the activations that were idle
        self._unsurveyed = 0  # bytes saved since the last look at them all
        self._is_settled = True
        self._positions = count()
        self._lock = threading.RLock()
        # Autograd owns all of this: what it lets go of is gone. Each is in order of age.
        self._views: weakref.WeakValueDictionary[int, View] = weakref.WeakValueDictionary()
        self._resident: weakref.WeakKeyDictionary[Activation, None] = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakKeyDictionary[Stage, None] = weakref.WeakKeyDictionary()
        self._known: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Activation]] = weakref.WeakKeyDictionary()
        self._writing: list[Stage] = []

    def pack(self, tensor: Tensor) -> Saved:
        with self._lock:
            storage = tensor.untyped_storage()
            activation = self._known[storage]() if storage in self._known else None
            # What was read back comes here again in a double backward. The store's copy serves unless it was changed.
            if activation is None or (activation.stage and compat.version(tensor) not in activation.versions):
                if not storage.resizable():  # its memory is NumPy's, or a file's
                    return Saved(tensor)
                activation, self._count = Activation(storage, self._count), self._count + 1
                self._known[storage], self._resident[activation] = weakref.ref(activation), None
                self._unsurveyed += activation.size
            activation.versions.add(compat.version(tensor))
            view = View(tensor, activation, self, next(self._positions))
            self._views[view.position], self._is_settled = view, False
            if self._unsurveyed > self._merge // 4:
                self._make_room(self._headroom())
            return view

    def fetch(self, view: View) -> UntypedStorage:
        with self._lock:
            self.settle()
            activation = view.activation
            if activation.stage is None:
                assert activation.storage is not None
                in_use = _as_bytes(activation.storage)
            else:
                in_use = self._load(activation.stage).result()[activation.index]
                self._known[in_use.untyped_storage()] = weakref.ref(activation)
            if self._allowance() >= 2 * self._largest:
                self._prefetch(view)
            return in_use.untyped_storage()

    def settle(self) -> None:
        """End a forward pass. Only now is it known how much the whole of it needs."""
        with self._lock:
            if self._is_settled:
                return
            self._make_room(0)
            while self._writing:
                self._finish_write()
            buffers, layer = 2 * self._largest, self._reserved() + self._largest
            if self._budget + SLACK < layer:
                raise BudgetError(self._budget, layer, "for one layer's own tensors and one buffer")
            if self._budget < buffers:
                reason = f"for two buffers of the largest saved activation ({format_size(self._largest, True)})"
                raise BudgetError(self._budget, buffers, reason)
            self._is_settled = True

    def _reserved(self) -> int:
        return max(self._working + _UNSEEN * self._largest, _LEAST_WORKING * self._largest)

    def _allowance(self) -> int:
        """The part of the budget that is left for saved activations."""
        return min(self._budget, max(self._budget + SLACK - self._reserved(), self._largest))

    def _stage_size(self) -> int:
        return max(self._largest, self._merge)

    def _headroom(self) -> int:
        """What the forward pass keeps free, so that a stage is on its way out before its room is needed."""
        return self._stage_size()

    def _surveyed(self, idle: list[Activation]) -> None:
        """A subclass may write some of these, oldest first, and take them off the list."""

    def _prefetch(self, view: View) -> None:
        """Start on the stage that the backward pass will want next, if it is no more than a stage away."""
        current, distance = view.activation, 0
        for position in range(view.position - 1, view.position - 1 - _LOOK_AHEAD, -1):
            earlier = self._views.get(position)
            if earlier is None or earlier.activation is current:
                continue
            stage = earlier.activation.stage
            if stage is not None and stage is not current.stage:
                self._load(stage, keep=current.stage)
                return
            distance += earlier.activation.size
            if distance > self._stage_size():
                return

    def _load(self, stage: Stage, keep: Stage | None = None) -> Transfer:
        if stage.loaded is None:
            self._make_room(stage.size, keep, at_once=True)
            stage.loaded = self._store.read(stage.written.result())
        self._loaded.pop(stage, None)
        self._loaded[stage] = None
        return stage.loaded

    def _make_room(self, room: int, keep: Stage | None = None, at_once: bool = False) -> None:
        """Start freeing `room` bytes of the budget. Wait for that if `at_once`, and else only while over budget."""
        self._unsurveyed = 0
        while self._writing and self._writing[0].written.done():
            self._finish_write()
        idle = [activation for activation in self._resident if activation.is_idle()]
        self._largest = max([self._largest, *(activation.size for activation in idle)])
        moving = sum(activation.size for activation in idle) + sum(stage.size for stage in self._writing)
        if not self._is_settled:
            self._working = max(self._working, self._rise() - moving)
        self._surveyed(idle)
        allowance = self._allowance()
        held = sum(activation.size for activation in idle) + sum(stage.size for stage in self._loaded)
        for stage in list(self._loaded):  # these have a copy in the store already
            if held + room > allowance and stage is not keep:
                del self._loaded[stage]
                stage.loaded, held = None, held - stage.size
        while idle and held + room > allowance:
            held -= self._write_oldest(idle, self._merge).size
        limit = allowance - held - room * at_once
        while self._writing and sum(stage.size for stage in self._writing) > limit:
            self._finish_write()

    def _write_oldest(self, idle: list[Activation], limit: int) -> Stage:
        members = [idle.pop(0)]
        size = members[0].size
        while idle and size + idle[0].size <= limit:
            members.append(idle.pop(0))
            size += members[-1].size
        stage = Stage(self._store.write([_as_bytes(member.storage) for member in members]), size)
        self._writing.append(stage)
        for index, member in enumerate(members):
            member.index, member.stage, member.storage = index, stage, None
            del self._resident[member]
        return stage

    def _finish_write(self) -> None:
        self._writing.pop(0).written.result()


def _as_bytes(storage: UntypedStorage | None) -> Tensor:
    assert storage is not None
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
