"""The example rows of Gym's servers, each with the config that declares them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rlx.envs.gym.layout import AGENT, Layout


@dataclass(frozen=True)
class Example:
    """This is one server's file of example rows, with the config that serves them."""

    file: Path
    config: Path
    declarer: str | None  # the server that has these rows among its data sets, which Gym calls their task_source

    def rows(self) -> list[dict[str, Any]]:
        """The rows as Gym's collation leaves them."""
        rows = [json.loads(line) for line in self.file.read_text().split("\n") if line.strip()]
        return [
            {name: value for name, value in row.items() if name != "agent_ref"} | {"task_source": self.declarer}
            for row in rows
        ]


def find_examples(packages: Path) -> dict[str, Example]:
    files = sorted(
        file for kind in ("resources_servers", AGENT) for file in packages.glob(f"{kind}/*/data/example.jsonl")
    )
    return {file.parents[1].name: _example(file, packages) for file in files}


def _example(file: Path, packages: Path) -> Example:
    folder, wanted = file.parents[1], str(file.relative_to(packages))
    configs = sorted(folder.glob("configs/*.yaml"), key=lambda path: (path.stem != folder.name, len(path.stem), path))
    layouts = {config: Layout(yaml.safe_load(config.read_text()) or {}) for config in configs}
    declarers = {
        config: next(
            (server.name for server in layout.servers.values() if ("datasets.jsonl_fpath", wanted) in server.values()),
            None,
        )
        for config, layout in layouts.items()
    }
    # The server's main config, or else one that declares the rows, or else any that has an agent.
    config = min(configs, key=lambda path: (not layouts[path].agents, path.stem != folder.name, not declarers[path]))
    layout = layouts[config]
    return Example(file, config, declarers[config] or next(iter(layout.agents or layout.servers), None))
