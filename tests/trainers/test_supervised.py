import json

import pytest
import torch
import transformers
from transformers import PreTrainedTokenizerBase

from rlx.chat.format import ChatFormat
from rlx.chat.targets import tokenize_for_training
from rlx.config.sections import ModelConfig
from tests.support.chat_models import FORGETFUL
from tests.support.models import gradient, load_plain, make_tokenizer, plain_logprobs
from tests.support.runs import metrics, read_jsonl, write_jsonl
from tests.support.stages import rows, stage


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def likelihood(model, prompt, answer):
    prompt, answer = (
        make_tokenizer(adds_bos=False).encode(text) for text in (f"<bos>u:{prompt}<eos>a:", f"{answer}<eos>")
    )
    return plain_logprobs(model, prompt + answer, [0] * len(prompt) + [1] * len(answer))


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_dpo_follows_a_plain_loop_and_a_pair_shares_its_prompt(rlx, tiny, family):
    settings = ["algorithm.sft_weight=0.3", "algorithm.length_normalize=true", "algorithm.beta=2", "data.shuffle=false"]
    rlx(*stage("dpo", tiny, family), *settings, "run.steps=2", "optim.max_grad_norm=null")
    model, reference = load_plain(tiny(family)), load_plain(tiny(family)).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0)
    for step, found in enumerate(metrics("run")[1:]):
        pairs = rows(range(6 * step, 6 * step + 6))
        chosen, rejected = (
            torch.stack(
                [
                    (likelihood(model, p["prompt"], p[side]) - likelihood(reference, p["prompt"], p[side])).mean()
                    for p in pairs
                ]
            )
            for side in ("chosen", "rejected")
        )
        sft = -torch.cat([likelihood(model, pair["prompt"], pair["chosen"]) for pair in pairs]).mean()
        loss = -torch.nn.functional.logsigmoid(2 * (chosen - rejected)).mean() + 0.3 * sft
        optimizer.zero_grad()
        loss.backward()
        assert (found["train/loss"], found["train/grad_norm"]) == pytest.approx(
            (loss.item(), gradient(model).norm().item()), rel=1e-3
        )
        optimizer.step()
        assert (found["tokens/computed"] < 6 * 2 * 11) == (family == "llama")


@pytest.mark.parametrize(("train_on", "tokens"), [("all", 3 + 4), ("last", 4)])
def test_which_turns_carry_loss(rlx, tiny, train_on, tokens):
    arguments = stage("sft", tiny)
    write_jsonl(
        "chat.jsonl", [{"messages": said("q", "aa", "r", "bbb", "unanswered")}, {"messages": said("q" * 60, "a")}]
    )
    settings = ["data.train=chat.jsonl", "data.shuffle=false", "algorithm.prompts_per_step=2", "model.max_seq_len=50"]
    rlx(*arguments, *settings, f"algorithm.train_on={train_on}", "run.steps=1")
    assert metrics("run")[1]["tokens/trained"] == 2 * tokens
    assert [entry["outcome"] for entry in read_jsonl("run/ledger.jsonl")] == ["trained", "too_long", "trained"]


def test_a_huge_row_is_skipped_without_being_tokenized_whole(rlx, tiny, monkeypatch):
    lengths, encode = [], PreTrainedTokenizerBase.encode
    monkeypatch.setattr(
        PreTrainedTokenizerBase,
        "encode",
        lambda tokenizer, text, **more: lengths.append(len(text)) or encode(tokenizer, text, **more),
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}] * 2}]
    write_jsonl("huge.jsonl", [{"prompt": prompt, "completion": "a"} for prompt in ("q" * 10**7, parts)])
    settings = ["data.train=huge.jsonl", "data.validation=null", "data.shuffle=false", "algorithm.prompts_per_step=1"]
    rlx(*stage("sft", tiny), *settings, "run.steps=1", "checkpoint.every=0")
    assert [entry["outcome"] for entry in read_jsonl("run/ledger.jsonl")] == ["too_long", "trained"]
    assert 0 < sum(lengths) < 10**6


def test_a_turn_of_weight_0_is_only_context(chatty):
    chat_format, messages = ChatFormat(ModelConfig(chatty)), said("q", "one", "r", "wrong", "s", "three")
    [whole] = tokenize_for_training(chat_format, messages, 1, [])
    messages[3]["weight"] = 0
    [weighted] = tokenize_for_training(chat_format, messages, 1, [])
    assert weighted.token_ids.tolist() == whole.token_ids.tolist()
    assert chat_format.tokenizer.pretrained.decode(weighted.token_ids[weighted.loss_mask]) == "one<|end|>three<|end|>"


def test_each_validation_source_has_its_own_loss_and_adding_one_lets_the_run_resume(rlx, tiny):
    arguments = [*stage("sft", tiny), "data.validation=null", "optim.lr=0"]
    rlx(*arguments, "run.steps=1")
    sets = {"near": rows([60, 61]), "far": [{"prompt": "other", "completion": "xyz"}]}
    sources = [f"data.sources.{name}.validation={write_jsonl(f'{name}.jsonl', sets[name])}" for name in sets]
    rlx(*arguments, *sources, "run.steps=2")
    model = load_plain(tiny())
    for name, held_out in sets.items():
        loss = -torch.cat([likelihood(model, row["prompt"], row["completion"]) for row in held_out]).mean()
        assert metrics("run")[-1][f"val/env/{name}/loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_written_turns_get_the_contexts_of_a_rollout(chatty):
    chat_format = ChatFormat(ModelConfig(chatty, chat_template=FORGETFUL))
    call = {"function": {"name": "f", "arguments": '{"n": 1}'}}
    messages = said("q", "<think>hm</think>one", "r")
    messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}, *said("", "two")[1:]]
    sequences, decode = tokenize_for_training(chat_format, messages, 1, []), chat_format.tokenizer.pretrained.decode
    assert [decode(own.token_ids[own.loss_mask]) for own in sequences] == [
        "<think>hm</think>one<|end|>",
        '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call><|end|>two<|end|>',
    ]
    assert decode(sequences[1].token_ids) + "\n" == chat_format.tokenizer.pretrained.apply_chat_template(
        [
            *messages[:3],
            {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"n": 1}}}]},
            *messages[4:],
        ],
        tokenize=False,
    )


LAYOUTS = {
    "sft": [
        {"prompt": "q\n\nr", "completion": "ab"},
        {"instruction": "q", "input": "r", "output": "ab"},
        {"messages": said("q\n\nr", "ab"), "answer": 3, "question": "other"},
        {"prompt": said("q\n\nr"), "completion": said("", "ab")[1:]},
        {"conversations": [{"from": "human", "value": "q\n\nr"}, {"from": "gpt", "value": "ab"}]},
    ],
    "rm": [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"chosen": said("q", "a"), "rejected": said("q", "b")},
        {"prompt": "q", "chosen": json.dumps(said("q", "a")), "rejected": json.dumps(said("q", "b"))},
        {"context": said("q"), "completions": [{"rank": n, "completion": said("", "ab"[n])[1:]} for n in (1, 0)]},
    ],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_usual_layouts_of_a_row_mean_the_same(rlx, tiny, name):
    norms = set()
    for number, row in enumerate(LAYOUTS[name]):
        data = [f"data.train={write_jsonl('one.jsonl', [row])}", "data.validation=null", "checkpoint.every=0"]
        rlx(*stage(name, tiny), *data, "run.steps=1", f"run.dir=run{number}")
        norms.add(metrics(f"run{number}")[0]["train/grad_norm"])
    assert len(norms) == 1
    assert norms.pop() > 0


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("sft", {"prompt": "q"}, "no assistant turn"),
        ("sft", {"prompt": "q", "completion": " "}, "'completion' is empty"),
        ("sft", {"text": "q"}, "Set data.prompt_key"),
        ("sft", {"prompt": "q", "completion": "a", "tools": [{"type": "function"}]}, "not in OpenAI's form"),
        ("dpo", {"prompt": "q", "chosen": "a"}, "needs the columns chosen and rejected"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "no prompt"),
        ("dpo", {"chosen": said("q", "a"), "rejected": said("r", "a")}, "begin differently"),
        ("dpo", {"prompt": "q", "chosen": said("q"), "rejected": "b"}, "End it with the assistant's"),
    ],
)
def test_a_bad_row_is_named(rlx, tiny, name, row, message):
    output = rlx(*stage(name, tiny), f"data.train={write_jsonl('bad.jsonl', [row])}", "dry_run=true", status=2)
    assert "bad.jsonl, line 1" in output
    assert message in output


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_reward_model_loads_in_transformers_and_rewards_a_grpo_run(rlx, tiny, small, family):
    rlx(*stage("rm", tiny, family), "run.dir=rm")
    prompts = ["env=prompts", *(argument for argument in small if not argument.startswith("env"))]
    rlx(*prompts, "rewards.taste.model=rm/model", "rewards.taste.weight=2", "run.steps=1")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("rm/model")
    tokenizer, lines = transformers.AutoTokenizer.from_pretrained("rm/model"), read_jsonl("run/rollouts/step_1.jsonl")
    expected = [
        model(**tokenizer.apply_chat_template(line["messages"], return_tensors="pt")).logits.item() for line in lines
    ]
    assert [line["reward"] / 2 for line in lines] == pytest.approx(expected, abs=1e-5)
    assert metrics("run")[0]["train/grad_norm"] > 0
    assert "has no reward head" in rlx(*prompts, f"rewards.taste.model={tiny()}", "run.dir=other", status=2)
