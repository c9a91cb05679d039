"""The rules of CONTRIBUTING.md that the import linter cannot check."""

import ast
import re

from support.paths import ROOT

PACKAGE = ROOT / "specmgr"
MODULES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
CLASSES = [
    (path, node) for path, tree in MODULES.items() for node in tree.body if isinstance(node, ast.ClassDef)
]


def test_each_module_and_class_has_a_docstring():
    assert [path for path, tree in MODULES.items() if not ast.get_docstring(tree)] == []
    assert [node.name for _, node in CLASSES if not ast.get_docstring(node)] == []


def test_the_architecture_page_names_only_files_that_exist_and_every_package():
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "CONTRIBUTING.md").read_text()))
    files = [f"/{path}" for path in MODULES]
    assert [
        name for name in named if not (any(f"/{name}" in file for file in files) or (ROOT / name).exists())
    ] == []
    assert {path.partition("/")[0] + "/" for path in MODULES if "/" in path} <= named
