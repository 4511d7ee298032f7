"""Holds rlx's attention and decoding on the device to plain float32 on the CPU."""

import asyncio
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import transformers
from torch import Tensor

from rlx.config.engines import GenerationConfig
from rlx.config.sections import ModelConfig
from rlx.doctor.finding import REPORT_IT, Finding
from rlx.doctor.toy import write_model
from rlx.generation.torch.engine import TorchEngine
from rlx.models.attention import LayerOptions
from rlx.models.causal_lm import CausalLM
from rlx.models.forest import Forest, grow_forest
from rlx.models.tree_attention import forest_inputs
from rlx.records import Completion, Request, Sampling

_DTYPES: dict[str, Literal["float32", "bfloat16"]] = {"cpu": "float32", "cuda": "bfloat16"}
_LIMITS = {"float32": 1e-4, "bfloat16": 2e-2}
_HEAD_DIM = 128


def tree_attention(device: str) -> Finding:
    """Checks the forward and the backward pass on two prompts with three answers each."""
    random = np.random.default_rng(0)
    dtype = getattr(torch, _DTYPES[device])
    prompts = [random.integers(1000, size=length) for length in (150, 200)]
    forest = grow_forest(
        [np.append(prompt, random.integers(1000, size=100)).astype(np.int32) for prompt in prompts * 3]
    )
    torch.manual_seed(0)
    inputs = [torch.randn(*heads, len(forest), _HEAD_DIM).to(dtype) for heads in ((1, 2), (1,), (1,))]
    output_gradient = torch.randn(inputs[0].shape).to(dtype)

    def with_gradients(output: Tensor, leaves: list[Tensor]) -> list[Tensor]:
        gradients = torch.autograd.grad(output, leaves, output_gradient.to(output))
        return [tensor.detach().float().cpu() for tensor in (output, *gradients)]

    leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    attend = forest_inputs(forest, torch.device(device))[2]
    found = with_gradients(attend(leaves[0], leaves[1], leaves[2], LayerOptions(_HEAD_DIM**-0.5)), leaves)
    leaves = [tensor.float().requires_grad_() for tensor in inputs]
    expected = with_gradients(_plain_attention(forest, *leaves), leaves)
    errors = [float((ours - plain).norm() / plain.norm()) for ours, plain in zip(found, expected, strict=True)]
    figures = {"forward": errors[0], "backward": float(np.max(errors[1:]))}
    return Finding.of_limit("relative error", figures, _LIMITS[_DTYPES[device]])


def _plain_attention(forest: Forest, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    visible = torch.zeros(len(forest), len(forest), dtype=torch.bool)
    for path in map(torch.from_numpy, forest.paths):
        visible[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    scores = query @ key[:, None].mT * _HEAD_DIM**-0.5
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value[:, None]


def decoding(device: str) -> Finding:
    """Checks answers of unequal length, so that rows leave the batch and the cache grows under the recorded graphs."""
    # With large biases, rounding the keys to bfloat16 alone moves a log-probability by 0.1, in transformers too.
    folder = write_model(Path("model"), large_biases=False)
    random = np.random.default_rng(0)
    prompts = [random.integers(1, 30, size=length, dtype=np.int32) for length in (20, 70)]
    lengths = (5, 30, 60, 90, 120, 300)
    requests = [Request(prompts[seed % 2], Sampling(length), seed) for seed, length in enumerate(lengths)]
    model = ModelConfig(folder, tokenizer=f"{folder}/tokenizer", dtype=_DTYPES[device])
    engine = TorchEngine(GenerationConfig(), model=model, device=device, shared=None)

    async def generate() -> list[Completion]:
        await engine.start()
        return await asyncio.gather(*map(engine.generate, requests))

    completions = asyncio.run(generate())
    assert isinstance(engine.model, CausalLM)
    if engine.model.no_forest_reason:
        return Finding("failed", f"the model was not decoded in batches: {engine.model.no_forest_reason}", REPORT_IT)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    gaps = []
    for request, completion in zip(requests, completions, strict=True):
        token_ids = torch.tensor([*request.prompt_ids, *completion.token_ids], dtype=torch.int64)
        with torch.no_grad():
            logprobs = plain(token_ids[None]).logits[0, :-1].log_softmax(1).gather(1, token_ids[1:, None])[:, 0]
        gaps.append(np.abs(logprobs[len(request.prompt_ids) - 1 :].numpy() - completion.logprobs))
    how = "as CUDA graphs" if device == "cuda" else "on the CPU"
    figures = {"mean error": float(np.concatenate(gaps).mean())}
    return Finding.of_limit(f"log-probabilities, decoded {how}", figures, _LIMITS[_DTYPES[device]])
