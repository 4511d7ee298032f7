"""Every chat template that TRL ships, against `apply_chat_template` and through a played episode."""

import functools
import importlib.util
import json
import random
import re
from pathlib import Path

import jinja2
import pytest

from rlx.chat.targets import tokenize_for_training
from rlx.chat.turns import TemplateInput
from rlx.errors import UserError
from tests.support.families import (
    ANSWERING,
    ARGUMENTS,
    CALLING,
    CALLS,
    CONVERSATION,
    QUESTION,
    ROOM,
    family_format,
    marked,
    played,
)

pytestmark = pytest.mark.system

# These list tools, but have no way to show a call.
REFUSED = {"lfm2", "lfm2_training", "lfm2_v3", "lfm2_v3_training"}
CHAT = [
    QUESTION,
    {"role": "assistant", "content": "Who?"},
    {"role": "user", "content": "Ann."},
    {"role": "assistant", "content": "In 10."},
]


@functools.cache
def templates():
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def applied(tokenizer, messages, tools=None, **options):
    """The template's own text, from whichever spelling of the messages it takes. Empty if it takes none."""

    def spelled(message, parts, json_arguments):
        message = dict(message)
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        if parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if json_arguments and "tool_calls" in message:
            text = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in message["tool_calls"]]
            pairs = zip(message["tool_calls"], text, strict=True)
            message["tool_calls"] = [call | {"function": call["function"] | {"arguments": a}} for call, a in pairs]
        return message

    for spelling in [(False, False), (True, False), (False, True)]:
        try:
            given = [spelled(message, *spelling) for message in messages]
            text = tokenizer.apply_chat_template(given, tools=tools, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError):
            continue
        if messages[-1]["content"] in text:
            return text
    return ""


def assert_has_the_templates_tokens(chat_format, sequence, text, answer):
    """They may differ only after the last answer: in what follows its end token, or in an end token that is added."""
    tokenizer, token_ids = chat_format.tokenizer.pretrained, sequence.token_ids.tolist()
    expected = tokenizer.encode(text, add_special_tokens=False)
    assert token_ids[-1] in chat_format.endings.token_ids
    assert token_ids == expected[: len(token_ids)] or token_ids[:-1] == expected
    assert answer in tokenizer.decode(sequence.token_ids[sequence.answers()[-1]])


def check_supervised_tokens(chat_format):
    """Returns how many of the two conversations the template writes whole, so that there is something to compare."""
    tokenizer, compared = chat_format.tokenizer.pretrained, 0
    text, prompt = applied(tokenizer, CHAT), applied(tokenizer, CHAT[:-1], add_generation_prompt=True)
    last = tokenize_for_training(chat_format, CHAT, 1, [])[-1]
    block = re.search(r"(<think>|<\|channel>thought\n<channel\|>)\s*\Z", prompt)
    if block and not text.startswith(prompt[: block.end(1)]):  # the model is prompted with a block that the text lacks
        trained = tokenizer.decode(last.token_ids)
        assert re.search(r"(</think>|<channel\|>)\s*In 10\.", trained)
        assert trained.startswith(tokenizer.decode(tokenizer.encode(prompt, add_special_tokens=False)))
    else:
        assert_has_the_templates_tokens(chat_format, last, text, "In 10.")
        compared += 1
    for messages in (CONVERSATION, [{k: v for k, v in m.items() if k != "reasoning_content"} for m in CONVERSATION]):
        text = applied(tokenizer, messages, [ROOM])
        parts = [ROOM["function"]["description"], "007", *(m.get("reasoning_content", "") for m in messages)]
        prompt = applied(tokenizer, messages[:-1], [ROOM], add_generation_prompt=True)
        if all(part in text for part in parts) and (messages is CONVERSATION or text.startswith(prompt)):
            last = tokenize_for_training(chat_format, messages, 1, [ROOM])[-1]
            assert_has_the_templates_tokens(chat_format, last, text, ANSWERING["content"])
            return compared + 1
    return compared


def check_round_trip(chat_format):
    """What supervised training teaches, sampled in an episode, gives the conversation back."""
    sequences = tokenize_for_training(chat_format, CONVERSATION, 1, [ROOM])
    tokenizer, answers = chat_format.tokenizer.pretrained, []
    for sequence in sequences:
        for turn in sequence.answers():
            assert "room 1" not in tokenizer.decode(sequence.token_ids[turn])
            answers.append(sequence.token_ids[turn])

    async def play(complete):
        messages, replies = [QUESTION], []
        for _ in answers:
            replies.append(reply := await complete(messages, [ROOM]))
            messages += [reply.message, *(call.result("room") for call in reply.tool_calls)]
        return replies

    replies, trajectory, _ = played(chat_format, answers, play)
    assert [(call.name, call.arguments) for reply in replies for call in reply.tool_calls] == [
        ("find_room", arguments) for arguments in ARGUMENTS
    ]
    assert [reply.reasoning for reply in replies if reply.reasoning] == [
        CALLING["reasoning_content"],
        ANSWERING["reasoning_content"],
    ]
    assert [reply.answer.strip() for reply in replies if reply.answer.strip()] == [ANSWERING["content"]]
    assert len(trajectory.sequences) <= len(sequences)


def thinking_format(folder, template, kind):
    """With reasoning switched on, as for a model that is to write any."""
    return family_format(folder, template, kind, enable_thinking=True, thinking=True, thinking_mode="thinking")


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_every_template_makes_the_round_trip_and_gives_its_own_tokens(tmp_path, subtests, kind):
    with_tools, compared = set(), 0
    for name, template in templates().items():
        with subtests.test(name):
            chat_format = family_format(tmp_path, template, kind)
            if "find_room" in applied(chat_format.tokenizer.pretrained, [QUESTION], [ROOM]):
                with_tools.add(name)
            compared += check_supervised_tokens(chat_format)
            if name in REFUSED:
                with pytest.raises(UserError, match="leaves calls out of the history"):
                    chat_format.require_tools()
            elif name.startswith("diffusion_gemma"):  # it opens reasoning after results otherwise than it shows that
                check_round_trip(chat_format)
            else:
                check_round_trip(thinking_format(tmp_path, template, kind))
    print(f"{len(templates())} templates, {len(with_tools)} list tools, {compared} conversations were compared")
    assert len(with_tools - REFUSED) >= 0.9 * len(with_tools) > 100
    assert compared > 1.4 * len(templates())


def random_episode(chat_format, rng, turns):
    """Answers as the template writes them, with calls and user messages mixed. Returns each prompt and its messages."""
    writer, tokenizer, messages = chat_format.turn_writer, chat_format.tokenizer.pretrained, [QUESTION]
    has_reasoning, shares_of_calls, histories = rng.random() < 0.5, rng.choice([0.5, 1]), []

    def answers():
        for number in range(turns):
            message = {"role": "assistant", "content": f"In {number}."}
            if rng.random() < shares_of_calls:
                message |= {"content": "", "tool_calls": CALLS[1:]}
            context = TemplateInput(chat_format.normalize_messages(messages), [ROOM])
            prompt = writer.prompt(context)
            if has_reasoning and (not prompt.opening or writer.is_open(prompt.opening)):
                message["reasoning_content"] = f"Thought {number}."
            written = writer.write(context, prompt, message)
            yield tokenizer.encode(written.text.removeprefix(prompt.opening) + written.end, add_special_tokens=False)

    async def play(complete):
        for number in range(turns):
            histories.append(list(messages))
            reply = await complete(messages, [ROOM])
            results = [call.result(f"room {number}") for call in reply.tool_calls]
            messages.extend([reply.message, *(results or [{"role": "user", "content": f"And {number}?"}])])

    return list(zip(played(chat_format, answers(), play)[2], histories, strict=True))


def test_a_window_gives_the_prompts_of_whole_renderings_and_they_lose_no_message(tmp_path, subtests, monkeypatch):
    for name, template in templates().items():
        if name in REFUSED or name.endswith("_training"):
            continue
        with subtests.test(name):
            chat_format = family_format(tmp_path, template)
            windowed = random_episode(chat_format, random.Random(name), 8)
            monkeypatch.setattr(chat_format.incremental_renderer, "tail", lambda context, index: None)
            assert windowed == random_episode(chat_format, random.Random(name), 8)
            prompt_ids, messages = windowed[-1]
            text = chat_format.tokenizer.pretrained.decode(prompt_ids)
            assert all(text.count(message["content"]) == 1 for message in messages if message["role"] != "assistant")


@pytest.mark.parametrize(
    ("name", "prefill", "sampled", "prompt_end", "parts"),
    [
        (
            "gptoss",
            {"content": "It is"},
            " 4.<|return|>",
            "assistant<|channel|>final<|message|>It is",
            ("", "It is 4."),
        ),
        (
            "gptoss",
            {"thinking": "So"},
            " two<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
            "assistant<|channel|>analysis<|message|>So",
            ("So two", "4"),
        ),
        ("gptoss", {"thinking": "So", "content": "It"}, " is<|return|>", "final<|message|>It", ("So", "It is")),
        ("gemma4", {"reasoning": "So"}, " two\n<channel|>4<turn|>", "model\n<|channel>thought\nSo", ("So two", "4")),
        ("mistral", {"content": "It is "}, "4.</s>", "[/INST] It is ", ("", "It is 4.")),
        ("mistral_large_4", {"content": "<think>So"}, " two[/THINK]4</s>", "[/INST][THINK]So", ("So two", "4")),
        ("nemotron_3_nano", {"content": "It is"}, " 4.<|im_end|>", "\n<think></think>It is", ("", "It is 4.")),
        ("glm4_7", {"reasoning": "So", "content": "It"}, " is<|user|>", "|><think>So</think>It", ("So", "It is")),
        ("qwen3", {"content": "<think>\nSo"}, " two</think>4<|im_end|>", "assistant\n<think>\nSo", ("So two", "4")),
    ],
)
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_prefill_is_written_in_its_familys_way(tmp_path, kind, name, prefill, sampled, prompt_end, parts):
    chat_format = family_format(tmp_path, templates()[name], kind)

    async def play(complete):
        return await complete([QUESTION, {"role": "assistant", **prefill}])

    reply, trajectory, _ = played(chat_format, [chat_format.tokenizer.encode_after("</s>", sampled)], play)
    assert marked(chat_format, trajectory.sequences[0]).endswith(f"{prompt_end}«{sampled}»")
    assert (reply.reasoning, reply.answer) == parts


@pytest.mark.parametrize(
    ("name", "variables", "sampled", "following"),
    [
        (
            "gptoss",
            {},
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
            "One moment.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.find_room <|constrain|>json<|message|>"
            '{"who":"Ann"}<|call|>',
            '<|start|>functions.find_room to=assistant<|channel|>commentary<|message|>"12"<|end|><|start|>assistant',
        ),
        (
            "gemma4_v7",
            {},
            'One moment.<|tool_call>call:find_room{who:<|"|>Ann<|"|>}<tool_call|><|tool_response>',
            'response:find_room{value:<|"|>12<|"|>}<tool_response|>',
        ),
        (
            "qwen3",
            {"enable_thinking": False},
            '<tool_call>{"name":"find_room","arguments":{"who":"Ann"}}</tool_call><|im_end|>',
            "\n<|im_start|>user\n<tool_response>\n12\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        ),
        (
            "glm4moe",
            {},
            "<tool_call>find_room<arg_key>who</arg_key><arg_value>Ann</arg_value></tool_call></s>",
            "<|observation|>\n<tool_response>\n12\n</tool_response><|assistant|>",
        ),
    ],
)
def test_a_call_as_the_model_really_writes_it_stays_in_one_sequence(tmp_path, name, variables, sampled, following):
    chat_format = family_format(tmp_path, templates()[name], **variables)

    async def play(complete):
        reply = await complete([QUESTION], [ROOM])
        assert [call.arguments for call in reply.tool_calls] == [{"who": "Ann"}]
        await complete([QUESTION, reply.message, reply.tool_calls[0].result("12")], [ROOM])

    _, trajectory, _ = played(chat_format, map(chat_format.tokenizer.encode, [sampled, "Yes.</s>"]), play)
    [sequence] = trajectory.sequences
    assert marked(chat_format, sequence).endswith(f"«{sampled}»{following}«Yes.</s>»")


def test_an_episode_goes_on_after_an_empty_or_unfinished_answer(tmp_path, subtests):
    async def play(complete):
        messages = [QUESTION]
        for _ in range(4):
            messages += [(await complete(messages)).message, {"role": "user", "content": "And?"}]

    for name, template in templates().items():
        if name.endswith("_training"):
            continue
        with subtests.test(name):
            chat_format = family_format(tmp_path, template)
            marks, encode = chat_format.reasoning_marks, chat_format.tokenizer.encode
            texts = ["", marks.prefix, f"{marks.prefix}Hm.{marks.suffix}", "Yes."]
            prompts = played(chat_format, [encode(f"{text}</s>") for text in texts], play)[2]
            assert chat_format.tokenizer.pretrained.decode(prompts[-1]).count("And?") == 3


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "mistral_large_4", "qwen3"])
@pytest.mark.parametrize("reasoning", ["", "So, "])
def test_an_answer_that_was_cut_off_in_its_reasoning_goes_on_from_its_ids(tmp_path, name, reasoning):
    chat_format = family_format(tmp_path, templates()[name])
    texts = [chat_format.reasoning_marks.prefix + reasoning, f"two{chat_format.reasoning_marks.suffix}4</s>"]

    async def play(complete):
        return await complete([QUESTION, (await complete([QUESTION])).message])

    reply, trajectory, _ = played(chat_format, map(chat_format.tokenizer.encode, texts), play)
    [sequence] = trajectory.sequences
    assert marked(chat_format, sequence).endswith(f"«{''.join(texts)}»")
    assert (reply.reasoning, reply.answer) == (f"{reasoning}two", "4")


def test_no_template_loses_system_text(tmp_path, subtests):
    first, second, late = ({"role": "system", "content": f"Rule {number}."} for number in range(3))

    async def play(complete):
        messages = [first, second | {"role": "developer"}, QUESTION]
        await complete([*messages, (await complete(messages)).message, late, {"role": "user", "content": "And?"}])

    for name, template in templates().items():
        if name.endswith("_training"):
            continue
        with subtests.test(name):
            chat_format = family_format(tmp_path, template)
            is_open = chat_format.turn_writer.is_open(chat_format.turn_writer.prompt(TemplateInput([QUESTION])).opening)
            answer = chat_format.tokenizer.encode(f"{chat_format.reasoning_marks.suffix if is_open else ''}Yes.</s>")
            prompts = played(chat_format, [answer] * 2, play)[2]
            text = chat_format.tokenizer.pretrained.decode(prompts[-1])
            assert [text.count(part) for part in ("Rule 0.", "Rule 1.", "Rule 2.", "Yes.", "And?")] == [1] * 5
