"""Imports point one way, even those for types, and every library that we import is declared."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name

from support import ROOT

# What each package may import, beside itself and the files at the top.
BELOW_COLLATORS = {"kernel", "masking", "vocabulary", "batches", "hub", "inspection"}
ALLOWED = {
    "kernel": set(),
    "masking": {"kernel"},
    "vocabulary": {"kernel"},
    "batches": {"kernel", "vocabulary"},
    "hub": {"vocabulary"},
    "inspection": {"masking", "vocabulary", "batches"},
    "collators": BELOW_COLLATORS,
    "fast": set(),
    "models": {"hub", "vocabulary", "batches", "collators", "fast"},
    "evaluation": BELOW_COLLATORS | {"collators", "fast", "models", "corpus"},
    "training": {"batches", "hub", "collators", "fast", "models", "evaluation"},
    "corpus": {"vocabulary", "batches"},
    "cli": {"inspection", "collators", "models", "evaluation", "corpus"},
}
ALLOWED["pretrain"] = set(ALLOWED)
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mlm_collator").rglob("*.py")
}


def imports(module):
    """Every module that this one imports: at its top, in a function or for its types."""
    package = module if MODULES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{source}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else source for name in names)


# The package's own __init__ is left out. It loads the public names only when they are used.
GRAPH = {m: set(imports(m)) & MODULES.keys() - {m} for m in MODULES.keys() - {"mlm_collator"}}


def package_of(module):
    name = f"{module}.".split(".")[1]
    return name if name in ALLOWED else None


def test_each_package_imports_only_those_below_it():
    pairs = [(module, each) for module in GRAPH for each in GRAPH[module]]
    assert len(pairs) > 300
    assert [
        (module, each)
        for module, each in pairs
        if package_of(each) not in {None, package_of(module), *ALLOWED.get(package_of(module), ())}
    ] == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(TopologicalSorter(GRAPH).static_order()) >= GRAPH.keys()  # a circle would raise


def test_every_library_that_is_imported_is_declared():
    def normalised(name):
        return name.lower().replace("-", "_")

    project = (ROOT / "pyproject.toml").read_text().partition("\ntest = [")[0]
    declared = set(map(normalised, re.findall(r'"([\w-]+)[>"]', project)))
    imported = {name.partition(".")[0] for module in MODULES for name in imports(module)}
    providers = packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"mlm_collator"}
    assert len(libraries) > 10
    assert [
        name
        for name in libraries
        if declared.isdisjoint(map(normalised, providers.get(name, [name])))
    ] == []
