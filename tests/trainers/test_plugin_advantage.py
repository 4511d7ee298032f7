"""Advantages from the user's function, clamps on advantages, and dropping episodes by their sampler gap."""

import itertools
import math
import re
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from rlx import ScoredGroup, Task
from rlx.algorithms.sampler_gap import sampler_gap
from rlx.config.plugins import Plugin
from rlx.errors import BeforeUpdateError
from rlx.generation.torch.engine import TorchEngine
from rlx.records import TrainingSample
from rlx.trainers.plugin_advantage import PluginAdvantage
from tests.support.models import gradient, load_plain, plain_logprobs, relative_error
from tests.support.policies import first_moment
from tests.support.runs import ROOT, checkpoints, metrics, read_jsonl
from tests.support.stages import stage

HERE = "algorithm.advantage=tests.trainers.test_plugin_advantage"
# With these, the checkpoint's first moment is the step's gradient.
ONE_STEP = ["run.steps=1", "run.save_tokens=true", "optim.beta1=0", "optim.max_grad_norm=null"]


def gradient_error(folder, lines, advantages):
    """Compare the run's gradient with that of the token mean over these lines."""
    model = load_plain(folder)
    rows = [plain_logprobs(model, *line["sequences"][0].values()) for line in lines]
    loss = -sum(advantage * row.sum() for advantage, row in zip(advantages, rows, strict=True)) / sum(map(len, rows))
    loss.backward()
    error = relative_error(first_moment("run/checkpoints/step_1/policy", model), gradient(model))
    print(f"gradient error {error:.1e}")
    return error


def groups_of(lines):
    return [list(group) for _, group in itertools.groupby(lines, lambda line: line["group_id"])]


def enumerated_pass_at_k(rewards, k):
    subsets = {subset: max(rewards[i] for i in subset) for subset in itertools.combinations(range(len(rewards)), k)}
    mean, deviation = statistics.mean(subsets.values()), statistics.pstdev(subsets.values())
    return [
        statistics.mean((best - mean) / (deviation or 1) for subset, best in subsets.items() if index in subset)
        for index in range(len(rewards))
    ]


@pytest.mark.parametrize(
    "layout",
    [
        "policy=fsdp",
        pytest.param("policy.workers=2", marks=pytest.mark.matrix),
        pytest.param("policy=megatron", marks=pytest.mark.matrix),
        pytest.param("policy=megatron policy.workers=2", marks=pytest.mark.matrix),
    ],
)
def test_the_manuals_pass_at_k_has_the_gradient_of_the_enumerated_subsets(rlx, small, tiny, monkeypatch, layout):
    [code] = re.findall(r"```python\n(# pass_at_k\.py\n.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) < 20
    Path("pass_at_k.py").write_text(code)
    monkeypatch.delitem(sys.modules, "pass_at_k", raising=False)
    plugin = ["algorithm.advantage=pass_at_k.advantage", "algorithm.advantage_args.k=2"]
    sizes = ["algorithm.prompts_per_step=6", "algorithm.group_size=6", "data.shuffle=false"]
    rlx(*small, *ONE_STEP, *plugin, *sizes, "env.reward=tests.support.rewards.right_by_row", *layout.split())

    lines = read_jsonl("run/rollouts/step_1.jsonl")
    rewards = [[line["reward"] for line in group] for group in groups_of(lines)]
    assert [0] * 6 in rewards
    assert [1] * 6 in rewards
    advantages = [advantage for group in rewards for advantage in enumerated_pass_at_k(group, 2)]
    assert [line["advantage"] for line in lines] == pytest.approx(advantages)
    assert gradient_error(tiny(), lines, advantages) < 1e-4
    solved = statistics.mean(max(pair) for group in rewards for pair in itertools.combinations(group, 2))
    assert metrics("run")[-1]["train/advantage/solved"] == pytest.approx(solved)


def reward_and_length(group):
    return torch.tensor(group.rewards) + torch.tensor(group.lengths) / len(group.rewards)


@pytest.mark.system
def test_it_gets_shaped_rewards_of_equal_groups_without_the_truncated_and_is_clamped_last(rlx, small, tiny):
    shaping = ["algorithm.reward_target_range=[-3,1]", "algorithm.mask_truncated=true", "generation.max_new_tokens=16"]
    clamps = ["algorithm.advantage_clip_low=-1", "algorithm.advantage_clip_high=0.5", "algorithm.group_size=8"]
    rlx(*small, *ONE_STEP, f"{HERE}.reward_and_length", "env.reward=tests.support.rewards.zero", *shaping, *clamps)
    lines = [line for line in read_jsonl("run/rollouts/step_1.jsonl") if line["finish_reason"] == "stop"]
    assert 0 < len(lines) < 24
    raw = [-3 + line["generated_tokens"] / len(group) for group in groups_of(lines) for line in group]
    clamped = [min(max(advantage, -1), 0.5) for advantage in raw]
    assert [line["advantage"] for line in lines] == pytest.approx(clamped)
    assert gradient_error(tiny(), lines, clamped) < 1e-4
    share = np.average(np.not_equal(raw, clamped), weights=[line["generated_tokens"] for line in lines])
    assert 0 < metrics("run")[-1]["train/advantage_clip_fraction"] == pytest.approx(share)


def constant(group, value=2.0):
    return [value] * len(group.rewards)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("distill", "algorithm.reward_weight=0.25", 0.5),
        # The critic's head starts at 0, so without a discount each token's advantage is the last one's reward.
        ("ppo", "algorithm.gae_lambda=1 algorithm.advantage_normalization=none", 2.0),
        ("ppo", "algorithm.gae_lambda=1", 0.0),
    ],
)
def test_it_stands_for_the_reward_beside_a_teacher_or_a_critic(rlx, tiny, name, overrides, expected):
    rlx(*stage(name, tiny), f"{HERE}.constant", "run.steps=1", "data.validation=null", *overrides.split())
    advantages = [line["advantage"] for line in read_jsonl("run/rollouts/step_1.jsonl")]
    assert advantages == pytest.approx([expected] * len(advantages), abs=1e-5)


def fails_on_row_4(group):
    return [1 / (group.task.row["n"] - 4)] * len(group.rewards)


@pytest.mark.system
def test_a_failure_names_the_function_and_saves_the_steps_before_it(rlx, small):
    output = rlx(*small, f"{HERE}.fails_on_row_4", "data.shuffle=false", "algorithm.group_size=1", status=2)
    assert re.search(r"train.jsonl, line 5.*fails_on_row_4 raised ZeroDivisionError.*advantage.py, line \d+", output)
    assert checkpoints("run") == [1]


def called_with(returned):
    advantage = PluginAdvantage(Plugin("algorithm.advantage", "my.f", lambda group: returned, {}))
    group = ScoredGroup(Task("t", "env", [], None, {}, "here"), [0.0, 1.0], [{}, {}], [1, 1])
    return advantage(group), advantage.metrics()


def test_numbers_may_come_in_any_container():
    tensor = torch.tensor([1.0, 2.0], requires_grad=True)
    for numbers in ([1, 2], (1.0, 2.0), np.array([1, 2]), tensor, list(tensor), [np.float32(1), np.int64(2)]):
        assert called_with(numbers) == ([1, 2], {})
        assert called_with((numbers, {"x": tensor[1]})) == ([1, 2], {"train/advantage/x": 2})


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([1.0], "1 numbers for 2 episodes"),
        ([1.0, math.nan], "not all finite"),
        ([1.0, 1e300], "not all finite"),
        (None, "a number for each episode"),
        (["1", "2"], "a number for each episode"),
        (np.ones((2, 1)), "a number for each episode"),
        (([1, 2], {"x": [1, 2]}), "the figure 'x'"),
        (([1, 2], {"x": math.inf}), "the figure 'x'"),
    ],
)
def test_what_is_no_advantage_is_refused(returned, message):
    with pytest.raises(BeforeUpdateError, match=f"(?s)algorithm.advantage=my.f returned.*{message}"):
        called_with(returned)


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        (f"{HERE}.constant algorithm.advantage_args.valeu=1", 2, "Did you mean value?"),
        (f"{HERE}.constant algorithm.combine_rewards=gdpo", 2, "each decide how a group's rewards are compared"),
        (f"{HERE}.constant algorithm.baseline=leave_one_out", 0, "algorithm.baseline has no effect"),
        ("algorithm.advantage_clip_low=5", 2, "algorithm.advantage_clip_low=5"),
        ("algorithm.seq_logprob_error_threshold=0.5", 2, "would drop every episode"),
    ],
)
def test_the_dry_run_checks_the_keys(rlx, small, overrides, status, message):
    assert message in rlx(*small, *overrides.split(), "dry_run=true", status=status)


@pytest.fixture
def faulty_engine(monkeypatch):
    """An engine whose log-probabilities are 1 too low for each answer that begins with an odd token."""
    real = TorchEngine.generate

    async def generate(self, request):
        completion = await real(self, request)
        return replace(completion, logprobs=completion.logprobs - int(completion.token_ids[0]) % 2)

    monkeypatch.setattr(TorchEngine, "generate", generate)


def test_dropped_episodes_stay_in_the_baseline_and_leave_the_denominator(rlx, small, tiny, faulty_engine):
    rlx(*small, *ONE_STEP, "algorithm.seq_logprob_error_threshold=2", "generation.max_logprob_error=1")
    lines, [row] = read_jsonl("run/rollouts/step_1.jsonl"), metrics("run")
    kept, advantages = [], []
    for group in groups_of(lines):
        rewards = [line["reward"] for line in group]
        for line in group:
            token_ids, loss_mask = line["sequences"][0].values()
            is_off = token_ids[loss_mask.index(1)] % 2 == 1
            assert (line["dropped"], line["seq_logprob_error"]) == (is_off, pytest.approx(math.exp(is_off), rel=1e-4))
            if not is_off:
                kept.append(line)
                advantages.append((line["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6))
    assert 0 < row["train/dropped_episodes"] == len(lines) - len(kept)
    assert row["tokens/trained"] == sum(line["generated_tokens"] for line in kept)
    assert row["train/logprob_error"] == pytest.approx(1 - row["tokens/trained"] / row["tokens/generated"], abs=1e-4)
    assert gradient_error(tiny(), kept, advantages) < 1e-4


@pytest.mark.matrix
def test_a_step_that_drops_everything_says_so(rlx, tiny, monkeypatch):
    monkeypatch.setattr("rlx.trainers.learner.sampler_gap", lambda sample, measure: 3.0)
    keys = ["algorithm.seq_logprob_error_threshold=2", "algorithm.kl_coef=0.1", "algorithm.advantage_clip_high=1"]
    assert "Step 1 trains nothing" in rlx(*stage("ppo", tiny), *keys, "run.steps=1", "data.validation=null")
    assert metrics("run")[-1]["tokens/trained"] == 0


def test_each_measure_of_the_gap():
    sample = TrainingSample([], old_logprobs=np.log([0.5, 0.1]), sampler_logprobs=np.log([0.25, 0.8]))
    k2 = [math.log(2) ** 2 / 2, math.log(8) ** 2 / 2]
    k3 = [2 - 1 - math.log(2), 1 / 8 - 1 + math.log(8)]
    expected = {"mult_prob_error": 5, "seq_sum_k1": 4, "seq_mean_k1": 2}
    for name, values in {"k2": k2, "k3": k3}.items():
        expected |= {
            f"seq_sum_{name}": sum(values),
            f"seq_mean_{name}": sum(values) / 2,
            f"seq_max_{name}": max(values),
        }
    assert {measure: sampler_gap(sample, measure) for measure in expected} == pytest.approx(expected)
