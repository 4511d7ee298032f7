"""A stopped run is the same run."""

import random
import shlex
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from rlx.errors import RunError
from tests.support import faults
from tests.support.runs import assert_same_run, checkpoints, metrics, read_jsonl, write_jsonl


@pytest.fixture
def rich_run(small):
    """A run with every kind of state: epochs, a schedule, replaced groups, a reference, validation."""
    return [
        *small,
        *("run.steps=8", "checkpoint.every=2", "data.validation=val.jsonl", "run.validate_every=3"),
        *("optim.warmup_steps=3", "optim.schedule=cosine", "algorithm.minibatches=2", "algorithm.kl_coef=0.05"),
        *("algorithm.dynamic_sampling=true", "env.reward=tests.support.rewards.only_even_rows"),
        *("validation.temperature=1", "generation.max_batch_size=5"),
    ]


@pytest.mark.system
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.matrix) for seed in range(1, 16))])
def test_sigkill_at_random_moments(rlx, child, rich_run, seed):
    rlx(*rich_run, "run.dir=unbroken")
    rng = random.Random(seed)
    for steps in sorted(rng.choices(range(9), k=4)):
        run = child(*rich_run)
        starts = len(read_jsonl("run/launches.jsonl"))
        run.wait_until(
            lambda n=steps, s=starts: (
                Path("run/model").exists() or (len(read_jsonl("run/launches.jsonl")) > s and len(metrics("run")) >= n)
            )
        )
        time.sleep(rng.random() * 0.2)
        run.signal(signal.SIGKILL)
        run.result()
    rlx(*rich_run)
    assert_same_run("run", "unbroken")
    assert checkpoints("run") == checkpoints("unbroken")


@pytest.mark.parametrize(
    "writes",
    [(9, 21, 14), pytest.param(range(1, 120), marks=[pytest.mark.matrix, pytest.mark.timeout(1200)])],
    ids=["few", "all"],
)
@pytest.mark.system
def test_sigkill_at_each_write(rlx, child, small, writes):
    arguments = [*small, "checkpoint.every=1", "checkpoint.keep_top_k=1", "data.validation=val.jsonl"]
    rlx(*arguments, "run.dir=unbroken")
    for write in writes:
        shutil.rmtree("run", ignore_errors=True)
        status = child(*arguments, prepare=partial(faults.die_at_write, write)).result().status
        rlx(*arguments)
        assert_same_run("run", "unbroken")
        assert checkpoints("run") == checkpoints("unbroken")
        assert not list(Path("run").rglob("*.unfinished"))
        if status == 0:
            break
    assert status == (0 if len(writes) > 3 else -signal.SIGKILL)


@pytest.mark.system
def test_a_kill_inside_a_save_falls_back_to_the_checkpoint_before(rlx, child, rich_run):
    rlx(*rich_run, "run.dir=unbroken")
    assert child(*rich_run, prepare=partial(faults.die_in_save, 2)).result().status == -signal.SIGKILL
    assert checkpoints("run") == [2]
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tr')
    assert "from step 2" in rlx(*rich_run)
    assert_same_run("run", "unbroken")


@pytest.mark.system
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_prints_the_command_that_resumes(rlx, child, small, number):
    arguments = [*small, "run.steps=12", "checkpoint.every=0", "env.reward=tests.support.rewards.slow_vowels"]
    rlx(*arguments, "run.dir=unbroken")
    assert checkpoints("unbroken") == []
    run = child(*arguments, "run.dir=null", "run.name='my run'")
    run.wait_until(lambda: any(len(metrics(folder)) >= 2 for folder in Path("runs").glob("*")))
    run.signal(number)
    result, [folder] = run.result(), Path("runs").iterdir()
    assert (result.status, checkpoints(folder)) == (128 + number, [len(metrics(folder))])
    assert "Traceback" not in result.output
    rlx(*shlex.split(result.output.partition("To resume:")[2].partition(" -m rlx")[2]))
    assert_same_run(folder, "unbroken")


@pytest.mark.system
def test_a_signal_during_validation_loses_neither_the_step_nor_its_validation(rlx, child, rich_run):
    rlx(*rich_run, "run.dir=unbroken")
    assert child(*rich_run, prepare=partial(faults.terminate_in_validation, 3)).result().status == 143
    assert (checkpoints("run")[-1], metrics("run")[-1]["step"]) == (3, 2)
    rlx(*rich_run)
    assert_same_run("run", "unbroken")


@pytest.mark.system
def test_ctrl_c_saves_although_it_also_ended_the_reader_of_the_output(child, small):
    run = child(*small, "run.steps=9", "checkpoint.every=0", prepare=faults.interrupt_a_pipeline)
    assert (run.result().status, checkpoints("run")) == (130, [1])


@pytest.mark.parametrize("failing", ["rlx.generation.engines.Engines.sync", "rlx.policy.fsdp.FsdpPolicy.export"])
def test_a_failure_after_an_update_does_not_lose_it(rlx, small, monkeypatch, failing):
    async def fail(_, argument):
        if argument:
            raise RunError("it broke")

    with monkeypatch.context() as patch:
        patch.setattr(failing, fail)
        rlx(*small, "run.steps=1", "checkpoint.every=0", status=1)
    assert "from step 1" in rlx(*small, "run.steps=1", "checkpoint.every=0")
    assert [row["step"] for row in metrics("run")] == [1]


def test_a_run_saves_and_stops_ahead_of_its_deadline(rlx, small):
    output = rlx(*small, "run.steps=1000000", "checkpoint.every=0", "cluster.time=0:04")
    assert "Stopped ahead of cluster.time" in output
    assert checkpoints("run") == [len(metrics("run"))]
    assert not Path("run/model").exists()


@pytest.mark.system
def test_groups_in_flight_at_a_save_are_played_again(rlx, child, small):
    arguments = [*small, "run.steps=10", "checkpoint.every=1", "algorithm.max_staleness=2"]
    for _ in range(3):
        child(*arguments, prepare=partial(faults.die_in_save, 3)).result()
    rlx(*arguments)
    ended = [(entry["epoch"], entry["task_id"]) for entry in read_jsonl("run/ledger.jsonl")]
    assert sorted(ended) == [(epoch, f"train:{task}") for epoch in range(3) for task in range(10)]


def test_the_schedule_counts_updates(rlx, small):
    rlx(*small, "run.steps=4", "algorithm.minibatches=4", "optim.warmup_steps=2", "optim.schedule=linear")
    assert [row["train/lr"] for row in metrics("run")] == pytest.approx([4e-3 / 8, 8e-3 / 8, 5e-3 / 8, 1e-3 / 8])


@pytest.mark.system
def test_length_layout_and_logging_may_change_and_the_data_may_move(rlx, small):
    rlx(*small, "run.steps=4", "run.dir=unbroken")
    rlx(*small, "run.steps=2")
    assert "This run has finished" in rlx(*small, "run.steps=2")
    assert "is at step 2" in rlx(*small, "run.steps=1", status=2)
    Path("train.jsonl").rename("moved.jsonl")
    changes = ["data.train=moved.jsonl", "checkpoint.every=1", "run.name=other", "policy.activation_checkpointing=true"]
    rlx(*small, "run.steps=4", *changes)
    assert_same_run("run", "unbroken")


def test_a_change_to_what_is_learned_is_shown_and_refused_unless_accepted(rlx, small):
    Path("changing.py").write_text("def score(completion, row):\n    return len(completion)\n")
    arguments = [*small, "env.reward=changing.score"]
    rlx(*arguments)
    before = Path("run/config.yaml").read_text()
    Path("changing.py").write_text("# A comment.\ndef score(completion, row):\n    return len(completion)\n")
    assert "from step 3" in rlx(*arguments, "run.steps=4", "dry_run=true")

    Path("changing.py").write_text("def score(completion, row):\n    return -len(completion)\n")
    write_jsonl("train.jsonl", [{"prompt": f"new {n}"} for n in range(4)])
    changed = [*arguments, "run.steps=4", "optim.lr=0.5", "algorithm=dr_grpo", "data.shuffle=false"]
    output = rlx(*changed, status=2)
    shown = ["optim.lr: 0.001 -> 0.5", "token -> constant", "data.train: 10 rows", "+    return -len(completion)"]
    assert all(text in output for text in [*shown, "run.accept_changes=true"])
    assert Path("run/config.yaml").read_text() == before

    assert "a new epoch starts" in rlx(*changed, "run.accept_changes=true")
    assert metrics("run")[-1]["train/lr"] == 0.5
    assert [entry["task_id"] for entry in read_jsonl("run/ledger.jsonl")[-3:]] == ["train:0", "train:1", "train:2"]


def test_a_finished_run_without_a_checkpoint_is_not_overwritten(rlx, small):
    rlx(*small, "checkpoint.every=0")
    assert "model.name=run/model" in rlx(*small, "run.steps=5", status=2)
    rlx(*small, "model.name=run/model", "run.dir=next")
    assert len(metrics("run")) == len(metrics("next")) == 3


@pytest.mark.system
def test_two_processes_cannot_share_a_folder(rlx, child, small):
    run = child(*small, "run.steps=100000")
    run.wait_until(lambda: metrics("run"))
    assert f"in use by another process (pid {run.pid}" in rlx(*small, "run.steps=100000", status=2)


def test_someone_elses_folder_is_left_alone(rlx, small):
    Path("run/model").mkdir(parents=True)
    assert "files that rlx did not write" in rlx(*small, status=2)


@pytest.mark.system
def test_a_full_disk_loses_no_checkpoint(rlx, child, small):
    arguments = [*small, "checkpoint.every=1", "checkpoint.keep_top_k=0"]
    rlx(*arguments, "run.dir=unbroken")
    rlx(*arguments, "run.steps=1")
    result = child(*arguments, prepare=partial(faults.limit_file_size, 50_000)).result()
    assert (result.status, "Traceback" in result.output) == (1, False)
    assert "Earlier checkpoints are intact" in result.output
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_1"]
    rlx(*arguments)
    assert_same_run("run", "unbroken")
