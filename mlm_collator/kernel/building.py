"""The build step that pyproject.toml names. It is here so that any copy of the package has it."""

from __future__ import annotations

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension
from setuptools.command.build_ext import build_ext


class BuildKernel(build_ext):
    def build_extension(self, extension: Extension) -> None:
        (translated,) = cythonize([extension], build_dir=self.build_temp, quiet=True)
        extension.sources = translated.sources
        extension.include_dirs = [np.get_include()]
        extension.define_macros = [("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")]
        # A fused multiply-add rounds `rate * length + fraction` once, where NumPy rounds it twice.
        if self.compiler.compiler_type == "msvc":
            extension.extra_compile_args = ["/fp:strict"]
        else:
            extension.extra_compile_args = ["-ffp-contract=off", "-O3", "-funroll-loops"]
        super().build_extension(extension)
