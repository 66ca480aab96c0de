"""Tests share their helpers through tests/support alone, and each helper stands there once."""

import ast
import collections
from pathlib import Path

TESTS = Path(__file__).parent


def imports(path):
    """The full name of all that a module imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "tests.<relative>" if node.level else node.module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_no_module_imports_a_test_or_a_conftest():
    strays = [
        f"{path.relative_to(TESTS)} imports {name}"
        for path in TESTS.rglob("*.py")
        for name in imports(path)
        if name.startswith(("tests.", "test_", "conftest")) and name.split(".")[1:2] != ["support"]
    ]
    assert not strays


def test_no_two_modules_of_helpers_define_the_same_function():
    homes = collections.defaultdict(list)
    for path in (TESTS / "support").glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith(("_", "main")):
                homes[node.name].append(path.name)
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}
