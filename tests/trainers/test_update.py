"""Whole runs, replayed from their saved tokens with transformers and torch alone."""

import collections
import copy
import itertools
import statistics

import numpy as np
import pytest
import torch

from rlx.generation.torch.engine import TorchEngine
from tests.support.models import load_plain, plain_logprobs
from tests.support.objective import plain_loss
from tests.support.runs import metrics, read_jsonl

# What a user writes, and what the replay is to do.
CASES = {
    "": {},
    "algorithm.baseline=leave_one_out algorithm.advantage_normalization=none": {"scale": None, "leave_out": True},
    "algorithm.minibatches=3 algorithm.passes=2": {"minibatches": 3, "passes": 2},
    "algorithm.kl_coef=0.5 algorithm.minibatches=2": {"minibatches": 2, "loss": {"kl_coef": 0.5}},
    "algorithm.mask_truncated=true algorithm.minibatches=2": {"mask": True, "minibatches": 2},
    "algorithm=dapo algorithm.passes=2": {"dapo": True, "passes": 2, "loss": {"clip_high": 0.28, "dual_clip": 10}},
    "algorithm=cispo algorithm.passes=2": {"passes": 2, "loss": {"kind": "cispo", "clip_low": 1, "clip_high": 5}},
    "algorithm=gspo": {
        "minibatches": 4,
        "loss": {"kind": "gspo", "normalization": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    },
    "algorithm=dr_grpo": {"scale": None, "loss": {"normalization": "constant", "max_new_tokens": 20}},
    "algorithm=reinforce_pp algorithm.kl_coef=0.5": {"scale": "batch", "kl_in_reward": 0.5},
}


def plain_advantages(lines, case):
    advantages = []
    for _, group in itertools.groupby(lines, lambda line: line["group_id"]):
        group = list(group)
        rewards = [line["reward"] for line in group]
        if case.get("dapo"):
            rewards = [
                2 * r - 1 - max(0, line["generated_tokens"] - 16) / 4 for r, line in zip(rewards, group, strict=True)
            ]
        for index, reward in enumerate(rewards):
            peers = rewards[:index] + rewards[index + 1 :] if case.get("leave_out") else rewards
            scale = (
                statistics.stdev(rewards) + 1e-6 if case.get("scale", "group") == "group" and len(rewards) > 1 else 1
            )
            advantages.append((reward - statistics.mean(peers)) / scale)
    return advantages


def replay_step(model, reference, optimizer, lines, case, sampler=None):
    """`sampler` has the log-probabilities that the engine gave each line, if they are not the trainer's."""

    def score(scorer, line):
        [sequence] = line["sequences"]
        return plain_logprobs(scorer, sequence["token_ids"], sequence["loss_mask"], 0.7)

    lines = [line for line in lines if not (case.get("mask") and line["finish_reason"] == "length")]
    with torch.no_grad():
        old, frozen = ([score(scorer, line) for line in lines] for scorer in (model, reference))
    advantages = [
        advantage - case.get("kl_in_reward", 0) * (before - start).clamp(-10, 10)
        for advantage, before, start in zip(plain_advantages(lines, case), old, frozen, strict=True)
    ]
    if case.get("scale") == "batch":
        tokens = torch.cat(advantages)
        advantages = [(row - tokens.mean()) / tokens.std(correction=0) for row in advantages]
    assert [line["advantage"] for line in lines] == pytest.approx([row.mean().item() for row in advantages], abs=1e-3)

    losses, norms = [], []
    for indices in np.array_split(range(len(lines)), case.get("minibatches", 1)) * case.get("passes", 1):
        rows = [(score(model, lines[i]), old[i], (sampler or old)[i], frozen[i], advantages[i]) for i in indices]
        loss = plain_loss(rows, **case.get("loss", {}))
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        if any(advantages[i].any() for i in indices) or "kl_coef" in case.get("loss", {}):
            optimizer.step()
    return statistics.mean(losses), statistics.mean(norms), sum(map(len, old))


@pytest.mark.parametrize("overrides", CASES)
def test_a_run_equals_its_plain_replay(rlx, small, tiny, overrides):
    settings = ["generation.temperature=0.7", "generation.max_new_tokens=20", "optim.lr=3e-3", "optim.eps=1e-4"]
    reward = "env.reward=tests.support.rewards.has_a"  # coarse, so that some groups are skipped
    rlx(*small, *settings, reward, "policy.micro_batch_tokens=64", "run.save_tokens=true", *overrides.split())

    model, reference = load_plain(tiny()), load_plain(tiny())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4, weight_decay=0)
    for row in metrics("run"):
        lines = read_jsonl(f"run/rollouts/step_{row['step']}.jsonl")
        loss, norm, tokens = replay_step(model, reference, optimizer, lines, CASES[overrides])
        assert row["train/loss"] == pytest.approx(loss, abs=1e-4)
        assert row["train/grad_norm"] == pytest.approx(norm, rel=1e-3)
        assert row["tokens/trained"] == tokens
        assert row["train/logprob_error"] < 1e-5
    assert any(row["train/grad_norm"] for row in metrics("run"))
    torch.testing.assert_close(load_plain("run/model").state_dict(), model.state_dict(), atol=1e-4, rtol=1e-3)


ASYNC = "algorithm=async_grpo algorithm.max_staleness=2"
NARROW = "algorithm.importance_min=0.8 algorithm.importance_max=1.25"
CORRECTED = {
    f"{ASYNC} algorithm.minibatches=2": {"minibatches": 2, "loss": {"correction": "tis"}},
    f"{ASYNC} algorithm.importance_correction=icepop {NARROW}": {
        "loss": {"correction": "icepop", "importance_bounds": (0.8, 1.25)}
    },
    f"{ASYNC} algorithm.importance_correction=sequence_mask {NARROW}": {
        "loss": {"correction": "sequence_mask", "importance_bounds": (0.8, 1.25)}
    },
    "algorithm=gspo algorithm.max_staleness=1": {
        "minibatches": 4,
        "loss": CASES["algorithm=gspo"]["loss"] | {"correction": "tis"},
    },
    f"algorithm.importance_correction=icepop {NARROW} generation.max_logprob_error=1": {
        "rounds_logits": True,
        "loss": {"correction": "icepop", "importance_bounds": (0.8, 1.25)},
    },
}


@pytest.fixture
def completions(monkeypatch):
    """What the engine answers, in the order of the requests, by the tokens of the prompt and the answer."""
    real, numbers, answered = TorchEngine.generate, itertools.count(), collections.defaultdict(dict)

    async def generate(self, request):
        number, completion = next(numbers), await real(self, request)
        if not request.urgent:
            answered[(*request.prompt_ids.tolist(), *completion.token_ids.tolist())][number] = completion
        return completion

    monkeypatch.setattr(TorchEngine, "generate", generate)
    return answered


@pytest.mark.parametrize("overrides", CORRECTED)
def test_a_run_whose_sampler_differs_equals_its_plain_replay(rlx, small, tiny, completions, monkeypatch, overrides):
    case = CORRECTED[overrides]
    if case.get("rounds_logits"):  # as a quantised engine would be off, with the trainer's own weights
        draw = TorchEngine._draw
        monkeypatch.setattr(TorchEngine, "_draw", lambda self, logits, answers: draw(self, logits.round(), answers))
    settings = ["generation.temperature=0.7", "generation.max_new_tokens=12", "optim.lr=3e-3", "optim.eps=1e-4"]
    rlx(*small, *settings, "run.steps=4", "run.save_tokens=true", *overrides.split())

    model = load_plain(tiny())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4, weight_decay=0)
    versions, log_weights = [], []
    for row in metrics("run"):
        versions.append(copy.deepcopy(model))
        lines, sampler = read_jsonl(f"run/rollouts/step_{row['step']}.jsonl"), []
        for line in lines:
            [sequence] = line["sequences"]
            equal_answers = completions[tuple(sequence["token_ids"])]
            completion = equal_answers.pop(min(equal_answers))
            sampler.append(torch.tensor(completion.logprobs))
            with torch.no_grad():
                log_weights += (plain_logprobs(model, *sequence.values(), 0.7) - sampler[-1]).tolist()
                if len(set(completion.versions)) == 1 and not case.get("rounds_logits"):
                    then = plain_logprobs(versions[completion.versions[0]], *sequence.values(), 0.7)
                    torch.testing.assert_close(sampler[-1], then, atol=1e-3, rtol=0)
        loss, norm, _ = replay_step(model, model, optimizer, lines, case, sampler)
        assert row["train/loss"] == pytest.approx(loss, abs=1e-4)
        assert row["train/grad_norm"] == pytest.approx(norm, rel=1e-3)
    torch.testing.assert_close(load_plain("run/model").state_dict(), model.state_dict(), atol=1e-4, rtol=1e-3)

    assert statistics.fmean(abs(log_weight) > 0.1 for log_weight in log_weights) > 0.25
    assert any(0 < row["train/importance_out_of_bounds"] < 1 for row in metrics("run"))


def distinct_tokens(lines):
    sequences = [sequence["token_ids"] for line in lines for sequence in line["sequences"]]
    return len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence))})


def test_one_pass_runs_and_only_over_samples_with_a_gradient(rlx, small):
    rlx(*small, "env.reward=tests.support.rewards.only_even_rows", "data.shuffle=false", "run.save_tokens=true")
    for row in metrics("run"):
        lines = read_jsonl(f"run/rollouts/step_{row['step']}.jsonl")
        active = [line for line in lines if line["advantage"]]
        assert 0 < len(active) < len(lines)
        assert row["tokens/computed"] == distinct_tokens(active)
        assert row["tokens/trained"] == row["tokens/generated"] == sum(line["generated_tokens"] for line in lines)


def test_a_step_with_nothing_to_train_leaves_the_weights_alone_and_warns(rlx, small, tiny):
    output = rlx(*small, "env.reward=tests.support.rewards.zero", "optim.weight_decay=0.5")
    torch.testing.assert_close(load_plain("run/model").state_dict(), load_plain(tiny()).state_dict(), atol=0, rtol=0)
    assert all(row["train/logprob_error"] < 1e-5 and row["train/groups_all_wrong"] == 1 for row in metrics("run"))
    assert output.count("The model cannot learn: all answers to a prompt get the same reward") == 1


@pytest.mark.parametrize(
    ("overrides", "models"), [("", 1), ("algorithm.kl_coef=0.1", 2), ("algorithm.max_staleness=1", 2)]
)
def test_no_more_copies_of_the_model_are_loaded_than_needed(rlx, small, monkeypatch, overrides, models):
    import transformers

    real, loads = transformers.LlamaForCausalLM.from_pretrained, []
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "from_pretrained", lambda *a, **k: loads.append(1) or real(*a, **k)
    )
    rlx(*small, *overrides.split())
    assert len(loads) == models
