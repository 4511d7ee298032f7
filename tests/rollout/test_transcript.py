"""Every token is trained in the context that it was sampled in."""

import itertools
import random

import numpy as np
import pytest

from tests.support.chat_models import FORGETFUL, NO_TOOLS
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
    answers = [stage.codec.tokenizer.encode(f"{text}<|end|>") for text in texts]
    sampled = zip((request.prompt_ids.tolist() for request in stage.engine.requests), answers, strict=True)
    assert sorted(trained) == sorted(sampled)
    assert trajectory.generated_tokens == len(list(itertools.chain(*answers)))
