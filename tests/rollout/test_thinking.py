"""The budget for thinking."""

import asyncio
import itertools

import numpy as np
import pytest

from rlx.artifacts.rollout_buffer import read_rollout_buffer, write_rollout_buffer
from rlx.chat.thinking import check_thinking_budget
from rlx.errors import UserError
from rlx.generation.partial_completion import PartialCompletion
from rlx.records import Sampling
from rlx.rollout.chat import Chat
from rlx.rollout.conversation import Conversation
from rlx.rollout.watchdog import Watchdog
from tests.rollout.test_endpoint import agent, post, said
from tests.support.chat_models import NO_TOOLS, save_chat_model
from tests.support.engines import SIZES
from tests.support.episodes import HI, Stage
from tests.support.families import ANSWERING, QUESTION, family_format
from tests.support.models import gradient, load_plain, plain_logprobs, relative_error
from tests.support.policies import first_moment
from tests.support.runs import metrics, read_jsonl

OPENS = NO_TOOLS.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
CLOSING = "\n</think>\n\n"


async def answer_once(task, chat):
    await chat.complete(task.messages)
    return 0


def last_turn(stage, trajectory):
    return stage.marked(trajectory)[-1].rpartition("assistant\n")[2]


@pytest.mark.parametrize(
    ("texts", "budget", "template", "expected"),
    [
        (["<think>abcdef", "42"], 10, None, f"«<think>abc»{CLOSING}«42<|end|>»"),
        (["abcdef", "42"], 3, OPENS, f"<think>\n«abc»{CLOSING}«42<|end|>»"),
        (["<think>", *"nk>", "42"], 4, None, f"«<think>»{CLOSING}«42<|end|>»"),  # the budget ends within the mark
        (["<think>a</think>12", "34"], 17, None, "«<think>a</think>134<|end|>»"),
        (["<think>a</think>12", "34"], 16, None, "«<think>a</think>34<|end|>»"),
        (["no thought", " at all"], 5, None, "«no th at all<|end|>»"),
        (["<think>a"], 9, None, "«<think>a<|end|>»"),
    ],
)
def test_only_reasoning_that_is_open_at_the_budget_is_closed(chatty, texts, budget, template, expected):
    stage = Stage(chatty, texts, template=template, thinking_budget=budget)
    trajectory = stage.trajectory(answer_once)
    assert last_turn(stage, trajectory) == expected
    assert trajectory.thinking_budget_hit == (CLOSING in expected)
    assert trajectory.finish_reason == "stop"
    [sequence] = trajectory.sequences
    assert len(sequence.answers()) == trajectory.turns == 1
    assert trajectory.turn_lengths[0][0] == len(trajectory.logprobs) == sequence.loss_mask.sum()
    assert len({request.seed for request in stage.engine.requests}) == len(texts)


def test_an_agents_turns_stay_one_sequence_and_survive_a_checkpoint(chatty, tmp_path):
    async def work(address):
        first = await post(address, logprobs=True)
        assert (said(first)["reasoning_content"], said(first)["content"]) == ("abc", "42")
        logprobs = [token["logprob"] for token in first[1]["choices"][0]["logprobs"]["content"]]
        assert logprobs == [-1] * 10 + [0] * len(CLOSING) + [-1] * 3
        await post(address, messages=[*HI, said(first), {"role": "user", "content": "more"}])

    stage = Stage(chatty, ["<think>abcdef", "42", "<think>uvwxyz", "43"], thinking_budget=10)
    group = stage.group(agent(work))
    write_rollout_buffer(tmp_path / "buffer", {0: group}, {})
    [trajectory] = read_rollout_buffer(tmp_path / "buffer", {}, lambda _: (0, group.task))[0].trajectories
    [sequence] = trajectory.sequences
    turns = [stage.tokenizer.decode(sequence.token_ids[turn]) for turn in sequence.answers()]
    assert turns == [f"<think>abc{CLOSING}42<|end|>", f"<think>uvw{CLOSING}43<|end|>"]
    assert sequence.loss_mask.sum() == trajectory.generated_tokens == 26


@pytest.mark.parametrize(
    ("texts", "asked", "expected", "reason"),
    [
        (["<think>abcdef", "12345"], {"max_tokens": 23}, f"«<think>abc»{CLOSING}«12»", "length"),
        (["<think>abcdef", "d" * 20], {"max_tokens": 21}, f"«<think>abc{'d' * 11}»", "length"),
        (["<think>abcdef"], {"stop": ["</think>"]}, "«<think>abc»\n</think>", "stop"),
        (["12345678ST", "OP and on"], {"stop": ["STOP"]}, "«12345678STOP»", "stop"),
    ],
)
def test_a_turns_limit_and_stop_strings_hold_across_the_budget(chatty, texts, asked, expected, reason):
    stage = Stage(chatty, texts, thinking_budget=10)
    trajectory = stage.trajectory(agent(lambda address: post(address, **asked)))
    assert (last_turn(stage, trajectory), trajectory.finish_reason) == (expected, reason)
    assert trajectory.generated_tokens == trajectory.sequences[0].loss_mask.sum()


@pytest.mark.parametrize(
    ("layout", "status", "message"),
    [
        ("generation.thinking_budget=8", 2, "leaves no room for an answer"),
        ("generation.thinking_budget=4", 2, "neither its chat template nor its tokenizer has marks"),
        ("generation.thinking_budget=4 dry_run=true", 0, "at most 4 of them for thinking"),
    ],
)
def test_a_budget_that_cannot_work_is_refused(rlx, small, layout, status, message):
    assert message in rlx(*small, *layout.split(), status=status)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("torch", marks=pytest.mark.system),
        pytest.param("vllm", marks=pytest.mark.matrix),
    ],
)
def test_a_run_trains_on_the_sampled_tokens_alone(rlx, small, tmp_path, engine):
    model = save_chat_model(tmp_path / "model", **SIZES)
    (tmp_path / "opens.jinja").write_text(OPENS)
    budget = ["generation.thinking_budget=6", "generation.max_new_tokens=24", "model.chat_template=opens.jinja"]
    one_step = ["run.steps=1", "run.save_tokens=true", "optim.beta1=0", "optim.max_grad_norm=null"]
    run = [*small, f"model.name={model}", "model.max_seq_len=256", f"generation={engine}", *budget, *one_step]
    rlx(*run, "data.validation=val.jsonl")

    lines, row, plain = read_jsonl("run/rollouts/step_1.jsonl"), metrics("run")[-1], load_plain(model)
    for line in (line for line in lines if line["thinking_budget_hit"]):
        runs = [len(list(same)) for _, same in itertools.groupby(line["sequences"][0]["loss_mask"])]
        assert runs[1:3] == [6, len(CLOSING)]
        assert sum(runs[1:]) <= 24
    rows = [plain_logprobs(plain, *line["sequences"][0].values()) for line in lines]
    tokens = sum(map(len, rows))
    (-sum(line["advantage"] * row.sum() for line, row in zip(lines, rows, strict=True)) / tokens).backward()
    assert relative_error(first_moment("run/checkpoints/step_1/policy", plain), gradient(plain)) < 1e-4
    assert row["tokens/trained"] == row["tokens/generated"] == tokens
    print(f"logprob error {row['train/logprob_error']:.1e}")
    assert row["train/logprob_error"] < 1e-4
    assert row["train/thinking_budget_hit"] == np.mean([line["thinking_budget_hit"] for line in lines]) > 0.5
    assert row["val/thinking_budget_hit"] > 0.5
    assert "generation.thinking_budget: 6 -> 7" in rlx(*run, "generation.thinking_budget=7", "run.steps=2", status=2)


@pytest.mark.system
def test_the_kept_sets_of_top_p_go_with_the_sampled_tokens(rlx, small, chatty, tmp_path):
    (tmp_path / "opens.jinja").write_text(OPENS)
    budget = ["generation.thinking_budget=6", "generation.max_new_tokens=24", "model.chat_template=opens.jinja"]
    others = ["generation.top_p=0.8", "algorithm.seq_logprob_error_threshold=1.001", "run.steps=1"]
    rlx(*small, f"model.name={chatty}", *budget, *others)
    [row] = metrics("run")
    assert row["train/thinking_budget_hit"] > 0.5
    assert row["train/logprob_error"] < 1e-4
    assert row["train/dropped_episodes"] == 0


def thinks_until_closed(chat_format):
    """Play a model that begins its turn as the template writes one, and never ends its reasoning by itself."""
    writer, tokenizer = chat_format.turn_writer, chat_format.tokenizer
    thought = "I will look them up. " * 30

    async def generate(request):
        completion = PartialCompletion(request)
        for token in tokenizer.encode_after("\n", next(texts)).tolist():
            if not completion.finish_reason:
                completion.append(token, 0.0, 0, tokenizer.pretrained)
        return completion.finished(completion.finish_reason or "stop")

    sampling = Sampling(400, thinking_budget=40)
    conversation = Conversation(generate, chat_format, sampling, seed=0, max_turns=1, watchdog=Watchdog(60))
    opening = "" if conversation.transcript.prompt([QUESTION]).start.answer_so_far else writer.marks.prefix
    texts = iter([opening + thought, ANSWERING["content"]])
    return asyncio.run(Chat(conversation, None, None).complete([QUESTION])), thought


@pytest.mark.matrix
def test_every_family_that_is_accepted_answers_after_the_forced_tokens(tmp_path):
    from tests.systems.test_chat_templates import templates

    accepted = []
    for name, template in templates().items():
        chat_format = family_format(tmp_path / name, template, enable_thinking=True)
        try:
            check_thinking_budget(chat_format, 40, 400)
        except UserError:
            continue
        reply, thought = thinks_until_closed(chat_format)
        assert reply.answer.strip() == ANSWERING["content"], name
        assert reply.reasoning
        assert thought.startswith(reply.reasoning), name
        accepted.append(name)
    print(len(accepted), accepted)
    assert {"qwen3", "gptoss", "gemma4"} <= set(accepted)
    assert not {"llama3", "qwen2_5"} & set(accepted)
