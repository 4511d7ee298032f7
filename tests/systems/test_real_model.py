"""The shipped recipes on SmolLM2, which `make test-setup` downloads."""

import math
import subprocess
import sys
from statistics import fmean

import pytest

from rlx.generation.torch import graphs
from tests.support.gpu_branches import take_gpu_branches
from tests.support.runs import metrics, read_jsonl, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOWELS = "rewards.vowels.function=tests.support.rewards.vowels"  # so that answers that are cut off differ in reward


def run(*arguments):
    subprocess.run([sys.executable, "-m", "rlx", *arguments, "run.dir=run"], check=True)
    return metrics("run")


@pytest.mark.system
def test_grpo_math_keeps_sampler_and_trainer_together():
    rows = [{"question": f"What is {n} plus 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"} for n in range(40)]
    sizes = ["algorithm.prompts_per_step=3", "generation.max_new_tokens=24", "run.steps=2", "checkpoint.every=0"]
    data = write_jsonl("sums.jsonl", rows)
    model = [f"model.name={MODEL}", "generation.temperature=0.7"]
    found = run("+recipe=grpo_math", *model, f"data.train={data}", VOWELS, *sizes)
    assert found[1]["train/grad_norm"] > 0
    assert max(row["train/logprob_error"] for row in found[1:]) < 1e-4


@pytest.mark.matrix
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", range(3))
def test_the_quickstart_learns(seed):
    rows = run("+recipe=quickstart", f"run.seed={seed}", "checkpoint.every=0")
    assert rows[-1]["val/reward"] >= rows[0]["val/reward"] + 0.3


@pytest.mark.matrix
@pytest.mark.timeout(600)
def test_grpo_gym_has_episodes_of_several_turns_from_its_first_step():
    rows = run("+recipe=grpo_gym", "run.steps=2", "validation.max_prompts=4", "checkpoint.every=0")
    assert max(line["turns"] for line in read_jsonl("run/rollouts/step_1.jsonl")) >= 3
    assert max(row["train/logprob_error"] for row in rows[1:]) < 1e-4


@pytest.mark.matrix
@pytest.mark.timeout(2400)
def test_grpo_tools_learns():
    rows = run("+recipe=grpo_tools", "checkpoint.every=0")
    assert rows[-1]["val/reward"] >= rows[0]["val/reward"] + 0.3


@pytest.mark.matrix
@pytest.mark.timeout(1800)
def test_grpo_reasoning_gym_learns_more_than_a_constant_or_a_shuffle_scores():
    rows = run("+recipe=grpo_reasoning_gym", "checkpoint.every=0")
    assert rows[-1]["val/reward"] >= rows[0]["val/reward"] + 0.3
    references = [line["answer"] for line in read_jsonl("run/rollouts/val_step_0.jsonl")]
    best_constant = max(map(references.count, references)) / len(references)
    shuffle = fmean(1 / math.factorial(len(reference.split(", "))) for reference in references)
    assert rows[-1]["val/reward"] > max(best_constant, shuffle) + 0.1


@pytest.mark.matrix
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "swap",
    [
        "algorithm.max_staleness=1",
        "algorithm.max_staleness=4",
        "generation=vllm",
        "policy=megatron",
        "policy=automodel",
    ],
)
def test_the_quickstart_learns_with_a_part_swapped(swap):
    rows = run("+recipe=quickstart", swap, "checkpoint.every=0")
    assert rows[-1]["val/reward"] >= rows[0]["val/reward"] + 0.3


@pytest.mark.matrix
def test_the_maths_recipe_trains_in_bfloat16_through_the_gpus_branches(rlx, monkeypatch):
    replays = take_gpu_branches(monkeypatch)
    model = ["model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "model.dtype=bfloat16", "cluster.gpus_per_node=0"]
    sizes = ["algorithm.prompts_per_step=1", "algorithm.group_size=4", "generation.max_new_tokens=8", "run.steps=2"]
    data = ["data.train=generated", "data.validation_fraction=0"]
    monkeypatch.setattr(graphs, "_FREE_ROWS", 4)  # spare rows are not free on a CPU
    assert "plain path" not in rlx("+recipe=grpo_math", *model, *sizes, *data, VOWELS, "run.dir=run")
    assert replays
    for row in metrics("run"):
        assert row["train/grad_norm"] > 0
        assert row["train/logprob_error"] < 0.06
