"""Turn Python functions of per-edge tensors into programs.

A function is traced on every call, so its closure, branches and parameters are always current. Tracing records
a small tape; only turning a new tape into a program, and compiling that, is slow, and both are cached.
"""

from fusedgnn.tracing.nodes import TraceError

__all__ = ["TraceError"]
