"""Imports point up the table in CONTRIBUTING.md."""

import ast
from pathlib import Path

import igo_timm

PACKAGE = Path(igo_timm.__file__).parent
LAYERS = ("plan", "theory", "report", "optim", "measure", "models", "integrations", "trainer", "cli")
ENTRY_POINTS = {"__init__.py", "__main__.py", "_autoload.py"}  # They lead into every layer.


def layer_of(name):
    """The modules beside the folders, such as `_errors`, come before all layers."""
    return LAYERS.index(name) if name in LAYERS else -1


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


def test_no_module_imports_from_a_later_layer():
    wrong = []
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).parts[0]
        for name in imported_names(file):
            is_later = name.startswith("igo_timm.") and layer_of(name.split(".")[1]) > layer_of(own)
            if is_later and own not in ENTRY_POINTS:
                wrong.append(f"{file} imports {name}")
    assert not wrong
