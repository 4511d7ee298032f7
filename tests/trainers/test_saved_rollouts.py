"""Rollouts are written beside the loop, may be thinned, and are on the disk for whoever counts on them."""

import asyncio
import errno
import gc
import json
import os
import re
import signal
import threading
import time
import weakref
from collections import Counter
from pathlib import Path

import pytest

from rlx.artifacts.rollout_writer import RolloutWriter
from rlx.artifacts.rollouts import Rollouts
from rlx.config.sections import RunConfig
from rlx.generation.engines import Engines
from rlx.records import Group, ScoredEpisode, Task
from rlx.rollout.collector import RolloutCollector
from tests.support.browser import browse
from tests.support.runs import assert_same_run, checkpoints, metrics, read_jsonl, weights


def episodes(groups=1, size=2):
    played = [Group(Task(str(n), "", [], None, {}, ""), 0, "scored") for n in range(groups)]
    return [ScoredEpisode(group, None, 0.0) for group in played for _ in range(size)]


def saved_files(folder="run"):
    return sorted(path.name for path in Path(folder, "rollouts").glob("*"))


def slow_down_writes(patch=setattr, seconds=0.3):
    real = Rollouts.write
    patch(Rollouts, "write", lambda *args, **kwargs: time.sleep(seconds) or real(*args, **kwargs))


def test_one_file_is_written_at_a_time_and_the_loop_waits_only_for_the_one_before():
    begun, may_end = [], {1: asyncio.Event(), 2: asyncio.Event()}

    async def write(file):
        begun.append(file.step)
        await may_end[file.step].wait()

    async def is_done(task):
        return bool((await asyncio.wait([task], timeout=0.02))[0])

    async def main():
        writer = RolloutWriter(RunConfig(), write)
        writer.begin_training(1, episodes())
        assert await is_done(asyncio.create_task(writer.make_room()))
        writer.begin_training(2, episodes())
        room, everything = asyncio.create_task(writer.make_room()), asyncio.create_task(writer.wait())
        assert (await is_done(room), begun) == (False, [1])
        may_end[1].set()
        await room
        assert (await is_done(everything), begun) == (False, [1, 2])
        may_end[2].set()
        await everything

    asyncio.run(main())


def test_each_group_is_as_likely_to_be_saved_as_any_other():
    counts = Counter()

    async def write(file):
        members = Counter(rollout.group.task.id for rollout in file.rollouts)
        assert list(members.values()) == [2, 2, 2]
        counts.update(members.keys())

    async def main():
        writer = RolloutWriter(RunConfig(save_rollout_groups=3), write)
        for step in range(1, 1001):
            writer.begin_training(step, episodes(groups=10))
            await writer.wait()

    asyncio.run(main())
    assert len(counts) == 10
    assert all(250 < count < 350 for count in counts.values())  # 300, with a deviation of 14.5


def test_the_sync_does_not_wait_for_the_rollouts(rlx, small, monkeypatch):
    has_synced, real_write, real_sync = threading.Event(), Rollouts.write, Engines.sync

    def write(*args, **kwargs):
        assert has_synced.wait(60)
        real_write(*args, **kwargs)

    async def sync(self, step):
        await real_sync(self, step)
        if step:
            has_synced.set()

    monkeypatch.setattr(Rollouts, "write", write)
    monkeypatch.setattr(Engines, "sync", sync)
    assert "After (reward" in rlx(*small, "run.steps=1", "checkpoint.every=0")
    assert "training, step 1" in Path("run/report.html").read_text()


def count_rollouts(step, metrics):
    return {"saved": len(read_jsonl(f"run/rollouts/step_{step}.jsonl"))}


class CountingLogger:
    def __init__(self, config, *, run):
        self._folder = run.folder

    def log(self, metrics):
        assert len(read_jsonl(self._folder / f"rollouts/step_{metrics['step']}.jsonl")) == 12

    def close(self, failed):
        pass


@pytest.mark.parametrize(
    "reader",
    [
        [f"run.callbacks=[{__name__}.count_rollouts]"],
        ["logger=tensorboard", f"logger.tensorboard._target_={__name__}.CountingLogger"],
    ],
)
def test_the_users_code_finds_the_rollouts_of_its_step(rlx, small, monkeypatch, reader):
    slow_down_writes(monkeypatch.setattr)
    rlx(*small, "run.steps=1", *reader)
    assert metrics("run")[0].get("saved", 12) == 12


def die_once_a_checkpoint_is_complete():
    slow_down_writes(seconds=1)
    real = Path.rename

    def rename(path, target):
        renamed = real(path, target)
        if target.name == "step_1":
            os.kill(os.getpid(), signal.SIGKILL)
        return renamed

    Path.rename = rename


@pytest.mark.system
def test_a_checkpoint_is_complete_only_after_its_rollouts(rlx, child, small):
    arguments = [*small, "checkpoint.every=1"]
    rlx(*arguments, "run.dir=unbroken")
    assert child(*arguments, prepare=die_once_a_checkpoint_is_complete).result().status == -signal.SIGKILL
    assert "from step 1" in rlx(*arguments)
    assert saved_files() == saved_files("unbroken")
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("every", [0, 1])
def test_a_full_disk_ends_the_run_and_no_checkpoint_lacks_its_rollouts(rlx, small, monkeypatch, every):
    real = Rollouts.write

    def write(self, step, lines, **kind):
        if step == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(self, step, lines, **kind)

    monkeypatch.setattr(Rollouts, "write", write)
    output = rlx(*small, f"checkpoint.every={every}", status=1)
    assert "Cannot write to run: No space left on device" in output
    assert (checkpoints("run"), saved_files()) == ([1] * every, ["step_1.jsonl"])
    assert not Path("run/model").exists()


@pytest.mark.system
def test_thinning_changes_only_the_training_rollouts_and_the_report_says_so(rlx, small):
    arguments = [*small, "run.steps=4", "data.validation=val.jsonl"]
    rlx(*arguments, "run.dir=whole")
    rlx(*arguments, "run.save_rollouts_every=2", "run.save_rollout_groups=2")
    assert saved_files() == ["step_2.jsonl", "step_4.jsonl", "val_step_0.jsonl", "val_step_4.jsonl"]
    assert read_jsonl("run/rollouts/val_step_4.jsonl") == read_jsonl("whole/rollouts/val_step_4.jsonl")
    assert read_jsonl("run/ledger.jsonl") == read_jsonl("whole/ledger.jsonl")
    assert all(tensor.equal(weights("whole")[name]) for name, tensor in weights("run").items())
    sample, whole = (read_jsonl(f"{folder}/rollouts/step_2.jsonl") for folder in ("run", "whole"))
    groups = {line["group_id"] for line in sample}
    assert len(groups) == 2
    assert sample == [line | {"groups_in_step": 3} for line in whole if line["group_id"] in groups]
    assert metrics("run")[2]["train/reward_min"] == min(line["reward"] for line in whole)

    def look(page):
        assert "8 of this sample's 8 rollouts. The run saved a random sample of the step's 3" in page.inner_text(
            "#count"
        )
        assert "saves the training rollouts of one step in 2" in page.inner_text("#thinning")

    browse("run/report.html", look)


@pytest.mark.system
def test_a_run_without_rollouts_finishes_and_may_resume_with_them(rlx, small):
    assert "Prompt:" not in rlx(*small, "run.steps=1", "run.save_rollouts_every=0")
    data = re.search(r'type="application/json">(.*?)</script>', Path("run/report.html").read_text())[1]
    assert "saves no training rollouts" in json.loads(data)["runs"][0]["thinning"]
    assert saved_files() == []
    output = rlx(*small)
    assert saved_files() == ["step_2.jsonl", "step_3.jsonl"]
    assert "At step 2 (reward" in output
    assert "Before" not in output


def test_keys_that_thin_nothing_are_named(rlx, small):
    output = rlx(*small, "run.save_rollouts_every=0", "run.save_rollout_groups=2", "dry_run=true")
    assert "run.save_rollout_groups has no effect without run.save_rollouts_every" in output


def test_a_steps_groups_are_freed_before_the_next_step_collects(rlx, small, monkeypatch):
    real, arrays, alive = RolloutCollector.next_batch, [], []

    async def next_batch(self, step):
        alive.append(sum(array() is not None for array in arrays))
        groups = await real(self, step)
        arrays.extend(weakref.ref(each.sequences[0].token_ids) for group in groups for each in group.trajectories)
        return groups

    monkeypatch.setattr(RolloutCollector, "next_batch", next_batch)
    gc.disable()  # in a large step, a full collection may be far off
    try:
        rlx(*small, f"run.callbacks=[{__name__}.count_rollouts]")  # which waits for the file
    finally:
        gc.enable()
    assert (alive, len(arrays)) == ([0, 0, 0], 36)
