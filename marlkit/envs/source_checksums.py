"""Checksums of Python source, which ignore its path, encoding, layout, comments and docstrings."""

import ast
import importlib.util
import json
import linecache
import symtable
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from marlkit.core.registry import list_plugin_packages

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_MAIN_GUARD = "__name__ == '__main__'"


def hash_data(value: Any) -> str:
    """Hash literals, arrays, paths and syntax trees, equally in every process and Python version.

    Raises:
        TypeError: If `value` contains any other type.
    """
    return sha256(json.dumps(_encode(value)).encode()).hexdigest()


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _encode(value.tolist())
    if isinstance(value, ast.AST):
        # New Python versions add fields, which are empty or 0 in existing code.
        fields = {name: item for name, item in ast.iter_fields(value) if item or name == "value"}
        return [type(value).__name__, _encode(fields)]
    if isinstance(value, Mapping):
        return {"items": sorted(map(_encode, value.items()), key=json.dumps)}
    if isinstance(value, set | frozenset):
        return {"members": sorted(map(_encode, value), key=json.dumps)}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value if not _is_docstring(item)]
    if isinstance(value, bytes | complex | PurePath) or value is ...:
        return {"repr": repr(value)}
    return value


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


class _Module(NamedTuple):
    name: str
    file: str


def is_library(module_name: str, file: str | None) -> bool:
    """Whether a module belongs to Python, marlkit, a plugin or an installed package."""
    return (
        file is None
        or module_name.partition(".")[0] in list_plugin_packages()
        or not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
        or PurePath(file).is_relative_to(sysconfig.get_path("stdlib"))
    )


def find_class_file(cls: type) -> str | None:
    """The file that defines `cls`: None if its module has none, and "" if that is not loaded."""
    # A file that is run by path, like a notebook's cell, is known only to its functions.
    for member in vars(cls).values():
        if isinstance(member, FunctionType):
            owner = member.__code__.co_qualname.rpartition(".")[0]
            if owner == cls.__qualname__ and not member.__code__.co_filename.startswith("<frozen"):
                return member.__code__.co_filename
    module = sys.modules.get(cls.__module__)
    is_script = module is None or cls.__module__ == "__main__"
    return getattr(module, "__file__", "" if is_script else None)


# Cached by class, so that a later edit of the file is not attributed to code that is still loaded.
@lru_cache(maxsize=64)
def hash_class(cls: type) -> str | None:
    """Hash a class and the user's definitions that it refers to. None if there is no source."""
    module = _Module(cls.__module__, find_class_file(cls) or "")
    nodes = ast.walk(_parse_module(module).tree)
    roots = [node for node in nodes if isinstance(node, ast.ClassDef) and node.name == cls.__name__]
    return hash_data([cls.__name__, _hash_reachable(module, roots)]) if roots else None


def hash_module(source: str) -> str | None:
    """Hash `FILE.py` or an imported module, and what it imports from the user's other modules."""
    if source.endswith(".py"):
        module = _Module("", source)
    else:
        module = _Module(source, getattr(sys.modules.get(source), "__file__", None) or "")
    roots = _parse_module(module).statements
    return hash_data(_hash_reachable(module, roots)) if roots else None


class _ParsedModule(NamedTuple):
    tree: ast.Module
    statements: list[ast.stmt]
    """At the top level, except for `if __name__ == "__main__"`."""
    bindings: Mapping[str, list[ast.stmt]]
    """By global name, the statements that assign or modify it."""


def _parse_module(module: _Module) -> _ParsedModule:
    with suppress(OSError):
        return _parse_source(Path(module.file).read_bytes())
    return _parse_source("".join(linecache.getlines(module.file)))


@lru_cache(maxsize=256)
def _parse_source(source: str | bytes) -> _ParsedModule:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        tree = ast.parse("")
    statements = [
        node
        for node in tree.body
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == _MAIN_GUARD)
        and not _is_docstring(node)
    ]
    bindings = defaultdict(list)
    for name, statement in _find_bindings(tree):
        bindings[name].append(statement)
    for name, nodes in bindings.items():
        # `marlkit.train(...)` does not modify `marlkit`, as `REWARDS.append(1)` does its list.
        if not any(isinstance(node, ast.Assign | ast.AnnAssign) for node in nodes):
            bindings[name] = [node for node in nodes if not isinstance(node, ast.Expr)]
    return _ParsedModule(tree, statements, dict(bindings))


def _find_bindings(node: ast.AST) -> Iterator[tuple[str, ast.stmt]]:
    match node:
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            yield node.name, node
        case ast.Import():
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], ast.Import([alias])
        case ast.ImportFrom():
            for alias in node.names:
                yield alias.asname or alias.name, ast.ImportFrom(node.module, [alias], node.level)
        case ast.Assign(targets=targets):
            yield from ((name, node) for target in targets for name in _find_targets(target))
        case (
            ast.AnnAssign(target=target)
            | ast.AugAssign(target=target)
            | ast.Expr(value=ast.Call(func=ast.Attribute() as target))
        ):
            yield from ((name, node) for name in _find_targets(target))
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _find_bindings(child)


def _find_targets(node: ast.expr) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        yield from _find_targets(node.value)
    elif isinstance(node, ast.Tuple | ast.List):
        for element in node.elts:
            yield from _find_targets(element)


def _hash_reachable(root: _Module, roots: Iterable[ast.stmt]) -> list[str]:
    """The checksums of `roots`, and of all the statements that they depend on, in visit order."""
    pending, checksums = [(root, node) for node in roots], {}
    modules = {root: _parse_module(root)}
    for module, node in pending:
        if node in checksums:
            continue
        checksums[node], names, imports = _analyse_statement(node)
        bindings = modules[module].bindings
        pending += [(module, each) for name in (*names, "*") for each in bindings.get(name, ())]
        for imported, name in _resolve_imports(module, imports):
            parsed = modules[imported] = modules.get(imported) or _parse_module(imported)
            pending += [(imported, each) for each in parsed.bindings.get(name, parsed.statements)]
    return list(checksums.values())


@lru_cache(maxsize=4096)
def _analyse_statement(node: ast.stmt) -> tuple[str, list[str], list[ast.Import | ast.ImportFrom]]:
    """Its checksum, the global names that it uses, and its imports."""
    imports = [each for each in ast.walk(node) if isinstance(each, _IMPORTS)]
    try:
        tables = [symtable.symtable(ast.unparse(node), "<statement>", "exec")]
    except SyntaxError:
        # A local class that declares a variable `nonlocal` does not compile alone.
        tables = []
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    names = {each.get_name() for each in symbols if each.is_global() and each.is_referenced()}
    if isinstance(node, _DEFINITIONS):
        names.add(node.name)
    return hash_data(node), sorted(names), imports


def _resolve_imports(
    importer: _Module, imports: Iterable[ast.Import | ast.ImportFrom]
) -> Iterator[tuple[_Module, str]]:
    """The user's modules among `imports`, each with the imported name, or "" for all names."""
    is_package = PurePath(importer.file).stem == "__init__"
    package = importer.name if is_package else importer.name.rpartition(".")[0]
    for node in imports:
        for alias in node.names:
            with suppress(ImportError, ValueError):
                if isinstance(node, ast.Import):
                    yield from ((each, "") for each in _find_user_module(alias.name, importer))
                    continue
                parent = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                for module in _find_user_module(parent, importer):
                    yield module, alias.name.strip("*")
                    if PurePath(module.file).stem == "__init__":
                        submodules = _find_user_module(f"{parent}.{alias.name}", importer)
                        yield from ((each, "") for each in submodules)


def _find_user_module(name: str, importer: _Module) -> Iterator[_Module]:
    """Yield the module, unless it is in a library other than the importer's own package."""
    package = name.partition(".")[0]
    spec = importlib.util.find_spec(package)
    if spec is None or package == "marlkit":
        return
    location = spec.origin if spec.has_location else None
    location = next(iter(spec.submodule_search_locations or ()), location)
    if package == importer.name.partition(".")[0] or not is_library(package, location):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and spec.origin.endswith(".py"):
            yield _Module(name, spec.origin)
