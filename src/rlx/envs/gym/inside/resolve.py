"""Runs under Gym's interpreter: has Gym's own parser resolve a config, and finds each server's script."""

import json
import sys
from pathlib import Path
from typing import Any

from nemo_gym import _resolve_under_cwd_or_install, component_search_roots
from nemo_gym._config_aliases import legacy_config_path_alias
from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
from omegaconf import OmegaConf


def resolve(settings: dict[str, Any], offline: bool, dotenv: str | None) -> dict[str, Any]:
    """`offline` is Gym's word for reading a config without side effects, such as taking ports or starting W&B."""
    for path in settings["config_paths"]:
        if not _resolve_under_cwd_or_install(path).is_file() and not legacy_config_path_alias(path):
            patterns = ("*.yaml", "re*/*/configs/*.yaml")  # the second covers resources servers, agents and models
            roots = component_search_roots()
            known = [str(file.relative_to(root)) for root in roots for glob in patterns for file in root.glob(glob)]
            return {"missing": path, "known": known}
    parser = GlobalConfigDictParser()
    config = parser.parse(
        GlobalConfigDictParserConfig(
            initial_global_config_dict=OmegaConf.create(settings),
            skip_load_from_cli=True,
            offline=offline,
            dotenv_path=Path(dotenv) if dotenv else None,
        )
    )
    values = json.loads(json.dumps(OmegaConf.to_container(config, resolve=True)))
    folders = {}
    for instance in parser.filter_for_server_instance_configs(config):
        [(kind, implementations)] = values[instance.name].items()
        [(implementation, server)] = implementations.items()
        script = _resolve_under_cwd_or_install(Path(kind, implementation, server["entrypoint"])).absolute()
        folders[instance.name] = str(script.parents[len(Path(server["entrypoint"]).parts) - 1])
    return {"config": values, "folders": folders}


if __name__ == "__main__":
    print("\n" + json.dumps(resolve(**json.load(sys.stdin))))
