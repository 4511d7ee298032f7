from dataclasses import replace
from statistics import fmean

import pytest

from rlx import Reward, Task
from rlx.records import Group, Trajectory
from rlx.rollout.metrics import validation_metrics
from rlx.rollout.scoreboard import Scoreboard


def task(index, question, answer="1", **row):
    messages = [{"role": "user", "content": question}]
    return Task(f"t:{index}", "env", messages, answer, {"prompt": question, **row}, "here")


def line(index, reward, text="", **grader):
    described = {"finish_reason": "stop", "reward_components": {}, "generated_tokens": 1, "turns": 1}
    return {"task_id": f"t:{index}", "reward": reward, "grader": grader, "messages": [{"content": text}], **described}


def figures(tasks, lines, samples, ks, env_has_weight=True):
    board = Scoreboard(samples, ks, 0.95, env_has_weight)
    for each in tasks:  # a step for each, so that copies meet across steps
        board.add([each], [line for line in lines if line["task_id"] == each.id])
    return board.metrics()


def test_copies_of_a_problem_are_more_answers_to_it():
    rewards = {"easy": [1, 1, 0], "hard": [0, 0, 0], "fair": [0, 1, 0]}
    questions = list(rewards)
    once = figures(
        [task(n, question) for n, question in enumerate(questions)],
        [line(n, reward) for n, question in enumerate(questions) for reward in rewards[question]],
        3,
        [1, 3],
    )
    copies = [task(n, questions[n % 3], serial=n) for n in range(9)]
    repeated = figures(copies, [line(n, rewards[questions[n % 3]][n // 3]) for n in range(9)], 1, [1, 3])
    assert repeated == once
    assert (once["val/prompts"], once["val/pass@3"]) == (3, pytest.approx(2 / 3))


def test_rows_that_share_only_their_prompt_are_no_copies():
    tasks = [task(0, "Guess.", "1"), task(1, "Guess.", "2"), *(task(n, "Play.", None, seed=n) for n in (2, 3))]
    assert figures(tasks, [line(n, 1) for n in range(4)], 1, [1])["val/prompts"] == 4


def test_failures_leave_no_figure_in_silence():
    lines = [line(0, 1), line(0, 1), line(1, 0)]
    found = figures([task(n, str(n)) for n in range(3)], lines, 2, [1, 2])
    assert (found["val/reward"], found["val/reward_missing_prompts"]) == (0.5, 1)
    assert (found["val/pass@2"], found["val/pass@2_missing_prompts"]) == (1, 2)
    assert found["val/reward_floor"] == pytest.approx(1 / 3)


def test_full_marks_allow_for_rounding():
    assert figures([task(0, "?")], [line(0, 0.6 + 0.3 + 0.1)], 1, [1])["val/pass@1"] == 1


def test_other_parts_of_the_reward_do_not_overrule_an_environment_that_checked_the_answer():
    def pass_at_1(env, tidy, **grader):
        rollout = line(0, env + tidy, **grader) | {"reward_components": {"env": env, "tidy": tidy}}
        return figures([task(0, "?")], [rollout], 1, [1])["val/pass@1"]

    assert (pass_at_1(0, 1, extracted="3"), pass_at_1(1, -0.1, extracted="1")) == (0, 1)
    assert pass_at_1(0, 1) == 1  # as under env=prompts


def test_an_environment_whose_reward_is_only_logged_does_not_decide_what_is_right():
    rollout = line(0, 1, extracted="3") | {"reward_components": {"env": 0, "my_verifier": 1}}
    assert figures([task(0, "?")], [rollout], 1, [1], env_has_weight=False)["val/pass@1"] == 1


@pytest.mark.parametrize(
    "answers",
    [
        [{"extracted": text, "value": value} for text, value in [("0.5", "1/2"), ("2/4", "1/2"), ("3", "3")]],
        [{"text": text} for text in ["<think>Hm.</think> Oslo", "<think>Surely.</think>Oslo\n", "Rome"]],
    ],
)
def test_a_vote_counts_equal_answers_as_one(answers):
    lines = [line(0, reward, **answer) for reward, answer in zip([1, 1, 0], answers, strict=True)]
    assert figures([task(0, "?")], lines, 3, [3])["val/cons@3"] == pytest.approx(1)


def test_a_validation_counts_each_problem_once_and_gives_a_floor_for_failures():
    def group(index, question, rewards):
        episodes = [Trajectory([], [], [], [], 1, "stop", Reward(reward)) for reward in rewards]
        return Group(task(index, question), 0, "scored", episodes, ["OSError"] * (2 - len(rewards)))

    groups = [group(0, "a", [1, 1]), group(1, "a", [1, 0]), group(2, "b", [-1]), group(3, "c", [])]
    found = validation_metrics(groups, 2)
    assert found["val/reward"] == fmean([0.75, -1])
    assert found["val/reward_floor"] == found["val/env/env/reward_floor"] == fmean([0.75, -1, -1])
    assert found["val/failed_episodes"] == 3
    assert "val/reward_floor" not in validation_metrics(groups[:2], 2)


def test_each_benchmark_has_figures_of_its_own():
    tasks = [replace(task(n, str(n)), _benchmark=name) for n, name in enumerate(["aime", "aime", "amc"])]
    rewards = [1, 0, 0]
    evaluated = figures(tasks, [line(n, reward) for n, reward in enumerate(rewards)], 1, [1])
    episodes = [[Trajectory([], [], [], [], 1, "stop", Reward(reward))] for reward in rewards]
    validated = validation_metrics([Group(tasks[n], 0, "scored", episodes[n]) for n in range(3)], 1)
    for found in (evaluated, validated):
        assert (found["val/benchmark/aime/reward"], found["val/benchmark/amc/reward"]) == (0.5, 0)
        assert found["val/reward"] == pytest.approx(1 / 3)
