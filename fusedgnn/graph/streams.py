"""What is built once on a GPU and read later, perhaps on another stream or while a CUDA graph is being captured."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def is_capturing(device: torch.device) -> bool:
    """Whether work for the device is being recorded, and will run only when it is replayed."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def current(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def shared(kept: dict[Hashable, Any], key: Hashable, build: Callable[[], T], device: torch.device, recorded: bool) -> T:
    """`kept[key]`, built if need be. A stream waits for the one that built it; the host waits for neither.

    `recorded` says that `kept` was itself made in a capture. Otherwise it must not keep what a capture builds.
    """
    stream = current(device)
    if key not in kept:
        value = build()
        if is_capturing(device):
            return kept.setdefault(key, value) if recorded else value
        if stream is not None:
            kept.setdefault(("ready", key), (stream, stream.record_event()))
        kept.setdefault(key, value)
    builder, event = kept.get(("ready", key), (stream, None))
    if builder != stream and not is_capturing(device):  # a capture begins with the device idle
        stream.wait_event(event)
    return kept[key]
