"""Turn Python code on per-edge tensors into programs.

Code is recorded on every call, so its closure, branches and parameters are always current. Recording computes nothing
and is a dictionary look-up per operation; what follows it is cached by the tape's content.

    front ends (recording, symbols) -> operations -> tape -> rewrites -> regions -> lowering
"""

from fusedgnn.tracing.tape import TraceError

__all__ = ["TraceError"]
