"""The options of `accelerate`, which each module that it has reached carries."""

from typing import NamedTuple

OPTIONS = "_fusedgnn_options"


class Options(NamedTuple):
    prefer: str = "speed"  # or "memory"; or, for one call, the tuner's "kernels": for speed, at any size
    exact_dropout: bool = True


def options_of(module: object) -> Options:
    return getattr(module, "__dict__", {}).get(OPTIONS) or Options()
