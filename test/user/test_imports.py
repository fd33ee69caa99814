"""The Python modules depend on each other in one direction, also where they import inside a function."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[2] / "python"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_there_is_no_import_cycle():
    graph = {name: set(imports(path)) & MODULES.keys() for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("sdpa_memeff._attention") < order.index("sdpa_memeff.masks") < order.index("sdpa_memeff")
