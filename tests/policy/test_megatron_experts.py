"""Megatron's experts as they are set up for a GPU. It runs in a process of its own, without the shims for a CPU."""

import subprocess
import sys

import pytest

PROGRAM = """
from types import SimpleNamespace
import torch
from megatron.core.transformer.moe import moe_utils
from rlx.config.policies import MegatronConfig
from rlx.config.sections import ModelConfig
from rlx.policy.megatron import settings

model, described = ModelConfig("any", dtype="bfloat16"), SimpleNamespace(model_type="mixtral", num_hidden_layers=2)

def on_gpu():
    found = settings.run_settings(MegatronConfig(), model, torch.device("cuda"), described, experts=True)
    return found["moe_grouped_gemm"], found["moe_permute_fusion"]

settings.is_installed = lambda package: False
assert on_gpu() == on_gpu() == (False, False)
hidden, router = torch.randn(3, 1, 8), torch.randn(4, 8)
torch.testing.assert_close(moe_utils.router_gating_linear(hidden, router, None, torch.float32), hidden @ router.T)
settings.is_installed = lambda package: True
assert on_gpu() == (True, True)
"""


@pytest.mark.system
def test_experts_route_without_transformer_engine_and_say_once_that_they_are_slow():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("transformer-engine is not installed, so Megatron") == 1
