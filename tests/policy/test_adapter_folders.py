"""Adapters on their way in and out, against peft's own forward pass."""

import json
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.policy.consolidation import write_merged
from tests.support.models import make_tokenizer
from tests.support.runs import write_jsonl
from tests.support.sources import SOURCES, config_of, tensors_of

TOKENS = torch.tensor([[1, 7, 12, 9, 20, 5]])
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def save_adapter(auto, settings, **options):
    """As if it had been trained: every weight of it has moved."""
    torch.manual_seed(1)
    model = peft.get_peft_model(auto.from_pretrained("base", **options), settings)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    return model.eval()


def merge():
    write_merged(ModelConfig("base"), Path("adapter"), Path("merged"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    ("source", "auto", "settings"),
    [
        ("llama", AutoModelForCausalLM, ATTENTION | {"modules_to_save": ["lm_head"]}),  # which it ties
        ("qwen3_5", AutoModelForImageTextToText, {"target_modules": ["q_proj", "qkv"]}),
        ("qwen2", AutoModelForSequenceClassification, ATTENTION | {"task_type": "SEQ_CLS"}),
        slow("qwen3_5", AutoModelForCausalLM, {"target_modules": "all-linear"}),
        slow("gemma3", AutoModelForImageTextToText, ATTENTION | {"modules_to_save": ["embed_tokens"]}),
        slow("llama4", AutoModelForImageTextToText, ATTENTION),
        slow("llama", AutoModelForCausalLM, {"target_modules": ["embed_tokens", "up_proj"]}),
        slow("llama", AutoModelForCausalLM, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        slow("llama", AutoModelForCausalLM, ATTENTION | {"trainable_token_indices": [7, 9]}),
        slow("qwen2", AutoModelForCausalLM, ATTENTION | {"use_dora": True, "use_rslora": True, "bias": "all"}),
        slow("gpt2-no_prefix", AutoModelForCausalLM, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        slow("mixtral-sharded", AutoModelForCausalLM, {"target_modules": "all-linear"}),
    ],
)
def test_the_merged_model_gives_the_logits_of_peft(source, auto, settings):
    names = SOURCES[source]("base").keys()
    is_reward_model = auto is AutoModelForSequenceClassification
    adapted = save_adapter(auto, peft.LoraConfig(r=2, **settings), **({"num_labels": 1} if is_reward_model else {}))
    merge()
    merged, report = auto.from_pretrained("merged", output_loading_info=True)
    assert not report["missing_keys"]
    torch.testing.assert_close(merged(TOKENS).logits, adapted(input_ids=TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert tensors_of("merged").keys() ^ names <= {"lm_head.weight", "score.weight"}
    assert is_reward_model or config_of("merged")["architectures"] == config_of("base")["architectures"]


def test_the_adapters_tokenizer_is_taken_and_faults_are_named():
    SOURCES["qwen2"]("base")
    save_adapter(AutoModelForCausalLM, peft.LoraConfig(r=2, modules_to_save=["norm"], **ATTENTION))
    make_tokenizer(template="{{ messages[0].content }}").save_pretrained("adapter")
    merge()
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template == "{{ messages[0].content }}"
    tensors = {name: tensor.clone() for name, tensor in load_file("adapter/adapter_model.safetensors").items()}
    first, norm = (f"base_model.model.model.{end}.weight" for end in ("layers.1.self_attn.v_proj.lora_B", "norm"))
    for changed, message in [
        ({name: own for name, own in tensors.items() if name != first}, f"lacks {first}"),
        ({name: own for name, own in tensors.items() if name != norm}, f"lacks {norm}"),
        (tensors | {first.replace(".1.", ".5."): torch.zeros(2)}, "takes .*layers.5.self_attn"),
        (tensors | {"base_model.model.v_head.weight": torch.zeros(2)}, "takes .*v_head"),
        (tensors | {first: torch.zeros(3, 2)}, "size mismatch for .*layers.1.self_attn.v_proj"),
    ]:
        save_file(changed, "adapter/adapter_model.safetensors")
        with pytest.raises(UserError, match=message):
            merge()
    save_adapter(AutoModelForCausalLM, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UserError, match=r"PROMPT_TUNING.*cannot be merged"):
        merge()


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        ("qwen3_5", "[]"),
        slow("qwen3_5", "[model.layers.1.mlp.up_proj]"),
        slow("qwen3_5_moe", "[]"),
        slow("llama4", "[q_proj,v_proj]"),  # which its tower has too
        slow("gemma3", "[]"),
    ],
)
def test_a_runs_adapter_fits_the_class_that_came_in_and_its_text_model(rlx, source, targets):
    SOURCES[source]("base")
    write_jsonl("rows.jsonl", [{"prompt": "say 7", "completion": "seven"}])
    run = ["algorithm=sft", "data.train=rows.jsonl", "algorithm.prompts_per_step=1", "run.steps=1", "run.dir=run"]
    rlx(*run, "model.name=base", "model.lora.rank=2", f"model.lora.targets={targets}", "optim.lr=0.02")
    Path("run/model/adapter").rename("adapter")
    expected = AutoModelForImageTextToText.from_pretrained("run/model")(TOKENS).logits
    base = AutoModelForImageTextToText.from_pretrained("base")
    assert (base(TOKENS).logits - expected).abs().max() > 1e-3
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found unexpected adapter keys")
        warnings.filterwarnings("error", "Found missing adapter keys")
        for adapted in (
            peft.PeftModel.from_pretrained(base, "adapter"),
            peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter"),
            peft.AutoPeftModelForCausalLM.from_pretrained("adapter"),
        ):
            torch.testing.assert_close(adapted(input_ids=TOKENS).logits, expected)
    merge()
    torch.testing.assert_close(tensors_of("merged"), tensors_of("run/model"))
    assert Path(json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]).name == "base"


def test_an_adapter_names_the_hub_id_and_the_commit_of_its_base(rlx):
    SOURCES["llama"](cached := f"cache/models--org--tiny/snapshots/{'ab' * 20}")
    write_jsonl("rows.jsonl", [{"prompt": "say 7", "completion": "seven"}])
    run = ["algorithm=sft", "data.train=rows.jsonl", "algorithm.prompts_per_step=1", "run.steps=1", "run.dir=run"]
    rlx(*run, f"model.name={cached}", "model.lora.rank=2")
    settings = peft.PeftConfig.from_pretrained("run/model/adapter")
    assert (settings.base_model_name_or_path, settings.revision) == ("org/tiny", "ab" * 20)
