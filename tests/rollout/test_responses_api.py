"""OpenAI's Responses, through the official client, which checks every answer against its own types."""

import json
import tracemalloc

import openai
import pytest
from openai.types.responses import ResponseCreateParams

from rlx.rollout.dialects.base import EpisodeContext
from rlx.rollout.dialects.responses import Responses
from rlx.rollout.dialects.store import ResponseStore
from tests.support.chat_models import FORGETFUL, NO_TOOLS, SHOWS_VARIABLES
from tests.support.episodes import HI, Stage
from tests.support.scripts import call

TOOL = {"type": "function", "name": "f", "description": "Adds.", "parameters": {"type": "object"}, "strict": False}
TWO_CALLS = "<think>hm</think> So. " + call("f", n=1).replace(": ", ":") + call("f", n=2)


def played(stage, work):
    """The text of each sequence of an episode in which `work` has the client's `responses`."""

    async def play(task, chat):
        address = await chat.address()
        options = {"max_retries": 0, "_strict_response_validation": True}
        async with openai.AsyncOpenAI(base_url=address.base_url, api_key=address.api_key, **options) as client:
            await work(client.responses)
        return 0

    return stage.marked(stage.trajectory(play))


async def ask(responses, stream=False, **body):
    if not stream:
        return await responses.create(model="any", **body)
    events = [event async for event in await responses.create(model="any", stream=True, **body)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    return events[-1].response


def results(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": each.call_id, "output": f"got {json.loads(each.arguments)['n']}"}
        for each in calls
    ]


def echo(response, without=()):
    """The output as an input, with these fields of its reasoning left out."""
    return [
        item.model_dump(exclude_none=True, exclude=set(without) if item.type == "reasoning" else None)
        for item in response.output
    ]


def interleaved(response):
    *others, first, second = echo(response)
    return [*others, first, results(response)[0], second, results(response)[1]]


def references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]


# The ways in which agents carry an answer into their next request.
HISTORIES = {
    "all items": lambda r: {"input": [*HI, *echo(r), *results(r)]},
    "encrypted reasoning": lambda r: {"input": [*HI, *echo(r, ["content", "summary", "id"]), *results(r)]},
    "summarised reasoning": lambda r: {"input": [*HI, *echo(r, ["content", "encrypted_content", "id"]), *results(r)]},
    "reasoning by id": lambda r: {"input": [*HI, *echo(r, ["content", "summary", "encrypted_content"]), *results(r)]},
    "results reversed": lambda r: {"input": [*HI, *echo(r), *reversed(results(r))]},
    "results between calls": lambda r: {"input": [*HI, *interleaved(r)]},
    "references": lambda r: {"input": [*HI, *references(r), *results(r)]},
    "previous response": lambda r: {"previous_response_id": r.id, "input": results(r)},
}


@pytest.mark.parametrize(("stream", "template"), [(False, NO_TOOLS), (True, FORGETFUL)], ids=["plain", "stream"])
@pytest.mark.parametrize("history", HISTORIES)
def test_reasoning_text_and_calls_come_back_as_the_same_tokens(chatty, history, stream, template):
    common = {"tools": [TOOL], "instructions": "Be brief.", "temperature": 0}
    common |= {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}

    async def work(responses):
        first = await ask(responses, stream, input="hi", **common)
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (first.status, first.output[0].content[0].text, first.output_text) == ("completed", "hm", "So.")
        assert (await ask(responses, stream, **HISTORIES[history](first), **common)).output_text == "done"

    stage = Stage(chatty, [TWO_CALLS, "done"], template=template)
    [sequence] = played(stage, work)
    before, _, after = sequence.partition(f"«{TWO_CALLS}<|end|>»")
    assert before.count("Be brief.") == 1
    assert after.index("got 1") < after.index("got 2") < after.index("«done<|end|>»")
    assert stage.engine.requests[0].sampling.temperature == 0.7


def test_the_client_s_stream_helper_builds_the_answer_from_the_deltas(chatty):
    async def work(responses):
        async with responses.stream(model="any", input="hi", tools=[TOOL]) as stream:
            snapshots = [event.snapshot async for event in stream if hasattr(event, "snapshot")]
            assert snapshots == ["So.", '{"n": 1}', '{"n": 2}']
            assert (await stream.get_final_response()).output_text == "So."

    played(Stage(chatty, [TWO_CALLS]), work)


def test_system_messages_and_parts_take_the_shape_that_every_template_reads(chatty):
    parts = [{"type": "input_text", "text": text} for text in "ab"]
    items = [{"role": "developer", "content": "Rule."}, {"role": "user", "content": parts}, *HI]
    items += [{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}]
    items += [{"type": "function_call_output", "call_id": "c", "output": parts}, {"role": "system", "content": "Late."}]
    template = FORGETFUL.replace("{{ m.role }}", "{{ m.role }}{{ ' of ' + m.name if m.name }}")
    [sequence] = played(Stage(chatty, ["x"], template=template), lambda r: ask(r, instructions="First.", input=items))
    assert sequence.replace("<|end|>\n", "").split("<|start|>")[1:] == [
        "system\nFirst.\n\nRule.",
        "user\na\nb\n\nhi",
        'assistant\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        "tool of f\na\nb",
        "user\nLate.",
        "assistant\n«x<|end|>»",
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_tools_are_functions_to_the_model(chatty, stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}
    tools = [{"type": "custom", "name": "patch", "format": grammar}]
    tools += [{"type": "namespace", "name": "sums", "description": "Arithmetic.", "tools": [TOOL]}]

    async def work(responses):
        first = await ask(responses, stream, input=HI, tools=tools)
        patch, add = first.output
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "+a\n-b")
        assert (add.type, add.namespace, add.name) == ("function_call", "sums", "f")
        patched = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "patched"}
        await ask(responses, input=[*HI, *echo(first), patched, *results(first)], tools=tools)

    [sequence] = played(Stage(chatty, [call("patch", input="+a\n-b") + call("sums__f", n=1), "done"]), work)
    assert all(text in sequence.partition("«")[0] for text in ("[+-].*", "Arithmetic.", '"name": "sums__f"'))


def test_calls_can_be_limited_to_one_or_to_none(chatty):
    async def work(responses):
        assert len(results(await ask(responses, input=HI, tools=[TOOL], parallel_tool_calls=False))) == 1
        assert (await ask(responses, input=HI, tools=[TOOL], tool_choice="none")).output_text == call("f")

    played(Stage(chatty, [TWO_CALLS, call("f")]), work)


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_cut_off_is_incomplete_and_its_tokens_are_counted(chatty, stream):
    prompt = len("user\nhi\nassistant\n") + 3  # a token for each byte, and three marks

    async def work(responses):
        assert (await responses.input_tokens.count(input="hi")).input_tokens == prompt
        response = await ask(responses, stream, input="hi", max_output_tokens=20)
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output_text, response.output[-1].status) == ("on", "incomplete")
        usage = response.usage
        assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 20, prompt + 20)
        assert usage.output_tokens_details.reasoning_tokens == 3

    played(Stage(chatty, ["<think>hmm</think>one"], max_turns=1), work)


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ({}, "||"),
        ({"reasoning": {"effort": "low"}}, "True|low|"),
        ({"reasoning": {"effort": "none"}}, "False|none|"),
        ({"reasoning": {"effort": "low"}, "chat_template_kwargs": {"enable_thinking": False}}, "False|low|"),
    ],
)
def test_the_effort_reaches_the_template(chatty, body, shown):
    [sequence] = played(Stage(chatty, ["x"], template=SHOWS_VARIABLES), lambda r: ask(r, input=HI, extra_body=body))
    assert sequence.startswith(f"{shown}<|start|>")


def test_what_cannot_be_honoured_is_refused_by_name_and_the_episode_goes_on(chatty):
    image = {"type": "input_image", "image_url": "x"}
    refused = [
        ({"tool_choice": "required"}, "tool_choice", "force a call"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "force a call"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}}, "text.format", "force a format"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools.1", "'web_search'"),
        ({"tools": [{"type": "function"}]}, "tools.0.name", "required"),
        ({"input": [{"role": "user", "content": [image]}]}, "input.0.content.0", "'input_image'"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": [image]}]}, "input.0.output.0", "image"),
        ({"input": [{"type": "web_search_call", "id": "w"}]}, "input.0", "'web_search_call'"),
        ({"input": [*HI, {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}]}, "input", "encrypted_"),
        ({"input": [*HI, {"id": "msg_1"}]}, "input.1.id", "no item 'msg_1'"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "no response 'resp_1'"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "p"}}, "prompt", "instructions"),
        ({"background": True}, "background", "stream"),
        ({"truncation": "auto"}, "truncation", "compact"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "compact"),
        ({"top_logprobs": 2}, "top_logprobs", "chat completions"),
        ({"include": ["message.output_text.logprobs"]}, "include", "chat completions"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater than"),
    ]

    async def work(responses):
        for body, name, words in refused:
            with pytest.raises(openai.BadRequestError, match=words) as refusal:
                await ask(responses, input=HI, extra_body=body)
            assert (refusal.value.param, refusal.value.type) == (name, "invalid_request_error")
            assert refusal.value.body["message"].startswith(f"{name}: ")
        await ask(responses, input=HI, truncation="disabled", background=False, text={"format": {"type": "text"}})

    played(Stage(chatty, ["one"], max_turns=1), work)


def test_every_field_of_the_official_client_is_known():
    fields = {name for kind in ResponseCreateParams.__args__ for name in kind.__annotations__}
    assert Responses(dict.fromkeys([*fields, "novel"]), EpisodeContext("tiny", None)).request.unknown_fields == [
        "novel"
    ]


def test_a_response_is_stored_only_if_asked_for_one_episode_and_without_its_instructions(chatty):
    ids = []

    async def work(responses):
        ids.append((await ask(responses, input=HI, store=False)).id)
        for id in ids:
            with pytest.raises(openai.BadRequestError) as refusal:
                await ask(responses, input=HI, previous_response_id=id)
            assert refusal.value.code == "previous_response_not_found"
        ids.append((await ask(responses, input=HI, instructions="Once.")).id)
        await ask(responses, input=HI, previous_response_id=ids[-1])

    for _ in range(2):
        last = played(Stage(chatty, ["a", "b", "c"]), work)[-1]
        assert "assistant\nb<|end|>" in last
        assert "Once." not in last


def test_a_history_that_is_sent_whole_every_turn_is_stored_once():
    items = [{"type": "message", "role": "user", "content": f"{n:1000}"} for n in range(100)]
    tracemalloc.start()
    store = ResponseStore()
    for turn, item in enumerate(items):
        store.add(f"resp_{turn}", items[:turn], {f"msg_{turn}": item})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 100 * 1000 < held < 2 * 100 * 1000
    assert (store.history("resp_60"), store.output("msg_7")) == (items[:61], items[7])
