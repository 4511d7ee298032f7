"""How policy=megatron reads a mixture's folder, and what its export holds at once."""

# ruff: noqa: F811 (the imported fixtures are arguments)

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from rlx.records import Batch
from tests.policy.test_conformance import start  # noqa: F401
from tests.policy.test_expert_parallel import save
from tests.support.checkpoints import load_stored
from tests.support.forests import random_samples
from tests.support.policies import plain_backward

pytestmark = pytest.mark.xdist_group("ranks")

OWN_CODE = """import transformers

class Own(transformers.DeepseekV3ForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        del self.model.rotary_emb  # in the published code, each attention has its own
"""


@pytest.mark.matrix
def test_a_mapped_family_that_comes_with_code_is_built_as_transformers_class(start):
    folder = Path(save("model", "deepseek_v3"))
    plain, samples = load_stored(str(folder)), random_samples(np.random.default_rng(0), 4)
    (folder / "modeling_own.py").write_text(OWN_CODE)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    world, policy = start("megatron", "one", str(folder), model={"trust_remote_code": True})
    found = torch.from_numpy(np.concatenate(world.run(policy.score(Batch(samples))).values))
    torch.testing.assert_close(found, plain_backward(plain, samples), atol=1e-4, rtol=0)
    world.run(policy.export(Path("exported").absolute()))
    assert Path("exported/modeling_own.py").read_text() == OWN_CODE


@pytest.mark.parametrize(
    ("device", "layout", "others"),
    [
        pytest.param("cpu", "tp2-ep2", 3, marks=pytest.mark.matrix),
        pytest.param("cuda", "ep2", 1, marks=pytest.mark.gpu),
    ],
)
def test_the_export_holds_one_other_ranks_experts_at_a_time(start, device, layout, others):
    folder = save("model", "qwen3_moe", moe_intermediate_size=512, num_experts=8)
    expected = load_stored(folder).state_dict()
    share = expected["model.layers.0.mlp.experts.gate_up_proj"].nbytes // (others + 1)
    world, policy = start("megatron", layout, folder, device)
    received, on_gpu = world.ask_first_rank("export_and_measure", policy.model_id, Path("exported").absolute())
    assert max(received) == share
    assert on_gpu < 3 * share  # its own and another's; the whole tensor would be two more
    torch.testing.assert_close(load_stored("exported").state_dict(), expected, rtol=0, atol=0)
