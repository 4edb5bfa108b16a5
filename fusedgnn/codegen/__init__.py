"""The two generators, `c` and `triton`. They need no torch, so the build runs them too."""

from fusedgnn.codegen.prebuilt import prebuilt_sources

__all__ = ["prebuilt_sources"]
