import asyncio
import json
import re
import resource
from functools import partial

import aiohttp
import pytest

from rlx.errors import RunError
from rlx.rollout import endpoint
from tests.support.chat_models import NO_TOOLS
from tests.support.episodes import HI, Stage
from tests.support.scripts import call

TOOLS = [{"type": "function", "function": {"name": "f"}}]


async def post(address, key=None, url=None, data=None, **body):
    headers = {"Authorization": f"Bearer {key or address.api_key}"}
    data = data or json.dumps({"model": "any", "messages": HI, **body})
    async with (
        aiohttp.ClientSession() as http,
        http.post(f"{url or address.base_url}/chat/completions", data=data, headers=headers) as response,
    ):
        return response.status, await (response.text() if body.get("stream") else response.json())


def agent(work):
    """An episode that hands its address to `work`."""

    async def play(task, chat):
        await work(await chat.address())
        return 0

    return play


def said(answer):
    return answer[1]["choices"][0]["message"]


def test_an_episode_is_known_by_key_by_url_or_by_metadata_and_by_nothing_else(chatty):
    async def work(address):
        assert address.base_url.startswith("http://127.0.0.1:")
        history = list(HI)
        for way in ({}, {"key": "x", "url": address.episode_url}, {"key": "x", "metadata": dict(address.metadata)}):
            history += [said(await post(address, messages=history, **way)), {"role": "user", "content": "more"}]
        wrong_url = address.episode_url.replace(address.api_key, "rlx-guess")
        for way in ({}, {"url": wrong_url}, {"metadata": {"rlx_episode": ["x"]}}, {"data": "not json"}):
            assert (await post(address, key="x", **way))[0] == 403
        async with aiohttp.ClientSession() as http:
            assert (await http.get(f"{address.base_url}/models")).status == 403
            assert (await (await http.get(f"{address.episode_url}/models")).json())["data"][0]["id"] == "tiny"

    stage = Stage(chatty, ["one", "two", "three"])
    [sequence] = stage.marked(stage.trajectory(agent(work)))
    assert sequence.count("«") == 3


def test_the_key_of_a_finished_episode_is_void(chatty):
    addresses = []

    async def work(address):
        addresses.append(address)
        await post(address)
        if address is addresses[0]:
            return
        for _ in range(500):
            if (await post(addresses[0], n=2))[0] == 403:
                return
            await asyncio.sleep(0.01)
        raise AssertionError("the key still works")

    assert not Stage(chatty, ["one", "two"]).group(agent(work), size=2).failures


def test_reasoning_and_calls_go_out_apart_and_come_back_as_the_same_tokens(chatty):
    text = "<think>hm</think> So. " + call("f", n=1).replace(": ", ":")

    async def work(address):
        status, body = await post(address, tools=TOOLS, logprobs=True, return_tokens_as_token_ids=True, temperature=0)
        [choice], message = body["choices"], body["choices"][0]["message"]
        assert (status, choice["finish_reason"]) == (200, "tool_calls")
        assert (message["content"], message["reasoning_content"]) == ("So.", "hm")
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"n": 1}
        assert len(choice["logprobs"]["content"]) == len(message["generation_token_ids"]) == len(text) + 1
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "r"}
        await post(address, tools=TOOLS, messages=[*HI, message, result])

    stage = Stage(chatty, [text, "done"])
    [sequence] = stage.marked(stage.trajectory(agent(work)))
    assert f"«{text}<|end|>»" in sequence
    assert stage.engine.requests[0].sampling.temperature == 0.7


def test_a_stream_carries_the_same_answer(chatty):
    async def work(address):
        _, text = await post(address, tools=TOOLS, stream=True, stream_options={"include_usage": True})
        *events, done = (line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: "))
        first, last, usage = map(json.loads, events)
        assert first["choices"][0]["delta"]["tool_calls"][0]["function"]["name"] == "f"
        assert (last["choices"][0]["finish_reason"], done) == ("tool_calls", "[DONE]")
        assert usage["usage"]["completion_tokens"] == len(call("f")) + 1

    assert Stage(chatty, [call("f")]).trajectory(agent(work)).turns == 1


def test_a_stream_has_its_headers_at_once_and_stays_alive_during_a_long_answer(chatty, monkeypatch):
    async def work(address):
        stage.engine.running.clear()
        body = {"messages": HI, "stream": True}
        async with (
            aiohttp.ClientSession() as http,
            http.post(f"{address.episode_url}/chat/completions", json=body) as response,
        ):
            assert (response.status, response.content_type) == (200, "text/event-stream")
            for _ in range(3):
                assert (await response.content.readuntil(b"\n\n")).startswith(b":")
            stage.engine.running.set()
            assert '"content": "one"' in await response.text()
        assert (await post(address, stream=True))[0] == 400  # a limit keeps its status

    monkeypatch.setattr(endpoint, "_KEEP_ALIVE_SECONDS", 0.01)
    stage = Stage(chatty, ["one"], max_turns=1)
    assert stage.trajectory(agent(work)).turns == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_outlives_its_episode_is_refused_in_words_that_leave_a_shared_client_on(chatty, stream):
    requests = []

    async def play(task, chat):
        address = await chat.address()
        if requests:
            requests.append(await requests[0])
        else:
            stage.engine.running.clear()
            requests.append(asyncio.create_task(post(address, stream=stream)))
            while not stage.engine.requests:
                await asyncio.sleep(0.01)
            raise RuntimeError("The episode ends early, and is tried again.")
        stage.engine.running.set()
        await post(address)
        return 0

    stage = Stage(chatty, ["lost", "kept"], retries=1)
    stage.trajectory(play)
    status, body = requests[1]
    assert (status, "episode_not_found" in str(body)) == (200 if stream else 403, True)
    assert not re.search("api.key|authentication", str(body), re.IGNORECASE)


def test_without_parallel_calls_the_first_is_returned_and_both_are_trained(chatty):
    text = call("f", n=1) + call("f", n=2)

    async def work(address):
        message = said(await post(address, tools=TOOLS, parallel_tool_calls=False))
        assert [own["function"]["arguments"] for own in message["tool_calls"]] == ['{"n": 1}']
        history = [*HI, message, {"role": "tool", "content": "r"}]
        assert len(said(await post(address, tools=TOOLS, messages=history))["tool_calls"]) == 2

    stage = Stage(chatty, [text, text])
    first, second = stage.marked(stage.trajectory(agent(work)))
    assert first.endswith(f"«{text}<|end|>»")
    assert '"n": 2' not in second.partition("«")[0]  # the next turn sees what a served model would


READS_PARTS = NO_TOOLS.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}",
)


@pytest.mark.parametrize(
    ("template", "joined"),
    [(NO_TOOLS, "a\nb"), (NO_TOOLS.replace("m.content", "m.content.strip()"), "a\nb"), (READS_PARTS, "ab")],
)
def test_text_parts_are_joined_by_line_breaks_unless_the_template_reads_parts(chatty, template, joined):
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    stage = Stage(chatty, ["one"], template=template)
    [sequence] = stage.marked(stage.trajectory(agent(partial(post, messages=messages))))
    assert f"user\n{joined}<|end|>" in sequence


OPENS_REASONING = NO_TOOLS.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    ("template", "prefill", "text", "prompt_end", "returned"),
    [
        (NO_TOOLS, {"content": "It is"}, " 4.", "It is", (None, " 4.")),
        (NO_TOOLS, {"content": "<think>So"}, " two</think> 4", "<think>So", (" two", "4")),
        (NO_TOOLS, {"reasoning_content": "So"}, " two</think>4", "<think>\nSo", (" two", "4")),
        (NO_TOOLS, {"reasoning": "So", "content": "It"}, " is", "<think>\nSo\n</think>\n\nIt", (None, " is")),
        (OPENS_REASONING, {"content": "<think>\nSo"}, " two</think>4", "<think>\nSo", (" two", "4")),
        (OPENS_REASONING, {"content": "It is"}, " 4.", "<think>\n\n</think>\n\nIt is", (None, " 4.")),
    ],
)
def test_a_prefill_is_continued_and_is_not_trained(chatty, template, prefill, text, prompt_end, returned):
    async def work(address):
        message = said(await post(address, messages=[*HI, {"role": "assistant", **prefill}], **CONTINUE))
        assert (message.get("reasoning_content"), message["content"]) == returned

    stage = Stage(chatty, [text], template=template)
    [sequence] = stage.marked(stage.trajectory(agent(work)))
    assert sequence == f"<|start|>user\nhi<|end|>\n<|start|>assistant\n{prompt_end}«{text}<|end|>»"


def test_an_answer_that_was_cut_off_and_continued_is_one_sequence_with_the_turns_after_it(chatty):
    async def work(address):
        start = said(await post(address, max_tokens=3))["content"]
        prefill = {"role": "assistant", "content": f"{start}!"}
        whole = said(await post(address, messages=[*HI, prefill], echo=True, **CONTINUE))
        assert whole["content"] == "one!two"
        await post(address, messages=[*HI, whole, *HI, {"role": "assistant", "content": "So"}], **CONTINUE)

    stage = Stage(chatty, ["one more", "two", "three"])
    [sequence] = stage.marked(stage.trajectory(agent(work)))
    assert sequence.endswith("«one»!«two<|end|>»\n<|start|>user\nhi<|end|>\n<|start|>assistant\nSo«three<|end|>»")


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_that_samples_one_prompt_several_times_trains_on_each_answer(chatty, stream):
    examples = [*HI, {"role": "assistant", "content": "an example"}, *HI]

    async def work(address):
        await post(address, messages=examples, stream=stream)
        await asyncio.gather(*(post(address, messages=examples, stream=stream) for _ in range(2)))

    stage = Stage(chatty, ["one", "two", "three"])
    trajectory = stage.trajectory(agent(work))
    assert [text.partition("«")[2] for text in stage.marked(trajectory)] == [
        f"{answer}<|end|>»" for answer in ("one", "two", "three")
    ]
    assert trajectory.messages[: trajectory.first_answer] == examples


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_ready_just_as_its_client_leaves_is_not_trained(chatty, monkeypatch, stream):
    requests, read = [], endpoint.read_body

    async def remembering(request, config):
        requests.append(request)
        return await read(request, config)

    async def work(address):
        stage.engine.running.clear()
        lost = asyncio.create_task(post(address, stream=stream))
        while not stage.engine.requests:
            await asyncio.sleep(0.01)
        stage.engine.running.set()
        requests[0].transport.close()
        with pytest.raises(aiohttp.ClientError):
            await lost
        await post(address)

    monkeypatch.setattr(endpoint, "read_body", remembering)
    stage = Stage(chatty, ["lost", "kept"])
    [sequence] = stage.marked(stage.trajectory(agent(work)))
    assert sequence.endswith("«kept<|end|>»")


def test_text_far_beyond_the_context_is_refused_without_being_encoded(chatty, monkeypatch):
    async def work(address):
        await post(address)
        status, body = await post(address, messages=[{"role": "user", "content": "ab " * 300_000}])
        assert (status, body["error"]["code"]) == (400, "context_length_exceeded")

    stage = Stage(chatty, ["one"], max_seq_len=100)
    lengths, encode = [], stage.tokenizer.pretrained.encode
    monkeypatch.setattr(
        stage.tokenizer.pretrained,
        "encode",
        lambda text, **options: lengths.append(len(text)) or encode(text, **options),
    )
    stage.trajectory(agent(work))
    assert sum(lengths) < 100_000


@pytest.mark.parametrize("depth", [300, 5000])
def test_deeply_nested_arguments_are_a_bad_request(chatty, depth):
    arguments = '{"a": ' + "[" * depth + "]" * depth + "}"
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}

    async def work(address):
        assert (await post(address, messages=[*HI, called, *HI]))[0] == 400
        await post(address)

    assert Stage(chatty, ["one"]).trajectory(agent(work)).turns == 1


def test_a_request_is_held_while_the_engine_is_paused_and_dropped_if_its_client_leaves(chatty):
    async def work(address):
        stage.engine.running.clear()
        impatient = asyncio.create_task(post(address, messages=[{"role": "user", "content": "gone"}]))
        while not stage.engine.requests:
            await asyncio.sleep(0.01)
        patient = asyncio.create_task(post(address))
        impatient.cancel()
        await asyncio.sleep(0.3)
        assert not patient.done()
        stage.engine.running.set()
        assert (await patient)[0] == 200

    stage = Stage(chatty, ["one", "two"])
    assert stage.trajectory(agent(work)).turns == 1


@pytest.mark.parametrize("limit", [{"max_turns": 1}, {"max_seq_len": 40}])
def test_a_limit_ends_the_episode_in_words_that_clients_know(chatty, limit):
    async def work(address):
        status, body = await post(address, messages=[*HI, said(await post(address)), *HI])
        assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
        assert "context length" in body["error"]["message"]

    trajectory = Stage(chatty, ["one"], **limit).trajectory(agent(work))
    assert (trajectory.turns, trajectory.finish_reason) == (1, "length")


def test_a_first_prompt_that_is_too_long_skips_the_task(chatty):
    assert Stage(chatty, [], max_seq_len=5).group(agent(post)).outcome == "too_long"


def test_bad_requests_are_refused_with_the_reason_and_the_episode_goes_on(chatty):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    bad = [{"n": 2}, {"max_tokens": 0}, {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}]
    bad += [{"messages": []}, {"messages": [{}]}, {"messages": image}, {"tools": [{}]}, {"stop": ""}, {"data": "[1"}]
    bad += [CONTINUE, {"add_generation_prompt": False}, CONTINUE | {"add_generation_prompt": True}]

    async def work(address):
        for body in bad:
            status, answer = await post(address, **body)
            assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), body
            assert "max_tokens" not in str(answer)
        assert (await post(address, user="x" * 2**20))[0] == 413
        assert said(await post(address, max_tokens=2))["content"] == "on"

    assert Stage(chatty, ["one"]).trajectory(agent(work)).finish_reason == "length"


def test_a_fault_of_the_engine_ends_the_run_although_the_agent_swallows_it(chatty):
    with pytest.raises(RunError, match="the engine is gone"):
        Stage(chatty, [RunError("the engine is gone")]).group(agent(post))


def test_episodes_beyond_the_limit_on_open_files_wait_without_timing_out(chatty, monkeypatch, caplog):
    playing, most = set(), []

    async def play(task, chat):
        address, again = await asyncio.gather(chat.address(), chat.address())
        playing.add(address.api_key)
        most.append(len(playing))
        with chat.waiting():
            await asyncio.sleep(0.6)  # the last of three rounds waits for longer than its timeout
            assert (await post(again))[0] == 200
        playing.remove(address.api_key)
        return 0

    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    group = Stage(chatty, ["hi"] * 6, timeout=1).group(play, size=6)
    assert (len(group.trajectories), group.failures, max(most)) == (6, [], 2)
    assert caplog.text.count("The hard limit of 16 open files allows 2 agent episodes") == 1


def test_chat_completions_follow_the_effort_and_name_a_field_that_they_ignore(chatty, caplog):
    async def work(address):
        assert (await post(address, reasoning_effort="high", logit_bias={"1": 5}, user="me"))[0] == 200

    stage = Stage(chatty, ["one"], template="{{ reasoning_effort }}" + NO_TOOLS)
    assert stage.marked(stage.trajectory(agent(work)))[0].startswith("high<|start|>")
    assert "'logit_bias'" in caplog.text
    assert "'user'" not in caplog.text
