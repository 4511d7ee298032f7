"""The one address in front of several workers' endpoints, and episodes that the driver directs."""

import asyncio
import contextlib
from types import SimpleNamespace

import aiohttp
import pytest

from rlx import Env, Reward, RunError
from rlx.chat.format import ChatFormat
from rlx.config.sections import EndpointConfig, ModelConfig
from rlx.config.workers import WorkerPlace
from rlx.envs.in_driver import DirectedEpisodes, direct_episodes
from rlx.process.concurrency import cancel
from rlx.process.serve import invoke
from rlx.records import GroupMember, Sampling
from rlx.rollout.causes import ReportedError
from rlx.rollout.chat import Chat
from rlx.rollout.conversation import Conversation
from rlx.rollout.endpoint import BehindRouter, Endpoint
from rlx.rollout.endpoint_router import EndpointRouter
from rlx.rollout.watchdog import Watchdog
from tests.support.scripted import Parrot

HI = {"model": "any", "messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture
def with_router(chatty):
    """Runs an async function on a router over two workers, each with an episode whose model says the worker's index."""

    async def main(test):
        config, chat_format = EndpointConfig(max_request_mb=1), ChatFormat(ModelConfig(name=chatty))
        router = EndpointRouter(config)
        origin, workers = await router.start(), []
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(router.close)
            for index in range(2):
                endpoint = Endpoint(config, "tiny", BehindRouter(WorkerPlace(index, 2), "127.0.0.1", origin))
                stack.push_async_callback(endpoint.close)
                await router.set_worker(index, await endpoint.origin())
                engine = Parrot(chat_format.tokenizer.pretrained, [f"worker {index}"] * 9)
                limits = {"seed": 0, "max_turns": 9, "watchdog": Watchdog(0.3)}
                conversation = Conversation(engine.generate, chat_format, Sampling(50), **limits)
                chat = Chat(conversation, endpoint, GroupMember("group", 1, 0))
                workers.append(SimpleNamespace(chat=chat, address=await chat.address(), engine=engine))
            http = await stack.enter_async_context(aiohttp.ClientSession(origin))
            await asyncio.wait_for(test(http, workers, router), 30)

    return lambda test: asyncio.run(main(test))


def test_each_way_to_send_the_key_reaches_its_worker(with_router):
    async def test(http, workers, _):
        assert workers[0].address.base_url == workers[1].address.base_url
        for index, worker in enumerate(workers):
            key = worker.address.api_key
            ways = [
                ("/v1", {"json": HI, "headers": {"Authorization": f"Bearer {key}"}}),
                ("/v1", {"json": HI | {"metadata": dict(worker.address.metadata)}}),
                (f"/episodes/{key}/v1", {"json": HI}),
                (f"/episodes/{key}/v1", {"json": HI | {"stream": True}}),
            ]
            for base, arguments in ways:
                async with http.post(f"{base}/chat/completions", **arguments) as response:
                    text = await response.text()
                assert response.status == 200 and f"worker {index}" in text
            assert response.content_type == "text/event-stream" and text.endswith("data: [DONE]\n\n")

    with_router(test)


def test_it_refuses_as_an_endpoint_does(with_router):
    async def test(http, workers, _):
        async def refusal(path, **arguments):
            async with http.post(path, **arguments) as response:
                return response.status, (await response.json())["error"]["code"]

        for key in ("none", f"rlx-{'0' * 32}1", f"rlx-{'0' * 32}77"):
            assert await refusal(f"/episodes/{key}/v1/chat/completions", json=HI) == (403, "episode_not_found")
        assert await refusal("/v1/embeddings", json=HI) == (404, "unknown_url")
        assert await refusal("/v1/chat/completions", json={"long": "x" * 2**20}) == (413, "request_too_large")

    with_router(test)


def test_a_request_to_a_frozen_worker_ends_when_that_is_replaced(with_router):
    async def test(http, workers, router):
        workers[1].engine.running.clear()
        posting = asyncio.create_task(http.post(f"/episodes/{workers[1].address.api_key}/v1/chat/completions", json=HI))
        while not workers[1].engine.requests:
            await asyncio.sleep(0.01)
        await router.set_worker(1, "http://127.0.0.1:9")
        assert (await posting).status == 403
        out_of_reach = await http.post(f"/episodes/{workers[1].address.api_key}/v1/chat/completions", json=HI)
        assert out_of_reach.status == 503 and "x-should-retry" not in out_of_reach.headers

    with_router(test)


class Directed(Env):
    def __init__(self, play):
        self._play = play

    async def play(self, task, chat):
        return await self._play(chat)


@pytest.fixture
def directed(with_router):
    """Plays an episode as a worker does, under a limit of 0.3 s, while the driver runs this function."""

    def run(play):
        outcomes = []

        async def test(http, workers, _):
            episodes, chat = DirectedEpisodes(), workers[0].chat
            worker = SimpleNamespace(call=lambda _, method, *args: invoke(episodes, method, args))
            directing = asyncio.create_task(direct_episodes(Directed(lambda chat: play(chat, http)), worker))
            try:
                async with chat._conversation.watchdog.watching():
                    outcomes.append(await episodes.play(None, chat))
            finally:
                await asyncio.sleep(0.02)
                assert not [task for task in asyncio.all_tasks() if task.get_coro().__name__ == "_direct"]
                await cancel([directing])

        with_router(test)
        return outcomes[0]

    return run


def test_the_drivers_queue_stops_the_workers_clock(directed):
    async def play(chat, _):
        with chat.waiting():
            await asyncio.sleep(0.6)
        return Reward(1.0)

    assert directed(play) == Reward(1.0)


def test_an_episode_that_times_out_in_the_worker_is_cancelled_in_the_driver(directed):
    with pytest.raises(TimeoutError, match=r"rollout\.timeout"):
        directed(lambda *_: asyncio.Event().wait())


@pytest.mark.parametrize(("error", "arrives_as"), [(KeyError("tool"), ReportedError), (RunError("tool"), RunError)])
def test_only_an_error_of_the_run_keeps_its_class(directed, error, arrives_as):
    async def play(*_):
        raise error

    with pytest.raises(arrives_as, match="tool"):
        directed(play)


def test_a_refused_request_fails_the_episode_although_the_agent_went_on(directed):
    async def play(chat, http):
        await http.post(f"/episodes/{(await chat.address()).api_key}/v1/chat/completions", json={"messages": 3})
        return Reward(0.0)

    with pytest.raises(RuntimeError, match="could not answer the agent's last request"):
        directed(play)
