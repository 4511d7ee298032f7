import asyncio

import numpy as np
import pytest

from rlx import Reward, Task
from rlx.chat.format import ChatFormat
from rlx.config.algorithms import GrpoConfig
from rlx.config.clusters import ClusterConfig
from rlx.config.schema import Config
from rlx.config.sections import EndpointConfig, ModelConfig, RolloutConfig
from rlx.data.loading import UNNAMED
from rlx.envs.prompts import PromptsEnv
from rlx.errors import RunError
from rlx.records import Completion, Sampling
from rlx.rewards.manager import RewardManager
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.groups import GroupPlayer
from rlx.rollout.worker import RolloutWorker
from tests.support.models import END, EOS, VOCABULARY

TASK = Task("train:0", "test", [{"role": "user", "content": "hi"}], None, {"prompt": "hi"}, "tasks.jsonl, line 7")


class Scripted:
    """An engine that always says the same."""

    def __init__(self, tokens, seconds=0.0):
        self.token_ids = np.array([VOCABULARY.index(token) for token in tokens], np.int32)
        self.requests, self.seconds = [], seconds

    async def generate(self, request):
        self.requests.append(request)
        await asyncio.sleep(self.seconds)
        return Completion(self.token_ids, -np.ones(len(self.token_ids), np.float32), 0 * self.token_ids, "stop")

    async def release(self, episode):
        self.released = episode


@pytest.fixture
def play(tiny):
    def run(episode, engine=None, size=1, max_seq_len=None, **settings):
        chat_format = ChatFormat(ModelConfig(name=tiny(), max_seq_len=max_seq_len))
        config, endpoint = RolloutConfig(**settings), Endpoint(EndpointConfig(), "tiny")
        rewards = RewardManager(Config(algorithm=GrpoConfig(), cluster=ClusterConfig()), {UNNAMED: PromptsEnv()})
        worker = RolloutWorker(episode, engine or Scripted(["a", "<eos>"]), chat_format, endpoint, config, rewards)
        episodes = GroupPlayer(worker, chat_format, config, rewards)
        return asyncio.run(episodes.play_group(TASK, 0, size, Sampling(8, stop_token_ids=frozenset({EOS, END})), 0))

    return run


def spelled(sequence):
    """With the trained tokens in capitals."""
    pairs = zip(sequence.token_ids, sequence.loss_mask, strict=True)
    return "|".join(VOCABULARY[token].upper() if trained else VOCABULARY[token] for token, trained in pairs)


async def two_turns(task, chat):
    first = await chat.complete(task.messages)
    await chat.complete([*task.messages, first.message, {"role": "user", "content": "x"}])
    return 1


def test_turns_that_extend_each_other_are_one_sequence(play):
    engine = Scripted(["o", "<eos>"])
    [trajectory] = play(two_turns, engine).trajectories
    assert list(map(spelled, trajectory.sequences)) == ["<bos>|u|:|h|i|<eos>|a|:|O|<EOS>|u|:|x|<eos>|a|:|O|<EOS>"]
    assert [message["content"] for message in trajectory.messages] == ["hi", "o", "x", "o"]
    assert engine.requests[0].seed != engine.requests[1].seed


@pytest.mark.parametrize("end", ["<eos>", "<end>"])
def test_sampled_ids_are_kept_although_their_text_would_encode_otherwise(play, end):
    [trajectory] = play(two_turns, Scripted(["h", "e", end])).trajectories
    answer = f"H|E|{end.upper()}"
    assert list(map(spelled, trajectory.sequences)) == [f"<bos>|u|:|h|i|<eos>|a|:|{answer}|u|:|x|<eos>|a|:|{answer}"]


def test_an_answer_without_an_end_mark_is_closed_by_the_template_and_untrained_there(play):
    [trajectory] = play(two_turns, Scripted(["o"])).trajectories
    assert list(map(spelled, trajectory.sequences)) == ["<bos>|u|:|h|i|<eos>|a|:|O|<eos>|u|:|x|<eos>|a|:|O"]


def test_an_empty_generation_is_an_answer_without_trained_tokens(play):
    [trajectory] = play(two_turns, Scripted([])).trajectories
    assert (trajectory.turns, trajectory.generated_tokens) == (2, 0)


def test_the_turn_limit_ends_an_episode_as_truncated(play):
    [trajectory] = play(two_turns, max_turns=1).trajectories
    assert (trajectory.turns, trajectory.finish_reason, trajectory.reward.value) == (1, "length", 1)


def test_a_failure_can_be_given_a_fixed_reward(play):
    async def crashes(task, chat):
        await chat.complete(task.messages)
        raise KeyError("answer")

    group = play(crashes, size=2, failure_reward=-1)
    assert [trajectory.reward.value for trajectory in group.trajectories] == [-1, -1]
    assert (group.outcome, len(group.failures)) == ("scored", 2)


def test_an_episode_that_outgrows_the_context_ends_truncated_and_keeps_its_turns(play):
    engine = Scripted(["o", "<eos>"])
    [trajectory] = play(two_turns, engine, max_seq_len=12).trajectories
    assert (trajectory.finish_reason, trajectory.generated_tokens) == ("length", 2)
    assert engine.requests[0].sampling.max_new_tokens == 4


def test_a_prompt_that_the_environment_makes_too_long_is_skipped(play):
    async def padded(task, chat):
        await chat.complete([{"role": "system", "content": "x" * 80}, *task.messages])

    assert play(padded, size=3, max_seq_len=64).outcome == "too_long"


@pytest.mark.parametrize("bad", [None, float("nan"), float("inf"), "1", [1.0], Reward(1.0, {"part": float("nan")})])
def test_a_reward_that_is_no_number_is_a_failure_shown_with_its_row(play, caplog, bad):
    rewards = iter([1, 0, bad, np.float32(1)])

    async def episode(task, chat):
        reward = next(rewards)
        await chat.complete(task.messages)
        return reward

    group = play(episode, size=4, retries=0)
    assert [trajectory.reward.value for trajectory in group.trajectories] == [1, 0, 1]
    assert "Return a finite number" in group.failures[0]
    assert "tasks.jsonl, line 7\nrow: {'prompt': 'hi'}" in caplog.text


def test_a_retry_is_given_the_same_answer(play, caplog):
    engine, tries = Scripted(["a", "<eos>"]), []

    async def flaky(task, chat):
        tries.append(await chat.complete(task.messages))
        return 1 / (len(tries) - 1)

    group = play(flaky, engine)
    assert (group.failures, len(tries), len(engine.requests)) == ([], 2, 1)
    assert "in flaky\n    return 1 / (len(tries) - 1)" in caplog.text


def test_the_time_limit_counts_the_environment_and_not_the_engine(play):
    async def stuck(task, chat):
        await chat.complete(task.messages)
        await asyncio.Event().wait()

    assert play(two_turns, Scripted(["a"], seconds=0.3), timeout=0.2).outcome == "scored"
    group = play(stuck, timeout=0.05)
    assert group.outcome == "failed"
    assert "rollout.timeout=0.05" in group.failures[0]


def test_awaiting_something_cancelled_is_a_failure_and_not_a_hang(play):
    async def episode(task, chat):
        shared = asyncio.Future()
        shared.cancel()
        await shared

    assert play(episode).outcome == "failed"


def test_a_fault_of_the_engine_is_not_an_episodes_failure(play):
    class Broken:
        async def generate(self, request):
            raise RunError("the engine is gone")

    with pytest.raises(RunError, match="the engine is gone"):
        play(two_turns, Broken(), size=3)
