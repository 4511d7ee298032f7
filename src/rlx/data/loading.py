"""Opens the training and validation data of a run, and reports what is odd about them."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlx.config.build import locate
from rlx.config.sections import GENERATED, DataConfig
from rlx.data.columns import is_header
from rlx.data.sources import Part, file_parts, hub_part, on_hub
from rlx.data.tasks import TaskOwner, TaskSet
from rlx.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    train: TaskSet | None  # None only in a dry run, which downloads nothing
    validation: TaskSet | None


def load_data(config: DataConfig, env: TaskOwner, *, download: bool = True) -> Data:
    def load(split: str, name: str | None) -> TaskSet | None:
        key = f"data.{split}"
        parts: Iterable[Part]
        if name is None or (on_hub(name) and not download):
            return None
        kind, _, function = name.partition(":")
        if kind == GENERATED:
            generate = locate(function, key) if function else env.generate
            parts = [Part(f"generated {split} tasks, row", enumerate(generate(split), 1))]
        else:
            parts = [hub_part(name, key)] if on_hub(name) else file_parts(name, key, partial(is_header, config))
        if not (tasks := TaskSet(split, parts, config, env)):
            remedy = "This environment makes no tasks of its own: name a file." if name == GENERATED else "Add some."
            raise UserError(f"{key}={name} has no rows. {remedy}")
        return tasks

    for name in ("prompt_key", "answer_key", "prompt_template", "system_prompt"):
        if getattr(config, name) and not env.reads_prompts:
            raise UserError(f"data.{name} does not apply: this environment takes its rows as they are. Set it to null.")
    if not config.train and not env.generates_by_default:
        raise UserError("data.train is not set. Name a file, a glob or a hub data set, or choose a +recipe.")
    train, validation = load("train", config.train or GENERATED), load("validation", config.validation)
    if train and config.validation_fraction:
        train, validation = _hold_out(train, config.validation_fraction)
    _report(train, validation)
    return Data(train, validation)


def _hold_out(tasks: TaskSet, fraction: float) -> tuple[TaskSet, TaskSet]:
    """Split by the prompt's hash, so that copies of a prompt fall on one side, whatever the seed and row order."""
    distinct = np.unique(tasks.prompt_hashes)
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(f"data.validation_fraction={fraction} leaves none of {len(distinct)} prompts. Lower it.")
    held_out = tasks.prompt_hashes < distinct[count]
    return tasks.select(~held_out), tasks.select(held_out)


def _report(train: TaskSet | None, validation: TaskSet | None) -> None:
    for name, tasks in (("training", train), ("validation", validation)):
        if tasks and (repeats := np.count_nonzero(np.diff(np.sort(tasks.prompt_hashes)) == 0)):
            log.warning("%d of %d %s prompts are duplicates of others. All are kept.", repeats, len(tasks), name)
    if train and validation and (shared := np.isin(validation.prompt_hashes, train.prompt_hashes).sum()):
        log.warning(
            "%d of %d validation prompts overlap with the training data, which flatters val/reward. All are kept.",
            shared,
            len(validation),
        )
