"""The real W&B client, offline."""

from pathlib import Path

import pytest

from tests.support.runs import metrics
from tests.support.wandb_files import logged

pytestmark = pytest.mark.system


def test_a_resumed_run_stays_the_same_wandb_run(child, small):
    arguments = [
        *small,
        "logger=[wandb,tensorboard]",
        "logger.wandb.offline=true",
        "logger.wandb.project=p",
        "run.name=n",
    ]
    for steps in (2, 4):
        result = child(*arguments, f"run.steps={steps}").result()
        assert result.status == 0, result.output
    runs, rewards = logged("run")
    assert len(runs) >= 2
    assert all(run.resume for run in runs)
    assert {(run.run_id, run.project, run.display_name) for run in runs} == {(runs[0].run_id, "p", "n")}
    assert rewards == [(row["step"], row["train/reward"]) for row in metrics("run")]
    assert list(Path("run/tensorboard").iterdir())


def test_each_member_of_a_sweep_is_its_own_wandb_run(child, small):
    result = child("-m", *small, "logger=wandb", "logger.wandb.offline=true", "run.seed=1,2").result()
    assert result.status == 0, result.output
    first, second = (logged(f"run/run.seed={seed}") for seed in (1, 2))
    assert first[0][0].run_id != second[0][0].run_id
    assert len(first[1]) == len(second[1]) == 3
