"""Anthropic's Messages, through the official client, which checks every answer against its own types."""

import anthropic
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming

from rlx.rollout.dialects.base import EpisodeContext
from rlx.rollout.dialects.messages import Messages
from tests.rollout.test_endpoint import OPENS_REASONING
from tests.support.chat_models import FORGETFUL, NO_TOOLS, SHOWS_VARIABLES
from tests.support.episodes import HI, Stage
from tests.support.scripts import call

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOL = {"name": "f", "description": "Adds.", "input_schema": {"type": "object"}} | CACHED
TWO_CALLS = "<think>hm</think> So. " + call("f", n=1).replace(": ", ":") + call("f", n=2)


def played(stage, work):
    """The text of each sequence of an episode in which `work` has the client."""

    async def play(task, chat):
        address = await chat.address()
        options = {"api_key": address.api_key, "max_retries": 0, "_strict_response_validation": True}
        async with anthropic.AsyncAnthropic(base_url=address.anthropic_base_url, **options) as client:
            await work(client)
        return 0

    return stage.marked(stage.trajectory(play))


async def ask(client, stream=False, **body):
    body = {"model": "any", "max_tokens": 1000, "messages": HI} | body
    if not stream:
        return await client.messages.create(**body)
    async with client.messages.stream(**body) as events:
        return await events.get_final_message()


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


@pytest.mark.parametrize(("stream", "template"), [(False, NO_TOOLS), (True, FORGETFUL)], ids=["plain", "stream"])
@pytest.mark.parametrize(("display", "shown"), [("summarized", "hm"), ("omitted", "")])
@pytest.mark.parametrize("beta", [False, True])
def test_thinking_text_and_calls_come_back_as_the_same_tokens(chatty, stream, template, display, shown, beta):
    common = {"tools": [TOOL], "thinking": {"type": "adaptive", "display": display}, "extra_body": {"temperature": 0}}

    async def work(client):
        client = client.beta if beta else client  # which adds ?beta=true to the URL
        first = await ask(client, stream, **common)
        thinking, said, one, two = first.content
        assert (thinking.thinking, said.text, first.stop_reason) == (shown, "So.", "tool_use")
        assert [(each.name, each.input) for each in (one, two)] == [("f", {"n": 1}), ("f", {"n": 2})]
        results = [
            {"type": "tool_result", "tool_use_id": two.id, "content": "too big", "is_error": True},
            {"type": "tool_result", "tool_use_id": one.id, "content": [text("a"), text("b")]} | CACHED,
        ]
        history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        last = await ask(client, stream, messages=history, **common)
        assert ([block.text for block in last.content], last.stop_reason) == (["done"], "end_turn")

    stage = Stage(chatty, [TWO_CALLS, "done"], template=template)
    [sequence] = played(stage, work)
    after = sequence.partition(f"«{TWO_CALLS}<|end|>»")[2]
    assert after.index("a\nb") < after.index("Error: too big") < after.index("«done<|end|>»")
    assert stage.engine.requests[0].sampling.temperature == 0.7


def test_system_blocks_and_turns_take_the_shape_that_every_template_reads(chatty):
    system = [text("x-anthropic-billing-header: cc_version=1;"), text("First.", **CACHED), text("Rule.")]
    messages = [{"role": "user", "content": [text("a"), text("b")]}, *HI]
    messages += [{"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}]
    messages += [{"role": "user", "content": [text("Note."), {"type": "tool_result", "tool_use_id": "c"}]}]
    messages += [{"role": "system", "content": "Late."}]
    [sequence] = played(Stage(chatty, ["x"], template=FORGETFUL), lambda c: ask(c, system=system, messages=messages))
    assert sequence.replace("<|end|>\n", "").split("<|start|>")[1:] == [
        "system\nFirst.\nRule.",
        "user\na\nb\n\nhi",
        'assistant\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        "tool\n",
        "user\nNote.\n\nLate.",
        "assistant\n«x<|end|>»",
    ]


@pytest.mark.parametrize(
    ("template", "prefill", "sampled", "prompt_end", "returned"),
    [
        (NO_TOOLS, "{", '"a": {}}', "{", ['"a": {}}']),
        (NO_TOOLS, "ha ", "ha ha", "ha ", ["ha ha"]),
        (NO_TOOLS, "<think>So ", "two</think>4", "<think>So ", ["two", "4"]),
        (NO_TOOLS, "<think></think>", "> 4", "<think></think>", ["> 4"]),
        (NO_TOOLS, [{"type": "thinking", "thinking": "So"}, text("It")], " is", "<think>\nSo\n</think>\n\nIt", [" is"]),
        (OPENS_REASONING, "It is", " 4.", "<think>\n\n</think>\n\nIt is", [" 4."]),
    ],
)
def test_a_last_message_of_the_assistant_is_a_prefill(chatty, template, prefill, sampled, prompt_end, returned):
    async def work(client):
        message = await ask(client, messages=[*HI, {"role": "assistant", "content": prefill}])
        assert [getattr(block, block.type) for block in message.content] == returned

    [sequence] = played(Stage(chatty, [sampled], template=template), work)
    assert sequence == f"<|start|>user\nhi<|end|>\n<|start|>assistant\n{prompt_end}«{sampled}<|end|>»"


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_cut_off_is_counted_and_can_be_continued_in_one_sequence(chatty, stream):
    prompt = len("user\nhi\nassistant\n") + 3  # a token for each byte, and three marks

    async def work(client):
        assert (await client.messages.count_tokens(model="any", messages=HI)).input_tokens == prompt
        start = await ask(client, stream, max_tokens=3)
        assert (start.stop_reason, start.usage.input_tokens, start.usage.output_tokens) == ("max_tokens", prompt, 3)
        history = [*HI, {"role": "assistant", "content": start.content}]
        history += [{"role": "assistant", "content": (await ask(client, stream, messages=history)).content}]
        await ask(client, stream, messages=[*history, *HI])

    [sequence] = played(Stage(chatty, ["one more", " two", "three"], max_turns=3), work)
    assert sequence.endswith("«one two<|end|>»\n<|start|>user\nhi<|end|>\n<|start|>assistant\n«three<|end|>»")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("sampled", "returned"), [("one END", ["one "]), ("<think>one END", ["one ", ""])])
def test_a_stop_sequence_is_named_and_is_not_part_of_the_answer(chatty, stream, sampled, returned):
    async def work(client):
        message = await ask(client, stream, stop_sequences=["never", "END"])
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")
        assert [getattr(block, block.type) for block in message.content] == returned

    stage = Stage(chatty, [sampled])
    played(stage, work)
    assert stage.engine.requests[0].sampling.stop == ("never", "END")


def test_calls_can_be_limited_to_one_or_to_none(chatty):
    async def work(client):
        one = await ask(client, tools=[TOOL], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
        assert [block.type for block in one.content] == ["thinking", "text", "tool_use"]
        assert (await ask(client, tools=[TOOL], tool_choice={"type": "none"})).content[0].text == call("f")

    played(Stage(chatty, [TWO_CALLS, call("f")]), work)


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ({}, "||"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True||1024"),
        ({"thinking": {"type": "disabled"}}, "False||"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "|low|"),
        ({"thinking": {"type": "disabled"}, "chat_template_kwargs": {"enable_thinking": True}}, "True||"),
    ],
)
def test_thinking_and_effort_reach_the_template(chatty, body, shown):
    [sequence] = played(Stage(chatty, ["x"], template=SHOWS_VARIABLES), lambda client: ask(client, extra_body=body))
    assert sequence.startswith(f"{shown}<|start|>")


def test_what_cannot_be_honoured_is_refused_by_name_and_the_episode_goes_on(chatty):
    def having(role, **block):
        return {"messages": [{"role": role, "content": [block]}, *HI]}

    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    refused = [
        ({"tool_choice": {"type": "any"}}, "tool_choice.type", "force a call"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice.type", "force a call"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "output_config.format", "a format"),
        ({"tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}]}, "tools.1.type", "input_schema"),
        ({"tools": [{"name": "f"}]}, "tools.0.input_schema", "required"),
        (having("user", **image), "messages.0.content.0", "'image'"),
        (having("user", type="document"), "messages.0.content.0", "'document'"),
        (having("user", type="tool_result", tool_use_id="c", content=[image]), "messages.0.content.0.content.0", "ima"),
        (having("assistant", type="redacted_thinking", data="x"), "messages.0.content.0", "'redacted_thinking'"),
        (having("assistant", type="thinking", thinking="", signature="EqQB"), "messages", "signature"),
        (having("assistant", type="thinking", thinking="x", signature=1), "messages.0.content.0.signature", "string"),
        (having("user", type="text", text=1), "messages.0.content.0.text", "string"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management", "edit"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers", "runs no tools"),
        ({"container": "c"}, "container", "runs no tools"),
        ({"stop_sequences": ["x"] * 1001}, "stop_sequences", "at most 1000"),
        ({"max_tokens": 0}, "max_tokens", "greater than"),
    ]

    async def work(client):
        for body, name, words in refused:
            with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
                await ask(client, extra_body=body)
            assert refusal.value.body["error"]["type"] == "invalid_request_error"
            assert refusal.value.body["error"]["message"].startswith(f"{name}: ")
        keep_all = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # as Claude Code sends it
        await ask(client, extra_body={"context_management": keep_all})

    played(Stage(chatty, ["one"], max_turns=1), work)


def test_every_field_of_the_official_client_is_known():
    headers = {"betas", "user_profile_id", "workspace_id"}
    body = dict.fromkeys([*MessageCreateParamsStreaming.__annotations__.keys() - headers, "novel"]) | {"messages": HI}
    assert Messages(body, EpisodeContext("tiny", None)).request.unknown_fields == ["novel"]


def test_the_model_is_listed(chatty):
    async def work(client):
        assert [model.id async for model in client.models.list()] == ["tiny"]
        await ask(client)

    played(Stage(chatty, ["one"]), work)


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner_plays_one_sequence(chatty, stream):
    @anthropic.beta_async_tool
    async def f(n: int) -> str:
        """Doubles."""
        return str(2 * n)

    async def work(client):
        runner = client.beta.messages.tool_runner(model="any", max_tokens=999, messages=HI, tools=[f], stream=stream)
        assert (await runner.until_done()).content[0].text == "Done."

    [sequence] = played(Stage(chatty, [call("f", n=21), "Done."]), work)
    assert "<tool_response>42</tool_response>" in sequence
