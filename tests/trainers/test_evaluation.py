import json
import signal
from pathlib import Path
from statistics import fmean

import pytest

from rlx.builder.experiment import Experiment
from rlx.policy.fsdp import FsdpPolicy
from tests.support.configs import checked
from tests.support.runs import checkpoints, metrics, read_jsonl, write_jsonl


@pytest.fixture
def evaluation(tiny):
    write_jsonl("tasks.jsonl", [{"prompt": f"say {n}" + "?" * 99 * (n == 4), "n": n} for n in range(11)])
    return [
        *("algorithm=eval", f"model.name={tiny()}", "data.validation=tasks.jsonl", "model.max_seq_len=64"),
        *("env=function", "env.reward=tests.support.rewards.has_a", "generation.max_new_tokens=8", "run.dir=run"),
        *("validation.samples_per_prompt=4", "validation.temperature=1", "algorithm.prompts_per_step=3"),
    ]


def test_the_steps_follow_from_the_data_and_leave_the_checked_config_alone(evaluation):
    config = checked(*evaluation, "run.steps=77")
    assert Experiment.of(config).config.run.steps == 4  # 11 tasks, 3 at a time
    assert config.run.steps == 77


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())["metrics"]


def test_the_results_follow_from_the_rollouts_and_no_trainer_is_loaded(rlx, evaluation, monkeypatch):
    monkeypatch.delattr(FsdpPolicy, "start")
    output, found = rlx(*evaluation), results("run")
    lines = [line for step in range(1, 5) for line in read_jsonl(f"run/rollouts/val_step_{step}.jsonl")]
    rewards = [[line["reward"] for line in lines[start : start + 4]] for start in range(0, 40, 4)]
    assert (found["val/prompts"], found["val/too_long_prompts"], len(lines)) == (10, 1, 40)
    assert found["val/reward"] == found["val/pass@1"] == pytest.approx(fmean(map(fmean, rewards)))
    assert found["val/pass@4"] == pytest.approx(fmean(map(any, rewards)))
    assert found["val/pass@4_low"] < found["val/pass@4"] < found["val/pass@4_high"]
    assert metrics("run")[-1].items() >= found.items()
    assert all(text in output for text in ("Evaluated 10 prompts", "val/cons@4", "1 prompts were skipped"))
    assert not Path("run/model").exists()
    assert "evaluation has finished" in rlx(*evaluation)
    assert "validation.temperature: 1.0 -> 0.5" in rlx(*evaluation, "validation.temperature=0.5", status=2)
    assert "algorithm.k holds 5" in rlx(*evaluation, "algorithm.k=[5]", status=2)


@pytest.mark.system
def test_a_killed_evaluation_resumes_exactly(rlx, child, evaluation):
    arguments = [*evaluation, "env.reward=tests.support.rewards.slow_vowels", "env.workers=1", "checkpoint.every=1"]
    rlx(*arguments, "run.dir=whole")
    killed = child(*arguments)
    killed.wait_until(lambda: 2 in checkpoints("run"))
    killed.signal(signal.SIGKILL)
    assert killed.result().status == -signal.SIGKILL
    assert "from step" in rlx(*arguments)
    assert results("run") == results("whole")
    assert read_jsonl("run/ledger.jsonl") == read_jsonl("whole/ledger.jsonl")


def test_a_checkpoint_scores_what_its_run_validated(rlx, small):
    rlx(*small, "data.validation=val.jsonl", "model.lora.rank=2", "optim.lr=5e-2", "run.dir=trained")
    kept = [argument for argument in small if not argument.startswith("algorithm")]
    output = rlx(*kept, "algorithm=eval", "data.validation=val.jsonl", "model.name=trained/checkpoints/step_3")
    assert "optim has no effect without training" in output
    assert read_jsonl("run/rollouts/val_step_1.jsonl") == read_jsonl("trained/rollouts/val_step_3.jsonl")
    assert read_jsonl("run/rollouts/val_step_1.jsonl") != read_jsonl("trained/rollouts/val_step_0.jsonl")


def test_an_evaluation_in_which_everything_fails_has_no_result(rlx, evaluation):
    assert "8 groups in a row failed" in rlx(*evaluation, "env.reward=tests.support.rewards.always_raises", status=2)
    assert not Path("run/results.json").exists()


@pytest.mark.system
@pytest.mark.matrix
@pytest.mark.parametrize("settings", ["generation.replicas=2", "generation=vllm", "generation=sglang", "cluster=ray"])
def test_other_engines_give_the_same_greedy_answers(rlx, evaluation, settings):
    greedy = [*evaluation, "validation.samples_per_prompt=1", "validation.temperature=0"]
    rlx(*greedy, "run.dir=plain")
    rlx(*greedy, settings)
    assert results("run") == results("plain")
