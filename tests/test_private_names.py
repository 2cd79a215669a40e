"""No package uses a name with a leading underscore that another one defines. import-linter holds the imports' order."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
NAMED_TUPLE = ("_asdict", "_fields", "_make", "_replace")


def defined(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    is_own = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    return [node.attr] if is_own else []


def used(node):
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("modeling"):
        return [alias.name for alias in node.names]
    return [node.attr] if isinstance(node, ast.Attribute) and node.attr not in NAMED_TUPLE else []


def trespasses(sources):
    """`sources` are by path. A name that the using package also defines counts as its own."""
    owners, uses = defaultdict(set), []
    for path, source in sources.items():
        package = Path(path).parts[1]
        for node in ast.walk(ast.parse(source)):
            for name in defined(node):
                owners[name].add(package)
            uses += [(path, package, name) for name in used(node) if name[0] == "_" and not name.endswith("__")]
    return sorted({f"{path}: {name}" for path, package, name in uses if owners[name] and package not in owners[name]})


def test_no_underscore_access_across_packages():
    files = [file for folder in ("modeling", "examples") for file in (ROOT / folder).rglob("*.py")]
    assert trespasses({file.relative_to(ROOT): file.read_text() for file in files}) == []


def test_such_access_is_noticed():
    sources = {
        "modeling/api/model.py": "class Model:\n  def _start(self): self._engine = 1",
        "modeling/api/load.py": "model._start()",
        "modeling/evaluation/run.py": "from modeling.api.model import _start\nlm._engine.run(tensor._version)",
    }
    assert trespasses(sources) == ["modeling/evaluation/run.py: _engine", "modeling/evaluation/run.py: _start"]
