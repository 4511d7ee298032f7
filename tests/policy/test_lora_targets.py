"""Each LoRA target adapts something that training reaches, or is refused."""

import asyncio
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from rlx.config.sections import LoraConfig
from rlx.errors import UserError
from rlx.records import Batch
from tests.policy.test_one_rank import start, train
from tests.support.checkpoints import save_checkpoint
from tests.support.forests import random_samples
from tests.support.models import VOCABULARY, load_plain, make_tokenizer
from tests.support.policies import plain_backward


def adapt(folder, *targets, **settings):
    return start(folder, model={"lora": LoraConfig(rank=2, targets=list(targets), **settings)})


def changed_by_training(policy, folder):
    train(policy, range(2))
    asyncio.run(policy.export(Path("exported")))
    before, after = load_plain(folder).state_dict(), load_plain("exported").state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.fixture(scope="module")
def with_tower(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(VOCABULARY), "num_key_value_heads": 1, "head_dim": 8}
    vision = sizes | {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder := tmp_path_factory.mktemp("tower"))
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("gpt_oss", "v_proj down_proj", r"v_proj\.weight|experts\.down_proj"),
        ("gpt_oss", "layers.1.mlp.experts.gate_up_proj", r"1\.mlp\.experts\.gate_up_proj"),
        ("qwen3_moe", "gate_up_proj gate", r"experts\.gate_up_proj|mlp\.gate\.weight"),
        ("minimax_m2", "gate_up_proj down_proj", r"experts\.(gate_up|down)_proj"),
        ("glm4_moe", "down_proj", r"down_proj(\.weight)?"),  # dense, shared and routed
    ],
)
def test_targets_adapt_fused_experts(tmp_path, family, targets, expected):
    policy = adapt(folder := save_checkpoint(tmp_path / "base", family), *targets.split())
    names = load_plain(folder).state_dict()
    assert changed_by_training(policy, folder) == {name for name in names if re.search(f"({expected})$", name)}

    merged, samples = load_plain("exported"), random_samples(np.random.default_rng(9), 4)
    apart = peft.PeftModel.from_pretrained(load_plain(folder), "exported/adapter", is_trainable=True).eval()
    scores = torch.from_numpy(np.concatenate(asyncio.run(policy.score(Batch(samples))).values))
    for model in (merged, apart):
        torch.testing.assert_close(scores, plain_backward(model, samples), atol=1e-4, rtol=1e-4)

    async def sent():
        return {name: tensor async for bucket in policy.weights(2**20, "all") for name, tensor in bucket.items()}

    torch.testing.assert_close(asyncio.run(sent()), dict(merged.named_parameters()))


@pytest.mark.parametrize("target", ["layers.7.self_attn.k_proj", "sinks", "down_proj_bias", "mlp", "weight"])
def test_one_idle_target_among_good_ones_is_refused(tiny, target):
    choices = "q_proj, k_proj, v_proj, o_proj, gate_up_proj, down_proj"
    with pytest.raises(UserError, match=f"targets: {target} adapts nothing.*Choose from: {choices}.$"):
        adapt(tiny("gpt_oss"), "q_proj", target)


def test_a_target_that_peft_refuses_gets_the_choices_too(tmp_path):
    with pytest.raises(UserError, match=r"targets.*Choose from: .*o_proj"):
        adapt(save_checkpoint(tmp_path / "base", "nemotron_h"), "v_proj", "out_proj")


@pytest.mark.parametrize("target", ["fc1", "patch_embedding", "fc3"])
def test_a_target_in_a_vision_tower_is_refused(with_tower, target):
    choices = "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj"
    with pytest.raises(UserError, match=f"{target} adapts nothing.*Choose from: {choices}.$"):
        adapt(with_tower, "q_proj", target)


def test_a_layer_that_the_model_never_calls_is_refused(tiny):
    with pytest.raises(UserError, match=r"encoder_attn\.q_proj adapts nothing"):
        adapt(tiny("bart"), "fc1", "encoder_attn.q_proj")


def test_the_default_says_how_to_adapt_the_experts_that_it_leaves(tiny, caplog):
    adapt(tiny("qwen3_moe"))
    adapt(tiny("llama"))
    assert "unadapted" not in caplog.text
    adapt(tiny("gpt_oss"))
    advised = re.search(r"unadapted.*model.lora.targets=\[(.*)\]", caplog.text)[1].split(",")
    changed = changed_by_training(adapt(tiny("gpt_oss"), *advised), tiny("gpt_oss"))
    assert changed == {name for name in load_plain(tiny("gpt_oss")).state_dict() if re.search(r"proj(.weight)?$", name)}


def test_a_run_that_began_with_idle_targets_keeps_the_adapters_of_its_checkpoints(tiny):
    policy = adapt(tiny("gpt_oss"), "q_proj", "down_proj", "sinks", strict_targets=False)
    expected = {f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(2)}
    assert changed_by_training(policy, tiny("gpt_oss")) == expected
