"""env=reasoning_gym with the real library, which `make test-setup` installs."""

import asyncio
import itertools
import logging
import re
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from rlx import RunContext, Task
from rlx.envs.reasoning_gym.env import ReasoningGymEnv
from tests.envs.test_envs import Says, cut_off
from tests.support.runs import metrics, read_jsonl, weights, write_jsonl

DRY_RUN = ("model.name=org/model", "env=reasoning_gym", "dry_run=true")


def rewards(env, cases):
    """For pairs of a reply and one of the environment's rows."""

    async def main():
        await env.start(RunContext(Path.cwd(), None))
        try:
            tasks = [(Task("t", "env", [], row["answer"], row, "here"), Says(reply)) for reply, row in cases]
            return await asyncio.gather(*itertools.starmap(env.play, tasks))
        finally:
            await env.close()

    return asyncio.run(main())


def one_task_each(*datasets, **options):
    """An environment, and a row of each data set by name."""
    env = ReasoningGymEnv(datasets, train_size=1, workers=1, **options)
    return env, {row["dataset"]: row for row in env.generate("train")}


def questions(rows):
    return [row["prompt"][-1]["content"] for row in rows]


def test_without_the_library_the_extra_is_named(rlx, monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    assert "EXTRAS=reasoning-gym" in rlx(*DRY_RUN, "env.datasets=[gcd]", status=2)


MISTAKES = {
    "env.datasets=[]": "env.datasets is empty",
    "env.datasets=gcd": "env.datasets",
    "env.datasets=[gcd,chain_sums]": "has no data set chain_sums. Did you mean chain_sum?",
    "env.datasets=[gcd,gcd]": "holds gcd twice",
    "env.datasets=[composite]": "List those in env.datasets",
    "env.datasets=[codeio]": "outside any sandbox",
    "env.settings.gdc.min_value=2": "Did you mean gcd?",
    "env.settings.gcd=2": "takes the data set's settings as keys",
    "env.settings.gcd.max_valu=2": "Did you mean max_value?",
    "env.settings.gcd.max_value=many": "env.settings.gcd.max_value=many: Input should be a valid integer",
    "env.settings.gcd.min_numbers=1": "min_numbers must be at least 2",
    "env.settings.gcd.seed=1": "Use env.seed",
    "env.datasets=[boxnet] env.worked_examples=1": "no reference answers for boxnet",
    "data.train=rows.jsonl": "scores only the tasks that it generates",
}


@pytest.mark.system
@pytest.mark.parametrize("arguments", MISTAKES)
def test_a_dry_run_refuses(rlx, arguments):
    write_jsonl("rows.jsonl", [{"prompt": "What is 1 + 1?", "answer": "2"}])
    assert MISTAKES[arguments] in rlx(*DRY_RUN, "env.datasets=[gcd]", *arguments.split(), status=2)


@pytest.mark.system
def test_a_recipes_data_set_can_be_replaced(rlx):
    output = rlx("+recipe=grpo_reasoning_gym", "env.datasets=[gcd]", "env.train_size=20", "dry_run=true")
    assert "env.settings.word_sequence_reversal has no effect" in output


@pytest.mark.system
def test_few_possible_questions_are_shared_out_whatever_the_seed(caplog):
    settings = {"chain_sum": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}}
    with caplog.at_level(logging.WARNING):
        train = questions(ReasoningGymEnv(["chain_sum"], settings, seed=1).generate("train"))
        validation = questions(ReasoningGymEnv(["chain_sum"], settings, seed=2).generate("validation"))
    sums = [re.search(r"\d [+-] \d", question)[0] for question in train + validation]
    assert len(set(sums)) == len(sums) > 190  # of the 200 that there are
    assert f"chain_sum has only {len(validation)} different validation tasks, not 100" in caplog.text


@pytest.mark.system
def test_the_tasks_depend_on_the_config_alone(monkeypatch):
    def rows(hash_seed, seed):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        datasets = ["word_ladder", "list_functions", "isomorphic_strings"]
        return list(ReasoningGymEnv(datasets, train_size=7, seed=seed, worked_examples=1).generate("train"))

    first = rows("1", seed=0)
    assert first == rows("2", seed=0)
    assert not set(questions(first)) & set(questions(rows("1", seed=1)))
    assert [row["dataset"][0] for row in first] == list("wliwliw")
    for row in first:
        example, answer, _ = (message["content"] for message in row["prompt"])
        assert example not in questions(first)
        assert re.fullmatch("<answer>.+</answer>", answer)


@pytest.mark.system
def test_the_answer_is_read_from_the_last_tags_after_the_reasoning():
    env, rows = one_task_each("word_sequence_reversal")
    [row] = rows.values()
    right = ", ".join(reversed(re.search("list of words: (.*)", questions([row])[0])[1].split(", ")))
    cases = [
        (right, 1),
        (f"<answer>no</answer> or rather <answer>\n{right}\n</answer>.", 1),
        (f"<answer>{right}</answer> or rather <answer>no</answer>", 0),
        (f"<think><answer>{right}</answer></think>I give up.", 0),
        (f"<think><answer>{right}</answer>", 0),
        (cut_off(right), 0),
        (cut_off(f"<answer>{right}</answer> since"), 1),
        (f"So {right}", len(right) / (len(right) + 3)),
        ("", 0),
    ]
    found = rewards(env, [(reply, row) for reply, _ in cases])
    assert [(reward.value, reward.components["solved"]) for reward in found] == [(n, n == 1) for _, n in cases]
    strict, _ = one_task_each("word_sequence_reversal", partial_credit=False)
    assert [reward.value for reward in rewards(strict, [(f"So {right}", row), (right, row)])] == [0, 1]


@pytest.mark.system
def test_no_scorer_runs_the_models_text(tmp_path):
    lists = ["binary_matrix", "n_queens", "spiral_matrix", "string_insertion"]
    formulas = ["countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"]
    env, rows = one_task_each(*lists, *formulas)
    program = f"open({str(tmp_path / 'ran')!r}, 'w')"
    as_a_list = str(list(rows["string_insertion"]["answer"]))
    *found, listed = rewards(env, [*((program, row) for row in rows.values()), (as_a_list, rows["string_insertion"])])
    assert not (tmp_path / "ran").exists()
    assert [reward.value for reward in found] == [0] * 9
    assert listed.value > 0


@pytest.mark.system
def test_an_answer_that_takes_for_ever_scores_0_and_the_next_is_scored():
    env, rows = one_task_each("countdown", timeout=1)
    row = rows["countdown"]
    endless, right = rewards(env, [("9**9**9**9", row), (row["answer"], row)])
    assert (endless.value, right.value) == (0, 1)
    assert "env.timeout" in endless.info["unscored"]


@pytest.mark.system
def test_wrong_answers_that_the_library_accepts_score_0():
    env, rows = one_task_each("game_of_life_halting", "puzzle24", "complex_arithmetic", "number_sorting")
    opposite = {"True": "False", "False": "True"}[rows["game_of_life_halting"]["answer"]]
    nans = ", ".join(["NaN"] * len(rows["number_sorting"]["answer"].split(",")))
    wrong = [opposite, "1*1*3*8", "nan", f"[{nans}]"]
    right = [(row["answer"], row) for row in rows.values()]
    found = rewards(env, [*zip(wrong, rows.values(), strict=True), *right])
    assert [reward.value for reward in found] == [0] * 4 + [1] * 4


@pytest.mark.system
def test_a_number_must_be_the_whole_reference():
    env, rows = one_task_each("coin_flip", "gsm_symbolic", settings={"coin_flip": {"min_trials": 5, "max_trials": 5}})
    coin, gsm = rows["coin_flip"], rows["gsm_symbolic"]
    wrong = [("0", coin), (f"-{gsm['answer']}", gsm), (f"{gsm['answer']},000", gsm)]
    right = [(str(Fraction(coin["answer"])), coin), (f"${float(gsm['answer']):,.2f}", gsm)]
    assert [reward.value for reward in rewards(env, wrong + right)] == [0, 0, 0, 1, 1]


@pytest.mark.system
def test_a_task_in_other_words_is_not_in_both_splits():
    settings = {"calendar_arithmetic": {"tasks": ["is_leap_year"]}}
    env = ReasoningGymEnv(["calendar_arithmetic"], settings, train_size=100, validation_size=20)
    train, held_out = (
        {re.search(r"\d{4}", row["prompt"][-1]["content"])[0] for row in env.generate(split)}
        for split in ("train", "validation")
    )
    assert (len(train), len(held_out), train & held_out) == (100, 20, set())


@pytest.mark.system
def test_every_data_set_gives_1_for_its_reference_and_little_for_nonsense():
    from reasoning_gym.factory import DATASETS

    env, rows = one_task_each(*sorted(DATASETS.keys() - {"codeio", "composite"}))
    assert len(rows) > 100
    assert [name for name, row in rows.items() if row["answer"] is None] == ["boxnet", "rush_hour"]
    right = [(f"<answer>{row['answer']}</answer>", row) for row in rows.values() if row["answer"] is not None]
    found = rewards(env, [*right, *(("???", row) for row in rows.values())])
    assert [row["dataset"] for (_, row), reward in zip(right, found, strict=False) if reward.value != 1] == []
    assert [name for name, reward in zip(rows, found[len(right) :], strict=True) if reward.value > 0.1] == []


@pytest.mark.system
def test_a_run_has_metrics_for_each_data_set_and_resumes(rlx, scripted):
    env = ["env=reasoning_gym", "env.datasets=[chain_sum,gcd]", "env.settings.chain_sum.max_terms=2", "env.workers=1"]
    arguments = [*scripted("chain_sums"), *env, "env.train_size=4", "env.validation_size=4", "data.shuffle=false"]
    rlx(*arguments)
    rewards_of = {"chain_sum": [], "gcd": []}
    for episode in read_jsonl("run/rollouts/step_2.jsonl"):
        question, answer = (message["content"] for message in episode["messages"])
        assert episode["reward"] == ("unknown" not in answer)
        assert episode["env"] == "gcd" or re.search(r": \d+ [+-] \d+ =", question)
        rewards_of[episode["env"]].append(episode["reward"])
    row = metrics("run")[-1]
    assert row["train/env/chain_sum/reward"] == sum(rewards_of["chain_sum"]) / 4
    assert row["train/env/gcd/reward"] == row["val/env/gcd/reward"] == 0
    assert row["val/env/chain_sum/reward"] == 2 * row["val/reward"]
    rlx(*arguments, "run.dir=resumed", "run.steps=1")
    rlx(*arguments, "run.dir=resumed")
    torch.testing.assert_close(weights("resumed"), weights("run"), rtol=0, atol=0)


@pytest.mark.system
def test_tasks_are_generated_while_the_callers_loop_is_suspended():
    async def cell():
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)  # as a call from a notebook does
        try:
            env, rows = one_task_each("gcd")
            [reward] = rewards(env, [(rows["gcd"]["answer"], rows["gcd"])])
        finally:
            asyncio._set_running_loop(loop)
        await asyncio.sleep(0)
        return reward.value

    assert asyncio.run(cell()) == 1
