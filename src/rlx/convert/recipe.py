"""This module holds the recipe that a conversion builds, with all that the user must be told."""

import logging
import re
import textwrap
from collections import defaultdict
from typing import Any, cast

import yaml
from hydra.core.config_store import ConfigStore

from rlx.config.compose import load_config
from rlx.config.engines import GenerationConfig
from rlx.config.schema import GROUPS, LOGGERS, NAMED, Config, documented_keys
from rlx.config.secrets import map_texts
from rlx.convert.source import VARIABLE
from rlx.errors import UserError
from rlx.text import one_line

_SECTIONS = ("model", "data", "env", "rewards", "algorithm", "generation", "validation", "rollout", "policy", "optim")
_OF_THIS_MACHINE = re.compile("does not exist|not installed")


class Recipe:
    """This is the recipe that a conversion is building, with its notes for the user."""

    def __init__(self) -> None:
        self.choices: dict[str, Any] = {group: next(iter(options)) for group, options in GROUPS.items()}
        self.values: dict[str, Any] = {}  # by dotted key
        self.explicit: set[str] = set()  # keys that mean something else if unset, even at their default
        self.missing: list[str] = []  # what rlx lacks, without which there is no recipe
        self.differences: list[str] = []  # in the mathematics
        self.start_refusals: list[str] = []  # what a run would refuse at its start, if its rows need that part
        self.unchecked: list[str] = []
        self._left: dict[str, list[str]] = defaultdict(list)  # by reason, the keys that are not carried over

    def set(self, section: str, **values: Any) -> None:
        self.values |= {f"{section}.{name}": value for name, value in values.items()}

    def leave(self, key: str, value: Any, reason: str) -> None:
        self._left[reason].append(
            one_line(f"{key}={textwrap.shorten(str(value), 60, placeholder='...')}".replace(VARIABLE, "$"))
        )

    def has_quantized_engine(self) -> bool:
        engine = self.choices["generation"]
        schema = cast(type[GenerationConfig], GROUPS["generation"][engine])
        return schema(engine_args={engine: self.values[f"generation.engine_args.{engine}"]}).is_quantized

    def text(self, title: str) -> str:
        parts = [
            yaml.dump(dict([item]), Dumper=_Dumper, sort_keys=False, width=1000) for item in self._tree("$").items()
        ]
        left = [f"{', '.join(keys)}: {reason}" for reason, keys in self._left.items()]
        sections = {
            "Refused at the start of a run whose rows need it": self.start_refusals,
            "Not checked": self.unchecked,
            "Not carried over": left,
            "Differences in the mathematics": self.differences,
        }
        for heading, notes in sections.items():
            lines = [textwrap.fill(note, 120, initial_indent="# - ", subsequent_indent="#   ") for note in notes]
            if notes:
                parts.append("\n".join([f"# {heading}", *lines, ""]))
        return f"# {one_line(title)}\n" + "\n".join(parts)

    def problems(self) -> list[str]:
        """Return what rlx's check finds, apart from files, packages and values that the user has yet to supply."""
        tree = map_texts(self._tree(""), lambda text: text.replace("???", "to/come"))
        ConfigStore.instance().store(group="converted", name="converted", node=tree, package="_global_")
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            load_config(["+converted=converted"])
        except UserError as error:
            return [line.strip() for line in str(error).splitlines() if not _OF_THIS_MACHINE.search(line)]
        finally:
            logging.disable(disabled)
        return []

    def _tree(self, dollar: str) -> dict[str, Any]:
        """Return as nested sections only what differs from the defaults."""
        chosen = {group: option for group, option in self.choices.items() if option not in [*GROUPS.get(group, ())][:1]}
        tree: dict[str, Any] = {"defaults": [{f"override /{group}": option} for group, option in chosen.items()]}
        tree |= {name: {} for name in _SECTIONS}
        for key, value in self.values.items():
            if value == "???" or key in self.explicit or not self._is_default(key, value):
                *parents, name = key.split(".")
                section = tree
                for parent in parents:
                    section = section.setdefault(parent, {})
                section[name] = map_texts(value, lambda text: text.replace("${", "\\${").replace(VARIABLE, dollar))
        return {name: section for name, section in tree.items() if section}

    def _is_default(self, key: str, value: Any) -> bool:
        schemas: dict[str, type] = {f"{group}.": options[self.choices[group]] for group, options in GROUPS.items()}
        schemas |= {"": Config} | {f"logger.{name}.": schema for name, schema in LOGGERS.items()}
        schemas |= {match[0]: schema for name, schema in NAMED.items() if (match := re.match(rf"{name}\.[^.]+\.", key))}
        for prefix, schema in schemas.items():
            if entry := dict(documented_keys(schema, prefix)).get(key):
                return bool(value == (entry.default_factory() if callable(entry.default_factory) else entry.default))
        return value in (None, {})


class _Dumper(yaml.SafeDumper):
    """This YAML dumper writes as a person would: with indented lists, block texts and no aliases."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        quoted = "'" if re.fullmatch(r"[\d.:eE+-]+", data) else None  # OmegaConf reads more as numbers than PyYAML does
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else quoted)

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
