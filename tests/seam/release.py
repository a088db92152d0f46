"""Reads the source of a vLLM release without importing it, since most have no build for a CPU."""

import ast
from functools import cache
from pathlib import Path
from typing import NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Found(NamedTuple):
    module: str
    node: ast.AST


def statements(node):
    """Those of a module or a class, also behind an `if` or a `try`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, (ast.If, ast.Try, ast.ExceptHandler, ast.With)):
            yield from statements(child)


def defined(statement):
    if isinstance(statement, (ast.ClassDef, *FUNCTIONS)):
        return [statement.name]
    if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return []
    targets = getattr(statement, "targets", None) or [statement.target]
    return [each.id for own in targets for each in ast.walk(own) if isinstance(each, ast.Name)]


def imported(statement, package=""):
    """The full name behind each name that a statement imports."""
    if isinstance(statement, ast.Import):
        return {each.asname or each.name: each.name for each in statement.names}
    if not isinstance(statement, ast.ImportFrom):
        return {}
    above = package.rsplit(".", statement.level - 1)[:1] if statement.level else []
    source = ".".join(filter(None, [*above, statement.module]))
    return {each.asname or each.name: f"{source}.{each.name}" for each in statement.names}


def parameters(node):
    """None for anything but a function."""
    if not isinstance(node, FUNCTIONS):
        return None
    given = node.args
    rest = [f"*{given.vararg.arg}"] if given.vararg else []
    named = [f"**{given.kwarg.arg}"] if given.kwarg else []
    first, last = given.posonlyargs + given.args, given.kwonlyargs
    return [*(each.arg for each in first), *rest, *(each.arg for each in last), *named]


class Release:
    def __init__(self, root: Path):
        """`root` holds the folder `vllm`."""
        self.root = root
        self.find, self._names = cache(self.find), cache(self._names)

    def find(self, name):
        """What a dotted name stands for, or None."""
        owner, _, last = name.rpartition(".")
        above = self.find(owner) if owner else None
        if above and isinstance(above.node, ast.ClassDef):
            return self.members(above).get(last)
        if above and isinstance(above.node, ast.Module):
            found = self._names(above.module).get(last)
            if isinstance(found, Found):
                return found
            if found and found != name:
                return self.find(found)
        return Found(name, ast.parse(path.read_bytes())) if (path := self._path(name)) else None

    def members(self, kind):
        """A class's methods and fields, with those that it inherits."""
        found = {}
        for base in reversed(kind.node.bases):
            name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
            above = self.find(f"{kind.module}.{name}")
            if above and above != kind and isinstance(above.node, ast.ClassDef):
                found |= self.members(above)
        for node in ast.walk(kind.node):
            stores = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stores and ast.unparse(node.value) == "self":
                found.setdefault(node.attr, Found(kind.module, node))
        for node in statements(kind.node):
            found |= dict.fromkeys(defined(node), Found(kind.module, node))
        return found

    def _path(self, module):
        stem = self.root / module.replace(".", "/")
        paths = stem / "__init__.py", stem.with_suffix(".py")
        return next(filter(Path.exists, paths), None) if module.startswith("vllm") else None

    def _names(self, module):
        is_package = self._path(module).name == "__init__.py"
        package, names = module if is_package else module.rpartition(".")[0], {}
        for node in statements(self.find(module).node):
            names |= imported(node, package) | dict.fromkeys(defined(node), Found(module, node))
        return names
