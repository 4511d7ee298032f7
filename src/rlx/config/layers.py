"""This module finds which file or argument set which key.

A composed config no longer tells, and warnings and resumes need to know.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rlx.config import overrides
from rlx.config.store import CONF_DIR
from rlx.config.yaml_files import is_stored_config


@dataclass(frozen=True)
class Layer:
    """A layer is one preset, site profile or recipe of a run, or its command line."""

    group: str  # of which the file is an option; empty for the command line
    values: dict[str, Any]  # by dotted key
    choices: dict[str, Any]  # the options that it chooses, by their groups
    is_shipped_preset: bool = False
    is_stored_config: bool = False

    def names_below(self, section: str) -> set[str]:
        """Return the names directly below a section, such as `sandbox` for `env.sandbox.timeout`."""
        below = [key.removeprefix(f"{section}.") for key in self.values if key.startswith(f"{section}.")]
        return {key.partition(".")[0] for key in below}


@dataclass(frozen=True)
class ConfigSources:
    """These are the files and overrides that set a run's keys, as opposed to the defaults that schemas fill in."""

    files: list[Layer]  # from the weakest to the strongest
    command_line: Layer
    choices: dict[str, Any]  # the option of each group
    recipe_name: str | None

    @property
    def layers(self) -> list[Layer]:
        return [*self.files, self.command_line]

    @property
    def keys_in_files(self) -> set[str]:
        """Return the keys of the recipes and of the user's other files. A shipped preset's values count as defaults."""
        return {key for layer in self.files if not layer.is_shipped_preset for key in layer.values}

    @property
    def keys_for_this_run(self) -> set[str]:
        """Return the keys that a person set for this run.

        A site profile and a config.yaml also set those that it ignores.
        """
        return {
            key
            for layer in self.layers
            if not (layer.is_shipped_preset or layer.is_stored_config or layer.group == "site")
            for key, value in layer.values.items()
            if value != {}
        }

    def split_at_choice(self, group: str) -> tuple[list[Layer], list[Layer]]:
        """Return the layers that were written before the group's option was last chosen, and those from there on.

        The option's own files and the site profile are in neither.
        """
        layers = [layer for layer in self.layers if layer.group not in (group, "site")]
        index = max((index for index, layer in enumerate(layers) if group in layer.choices), default=0)
        return layers[:index], layers[index:]


def config_sources_of(job: Any) -> ConfigSources:
    """Read the files of Hydra's defaults list for a job, which is the `hydra` node of its config."""
    loader = GlobalHydra.instance().config_loader()
    defaults = loader.compute_defaults_list(job.job.config_name, overrides.all_of_job(job), RunMode.RUN).defaults
    sources = [
        SourcesRegistry.instance().resolve(source.schema)(source.provider, f"{source.schema}://{source.path}")
        for source in job.runtime.config_sources
    ]
    files = []
    for default in defaults:
        if not default.primary and not default.config_path.startswith("hydra/"):
            source = next(source for source in sources if source.is_config(default.config_path))
            if layer := _file_layer(source, default.config_path, default.package):
                files.append(layer)
    parsed = overrides.parse(overrides.of_job(job))
    typed = {override.key_or_group: override.value() for override in parsed if not override.is_delete()}
    chosen = {key: value for key, value in typed.items() if "." not in key and isinstance(value, str | list)}
    values = _flat({key: value for key, value in typed.items() if key not in chosen})
    recipes = overrides.recipe_names(parsed)
    name = _short_name(recipes[0]) if recipes else None
    return ConfigSources(files, Layer("", values, chosen), dict(job.runtime.choices), name)


def _file_layer(source: ConfigSource, config_path: str, package: str) -> Layer | None:
    """Read one file of the defaults list. Return None for a schema."""
    node = source.load_config(config_path).config
    if not isinstance(node, DictConfig) or OmegaConf.get_type(node) is not dict:
        return None
    values = cast(dict[str, Any], OmegaConf.to_container(node))
    choices = [choice for entry in values.pop("defaults", []) if isinstance(entry, dict) for choice in entry.items()]
    return Layer(
        group=config_path.partition("/")[0],
        values=_flat(values, f"{package}." if package else ""),
        choices={key.removeprefix("override ").strip(" /"): option for key, option in choices},
        is_shipped_preset=source.scheme() == "file" and Path(source.path).resolve() == CONF_DIR.resolve(),
        is_stored_config=is_stored_config(values),
    )


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Unlike `schema.flatten`, this keeps an empty mapping, which may be an argument of the user's class."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _short_name(recipe: str) -> str:
    """A recipe that is given by its path names the run by its stem."""
    return Path(recipe).stem if Path(recipe).is_file() else recipe
