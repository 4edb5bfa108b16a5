"""Runs the code generator and compiles the prebuilt kernels. The metadata is in pyproject.toml."""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))


class BuildKernels(build_ext):
    """Puts the C tree and the libraries built from it into the package."""

    def run(self) -> None:
        from fusedgnn import codegen, native

        if self.editable_mode or self.inplace:
            # This tree is used where it is built. Another target's kernels are compiled when they are first called.
            package, targets = ROOT / "fusedgnn", (native.current_target(),)
        else:
            package, targets = Path(self.build_lib, "fusedgnn"), native.platform_targets()
            # A header left by an earlier build would change the hash in every kernel's name.
            shutil.rmtree(package / "csrc", ignore_errors=True)
            shutil.copytree(native.CSRC, package / "csrc")
        try:
            native.build_prebuilt(package / "_prebuilt", codegen.prebuilt_sources, targets)
        except native.Unavailable as error:
            if os.environ.get("FUSEDGNN_WERROR") == "1" and native.find_compiler():
                raise
            self.warn(f"fusedgnn is being installed without prebuilt kernels: {error}")


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The libraries use no Python API, so one wheel per platform serves every interpreter."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=PlatformDistribution, cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel})
