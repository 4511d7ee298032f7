"""Finds the user's modules that a piece of code imports, without running any of them."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import inspect
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from rlx.process.user_modules import Source, is_user_source


def import_hashes(definitions: Iterable[Any]) -> dict[str, str]:
    """Return a hash of each user module that the modules of these definitions import, directly or not, by name.

    Import statements are read rather than run, so one inside a function counts before its first call.
    """
    roots = {module.__name__ for module in map(inspect.getmodule, definitions) if module}
    return {name: digest for name, digest in module_hashes(roots).items() if name not in roots}


def module_hashes(names: Iterable[str]) -> dict[str, str]:
    """Return a hash of each of these modules that is the user's, and of the user's modules that those import."""
    hashes: dict[str, str] = {}
    waiting = list(names)
    seen = set()
    while waiting:
        name = waiting.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        waiting.append(parent)  # importing a module runs its packages' __init__.py too
        spec = _find(name)
        if not (spec and spec.origin and is_user_source(spec.origin)):
            continue
        source = Path(spec.origin).read_bytes()
        try:
            tree = ast.parse(source, spec.origin)
        except SyntaxError:  # the import may never be reached; if it is, it reports the error
            hashes[name] = _hash(source)
            continue
        hashes[name] = _hash(ascii(_outline(tree)).encode())
        waiting += _imported_names(tree, package=name if spec.submodule_search_locations else parent)
    return dict(sorted(hashes.items()))


def import_sources(definitions: Iterable[Any]) -> dict[str, Source]:
    """Return the source of each module that `import_hashes` names, whether or not it has been imported yet."""
    paths = {name: spec.origin for name in import_hashes(definitions) if (spec := _find(name)) and spec.origin}
    return {name: Source(path, Path(path).read_bytes()) for name, path in paths.items()}


def _find(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this does not import the packages above a module."""
    top, *inner = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a module that was made in memory, or a script's __main__
        return None
    for part in inner:
        if not (spec and spec.submodule_search_locations):
            return None
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec


def _imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield the absolute names in all import statements. After `from`, a name may turn out to be no module."""
    waiting: list[ast.AST] = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
            waiting += node.orelse  # the body never runs, and in a library's checkout it names thousands of modules
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = [part for part in (base, node.module) if part]
            yield from (".".join([*module, alias.name]) for alias in node.names)
        else:
            waiting += ast.iter_child_nodes(node)


def _outline(tree: ast.Module) -> list[object]:
    """Return the code without comments and layout. Unlike `ast.dump`, it is the same under each version of Python."""
    outline: list[object] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            outline.append(node.value)
        else:
            # Newer versions add fields, which are empty in code that older ones can parse.
            fields = [(name, _shape(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
            outline.append((type(node).__name__, fields))
    return outline


def _shape(value: object) -> object:
    """Return a field of a node, with an ellipsis for each child node."""
    if isinstance(value, list):
        return [_shape(item) for item in value]
    return ... if isinstance(value, ast.AST) else value


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
