"""From what Hydra composed to a typed Config, or to one error that lists all that is wrong with it."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException, UnsupportedInterpolationType
from pydantic import TypeAdapter, ValidationError

from rlx.config import rules
from rlx.config.algorithms import GrpoConfig
from rlx.config.clusters import ClusterConfig
from rlx.config.diffusion import is_masked
from rlx.config.envs import ReasoningGymConfig
from rlx.config.fields import Component
from rlx.config.idle import idle_clip, idle_keys
from rlx.config.limits import check_interpolations
from rlx.config.metrics import best_end
from rlx.config.rewards import reward_schema
from rlx.config.schema import GROUPS, LOGGERS, NAMED, Config, all_keys, documented_keys, flatten, to_dict
from rlx.config.secrets import CONCEALED, Secrets
from rlx.config.sections import GENERATED
from rlx.config.slurm import apply_sbatch_variables, apply_site
from rlx.config.store import preset_values
from rlx.config.upgrades import keep_defaults, with_current_paths
from rlx.config.variables import written_with_variables
from rlx.config.yaml_files import KEEPING_A_DOLLAR
from rlx.errors import UserError, first_line, suggest

log = logging.getLogger(__name__)

_CHOSEN_MINIBATCHES = 4
# In bytes. File systems take 255 and 4,096; rlx adds a time to a run's name, and its own files to the path.
_LONGEST_FOLDER_NAME, _LONGEST_RUN_NAME, _LONGEST_PATH = 255, 230, 3000


@dataclass(frozen=True)
class Written:
    """What the user wrote, as opposed to what defaults filled in."""

    recipe_name: str | None
    recipe: dict[str, Any]
    command_line: dict[str, Any]  # by dotted key; a group's name stands for its choice


def check(composed: DictConfig, written: Written, member: str = "", algorithm_choice: str = "") -> Config:
    """In a sweep, `member` is the name of this run's folder within run.dir. `algorithm_choice` is for the plan."""
    unresolved = cast(dict[str, Any], OmegaConf.to_container(composed))
    check_interpolations(unresolved, "The config")
    with_variables = written_with_variables(composed)
    names = [written.recipe_name or "", algorithm_choice, *_schema_texts()]
    # The message about a value may quote it, so the secrets are looked for before each stage of the check.
    Secrets.of(unresolved, with_variables, names).activate()
    try:
        values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    except (InterpolationKeyError, UnsupportedInterpolationType) as error:
        raise UserError(f"{error.full_key}: {first_line(error)}. {KEEPING_A_DOLLAR}") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    values.pop("hydra", None)
    values = with_current_paths(values)

    problems = [unknown_key("algorithm_choice", None)] if "algorithm_choice" in values else []
    values["algorithm_choice"] = algorithm_choice
    Secrets.of(values, with_variables, names).activate()
    problems += [
        f"{key} holds {CONCEALED} in the place of a secret, which rlx does not store. Put the secret back, or export "
        "it and write ${oc.env:NAME}."
        for key, value in flatten(values).items()
        if CONCEALED in str(value)
    ]
    given = flatten(written.recipe).keys() | written.command_line.keys()
    for group in GROUPS:
        if not isinstance(values.get(group), dict):
            raise UserError(f"{group} cannot be removed. Choose an option for it with {group}=NAME.")
        schema = cast(type[Component], OmegaConf.get_type(composed, group))
        _swap(group, schema, values[group], written)
        if issubclass(schema, ClusterConfig) and schema.submit:
            apply_site(values[group], given)
            apply_sbatch_variables(values[group])
        schema = _gather_own_arguments(group, schema, values[group], written)
        values[group] = _validate(schema, values[group], f"{group}.", problems) or schema()
    _entries("cluster.services", values["cluster"].services, problems)
    values["rewards"] = _entries("rewards", values["rewards"], problems)
    values["data"]["sources"] = _entries("data.sources", values["data"]["sources"], problems)
    for name, source in values["data"]["sources"].items():
        source.env = source.env and _source_env(source.env, f"data.sources.{name}.env", problems)
    values["logger"] = _loggers(values["logger"], composed, written, problems)

    if config := cast(Config, _validate(Config, values, "", problems)):
        _check_folder_name(config)
        if config.run.dir:
            folder = Path(config.run.dir, member).expanduser()
            keep_defaults(config, folder, flatten(written.command_line), flatten(written.recipe))
        _complete(config)
        if "data.validation" not in given and _validates_by_default(config):
            config.data.validation = GENERATED
        Secrets.of(to_dict(config), with_variables, names).activate()
    if problems := problems or list(rules.problems(config)):
        raise UserError("\n       ".join(problems))
    for key, needs in idle_keys(config):
        if any(f"{name}.".startswith(f"{key}.") for name in given):
            log.warning("%s has no effect without %s.", key, needs)
    if warning := idle_clip(config.algorithm, given):
        log.warning(warning)
    if config.cluster.submit and config.cluster.gpus_per_node is None:
        remedy = "Set cluster.gpus_per_node, here or in a site profile; 0 means the CPU."
        if config.cluster.nodes > 1:
            raise UserError(f"cluster.nodes={config.cluster.nodes}, but the job would ask for no GPU. {remedy}")
        log.warning("The job asks for no GPU. %s", remedy)
        config.cluster.gpus_per_node = 0
    config.run.name = config.run.name or written.recipe_name or "rlx"
    return config


def _check_folder_name(config: Config) -> None:
    if not config.run.dir:
        if len(os.fsencode(config.run.name or "")) > _LONGEST_RUN_NAME:
            raise UserError(f"run.name has over {_LONGEST_RUN_NAME} bytes, too many for a folder. Set run.dir too.")
        return
    path = os.fsencode(config.run.dir)
    if len(path) > _LONGEST_PATH or max(map(len, path.split(b"/"))) > _LONGEST_FOLDER_NAME:
        raise UserError(
            f"run.dir is too long. Keep it to {_LONGEST_PATH:,} bytes, and each name in it to {_LONGEST_FOLDER_NAME}."
        )


def _schema_texts() -> list[str]:
    """The defaults and the choices of all keys, none of which is anyone's secret."""
    named = [entry for schema in NAMED.values() for _, entry in documented_keys(schema)]
    entries = [*all_keys().values(), *named]
    return [text for entry in entries for text in (entry.default, *entry.metadata["choices"]) if isinstance(text, str)]


def _complete(config: Config) -> None:
    """Fill in what follows from other keys."""
    for name in ("name", "tokenizer", "chat_template"):  # a recipe has no shell to do this
        if (path := getattr(config.model, name)) and path.startswith("~"):
            setattr(config.model, name, str(Path(path).expanduser()))
    if config.model.masked is None:
        config.model.masked = is_masked(config)
    if isinstance(algorithm := config.algorithm, GrpoConfig):
        if not algorithm.minibatches:
            episodes = algorithm.prompts_per_step * algorithm.group_size
            algorithm.minibatches = min(_CHOSEN_MINIBATCHES, episodes) if algorithm.passes == 1 else 1
        # Null is otherwise left, so that a copy of this config does not switch off another engine's correction.
        if algorithm.quantized_sampler is None and config.generation.is_quantized:
            algorithm.quantized_sampler = True
    checkpoint = config.checkpoint
    checkpoint.metric = checkpoint.metric or config.algorithm.primary_metric
    checkpoint.mode = checkpoint.mode or best_end(checkpoint.metric)


def _validates_by_default(config: Config) -> bool:
    """env=reasoning_gym validates on tasks of its own, unless the run says where else its rows come from."""
    return isinstance(config.env, ReasoningGymConfig) and not (config.data.validates or config.data.sources)


def _entries(key: str, nodes: dict[str, Any], problems: list[str]) -> dict[str, Any]:
    """The typed entries of a mapping whose names the user chose. Null removes one that a recipe has."""
    entries = {}
    for name, node in nodes.items():
        if not re.fullmatch(r"[\w-]+", name):
            problems.append(f"{key}.{name}: a name has only letters, digits, _ and -.")
        elif isinstance(node, dict):
            schema, node = reward_schema(node) if key == "rewards" else (NAMED[key], node)
            entries[name] = _validate(schema, node, f"{key}.{name}.", problems)
        elif node is not None:
            problems.append(f"{key}.{name} takes keys, such as {next(documented_keys(NAMED[key]))[0]}. See --help.")
    return {name: entry for name, entry in entries.items() if entry}


def _source_env(node: Any, key: str, problems: list[str]) -> Component | None:
    node = dict(node) if isinstance(node, dict) else {"kind": node}
    if "_target_" in node:
        return Component(str(node.pop("_target_")), node)
    if (kind := str(node.pop("kind", None))) not in GROUPS["env"]:
        problems.append(f"{key}.kind={kind} is not an environment. {suggest(kind, GROUPS['env'])}")
        return None
    return _validate(GROUPS["env"][kind], node, f"{key}.", problems)


def _loggers(nodes: dict[str, Any], composed: DictConfig, written: Written, problems: list[str]) -> dict[str, Any]:
    loggers = {}
    for name, node in nodes.items():
        if name not in LOGGERS:
            problems.append(unknown_key(f"logger.{name}", node))
        elif OmegaConf.get_type(composed.logger, name) is LOGGERS[name]:
            loggers[name] = _validate(LOGGERS[name], node, f"logger.{name}.", problems)
        elif "logger" in written.command_line and name in written.recipe.get("logger", {}):
            choice = written.command_line["logger"]
            log.warning("With logger=%s, the recipe's logger.%s no longer applies.", choice, name)
        else:
            problems.append(f"logger.{name} is set, but that logger is off. Choose logger={name}, or remove its keys.")
    return loggers


def _swap(group: str, schema: type[Component], values: dict[str, Any], written: Written) -> None:
    """When the command line chooses another option, drop what the recipe set for its own, and say so."""
    if not isinstance(choice := written.command_line.get(group), str):
        return
    recipe = written.recipe.get(group, {})
    recipe = {name: value for name, value in recipe.items() if f"{group}.{name}" not in written.command_line}
    accepted, known = {entry.name for entry in fields(schema)}, {".".join(key.split(".")[:2]) for key in all_keys()}
    stale = [name for name in recipe if name not in accepted and ("_target_" in recipe or f"{group}.{name}" in known)]
    for name in stale:
        del values[name]
    if "_target_" in recipe:
        values["_target_"] = schema._target_
        stale.append("_target_")
    if stale:
        names = ", ".join(f"{group}.{name}" for name in stale)
        log.warning("With %s=%s, these keys of the recipe no longer apply: %s.", group, choice, names)
    for name, value in preset_values(group, choice).items():
        is_left_open = (name, value) == ("minibatches", 0)
        if recipe.get(name, value) != value and not is_left_open:
            log.warning("The recipe's %s.%s=%s overrides the %s of %s.", group, name, recipe[name], value, choice)


def _gather_own_arguments(
    group: str, schema: type[Component], values: dict[str, Any], written: Written
) -> type[Component]:
    """Set aside the keys of a user's own class, which its signature checks later. Returns the schema of the rest."""
    if values.get("_target_") == schema._target_:
        return schema
    if group == "env":  # environments share no keys, so the defaults of the replaced one go
        given = {key.split(".")[1] for key in flatten(written.recipe | written.command_line) if key.startswith("env.")}
        for name in values.keys() - given - {"_target_"}:
            del values[name]
        schema = Component
    own = [name for name in values if name not in {entry.name for entry in fields(schema)}]
    values["own_arguments"] = {name: values.pop(name) for name in own}
    return schema


def _validate(schema: type, values: dict[str, Any], prefix: str, problems: list[str]) -> Any:
    keys = dict(documented_keys(schema, prefix))
    unset = {name: MISSING for name, entry in keys.items() if entry.default == MISSING}
    for name, value in (unset | flatten(values, prefix)).items():
        if value == MISSING:
            problems.append(f"{name} is not set{': ' + keys[name].metadata['description'] if name in keys else ''}.")
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        problems.extend(_explain(error, prefix, keys))
        return None


def _explain(error: ValidationError, prefix: str, keys: Mapping[str, Any]) -> Iterator[str]:
    for detail in error.errors():
        name, value = prefix + ".".join(map(str, detail["loc"])), detail["input"]
        if detail["type"] == "unexpected_keyword_argument":
            yield unknown_key(name, value, keys)
        elif detail["type"] == "string_pattern_mismatch":
            yield f"{name}={value} is not a choice. {suggest(value, keys[name].metadata['choices'])}"
        else:
            yield f"{name}={value}: {detail['msg'].replace('Input', 'the value', 1)}."


def unknown_key(name: str, value: Any, siblings: Mapping[str, Any] | None = None) -> str:
    if isinstance(value, dict) and value:  # name the key in full, as it was written
        name = next(iter(flatten(value, f"{name}.")), name)
    group, _, rest = name.partition(".")
    leaf, known = name.rpartition(".")[2], all_keys()
    if owners := [option for option, schema in GROUPS.get(group, {}).items() if rest in dict(documented_keys(schema))]:
        return f"{name} belongs to {group}={owners[0]}. Choose that, or remove the key."
    if not any(name.startswith(f"{key}.") for key in NAMED) and (
        moved := [key for key in known if key.endswith(f".{leaf}")]
    ):
        return f"Unknown key {name}. Did you mean {' or '.join(moved)}?"
    hint = suggest(name, [*(siblings or ()), *known, *GROUPS, "logger", "recipe"])
    return f"Unknown key {name}. {hint if hint.startswith('Did') else '--help lists the keys.'}"
