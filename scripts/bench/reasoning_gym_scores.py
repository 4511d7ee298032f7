"""What reasoning-gym's scorers give, through rlx, for right, empty and wrong answers. It prints a line a data set."""

import argparse
import asyncio
from statistics import fmean

from reasoning_gym.factory import DATASETS

from rlx.envs.reasoning_gym.catalog import REFUSED, checked_settings
from rlx.envs.reasoning_gym.library import BLOCK_SIZE, Entry, library_pool
from rlx.process.pool import KillablePool


async def mean_score(pool: KillablePool, name: str, entries: list[Entry], answers: list[str | None]) -> float:
    pairs = [(entry, answer) for entry, answer in zip(entries, answers, strict=True) if answer is not None]
    scores = [await pool.call("score", name, entry.pickled, answer.strip()) for entry, answer in pairs]
    return fmean(0 if isinstance(score, str) else score for score in scores) if scores else float("nan")


async def survey(names: list[str], count: int) -> None:
    pool, other = (library_pool("library", checked_settings(names, {}), 1, 60.0) for _ in range(2))
    print(f"{'data set':28} generated same-again reference     empty  nonsense  next-row")
    try:
        for name in names:
            positions = [(1000 * (number // BLOCK_SIZE), number % BLOCK_SIZE) for number in range(count)]
            made = [await pool.call("generate", name, *position) for position in positions]
            again = [await other.call("generate", name, *position) for position in positions]
            pairs = [(entry, copy) for entry, copy in zip(made, again, strict=True) if isinstance(entry, Entry)]
            same = sum((entry.question, entry.reference) == (copy.question, copy.reference) for entry, copy in pairs)
            entries = [entry for entry, _ in pairs]
            references = [entry.reference for entry in entries]
            replies = [
                references,
                [""] * len(entries),
                ["I do not know."] * len(entries),
                references[1:] + references[:1],
            ]
            scores = [await mean_score(pool, name, entries, answers) for answers in replies]
            print(f"{name:28} {len(entries):9} {same:10}", *(f"{score:9.3f}" for score in scores), flush=True)
    finally:
        await asyncio.gather(pool.close(), other.close())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=sorted(DATASETS.keys() - REFUSED.keys()))
    parser.add_argument("--tasks", type=int, default=50, help="for each data set")
    arguments = parser.parse_args()
    asyncio.run(survey(arguments.datasets, arguments.tasks))
