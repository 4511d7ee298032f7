"""The parts of a run are complete when their constructors return."""

import ast
from pathlib import Path

import pytest

import rlx

PACKAGE = Path(rlx.__file__).parent
PARTS = [
    *("trainers/*.py", "builder/*.py", "cluster/**/*.py", "artifacts/run.py", "artifacts/saving.py"),
    *("policy/client.py", "policy/worker*.py", "generation/engines.py", "generation/pool.py", "rollout/collector.py"),
]


def assigned_attributes(node):
    stored = (each for each in ast.walk(node) if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store))
    return {each.attr for each in stored if isinstance(each.value, ast.Name) and each.value.id == "self"}


@pytest.mark.parametrize("pattern", PARTS)
def test_no_attribute_is_first_set_outside_its_constructor(pattern):
    paths, late = list(PACKAGE.glob(pattern)), {}
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                declared = {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
                for constructor in (each for each in node.body if getattr(each, "name", "") == "__init__"):
                    declared = assigned_attributes(constructor)
                if names := assigned_attributes(node) - declared:
                    late[f"{path.name}: {node.name}"] = names
    assert paths
    assert not late
