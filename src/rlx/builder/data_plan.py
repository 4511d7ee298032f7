"""This module writes the plan's lines about the data: what is read, and what is not."""

import re
from collections.abc import Iterable, Iterator

from rlx.config.identity import option_name
from rlx.config.rewards import RewardConfig
from rlx.config.schema import Config, to_dict
from rlx.config.sections import GENERATED
from rlx.data import benchmarks
from rlx.data.loading import UNNAMED, Data, sets_of
from rlx.data.mixture import Tasks
from rlx.data.tasks import TaskSet

_SHOW_TOOLS = ("math", "function", "prompts")  # the environments that show a row's tools to the model
_MAX_LISTED = 40
_MAX_NAME_CHARS = 200


def data_entries(config: Config, data: Data) -> dict[str, str]:
    """Return the text under each label."""
    rows = config.data
    trains_on_sources = UNNAMED not in sets_of(data.train) and rows.sources and not rows.train
    train = "data.sources" if trains_on_sources else rows.train or GENERATED
    origins = []
    if rows.validation:
        origins.append(rows.validation)
    elif rows.validation_fraction and not trains_on_sources:
        origins.append(f"held out of {train}")
    if rows.sources:
        origins.append("data.sources")
    validation = " and ".join(origins)
    first = f"the first {limit} of " if (limit := config.validation.max_prompts) else ""
    if not config.algorithm.trains:
        return {"evaluate": f"{first}{validation if rows.validates else train}: {_described(config, data.train)}"}
    described = _described(config, data.played_validation or data.validation)
    return {
        "train": f"{train}: {_described(config, data.train)}",
        "validation": f"{first}{validation}: {described}" if rows.validates else "none",
        "by reward": _reward_validation(config, data) if config.validates_by_reward else "",
    }


def _reward_validation(config: Config, data: Data) -> str:
    count, tokens = config.validation.samples_per_prompt, config.generation.max_new_tokens
    lines = [f"{count} {'answer' if count == 1 else 'answers'} of up to {tokens} tokens to each validation prompt"]
    written = "the chosen answer" if config.algorithm.name == "dpo" else "the demonstration"
    for source, tasks in sets_of(data.played_validation).items():
        if "answer" not in tasks.usage.columns_by_role():
            lines.append(f"the reference{f' of {source}' if source else ''} is taken from {written}")
    return "\n".join(lines)


def _described(config: Config, tasks: Tasks | None) -> str:
    lines = []
    for source, rows in sets_of(tasks).items():
        summary = _summary(config, source, rows)
        lines.append(f"{source}, {summary}" if source else summary)
        lines += [f"  {note}" for note in _notes(config, source, rows)]
    return "\n".join(lines) or "on the hub, and not read in a dry run"


def _summary(config: Config, source: str, tasks: TaskSet) -> str:
    roles = tasks.usage.columns_by_role()
    if not _shows_tools(config, source):
        roles.pop("tools", None)
    found = [f"{role} in {_listed(f'{name!r}' for name in names)}" for role, names in roles.items()]
    return f"{len(tasks):,} tasks ({', '.join(found) or 'rows as they are'})"


def _notes(config: Config, source: str, tasks: TaskSet) -> Iterator[str]:
    usage, roles = tasks.usage, tasks.usage.columns_by_role()
    columns = list(usage.unread) if roles else []
    if not _shows_tools(config, source):
        columns += roles.get("tools", [])
    if tasks.benchmarks:
        yield f"figures for each of: {_listed(tasks.benchmarks)}"
        columns = [name for name in columns if name != benchmarks.COLUMN]
    judged_columns = _judged_columns(config, source) if tasks.is_played else set()
    if judged := [name for name in columns if name.partition(".")[0] in judged_columns]:
        yield f"only for a judge's prompt: {_listed(judged)}"
    columns = [name for name in columns if name not in judged]
    if columns and tasks.is_played and (readers := _row_readers(config, source)):
        yield f"not in the prompt, but in the row that goes to {' and '.join(readers)}: {_listed(columns)}"
        columns = []
    if unused := [*columns, *usage.left_out]:
        yield f"unused: {_listed(unused)}"
    for what, count in usage.skipped_rows.items():
        yield f"rows that are left out as {what}: {count:,}"
    if usage.skipped_files:
        yield f"not read: {_listed(usage.skipped_files)}"


def _env_option(config: Config, source: str) -> str | None:
    """Return the name of the source's built-in environment, or None for a class of the user's."""
    return option_name("env", (source and config.data.sources[source].env) or config.env)


def _shows_tools(config: Config, source: str) -> bool:
    return not config.algorithm.samples or _env_option(config, source) in _SHOW_TOOLS


def _row_readers(config: Config, source: str) -> list[str]:
    """Return the code that is given the whole row, and may read any column of it."""
    env = (source and config.data.sources[source].env) or config.env
    option = _env_option(config, source)
    if option in ("function", "tools"):
        keys = to_dict(env)
        readers = [path for path in [keys.get("reward"), *keys.get("tools", ())] if path]
    elif option in ("math", "prompts"):
        readers = []
    else:
        readers = [f"env={option}" if option else env._target_]
    return readers + [reward.function for reward in _rewards(config, source) if reward.function]


def _judged_columns(config: Config, source: str) -> set[str]:
    prompts = [reward.prompt for reward in _rewards(config, source) if reward.url]
    return {name for prompt in prompts for name in re.findall(r"\{(\w+)", prompt or "")}


def _rewards(config: Config, source: str) -> list[RewardConfig]:
    rewards = config.rewards.values()
    return [reward for reward in rewards if not (source and reward.envs) or source in reward.envs]


def _listed(names: Iterable[str]) -> str:
    """Join names for the plan. A name comes from a file, so it may hold anything."""
    shown = [name[:_MAX_NAME_CHARS] if name.isprintable() else ascii(name[:_MAX_NAME_CHARS]) for name in names]
    more = f" and {len(shown) - _MAX_LISTED:,} more" if len(shown) > _MAX_LISTED else ""
    return ", ".join(shown[:_MAX_LISTED]) + more
