"""Top-p and top-k in training, for which the trainer replays the sets of tokens that the sampler kept."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from rlx.artifacts.rollout_buffer import read_rollout_buffer, write_rollout_buffer
from rlx.generation.torch.engine import TorchEngine
from rlx.records import Group, KeptSets, Reward, Task, TokenSequence, Trajectory
from tests.support.gradients import OBSERVED, TEMPERATURE, Objective, clipped, k3, replay, scored
from tests.support.masked import save_masked
from tests.support.models import load_plain
from tests.support.runs import metrics, read_jsonl
from tests.trainers.test_agents import Talk, talk

TOP_P = "generation.top_p=0.8"


def assert_kept_sets_are_the_nuclei(folder, top_p, top_k):
    model, sizes = load_plain(folder), []
    for line in read_jsonl("run/rollouts/step_1.jsonl"):
        [sequence] = line["sequences"]
        ids, mask = torch.tensor(sequence["token_ids"]), torch.tensor(sequence["loss_mask"]).bool()
        for row, kept in zip(model(ids[None]).logits[0, :-1][mask[1:]], line["kept_sets"], strict=True):
            order = row.argsort(descending=True)[:top_k]
            probabilities = (row[order] / TEMPERATURE).softmax(0)
            assert set(kept) == set(order[probabilities.cumsum(0) - probabilities < top_p].tolist())
            sizes.append(len(kept))
    assert metrics("run")[-1]["train/kept_set_size"] == pytest.approx(np.mean(sizes))


def with_advantage(episode, more):
    return type(episode)(**vars(episode) | {"advantage": episode.advantage + more})


@pytest.mark.parametrize(
    ("top_p", "top_k", "layout"),
    [
        (0.8, None, []),
        pytest.param(1, 5, [], marks=pytest.mark.matrix),
        pytest.param(0.8, 12, ["policy.workers=2"], marks=pytest.mark.matrix),
        pytest.param(0.8, None, ["policy=megatron", "policy.workers=2"], marks=pytest.mark.matrix),
    ],
)
def test_the_ratio_is_over_the_kept_sets_and_the_kl_over_the_vocabulary(rlx, small, tiny, top_p, top_k, layout):
    sampling = [f"generation.top_p={top_p}", f"generation.top_k={top_k or 'null'}", "generation.replicas=1"]
    terms = ["algorithm.kl_coef=0.5", "algorithm.importance_correction=tis"]
    assert f"top-k {top_k or 1024}; the trainer replays" in rlx(*small, *OBSERVED, *sampling, *terms, *layout)
    error, _ = replay(tiny(), Objective(lambda *token: clipped(*token) + 0.5 * k3(*token)))
    [row] = metrics("run")
    print(f"{sampling} {layout}: relative error {error:.1e}, logprob error {row['train/logprob_error']:.1e}")
    assert error < 1e-4
    assert row["train/logprob_error"] < 1e-4
    assert_kept_sets_are_the_nuclei(tiny(), top_p, top_k)


@pytest.mark.matrix
def test_a_teacher_is_compared_over_the_vocabulary(rlx, small, tiny):
    folder = tiny("qwen3", seed=1)
    rewards = ["algorithm.reward_weight=1", "algorithm.baseline=mean", "algorithm.advantage_normalization=group"]
    rlx(*small, *OBSERVED, TOP_P, "algorithm=distill", f"algorithm.teacher={folder}", *rewards)
    teacher = load_plain(folder).requires_grad_(False)

    def token_loss(episode, t):
        return clipped(with_advantage(episode, scored(teacher, episode.line).full[t] - episode.reference[t]), t)

    assert replay(tiny(), Objective(token_loss))[0] < 1e-4


@pytest.mark.matrix
def test_the_kl_in_the_reward_is_over_the_vocabulary(rlx, small):
    rlx(*small, TOP_P, "algorithm=reinforce_pp", "algorithm.kl_coef=0.5", "run.steps=1")
    assert abs(metrics("run")[0]["train/kl"]) < 1e-5  # over the kept sets it would be near -log(0.8)


class TwoTalks(Talk):
    """The second conversation starts afresh, so the episode has two sequences."""

    async def play(self, task, chat):
        other = replace(task, messages=[{"role": "user", "content": "another matter"}])
        return await super().play(task, chat) + await super().play(other, chat)


@pytest.mark.system
def test_turns_through_the_endpoint_are_replayed_also_when_stale_and_split(rlx, small):
    agent = [argument for argument in small if not argument.startswith("env")] + talk(2, ["a", "b", "c"])
    agent.append(f"env._target_={__name__}.TwoTalks")
    rlx(*agent, TOP_P, "algorithm=async_grpo", "policy.micro_batch_tokens=20", "algorithm.prompts_per_step=1")
    assert max(len(line["sequences"]) for line in read_jsonl("run/rollouts/step_1.jsonl")) > 1
    assert max(row["train/staleness_max"] for row in metrics("run")) == 1
    assert max(row["train/logprob_error"] for row in metrics("run")) < 1e-4


def test_the_rollout_buffer_holds_the_kept_sets():
    task, sets = Task("0", "env", [], None, {}, ""), [[5, 9], [6]]
    sequence = TokenSequence(np.int32([4, 5, 6]), np.array([False, True, True]))
    plain = Trajectory([sequence], np.float32([-1, 0]), np.int32([0, 0]), [], 1, "stop", Reward(1.0))
    group = Group(task, 0, "scored", [plain, replace(plain, kept_sets=KeptSets.of(sets))])
    write_rollout_buffer(Path("buffer"), {0: group}, {})
    without, with_sets = read_rollout_buffer(Path("buffer"), {}, lambda _: (0, task))[0].trajectories
    assert without.kept_sets is None
    assert with_sets.kept_sets.tolist() == sets


@pytest.mark.matrix
def test_a_resume_with_another_top_p_is_refused_and_an_evaluation_ignores_it(rlx, small):
    rlx(*small, TOP_P, "run.steps=1")
    assert "generation.top_p: 0.8 -> 0.9" in rlx(*small, "generation.top_p=0.9", status=2)
    evaluation = [argument for argument in small if not argument.startswith(("algorithm", "run.dir"))]
    assert "generation.top_p has no effect" in rlx(*evaluation, TOP_P, "algorithm=eval", "dry_run=true")


@pytest.mark.system
def test_what_returns_no_kept_sets_is_refused(rlx, small, monkeypatch):
    masked = [f"model.name={save_masked(Path('bert'), 'bert')}", "algorithm=just_grpo"]
    assert "are for causal models" in rlx(*small, TOP_P, *masked, "dry_run=true", status=2)
    assert "trtllm does not return them" in rlx(*small, TOP_P, "generation=trtllm", "dry_run=true", status=2)
    real = TorchEngine.generate

    async def generate(self, request):
        return replace(await real(self, request), kept_sets=None)

    monkeypatch.setattr(TorchEngine, "generate", generate)
    assert "engine 0 did not return them" in rlx(*small, TOP_P, status=2)
