"""This module makes `--help` and the config reference from the schemas and the recipes."""

import json
from dataclasses import MISSING, Field
from pathlib import Path
from typing import Any

from rlx.config.recipes import recipe_files
from rlx.config.schema import GROUPS, LOGGERS, NAMED, Config, documented_keys, flatten
from rlx.config.store import CONF_DIR, group_options, preset_files, preset_values

Keys = dict[str, Field[Any]]

_INTRODUCTION = """\
rlx trains language models with reinforcement learning.

Usage: python -m rlx [+recipe=NAME] [GROUP=OPTION ...] [KEY=VALUE ...] [-m]

  python -m rlx +recipe=quickstart                                  a first run, in minutes on a CPU
  python -m rlx +recipe=grpo_math algorithm=dapo optim.lr=3e-6      swap a group, change a key
  python -m rlx +recipe=grpo_math dry_run=true                      check it and print the plan
  python -m rlx +recipe=quickstart -m run.seed=1,2,3                a sweep
  python -m rlx +recipe=quickstart run.dir=runs/first               resume runs/first, or start it
  python -m rlx model.name=M data.train=F env=function env.reward=my.score run.steps=10

A recipe is a YAML file of the keys below; yours go in ./recipes. The command line wins over the recipe.
Your own options of a group go in ./conf/GROUP/NAME.yaml.
--cfg job prints the composed config, and --hydra-help lists Hydra's own flags.
Further commands, each with its own --help: python -m rlx.doctor, rlx.status, rlx.report, rlx.export and rlx.convert.
"""


def help_text() -> str:
    lines = [_INTRODUCTION, "Recipes"]
    lines += [f"  {name:<18} {_summary(path)}" for name, path in recipe_files().items()]
    lines += ["", "Groups (the first option is the default)"]
    lines += [f"  {group:<14} {', '.join(group_options(group))}" for group in GROUPS]
    lines += [f"  {'logger':<14} null, {', '.join(group_options('logger'))}, or a list of them"]
    for title, keys in _sections().items():
        lines += ["", title]
        lines += [f"  {f'{name}={_default(entry)}':<42} {_meaning(entry)}" for name, entry in keys.items()]
    return "\n".join(lines)


def reference() -> str:
    """Return the text of docs/config.md."""
    lines = ["# Config reference", "", "`make docs` writes this page from the dataclasses in `src/rlx/config`."]
    for title, keys in _sections().items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{name}` | `{_default(entry)}` | {_meaning(entry)} |" for name, entry in keys.items()]
    lines += ["", "## Presets", "", "| Option | Sets |", "|---|---|"]
    for group in (*GROUPS, "logger"):
        for name in preset_files(group, CONF_DIR):
            values = flatten(preset_values(group, name), f"{group}.")
            settings = ", ".join(f"`{key}={_spelled(value)}`" for key, value in values.items())
            lines.append(f"| `{group}={name}` | {settings} |")
    return "\n".join(lines)


def _sections() -> dict[str, Keys]:
    sections = {"Keys of every run": dict(documented_keys(Config))}
    for group, options in GROUPS.items():
        keys_of = {name: dict(documented_keys(schema, f"{group}.")) for name, schema in options.items()}
        first, *others = options
        base = keys_of[first]
        alike = [name for name in others if keys_of[name] == base]
        sections[f"Keys of {group}={', '.join([first, *alike])}"] = base
        for name in others:
            keys = keys_of[name]
            if keys.keys() >= base.keys() and issubclass(options[name], options[first]):
                added = {key: entry for key, entry in keys.items() if entry is not base.get(key)}
                sections[f"Keys of {group}={name}, beside those of {first}"] = added
            else:
                sections[f"Keys of {group}={name}"] = keys
    named: dict[str, tuple[type, str]] = {
        f"logger={name}": (schema, f"logger.{name}.") for name, schema in LOGGERS.items()
    }
    named |= {f"each entry of {name}": (schema, f"{name}.NAME.") for name, schema in NAMED.items()}
    for title, (schema, prefix) in named.items():
        sections[f"Keys of {title}"] = dict(documented_keys(schema, prefix))
    return {title: keys for title, keys in sections.items() if keys}


def _summary(recipe: Path) -> str:
    first = recipe.read_text(errors="replace").partition("\n")[0]
    return first.removeprefix("#").strip() if first.startswith("#") else ""


def _default(entry: Field[Any]) -> str:
    return _spelled(entry.default if entry.default_factory is MISSING else entry.default_factory())


def _spelled(value: Any) -> str:
    if isinstance(value, str):
        return "..." if "\n" in value else value
    return json.dumps(value, separators=(",", ":"))


def _meaning(entry: Field[Any]) -> str:
    description, choices = entry.metadata["description"], entry.metadata["choices"]
    return f"{description} ({', '.join(choices)})" if choices else description
