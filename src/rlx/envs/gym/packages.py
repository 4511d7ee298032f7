"""Finds the packages that Gym's servers lack, and names the command that adds them. rlx installs nothing in a run."""

import json
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlx.envs.gym import launch
from rlx.envs.gym.layout import Server
from rlx.errors import UserError

_SECONDS = 120


class Packages:
    """This is a survey of each server's interpreter, and of the packages that it lacks."""

    def __init__(self, servers: Iterable[Server], python: str, venvs: str | None) -> None:
        self.interpreters: dict[str, str] = {}
        scripts: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for server in servers:
            self.interpreters[server.name] = interpreter = launch.interpreter_of(server, python, venvs)
            scripts[interpreter][server.name] = list(map(str, (launch.script_of(server), server.folder, server.root)))
        self._missing: dict[str, dict[str, list[str]]] = {}
        for interpreter, paths in scripts.items():
            try:
                result = launch.run_inside(interpreter, "find_missing.py", paths, _SECONDS)
            except subprocess.TimeoutExpired:
                raise UserError(f"{interpreter} did not answer within {_SECONDS} s. Check that virtualenv.") from None
            if result.returncode:
                raise UserError(f"The code of {', '.join(paths)} cannot be read:\n{result.stderr[-1000:]}")
            self._missing |= json.loads(result.stdout.splitlines()[-1])

    def remedies(self, names: Iterable[str]) -> list[str]:
        """Return the remedy for each of these servers that imports what its interpreter lacks."""
        return [self._remedy(name, modules) for name in names if (modules := self._missing[name]["modules"])]

    def remedy_for(self, name: str, log: str) -> str:
        """Return the remedy for a server that has ended with this log, or nothing unless a package was the cause."""
        modules = re.findall(r"No module named '(\w+)'", log)
        return self._remedy(name, modules[-1:]) if modules else ""

    def _remedy(self, name: str, modules: Sequence[str]) -> str:
        interpreter = self.interpreters[name]
        requirements = self._missing[name]["requirements"] or modules
        command = f"`{shlex.join([interpreter, '-m', 'pip', 'install', *requirements])}`"
        if Path(interpreter).parts[-4:-2] == (".venvs", "gym"):
            command = f"`make gym GYM_PACKAGES={shlex.quote(' '.join(requirements))}`, or with {command}"
        return f"The Gym server {name} lacks a package: it imports {', '.join(modules)}. Add it with {command}."
