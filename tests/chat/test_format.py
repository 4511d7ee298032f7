"""What rlx takes from a template that no table lists, and the runs that it refuses."""

import json
from pathlib import Path

import pytest
import transformers

from rlx.chat.format import ChatFormat
from rlx.chat.targets import tokenize_for_training
from rlx.config.sections import LoraConfig, ModelConfig
from rlx.errors import UserError
from tests.support.chat_models import NO_TOOLS, save_chat_model
from tests.support.episodes import HI, Stage
from tests.support.families import ARGUMENTS, CONVERSATION, QUESTION, ROOM, family_format, marked, played
from tests.support.runs import write_jsonl


def template(call="", reasoning="", end="<|end|>", opening=""):
    """It lists tools, and writes each call and any reasoning in these ways."""
    return (
        "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
        "<|start|>{{ m.role }}\n{% if m.reasoning_content %}" + reasoning + "{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}" + end + "{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n" + opening + "{% endif %}"
    )


MUSING = "<|muse|>{{ m.reasoning_content }}<|mused|>\n"
KEY_LINES = "<|do|>{{ f.name }}\n{% for k, v in f.arguments.items() %}{{ k }}: {{ v | tojson }}\n{% endfor %}<|done|>"


def replayed(chat_format):
    """The replies of an episode in which the model writes what supervised training teaches it."""
    [sequence] = tokenize_for_training(chat_format, CONVERSATION, 1, [ROOM])

    async def play(complete):
        first = await complete([QUESTION], [ROOM])
        results = [call.result(f"room 1{number}") for number, call in enumerate(first.tool_calls)]
        return first, await complete([QUESTION, first.message, *results], [ROOM])

    replies, trajectory, _ = played(chat_format, [sequence.token_ids[turn] for turn in sequence.answers()], play)
    assert [own.token_ids.tolist() for own in trajectory.sequences] == [sequence.token_ids.tolist()]
    return [(reply.reasoning, reply.answer, [call.arguments for call in reply.tool_calls]) for reply in replies]


REPLIES = [("I will look them up.", "", ARGUMENTS), ("Both were found.", "In 10 and 11.", [])]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "text",
    [
        template("<|do|>{{ f | tojson }}<|done|>", MUSING),
        template("[RUN] {{ f.name }} with {{ f.arguments | tojson }}\n", MUSING, opening="<|muse|>"),
        template("<|do|>{{ f | tojson }}<|done|>", MUSING, end="\nEND OF TURN\n"),
        NO_TOOLS,
        NO_TOOLS.replace("<|start|>{{ m.role }}\n", "{{ m.role }}: ").replace("<|start|>assistant\n", "assistant:"),
    ],
    ids=["whole calls", "name and arguments", "no end token", "no tools", "a space before answers"],
)
def test_a_family_that_is_not_listed_is_learned_from_its_template(tmp_path, text, kind):
    assert replayed(family_format(tmp_path, text, kind)) == REPLIES


def test_a_tokenizers_response_template_reads_calls_that_nothing_else_does(tmp_path):
    chat_format = family_format(tmp_path, template(KEY_LINES, MUSING))
    assert "cannot read" in chat_format.tool_problem
    call = {"open_pattern": r"<\|do\|>(?P<name>\w+)", "close": "<|done|>", "repeats": True, "content": "kv-lines"}
    call["content_args"] = {"value_parser": {"name": "json"}}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    settings = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    settings["response_template"] = {"start_anchor": "assistant\n", "fields": {"tool_calls": call, "content": {}}}
    path.write_text(json.dumps(settings))
    assert replayed(ChatFormat(ModelConfig(str(tmp_path)))) == REPLIES


@pytest.mark.parametrize(
    ("text", "env", "row", "reason"),
    [
        (template(KEY_LINES), ["env=tools", "env.python_tool=false", "env.tools=[shlex.quote]"], {}, "cannot read"),
        (template(), [], {"tools": [ROOM]}, "leaves calls out"),
        (template(reasoning="{{ m.reasoning_content }} "), [], {}, "tell reasoning from answers"),
    ],
    ids=["unreadable calls", "no calls", "unmarked reasoning"],
)
def test_a_run_that_needs_what_fails_the_round_trip_is_refused(rlx, chatty, text, env, row, reason):
    Path("chat.jinja").write_text(text)
    data = write_jsonl("rows.jsonl", [{"prompt": "1 + 1", "answer": "2", **row}])
    output = rlx(
        f"model.name={chatty}", "model.chat_template=chat.jinja", f"data.train={data}", "run.dir=run", *env, status=2
    )
    assert reason in output
    assert not Path("run/rollouts").exists()


def test_an_environment_of_ones_own_is_refused_when_it_first_offers_tools(chatty):
    async def play(task, chat):
        await chat.complete(HI)
        await chat.complete(HI, [ROOM])

    stage = Stage(chatty, ["one"], template=template(KEY_LINES))
    with pytest.raises(UserError, match="cannot be used with them"):
        stage.group(play)
    assert len(stage.engine.requests) == 1


def test_a_row_whose_calls_the_template_would_drop_is_refused(tmp_path):
    with pytest.raises(UserError, match="leaves this row's tool calls out"):
        tokenize_for_training(family_format(tmp_path, template()), CONVERSATION, 1, [ROOM])


@pytest.mark.parametrize(
    ("opening", "answer", "trained"),
    [
        ("<think>\n", {"content": "4"}, "<think>\n«\n</think>\n\n4<|end|>»"),
        ("<think>\n", {"content": "4", "thinking": "Hm."}, "<think>\n«Hm.\n</think>\n\n4<|end|>»"),
        ("<think>\n", {"content": "Hm.</think>4"}, "<think>\n«Hm.\n</think>\n\n4<|end|>»"),
        ("", {"content": "<think>Hm.</think>4"}, "«<think>\nHm.\n</think>\n\n4<|end|>»"),
        ("", {"content": "<think>Hm.</think>4", "reasoning": "Hm."}, "«<think>\nHm.\n</think>\n\n4<|end|>»"),
        ("<think></think>", {"content": "4"}, "<think></think>«4<|end|>»"),
        ("", {"content": "Stop at <|end|> there."}, "«Stop at <|end|> there.<|end|>»"),
    ],
)
def test_an_answer_is_trained_with_its_reasoning_and_outside_any_open_block(chatty, opening, answer, trained):
    drops_reasoning = template(opening=opening).replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")
    chat_format = ChatFormat(ModelConfig(chatty, chat_template=drops_reasoning))
    [sequence] = tokenize_for_training(chat_format, [*HI, {"role": "assistant", **answer}], 1, [])
    assert marked(chat_format, sequence) == f"<|start|>user\nhi<|end|><|start|>assistant\n{trained}"


def test_a_template_that_makes_only_prompts_has_the_answer_trained_after_them(chatty):
    chat_format = ChatFormat(ModelConfig(chatty, chat_template="Q: {{ messages[0].content }} A:"))
    [sequence] = tokenize_for_training(chat_format, [*HI, {"role": "assistant", "content": " 4"}], 1, [])
    assert marked(chat_format, sequence) == "Q: hi A:« 4<|end|>»"


def test_a_tokenizer_without_offsets_gives_the_same_targets(tmp_path, monkeypatch):
    chat_format = family_format(tmp_path, NO_TOOLS, "sentencepiece")
    [fast] = tokenize_for_training(chat_format, CONVERSATION, 1, [ROOM])
    monkeypatch.setattr(type(chat_format.tokenizer.pretrained), "is_fast", False)
    [slow] = tokenize_for_training(chat_format, CONVERSATION, 1, [ROOM])
    assert marked(chat_format, slow) == marked(chat_format, fast)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            NO_TOOLS,
            "<|start|>user\nhi<|end|>\n<|start|>assistant\n«a</s>»\n<|start|>user\nhi<|end|>\n<|start|>assistant\n«b</s>»",
        ),
        (
            "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|assistant|>' }}{{ m.content }}"
            "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
            "<|user|>hi<|assistant|>«a</s>»<|user|>hi<|assistant|>«b</s>»",
        ),
    ],
    ids=["closes the turn", "begins the next"],
)
def test_under_lora_a_base_model_is_taught_the_end_token_that_it_knows(tmp_path, text, expected):
    family_format(tmp_path, text)
    chat_format = ChatFormat(ModelConfig(str(tmp_path), lora=LoraConfig(rank=2)))
    messages = [*HI, {"role": "assistant", "content": "a"}, *HI, {"role": "assistant", "content": "b"}]
    [sequence] = tokenize_for_training(chat_format, messages, 1, [])
    assert marked(chat_format, sequence) == expected


def test_a_base_model_is_taught_its_templates_end_token_and_saved_with_it(rlx):
    Path("chat.jinja").write_text(NO_TOOLS.replace("<|end|>", "<|done|>"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_chat_model("base"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|done|>"]})
    tokenizer.save_pretrained("base")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained("base")
    data = write_jsonl("rows.jsonl", [{"prompt": "hi", "completion": "ok"}])
    settings = ["algorithm.prompts_per_step=1", "run.steps=25", "optim.lr=1e-2", "checkpoint.every=0", "run.dir=run"]
    rlx("algorithm=sft", "model.name=base", "model.chat_template=chat.jinja", f"data.train={data}", *settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_tensors="pt")
    output = transformers.AutoModelForCausalLM.from_pretrained("run/model").generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(output[0]).endswith("assistant\nok<|done|>")
