"""A project with dummy secrets in variables, on the command line and in files, and a search for them."""

import hashlib
import json
import os
import sys
from pathlib import Path

from tests.support.configs import write

VARIABLES = {
    "OPAQUE": "planted-opaque-01",
    "WAREHOUSE": "postgres://me:planted-url-02@db/rows",
    "SEARCH_API_KEY_2": "planted-numbered-03",
    "GITHUB_PAT": "planted-pat-04",
    "JUDGE_TOKEN": "planted-expanded-05",
    "WANDB_API_KEY": "planted-wandb-06".ljust(40, "0"),
}
FILES = {
    ".env": "DEBUG=planted-dotenv-07",
    "credentials.json": '{"id": "planted-json-08"}',
    "hf_token.txt": "planted-text-09",
    "env.sh": "export X=planted-shell-10",
    "env.yaml": "judge: planted-gym-11",
    "deploy/settings.toml": 'password = "planted-toml-12"',
    "data/.aws/config": "planted-aws-13",
}
RECIPE = """
env:
  _target_: planted_env.Checking
  opaque: ${oc.env:OPAQUE}
  through: at ${env.opaque}
  warehouse: ${oc.env:WAREHOUSE}
  search: ${oc.env:SEARCH_API_KEY_2}
  api_key: planted-recipe-14
  headers: {Authorization: Bearer planted-header-15}
optim:
  lr: ${oc.env:LR}
"""
ARGUMENTS = [
    "env.github=${oc.env:GITHUB_PAT}",
    f"env.expanded={VARIABLES['JUDGE_TOKEN']}",
    "env.password='planted,\"typed\"-16'",
    "env.mirror=https://me:planted-mirror-17@host/path",
]
EXPECTED = {
    "opaque": VARIABLES["OPAQUE"],
    "through": f"at {VARIABLES['OPAQUE']}",
    "warehouse": VARIABLES["WAREHOUSE"],
    "search": VARIABLES["SEARCH_API_KEY_2"],
    "api_key": "planted-recipe-14",
    "headers": {"Authorization": "Bearer planted-header-15"},
    "github": VARIABLES["GITHUB_PAT"],
    "expanded": VARIABLES["JUDGE_TOKEN"],
    "password": 'planted,"typed"-16',
    "mirror": "https://me:planted-mirror-17@host/path",
}
# One task fails with an error that quotes every secret, as a server's answer might.
ENV = """
import asyncio, hashlib, json, os
import rlx

class Checking(rlx.Env):
    def __init__(self, **keys):
        self.keys = keys
        digest = hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()
        assert digest == os.environ.get("EXPECTED_DIGEST", digest)

    async def play(self, task, chat):
        await asyncio.sleep(float(os.environ.get("PAUSE", 0)))
        if task.row["n"] == 3:
            raise OSError("refused: " + " ".join(map(str, self.keys.values())))
        return len((await chat.complete(task.messages)).text) / 8
"""


def plant(small, monkeypatch):
    """Returns the arguments of a run."""
    digest = hashlib.sha256(json.dumps(EXPECTED, sort_keys=True).encode()).hexdigest()
    for name, value in (VARIABLES | {"LR": "0.002", "EXPECTED_DIGEST": digest}).items():
        monkeypatch.setenv(name, value)
    for name, text in (FILES | {"recipes/mine.yaml": RECIPE, "planted_env.py": ENV}).items():
        write(name, text)
    monkeypatch.delitem(sys.modules, "planted_env", raising=False)
    others = [argument for argument in small if not argument.startswith(("env", "optim.lr"))]
    return ["+recipe=mine", *others, "data.shuffle=false", *ARGUMENTS]


def found_in(folders, output):
    """The places that hold a secret, in a name or in any byte. Links to files and to the project's folders count."""
    contents = {"the output": output.encode()}
    for folder in folders:
        for parent, inner, names in os.walk(folder, followlinks=True):
            inner[:] = [name for name in inner if not (Path(parent, name).is_symlink() and name in folders)]
            for path in (Path(parent, name) for name in names):
                contents[str(path)] = bytes(path) + (path.read_bytes() if path.is_file() else b"")
    marks = (b"planted-", b"planted,")
    return [name for name, content in contents.items() if any(mark in content for mark in marks)]
