"""Opens the training and validation data of a run, and reports what is odd about them."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rlx.config.build import locate
from rlx.config.sections import GENERATED, DataConfig, RowsConfig
from rlx.data.columns import WholeRows, is_header
from rlx.data.mixture import Mixture, Tasks
from rlx.data.sources import Part, file_parts, hub_part, on_hub
from rlx.data.tasks import TaskOwner, TaskSet
from rlx.errors import UserError

log = logging.getLogger(__name__)


_READING = ("prompt_key", "answer_key", "prompt_template", "system_prompt")


@dataclass(frozen=True)
class Data:
    train: Tasks | None  # None only in a dry run, which downloads nothing
    validation: Tasks | None


def load_data(
    config: DataConfig,
    env: TaskOwner,
    *,
    download: bool = True,
    reader: type[WholeRows] | None = None,
    evaluating: bool = False,
    owners: Mapping[str, TaskOwner] | None = None,
) -> Data:
    """`owners` are the environments of `data.sources`. An evaluation's `train` is what it works through."""
    load = partial(_load_splits, download=download, reader=reader, evaluating=evaluating)
    if not config.sources:
        data = Data(*load(config, env, None))
    else:
        sources = {name: _inherit(own, config) for name, own in config.sources.items()}
        if evaluating and config.validates:  # the others have only training data
            sources = {name: own for name, own in sources.items() if own.validation or own.validation_fraction}
        loaded = {name: load(own, (owners or {})[name], name) for name, own in sources.items()}
        weights = {name: own.weight for name, own in config.sources.items()}
        train, validation = ({name: own for name, sets in loaded.items() if (own := sets[n])} for n in range(2))
        whole = len(train) == len(loaded)
        data = Data(Mixture(train, weights) if whole else None, Mixture(validation, weights) if validation else None)
    _report(data.train, data.validation)
    return data


def open_parts(name: str, key: str, config: RowsConfig, env: TaskOwner) -> Iterable[Part]:
    """The unchecked rows that `name` stands for, as the value of a `key` such as data.train."""
    kind, _, function = name.partition(":")
    if kind == GENERATED:
        split = key.rpartition(".")[2]
        generate = locate(function, key) if function else env.generate
        return [Part(f"generated {split} tasks, row", enumerate(generate(split), 1))]
    return [hub_part(name, key)] if on_hub(name) else file_parts(name, key, partial(is_header, config))


def _inherit(source: RowsConfig, config: DataConfig) -> RowsConfig:
    shared = (*_READING, *["validation_fraction"] * (not source.validation))
    return replace(source, **{name: getattr(config, name) for name in shared if not getattr(source, name)})


def _load_splits(
    config: RowsConfig,
    env: TaskOwner,
    source: str | None,
    *,
    download: bool,
    reader: type[WholeRows] | None,
    evaluating: bool,
) -> tuple[TaskSet | None, TaskSet | None]:
    section = f"data.sources.{source}" if source else "data"

    def load(split: str, name: str | None) -> TaskSet | None:
        key = f"{section}.{split}"
        if name is None or (on_hub(name) and not download):
            return None
        parts = open_parts(name, key, config, env)
        if not (tasks := TaskSet(f"{source}/{split}" if source else split, parts, config, env, reader, source)):
            remedy = "This environment makes no tasks of its own: name a file." if name == GENERATED else "Add some."
            raise UserError(f"{key}={name} has no rows. {remedy}")
        return tasks

    for name in _READING:
        if getattr(config, name) and not env.reads_prompts and not reader:
            raise UserError(f"{section}.{name} does not apply: this environment takes its rows as they are. Remove it.")
    if evaluating and config.validation:
        return load("validation", config.validation), None
    if not config.train and not env.generates_by_default:
        raise UserError(f"{section}.train is not set. Name a file, a glob or a hub data set, or choose a +recipe.")
    train, validation = load("train", config.train or GENERATED), load("validation", config.validation)
    if train and config.validation_fraction:
        train, validation = _hold_out(train, config.validation_fraction)
    return (validation or train, None) if evaluating else (train, validation)


def _hold_out(tasks: TaskSet, fraction: float) -> tuple[TaskSet, TaskSet]:
    """Split by the prompt's hash, so that copies of a prompt fall on one side, whatever the seed and row order."""
    distinct = np.unique(tasks.prompt_hashes)
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(f"data.validation_fraction={fraction} leaves none of {len(distinct)} prompts. Lower it.")
    held_out = tasks.prompt_hashes < distinct[count]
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
