"""C for a program that one walk over the edges computes (`program/sums.py`), with all its extents compiled in."""

from fusedgnn.codegen.c.walk.writer import Walk, walk_source

__all__ = ["Walk", "walk_source"]
