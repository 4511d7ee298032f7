"""Models that share a tokenizer, with vocabularies padded to different sizes, against plain computations."""

import pytest
import torch
import transformers

from tests.support.models import VOCABULARY, gradient, load_plain
from tests.support.runs import metrics
from tests.support.stages import stage
from tests.trainers.test_ppo_and_distill import sequences

NARROW, WIDE = len(VOCABULARY) + 2, len(VOCABULARY) + 25
ONE_STEP = ["run.steps=1", "run.save_tokens=true", "model.max_seq_len=99"]


def texts_before(ids, mask, size):
    """For each trained token, what precedes it, less the ids that a model of this size lacks."""
    return [ids[:place][ids[:place] < size][None] for place in mask.nonzero()[:, 0]]


@pytest.mark.parametrize("top_k", ["null", 6])
@pytest.mark.parametrize(
    ("student_size", "teacher_size", "family"),
    [(WIDE, NARROW, "phi"), (NARROW, WIDE, "phi"), (NARROW, WIDE, "bloom")],
)
@pytest.mark.system
def test_distillation_is_over_the_ids_that_both_have(rlx, tiny, top_k, student_size, teacher_size, family):
    folders = tiny(vocab_size=student_size), tiny(family, seed=1, vocab_size=teacher_size)
    models = [f"model.name={folders[0]}", f"algorithm.teacher={folders[1]}"]
    rlx(*stage("distill", tiny), *models, *ONE_STEP, f"algorithm.top_k={top_k}", "algorithm.forward_share=0.25")
    (student, teacher), kls, losses = map(load_plain, folders), [], []
    assert any(ids[mask][:-1].max() >= NARROW for _, ids, mask in sequences(1) if mask.sum() > 1) == (
        student_size == WIDE
    )
    for _, ids, mask in sequences(1):
        ours = student(ids[None]).logits[0, :-1][mask[1:]].softmax(1)
        for token, own, text in zip(ids[mask], ours, texts_before(ids, mask, teacher_size), strict=True):
            theirs = teacher(text).logits[0, -1, :NARROW].softmax(0).detach()
            if top_k == "null":
                kls.append((own[token] / theirs[token]).log().detach() if token < NARROW else torch.zeros(()))
                losses.append(kls[-1] * own[token].log())
            else:
                top = theirs.topk(top_k).indices
                p, q = (torch.cat([each[top], 1 - each[top].sum()[None]]) for each in (own, theirs))
                kls.append((0.25 * q * (q / p).log() + 0.75 * p * (p / q).log()).sum())
                losses.append(kls[-1])
    torch.stack(losses).mean().backward()
    found = metrics("run")[-1]
    expected = torch.stack(kls).mean().item(), gradient(student).norm().item()
    assert (found["train/teacher_kl"], found["train/grad_norm"]) == pytest.approx(expected, rel=1e-3)
    assert 0 < found["val/teacher_kl"] < 20


@pytest.mark.parametrize(("policy_size", "critic_size"), [(WIDE, NARROW), (NARROW, WIDE)])
def test_a_critic_values_the_text_before_each_token(rlx, tiny, policy_size, critic_size):
    torch.manual_seed(0)
    folder = tiny("mistral", vocab_size=critic_size)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    critic.save_pretrained("critic")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained("critic")
    settings = ["algorithm.critic=critic", "algorithm.gamma=1", "algorithm.gae_lambda=0", "algorithm.kl_coef=1e-9"]
    rlx(*stage("ppo", tiny), f"model.name={tiny(vocab_size=policy_size)}", *ONE_STEP, *settings)
    errors = []
    for line, ids, mask in sequences(1):
        values = [critic.score(critic.model(text)[0])[0, -1, 0] for text in texts_before(ids, mask, critic_size)]
        returns = [*(value.detach() for value in values[1:]), line["reward"]]
        is_trained = [*(ids[mask][:-1] < critic_size), True]
        errors += [value - target for value, target, kept in zip(values, returns, is_trained, strict=True) if kept]
    (loss := torch.stack(errors).square().mean() / 2).backward()
    found, expected = metrics("run")[-1], (loss.item(), gradient(critic).norm().item())
    assert (found["train/value_loss"], found["train/value_grad_norm"]) == pytest.approx(expected, rel=1e-3)


def test_a_narrower_reward_model_scores_the_text(rlx, tiny):
    folder = tiny("qwen2", vocab_size=NARROW)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    judge.save_pretrained("judge")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(folder)).save_pretrained("judge")
    settings = [f"model.name={tiny(vocab_size=WIDE)}", "env=prompts", "rewards.rm.model=judge", "data.validation=null"]
    arguments = [argument for argument in stage("ppo", tiny) if not argument.startswith("env")]
    rlx(*arguments, *settings, *ONE_STEP)
    assert any(ids.max() >= NARROW for _, ids, _ in sequences(1))
    for line, _, _ in sequences(1):
        ids = tokenizer.apply_chat_template(line["messages"], return_tensors="pt")["input_ids"]
        assert line["reward"] == pytest.approx(judge(ids).logits.item(), abs=1e-4)


def test_a_teacher_that_lacks_ordinary_tokens_is_refused(rlx, tiny):
    output = rlx(*stage("distill", tiny), f"algorithm.teacher={tiny(vocab_size=20)}", status=2)
    assert f"lacks tokens of the policy, such as {VOCABULARY[20]!r}" in output
