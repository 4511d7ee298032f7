import pytest

from rlx.chat.formats import THINK
from rlx.chat.parsing import COMMON_READERS, parse_reply

PROPERTIES = {"text": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
CALL = '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'
ONE = [("f", {"n": 1})]
XML = "<parameter=text>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n<parameter=on>True</parameter>"


def parse_calls(text, tools):
    parsed = parse_reply(text, tools, THINK, COMMON_READERS)
    return parsed.content, parsed.calls


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n{CALL}\n{CALL}", "Let me see.", ONE * 2),
        ('<tool_call>\n{"name": "f", "arguments": "{\\"n\\": 1}"}\n</tool_call>', "", ONE),
        ('<tool_call>{"name": "f", "arguments": {"text": "a\nb"}}</tool_call>', "", [("f", {"text": "a\nb"})]),
        ('{"name": "f", "parameters": {"n": 1}}', "", ONE),
        ('<|python_tag|>{"name": "f", "parameters": {"n": 1}}; {"name": "f", "parameters": {"n": 1}}', "", ONE * 2),
        (
            f"<tool_call>\n<function=f>\n{XML}\n</function>\n</tool_call>",
            "",
            [("f", {"text": "12", "n": 12, "on": True})],
        ),
        (f"<think>{CALL}</think>\n{CALL}", f"<think>{CALL}</think>", ONE),
        ('so</think>{"name": "f", "parameters": {"n": 1}}', "so</think>", ONE),
        (f"<tool_call>{{oops}}</tool_call>{CALL}", "<tool_call>{oops}</tool_call>", ONE),
    ],
)
def test_calls_are_parsed_in_each_format(text, content, calls):
    assert parse_calls(text, TOOLS) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "plain ",
        '{"name": "Ana"}',
        '{"name": "f", "parameters": {}} and more',
        f"<think>{CALL}",
        CALL[:-3],
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        "<tool_call>" + "[" * 5000 + "</tool_call>",
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_text(text):
    assert parse_calls(text, TOOLS) == (text, [])
