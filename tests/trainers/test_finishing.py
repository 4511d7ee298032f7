"""Callbacks, early stopping and run.epochs."""

import sys
from pathlib import Path

import pytest

from rlx.artifacts.early_finish import EarlyFinish
from rlx.artifacts.run_folder import RunFolder
from rlx.config.compose import load_config
from tests.support.runs import checkpoints, metrics, read_jsonl

pytestmark = pytest.mark.system  # nearly all of these are whole runs

CALLBACKS = """
import numpy as np

def double(step, metrics):
    metrics["mine/double"] = 2 * metrics["train/reward"]
    return 7

async def at_two(step, metrics):
    assert "mine/double" in metrics
    return np.int64(step) == 2

def overwrite(step, metrics):
    metrics["train/reward"] = 5.0

def text(step, metrics):
    return {"note": "fine"}

def broken(step, metrics):
    return metrics["val/reward"] > 0
"""


@pytest.fixture(autouse=True)
def _callbacks(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "hooks", raising=False)
    Path("hooks.py").write_text(CALLBACKS)


@pytest.mark.parametrize("every", [0, 10])
def test_a_callback_finishes_the_run_for_good_with_its_model_and_a_last_validation(rlx, small, every):
    arguments = [*small, "run.steps=9", "data.validation=val.jsonl", "run.callbacks=[hooks.double,hooks.at_two]"]
    arguments += [f"checkpoint.every={every}", "checkpoint.metric=mine/double"]
    assert "Finished 2 steps, since the callback hooks.at_two returned True" in rlx(*arguments)
    rows = metrics("run")
    assert [(row["step"], "val/reward" in row) for row in rows] == [(0, True), (1, False), (2, True)]
    assert [row["mine/double"] for row in rows[1:]] == [2 * row["train/reward"] for row in rows[1:]]
    assert RunFolder(Path("run")).is_finished(9)  # by which Slurm's supervisor decides on a requeue
    assert "This run has finished at step 2" in rlx(*arguments)
    assert metrics("run") == rows
    if every:
        rlx(*arguments, "run.steps=3")
        assert [row["step"] for row in metrics("run")] == [0, 1, 2, 3]
        Path("hooks.py").write_text(CALLBACKS.replace("== 2", "== 4"))
        assert "plug-in code" in rlx(*arguments, "run.steps=5", status=2)


@pytest.mark.parametrize(
    ("name", "message"),
    [("overwrite", "changed the metric train/reward"), ("text", "one finite number"), ("broken", "hooks.py, line 19")],
)
def test_a_faulty_callback_is_named_and_its_step_is_saved(rlx, small, name, message):
    assert message in rlx(*small, f"run.callbacks=[hooks.{name}]", status=2)
    assert checkpoints("run") == [1]


def test_an_evaluation_leaves_out_the_callbacks_of_a_training_recipe(small):
    Path("mine.yaml").write_text("run: {callbacks: [hooks.double]}")
    small = [argument for argument in small if not argument.startswith("algorithm.")]
    assert load_config([*small, "+recipe=mine.yaml"]).run.callbacks == ["hooks.double"]
    assert load_config([*small, "+recipe=mine.yaml", "algorithm=eval"]).run.callbacks == []


@pytest.mark.parametrize(
    ("keys", "values", "last"),
    [
        (["run.stop_at=0.5"], [0.1, 0.4, None, 0.5, 0.9], 3),
        (["run.stop_at=0.5", "checkpoint.mode=min"], [0.9, 0.6, 0.2], 2),
        (["run.patience=2"], [0.3, 0.2, 0.4, None, 0.4, None, 0.1, 0.9], 6),
        (["run.patience=2", "checkpoint.mode=min"], [0.3, 0.2, 0.4, 0.1, 0.2], None),
    ],
)
def test_early_stopping_decides_alike_wherever_the_run_was_resumed(small, keys, values, last):
    config = load_config([*small, "data.validation=val.jsonl", *keys])
    rows = [{"step": step} | ({} if value is None else {"val/reward": value}) for step, value in enumerate(values)]
    ends = [step for step in range(1, len(rows)) if EarlyFinish(config, rows[:step]).cause(rows[step], {"train": {}})]
    assert ends[:1] == ([last] if last else [])


def test_failed_episodes_do_not_carry_a_run_to_its_target(small):
    config = load_config([*small, "data.validation=val.jsonl", "run.stop_at=0.9"])
    row = {"val/reward": 1.0, "val/reward_floor": 0.5, "val/failed_episodes": 3}
    assert not EarlyFinish(config, []).cause(row, {"train": {}})


def test_a_run_without_improvement_finishes(rlx, small):
    assert "Set data.validation" in rlx(*small, "run.patience=2", status=2)
    rlx(*small, "run.steps=9", "optim.lr=0", "data.validation=val.jsonl", "run.validate_every=1", "run.patience=2")
    assert metrics("run")[-1]["step"] == 2
    assert Path("run/model").exists()


@pytest.mark.parametrize(
    ("recipe", "typed", "steps"),
    [
        ("steps: 2", ["run.epochs=2"], 7),
        ("epochs: 2", ["run.steps=50"], 50),
        ("epochs: 0.3, steps: 5", [], 1),
        ("epochs: 3, steps: 5", [], 5),
        ("seed: 0", ["run.epochs=60"], 200),
    ],
)
def test_the_length_that_was_set_last_counts(rlx, small, recipe, typed, steps):
    Path("mine.yaml").write_text(f"run: {{{recipe}}}")
    arguments = [argument for argument in small if not argument.startswith("run.steps")]
    assert f"steps       {steps}, each 3 prompts" in rlx(*arguments, "+recipe=mine.yaml", *typed, "dry_run=true")


def test_epochs_count_the_groups_that_were_filtered(rlx, small):
    Path("odd.py").write_text("def score(completion, row): return row['n'] % 2 * sum(map(ord, completion))")
    arguments = [argument for argument in small if not argument.startswith("run.steps")]
    rlx(*arguments, "env.reward=odd.score", "algorithm.dynamic_sampling=true", "run.epochs=1")
    ledger = read_jsonl("run/ledger.jsonl")
    assert metrics("run")[-1]["step"] == 2  # of 4 that were planned, since only 5 of the 10 tasks can be trained on
    assert len({entry["task_id"] for entry in ledger if entry["epoch"] == 0}) == 10
