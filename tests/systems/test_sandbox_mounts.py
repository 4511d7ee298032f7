"""The real bubblewrap shows nothing of the user's, even where that lies among the programs that it must show."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rlx.config.project import data_paths
from rlx.config.sections import DataConfig
from rlx.envs.base import RunContext
from rlx.envs.tools import ToolsEnv
from rlx.errors import UserError
from rlx.sandbox.mounts import mount_options
from tests.support.configs import write

pytestmark = pytest.mark.system

READ = """
def read(path):
    try:
        return open(path).read()
    except OSError:
        return ""
[path for path in {} if read(path)]
"""


def readable(paths, run, data=(), python=None):
    async def main():
        env = ToolsEnv(sandbox={"python": python and str(python)}, reward="tests.support.rewards.vowels")
        await env.start(RunContext(run, None, _data=data))
        try:
            async with env._sandboxes.open() as sandbox:
                return str(await sandbox.python(READ.format([str(path) for path in paths])))
        finally:
            await env.close()

    return asyncio.run(main())


def virtualenv(path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    return path / "bin/python"


@pytest.fixture(params=["/usr/lib", "/usr/local/share", "an interpreter's lib"])
def shown(request, tmp_path):
    """A folder that the sandbox's mounts include, and the interpreter to use."""
    python = None if request.param.startswith("/") else virtualenv(tmp_path / "venv")
    parent = tmp_path / "venv/lib" if python else request.param
    if not os.access(parent, os.W_OK):
        pytest.skip(f"only root can keep a project in {parent}")
    with tempfile.TemporaryDirectory(prefix="rlx-test-", dir=parent) as folder:
        Path(folder).chmod(0o755)
        yield Path(folder), python


def test_the_project_the_run_the_data_and_the_home_folder_are_hidden(shown, monkeypatch):
    root, python = shown
    names = ["app/.env", "app/pyproject.toml", "app/part/reward.py", "sweep/multirun.yaml", "sweep/a/run.json"]
    names += ["sweep/b/run.json", "data/train-1.jsonl", "validation/rows.jsonl", "home/.netrc"]
    private, other = [write(root / name, "text") for name in names], write(root / "other.txt", "text")
    # The same files, as links of the system show them.
    private += [Path(str(path).replace("/usr/lib/", "/lib/").replace("venv/lib/", "venv/lib64/")) for path in private]
    monkeypatch.chdir(root / "app/part")
    monkeypatch.setenv("HOME", str(root / "home"))
    data = data_paths(DataConfig(train=f"{root}/data/train-*.jsonl", validation=f"{root}/validation"))
    assert readable([*private, other], root / "sweep/a", data, python) == str([str(other)])


@pytest.mark.parametrize("inner", [".venv", "."])
def test_an_interpreter_within_a_hidden_project_works(shown, monkeypatch, inner):
    project = shown[0]
    python = virtualenv(project / inner)
    package = write(next((project / inner).glob("lib/*/site-packages")) / "package.py", "text")
    private = [write(project / name, "text") for name in (".env", "lib/answers.py", "bin/deploy")]
    monkeypatch.chdir(project)
    assert readable([*private, package], project / "run", python=python) == str([str(package)])


def test_a_project_that_cannot_be_hidden_is_refused():
    with pytest.raises(UserError, match="Move the project"):
        mount_options(Path(sys.executable), [Path("/usr")])
