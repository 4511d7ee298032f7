"""The supervised losses and their gradients against TRL's trainers, on the same tiny model and rows."""

import datasets
import pytest
import torch
import transformers

from rlx import Task
from rlx.envs.prompts import PromptsEnv
from rlx.policy.optimizer import Optimizer
from rlx.rewards.trl_arguments import trl_arguments
from tests.support.episodes import HI, Stage
from tests.support.models import make_tokenizer, relative_error
from tests.support.runs import metrics, read_jsonl, write_jsonl
from tests.support.stages import rows, stage

pytestmark = pytest.mark.system


def conversational(row, name):
    answers = {
        key: [{"role": "assistant", "content": row[key]}]
        for key in (["completion"] if name == "sft" else ["chosen", "rejected"])
    }
    return {"prompt": [{"role": "user", "content": row["prompt"]}], **answers}


@pytest.mark.parametrize("name", ["sft", "dpo", "rm"])
def test_loss_and_gradient_match(rlx, tiny, monkeypatch, name):
    """At the second step, when the policy has left its reference and the reward head is no longer zero."""
    import trl

    data = [conversational(row, name) for row in rows(range(6))]
    arguments = [*stage(name, tiny), f"data.train={write_jsonl('six.jsonl', data)}", "data.validation=null"]
    rlx(*arguments, "run.steps=1")
    auto = transformers.AutoModelForSequenceClassification if name == "rm" else transformers.AutoModelForCausalLM
    model, found, step = auto.from_pretrained("run/model"), {}, Optimizer.step

    def spy(self, lr):
        found.update({key: parameter.grad.clone() for key, parameter in self.parameters.items()})
        return step(self, lr)

    monkeypatch.setattr(Optimizer, "step", spy)
    rlx(*arguments, "run.steps=2")

    kinds = {"sft": "SFT", "dpo": "DPO", "rm": "Reward"}
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = getattr(trl, f"{kinds[name]}Config")("trl", per_device_train_batch_size=6, **settings)
    reference = {"ref_model": auto.from_pretrained(tiny())} if name == "dpo" else {}
    trainer = getattr(trl, f"{kinds[name]}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=make_tokenizer(),
        **reference,
    )
    loss = trainer.compute_loss(trainer.model.train(), next(iter(trainer.get_train_dataloader())))
    loss.backward()
    expected = {key: parameter.grad for key, parameter in trainer.model.named_parameters()}
    error = relative_error(*(torch.cat([own[key].flatten() for key in expected]) for own in (found, expected)))
    print(f"{name}: loss differs by {abs(metrics('run')[1]['train/loss'] - loss.item()):.1e}, gradient by {error:.1e}")
    assert metrics("run")[1]["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert error < 1e-5


@pytest.mark.parametrize("parses", [False, True])
def test_a_reward_function_is_shown_what_trl_would_show_it(chatty, parses):
    from trl import chat_template_utils

    stage = Stage(chatty, ["<think>\nhm\n</think>\n\nIt is 7.<|start|>"])
    tokenizer = stage.tokenizer.pretrained
    if parses:
        fields = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {"close": "<|end|>"}}
        tokenizer.response_template = {
            "defaults": {"role": "assistant"},
            "start_anchor": "assistant\n",
            "fields": fields,
        }
    episode = stage.trajectory(PromptsEnv().play)
    found = trl_arguments(stage.tokenizer, Task("t", "test", HI, None, {"prompt": HI}, "here"), [episode], 1)
    [ids], prompt_ids = found["completion_ids"], stage.engine.requests[0].prompt_ids.tolist()
    if parses:
        expected = chat_template_utils.parse_response(tokenizer, ids, prefix=prompt_ids)
        assert expected["reasoning_content"] == "hm"
    else:
        expected = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
    assert (found["prompts"], found["completions"]) == ([HI], [[expected]])


def test_trls_own_reward_function_works_unchanged(rlx, scripted):
    data = [{"prompt": [{"role": "user", "content": f"{n} + 1"}], "solution": f"${n + 1}$"} for n in range(2)]
    settings = ["env=function", "env.reward=trl.rewards.accuracy_reward", "env.workers=1", "run.steps=1"]
    rlx(*scripted("boxes_one_or_two"), f"data.train={write_jsonl('sums.jsonl', data)}", *settings)
    lines = read_jsonl("run/rollouts/step_1.jsonl")
    assert [line["reward"] for line in lines] == [
        line["answer"][1] in line["messages"][-1]["content"] for line in lines
    ]
    assert {line["reward"] for line in lines} == {0, 1}
