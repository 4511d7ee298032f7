"""Real vLLM with the two hybrids of the shipped recipes, in checkpoints that are laid out as the published ones."""

import numpy as np
import pytest

from rlx.builder.route_layout import route_layout
from rlx.config.sections import ModelConfig
from rlx.records import Request, Sampling
from tests.support.checkpoints import load_stored, save_checkpoint
from tests.support.engines import PROMPT, SIZES, Rig, gap
from tests.support.routes import differing_share, plain_routes
from tests.support.sources import as_qwen3_5_is_published


def nemotron_h(folder, seed):
    """It has no experts, since vLLM runs those without a gate only on a GPU."""
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 16, "time_step_min": 1e-9}
    return save_checkpoint(folder, "nemotron_h", seed, hybrid_override_pattern="M*M-", **SIZES, **mamba)


def qwen3_5_moe(folder, seed):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    delta = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 4}
    as_qwen3_5_is_published(folder, seed, moe_intermediate_size=64, rope_parameters=rope, **SIZES, **delta)
    return str(folder)


@pytest.mark.parametrize("save", [nemotron_h, qwen3_5_moe])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.matrix), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_logprobs_and_routes_are_those_of_transformers_before_and_after_an_update(tmp_path, save, device):
    folders = [save(tmp_path / f"model{seed}", seed) for seed in range(2)]
    layout = route_layout(ModelConfig(folders[0])) if save is qwen3_5_moe else None
    # On a CPU, vLLM's Mamba-2 does not return the states that its prefix cache asks for.
    options = {"enable_prefix_caching": False} if (save, device) == (nemotron_h, "cpu") else {}
    rig = Rig("vllm", folders, tmp_path, device, 1200, layout, max_batch_size=6, engine_args={"vllm": options})
    sampling = Sampling(12, return_routes=bool(layout))
    requests = [Request(np.tile(PROMPT, repeats), sampling, repeats) for repeats in (1, 9, 9)]
    try:
        for plain in map(load_stored, folders):
            for request, completion in zip(requests, rig.run(rig.generate(*requests)), strict=True):
                assert gap(plain, request, completion).max() < rig.tolerance
                if layout:
                    expected = plain_routes(plain, np.concatenate([request.prompt_ids, completion.token_ids[:-1]]))
                    assert differing_share(completion.routed_experts, expected) <= (0.1 if device == "cuda" else 0.005)
            rig.run(rig.update(1))
    finally:
        rig.close()
