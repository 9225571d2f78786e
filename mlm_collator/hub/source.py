"""This package's own source, laid out so that pip can install it from a collator's repository."""

from __future__ import annotations

import json
import shutil
from importlib.metadata import distribution
from pathlib import Path

from .. import __version__

_PACKAGE = Path(__file__).parent.parent
_HEADER = "# Written by mlm_collator, so that pip can install the copy of it in this folder.\n"


def copy_to(folder: Path, *, existing_project: str | None) -> None:
    """`existing_project` is the pyproject.toml that the copy's would replace."""
    if existing_project is not None and not existing_project.startswith(_HEADER.strip()):
        raise ValueError(
            "include_code=True would replace the pyproject.toml that is there. Use another folder "
            "or repository, or leave the code out."
        )
    target, installed = folder / _PACKAGE.name, distribution(_PACKAGE.name)
    shutil.copytree(_PACKAGE, target, ignore=shutil.ignore_patterns("__pycache__"))
    # Inside the package, where nobody takes it for the licence of a model beside it.
    licence = next(file for file in installed.files or () if file.name == "LICENSE")
    (target / "LICENSE").write_bytes(licence.read_binary())

    requirements = [line for line in installed.requires or () if "extra ==" not in line]
    scripts = "".join(f'scripts.{ep.name} = "{ep.value}"\n' for ep in installed.entry_points)
    project = f"""{_HEADER}
[build-system]
requires = ["setuptools>=77"]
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
package-data.mlm_collator = ["py.typed"]
"""
    (folder / "pyproject.toml").write_text(project, encoding="utf-8")
