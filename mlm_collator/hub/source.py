"""This package's own source, laid out so that pip can install it from a collator's repository."""

from __future__ import annotations

import json
import shutil
from importlib.metadata import distribution
from pathlib import Path

from .._version import __version__

_PACKAGE = Path(__file__).parent.parent
_SUFFIXES = (".py", ".pyi", ".pyx", ".pxi", ".typed")  # pip builds the kernel anew
_HEADER = "# Written by mlm_collator, so that pip can install the copy of it in this folder.\n"


def is_source(name: str) -> bool:
    """Whether a path in a repository is one that `copy_to` may have written."""
    return name.startswith(f"{_PACKAGE.name}/") and name.endswith(_SUFFIXES)


def copy_to(folder: Path, *, existing_project: str | None) -> None:
    """`existing_project` is the pyproject.toml that the copy's would replace."""
    if existing_project is not None and not existing_project.startswith(_HEADER.strip()):
        raise ValueError(
            "include_code=True would replace the pyproject.toml that is there. Use another folder "
            "or repository, or leave the code out."
        )
    target, installed = folder / _PACKAGE.name, distribution(_PACKAGE.name)
    for file in _PACKAGE.rglob("*"):
        if file.suffix in _SUFFIXES:
            copy = target / file.relative_to(_PACKAGE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    # Inside the package, where nobody takes it for the licence of a model beside it.
    licence = next(file for file in installed.files or () if file.name == "LICENSE")
    (target / "LICENSE").write_bytes(licence.read_binary())

    requirements = [line for line in installed.requires or () if "extra ==" not in line]
    scripts = "".join(f'scripts.{ep.name} = "{ep.value}"\n' for ep in installed.entry_points)
    project = f"""{_HEADER}
[build-system]
requires = ["setuptools>=77", "Cython>=3.1,<4", "numpy>=2.0.2,<3"]
build-backend = "setuptools.build_meta"

[project]
name = "mlm_collator"
version = "{__version__}"
license = "Apache-2.0"
license-files = ["mlm_collator/LICENSE"]
requires-python = "{installed.metadata["Requires-Python"]}"
dependencies = {json.dumps(requirements)}
{scripts}
[tool.setuptools]
packages.find.include = ["mlm_collator*"]
package-data."*" = ["py.typed", "*.pyi", "*.pyx", "*.pxi"]
cmdclass.build_ext = "mlm_collator.kernel.building.BuildKernel"

[[tool.setuptools.ext-modules]]
name = "mlm_collator.kernel._compiled"
sources = ["mlm_collator/kernel/_compiled.pyx"]
optional = true
"""
    (folder / "pyproject.toml").write_text(project, encoding="utf-8")
