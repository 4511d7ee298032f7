import itertools
import time
from collections import Counter
from pathlib import Path
from statistics import fmean, stdev

import pytest
import transformers

from rlx.data.mixture import interleaved
from tests.support.judges import MockJudge, refusal, reply
from tests.support.rewards import has_a, vowels
from tests.support.runs import assert_same_run, metrics, read_jsonl, write_jsonl

HERE = "tests.support.rewards"


def lines(step=1):
    found = read_jsonl(f"run/rollouts/step_{step}.jsonl")
    return [line | {"text": line["messages"][-1]["content"]} for line in found]


def groups(step=1):
    return [list(group) for _, group in itertools.groupby(lines(step), lambda line: line["group_id"])]


@pytest.mark.parametrize("combine", ["sum", "gdpo"])
@pytest.mark.parametrize(
    "named",
    [
        [f"rewards.a.function={HERE}.has_a", "rewards.a.weight=0.5", "rewards.env.weight=3"],
        [f"env.reward={HERE}.in_parts", "rewards.a.weight=0.5", "rewards.components.weight=3", "rewards.env.weight=0"],
    ],
)
def test_named_rewards_are_logged_apart_and_combined(rlx, small, combine, named):
    rlx(*small, *named, f"algorithm.combine_rewards={combine}", "algorithm.group_size=8", "run.steps=1")

    def normal(values):
        return [(value - fmean(values)) / (stdev(values) + 1e-6) for value in values]

    expected = []
    for group in groups():
        own, a = ([function(line["text"], {}) for line in group] for function in (vowels, has_a))
        totals = [3 * x + 0.5 * y for x, y in zip(own, a, strict=True)]
        assert [line["reward"] for line in group] == pytest.approx(totals)
        expected += (
            normal(totals)
            if combine == "sum"
            else [3 * x + 0.5 * y for x, y in zip(normal(own), normal(a), strict=True)]
        )
    expected = expected if combine == "sum" else normal(expected)
    assert [line["advantage"] for line in lines()] == pytest.approx(expected, abs=1e-4)
    assert metrics("run")[0]["train/reward/a"] == pytest.approx(fmean(has_a(line["text"], {}) for line in lines()))


def test_batch_functions_are_called_as_trl_calls_them(rlx, small):
    rlx(*small, f"env.reward={HERE}.batch_rank", "env.workers=1", "data.shuffle=false", "run.steps=2")
    assert [entry["outcome"] for entry in read_jsonl("run/ledger.jsonl")][:3] == ["trained", "failed", "trained"]
    for group in groups(2):
        texts = sorted(line["text"] for line in group)
        for line in group:
            assert line["reward"] == texts.index(line["text"])
            assert line["grader"] == {"seen": [line["messages"][0]["content"], line["generated_tokens"], 1]}


def test_batch_functions_get_messages_where_the_data_has_them_and_may_fail(rlx, small, tiny):
    data = f"data.train={write_jsonl('chat.jsonl', [{'prompt': [{'role': 'user', 'content': 'hi'}]}])}"
    rlx(*small, data, f"rewards.length.function={HERE}.batch_length", "run.save_tokens=true", "run.steps=1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    for line in lines():
        [sequence] = line["sequences"]
        sampled = itertools.compress(sequence["token_ids"], sequence["loss_mask"])
        assert line["reward_components"]["length"] == len(tokenizer.decode(list(sampled), skip_special_tokens=True))
    wrong = [f"env.reward={HERE}.batch_of_one", "env.workers=1", "rollout.max_failed_groups=1", "run.dir=other"]
    assert "a value for each of 4 completions, not [1.0]" in rlx(*small, *wrong, status=2)


def test_a_column_that_only_other_rows_have_is_none_as_in_trl(rlx, small):
    write_jsonl("train.jsonl", [{"prompt": "a"}, {"prompt": "b", "tests": ["x", "y"]}, {"prompt": "c"}])
    write_jsonl("val.jsonl", [{"prompt": "d", "solution": "4"}])
    rlx(*small, f"env.reward={HERE}.batch_by_kind", "env.workers=1", "data.validation=val.jsonl", "run.steps=1")
    assert {(line["messages"][0]["content"], line["reward"]) for line in lines()} == {("a", 11), ("b", 12), ("c", 11)}
    assert [line["reward"] for line in read_jsonl("run/rollouts/val_step_1.jsonl")] == [21]


@pytest.fixture
def judge(monkeypatch):
    """It refuses every sixth request, and rates by the number of a's."""

    def respond(request):
        time.sleep(0.01)
        row, _, text = request.question.partition("|")
        if (request.headers["Authorization"], request.body["model"]) != ("Bearer sesame-open", "j"):
            return refusal(401)
        if request.number % 6 == 5:
            return refusal(429)
        return reply("No idea." if row == "1" else f"<think>3 or 4</think>Of 2 things... **{text.count('a')}** / 10.0")

    monkeypatch.setenv("JUDGE_KEY", "sesame-open")
    monkeypatch.setattr("rlx.rewards.judge._PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("rlx.rewards.judge_client._FIRST_PAUSE", 0.001)
    with MockJudge(respond) as server:
        keys = (f"url={server.url}", "model=j", "prompt='{n}|{completion}'", "max_concurrent=2")
        yield [f"rewards.judge.{key}" for key in keys], server


def test_a_judge_is_retried_and_limited_and_its_silence_is_no_zero(rlx, small, judge):
    arguments, server = judge
    rlx(*small, *arguments, "rewards.judge.api_key_env=JUDGE_KEY", "data.shuffle=false", "run.steps=1")
    assert [line["reward_components"]["judge"] for line in lines()] == [
        line["text"].count("a") / 10 for line in lines()
    ]
    assert [entry["outcome"] for entry in read_jsonl("run/ledger.jsonl")] == ["trained", "failed", "trained", "trained"]
    assert server.most_at_once == 2
    assert not any("sesame" in path.read_text(errors="ignore") for path in Path("run").glob("*.*"))
    assert "Did you mean prompt?" in rlx(
        *small, *arguments, "rewards.judge.prompt='{promt}{completion}'", "run.dir=b", status=2
    )
    assert "answered 401" in rlx(*small, *arguments, "run.dir=other", status=2)


def test_sources_are_interleaved_evenly_from_any_place():
    for weights in ([3, 1], [0.2, 0.7, 0.1], [1, 1, 1, 50], [5]):
        counts = Counter()
        for place in range(300):
            source, before = interleaved(place, weights)
            assert before == counts[source]
            counts[source] += 1
            assert all(abs(counts[n] - (place + 1) * weight / sum(weights)) <= 1.5 for n, weight in enumerate(weights))


@pytest.mark.system
def test_a_mixture_keeps_its_weights_environments_and_epochs_through_a_resume(rlx, small):
    few = ["train=val.jsonl", "env.kind=function", f"env.reward={HERE}.has_a", "prompt_template='{prompt}?'"]
    many = ["train=train.jsonl", "weight=2", "validation_fraction=0.2"]
    sources = [*(f"data.sources.few.{key}" for key in few), *(f"data.sources.many.{key}" for key in many)]
    named = [f"rewards.extra.function={HERE}.zero", "rewards.extra.envs=[many]"]
    arguments = [*small, "data.train=null", *sources, *named, "run.validate_every=2"]
    rlx(*arguments, "run.steps=4", "run.dir=whole")
    rlx(*arguments, "run.steps=2")
    rlx(*arguments, "run.steps=4")
    assert_same_run("run", "whole")
    ended = Counter((entry["task_id"].partition("/")[0], entry["epoch"]) for entry in read_jsonl("run/ledger.jsonl"))
    assert ended == {("few", 0): 3, ("few", 1): 1, ("many", 0): 8}
    for line in lines():
        assert line["reward"] == {"few": has_a, "many": vowels}[line["env"]](line["text"], {})
        assert ("extra" in line["reward_components"]) == (line["env"] == "many")
    assert {"train/env/few/reward", "val/env/many/reward"} < metrics("run")[-1].keys()
    assert "data.sources.many.weight: 2.0 -> 3.0" in rlx(
        *arguments, "data.sources.many.weight=3", "run.steps=5", status=2
    )
