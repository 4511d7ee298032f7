"""Every weight of a checkpoint is loaded or named, and none stays random."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models.causal_lm import CausalLM
from rlx.models.masked_lm import MaskedLM
from rlx.models.quantization import dequantized
from rlx.models.scalar_lm import ScalarLM
from tests.support.masked import save_masked
from tests.support.models import save_model
from tests.support.sources import FP4, SOURCES, rewrite, tensors_of


def load(kind=CausalLM, **model):
    return kind.load(ModelConfig("source", **model), torch.device("cpu"), torch.float32)


def remove(*names):
    tensors = tensors_of("source")
    assert tensors.keys() >= {*names}
    rewrite("source", {name: tensor for name, tensor in tensors.items() if name not in names})


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("qwen2", "lm_head.weight"),
        ("llama", "model.embed_tokens.weight"),  # and so the head that is tied to it
        ("minimax_m2", "model.layers.1.block_sparse_moe.experts.2.w3.weight"),  # a part of a fused weight
        ("glm4_moe-draft_layer", "model.layers.1.mlp.gate.e_score_correction_bias"),  # a buffer
        ("qwen3_5", "model.language_model.layers.0.linear_attn.A_log"),
        ("qwen3-fp8", "model.layers.0.mlp.up_proj.weight_scale_inv"),
        ("gpt_oss-mxfp4", "model.layers.1.mlp.experts.down_proj_scales"),
    ],
)
def test_a_missing_tensor_is_refused_by_name(source, name):
    SOURCES[source]("source")
    remove(name)
    named = name.removesuffix("_scale_inv").removesuffix("_scales")
    with pytest.raises(UserError, match=re.escape(named)):
        load()


def test_a_masked_model_needs_its_head():
    save_masked("source")
    remove("cls.predictions.transform.dense.weight")
    with pytest.raises(UserError, match=r"stay random: cls\.predictions\.transform\.dense\.weight"):
        load(MaskedLM, masked=True)


def test_sizes_and_layers_that_the_files_do_not_have_are_refused():
    save_model("source", "mixtral")
    with pytest.raises(UserError, match=r"(?s)experts\.0\.w.* is \[48, 32\] and should be \[40, 32\].*overrides"):
        load(config_overrides={"intermediate_size": 40})
    with pytest.raises(UserError, match=r"stay random: model\.layers\.2\."):
        load(config_overrides={"num_hidden_layers": 3})
    with pytest.raises(UserError, match="is made of 8 tensors and should be of 6"):
        load(config_overrides={"num_local_experts": 3})


def test_only_a_language_model_gets_a_new_head():
    save_model("source", "qwen3")
    assert ScalarLM.weight_map(ModelConfig("source")).added == ["score.weight"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained("source", num_labels=1)
    model.save_pretrained("source")
    assert torch.equal(load(ScalarLM).score.weight, model.score.weight)
    rewrite("source", {name.replace("score", "v_head"): tensor for name, tensor in tensors_of("source").items()})
    with pytest.raises(UserError, match=r"stay random: score\.weight\. It has v_head\.weight"):
        load(ScalarLM)


@pytest.mark.parametrize(
    "arguments",
    [
        "algorithm=eval model.name=source",
        "algorithm=distill algorithm.teacher=source",
        "algorithm=ppo algorithm.critic=source",
    ],
)
def test_each_model_of_a_run_is_checked(rlx, small, arguments):
    save_model("source")
    remove("model.layers.1.mlp.up_proj.weight")
    small = [argument for argument in small if "eval" not in arguments or not argument.startswith(("optim", "run.s"))]
    small = [argument for argument in small if "group_size" not in argument]
    assert "stay random: model.layers.1.mlp.up_proj.weight" in rlx(*small, *arguments.split(), status=2)


def test_unused_tensors_are_named_once(rlx, small):
    tensors = tensors_of(save_model("spare"))
    rewrite("spare", tensors | {f"mtp.layers.{layer}.eh_proj.weight": torch.ones(2, 2) for layer in range(3)})
    output = rlx(*small, "model.name=spare", "algorithm.kl_coef=0.1", "algorithm.max_staleness=1", "run.steps=1")
    assert output.count("mtp.") == output.count("not trained: mtp.layers.*.eh_proj.weight (3 in all)") == 1


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"load_in_8bit": True}, "bitsandbytes"),
    ],
)
def test_other_quantisations_are_refused(settings, method):
    rewrite(save_model("source"), quantization_config=settings)
    with pytest.raises(UserError, match=f"source is quantised with {method}"):
        load()


def test_quantised_tensors_that_the_config_does_not_explain_are_refused():
    SOURCES["qwen3-fp8"]("source")
    rewrite("source", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    with pytest.raises(UserError, match="fit no format"):
        load()
    rewrite("source", quantization_config=None)
    with pytest.raises(UserError, match="has no quantization_config"):
        load()


def test_a_pickle_that_holds_code_is_not_run():
    save_model("source")
    Path("source/model.safetensors").unlink()
    torch.save({"model.norm.weight": Path("x")}, "source/pytorch_model.bin")
    with pytest.raises(UserError, match="holds more than tensors"):
        load()


def test_fused_fp8_experts_and_packed_fp4_weights():
    torch.manual_seed(0)
    fused, scales = torch.randn(3, 5, 6).to(torch.float8_e4m3fn), torch.rand(3, 2, 2)
    codes, exponents = torch.randint(16, (2, 64)), torch.tensor([[-2, 1], [0, 3]])
    tensors = {
        "experts.up": fused,
        "experts.up_scale_inv": scales,
        "experts.down": fused,
        "experts.down_scale_inv": scales[:, :1, :1],
        "w1.weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8),
        "w1.scale": (2.0**exponents).to(torch.float8_e8m0fnu),
    }
    plain = dequantized("model", tensors, {"weight_block_size": [4, 4]}, torch.bfloat16)
    by_block = [[[scales[e, i // 4, j // 4] for j in range(6)] for i in range(5)] for e in range(3)]
    expected = {
        "experts.up": fused.float() * torch.tensor(by_block),
        "experts.down": fused.float() * scales[:, :1, :1],
        "w1.weight": torch.tensor(FP4)[codes] * 2.0 ** exponents[:, torch.arange(64) // 32],
    }
    torch.testing.assert_close({name: tensor[...] for name, tensor in plain.items()}, expected, rtol=0, atol=0)
    part = slice(1, 3), slice(2, 5), slice(0, 6)
    assert torch.equal(plain["experts.up"][part], expected["experts.up"][part])
