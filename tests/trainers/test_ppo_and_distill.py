"""Runs replayed from their saved tokens with transformers and torch alone."""

import pytest
import torch
import transformers

from tests.support.models import gradient, load_plain, plain_logprobs
from tests.support.runs import metrics, read_jsonl
from tests.support.stages import stage


def sequences(step):
    for line in read_jsonl(f"run/rollouts/step_{step}.jsonl"):
        [own] = line["sequences"]
        yield line, torch.tensor(own["token_ids"]), torch.tensor(own["loss_mask"], dtype=torch.bool)


def descend(loss, model, optimizer):
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return norm.item()


@pytest.mark.parametrize("teaching", [None, "sampled tokens", "top k"])
def test_ppo_follows_a_plain_loop_with_and_without_a_teacher(rlx, tiny, teaching):
    settings = ["algorithm.passes=2", "algorithm.gamma=0.9", "algorithm.gae_lambda=0.8", "algorithm.value_clip=0.02"]
    if teaching:
        settings += [f"algorithm.teacher={tiny('qwen3', seed=1)}", "algorithm.reward_weight=0.5"]
    if teaching == "top k":
        settings += ["algorithm.top_k=5"]
    rlx(*stage("ppo", tiny), *settings, "run.steps=2", "run.save_tokens=true", "optim.eps=1e-5")
    policy, teacher = load_plain(tiny()), load_plain(tiny("qwen3", seed=1)).requires_grad_(False)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    critic.score.weight.data.zero_()
    optimizers = {
        model: torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-5, weight_decay=0) for model in (policy, critic)
    }

    def values(ids, mask):
        return critic.score(critic.model(ids[None])[0])[0, :-1, 0][mask[1:]]

    def top_k_kl(ids, mask):
        ours, theirs = (model(ids[None]).logits[0, :-1][mask[1:]].softmax(1) for model in (policy, teacher))
        ours, theirs = (each.gather(1, theirs.topk(5).indices) for each in (ours, theirs))
        ours, theirs = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (ours, theirs))
        return (ours * (ours / theirs).log()).sum(1)

    for found in metrics("run")[1:]:
        batch, advantages = list(sequences(found["step"])), []
        old_values = torch.cat([values(*own) for _, *own in batch]).detach()
        old = torch.cat([plain_logprobs(policy, *own) for _, *own in batch]).detach()
        for line, *own in batch:
            ahead, running, reward, row = 0.0, 0.0, line["reward"], []
            for value in reversed(values(*own).tolist()):
                running = reward + 0.9 * ahead - value + 0.9 * 0.8 * running
                ahead, reward, row = value, 0.0, [running, *row]
            advantages += row
        returns = (advantages := torch.tensor(advantages)) + old_values
        advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
        if teaching:
            advantages = 0.5 * advantages
        if teaching == "sampled tokens":
            advantages += torch.cat([plain_logprobs(teacher, *own) for _, *own in batch]) - old
        value_loss = norm = 0.0
        for _ in range(2):
            now = torch.cat([values(*own) for _, *own in batch])
            near = old_values + (now - old_values).clamp(-0.02, 0.02)
            loss = (
                torch.where((near - returns).abs() > (now - returns).abs() + 1e-7, near - returns, now - returns)
                .square()
                .mean()
                / 2
            )
            value_loss += loss.item() / 2
            descend(loss, critic, optimizers[critic])
            if found["step"] > 1:  # after the critic's warm-up
                ratio = (torch.cat([plain_logprobs(policy, *own) for _, *own in batch]) - old).exp()
                loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
                if teaching == "top k":
                    loss = loss + torch.cat([top_k_kl(*own) for _, *own in batch]).mean()
                norm += descend(loss, policy, optimizers[policy]) / 2
        assert (found["train/value_loss"], found["train/grad_norm"]) == pytest.approx((value_loss, norm), rel=1e-3)
        assert ("train/teacher_kl" in found) == bool(teaching and found["step"] > 1)
    assert ("val/teacher_kl" in found) == bool(teaching)


def test_a_teacher_is_refused_where_it_would_leave_the_critic_idle(rlx, tiny):
    arguments = [*stage("ppo", tiny), f"algorithm.teacher={tiny()}", "algorithm.reward_weight=0"]
    assert "leaves the critic without any effect" in rlx(*arguments, status=2)


@pytest.mark.parametrize(("top_k", "family"), [("null", "llama"), (5, "llama"), (5, "bloom")])
def test_each_source_learns_from_its_own_teacher(rlx, tiny, top_k, family):
    sources = [f"data.sources.{name}.train={name}.jsonl" for name in ("train", "val")]
    settings = [
        f"algorithm.teachers.val={tiny('bloom', seed=2)}",
        f"algorithm.top_k={top_k}",
        "algorithm.forward_share=0.25",
    ]
    arguments = [
        *stage("distill", tiny, family),
        "data.train=null",
        "data.validation=null",
        "generation.temperature=0.8",
        "model.max_seq_len=99",
    ]
    rlx(*arguments, *sources, *settings, "run.steps=1", "run.save_tokens=true")
    student, teachers = (
        load_plain(tiny(family)),
        {"train": load_plain(tiny("qwen3", seed=1)), "val": load_plain(tiny("bloom", seed=2))},
    )
    kls, losses = [], []
    for line, ids, mask in sequences(1):
        own, theirs = (
            (model(ids[None]).logits[0, :-1][mask[1:]] / 0.8).softmax(1) for model in (student, teachers[line["env"]])
        )
        columns = ids[mask][:, None] if top_k == "null" else theirs.topk(top_k).indices
        own, theirs = own.gather(1, columns), theirs.gather(1, columns).detach()
        if top_k == "null":
            kls.append((own / theirs).log()[:, 0].detach())
            losses.append(kls[-1] * own[:, 0].log())
        else:
            own, theirs = (torch.cat([part, 1 - part.sum(1, keepdim=True)], 1) for part in (own, theirs))
            kls.append((0.25 * theirs * (theirs / own).log() + 0.75 * own * (own / theirs).log()).sum(1))
            losses.append(kls[-1])
    torch.cat(losses).mean().backward()
    [found] = metrics("run")
    expected = torch.cat(kls).mean().item(), gradient(student).norm().item()
    assert (found["train/teacher_kl"], found["train/grad_norm"]) == pytest.approx(expected, rel=1e-4)
