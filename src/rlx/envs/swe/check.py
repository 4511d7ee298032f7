"""`python -m rlx.envs.swe.check`: grades each row of a run's data with its own patch, and with none."""

import argparse
import asyncio
import sys
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from rlx.config import overrides
from rlx.config.build import build_from_keys
from rlx.config.compose import load_config
from rlx.config.envs import SweConfig
from rlx.config.schema import Config
from rlx.config.sections import RowsConfig
from rlx.data.loading import open_rows
from rlx.data.raw_rows import RawRows
from rlx.envs.swe.env import SweEnv
from rlx.envs.swe.instance import Instance, MissingImageError
from rlx.envs.swe.pulling import ImagePuller
from rlx.envs.swe.script_runner import require_swebench
from rlx.errors import UserError, exit_on_error
from rlx.process.concurrency import cancel
from rlx.records import Reward, Row
from rlx.sandbox.base import SandboxLostError
from rlx.terminal import say


@dataclass(frozen=True)
class Split:
    """This is the training or the validation data of one source, with its environment."""

    key: str  # such as data.train
    name: str  # its value
    rows: RowsConfig
    env: SweConfig


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rlx.envs.swe.check",
        description="Check a run's data on this machine: each row's own patch must score 1, and no patch must score 0.",
    )
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE", help="the recipe and overrides of the run")
    parser.add_argument("--pull", action="store_true", help="download the images that env.image names and lacks")
    parser.add_argument("--output", type=Path, default=Path("checked"), help="the folder for the good rows (checked)")
    arguments = parser.parse_intermixed_args()
    with exit_on_error():
        splits = list(_splits(_compose(arguments.overrides)))
        if not splits:
            raise UserError("These arguments give env=swe no data. Name a recipe, or set env=swe and data.train.")
        bad = asyncio.run(_check_splits(splits, arguments.output, ImagePuller() if arguments.pull else None))
    sys.exit(1 if bad else 0)


def _compose(arguments: list[str]) -> Config:
    # As in a dry run, this machine need not have what the training itself needs.
    arguments = [*map(overrides.as_hydra_takes, arguments), "dry_run=true"]
    with overrides.plain_errors():
        if not overrides.recipe_names(overrides.parse(arguments)):
            arguments.insert(0, "model.name=never/loaded")  # a config needs one, and the check does not
    return load_config(arguments)


def _splits(config: Config) -> Iterator[Split]:
    sections = [(f"data.sources.{name}", rows, rows.env or config.env) for name, rows in config.data.sources.items()]
    for section, rows, env in sections or [("data", config.data, config.env)]:
        for split in ("train", "validation"):
            if isinstance(env, SweConfig) and (name := getattr(rows, split)):
                yield Split(f"{section}.{split}", name, rows, env)


async def _check_splits(splits: list[Split], output: Path, puller: ImagePuller | None) -> int:
    """Writes the good rows of each split to a file, and returns the number of bad ones."""
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {output}: {error.strerror}. Name another with --output.") from None
    all_bad = 0
    good_rows_only = []
    for split in splits:
        path = output / f"{split.key.removeprefix('data.')}.jsonl"
        good, bad = await _check_split(split, path, puller)
        print(f"{split.key}: {good} of {good + bad} rows are good.", flush=True)
        all_bad += bad
        if good and bad:
            good_rows_only.append(overrides.write(split.key, path))
    if good_rows_only:
        print(f"To go on with the good rows, add: {' '.join(good_rows_only)}")
    return all_bad


async def _check_split(split: Split, path: Path, puller: ImagePuller | None) -> tuple[int, int]:
    env: SweEnv = build_from_keys(split.env)
    parts = open_rows(split.name, split.key, split.rows, env)
    good = bad = 0
    partial = path.with_suffix(".partial")  # the data may be the output of an earlier check
    try:
        with partial.open("wb") as file:
            async for origin, row, problem in _check_rows(env, parts, puller):
                if problem:
                    bad += 1
                    say(f"{origin}: " + problem.replace("\n", "\n    "))
                else:
                    good += 1
                    file.write(to_json(row, fallback=str, bytes_mode="base64") + b"\n")
                if (good + bad) % 100 == 0:
                    print(f"{split.key}: {good + bad} rows are checked so far.", file=sys.stderr)
        if good:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        await env.close()
    if not good + bad:
        raise UserError(f"{split.key}={split.name} has no rows. Add some.")
    return good, bad


async def _check_rows(
    env: SweEnv, parts: Iterable[RawRows], puller: ImagePuller | None
) -> AsyncIterator[tuple[str, Any, str | None]]:
    """Several rows are checked at a time, and come back in their order."""

    async def check_one(origin: str, row: Any) -> tuple[str, Any, str | None]:
        if not isinstance(row, dict):
            return origin, row, "a row must be an object."
        named = f"{origin} ({row['instance_id']})" if row.get("instance_id") else origin
        try:
            return named, row, await _find_problem(env, await _read(env, row, puller))
        except (ValueError, RuntimeError, SandboxLostError) as error:
            return named, row, str(error)

    pending: deque[asyncio.Task[tuple[str, Any, str | None]]] = deque()
    try:
        for part in parts:
            for number, row in part.rows:
                pending.append(asyncio.create_task(check_one(f"{part.label} {number}", row)))
                if len(pending) >= 4 * env.max_concurrent:  # enough to keep the sandboxes busy behind a slow row
                    yield await pending.popleft()
        while pending:
            yield await pending.popleft()
    finally:
        await cancel(pending)


async def _read(env: SweEnv, row: Row, puller: ImagePuller | None) -> Instance:
    if isinstance(problem := row.get("problem_statement"), str) and not problem.strip():
        raise ValueError("its problem_statement is empty.")
    try:
        return env.instance(row)
    except MissingImageError as missing:
        if not puller:
            raise
        await puller.pull(missing.url, missing.path)
    return env.instance(row)


async def _find_problem(env: SweEnv, instance: Instance) -> str | None:
    if not instance.patch:
        return "it has no 'patch', so nothing shows that it can be solved."
    if instance.eval_script:
        require_swebench()
        await env.grader.scripts.check_log_parser(instance.eval_script.log_parser)
    fixed = await env.grader.grade(instance, await env.grader.reference_changes(instance), with_control=False)
    if fixed.value != 1:
        return f"its own patch scores 0.\n{_explain(fixed)}"
    if (await env.grader.grade(instance, {})).value != 0:
        return "it scores 1 with no patch."
    return None


def _explain(reward: Reward) -> str:
    lines = [f"Not passed: {', '.join(reward.info['not_passed'][:5])}"]
    if reward.info["ignored"]:
        lines.append(f"Changes that were ignored: {', '.join(reward.info['ignored'][:5])}")
    return "\n".join([*lines, *reward.info["tests"].strip().splitlines()[-10:]])


if __name__ == "__main__":
    main()
