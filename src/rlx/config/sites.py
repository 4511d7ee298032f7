"""A site profile holds one cluster's Slurm settings. Hydra composes profiles as the options of the group `site`."""

from pathlib import Path
from typing import Any

from rlx.config.clusters import SLURM_KEYS
from rlx.config.interpolation import INTERPOLATION_IN_SHELL_LINE, escape_interpolations
from rlx.config.layers import ConfigSources
from rlx.config.secrets import KeyPath, map_values
from rlx.config.store import SHIPPED
from rlx.config.yaml_files import read_yaml, yaml_files
from rlx.errors import UserError, suggest

_SITE_KEYS = sorted({*SLURM_KEYS, "gpus_per_node", "gpu_memory_gb", "time"} - {"site", "after"})
# In cluster.setup, ${oc.env:NAME} is left to the job's shell, so that an earlier line can set NAME.
_INTERPOLATION_IN_SETUP = rf"(?!oc\.env:\w+\}})(?:{INTERPOLATION_IN_SHELL_LINE})"


def site_files() -> dict[str, Path]:
    """Return the shipped profiles, and those in ./sites, which replace any of the same name."""
    return {path.stem: path for root in (SHIPPED, Path()) for path in yaml_files(root.glob("sites/*"))}


def read_site(path: Path) -> dict[str, Any]:
    """Return the keys of `cluster` that a profile sets, with the shell's `${...}` escaped."""
    profile = read_yaml(path, "cluster", interpolates=False)
    if not isinstance(profile, dict):
        raise UserError(f"{path} must hold keys of cluster, such as `account:`.")
    for key in profile:
        if key not in _SITE_KEYS:
            raise UserError(f"{path}: a site has no key {key}. {suggest(str(key), _SITE_KEYS)}")
    return map_values(profile, _escaped)


def apply_site_rules(cluster: dict[str, Any], config_sources: ConfigSources) -> None:
    """Record the site's name. If a recipe or an override sets a service's command, drop the site's settings for it."""
    if (site := config_sources.choices.get("site")) and site != "default":
        cluster["site"] = site
    other_layers = [layer for layer in config_sources.layers if layer.group != "site"]
    services = cluster["services"] if isinstance(cluster["services"], dict) else {}
    for name, service in services.items():
        section = f"cluster.services.{name}"
        keys = {key for layer in other_layers for key in layer.names_below(section)}
        if isinstance(service, dict) and "command" in keys:
            services[name] = {key: value for key, value in service.items() if key in keys}
            if isinstance(variables := services[name].get("variables"), dict):
                names = {key for layer in other_layers for key in layer.names_below(f"{section}.variables")}
                services[name]["variables"] = {key: value for key, value in variables.items() if key in names}


def _escaped(path: KeyPath, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return escape_interpolations(value, _INTERPOLATION_IN_SETUP if path[0] == "setup" else INTERPOLATION_IN_SHELL_LINE)
