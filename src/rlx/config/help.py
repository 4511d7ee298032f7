"""The text of `--help`, made from the schemas and the recipes so that it cannot go out of date."""

import json
from dataclasses import MISSING, Field
from pathlib import Path
from typing import Any

from rlx.config.schema import GROUPS, LOGGERS, NAMED, Config, documented_keys
from rlx.config.store import group_options, recipe_files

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
--cfg job prints the composed config, and --hydra-help lists Hydra's own flags.
"""


def help_text() -> str:
    lines = [_INTRODUCTION, "Recipes"]
    lines += [f"  {name:<14} {_summary(path)}" for name, path in recipe_files().items()]
    lines += ["", "Groups (the first option is the default)"]
    lines += [f"  {group:<14} {', '.join(group_options(group))}" for group in GROUPS]
    lines += [f"  {'logger':<14} null, {', '.join(LOGGERS)}, or a list of them"]
    sections: dict[str, tuple[type, str]] = {"Keys": (Config, "")}
    for group, options in GROUPS.items():
        alike: dict[tuple[str, ...], list[str]] = {}  # options with the same keys are listed together
        for name, schema in options.items():
            alike.setdefault(tuple(_describe(*entry) for entry in documented_keys(schema)), []).append(name)
        sections |= {
            f"Keys of {group}={', '.join(names)}": (options[names[0]], f"{group}.") for names in alike.values()
        }
    sections |= {f"Keys of logger={name}": (schema, f"logger.{name}.") for name, schema in LOGGERS.items()}
    sections |= {f"Keys of each entry of {name}": (schema, f"{name}.NAME.") for name, schema in NAMED.items()}
    for title, (schema, prefix) in sections.items():
        if keys := [_describe(name, entry) for name, entry in documented_keys(schema, prefix)]:
            lines += ["", title, *keys]
    return "\n".join(lines)


def _summary(recipe: Path) -> str:
    first = recipe.read_text(errors="replace").partition("\n")[0]
    return first.removeprefix("#").strip() if first.startswith("#") else ""


def _describe(name: str, entry: Field[Any]) -> str:
    default = entry.default if entry.default_factory is MISSING else entry.default_factory()
    default = "..." if "\n" in str(default) else default
    setting = f"{name}={default if isinstance(default, str) else json.dumps(default, separators=(',', ':'))}"
    choices = f" ({', '.join(entry.metadata['choices'])})" if entry.metadata["choices"] else ""
    return f"  {setting:<42} {entry.metadata['description']}{choices}"
