"""This module turns what Hydra composed into a typed Config, or into one error that lists all that is wrong with it."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException, UnsupportedInterpolationType
from pydantic import TypeAdapter, ValidationError

from rlx.config import rules
from rlx.config.algorithms import GrpoConfig
from rlx.config.build import check_user_target
from rlx.config.checkpoint_patterns import default_folder, first_evaluation, is_pattern
from rlx.config.clusters import ClusterConfig
from rlx.config.diffusion import is_masked
from rlx.config.envs import ReasoningGymConfig
from rlx.config.fields import Component
from rlx.config.idle import idle_clip, idle_keys
from rlx.config.interpolation import escape_interpolations
from rlx.config.layers import ConfigSources
from rlx.config.limits import check_interpolations
from rlx.config.metrics import best_end
from rlx.config.optimizers import gather_optimizer_arguments
from rlx.config.options import check_algorithm_target, drop_keys_of_replaced_option, gather_extra_arguments, schema_of
from rlx.config.rewards import reward_schema
from rlx.config.schema import GROUPS, LOGGERS, NAMED, Config, all_keys, documented_keys, flatten, to_dict
from rlx.config.secrets import CONCEALED, Secrets
from rlx.config.sections import GENERATED, STEPS_FROM_EPOCHS
from rlx.config.sites import apply_site_rules
from rlx.config.slurm import apply_sbatch_variables
from rlx.config.unknown_keys import unknown_key
from rlx.config.upgrades import keep_defaults, with_current_paths
from rlx.config.variables import written_with_variables
from rlx.config.yaml_files import KEEPING_A_DOLLAR
from rlx.errors import UserError, first_line, suggest

log = logging.getLogger(__name__)

_CHOSEN_MINIBATCHES = 4
# In bytes. File systems take 255 and 4,096; rlx adds a time to a run's name, and its own files to the path.
_LONGEST_FOLDER_NAME, _LONGEST_RUN_NAME, _LONGEST_PATH = 255, 230, 3000


def check(composed: DictConfig, config_sources: ConfigSources, member: str = "") -> Config:
    """Return the checked config. In a sweep, `member` is the name of this run's folder within run.dir."""
    schemas = {group: schema_of(composed, group, config_sources) for group in GROUPS}
    check_algorithm_target(composed, schemas["algorithm"])
    _prepare_references_to_run(composed, config_sources)
    unresolved = cast(dict[str, Any], OmegaConf.to_container(composed))
    check_interpolations(unresolved, "The config")
    with_variables = written_with_variables(composed)
    algorithm_choice = config_sources.choices.get("algorithm") or ""
    names = [config_sources.recipe_name or "", algorithm_choice, *_schema_texts()]
    # The message about a value may quote it, so the secrets are looked for before each stage of the check.
    Secrets.of(unresolved, with_variables, names).activate()
    values = with_current_paths(_resolved(composed))

    problems = [unknown_key("algorithm_choice", None)] if "algorithm_choice" in values else []
    values["algorithm_choice"] = algorithm_choice
    Secrets.of(values, with_variables, names).activate()
    problems += [
        f"{key} holds {CONCEALED} in the place of a secret, which rlx does not store. Put the secret back, or export "
        "it and write ${oc.env:NAME}."
        for key, value in flatten(values).items()
        if CONCEALED in str(value)
    ]
    problems += _unused_vars(unresolved, config_sources)
    for group, schema in schemas.items():
        drop_keys_of_replaced_option(group, schema, values[group], config_sources)
        if issubclass(schema, ClusterConfig) and schema.submit:
            apply_site_rules(values[group], config_sources)
            apply_sbatch_variables(values[group])
        schema = gather_extra_arguments(group, schema, values[group], config_sources)
        values[group] = _validate(schema, values[group], f"{group}.", problems) or schema()
    if isinstance(values.get("optim"), dict):
        gather_optimizer_arguments(values["optim"], config_sources)
    _entries("cluster.services", values["cluster"].services, problems)
    values["rewards"] = _entries("rewards", values.get("rewards", {}), problems)
    values["data"]["sources"] = _entries("data.sources", values["data"].get("sources", {}), problems)
    for name, source in values["data"]["sources"].items():
        source.env = source.env and _source_env(source.env, f"data.sources.{name}.env", problems)
    values["logger"] = _loggers(values["logger"], composed, config_sources, problems)

    if config := cast(Config, _validate(Config, values, "", problems)):
        _check_folder_name(config)
        has_pattern = is_pattern(config.model.name)
        if has_pattern and not config.run.dir and not member:
            config.run.dir = str(default_folder(config))
        if config.run.dir:
            folder = Path(config.run.dir, member).expanduser()
            folder = first_evaluation(folder) if has_pattern else folder
            keep_defaults(config, folder, config_sources.command_line.values, config_sources.keys_in_files)
        _complete(config)
        _choose_length(config, config_sources)
        _drop_callbacks_for_training(config, config_sources)
        is_validation_set = any("data.validation" in layer.values for layer in config_sources.layers)
        if not is_validation_set and _validates_by_default(config):
            config.data.validation = GENERATED
        Secrets.of(to_dict(config), with_variables, names).activate()
    if problems := problems or list(rules.problems(config)):
        raise UserError("\n       ".join(problems))
    _warn_of_idle_keys(config, config_sources)
    _check_gpus_of_job(config.cluster)
    config.run.name = config.run.name or config_sources.recipe_name or "rlx"
    return config


def _prepare_references_to_run(composed: DictConfig, config_sources: ConfigSources) -> None:
    """Give the run its name before `${run.name}` is resolved. Its default folder is not known until it starts."""
    run = composed.get("run")
    if not isinstance(run, DictConfig):  # the check of its type reports that
        return
    as_written = cast(dict[str, Any], OmegaConf.to_container(run))
    if not as_written.get("name"):
        run.name = escape_interpolations(config_sources.recipe_name or "rlx")
    if as_written.get("dir") is None:
        for key, value in flatten(cast(dict[str, Any], OmegaConf.to_container(composed))).items():
            if re.search(r"(?<!\\)\$\{run\.dir\}", str(value)):
                raise UserError(f"{key} refers to ${{run.dir}}, which is not set. Set run.dir.")


def _resolved(composed: DictConfig) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    except (InterpolationKeyError, UnsupportedInterpolationType) as error:
        raise UserError(f"{error.full_key}: {first_line(error)}. {KEEPING_A_DOLLAR}") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None


def _unused_vars(unresolved: dict[str, Any], config_sources: ConfigSources) -> list[str]:
    """Report the vars that nothing reads.

    A misspelt name on the command line would leave the recipe's value in force.
    """
    used = sorted(set(re.findall(r"vars\.[\w.-]*[\w-]", str(unresolved))))
    names = [path.removeprefix("vars.") for path in used]

    def is_used(key: str) -> bool:
        return any(f"{key}.".startswith(f"{path}.") or path.startswith(f"{key}.") for path in used)

    return [
        f"Nothing refers to ${{{key}}}. {suggest(key.removeprefix('vars.'), names)}".strip()
        for key in sorted(config_sources.command_line.values)
        if key.startswith("vars.") and not is_used(key)
    ]


def _warn_of_idle_keys(config: Config, config_sources: ConfigSources) -> None:
    typed = config_sources.keys_for_this_run
    for key, needs in idle_keys(config):
        if any(f"{name}.".startswith(f"{key}.") for name in typed):
            log.warning("%s has no effect without %s.", key, needs)
    if warning := idle_clip(config.algorithm, typed):
        log.warning(warning)


def _check_gpus_of_job(cluster: ClusterConfig) -> None:
    if cluster.submit and cluster.gpus_per_node is None:
        remedy = "Set cluster.gpus_per_node, here or in a site profile; 0 means the CPU."
        if cluster.nodes > 1:
            raise UserError(f"cluster.nodes={cluster.nodes}, but the job would ask for no GPU. {remedy}")
        log.warning("The job asks for no GPU. %s", remedy)
        cluster.gpus_per_node = 0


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
    """Return the defaults and the choices of all keys, none of which is anyone's secret."""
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


def _choose_length(config: Config, config_sources: ConfigSources) -> None:
    """Of run.steps and run.epochs, the one that was set last counts. Set in one place, the shorter does."""
    if not config.run.epochs or not config.algorithm.trains:
        return
    layers = [layer.values for layer in config_sources.layers if {"run.steps", "run.epochs"} & layer.values.keys()]
    if layers and "run.epochs" not in layers[-1]:
        config.run.epochs = None
    elif not layers or "run.steps" not in layers[-1]:
        config.run.steps = STEPS_FROM_EPOCHS


def _drop_callbacks_for_training(config: Config, config_sources: ConfigSources) -> None:
    """When a training recipe is evaluated, its callbacks would look for metrics that do not exist."""
    _, since_choice = config_sources.split_at_choice("algorithm")
    is_inherited = not any("run.callbacks" in layer.values for layer in since_choice)
    if config.run.callbacks and is_inherited and not config.algorithm.trains:
        log.warning("With algorithm=%s, the recipe's run.callbacks no longer apply.", config.algorithm.name)
        config.run.callbacks = []


def _validates_by_default(config: Config) -> bool:
    """env=reasoning_gym validates on tasks of its own, unless the run says where else its rows come from."""
    return isinstance(config.env, ReasoningGymConfig) and not (config.data.validates or config.data.sources)


def _entries(key: str, nodes: dict[str, Any], problems: list[str]) -> dict[str, Any]:
    """Return the typed entries of a mapping whose names the user chose. Null removes one that a recipe has."""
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


def _loggers(
    nodes: dict[str, Any], composed: DictConfig, config_sources: ConfigSources, problems: list[str]
) -> dict[str, Any]:
    """Return the loggers that are on: the built-in ones that were chosen, and any other that has a `_target_`."""
    before_choice, since_choice = config_sources.split_at_choice("logger")
    current = [*since_choice, *(layer for layer in config_sources.files if layer.group == "logger")]
    loggers = {}
    for name, node in nodes.items():
        key, schema = f"logger.{name}", LOGGERS.get(name, Component)
        is_chosen = OmegaConf.get_type(composed.logger, name) is schema
        has_target = isinstance(node, dict) and "_target_" in node
        was_turned_off = any(name in layer.names_below("logger") for layer in before_choice) and not any(
            name in layer.names_below("logger") for layer in current
        )
        if not is_chosen and was_turned_off:
            log.warning("With this choice of logger, the recipe's %s no longer applies.", key)
        elif is_chosen or has_target:
            gather_extra_arguments(key, schema, node, config_sources)
            if logger := _validate(schema, node, f"{key}.", problems):
                check_user_target(logger, key)
                loggers[name] = logger
        elif name in LOGGERS:
            problems.append(f"{key} is set, but that logger is off. Choose logger={name}, or remove its keys.")
        else:
            problems.append(unknown_key(key, node))
    return loggers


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
