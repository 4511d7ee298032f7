"""Opens the training and validation data of a run, and reports what is odd about them."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rlx.config.build import locate
from rlx.config.sections import GENERATED, DataConfig, RowsConfig, SourceConfig
from rlx.data.layouts import Separator, is_header
from rlx.data.mixture import Mixture, Tasks
from rlx.data.raw_rows import RawRows
from rlx.data.sources import on_hub, read_files, read_from_hub, read_given
from rlx.data.tasks import MakeLayout, ReadOptions, TaskOwner, TaskSet, line_break
from rlx.data.values import as_json
from rlx.errors import UserError

log = logging.getLogger(__name__)

UNNAMED = ""  # among the sources, the rows of data.train and data.validation

_READING_KEYS = ("prompt_key", "answer_key", "chosen_key", "rejected_key", "prompt_template", "system_prompt")


@dataclass(frozen=True)
class Data:
    """This is a run's data: its training tasks and its validation tasks."""

    train: Tasks | None  # None only in a dry run, which downloads nothing
    validation: Tasks | None
    unread: tuple[str, ...] = ()  # what a dry run left on the hub
    played_validation: Tasks | None = None  # under validation.by_reward, the validation rows as an environment's tasks


def load_data(
    config: DataConfig,
    env: TaskOwner,
    *,
    download: bool = True,
    reader: MakeLayout | None = None,
    evaluating: bool = False,
    owners: Mapping[str, TaskOwner] | None = None,
    max_prompts: int | None = None,
    part_separator: Separator = line_break,
) -> Data:
    """Reads and checks a run's data. For an evaluation, `train` holds the tasks that it works through.

    `owners` are the environments of `data.sources`.
    """
    owners = {UNNAMED: env, **(owners or {})}
    options = ReadOptions(config, reader, part_separator)
    train: dict[str, TaskSet] = {}
    validation: dict[str, TaskSet] = {}
    unread: list[str] = []
    has_all_training_data = True
    for name, rows in _sections(config, owners, evaluating).items():
        owner = owners[name]
        _check_reading_keys(rows, owner, name, options)
        loaded: dict[str, TaskSet] = {}
        splits = _splits(rows, owner, name, evaluating)
        for split, location in splits.items():
            if on_hub(location) and not download:
                unread.append(location)
                if split != "validation" or evaluating:
                    has_all_training_data = False
            else:
                loaded[split] = _load(rows, owner, name, split, location, options)
        if "train" in loaded and rows.validation_fraction:
            loaded["train"], loaded["validation"] = _hold_out(loaded["train"], rows.validation_fraction)
        if evaluating and loaded:
            loaded = {"validation": loaded.get("validation") or loaded["train"]}
        if "train" in loaded:
            train[name] = loaded["train"]
        if "validation" in loaded:
            validation[name] = loaded["validation"].by_benchmark(max_prompts)
    weights = {UNNAMED: 1.0} | {name: source.weight for name, source in config.sources.items()}
    held_out = _joined(validation, weights, max_prompts)
    if evaluating:
        data = Data(held_out if has_all_training_data else None, None, tuple(unread))
    else:
        data = Data(_joined(train, weights) if has_all_training_data else None, held_out, tuple(unread))
    _report(data.train, data.validation)
    return data


def replay_generation(config: DataConfig, owners: Mapping[str, TaskOwner], evaluating: bool) -> None:
    """Have new instances of the environments generate their rows too, since they may take notes meanwhile."""
    for name, rows in _sections(config, owners, evaluating).items():
        for split, location in _splits(rows, owners[name], name, evaluating).items():
            if location == GENERATED:
                deque(owners[name].generate(split), maxlen=0)


def for_new_envs(data: Data, config: DataConfig, owners: Mapping[str, TaskOwner], evaluating: bool) -> Data:
    """Return the data as it was read, for new instances of its environments. No file is read again."""
    replay_generation(config, owners, evaluating)

    def for_new_env(tasks: Tasks | None) -> Tasks | None:
        sets = [each.for_env(owners[name]) for name, each in sets_of(tasks).items()]
        return tasks.with_sets(sets) if isinstance(tasks, Mixture) else next(iter(sets), None)

    played_validation = for_new_env(data.played_validation)
    return Data(for_new_env(data.train), for_new_env(data.validation), played_validation=played_validation)


def with_played_validation(data: Data, answer_key: str | None, max_prompts: int | None) -> Data:
    """Return supervised data whose validation rows are also there as tasks, in the same order."""
    sets = {name: tasks.as_played(answer_key) for name, tasks in sets_of(data.validation).items()}
    return replace(data, played_validation=_joined(sets, dict.fromkeys(sets, 1.0), max_prompts))


def sets_of(tasks: Tasks | None) -> dict[str, TaskSet]:
    """Return the task sets in these tasks, by the names of their sources."""
    if isinstance(tasks, Mixture):
        return dict(zip(tasks.names, tasks.sets, strict=True))
    return {UNNAMED: tasks} if tasks else {}


def only_validates(source: RowsConfig, env: TaskOwner) -> bool:
    """Return whether this is a source with nothing to train on."""
    if not isinstance(source, SourceConfig) or source.train or not source.validation:
        return False
    return not env.generates_by_default or not source.weight


def has_unnamed_rows(config: DataConfig, owners: Mapping[str, TaskOwner], evaluating: bool) -> bool:
    """Return whether the run reads data.train or data.validation, beside any sources."""
    if not config.sources:
        return True
    if evaluating:
        return bool(config.validation or (config.train and config.validation_fraction))
    return all(only_validates(source, owners[name]) for name, source in config.sources.items())


def open_rows(name: str, key: str, config: RowsConfig, env: TaskOwner, select_split: bool = True) -> Iterable[RawRows]:
    """Return the unchecked rows that `name` stands for, as the value of a `key` such as data.train."""
    kind, _, function = name.partition(":")
    if kind == GENERATED:
        split = key.rpartition(".")[2]
        generate = locate(function, key) if function else env.generate
        if not callable(generate):
            return [read_given(generate, key)]
        return [RawRows(f"generated {split} tasks, row", enumerate(generate(split), 1), as_json)]
    if on_hub(name):
        return [read_from_hub(name, key)]
    return read_files(name, key, partial(is_header, config), select_split=select_split)


def _sections(config: DataConfig, owners: Mapping[str, TaskOwner], evaluating: bool) -> dict[str, RowsConfig]:
    """Return the parts of the config that name rows for this run, by source."""
    sections = {name: _inherit(source, config) for name, source in config.sources.items()}
    if evaluating and config.validates:  # the others have only training data
        sections = {name: rows for name, rows in sections.items() if rows.validation or rows.validation_fraction}
    if has_unnamed_rows(config, owners, evaluating):
        return {UNNAMED: config} | sections
    if not evaluating and (config.train or config.validation):
        name = next(name for name, source in config.sources.items() if not only_validates(source, owners[name]))
        raise UserError(
            f"data.sources.{name} generates training tasks, so it takes the place of data.train and data.validation. "
            "Move those to a source, or set its weight to 0 to only validate on it."
        )
    return sections


def _inherit(source: RowsConfig, config: DataConfig) -> RowsConfig:
    shared = _READING_KEYS if source.validation else (*_READING_KEYS, "validation_fraction")
    return replace(source, **{name: getattr(config, name) for name in shared if not getattr(source, name)})


def _key(source: str, name: str) -> str:
    return f"data.sources.{source}.{name}" if source else f"data.{name}"


def _check_reading_keys(config: RowsConfig, env: TaskOwner, source: str, options: ReadOptions) -> None:
    for name in _READING_KEYS:
        if getattr(config, name) and not env.reads_prompts and not options.layout:
            raise UserError(
                f"{_key(source, name)} does not apply: this environment takes its rows as they are. Remove it."
            )


def _splits(config: RowsConfig, env: TaskOwner, source: str, evaluating: bool) -> dict[str, str]:
    """Return where the rows of each split are."""
    validation = {"validation": config.validation} if config.validation else {}
    if (evaluating and validation) or only_validates(config, env):
        return validation
    if not config.train and not env.generates_by_default:
        raise UserError(
            f"{_key(source, 'train')} is not set. Name a file, a glob or a hub data set, or choose a +recipe."
        )
    return {"train": config.train or GENERATED} | validation


def _load(config: RowsConfig, env: TaskOwner, source: str, split: str, location: str, options: ReadOptions) -> TaskSet:
    key = _key(source, split)
    raw_rows = open_rows(location, key, config, env, options.data.select_split)
    tasks = TaskSet(f"{source}/{split}" if source else split, raw_rows, config, env, options, source)
    if not tasks:
        remedy = "This environment makes no tasks of its own: name a file." if location == GENERATED else "Add some."
        skipped = "".join(f" but {what}" for what in tasks.usage.skipped_rows)
        raise UserError(f"{key}={location} has no rows{skipped}. {remedy}")
    return tasks


def _joined(sets: dict[str, TaskSet], weights: dict[str, float], max_prompts: int | None = None) -> Tasks | None:
    if not sets or list(sets) == [UNNAMED]:
        return sets.get(UNNAMED)
    return Mixture(sets, weights, max_prompts)


def _hold_out(tasks: TaskSet, fraction: float) -> tuple[TaskSet, TaskSet]:
    """Split by the prompt's hash, so that copies of a prompt fall on one side, whatever the seed and row order."""
    hashes = tasks.hold_out_hashes
    distinct = np.unique(hashes)
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(f"data.validation_fraction={fraction} leaves none of {len(distinct)} prompts. Lower it.")
    held_out = hashes < distinct[count]
    return tasks.select(~held_out), tasks.select(held_out)


def _report(train: Tasks | None, validation: Tasks | None) -> None:
    for name, tasks in (("training", train), ("validation", validation)):
        if tasks and (repeats := np.count_nonzero(np.diff(np.sort(tasks.prompt_hashes)) == 0)):
            log.warning("%d of %d %s prompts are duplicates of others. All are kept.", repeats, len(tasks), name)
    if train and validation and (shared := np.isin(validation.prompt_hashes, train.prompt_hashes).sum()):
        log.warning(
            "%d of %d validation prompts overlap with the training data, which flatters their metrics. All are kept.",
            shared,
            len(validation),
        )
