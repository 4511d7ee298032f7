"""What holds in every dialect of the endpoint: the keys, the limits, and errors in the client's own form."""

import asyncio
import json

import aiohttp
import anthropic
import openai
import pytest

from rlx.errors import RunError
from rlx.rollout import endpoint
from tests.rollout.test_endpoint import agent
from tests.support.episodes import HI, Stage

ROUTES = {"chat/completions": "messages", "responses": "input", "messages": "messages"}  # with the history's field
each_route = pytest.mark.parametrize("route", ROUTES)


async def post(url, route, headers=None, history=HI, **fields):
    body = {ROUTES.get(route, "messages"): history} | fields
    async with aiohttp.ClientSession() as http, http.post(f"{url}/{route}", json=body, headers=headers) as response:
        return response.status, await response.json()


async def stream(address, route):
    """Reads a streamed answer to its end, with the dialect's official client."""
    options = {"api_key": address.api_key, "max_retries": 0}
    if route == "messages":
        async with anthropic.AsyncAnthropic(base_url=address.anthropic_base_url, **options) as client:
            events = await client.messages.create(model="any", messages=HI, max_tokens=100, stream=True)
            return [event async for event in events]
    async with openai.AsyncOpenAI(base_url=address.base_url, **options) as client:
        create = client.responses.create if route == "responses" else client.chat.completions.create
        return [event async for event in await create(model="any", stream=True, **{ROUTES[route]: HI})]


@each_route
def test_the_key_may_come_in_four_ways(chatty, route):
    async def work(address):
        url, key, history = address.base_url, address.api_key, HI
        for way in (
            {"url": url, "headers": {"Authorization": f"Bearer {key}"}},
            {"url": url, "headers": {"x-api-key": key, "Authorization": "Bearer other"}},
            {"url": address.episode_url, "headers": {"x-api-key": "other"}},
            {"url": f"{address.episode_url}/v1"},  # Anthropic's clients add /v1
            {"url": url, "metadata": dict(address.metadata)},
        ):
            assert (await post(route=route, history=history, **way))[0] == 200
            history = [*history, {"role": "assistant", "content": "yes"}, *HI]

    stage = Stage(chatty, ["yes"] * 5)
    [sequence] = stage.marked(stage.trajectory(agent(work)))
    assert sequence.count("«") == 5


def test_one_episode_in_three_dialects_is_one_sequence(chatty):
    async def work(address):
        for turn, route in enumerate(ROUTES):
            await post(address.episode_url, route, history=[*HI, *[{"role": "assistant", "content": "a"}, *HI] * turn])

    trajectory = Stage(chatty, ["a"] * 3).trajectory(agent(work))
    assert (trajectory.turns, len(trajectory.sequences)) == (3, 1)


@pytest.mark.parametrize(
    ("route", "field", "expected"),
    [
        ("responses", "code", ["episode_not_found", "unknown_url", "request_too_large", "context_length_exceeded"]),
        ("messages", "type", ["permission_error", "not_found_error", "request_too_large", "invalid_request_error"]),
    ],
)
def test_refusals_are_in_the_dialect_of_their_route(chatty, route, field, expected):
    async def work(address):
        url = address.episode_url
        await post(url, route)
        refusals = [
            await post(address.base_url, route, {"x-api-key": "rlx-other"}),
            await post(url, f"{route}/batches"),
            await post(url, route, user="x" * 2**20),
            await post(url, route, history=[{"role": "user", "content": "x" * 100}], stream=True),
        ]
        assert [status for status, _ in refusals] == [403, 404, 413, 400]
        assert [body["error"][field] for _, body in refusals] == expected
        assert {body.get("type") for _, body in refusals} == {"error" if route == "messages" else None}
        assert refusals[-1][1]["error"]["message"].startswith("prompt is too long") == (route == "messages")

    assert Stage(chatty, ["one"], max_seq_len=100).trajectory(agent(work)).finish_reason == "length"


@each_route
def test_a_fault_inside_a_stream_is_raised_by_the_official_client(chatty, route):
    raised = []

    async def work(address):
        with pytest.raises((openai.APIError, anthropic.APIError)) as error:
            await stream(address, route)
        raised.append(str(error.value))

    with pytest.raises(RunError):
        Stage(chatty, [RunError("the engine is gone")]).group(agent(work))
    assert "the engine is gone" in raised[0]


@each_route
def test_a_stream_that_outlives_its_episode_ends_with_an_error(chatty, route):
    streams = []

    async def play(task, chat):
        address = await chat.address()
        if not streams:
            stage.engine.running.clear()
            streams.append(asyncio.create_task(stream(address, route)))
            while not stage.engine.requests:
                await asyncio.sleep(0.01)
            raise RuntimeError("The episode ends early, and is tried again.")
        with pytest.raises((openai.APIError, anthropic.APIError), match="key of an episode in progress"):
            await streams[0]
        stage.engine.running.set()
        await stream(address, route)
        return 0

    stage = Stage(chatty, ["lost", "kept"], retries=1)
    assert stage.marked(stage.trajectory(play))[0].endswith("«kept<|end|>»")


@pytest.mark.parametrize(
    ("route", "first", "waiting", "last"),
    [
        ("responses", "response.created", "response.in_progress", "response.completed"),
        ("messages", "message_start", "ping", "message_stop"),
    ],
)
def test_a_stream_opens_at_once_and_stays_alive_with_events(chatty, monkeypatch, route, first, waiting, last):
    async def work(address):
        stage.engine.running.clear()
        body = {ROUTES[route]: HI, "stream": True}
        async with aiohttp.ClientSession() as http, http.post(f"{address.episode_url}/{route}", json=body) as response:
            for name in (first, waiting, waiting):
                assert (await response.content.readuntil(b"\n\n")).startswith(f"event: {name}\n".encode())
            stage.engine.running.set()
            assert (await response.text()).split("\n\n")[-2].startswith(f"event: {last}\n")

    monkeypatch.setattr(endpoint, "_KEEP_ALIVE_SECONDS", 0.01)
    stage = Stage(chatty, ["one"])
    assert stage.trajectory(agent(work)).turns == 1


@each_route
def test_a_value_of_the_wrong_type_anywhere_is_no_server_error(chatty, route):
    parts = [{"type": "text", "text": "a"}]
    body = {
        "chat/completions": {"messages": [{"role": "user", "content": parts}], "tools": [{"function": {"name": "f"}}]},
        "responses": {
            "input": [
                {"type": "message", "role": "user", "content": parts},
                {"type": "reasoning", "id": "r", "summary": parts, "encrypted_content": "rlx0"},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": parts},
            ],
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
            "reasoning": {"effort": "low"},
            "metadata": {"a": "b"},
        },
        "messages": {
            "system": parts,
            "messages": [
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "rlx0"}]},
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": parts}]},
            ],
            "tools": [{"name": "f", "input_schema": {}}],
            "thinking": {"type": "enabled"},
        },
    }[route]

    def spoiled(value):
        yield from (None, 1, "\ud83d", [[]], {"type": []})
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for wrong in spoiled(value[key]):
                yield value | {key: wrong} if isinstance(value, dict) else [*value[:key], wrong, *value[key + 1 :]]

    async def work(address):
        async with aiohttp.ClientSession() as http:
            for each in (body, *spoiled(body)):
                async with http.post(f"{address.episode_url}/{route}", data=json.dumps(each)) as response:
                    assert response.status in ((200,) if each is body else (200, 400)), each
                    assert ("error" if response.status == 400 else "id") in await response.json()

    Stage(chatty, ["x"] * 500, max_turns=500).trajectory(agent(work))


@pytest.mark.parametrize("route", ["responses", "messages"])
def test_more_items_than_the_context_has_tokens_are_not_rendered(chatty, route):
    async def work(address):
        await post(address.episode_url, route)
        parts = [{"type": "text", "text": ""}] * 17_000
        status, body = await post(address.episode_url, route, history=[{"role": "assistant", "content": parts}, *HI])
        assert (status, "context length" in body["error"]["message"]) == (400, True)

    assert Stage(chatty, ["one"]).trajectory(agent(work)).finish_reason == "length"


@pytest.mark.parametrize("route", ["responses", "messages"])
def test_an_unknown_field_and_a_refusal_are_logged_once(chatty, caplog, route):
    async def work(address):
        for _ in range(2):
            assert (await post(address.episode_url, route, novel=1))[0] == 200
            assert (await post(address.episode_url, route, tools=[{"type": "web_search"}]))[0] == 400

    Stage(chatty, ["one", "two"]).trajectory(agent(work))
    assert caplog.text.count("does not know the field 'novel'") == 1
    assert caplog.text.count("refused an agent's request. tools.0") == 1
