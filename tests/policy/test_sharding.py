"""What one rank of many holds. The others are pretended, so values that cross ranks mean nothing here."""

import math
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import OffloadPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig
from rlx.models.base import decoder_layers
from rlx.models.causal_lm import CausalLM
from rlx.policy.parameters import slots
from rlx.policy.sharded_loading import load_in_shards
from rlx.policy.sharding import Sharding
from rlx.policy.tensor_parallel import TensorParallel
from tests.support.models import FAMILIES, load_plain

SMALL = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
AWKWARD_CHECKPOINTS = {
    "falcon_h1": FAMILIES["falcon_h1"],  # the model fills a buffer of each layer
    "olmo_hybrid": FAMILIES["olmo_hybrid"],  # three tensors are joined along their rows
    "hrm_text": SMALL | {"head_dim": 12},  # one tensor is split along its rows
    "mixtral": FAMILIES["mixtral"],  # experts are stacked, and the third of three ranks has none
    "nemotron_h": FAMILIES["nemotron_h"],  # the outermost class renames tensors
    "rwkv": SMALL,  # its initialisation computes with the weights that were loaded
}


@pytest.fixture
def one_rank_of():
    yield lambda ranks, rank=0: dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    dist.destroy_process_group()


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_tensor_parallelism_leaves_a_rank_half_of_the_experts(one_rank_of, tiny, family):
    module = load_plain(tiny(family))
    one_rank_of(2)
    layers = decoder_layers(module)
    parallel = TensorParallel(module, layers, init_device_mesh("cpu", (2,)), sequence=False)
    places = [slot for layer in layers for slot in slots(layer.mlp.experts)]
    held = [len(parallel.distribute(slot, getattr(*slot).detach()).to_local()) for slot in places]
    assert held == [2] * 4  # of 4 experts, for two weights in each of two layers


def assert_own_rows(sharded, whole, rank, ranks):
    for name, parameter in whole.named_parameters():
        rows = math.ceil(len(parameter) / ranks)
        assert torch.equal(sharded.get_parameter(name).to_local(), parameter[rank * rows :][:rows]), name
    torch.testing.assert_close(dict(sharded.named_buffers()), dict(whole.named_buffers()), atol=0, rtol=0)


@pytest.mark.parametrize(("rank", "ranks"), [(1, 2), (2, 3)])
@pytest.mark.parametrize("family", AWKWARD_CHECKPOINTS)
def test_a_rank_loads_its_rows_of_what_the_whole_model_holds(one_rank_of, family, rank, ranks):
    config = transformers.AutoConfig.for_model(family, vocab_size=50, pad_token_id=0, **AWKWARD_CHECKPOINTS[family])
    saved = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in saved.parameters():
        parameter.data.normal_()
    saved.save_pretrained("model")
    whole = transformers.AutoModelForCausalLM.from_pretrained("model")
    one_rank_of(ranks, rank)
    sharded = load_in_shards(CausalLM.weight_map(ModelConfig("model")), torch.device("cpu"), OffloadPolicy())
    assert_own_rows(sharded, whole, rank, ranks)


def test_a_weight_that_may_be_missing_starts_in_shards_as_it_does_whole(one_rank_of, tiny):
    shutil.copytree(tiny("falcon_h1"), "model")
    tensors = load_file("model/model.safetensors")
    del tensors["model.layers.0.mamba.A_log"]
    save_file(tensors, "model/model.safetensors")
    whole = load_plain("model")
    one_rank_of(2, 1)
    weight_map = CausalLM.weight_map(ModelConfig("model", allow_missing_weights=True))
    assert_own_rows(load_in_shards(weight_map, torch.device("cpu"), OffloadPolicy()), whole, 1, 2)


@pytest.mark.gpu
def test_a_rank_never_takes_the_whole_models_size_on_its_gpu(one_rank_of, tiny):
    """GPT-2 has no plan for tensor parallelism, so transformers' own estimate of a rank's share is all of it."""
    folder = tiny("gpt2", n_embd=1024, n_head=8, n_layer=24)
    whole_bytes = 4 * 24 * 12 * 1024**2
    one_rank_of(16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weight_map = CausalLM.weight_map(ModelConfig(name=folder))
    Sharding(PolicyConfig(), torch.device("cuda", 0), CausalLM).load(weight_map, lambda module: None)
    assert torch.cuda.max_memory_allocated() - before < 0.7 * whole_bytes
