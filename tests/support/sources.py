"""Tiny models as they are published: multimodal, quantised, sharded, or in old formats.

Each function writes a folder, and returns the plain value of each tensor that must come out of a run.
"""

import itertools
import json
import math
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import COMMON, save_checkpoint
from tests.support.models import make_tokenizer, save_model

_TEXT = COMMON | {"num_hidden_layers": 2, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_PATCHES = {"image_size": 28, "patch_size": 14}
MULTIMODAL = {
    "qwen3_5": {"text_config": _TEXT | _LINEAR, "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16}},
    "qwen3_5_moe": {
        "text_config": _TEXT | _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 16},
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16},
    },
    "gemma3": {"text_config": _TEXT, "vision_config": _TOWER | _PATCHES, "mm_tokens_per_image": 4},
    "llama4": {
        "text_config": _TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 48},
        "vision_config": {
            **_TOWER | _PATCHES,
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
        },
    },
}
FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def tensors_of(folder):
    files = sorted(Path(folder).glob("model*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def rewrite(folder, tensors=None, **config):
    Path(folder, "config.json").write_text(json.dumps(config_of(folder) | config))
    if tensors is not None:
        save_file({name: own.contiguous() for name, own in tensors.items()}, Path(folder, "model.safetensors"))
    return tensors


def plain(folder, family, save=save_checkpoint, **overrides):
    return tensors_of(save(folder, family, **overrides))


def multimodal(folder, family, dtype=torch.float32, seed=0, **text):
    torch.manual_seed(seed)
    settings = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(family, **settings | {"text_config": settings["text_config"] | text})
    transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text('{"size": 28}')
    Path(folder, "video_preprocessor_config.json").write_text('{"fps": 2}')
    return tensors_of(folder)


def with_draft_layer(folder, family="glm4_moe"):
    """A layer for multi-token prediction, which transformers passes over, stored as one more layer."""
    tensors = plain(folder, family)
    last = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    return rewrite(folder, tensors | {name.replace(".1.", ".2.", 1): tensor + 1 for name, tensor in last.items()})


def as_qwen3_5_is_published(folder, seed=0, **text):
    """All of a layer's experts lie in two tensors, and the multi-token head lies under `mtp`."""
    tensors = multimodal(folder, "qwen3_5_moe", seed=seed, **text)
    for layer in range(2):
        prefix = f"model.language_model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{matrix}_proj.weight") for expert in range(4)])
            for matrix in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    head = {name.replace("model.language_model.layers.1.", "mtp.layers.0."): own + 1 for name, own in tensors.items()}
    return rewrite(folder, head | tensors | {"mtp.fc.weight": torch.rand(32, 64)})


def without_prefix(folder, family="gpt2"):
    """As the first GPT-2 was saved: from the base model, with the causal masks among the weights."""
    tensors = plain(folder, family, save_model, tie_word_embeddings=True)
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2) if family == "gpt2"}
    return rewrite(folder, {name.partition(".")[2]: tensor for name, tensor in tensors.items()} | masks)


def pickled(folder):
    """pytorch_model.bin in float16, with the tied head a second time and a buffer that has since been dropped."""
    tensors = plain(folder, "llama", dtype=torch.float16)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.rand(8)
    Path(folder, "model.safetensors").unlink()
    torch.save(tensors, Path(folder, "pytorch_model.bin"))
    return tensors


def sharded(folder):
    tensors = plain(folder, "mixtral", save_model)
    Path(folder, "model.safetensors").unlink()
    files = {name: f"part{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, Path(folder, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return tensors


def fp8(folder, source, block=(20, 12), suffix="_scale_inv"):
    """No size of these models is a multiple of the block's. Without one, a tensor has a single scale."""
    expected = source(folder)
    tensors = dict(expected)
    for name, weight in tensors.copy().items():
        if weight.ndim != 2 or "_proj" not in name:
            continue
        rows, columns = block or weight.shape
        grid = math.ceil(weight.shape[0] / rows), math.ceil(weight.shape[1] / columns)
        scales, expected[name] = 0.002 + 0.02 * torch.rand(grid), torch.empty(weight.shape)
        tensors[name] = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
        for i, j in itertools.product(*map(range, grid)):
            part = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
            tensors[name][part] = (weight[part].float() / scales[i, j]).to(torch.float8_e4m3fn)
            expected[name][part] = tensors[name][part].float() * scales[i, j]
        tensors[name + suffix] = scales if block else scales[0, 0]
        if not block:
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.5)
    scheme = "dynamic" if block else "static"
    settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
    rewrite(folder, tensors, quantization_config=settings)
    return expected


def mxfp4(folder):
    expected = plain(folder, "gpt_oss", dtype=torch.bfloat16, intermediate_size=64)
    tensors = dict(expected)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs))
        exponents = torch.randint(-7, -3, (experts, outputs, inputs // 32))
        expected[name] = (torch.tensor(FP4)[codes] * 2.0 ** exponents[..., torch.arange(inputs) // 32]).mT
        packed = codes[..., 0::2] + 16 * codes[..., 1::2]
        tensors[f"{name}_blocks"] = packed.reshape(experts, outputs, -1, 16).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    rewrite(folder, tensors, quantization_config={"quant_method": "mxfp4"})
    return expected


SOURCES = {
    **{family: partial(multimodal, family=family) for family in MULTIMODAL},
    **{
        family: partial(plain, family=family)
        for family in ("llama", "nemotron_h", "minimax_m2", "ernie4_5_moe", "hrm_text", "gemma3_text", "gpt_oss")
    },
    **{
        family: partial(plain, family=family, save=save_model)
        for family in ("qwen2", "gemma2", "phi", "granite", "bloom", "mamba", "lfm2", "bart")
    },
    "glm4_moe-draft_layer": with_draft_layer,
    "qwen3_5_moe-published": as_qwen3_5_is_published,
    "gpt2-no_prefix": without_prefix,
    "qwen3_moe-no_prefix": partial(without_prefix, family="qwen3_moe"),
    "llama-pickled": pickled,
    "mixtral-sharded": sharded,
    "qwen3-fp8": partial(fp8, source=partial(plain, family="qwen3", save=save_model)),
    "qwen3_moe-fp8": partial(fp8, source=partial(plain, family="qwen3_moe", dtype=torch.bfloat16)),
    "deepseek_v3-fp8-draft_layer": partial(fp8, source=partial(with_draft_layer, family="deepseek_v3")),
    "qwen3_5-fp8": partial(fp8, source=partial(multimodal, family="qwen3_5", dtype=torch.bfloat16)),
    "mistral-fp8-per_tensor": partial(fp8, source=partial(plain, family="mistral", save=save_model), block=None),
    "llama-fp8-per_tensor": partial(fp8, source=partial(plain, family="llama"), block=None, suffix="_scale"),
    "gpt_oss-mxfp4": mxfp4,
}


def assert_holds(folder, expected, dtype=torch.float32):
    found = tensors_of(folder)
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found, {name: tensor.to(dtype) for name, tensor in expected.items()}, rtol=0, atol=0)
