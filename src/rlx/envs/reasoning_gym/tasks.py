"""Draws the distinct tasks of one split. They depend on the config alone, so every process draws the same."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlx.envs.reasoning_gym.catalog import Settings
from rlx.envs.reasoning_gym.library import BLOCK_SIZE, Entry, library_pool
from rlx.errors import UserError
from rlx.process.pool import KillablePool
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

_VALIDATION_ONE_IN = 5  # of all the questions that a data set can ask
_SECONDS_FOR_A_TASK = 60.0  # of processor time
_MAX_FAILED_DRAWS = 500  # in a row; after these a data set is taken to have no more tasks
_SECONDS_BETWEEN_NOTES = 15.0


def split_of(identity: str) -> str:
    """The task alone decides, so no choice of seed, size or settings can validate on a training task."""
    return "train" if derive_seed("reasoning_gym", identity) % _VALIDATION_ONE_IN else "validation"


@dataclass(frozen=True)
class Drawn:
    """This is what was drawn from one data set."""

    examples: list[Entry]  # the same for both splits, and a task in neither
    tasks: list[Entry]


async def draw_tasks(
    settings: Mapping[str, Settings], split: str, size: int, examples: int, seed: int
) -> dict[str, Drawn]:
    """Return the tasks of each data set. The data sets share `size` evenly, and each gets at least one task."""
    share, remainder = divmod(size, len(settings))
    pool = library_pool("reasoning-gym generator", settings, 1, _SECONDS_FOR_A_TASK)
    drawn = {}
    try:
        for position, name in enumerate(settings):
            shown = await _draw(pool, name, "train", examples, seed, ()) if examples else []
            if any(entry.reference is None for entry in shown):
                raise UserError(f"reasoning-gym has no reference answers for {name}. Set env.worked_examples=0.")
            count = max(1, share + 1 if position < remainder else share)
            drawn[name] = Drawn(shown, await _draw(pool, name, split, count, seed, shown))
    finally:
        await pool.close()
    return drawn


async def _draw(
    pool: KillablePool, name: str, split: str, count: int, seed: int, taken: Sequence[Entry]
) -> list[Entry]:
    entries: list[Entry] = []
    seen = {entry.identity for entry in taken}
    faults: Counter[str] = Counter()
    last_success = -1
    last_note = time.monotonic()
    for draw in itertools.count():
        if len(entries) == count or draw - last_success > _MAX_FAILED_DRAWS:
            break
        if time.monotonic() - last_note > _SECONDS_BETWEEN_NOTES:
            log.info("Generating %s tasks of %s: %d of %d.", split, name, len(entries), count)
            last_note = time.monotonic()
        block, index = divmod(draw, BLOCK_SIZE)
        block_seed = derive_seed(seed, name, split, block) % 2**31  # NumPy takes 32 bits, and the index is added
        try:
            entry = await pool.call("generate", name, block_seed, index)
            if isinstance(entry, str):
                faults[entry] += 1
            elif split_of(entry.identity) == split and entry.identity not in seen:
                seen.add(entry.identity)
                if (
                    entry.reference is None
                    or await pool.call("score", name, entry.pickled, entry.reference.strip()) == 1
                ):
                    entries.append(entry)
                    last_success = draw
                else:
                    faults["its scorer does not give its own reference answer the full reward"] += 1
        except TimeoutError:  # to pass over the task would make the rows depend on the machine's speed
            raise UserError(
                f"reasoning-gym took more than {_SECONDS_FOR_A_TASK:g} s to generate one task of {name}. "
                f"Choose an easier env.settings.{name}, or another env.seed."
            ) from None
    _report(name, split, len(entries), count, faults)
    return entries


def _report(name: str, split: str, found: int, wanted: int, faults: Counter[str]) -> None:
    cause = faults.most_common(1)[0][0] if faults else "they allow too few different questions"
    if not found:
        raise UserError(
            f"reasoning-gym gives no {split} task of {name} with these settings: {cause}. Change env.settings.{name}."
        )
    if faults:
        log.warning("%d %s tasks of %s are passed over, most often since %s.", faults.total(), split, name, cause)
    if found < wanted:
        log.warning(
            "%s has only %d different %s tasks, not %d. Widen env.settings.%s.", name, found, split, wanted, name
        )
