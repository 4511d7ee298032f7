"""The estimate of a rank's memory, against what torch's allocator counts on a real GPU."""

import asyncio
import gc

import pytest
import torch
import transformers

from rlx.config.memory.choices import GIB
from rlx.config.memory.shape import ModelShape
from rlx.config.memory.training import RankMemory
from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.policy.fsdp import FsdpPolicy
from tests.support.published import CONFIGS
from tests.support.training_step import accumulate

pytestmark = pytest.mark.gpu

# With the whole vocabulary, the embedding of so few layers would hide any error in their activations.
SIZES = CONFIGS["Qwen/Qwen3-0.6B"] | {"num_hidden_layers": 6, "vocab_size": 32768}
TOKENS = 8192


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SIZES))
    model.bfloat16().save_pretrained(path := tmp_path_factory.mktemp("wide"))
    return str(path)


async def peak_of_a_step(config, folder):
    policy = FsdpPolicy(config, model=ModelConfig(folder), optim=OptimConfig(), seed=0, device="cuda")
    await policy.start()
    await accumulate(policy, TOKENS)  # compiles the kernels
    await policy.step(1e-6)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):  # the second micro-batch runs beside the gradients of the first
        await accumulate(policy, TOKENS)
    await policy.step(1e-6)
    await policy.close()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("recompute", [False, True])
def test_the_estimate_is_within_15_percent_of_a_real_step(folder, recompute, capsys):
    config = PolicyConfig(micro_batch_tokens=TOKENS, activation_checkpointing=recompute)
    gc.collect()
    before = torch.cuda.memory_allocated()
    measured = asyncio.run(peak_of_a_step(config, folder)) - before
    memory = RankMemory(ModelShape.of(SIZES), config, ranks=1)
    estimated = memory.state + memory.working(TOKENS, recompute)
    with capsys.disabled():
        print(
            f"\nrecompute={recompute}: estimated {estimated / GIB:.2f} GiB, measured {measured / GIB:.2f} GiB, "
            f"of which {memory.state / GIB:.2f} are weights, gradients and optimizer"
        )
    assert estimated == pytest.approx(measured, rel=0.15)
