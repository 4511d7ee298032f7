"""A run's identity is what it learns, as opposed to how long it runs, where, and what it logs. A resume compares it."""

import ast
import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rlx.config.fields import Component
from rlx.config.fingerprints import CODE_KEYS, comparable, describe_change, is_same
from rlx.config.history import FIRST_RELEASE_OPTIONS
from rlx.config.rewards import CustomRewardConfig
from rlx.config.schema import GROUPS, Config, flatten, to_dict
from rlx.config.upgrades import earlier_values, generic_key, with_current_paths

MODELS = "models"  # in an identity: the record of each model's content, by the key that names the model
ADAPTER_BASE = "the base of the adapter"  # among those records, where model.name is an adapter
_MOST_FILES_SHOWN = 3
_LEARNED = (
    *("model.", "data.", "env.", "algorithm.", "optim.", "run.seed", "rollout.max_turns", "rollout.failure_reward"),
    *("generation.max_new_tokens", "generation.temperature", "generation.stop", "rewards."),
    *("generation.order", "generation.block_size", "generation.steps_per_block", "run.callbacks"),
    *("generation.top_p", "generation.top_k", "generation.thinking_budget"),
)
_OF_TRAINING = ("policy.freeze_router", "policy.router_replay", "policy.router_bias_rate", "policy.router_balance_coef")
_FREE = (
    *("data.validation", "algorithm.max_filtered_batches", "model.trust_remote_code", "model.save_dtype"),
    *("validation.by_reward", "validation.answer_key"),  # an evaluation reads neither
    *("env.workers", "env.url", "env.python", "env.venvs", "env.start_timeout", "env.repos"),
    *("env.sandbox.backend", "env.sandbox.url", "env.sandbox.python", "env.sandbox.max_concurrent"),
    "env.sandbox.overlay",
    "algorithm.quantized_sampler",  # it follows the engine, which a resume may change
    *(
        "data.train",
        "rewards.url",
        "rewards.api_key_env",
        "rewards.max_concurrent",
        "rewards.retries",
        "rewards.timeout",
        "rewards.patience",
    ),
)

_SUPERVISED = ("sft", "dpo", "rm")
_OF_EPISODES = ("env", "rewards", "reward code", "reward imports", "rollout", "generation")
_OF_MASKED_TRAINING = ("generation.max_new_tokens", "generation.block_size")


def identity(config: Config, contents: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a resume compares.

    `contents` stands in for what the config only names, such as the data and the reward's code.
    """
    keys = flatten(to_dict(config)) | {"policy.freeze_router": config.freezes_router}  # as it acts, not as written
    compared = {key: value for key, value in keys.items() if is_compared(key, trains=config.algorithm.trains)}
    for name, reward in config.rewards.items():
        if isinstance(reward, CustomRewardConfig):  # its arguments may have the names of a judge's free keys
            compared |= flatten(reward.extra_arguments, f"rewards.{name}.")
    components = {"algorithm": config.algorithm, "env": config.env}
    components |= {f"data.sources.{name}.env": source.env for name, source in config.data.sources.items() if source.env}
    for key, component in components.items():
        if option := option_name(key.rpartition(".")[2], component):
            del compared[f"{key}._target_"]
            compared[key] = option
    return compared | contents


def is_compared(key: str, *, trains: bool) -> bool:
    return key.startswith((*_LEARNED, *(_OF_TRAINING if trains else ["validation."]))) and generic_key(key) not in _FREE


def option_name(group: str, component: Component) -> str | None:
    """Return the name of the built-in option that has this class, or None for a class of the user's."""
    options = {name: schema for name, schema in GROUPS[group].items() if schema._target_ == component._target_}
    chosen = [name for name, schema in options.items() if type(component) is schema]  # options may share a class
    return next(iter(chosen or options), None)


def differences(stored: dict[str, Any], now: dict[str, Any], *, by_reward: bool = False) -> Iterator[str]:
    """Yield the lines that show how an identity differs from one that this or any earlier rlx stored.

    With `by_reward`, the episodes by which a supervised run validates count too.
    """
    return (line for _, line in _changes(stored, now, by_reward))


def changed_keys(stored: dict[str, Any], now: dict[str, Any], *, by_reward: bool = False) -> list[str]:
    """Return the keys of the `differences`."""
    return list(dict.fromkeys(key for key, _ in _changes(stored, now, by_reward)))


def _changes(stored: dict[str, Any], now: dict[str, Any], by_reward: bool) -> Iterator[tuple[str, str]]:
    before = earlier_values(now) | with_current_paths(_with_option_names(stored))
    if now.get("algorithm") in _SUPERVISED and not by_reward:
        before, now = _without_episode_settings(before), _without_episode_settings(now)
    yield from _changed_models(before, now)
    by_content = before.get(MODELS, {}).keys() & now.get(MODELS, {}).keys()  # their names may change
    if "model.name" in by_content:
        by_content.add("model.revision")
    for key in sorted((before.keys() | now.keys()) - {MODELS, *by_content}):
        old, new = before.get(key), now.get(key)
        if is_same(key, old, new):
            continue
        if key in CODE_KEYS and _is_same_code(comparable(key, old or ""), comparable(key, new or "")):
            continue
        yield from ((key, line) for line in _shown_change(key, *describe_change(key, old, new)))


def _shown_change(key: str, old: Any, new: Any) -> Iterator[str]:
    if key in ("reward imports", "plug-in imports"):
        yield from _changed_imports(key.removesuffix(" imports"), old or {}, new or {})
    elif isinstance(old, str) and isinstance(new, str) and "\n" in old + new:
        changes = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm=""))[3:]
        yield from (f"{key}:", *(f"  {line}" for line in changes[:20]))
    else:
        yield f"{key}: {old} -> {new}"


def _without_episode_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A run that trains on written answers plays episodes only to validate. Generated rows count by their content."""

    def is_learned(key: str) -> bool:
        if key in _OF_MASKED_TRAINING:
            return bool(settings.get("model.masked"))
        return re.sub(r"^data\.sources\.[^.]+\.", "", key).partition(".")[0] not in _OF_EPISODES

    models = {key: record for key, record in settings.get(MODELS, {}).items() if is_learned(key)}
    return {key: value for key, value in settings.items() if is_learned(key)} | {MODELS: models}


def is_other_model(key: str, stored: dict[str, Any], now: dict[str, Any]) -> bool:
    """Return whether the model under a key has changed: by content where both record that, and else by name."""
    if (before := stored.get(MODELS, {}).get(key)) and (after := now.get(MODELS, {}).get(key)):
        return bool(differing_files(before, after))
    return not is_same(key, stored.get(key), now.get(key))


def differing_files(stored: dict[str, Any], now: dict[str, Any]) -> str:
    """Name the files in which two records of a model differ. The text is empty if they are of one model."""
    if stored["commit"] and stored["commit"] == now["commit"]:
        return ""
    before, after = stored["files"], now["files"]
    names = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    more = len(names) - _MOST_FILES_SHOWN
    return ", ".join(names[:_MOST_FILES_SHOWN]) + (f" and {more} more files" if more > 0 else "")


def _changed_models(stored: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key in sorted(stored.get(MODELS, {}).keys() & now.get(MODELS, {}).keys()):
        if names := differing_files(stored[MODELS][key], now[MODELS][key]):
            old, new = stored.get(key), now.get(key)
            subject = f"{key}: {old} -> {new}, which" if old != new else f"{key}: {new}" if new else key
            yield key, f"{subject} is not the model that the run began with: it has changed in {names}"


def _changed_imports(kind: str, stored: dict[str, str], now: dict[str, str]) -> Iterator[str]:
    """Name the imported modules that have changed.

    An import that was added or removed shows as a change of the module that holds the statement.
    """
    for name in sorted(stored.keys() & now.keys()):
        if stored[name] != now[name]:
            yield f"{kind} code: the imported module {name} has changed"


def _with_option_names(stored: dict[str, Any]) -> dict[str, Any]:
    """The first release stored class paths, and diffu_grpo had the same one as grpo."""
    named = dict(stored)
    for key, value in stored.items():
        if generic_key(key) in ("algorithm._target_", "env._target_") and value in FIRST_RELEASE_OPTIONS:
            del named[key]
            named[key.removesuffix("._target_")] = FIRST_RELEASE_OPTIONS[value]
    if named.get("algorithm") == "grpo" and "algorithm.prompt_mask" in named:
        named["algorithm"] = "diffu_grpo"
    return named


def _is_same_code(first: str, second: str) -> bool:
    """The stored text comes from `ast.unparse`, whose quotes and brackets differ between versions of Python."""
    try:
        return ast.dump(ast.parse(first)) == ast.dump(ast.parse(second))
    except SyntaxError:  # an environment's `source_code` may return any text
        return False


def differing_keys(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys that differ among flat configs, apart from the keys that only name a run."""
    keys = dict.fromkeys(key for config in configs for key in config if key not in ("run.dir", "run.name"))
    earlier = earlier_values(keys)
    return [key for key in keys if len({repr(config.get(key, earlier.get(key))) for config in configs}) > 1]
