"""The reward that is trained on: its scale, and the penalty for length."""

from pathlib import Path

import numpy as np
import pytest

from rlx.algorithms.episodes import episode_advantages, passes_dynamic_sampling
from rlx.artifacts.rollout_buffer import read_rollout_buffer, write_rollout_buffer
from rlx.config.algorithms import GrpoConfig
from rlx.config.store import preset_values
from rlx.records import Group, Reward, Task, Trajectory
from tests.support.episodes import HI, Stage

TASK = Task("t", "test", HI, None, {}, "here")
MORE = {"role": "user", "content": "more"}


def weigh(task, names):
    return {"a": 1.0}


def dapo(**changes):
    return GrpoConfig(**preset_values("algorithm", "dapo") | changes)


def episode(reward, turns=((1, 50),)):
    tokens = np.zeros(sum(length for length, _ in turns), np.float32)
    return Trajectory([], tokens, tokens, [], len(turns), "stop", Reward(reward, {"a": reward}), turn_lengths=turns)


def shaped(config, *episodes, max_new_tokens=50):
    scored = episode_advantages(config, [Group(TASK, 0, "scored", list(episodes))], max_new_tokens, weigh)
    return [each.shaped_reward for each in scored]


@pytest.mark.parametrize("combine", ["sum", "gdpo"])
def test_rewards_outside_a_range_that_nobody_set_stay_different(combine):
    config, group = dapo(combine_rewards=combine), Group(TASK, 0, "scored", [episode(3), episode(4), episode(20)])
    assert passes_dynamic_sampling(config, weigh, group)
    low, middle, high = (each.advantage for each in episode_advantages(config, [group], 50, weigh))
    assert low < middle < high
    assert shaped(config, *map(episode, [-2, 0, 0.25, 1, 7])) == [-5, -1, -0.5, 1, 13]


def test_rewards_are_clamped_to_a_range_that_was_set():
    assert shaped(dapo(reward_source_range=[0, 4]), *map(episode, [-2, 1, 4, 7])) == [-1, -0.5, 1, 1]


@pytest.mark.parametrize(
    ("turns", "by_turn", "by_episode"),
    [
        ([(45, 50)], 0.5, 0.5),
        ([(30, 50)] * 6, 0, 1),
        ([(19, 20)], 0.75, 0),
        ([(45, 50), (1, 50), (1, 50)], 0.5, 0.7),
        ([(42, 50), (10, 10)], 1, 1),
    ],
)
def test_the_turn_nearest_to_its_limit_decides_the_penalty(turns, by_turn, by_episode):
    episodes = episode(1, turns), episode(0)
    assert shaped(dapo(), *episodes) == pytest.approx([1 - by_turn, -1])
    assert shaped(dapo(overlong_scope="episode"), *episodes) == pytest.approx([1 - by_episode, -1])


def test_an_episode_records_each_turns_limit_and_a_backlog_keeps_it(chatty):
    async def play(task, chat):
        conversation = chat._conversation  # as the endpoint does for an agent that asks for fewer tokens
        first = await conversation.answer(conversation.transcript.prompt(HI), max_new_tokens=7)
        await chat.complete([*HI, first.reply.message, MORE])
        return 1

    trajectory = Stage(chatty, ["abc", "de"], max_seq_len=200).trajectory(play)
    [sequence] = trajectory.sequences
    first, second = sequence.answers()
    expected = [[first.stop - first.start, 7], [second.stop - second.start, 200 - second.start]]
    assert trajectory.turn_lengths == expected

    write_rollout_buffer(Path("backlog"), {0: Group(TASK, 0, "scored", [trajectory])}, {})
    assert read_rollout_buffer(Path("backlog"), {}, lambda place: (0, TASK))[0].trajectories[0].turn_lengths == expected
