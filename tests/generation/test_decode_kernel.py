"""The GPU's decode kernel against a plain computation. Without a GPU, Triton's interpreter runs it."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from rlx.models.attention import LayerOptions
from tests.support.gpu_branches import plain_decode_attention

# Key-value heads, queries for each, the sizes of keys and values, and the layer's options.
CASES = {
    "qwen3": (8, 2, 128, 128, {}),
    "qwen2": (2, 6, 128, 128, {}),
    "one_query": (3, 1, 64, 64, {}),
    "gemma2": (2, 2, 256, 256, {"window": 40, "softcap": 3.0}),
    "gpt_oss": (2, 8, 64, 64, {"window": 100, "sinks": True}),
    "latent": (2, 1, 192, 128, {}),
    "tiny": (1, 20, 8, 8, {}),
}


SPLIT_TOKENS = (512, 70, 8)  # one split, splits that end where a prompt does, and as many as there can be


def assert_plain(case, device, dtype, split_tokens):
    from rlx.generation.torch import decode_kernel

    heads, repeats, key_dim, value_dim, options = CASES[case]
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape).to(device, dtype)

    options = LayerOptions(
        key_dim**-0.5, **options | {"sinks": random(heads * repeats) if "sinks" in options else None}
    )
    offsets, slots = torch.tensor([[0, 1, 64, 129, 0], [0, 1, 1, 2, 0]], device=device)
    positions = offsets + torch.tensor([1, 70, 70, 150, 0], device=device)  # the last row is padding, and has no slot
    new = [random(5, heads, repeats, key_dim).permute(1, 2, 0, 3)]
    new += [random(5, heads, dim).transpose(0, 1) for dim in (key_dim, value_dim)]
    prompts = [random(3, heads, 150, dim) for dim in (key_dim, value_dim)]
    answers = [random(4, heads, 130, dim) for dim in (key_dim, value_dim)]
    plain_answers = [cache.clone() for cache in answers]

    with mock.patch.object(decode_kernel, "_SPLIT_TOKENS", split_tokens):
        found = decode_kernel.decode_attention(*new, prompts, answers, positions, offsets, slots, options)
    expected = plain_decode_attention(*new, prompts, plain_answers, positions, offsets, slots, options)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(found[:, :, :4], expected[:, :, :4], atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(answers, plain_answers, atol=0, rtol=0)
    assert found.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(case, dtype):
    for split_tokens in SPLIT_TOKENS:
        assert_plain(case, "cuda", dtype, split_tokens)


@pytest.mark.system
def test_in_tritons_interpreter():
    """Triton chooses its interpreter when it is imported, so this takes a new process."""
    result = subprocess.run(
        [sys.executable, "-m", "tests.generation.test_decode_kernel"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.stdout.split() == list(CASES), result.stderr


if __name__ == "__main__":
    for name in CASES:
        for tokens in SPLIT_TOKENS:
            assert_plain(name, "cpu", torch.float32, tokens)
        print(name)
