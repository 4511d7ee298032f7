"""What one rank of many holds. The others are pretended, so values that cross ranks mean nothing here."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig
from rlx.models.base import decoder_layers
from rlx.models.causal_lm import CausalLM
from rlx.policy.parameters import slots
from rlx.policy.sharding import Sharding
from rlx.policy.tensor_parallel import TensorParallel
from tests.support.models import load_plain


@pytest.fixture
def first_rank_of():
    yield lambda ranks: dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    dist.destroy_process_group()


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_tensor_parallelism_leaves_a_rank_half_of_the_experts(first_rank_of, tiny, family):
    module = load_plain(tiny(family))
    first_rank_of(2)
    layers = decoder_layers(module)
    parallel = TensorParallel(module, layers, init_device_mesh("cpu", (2,)), sequence=False)
    places = [slot for layer in layers for slot in slots(layer.mlp.experts)]
    held = [len(parallel.distribute(slot, getattr(*slot).detach()).to_local()) for slot in places]
    assert held == [2] * 4  # of 4 experts, for two weights in each of two layers


@pytest.mark.gpu
def test_a_rank_never_takes_the_whole_models_size_on_its_gpu(first_rank_of, tiny):
    """GPT-2 has no plan for tensor parallelism, so transformers' own estimate of a rank's share is all of it."""
    folder = tiny("gpt2", n_embd=1024, n_head=8, n_layer=24)
    whole_bytes = 4 * 24 * 12 * 1024**2
    first_rank_of(16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weight_map = CausalLM.weight_map(ModelConfig(name=folder))
    Sharding(PolicyConfig(), torch.device("cuda", 0), CausalLM).load(weight_map, lambda module: None)
    assert torch.cuda.max_memory_allocated() - before < 0.7 * whole_bytes
