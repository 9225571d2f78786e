"""Imports point one way, even those for types, and every library that we import is declared."""

import ast
import re
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name

from support import ROOT, run

# What each package may import, beside itself and the files at the top.
CORE = {"kernel", "masking", "vocabulary", "batches", "collators"}
ALLOWED = {
    "kernel": set(),
    "masking": {"kernel"},
    "vocabulary": {"kernel"},
    "batches": {"kernel", "vocabulary"},
    "inspection": CORE - {"collators"},
    "hub": {"vocabulary", "inspection"},
    "collators": CORE | {"hub"},  # which it loads only to save, push or load
    "corpus": CORE,
    "fast": CORE,
    "models": CORE | {"fast", "corpus"},
    "objectives": CORE | {"hub", "fast", "models"},
    "evaluation": CORE | {"fast", "models", "corpus"},
    "training": CORE | {"hub", "fast", "models", "evaluation"},
    "cli": CORE | {"inspection", "objectives", "models", "evaluation", "corpus"},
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


def test_a_call_of_the_collator_loads_only_the_core():
    script = """
import sys, mlm_collator
mlm_collator.MLMCollator.from_ids(vocab_size=9, pad_token_id=0, mask_token_id=1)([[5, 6, 7]])
print(*sys.modules)
"""
    loaded = MODULES.keys() & run([sys.executable, "-c", script]).stdout.split()
    assert {package_of(module) for module in loaded} == {None, *CORE}
    assert sum(len(MODULES[module].read_text().splitlines()) for module in loaded) < 3700


def test_the_help_of_train_py_loads_no_large_library():
    result = run([sys.executable, "-X", "importtime", ROOT / "train.py", "--help"])
    assert "--train_file" in result.stdout
    assert not re.search(r"\| +(torch|transformers|datasets)$", result.stderr, re.M)


def test_no_folder_is_crowded_and_no_class_name_stands_twice():
    sources = [p for p in (ROOT / "mlm_collator").rglob("*.p[xy]*") if p.suffix != ".pyc"]
    assert max(Counter(path.parent for path in sources).values()) <= 14
    nodes = (node for path in MODULES.values() for node in ast.parse(path.read_bytes()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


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
