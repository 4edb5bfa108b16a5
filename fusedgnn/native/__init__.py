"""The bridge to C: instruction sets, the compiler, prebuilt libraries and the just-in-time cache.

Nothing here imports torch, so the build can use it. At run time import torch first, so that the libraries loaded
here share its OpenMP runtime.
"""

from fusedgnn.native.compiler import Compiler, Unavailable, find_compiler
from fusedgnn.native.files import cache_folder, verify_archive, write_atomically
from fusedgnn.native.hardware import Machine, machine, usable_memory
from fusedgnn.native.loading import Kernel, ffi, is_prebuilt, load_kernel, load_kernels, runtime
from fusedgnn.native.prebuild import build_prebuilt
from fusedgnn.native.process import advise_huge_pages, usable_threads
from fusedgnn.native.sources import CSRC
from fusedgnn.native.targets import TARGETS, Target, current_target, platform_targets, supported_targets

__all__ = [
    "CSRC",
    "TARGETS",
    "Compiler",
    "Kernel",
    "Machine",
    "Target",
    "Unavailable",
    "advise_huge_pages",
    "build_prebuilt",
    "cache_folder",
    "current_target",
    "ffi",
    "find_compiler",
    "is_prebuilt",
    "load_kernel",
    "load_kernels",
    "machine",
    "platform_targets",
    "runtime",
    "supported_targets",
    "usable_memory",
    "usable_threads",
    "verify_archive",
    "write_atomically",
]
