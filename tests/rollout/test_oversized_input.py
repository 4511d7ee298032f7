"""Input past a limit is refused with little work, and input within the limits is not."""

import json

import pytest
from tokenizers import AddedToken

from tests.chat.test_parsing import parse_calls
from tests.rollout.test_endpoint import TOOLS, agent, post, said
from tests.support.episodes import HI, Stage

DEEP = "[" * 3000 + "]" * 3000


@pytest.mark.parametrize("body", [{"messages": HI * 17_000}, {"tools": TOOLS * 17_000}])
def test_more_items_than_the_context_has_tokens_are_not_rendered(chatty, monkeypatch, body):
    async def work(address):
        await post(address)
        monkeypatch.delattr(type(stage.chat_format.turn_writer), "render")
        status, answer = await post(address, **body)
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")

    stage = Stage(chatty, ["one"])
    assert stage.trajectory(agent(work)).finish_reason == "length"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"stop": ["x"] * 1001}, "stop: List should have at most 1000"),
        ({"messages": [1] * 100_000}, "messages.0"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[" * 5000}]}]}, "100 levels"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": DEEP}]}]}, "100 levels"),
    ],
)
def test_a_request_past_a_limit_is_told_why(chatty, body, reason):
    async def work(address):
        status, answer = await post(address, **body)
        assert status == 400
        assert reason in answer["error"]["message"]
        await post(address)

    assert Stage(chatty, ["one"]).trajectory(agent(work)).turns == 1


@pytest.mark.parametrize("depth", [150, 900, 50_000])
def test_deep_nesting_anywhere_is_a_bad_request(chatty, depth):
    bodies = [
        {"messages": [{"role": "user", "content": "NESTED"}]},
        {"messages": [{"role": "user", "content": "hi", "reasoning": "NESTED"}]},
        {"messages": HI, "tools": [{"name": "f", "parameters": "NESTED"}]},
        {"messages": HI, "chat_template_kwargs": {"a": "NESTED"}},
        {"messages": HI, "metadata": "NESTED"},
    ]

    async def work(address):
        for body in bodies:
            data = json.dumps(body).replace('"NESTED"', "[" * depth + "]" * depth)
            assert (await post(address, data=data))[0] == 400
        await post(address)

    assert Stage(chatty, ["one"]).trajectory(agent(work)).turns == 1


@pytest.mark.parametrize("depth", [150, 1500])
@pytest.mark.parametrize("form", ["<tool_call>{}</tool_call>", "{}"])
def test_a_model_s_deeply_nested_call_stays_text(chatty, form, depth):
    text = form.format('{"name": "f", "arguments": {"a": ' + "[" * depth + "]" * depth + "}}")

    async def work(address):
        message = said(await post(address, tools=TOOLS))
        assert message == {"role": "assistant", "content": text}
        assert (await post(address, messages=[*HI, message, *HI], tools=TOOLS))[0] == 200

    assert Stage(chatty, [text, "two"]).trajectory(agent(work)).turns == 2


@pytest.mark.parametrize(
    "parameters",
    [[1], {"properties": [1]}, {"properties": {"a": {"type": 7}}}, {"properties": {"a": {"type": "array"}}}],
)
def test_an_xml_call_is_read_whatever_its_schema_and_its_depth(parameters):
    text = f"<tool_call><function=f><parameter=a>{DEEP}</parameter></function></tool_call>"
    assert parse_calls(text, [{"function": {"name": "f", "parameters": parameters}}]) == ("", [("f", {"a": DEEP})])


def test_a_huge_text_of_few_tokens_is_encoded_whole(chatty):
    tokenizer = Stage(chatty, [], max_seq_len=50).tokenizer
    tokenizer.pretrained.add_tokens(
        [AddedToken("<|end|>", rstrip=True, special=True, normalized=False)], special_tokens=True
    )
    token_ids = tokenizer.encode("a<|end|>" + " " * 200_000 + "question")
    assert tokenizer.pretrained.decode(token_ids) == "a<|end|>question"
