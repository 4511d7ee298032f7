"""A training step on the fake GPU: no tensor is on the wrong device, and the estimate matches its bytes."""

import pytest

from rlx.config.memory.choices import GIB, PROCESS_BYTES, choose_micro_batch
from rlx.config.memory.shape import ModelShape
from rlx.config.memory.training import RankMemory
from rlx.config.policies import PolicyConfig
from tests.support.published import CONFIGS

pytestmark = [pytest.mark.system, pytest.mark.timeout(900), pytest.mark.xdist_group("rehearsed training")]

H100_BYTES = 79.2 * GIB


def case(name, layers, tokens, ranks, recompute=False, lora_rank=0, trained=True, kind="causal", **policy):
    return {
        "sizes": CONFIGS[f"Qwen/{name}"] | {"num_hidden_layers": layers},
        "policy": policy | {"activation_checkpointing": recompute},
        "tokens": tokens,
        "ranks": ranks,
        "lora_rank": lora_rank,
        "trained": trained,
        "kind": kind,
    }


def estimate(sizes, policy, ranks, lora_rank, trained, kind, tokens):
    shape = ModelShape.of(sizes).with_scalar_head() if kind == "scalar" else ModelShape.of(sizes)
    memory = RankMemory(shape, PolicyConfig(**policy), ranks, lora_rank=lora_rank, trained=trained)
    return memory.state, memory.working(tokens, policy["activation_checkpointing"])


def largest_default_pass():
    """Qwen3-8B on 8 ranks, with as many tokens in one pass as rlx would ever put there without recomputing."""
    memory = RankMemory(ModelShape.of(CONFIGS["Qwen/Qwen3-8B"]), PolicyConfig(), ranks=8)
    choice = choose_micro_batch(memory, H100_BYTES - 2 * PROCESS_BYTES - memory.state, longest=2048)
    assert 4096 <= choice.tokens <= choice.limit
    return case("Qwen3-8B", 36, choice.limit // 2 * 2, ranks=8, recompute=choice.recompute)


# A layer takes half a second to trace, so only the first case has all of its model's.
CASES = {
    "8B on 8 ranks by default": largest_default_pass(),
    "1.5B on one rank": case("Qwen2.5-1.5B-Instruct", 8, 12000, ranks=1),
    "recomputed on one rank": case("Qwen3-8B", 2, 32768, ranks=1, recompute=True),
    "recomputed on 128 ranks": case("Qwen3-8B", 2, 32768, ranks=128, recompute=True),
    "as grpo_gym_8b": case("Qwen3-8B", 2, 32768, ranks=128, recompute=True, shard_size=8, context_parallel=2),
    "tensor parallel": case("Qwen3-8B", 2, 16384, ranks=8, tensor_parallel=2, sequence_parallel=True),
    "experts": case("Qwen3-30B-A3B-Instruct-2507", 3, 16384, ranks=8),
    "LoRA": case("Qwen3-8B", 2, 16384, ranks=1, lora_rank=16),
    "a reference": case("Qwen3-8B", 2, 16384, ranks=8, trained=False),
    "a critic": case("Qwen3-8B", 2, 16384, ranks=8, kind="scalar"),
}


@pytest.fixture(scope="module")
def measured(rehearse):
    return dict(zip(CASES, rehearse("training.measure", cases=list(CASES.values())), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_the_estimate_is_within_15_percent_of_a_traced_step(measured, name):
    (state, working), found = estimate(**CASES[name]), measured[name]
    print(f"{name}: estimated {(state + working) / GIB:.2f} GiB, traced {found['peak'] / GIB:.2f} GiB")
    assert state == pytest.approx(found["state"], rel=0.01)
    assert working == pytest.approx(found["peak"] - found["state"], rel=0.15)


@pytest.mark.matrix
@pytest.mark.parametrize(("ranks", "recompute"), [(8, False), (16, True)])
def test_experts_in_parallel_leave_room_for_uneven_load(rehearse, ranks, recompute):
    divided = case("Qwen3-30B-A3B-Instruct-2507", 3, 16384, ranks, recompute, expert_parallel=8)
    (state, working), [found] = estimate(**divided), rehearse("training.measure", cases=[divided])
    traced = found["peak"] - found["state"]
    print(f"beyond the state: estimated {working / GIB:.2f} GiB, traced under even load {traced / GIB:.2f} GiB")
    assert state == pytest.approx(found["state"], rel=0.01)
    assert traced < working < 1.5 * traced


def test_the_defaults_of_an_8b_model_on_8_ranks_fit_80_gb(measured):
    assert measured["8B on 8 ranks by default"]["peak"] + 2 * PROCESS_BYTES < H100_BYTES
