"""The way of routes from an engine's completions to an episode's sequences."""

from dataclasses import replace

import numpy as np
import pytest

from rlx.artifacts.rollout_buffer import read_rollout_buffer, write_rollout_buffer
from rlx.records import TrainingSample
from rlx.routes import is_reported
from tests.rollout.test_endpoint import agent, post, said
from tests.support.episodes import HI, Stage
from tests.support.scripted import Parrot

MORE = {"role": "user", "content": "more"}


class Tracing(Parrot):
    """In place of experts, a row names the token that was read, its position, and the number of the request."""

    rows = 0

    async def generate(self, request):
        completion = await super().generate(request)
        read = [*request.prompt_ids, *completion.token_ids[:-1]]
        assert request.known_routes < len(request.prompt_ids)
        routes = np.array([[[id, position, len(self.requests)]] for position, id in enumerate(read)], np.uint16)
        self.rows += len(read) - request.known_routes
        return replace(completion, routed_experts=routes[request.known_routes :])


def stage_of(model, texts, **settings):
    stage = Stage(model, [], **settings)
    stage.engine = Tracing(stage.tokenizer.pretrained, texts)
    return stage


def reporters(sequence):
    """Checks that each row is its own token's. Returns the request that reported each, or 0 where none did."""
    routes, reported = sequence.routed_experts[:, 0], is_reported(sequence.routed_experts)
    assert len(routes) == len(sequence.token_ids)
    assert routes[reported, 0].tolist() == sequence.token_ids[reported].tolist()
    assert routes[reported, 1].tolist() == np.flatnonzero(reported).tolist()
    return np.where(reported, routes[:, 2], 0).tolist()


def first_readers(ends, length):
    """For requests whose answers end at these positions, and whose last tokens they therefore do not read."""
    return [next((number for number, end in enumerate(ends, 1) if at < end - 1), 0) for at in range(length)]


def test_each_token_of_an_agents_turns_is_reported_once_by_the_first_request_that_reads_it(chatty):
    async def work(address):
        messages = HI
        for _ in range(3):
            messages = [*messages, said(await post(address, messages=messages)), MORE]

    stage = stage_of(chatty, ["one", "two", "three"])
    [sequence] = stage.trajectory(agent(work)).sequences
    length = len(sequence.token_ids)
    assert reporters(sequence) == first_readers([answer.stop for answer in sequence.answers()], length)
    assert stage.engine.rows == length - 1


def test_a_fork_keeps_the_routes_of_its_trunk_and_a_new_history_has_its_own(chatty):
    async def play(task, chat):
        trunk = [*HI, (await chat.complete(HI)).message]
        await chat.complete([*trunk, MORE])
        await chat.complete([*trunk, {"role": "user", "content": "otherwise"}])
        await chat.complete([*HI, {"role": "assistant", "content": "rewritten"}, MORE])
        return 0

    main, fork, rewritten = stage_of(chatty, ["one", "two", "three", "four"]).trajectory(play).sequences
    trunk = main.answers()[0].stop - 1
    assert reporters(main) == [1] * trunk + [2] * (len(main.token_ids) - trunk - 1) + [0]
    assert reporters(fork) == [1] * trunk + [3] * (len(fork.token_ids) - trunk - 1) + [0]
    assert reporters(rewritten) == [4] * (len(rewritten.token_ids) - 1) + [0]


@pytest.mark.parametrize(
    ("texts", "budget", "stop", "unread"),
    [
        (["<think>abcdef", "42"], 10, [], 1),
        (["<think>", *"nk>", "42"], 4, [], 1),  # the budget ends within the mark
        (["<think>abcdef"], 10, ["</think>"], 1 + len("\n</think>")),  # the forced tokens end the turn
        (["<think>a</think>12", "3456"], 17, ["13"], 1),  # a stop string lies across two requests
    ],
)
def test_forced_tokens_get_their_routes_from_the_request_that_goes_on(chatty, texts, budget, stop, unread):
    async def work(address):
        await post(address, stop=stop)

    [sequence] = stage_of(chatty, texts, thinking_budget=budget).trajectory(agent(work)).sequences
    found = reporters(sequence)
    assert found[-unread:] == [0] * unread
    assert found[:-unread] == sorted(found[:-unread])
    assert set(found[:-unread]) == set(range(1, len(texts) + 1))
    assert found.count(1) == sequence.answers()[0].start + budget - 1


def test_the_rollout_buffer_keeps_routes_and_other_models_are_not_sent_them(chatty, tmp_path):
    async def play(task, chat):
        await chat.complete(HI)
        return 0

    group = stage_of(chatty, ["one"]).group(play)
    write_rollout_buffer(tmp_path / "buffer", {0: group}, {})
    [trajectory] = read_rollout_buffer(tmp_path / "buffer", {}, lambda _: (0, group.task))[0].trajectories
    [sequence], [original] = trajectory.sequences, group.trajectories[0].sequences
    np.testing.assert_array_equal(sequence.routed_experts, original.routed_experts, strict=True)
    sample = TrainingSample([sequence])
    assert sample.as_sampled().sequences[0].routed_experts is sequence.routed_experts
    assert sample.tokens_only().sequences[0].routed_experts is None
