"""Runs under Gym's interpreter: for each config that Gym would not find, prints the configs that it has."""

import json
import sys

from nemo_gym import _resolve_under_cwd_or_install, component_search_roots
from nemo_gym._config_aliases import legacy_config_path_alias


def main() -> None:
    missing = [
        config
        for config in sys.argv[1:]
        if not _resolve_under_cwd_or_install(config).is_file() and not legacy_config_path_alias(config)
    ]
    roots = component_search_roots() if missing else []
    patterns = ("*.yaml", "re*/*/configs/*.yaml")  # the second covers resources servers, agents and models
    known = [str(path.relative_to(root)) for root in roots for pattern in patterns for path in root.glob(pattern)]
    print("\n" + json.dumps({"missing": missing, "known": known}))


if __name__ == "__main__":
    main()
