"""Every token is trained in the context that it was sampled in."""

import collections
import gc
import itertools
import random
import tracemalloc

import numpy as np
import pytest

from tests.support.chat_models import FORGETFUL, NO_TOOLS, save_chat_model
from tests.support.episodes import HI, Stage

TOOLS = [{"type": "function", "function": {"name": "f"}}]
ODD_CALL = '<tool_call>  {"arguments":{"n":1},   "name":"f"} </tool_call>'
AGAIN = {"role": "user", "content": "again"}


@pytest.mark.parametrize("template", [NO_TOOLS, FORGETFUL], ids=["no tools", "tools"])
@pytest.mark.parametrize("text", [f"<think>hm</think>{ODD_CALL}", "<tool_call>{malformed </tool_call>"])
def test_a_call_is_trained_as_it_was_written(chatty, template, text):
    async def play(task, chat):
        reply = await chat.complete(HI, TOOLS)
        results = [call.result("42") for call in reply.tool_calls] or [AGAIN]
        await chat.complete([*HI, reply.message, *results], TOOLS)
        return 0

    stage = Stage(chatty, [text, "done"], template=template)
    [sequence] = stage.marked(stage.trajectory(play))
    assert f"<|start|>assistant\n«{text}<|end|>»\n<|start|>" in sequence
    assert sequence.endswith("<|end|>\n<|start|>assistant\n«done<|end|>»")
    assert sequence.count("«") == 2


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (NO_TOOLS.replace("assistant\n", "assistant\n<think>\n"), f"hm</think>{ODD_CALL}"),
        (
            NO_TOOLS.replace("{{ m.content }}", "{{ '[last]' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
            ODD_CALL,
        ),
    ],
    ids=["opens the reasoning", "marks the last answer"],
)
def test_a_template_with_habits_that_leave_the_history_alone_makes_no_branch(chatty, template, text):
    async def play(task, chat):
        reply = await chat.complete(HI, TOOLS)
        await chat.complete([*HI, reply.message, reply.tool_calls[0].result("42")], TOOLS)
        return 0

    stage = Stage(chatty, [text, "done"], template=template)
    [sequence] = stage.marked(stage.trajectory(play))
    assert f"«{text}<|end|>»\n<|start|>user" in sequence


def test_a_template_that_drops_old_reasoning_makes_a_branch(chatty):
    async def play(task, chat):
        await chat.complete([*HI, (await chat.complete(HI)).message, AGAIN])
        return 0

    stage = Stage(chatty, ["<think>hm</think>one", "two"], template=FORGETFUL)
    start = "<|start|>user\nhi<|end|>\n<|start|>assistant\n"
    assert stage.marked(stage.trajectory(play)) == [
        f"{start}«<think>hm</think>one<|end|>»",
        f"{start}one<|end|>\n<|start|>user\nagain<|end|>\n<|start|>assistant\n«two<|end|>»",
    ]


def test_an_agent_that_rewrites_a_late_message_keeps_the_ids_before_it(chatty):
    async def play(task, chat):
        first = await chat.complete(HI, TOOLS)
        history = [*HI, first.message, first.tool_calls[0].result("42")]
        await chat.complete(history, TOOLS)
        await chat.complete([*history, {"role": "assistant", "content": "edited"}, AGAIN], TOOLS)
        return 0

    stage = Stage(chatty, [ODD_CALL, "two", "three"])
    trunk, branch = stage.marked(stage.trajectory(play))
    assert (trunk.count("«"), branch.count("«")) == (2, 1)
    assert f"\n{ODD_CALL}<|end|>" in branch
    assert "edited" in branch


@pytest.mark.parametrize("template", [NO_TOOLS, FORGETFUL], ids=["no tools", "tools"])
@pytest.mark.parametrize("seed", range(10))
def test_whatever_an_agent_does_each_answer_is_trained_once_after_its_own_prompt(chatty, template, seed):
    rng = random.Random(seed)

    async def play(task, chat):
        histories = [HI]
        for _ in range(10):
            history = list(histories[-1] if rng.random() < 0.7 else rng.choice(histories))
            if rng.random() < 0.2:
                history[rng.randrange(len(history))] = {"role": "user", "content": "summary"}
            reply = await chat.complete(history, TOOLS)
            histories.append([*history, reply.message, *([call.result("r") for call in reply.tool_calls] or [AGAIN])])
        return 0

    texts = [rng.choice(["", " a ", f"<think>{n}</think>"]) + rng.choice([ODD_CALL, f"é{n}", ""]) for n in range(10)]
    stage = Stage(chatty, texts, template=template)
    trajectory, trained = stage.trajectory(play), []
    for sequence in trajectory.sequences:
        edges = np.flatnonzero(np.diff([0, *sequence.loss_mask, 0])).reshape(-1, 2)
        trained += [
            (sequence.token_ids[:start].tolist(), sequence.token_ids[start:end].tolist()) for start, end in edges
        ]
    answers = [stage.tokenizer.pretrained.encode(f"{text}<|end|>") for text in texts]
    sampled = zip((request.prompt_ids.tolist() for request in stage.engine.requests), answers, strict=True)
    assert sorted(trained) == sorted(sampled)
    assert trajectory.generated_tokens == len(list(itertools.chain(*answers)))


@pytest.mark.parametrize("keeps_prefill", [False, True])
def test_a_last_message_of_the_assistant_is_a_prefill(chatty, keeps_prefill):
    async def play(task, chat):
        prefill = {"role": "assistant", "content": "It is"}
        reply = await chat.complete([*HI, prefill])
        assert (reply.text, reply.content) == (" 4.", "It is 4.")
        await chat.complete([*HI, *[prefill] * keeps_prefill, reply.message, AGAIN])
        return 0

    stage = Stage(chatty, [" 4.", "Yes."])
    trajectory = stage.trajectory(play)
    assert stage.marked(trajectory) == [
        "<|start|>user\nhi<|end|>\n<|start|>assistant\nIt is« 4.<|end|>»\n"
        "<|start|>user\nagain<|end|>\n<|start|>assistant\n«Yes.<|end|>»"
    ]
    assert [message["content"] for message in trajectory.messages] == ["hi", "It is 4.", "again", "Yes."]


def test_a_prefill_with_calls_is_refused(chatty):
    async def play(task, chat):
        await chat.complete([*HI, (await chat.complete(HI, TOOLS)).message], TOOLS)

    assert "without tool calls" in Stage(chatty, [ODD_CALL]).group(play).failures[0]


def long_episode(folder, template, before_last_turn):
    """200 turns, to each of which the model adds 80 tokens and a tool 80 or so."""
    stage = Stage(save_chat_model(folder), [], template=template)
    stage.tokenizer.max_seq_len, stage.engine.requests = 2**16, collections.deque(maxlen=0)
    stage.engine._texts = (f"{number:017}{ODD_CALL}" for number in range(200))

    async def play(task, chat):
        messages = list(HI)
        for number in range(200):
            if number == 199:
                before_last_turn()
            reply = await chat.complete(messages, TOOLS)
            messages += [reply.message, reply.tool_calls[0].result(f"{number:062}")]
        return 0

    stage._config.max_turns = 200
    return stage, play


def test_an_episode_of_200_turns_holds_under_2_mb(tmp_path):
    held = []

    def measure():
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])

    stage, play = long_episode(tmp_path, FORGETFUL, measure)
    tracemalloc.start()
    try:
        [sequence] = stage.trajectory(play).sequences
    finally:
        tracemalloc.stop()
    print(f"{len(sequence.token_ids)} tokens, {held[0] / 1e6:.2f} MB")
    assert len(sequence.token_ids) >= 200 * 160
    assert held[0] < 2e6


@pytest.mark.parametrize("is_numbered", [False, True])
def test_a_turn_renders_only_its_own_messages_unless_the_template_needs_all(tmp_path, monkeypatch, is_numbered):
    template = FORGETFUL.replace("{{ m.role }}\n", "{{ m.role }}\n{{ loop.index if m.role == 'tool' }}")
    stage, play = long_episode(tmp_path, template if is_numbered else FORGETFUL, lambda: None)
    apply, rendered = stage.tokenizer.pretrained.apply_chat_template, []

    def counting(messages, **options):
        rendered.append(len(messages))
        return apply(messages, **options)

    monkeypatch.setattr(stage.tokenizer.pretrained, "apply_chat_template", counting)
    [sequence] = stage.trajectory(play).sequences
    assert ("tool\n399000" in stage.tokenizer.pretrained.decode(sequence.token_ids)) == is_numbered
    assert (sum(rendered) > 200 * 15) == is_numbered


def test_a_turn_normalizes_only_new_messages_and_still_sees_an_edit_in_place(chatty, monkeypatch):
    stage, normalized = Stage(chatty, ["yes"] * 8), []
    real = stage.chat_format.normalize_messages
    monkeypatch.setattr(stage.chat_format, "normalize_messages", lambda new: normalized.extend(new) or real(new))

    async def play(task, chat):
        messages = [dict(AGAIN)]
        for _ in range(6):
            normalized.clear()
            messages += [(await chat.complete(messages)).message, dict(AGAIN)]
        assert len(normalized) == 2
        messages[2]["content"] = "edited"
        await chat.complete(messages)
        return 0

    first, second = stage.marked(stage.trajectory(play))
    assert ("edited" in first, first.count("«")) == (False, 6)
    assert ("edited" in second, second.count("«")) == (True, 1)
