"""This module finds the schema of each group's chosen option, and sorts out the keys that are not that option's."""

import logging
from dataclasses import fields
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from rlx.config.envs import PromptsConfig
from rlx.config.fields import Component
from rlx.config.layers import ConfigSources
from rlx.config.schema import GROUPS, all_keys
from rlx.config.store import CONF_DIR, open_node, preset_files
from rlx.config.upgrades import options_with_target
from rlx.errors import UserError

log = logging.getLogger(__name__)


def schema_of(composed: DictConfig, group: str, config_sources: ConfigSources) -> type[Component]:
    """Return the schema of a group's option, and add its defaults where a preset names no option to build on."""
    if group not in composed or not isinstance(composed[group], DictConfig) or not composed[group]:
        if any(layer.group == group and not layer.names_below(group) for layer in config_sources.files):
            raise UserError(
                f"The preset {group}={config_sources.choices.get(group)} sets no key of {group}. Give it keys or a "
                "`defaults:` line, and no `# @package` line."
            )
        raise UserError(f"{group} cannot be removed. Choose an option for it with {group}=NAME.")
    if OmegaConf.get_type(composed, group) is dict:
        base = _base_of_preset(group, str(config_sources.choices.get(group)), composed[group].get("_target_"))
        composed[group] = OmegaConf.merge(open_node(base), composed[group])
    return cast(type[Component], OmegaConf.get_type(composed, group))


def _base_of_preset(group: str, preset: str, target: str | None) -> type[Component]:
    """Return the built-in option that has the preset's `_target_`, or else the group's default."""
    options = options_with_target(group, target) if target else []
    if len(options) > 1:
        raise UserError(
            f"The preset {group}={preset} has the _target_ of {' and '.join(options)}. Say which it builds on, as in "
            f"`defaults: [{options[0]}, _self_]`."
        )
    if options:
        return GROUPS[group][options[0]]
    return PromptsConfig if group == "env" and target else next(iter(GROUPS[group].values()))


def check_algorithm_target(composed: DictConfig, schema: type[Component]) -> None:
    """Algorithms share their loops, so the `_target_` of another one would not choose it."""
    target = str(composed.algorithm.get("_target_"))
    options = options_with_target("algorithm", target)
    if options and schema not in [GROUPS["algorithm"][name] for name in options]:
        raise UserError(
            f"algorithm._target_={target} belongs to another algorithm than the chosen one. Remove it, and choose "
            f"algorithm={options[0]}."
        )


def drop_keys_of_replaced_option(
    group: str, schema: type[Component], values: dict[str, Any], config_sources: ConfigSources
) -> None:
    """When the command line or a recipe chooses another option, drop what earlier recipes set for theirs."""
    before_choice, since_choice = config_sources.split_at_choice(group)
    earlier_choices = [layer.choices[group] for layer in before_choice if group in layer.choices]
    replaced = earlier_choices[-1] if earlier_choices else None
    choice = config_sources.choices.get(group)
    was_users_preset = replaced is not None and replaced not in [*GROUPS[group], *preset_files(group, CONF_DIR)]
    inherited = {name for layer in before_choice for name in layer.names_below(group)}
    inherited -= {name for layer in since_choice for name in layer.names_below(group)}
    preset = {
        key: value for layer in config_sources.files if layer.group == group for key, value in layer.values.items()
    }
    accepted = {entry.name for entry in fields(schema)} | {key.split(".")[1] for key in preset if "." in key}
    of_any_option = {key.split(".")[1] for key in all_keys() if key.startswith(f"{group}.")}
    # A name that no option has is a slip, which the check reports, unless it was for a class of the user's.
    was_users_class = "_target_" in inherited or was_users_preset
    stale = sorted(name for name in inherited - accepted if was_users_class or name in of_any_option)
    if replaced == choice and "_target_" not in inherited:  # the same option, chosen once more
        stale = []
    for name in stale:
        values.pop(name, None)
    if "_target_" in inherited:
        values["_target_"] = preset.get(f"{group}._target_", schema._target_)
        stale.append("_target_")
    if stale:
        names = ", ".join(f"{group}.{name}" for name in stale)
        log.warning("With %s=%s, these keys of the recipe no longer apply: %s.", group, choice, names)
    recipe = {key: value for layer in before_choice for key, value in layer.values.items()}
    for key, value in preset.items():
        is_left_open = (key, value) == ("algorithm.minibatches", 0)
        is_overridden = recipe.get(key, value) != value and key.split(".")[1] in inherited - {"_target_"}
        if is_overridden and not is_left_open:
            log.warning("The recipe's %s=%s overrides the %s of %s.", key, recipe[key], value, choice)


def gather_extra_arguments(
    group: str, schema: type[Component], values: dict[str, Any], config_sources: ConfigSources
) -> type[Component]:
    """Set aside the keys of a user's own class, which its signature checks later. Returns the schema of the rest."""
    if values.get("_target_") == schema._target_:
        return schema
    if group == "env":  # environments share no keys, so the defaults of the replaced one go
        given = {name for layer in config_sources.layers for name in layer.names_below("env")}
        for entry in fields(schema):
            if entry.name not in given and entry.name != "_target_":
                values.pop(entry.name, None)
        schema = Component
    known = {entry.name for entry in fields(schema)}
    values["extra_arguments"] = {name: values.pop(name) for name in list(values) if name not in known}
    return schema
