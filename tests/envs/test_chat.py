"""What an environment can ask of its Chat, and rlx.Skip within one group."""

import functools
import itertools
from dataclasses import replace

import pytest

from rlx import Skip, ToolError
from rlx.errors import UserError
from tests.support.episodes import HI, Stage
from tests.support.scripts import call

MORE = {"role": "user", "content": "more"}
SCHEMA = {"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {}}}}


def halve(number: int, row):
    """Halve an even number."""
    row["calls"] = row.get("calls", 0) + 1
    if number % 2:
        raise ToolError("That is odd.")
    return [number // 2, row["calls"]]


def test_a_turns_limit_and_stops_hold_for_that_turn_alone(chatty):
    stage, replies = Stage(chatty, ["abcdef", "ab;cd", "abcdef"]), []

    async def play(task, chat):
        for options in ({"max_new_tokens": 3}, {"stop": "b;"}, {"max_new_tokens": 10**6}):
            replies.append(await chat.complete(HI, **options))
        return 0

    trajectory = stage.trajectory(play)
    sampling = [(request.sampling.max_new_tokens, request.sampling.stop) for request in stage.engine.requests]
    run_limit = sampling[1][0]
    assert sampling == [(3, ()), (run_limit, ("b;",)), (run_limit, ())]
    assert [reply.text for reply in replies] == ["abc", "ab;", "abcdef"]
    assert [reply.generated_tokens for reply in replies] == [3, 6, 7]
    assert (trajectory.generated_tokens, replies[0].finish_reason) == (16, "length")


@pytest.mark.parametrize("options", [{"max_new_tokens": 0}, {"max_new_tokens": 2.5}, {"stop": ""}, {"stop": [1]}])
def test_a_bad_limit_or_stop_is_named(chatty, options):
    [failure] = Stage(chatty, []).group(lambda task, chat: chat.complete(HI, **options)).failures
    assert f"chat.complete got {next(iter(options))}=" in failure


def test_functions_are_offered_and_run_with_a_row_for_each_episode(chatty):
    calls = "".join([call("halve", number=8), call("halve", number=3), call("halve", number="x"), call("other")])
    stage = Stage(chatty, [calls, "4"] * 2)

    async def play(task, chat):
        reply = await chat.complete(HI, [halve, SCHEMA])
        results = await chat.run_tools(reply.tool_calls, [halve, SCHEMA])
        await chat.complete([*HI, reply.message, *results], [halve, SCHEMA])
        return 0

    for group in stage.groups(play, count=2):
        [trajectory] = group.trajectories
        right, odd, mistyped, unknown = (each["content"] for each in trajectory.messages if each["role"] == "tool")
        assert (right, odd, len(trajectory.sequences)) == ("[4, 1]", "Error: That is odd.", 1)
        assert "valid integer" in mistyped
        assert unknown == "Error: there is no tool other. The tools are: halve, search."
    prompt = stage.tokenizer.decode(stage.engine.requests[0].prompt_ids)
    assert "Halve an even number." in prompt
    assert '"row"' not in prompt


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([SCHEMA], "a schema without a function"),
        ([halve, halve], "Two tools are called halve"),
        ([lambda: 1], "Define it with def"),
        ([functools.partial(halve, 2)], "Define it with def"),
    ],
)
def test_tools_that_cannot_be_run_stop_the_run(chatty, tools, message):
    async def play(task, chat):
        await chat.run_tools((await chat.complete(HI, tools)).tool_calls, tools)

    with pytest.raises(UserError, match=message):
        Stage(chatty, [call("search")]).group(play)


def test_turn_rewards_add_to_the_episodes_and_one_without_a_turn_goes_to_the_last(chatty):
    async def play(task, chat):
        messages = HI
        for value in (0.25, 0.5, 2):
            reply = await chat.complete(messages)
            chat.reward(reply, value)
            messages = [*messages, reply.message, MORE]
        return 1

    trajectory = Stage(chatty, ["a", "a"], max_turns=2).trajectory(play)
    assert (trajectory.turn_rewards, trajectory.reward.value) == ([0.25, 2.5], 3.75)
    assert trajectory.reward.components == {"turns/sum": 2.75}


@pytest.mark.parametrize(("change", "value", "message"), [(replace, 1, "not a copy"), (None, float("nan"), "finite")])
def test_a_bad_turn_reward_fails_the_episode_whose_fixed_reward_is_all_it_gets(chatty, change, value, message):
    async def play(task, chat):
        reply = await chat.complete(HI)
        chat.reward(reply, 5)
        chat.reward(change(reply) if change else reply, value)

    group = Stage(chatty, ["a"], failure_reward=-1).group(play)
    assert message in group.failures[0]
    assert [(each.reward.value, each.turn_rewards) for each in group.trajectories] == [(-1, ())]


def test_one_episodes_skip_passes_over_its_group_without_a_retry_and_its_tokens_are_counted(chatty):
    stage, numbers = Stage(chatty, ["abc"] * 3, retries=2, failure_reward=0), itertools.count()

    async def play(task, chat):
        await chat.complete(HI)
        if next(numbers) == 1:
            raise Skip("no \x1b[1mgood")
        return 1

    group = stage.group(play, size=3)
    assert (group.outcome, group.trajectories, group.failures, group.discarded_tokens) == ("skipped", [], [], 12)
    assert next(numbers) == 3
    assert group.skip_reason.endswith("good")
    assert "\x1b" not in group.skip_reason
