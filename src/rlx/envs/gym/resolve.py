"""Runs under Gym's interpreter: has Gym's own parser resolve a config, and finds each server's folder."""

import json
import sys
from pathlib import Path

from nemo_gym import _resolve_under_cwd_or_install
from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
from omegaconf import OmegaConf


def main() -> None:
    parser = GlobalConfigDictParser()
    settings = OmegaConf.create(json.load(sys.stdin))
    config = parser.parse(GlobalConfigDictParserConfig(initial_global_config_dict=settings, skip_load_from_cli=True))
    values = json.loads(json.dumps(OmegaConf.to_container(config, resolve=True)))
    servers = []
    for instance in parser.filter_for_server_instance_configs(config):
        [(kind, implementations)] = values[instance.name].items()
        [(implementation, server)] = implementations.items()
        script = _resolve_under_cwd_or_install(Path(kind, implementation, server["entrypoint"])).absolute()
        folder = script.parents[len(Path(server["entrypoint"]).parts) - 1]
        url = f"http://{server['host']}:{server['port']}"
        servers.append({"name": instance.name, "kind": kind, "folder": str(folder), "script": str(script), "url": url})
    print("\n" + json.dumps({"config": values, "servers": servers}))


if __name__ == "__main__":
    main()
