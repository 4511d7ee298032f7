"""A run's config.yaml records the chosen options as a recipe does, and so serves as one."""

import re
from dataclasses import fields
from typing import Any

import yaml

from rlx.config.interpolation import INTERPOLATION_IN_SHELL_LINE, escape_interpolations
from rlx.config.schema import GROUPS, LOGGERS, NAMED, Config, documented_keys, to_dict
from rlx.config.secrets import concealed, map_texts
from rlx.config.upgrades import earlier_values, options_with_target, with_current_paths

_SHELL_VARIABLE = rf"(?<!\\)\$\{{(?!{INTERPOLATION_IN_SHELL_LINE})"


def stored_config_text(config: Config) -> str:
    """Return the text of config.yaml.

    It names built-in options and no preset, since it holds all that a preset has set.
    """
    defaults = [
        {f"override /{group}": name}
        for group, options in GROUPS.items()
        for name, schema in options.items()
        if type(getattr(config, group)) is schema
    ]
    return yaml.safe_dump({"defaults": defaults, **concealed(to_dict(config))}, sort_keys=False, allow_unicode=True)


def as_recipe(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe that gives the run of a config.yaml again, whichever release of rlx wrote that."""
    recipe = map_texts(with_current_paths(stored), _as_text)
    defaults = recipe.setdefault("defaults", [])
    recorded = {key: name for entry in defaults if isinstance(entry, dict) for key, name in entry.items()}
    keys = [key for key, _ in documented_keys(Config)]
    for group, options in GROUPS.items():
        if group not in stored:
            continue
        if not (name := recorded.get(f"override /{group}")):
            name = _inferred_option(group, stored[group])
            defaults.append({f"override /{group}": name})
        schema = options.get(str(name))
        if schema and recipe[group].get("_target_") == schema._target_:
            del recipe[group]["_target_"]
        if schema and (group != "env" or "_target_" not in recipe[group]):  # a user's environment has other keys
            keys += [key for key, _ in documented_keys(schema, f"{group}.")]
    if "override /logger" not in recorded:
        defaults.append({"override /logger": [name for name in stored["logger"] if name in LOGGERS]})
    _add_earlier_values(recipe, [*keys, *_keys_of_named_entries(recipe)])
    return recipe


def _as_text(text: str) -> str:
    """A stored text is resolved, unless it reads a variable: then it is as the user wrote it."""
    if "${oc.env:" not in text:
        return escape_interpolations(text)
    return re.sub(_SHELL_VARIABLE, r"\\${", text)  # a site's setup line may hold both kinds


def _inferred_option(group: str, values: dict[str, Any]) -> str:
    """Infer the option of a config.yaml that records none: by its class, and then by its keys."""
    options = GROUPS[group]
    candidates = options_with_target(group, values.get("_target_", ""))
    if group == "env" and not candidates:
        return "prompts"  # a user's environment, for which the option without keys stands

    def distance(name: str) -> tuple[int, int]:
        names = {entry.name for entry in fields(options[name])}
        return len(values.keys() - names), len(names - values.keys())

    return min(candidates or options, key=distance)


def _keys_of_named_entries(recipe: dict[str, Any]) -> list[str]:
    sources = recipe.get("data", {}).get("sources") or {}
    keys = []
    for section, entries in (("rewards", recipe["rewards"]), ("data.sources", sources)):
        for name, entry in entries.items():
            if "_target_" not in entry:  # a user's class has other keys
                keys += [key for key, _ in documented_keys(NAMED[section], f"{section}.{name}.")]
    for name, source in sources.items():
        if kind := _name_built_in_env(source.get("env")):
            keys += [key for key, _ in documented_keys(GROUPS["env"][kind], f"data.sources.{name}.env.")]
    return keys


def _name_built_in_env(values: Any) -> str | None:
    """Put `kind` in the place of `_target_` if a source's environment is built in, and return that kind."""
    for kind, schema in GROUPS["env"].items():
        if isinstance(values, dict) and values.get("_target_") == schema._target_:
            del values["_target_"]
            values["kind"] = kind
            return kind
    return None


def _add_earlier_values(recipe: dict[str, Any], keys: list[str]) -> None:
    """Give each key that came after the run the value under which rlx behaves as it did then."""
    for key, value in earlier_values(keys).items():
        *parents, name = key.split(".")
        section = recipe
        for parent in parents:
            section = section.setdefault(parent, {})
        section.setdefault(name, value)
