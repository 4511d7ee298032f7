"""Runs under a server's interpreter: prints, for each server's script, the requirements that it needs and lacks.

Gym's requirements files also list what only prepares data. So they count only if the server imports something that is
not there, perhaps in the middle of grading, where a server may turn the error into a reward of 0.
"""

import ast
import importlib.metadata
import importlib.util
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_SERVER_PACKAGES = ("resources_servers", "responses_api_agents", "responses_api_models", "environment_servers")


def missing_requirements(folder: Path) -> list[str]:
    file = folder / "requirements.txt"
    missing = []
    for line in file.read_text().splitlines() if file.is_file() else []:
        requirement = re.sub(r"(^|\s)#.*", "", line).strip()
        if not requirement or requirement.startswith("-"):  # options, and Gym itself
            continue
        requirement = requirement.partition(";")[0].strip()
        is_url = re.match(r"[\w+]+://", requirement)
        try:
            importlib.metadata.version(requirement if is_url else re.split(r"[^\w.-]", requirement)[0])
        except importlib.metadata.PackageNotFoundError:
            missing.append(requirement)
    return missing


def missing_modules(script: Path, folder: Path, root: Path, requirements: list[str]) -> list[str]:
    """Follows imports through Gym's servers, but not into libraries. `root` holds the packages of servers."""
    missing = set()
    files = [script]
    for file in files:  # the list grows as imports are found
        for level, name, is_guarded in imports(ast.parse(file.read_bytes())):
            top = name.partition(".")[0]
            if level:
                bases = [file.parents[level - 1]]
            elif top in _SERVER_PACKAGES:
                bases = [root]
            else:
                bases = [file.parent, folder]
            paths = [base.joinpath(*name.split(".")) for base in bases]
            sources = [source for path in paths for source in (path.with_suffix(".py"), path / "__init__.py")]
            files += [source for source in sources if source.is_file() and source not in files]
            is_local = level or any((base / top).exists() or (base / f"{top}.py").exists() for base in [*bases, root])
            # A guarded import is optional, unless the server lists it as a requirement.
            is_optional = is_guarded and not any(top.lower() in line.lower().replace("-", "_") for line in requirements)
            if not is_local and not is_optional and not importlib.util.find_spec(top):
                missing.add(top)
    return sorted(missing)


def imports(node: ast.AST, is_guarded: bool = False) -> Iterator[tuple[int, str, bool]]:
    """Yield each module's leading dots, its name, and whether its absence is caught.

    `from a import b` may mean a.b too.
    """
    if isinstance(node, ast.Import):
        yield from ((0, alias.name, is_guarded) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module}.{alias.name}" if node.module else alias.name for alias in node.names]
        yield from ((node.level, name, is_guarded) for name in [node.module, *names] if name)
    elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
        caught = (
            [ast.unparse(handler.type) for handler in node.handlers if handler.type]
            if isinstance(node, ast.Try)
            else []
        )
        is_guarded = is_guarded or bool(re.search("ImportError|ModuleNotFoundError", " ".join(caught)))
        for child in ast.iter_child_nodes(node):
            yield from imports(child, is_guarded)


def needed(script: Path, folder: Path, root: Path) -> dict[str, list[str]]:
    requirements = missing_requirements(folder)
    modules = missing_modules(script, folder, root, requirements) if requirements else []
    return {"modules": modules, "requirements": requirements}


if __name__ == "__main__":
    print(json.dumps({name: needed(*map(Path, paths)) for name, paths in json.load(sys.stdin).items()}))
