"""What the rows of other frameworks become."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rlx.config.sections import DataConfig
from rlx.data.loading import load_data
from rlx.data.supervised import Demonstrations, Pairs
from rlx.envs.prompts import PromptsEnv
from rlx.errors import UserError
from tests.support.runs import write_jsonl

READERS = {"grpo": None, "sft": Demonstrations, "dpo": Pairs}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}


def read(algorithm, *rows, name=None, **settings):
    config = DataConfig(train=name or write_jsonl("rows.jsonl", rows), **settings)
    return load_data(config, PromptsEnv(), reader=READERS[algorithm]).train


def said(*texts, first=0):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts, first)]


def system(text):
    return [{"role": "system", "content": text}]


def test_every_algorithm_asks_the_same_question_of_an_alpaca_row():
    row = {"System": "Be kind.", "history": [["Hi", "Hello"]], "Instruction": "Halve it.", "INPUT": 18, "output": "9"}
    asked = system("Be kind.") + said("Hi", "Hello", "Halve it.\n\n18!")
    settings = {"prompt_template": "{prompt}!", "system_prompt": "unused"}
    [played], [pair] = read("grpo", row, **settings), read("dpo", row | {"chosen": "9", "rejected": "8"}, **settings)
    assert (played.messages, played.answer, pair.messages) == (asked, "9", asked)
    [shown] = read("sft", row, **settings)
    assert (shown.messages, shown._continuations) == (asked[:2], [asked[2:] + said("9", first=1)])


CALLS = {
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": "Rain?"},
            {"from": "function_call", "value": json.dumps(OSLO)},
            {"from": "observation", "value": '{"mm": 3}'},
            {"from": "gpt", "value": "Yes."},
        ],
        "tools": json.dumps([WEATHER]),
    },
    "openai's functions": {
        "messages": [
            {"role": "User", "content": [{"type": "input_text", "text": "Rain?"}]},
            {"role": "assistant", "content": None, "function_call": OSLO | {"arguments": '{"city": "Oslo"}'}},
            {"role": "function", "name": "weather", "content": {"mm": 3}},
            {"role": "assistant", "content": "Yes.", "weight": 1},
        ],
        "functions": [WEATHER],
    },
    "llamafactory's parts": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "value": "Rain?"}], "loss_weight": 0.0},
            {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(OSLO)}], "loss_weight": 1.0},
            {"role": "tool", "content": [{"type": "text", "value": '{"mm": 3}'}]},
            {"role": "assistant", "content": [{"type": "text", "value": "Yes."}]},
        ],
        "tools": [{"type": "function", "function": WEATHER}],
    },
}


@pytest.mark.parametrize("layout", CALLS)
def test_calls_results_and_tools_come_in_openais_form(layout):
    call = {"id": "call00000", "type": "function", "function": OSLO}
    rest = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": '{"mm": 3}', "name": "weather", "tool_call_id": "call00000"},
        {"role": "assistant", "content": "Yes."},
    ]
    shown, [played] = read("sft", CALLS[layout]), read("grpo", CALLS[layout])
    assert (shown[0].messages, shown[0]._continuations) == (said("Rain?"), [rest])
    assert (played.messages, played.answer) == (said("Rain?") + rest[:2], "Yes.")
    assert shown[0].tools == played.tools == [{"type": "function", "function": WEATHER}]
    assert not shown.usage.unread | shown.usage.left_out


def test_a_turn_may_reason_and_then_make_several_calls():
    turn = {"from": "function_call", "value": f"<think>Twice.</think>\n{json.dumps([OSLO, OSLO])}"}
    [[answer]] = read("sft", {"conversations": [{"from": "human", "value": "?"}, turn]})[0]._continuations
    assert (answer["content"], [call["function"] for call in answer["tool_calls"]]) == (
        "<think>Twice.</think>",
        [OSLO, OSLO],
    )


START = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Tea?\n\nAssistant:"
CONTEXT = said("Hi", "Hello", "Tea?")
GOOD, BAD = said("Gladly.", first=1), said("No.", first=1)
PAIRS = {
    "hh-rlhf": {"chosen": f"{START} Gladly.", "rejected": f"{START} No."},
    "openai": {"input": {"messages": CONTEXT}, "preferred_output": GOOD, "non_preferred_output": BAD},
    "sharegpt": {"conversations": CONTEXT, "chosen": {"from": "gpt", "value": "Gladly."}, "rejected": BAD[0]},
    "llamafactory": {"chosen_messages": CONTEXT + GOOD, "rejected_messages": CONTEXT + BAD},
    "helpsteer3": {"context": CONTEXT, "response1": "No.", "response2": "Gladly.", "overall_preference": 2},
    "pandas": {"prompt": repr(CONTEXT), "chosen": repr(GOOD), "rejected": json.dumps(BAD, indent=1)},
}


@pytest.mark.parametrize("layout", PAIRS)
def test_the_layouts_of_a_pair(layout):
    [task] = read("dpo", PAIRS[layout])
    assert (task.messages, task._continuations) == (CONTEXT, [GOOD, BAD])


def test_the_sides_of_a_pair_can_be_named_and_ties_are_counted():
    row = {"prompt": CONTEXT, "replies": ["No.", "Gladly."]}
    assert read("dpo", row, chosen_key="replies.1", rejected_key="replies.0")[0]._continuations == [GOOD, BAD]
    tasks = read("dpo", PAIRS["helpsteer3"] | {"overall_preference": 0}, PAIRS["helpsteer3"])
    assert (len(tasks), tasks.usage.skipped_rows) == (1, {"ties": 1})


def user_says(*parts):
    return {"prompt": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("algorithm", "row", "message"),
    [
        ("grpo", {"prompt": [{"role": "asistant", "content": "a"}]}, "Did you mean assistant"),
        (
            "grpo",
            {"prompt": "<image>How many?", "images": [{"bytes": "AA==", "path": None}]},
            "'images' holds an image",
        ),
        ("grpo", {"prompt": "Who?", "Image_1": "faces/7.JPG"}, "'Image_1' holds an image"),
        ("grpo", {"prompt": "<image>Who?", "image_list": ["a.png"]}, "'image_list' holds an image"),
        ("grpo", {"prompt": "Who?", "image_name": "a.png"}, "'image_name' holds an image"),
        ("grpo", {"prompt": "Who?", "audios": '["a.wav"]'}, "'audios' holds an image, audio"),
        ("grpo", {"prompt": [said("Who?")[0] | {"images": ["AA=="]}]}, "'images' holds an image"),
        ("grpo", user_says({"type": "video_url", "video_url": {"url": "a"}}), "a part of type video_url"),
        ("grpo", user_says({"type": "text", "text": None}), "has no text"),
        ("grpo", {"prompt": "[{'content': 'a', 'role': 'user'}\n {'content': 'b', 'role': 'user'}]"}, "json.dumps"),
        ("grpo", {"prompt": "q", "history": [["a", "b", "c"]]}, "has 3 parts"),
        ("grpo", {"prompt": "q", "tools": '[{"name": "cut'}, "not in OpenAI's form"),
        ("sft", {"prompt": "q", "completion": float("nan")}, "'completion' is empty"),
        ("sft", {"prompt": "q", "completion": "wrong", "label": False}, "KTO"),
        ("sft", {"prompt": "q", "completion": [GOOD[0] | {"weight": 0.5}]}, "has the weight 0.5"),
        ("sft", {"prompt": "q", "completion": [GOOD[0] | {"weight": 0}]}, "Give one the weight 1"),
        ("dpo", {"prompt": "q", "chosen": GOOD, "rejected": said("r", "a")}, "begin differently"),
        ("dpo", {"prompt": CONTEXT, "chosen": said("q", "a"), "rejected": said("q", "b")}, "has turns that"),
    ],
)
def test_a_row_that_would_lose_something_is_refused_by_line(algorithm, row, message):
    sound = {"prompt": "q", "completion": "a", "chosen": "a", "rejected": "b"}
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        read(algorithm, sound, row)


def test_what_only_resembles_an_image_a_tool_or_messages_stays_as_it_is():
    text = '[{"role": "chef", "name": "Kim"}] <image>'
    row = {"prompt": text, "image": "python:3.11", "images": [], "video": None, "tools": ["saw"], "history": ["e4"]}
    [task] = read("grpo", row)
    assert (task.messages, list(task.tools), task.row) == (said(text), [], row)


def test_text_parts_are_joined_as_the_model_joins_them():
    config = DataConfig(train=write_jsonl("rows.jsonl", [user_says({"type": "text", "text": "a"}, "b")]))
    assert load_data(config, PromptsEnv()).train[0].messages == said("a\nb")
    assert load_data(config, PromptsEnv(), part_separator=lambda: " ").train[0].messages == said("a b")


@pytest.mark.parametrize(
    ("cell", "answer", "references"),
    [
        ('["x=2"]', "x=2", []),
        ([0.5, "1/2"], '[0.5, "1/2"]', ["0.5", "1/2"]),
        ('["4", "four"]', '["4", "four"]', ["4", "four"]),
        ("['4', 'four']", "['4', 'four']", ["4", "four"]),
        ("['4' '5'\n \"it's\"]", "['4' '5'\n \"it's\"]", ["4", "5", "it's"]),
        ('[\'a "b" "c"\']', 'a "b" "c"', []),
        ({"target": ["Oslo"]}, '{"target": ["Oslo"]}', ["Oslo"]),
        ({"target": 24}, '{"target": 24}', []),
        ("[1, 2]", "[1, 2]", []),
        ([], None, []),
    ],
)
def test_a_list_of_references(cell, answer, references):
    [task] = read("grpo", {"prompt": "q", "reward_model": {"ground_truth": cell}})
    assert (task.answer, list(task._references)) == (answer, references)


QUIZ = {"Passage": "It is {n}.", "question": "What?", "n": 3, "options": ["x", "y"], "answers": {"text": ["y", "z"]}}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{passage} {prompt}", "It is {n}. What?"),
        ("{question} {options.0} or {options[1]} of {options}", 'What? x or y of ["x", "y"]'),
        (r"{prompt} \boxed{} \boxed{n} \frac{n}{\text{b}} x^{k}", r"What? \boxed{} \boxed{n} \frac{n}{\text{b}} x^{k}"),
        ('{prompt} {{n}} {"n": {n}} {your reply here}', 'What? {n} {"n": 3} {your reply here}'),
        (r"{prompt}\n{n}", r"What?\n3"),
    ],
)
def test_a_template_is_filled_from_any_column(template, prompt):
    [task] = read("grpo", QUIZ, prompt_template=template, answer_key="answers.text.0")
    assert (task.messages, task.answer) == (said(prompt), "y")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{pasage} {prompt}", "line 1: .*Did you mean Passage"),
        ("{prompt} {options.2}", "line 1: .*not a column"),
        ("{prompt} Reply as {answers.text}", "line 1: .*would put the answer into the prompt"),
        ("{prompt} {n}", "line 2: .*this row has none"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(template, message):
    with pytest.raises(UserError, match=message):
        read("grpo", QUIZ, QUIZ | {"n": None}, prompt_template=template, answer_key="answers.text.0")
    [task] = read("grpo", QUIZ, prompt_template=template, template_columns=False)
    assert task.messages == said(template.replace("{prompt}", "What?"))


def uneven_rows():
    """Each has arguments, properties and information that the others lack."""
    rows = []
    for n in range(12):
        name = f"argument{n % 3}"
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {name: n}}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}, *said("b", "c")]
        tool = {"name": "f", "parameters": {"type": "object", "properties": {name: {"type": "integer"}}}}
        rows.append({"messages": said(f"q{n}") + turns, "tools": [tool], "system": f"s{n}", "info": {name: n}})
    return rows


def test_parquet_is_read_without_its_padding():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(uneven_rows()), "rows.parquet")
    for found, plain in zip(read("sft", name="rows.parquet"), read("sft", *uneven_rows()), strict=True):
        assert (found.row, found.tools, found._continuations) == (plain.row, plain.tools, plain._continuations)


@pytest.mark.parametrize(
    ("algorithm", "name", "fingerprint"),
    [
        ("grpo", "rows.parquet", "df938cb76f83ca27"),
        ("sft", "rows.parquet", "58828ada67c95be2"),
        ("grpo", "alpaca.csv", "88e2fa06c61e236d"),
        ("sft", "alpaca.csv", "693db2b042e60f8b"),
        ("dpo", "alpaca.csv", "693db2b042e60f8b"),
    ],
)
def test_the_first_release_knew_the_same_rows_and_split_by_the_same_fingerprint(algorithm, name, fingerprint):
    """The values are those of release 4672d73."""
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(uneven_rows()), "rows.parquet")
    lines = "".join(f"do {n % 6}, {n}, ok, be {n}, yes, no\n" for n in range(24))
    Path("alpaca.csv").write_text(f"instruction, input, output, system, chosen, rejected\n{lines}")
    assert read(algorithm, name=name, validation_fraction=0.4, hold_out_by="prompt_column").fingerprint == fingerprint


def test_the_held_out_share_counts_whole_prompts():
    rows = [{"instruction": "Negate.", "input": str(n), "output": str(-n)} for n in range(20)]
    assert len(read("grpo", *rows, validation_fraction=0.25)) == 15


def test_an_answer_in_single_precision_has_the_digits_that_were_written():
    rows = pyarrow.table({"prompt": ["q"], "answer": pyarrow.array([1234.7], pyarrow.float32())})
    pyarrow.parquet.write_table(rows, "rows.parquet")
    assert read("grpo", name="rows.parquet")[0].answer == "1234.7"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": said("q", "9"), "label": True},
        {"prompt": "q", "completion": "9", "label": "TRUE"},
        {"prompt": said("q"), "completion": said("9", first=1), "label": True},
        {"messages": said("q"), "reference_answer": "9"},
    ],
)
def test_the_answer_is_found_and_is_not_ktos_verdict(row):
    [task] = read("grpo", row)
    assert (task.messages, task.answer) == (said("q"), "9")


def test_the_plan_names_a_last_turn_that_is_the_answer_and_what_else_it_holds():
    usage = read("grpo", {"messages": [*said("q"), GOOD[0] | {"reasoning_content": "Hm."}]}).usage
    assert usage.columns_by_role() == {"prompt": ["messages"], "answer": ["messages.-1"]}
    assert list(usage.left_out) == ["all but the text of the assistant's last turn in messages"]


@pytest.mark.parametrize("key", ["args", "input", "parameters"])
def test_a_call_keeps_its_arguments_under_other_names_and_its_other_fields_are_named(key):
    call = {"name": "weather", "arguments": None, key: OSLO["arguments"], "thought": "Look it up."}
    tasks = read("sft", {"messages": [*said("Rain?"), {"role": "assistant", "tool_calls": [call]}]})
    assert tasks[0]._continuations[0][0]["tool_calls"][0]["function"] == OSLO
    assert list(tasks.usage.left_out) == ["messages.*.tool_calls.*.thought"]


def test_a_whole_conversation_is_trained_whatever_the_first_row_ends_with():
    rows = [{"messages": said("q"), "answer": "7"}, {"messages": said("q", "It is 7."), "answer": "7"}]
    assert [task._continuations for task in read("sft", *rows)] == [[said("7", first=1)], [said("It is 7.", first=1)]]


@pytest.mark.parametrize("more", [{}, {"prompt": "Tea?"}])
def test_the_conversations_of_a_pair_may_open_with_a_greeting(more):
    opening = said("Welcome.", "Tea?", first=1)
    [task] = read("dpo", {"chosen": opening + GOOD, "rejected": opening + BAD} | more)
    assert (task.messages, task._continuations) == (opening, [GOOD, BAD])


def test_the_first_row_decides_whether_transcripts_are_turns():
    whole, without_reply = {"prompt": f"{START} Gladly."}, {"prompt": f"{START} "}
    assert [task.messages for task in read("grpo", whole, without_reply)] == [CONTEXT, CONTEXT]
    assert read("grpo", {"prompt": START})[0].messages == said(START)


def test_a_template_names_a_column_as_a_spreadsheet_spells_it():
    row = {"question": "Total?", "Price ($)": 3, "2nd item": "tea", "1": "unused"}
    [task] = read("grpo", row, prompt_template=r"{2nd item}: {Price ($)}. {prompt} \frac{1}{2}")
    assert task.messages == said(r"tea: 3. Total? \frac{1}{2}")
