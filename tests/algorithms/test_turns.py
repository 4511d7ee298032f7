"""Rewards for single turns, against plain arithmetic."""

import asyncio
import random
from statistics import fmean, stdev

import numpy as np
import pytest

from rlx.algorithms.episodes import episode_advantages, passes_dynamic_sampling
from rlx.algorithms.samples import training_sample
from rlx.algorithms.turns import request_order
from rlx.artifacts.rollout_buffer import read_rollout_buffer, write_rollout_buffer
from rlx.artifacts.rollouts import describe
from rlx.config.algorithms import GrpoConfig, PpoConfig
from rlx.config.plugins import Plugin
from rlx.errors import UserError
from rlx.records import Group, Reward, Scores
from rlx.rollout.metrics import training_metrics
from rlx.rollout.scoreboard import Scoreboard
from rlx.trainers.critic import Critic
from rlx.trainers.plugin_advantage import PluginAdvantage
from tests.support.episodes import Stage

WEIGHTED = {"env": {"weight": 1.0}}
MORE = {"role": "user", "content": "more"}
# For each episode: what `play` returns, and each turn's reward, where None is a turn that gets none.
EPISODES = [(1.0, [0.5, None, -0.25]), (0.0, [0.25, 1.0]), (1.0, [None, None, None, None]), (0.5, [-1.0])]


def weigh(task, names):
    return {"env": 2.0}


def play_group(chatty, episodes, branches=1, rewards=WEIGHTED):
    """Turn k has k + 1 letters and an end token. The turns are dealt in rotation to so many conversations."""
    script = iter(episodes)

    async def play(task, chat):
        final, turn_rewards = next(script)
        conversations = [[{"role": "user", "content": f"hi {number}"}] for number in range(branches)]
        for turn, value in enumerate(turn_rewards):
            messages = conversations[turn % branches]
            reply = await chat.complete(messages)
            messages += [reply.message, MORE]
            if value is not None:
                chat.reward(reply, value)
        return final

    # The Parrot never waits, so the episodes run one after another.
    stage = Stage(chatty, ["x" * (turn + 1) for _, turns in episodes for turn in range(len(turns))])
    group = stage.group(play, size=len(episodes), rewards=rewards)
    assert [each.turns for each in group.trajectories] == [len(turns) for _, turns in episodes]
    return group


def found_by_turn(config, group):
    """Each episode's advantages by turn, which its number of tokens tells."""
    found = []
    for episode in episode_advantages(config, [group], 4000, weigh):
        sample, by_turn = training_sample(episode, 0), {}
        advantages = iter(sample.advantages.tolist())
        for answer in (answer for sequence in sample.sequences for answer in sequence.answers()):
            [by_turn[answer.stop - answer.start - 2]] = {next(advantages) for _ in range(answer.start, answer.stop)}
        assert episode.advantage == pytest.approx(sample.advantages.mean(), abs=1e-6)
        found.append([by_turn[turn] for turn in sorted(by_turn)])
    return found


def later(turns, turn):
    return sum(value or 0 for value in turns[turn:])


def standardized(values):
    return [(value - fmean(values)) / (stdev(values) + 1e-6) for value in values]


def assert_matches(found, advantages_at):
    for index, (_, turns) in enumerate(EPISODES):
        assert found[index] == pytest.approx([advantages_at(turn)[index] for turn in range(len(turns))], abs=1e-5)


@pytest.mark.parametrize("branches", [1, 2, 4])
def test_a_turns_advantage_compares_the_rewards_to_go_however_the_history_branches(chatty, branches):
    group = play_group(chatty, EPISODES, branches)
    assert len(group.trajectories[2].sequences) == branches
    found = found_by_turn(GrpoConfig(), group)
    assert_matches(found, lambda turn: standardized([final + later(turns, turn) for final, turns in EPISODES]))


def test_rewards_to_go_are_rescaled_and_take_the_chosen_baseline(chatty):
    config = GrpoConfig(baseline="leave_one_out", advantage_normalization="none", reward_target_range=[-1, 1])

    def advantages_at(turn):
        returns = [2 * (final + later(turns, turn)) - 1 for final, turns in EPISODES]
        return [value - (sum(returns) - value) / 3 for value in returns]

    assert_matches(found_by_turn(config, play_group(chatty, EPISODES)), advantages_at)


def test_under_gdpo_they_are_one_more_component(chatty):
    def summed(turn):
        finals = standardized([final for final, _ in EPISODES])
        of_turns = standardized([later(turns, turn) for _, turns in EPISODES])
        return [2 * final + of_turn for final, of_turn in zip(finals, of_turns, strict=True)]

    found = found_by_turn(GrpoConfig(combine_rewards="gdpo"), play_group(chatty, EPISODES))
    assert_matches(found, lambda turn: [value / stdev(summed(0)) for value in summed(turn)])


def test_dynamic_sampling_keeps_a_group_whose_totals_tie_if_a_later_turn_does_not(chatty):
    config = GrpoConfig(dynamic_sampling=True)
    assert passes_dynamic_sampling(config, weigh, play_group(chatty, [(0, [1, 0]), (0, [0, 1])]))
    assert not passes_dynamic_sampling(config, weigh, play_group(chatty, [(0.7, [0.1, 0.2]), (0.9, [0.1, 0])]))


@pytest.mark.parametrize("branches", [1, 2])
def test_under_ppo_each_is_the_reward_of_its_turns_last_token(chatty, branches):
    config, rng = PpoConfig(gamma=0.9, gae_lambda=0.8), random.Random(0)
    episodes = episode_advantages(config, [play_group(chatty, EPISODES, branches)], 4000, weigh)
    samples = [training_sample(episode, 0) for episode in episodes]
    values = [np.float32([rng.random() for _ in sample.advantages]) for sample in samples]

    class Values:
        async def score(self, batch):
            return Scores(values, 0)

    found = asyncio.run(Critic(config, Values(), 10**6).with_gae(samples, None, list(map(request_order, episodes))))
    for (final, turns), row, sample in zip(EPISODES, values, found, strict=True):
        rewards = [reward for turn, value in enumerate(turns) for reward in [0] * (turn + 1) + [value or 0]]
        rewards[-1] += final
        # Turn k has k + 2 tokens, and the sequences hold one branch after the other.
        held = [turn for branch in range(branches) for turn in range(branch, len(turns), branches)]
        turn_of = [turn for turn in held for _ in range(turn + 2)]
        in_time = sorted(range(len(row)), key=turn_of.__getitem__)
        ahead, running, expected = 0.0, 0.0, []
        for reward, value in zip(reversed(rewards), reversed(row[in_time].tolist()), strict=True):
            running = reward + 0.9 * ahead - value + 0.9 * 0.8 * running
            ahead, expected = value, [running, *expected]
        assert sample.advantages[in_time] == pytest.approx(expected, abs=1e-5)
        assert sample.returns == pytest.approx(sample.advantages + row)


def test_a_plugins_figures_are_those_of_whole_episodes(chatty):
    def advantage(group):
        return group.rewards, {"mean": fmean(group.rewards)}

    plugin = PluginAdvantage(Plugin("algorithm.advantage", "my.f", advantage, {}))
    episode_advantages(GrpoConfig(), [play_group(chatty, [(0, [1, 0]), (1, [2, 0])])], 4000, weigh, plugin)
    assert plugin.metrics() == {"train/advantage/mean": 2}


@pytest.mark.parametrize(
    ("returned", "turns", "right", "wrong"),
    [
        (1.0, [-0.1, -0.7], 1, 0),
        (Reward(1.0, info={"extracted": "4"}), [-1.5], 1, 0),
        (0.5, [0.5], 0, 0),
        (0.0, [-0.1], 0, 1),
        (0.0, [0.5, 0.5], 1, 0),  # all of the reward comes through the turns
        (Reward(0.0, info={"extracted": "5"}), [0.5, 0.5], 0, 1),
    ],
)
@pytest.mark.parametrize("rewards", [{}, {"env": {"weight": 1.0}}], ids=["plain", "weighted"])
def test_an_answer_is_judged_without_the_rewards_of_its_turns(chatty, returned, turns, right, wrong, rewards):
    group = play_group(chatty, [(returned, turns)], rewards=rewards)
    found = training_metrics([group], 0)
    assert (found["train/groups_all_right"], found["train/groups_all_wrong"]) == (right, wrong)
    board = Scoreboard(1, [1], 0.95, env_has_weight=True)
    board.add([group.task], [describe(group, group.trajectories[0], False)])
    assert board.metrics()["val/pass@1"] == right


def test_gspo_cannot_tell_turns_apart_and_is_refused(chatty):
    with pytest.raises(UserError, match="Choose another loss"):
        episode_advantages(GrpoConfig(loss="gspo"), [play_group(chatty, EPISODES)], 4000, weigh)


def test_turn_rewards_and_skips_come_back_from_the_rollout_buffer(chatty, tmp_path):
    group = play_group(chatty, EPISODES, branches=2)
    skipped = Group(group.task, 0, "skipped", skip_reason="too hard", discarded_tokens=7)
    write_rollout_buffer(tmp_path / "buffer", {0: group, 1: skipped}, {})
    read = read_rollout_buffer(tmp_path / "buffer", {}, lambda cursor: (0, group.task))
    assert found_by_turn(GrpoConfig(), read[0]) == found_by_turn(GrpoConfig(), group)
    assert read[1] == skipped
