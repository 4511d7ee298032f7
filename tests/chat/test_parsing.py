import json

import pytest

from rlx.chat.formats import CALL_FORMATS, REASONING_MARKS, THINK
from rlx.chat.parsing import COMMON_READERS, format_reader, parse_reply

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
        (f"I use a <tool_call> tag.\n{CALL}", "I use a <tool_call> tag.", ONE),
        (f"Or {CALL}?</think>4", f"Or {CALL}?</think>4", []),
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
        '{"parameters": {"n": 1}}',
        '<tool_call>{"arguments": {"n": 1}}</tool_call>',
        "\n" * 300_000,
        '{"name": "f", "parameters": {}} and more',
        f"<think>{CALL}",
        CALL[:-3],
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        "<tool_call><function=f><parameter=n>1</function></tool_call>",
        "<tool_call>" + "[" * 5000 + "</tool_call>",
    ],
    ids=lambda text: repr(text[:30]),
)
def test_what_is_no_call_stays_text(text):
    assert parse_calls(text, TOOLS) == (text, [])


CODE = 'if a:\n    print("it\'s {b}, [c] = (d)</think>")'


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'text': CODE}})}</tool_call>", {"text": CODE}),
        ("glm", f"<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>{CODE}</arg_value></tool_call>", {"text": CODE}),
        ("glm", "<tool_call>f</tool_call>", {}),
        ("llama3", '{"name": "f", "parameters": {"text": "a </think> b"}}', {"text": "a </think> b"}),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"text": "}</tool_call>"}}</tool_call>',
            {"text": "}</tool_call>"},
        ),
        (
            "gemma4",
            '<|tool_call>call:f{text:<|"|>{a:None}\n"<|"|>,o:{b c:[None]}}<tool_call|>',
            {"text": '{a:None}\n"', "o": {"b c": [None]}},
        ),
        (
            "lfm",
            "<|tool_call_start|>[f(text='it's\n2', from=[1, null], on=False)]<|tool_call_end|>",
            {"text": "it's\n2", "from": [1, None], "on": False},
        ),
        ("olmo", '<function_calls>f(text="a\\"), \\d", n=-1.5e3)</function_calls>', {"text": 'a"), \\d', "n": -1500}),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"text": "[ARGS]"}', {"text": "[ARGS]"}),
        ("kimi", '<|tool_call_begin|>functions.f:7<|tool_call_argument_begin|>{"n": 1}<|tool_call_end|>', {"n": 1}),
        (
            "invoke",
            '<minimax:tool_call><invoke name="f"><parameter name="n">1</parameter></invoke></minimax:tool_call>',
            {"n": 1},
        ),
        (
            "seed",
            "<seed:tool_call><function=f><parameter=on>True</parameter></function></seed:tool_call>",
            {"on": True},
        ),
        ("cohere", '<|START_ACTION|>[{"tool_name": "f", "parameters": {"n": 1}}]<|END_ACTION|>', {"n": 1}),
        ("apertus", '<|tools_prefix|>[{"f": {"n": 1}}]', {"n": 1}),
        ("llama4", "[f(n=1)]", {"n": 1}),
        ("mistral_list", '[TOOL_CALLS][{"name": "f", "arguments": {"n": 1}, "id": "x"}]', {"n": 1}),
        ("function_gemma", "<start_function_call>call:f{text:<escape>a<escape>}<end_function_call>", {"text": "a"}),
    ],
    ids=lambda value: value if isinstance(value, str) and value in CALL_FORMATS else "",
)
def test_a_familys_call_keeps_its_awkward_values(name, text, arguments):
    parsed = parse_reply(text, TOOLS, THINK, [format_reader(CALL_FORMATS[name])])
    assert (parsed.content, parsed.reasoning, parsed.calls) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm", "<tool_call>f please</tool_call>"),
        ("gemma4", '<|tool_call>call:f{text:<|"|>a}<tool_call|>'),
        ("lfm", "<|tool_call_start|>[f(n=__import__('os').getpid())]<|tool_call_end|>"),
        ("lfm", "<|tool_call_start|>[f(1)]<|tool_call_end|>"),
        ("lfm", "<|tool_call_start|>[f(n={1, 2})]<|tool_call_end|>"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"n": '),
        ("gpt_oss", "<|channel|>commentary to=functions.f<|message|>[1]"),
    ],
)
def test_a_familys_malformed_call_stays_text(name, text):
    parsed = parse_reply(text, TOOLS, THINK, [format_reader(CALL_FORMATS[name])])
    assert (parsed.content, parsed.calls) == (text, [])


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4", "Hm.", "4"),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>4", "Hm.", "4"),
        ("<|channel|>analysis<|message|>Hm, it is 4", "Hm, it is 4", ""),
        ("<|channel|>analysis to=python code<|message|>print(4)", "print(4)", ""),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final", "Hm.", ""),
        ("<|channel|>commentary<|message|>1.<|end|><|start|>assistant<|channel|>final<|message|>4", "", "1.\n\n4"),
        ("<|channel|>final<|message|>Write </think> there.", "", "Write </think> there."),
    ],
)
def test_channels_are_no_part_of_a_reply(text, reasoning, answer):
    parsed = parse_reply(text, (), REASONING_MARKS["gpt_oss"], ())
    assert (parsed.reasoning, parsed.answer, parsed.content) == (reasoning, answer, answer)


@pytest.mark.parametrize(
    ("declared", "written", "value"),
    [
        ({"type": "string"}, "None", "None"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"$ref": "#/$defs/Level"}, "1", "1"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
    ],
)
def test_the_schema_types_a_value_in_a_tag(declared, written, value):
    definitions = {"Level": {"type": "string", "enum": ["1", "2"]}, "Loop": {"$ref": "#/$defs/Loop"}}
    tool = {"function": {"name": "f", "parameters": {"properties": {"a": declared}, "$defs": definitions}}}
    text = f"<tool_call><function=f><parameter=a>\n{written}\n</parameter></function></tool_call>"
    assert parse_calls(text, [tool]) == ("", [("f", {"a": value})])


def test_an_answer_keeps_the_indentation_of_its_first_line():
    assert parse_reply("<think>Hm.</think>\n\n    return 1\n", (), THINK, ()).answer == "    return 1\n"
