"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support import ROOT

# Each may import only those before it.
LAYERS = """
    moved private durable checks ragged columns guards
    kernel masking vocabulary batches models inspection
    hub collators scratch training corpus commands pretrain
""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mlm_collator").rglob("*.py")
}


def imports(module):
    """The package's modules that this one needs in order to run, and not just for its types."""
    tree = ast.parse(MODULES[module].read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    package = module if MODULES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{source}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else source for name in names)


def layer(module):
    return -1 if module == "mlm_collator" else LAYERS.index(module.split(".")[1])


def test_no_layer_imports_a_later_one():
    pairs = [
        (module, each) for module in MODULES.keys() - {"mlm_collator"} for each in imports(module)
    ]
    assert len(pairs) > 100
    assert [(module, each) for module, each in pairs if layer(each) > layer(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imports(module)) - {module} for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) >= MODULES.keys()  # a circle would raise
