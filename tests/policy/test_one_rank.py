"""policy=fsdp in this process gives the gradient of a plain computation, one sequence at a time."""

import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from rlx.config.build import build
from rlx.config.policies import PolicyConfig
from rlx.config.sections import LoraConfig, ModelConfig, OptimConfig
from rlx.errors import RunError, UserError
from rlx.models.causal_lm import CausalLM
from rlx.records import Batch
from tests.support.forests import random_samples
from tests.support.models import (
    EOS,
    FAMILIES,
    PLAIN_FAMILIES,
    TREE_FAMILIES,
    gradient,
    load_plain,
    marked_slow,
    relative_error,
)
from tests.support.policies import decay_groups, group, plain_backward, weighted_sum


def start(folder, device="cpu", model=None, optim=None, **settings):
    model = ModelConfig(name=folder, **{"dtype": "float32", **(model or {})})
    policy = build(PolicyConfig(**settings), model=model, optim=optim or OptimConfig(), seed=0, device=device)
    asyncio.run(policy.start())
    return policy


def assert_plain_gradient(policy, plain, samples):
    policy.model.module.zero_grad()
    found = asyncio.run(policy.accumulate(Batch(samples, 0.7), weighted_sum))
    expected = plain_backward(plain, samples, 0.7)
    torch.testing.assert_close(torch.from_numpy(np.concatenate(found.values)), expected, atol=1e-4, rtol=1e-4)
    assert relative_error(gradient(policy.model.module).cpu(), gradient(plain)) < 1e-4


@pytest.mark.parametrize("family", marked_slow(FAMILIES, but=[*TREE_FAMILIES, *PLAIN_FAMILIES]))
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 22), marks=pytest.mark.matrix)], ids=["few", "many"])
def test_the_gradient_is_the_plain_one_whatever_the_budget(tiny, device, family, seeds, caplog):
    plain = load_plain(tiny(family))
    for budget in (1, 60, 100_000):
        policy = start(tiny(family), device, micro_batch_tokens=budget)
        for seed in seeds:
            assert_plain_gradient(policy, plain, random_samples(np.random.default_rng([seed, budget]), 10))
    assert ("takes the plain path" in caplog.text) == (family in PLAIN_FAMILIES)


@pytest.mark.parametrize(("family", "recompute"), [("llama", True), ("gemma2", False), ("gpt_oss", False)])
def test_so_it_is_for_forests_of_many_blocks(tiny, device, family, recompute):
    """On a GPU, heads of this width go through FlexAttention."""
    folder = tiny(family, head_dim=16, max_position_embeddings=2048)
    policy = start(folder, device, activation_checkpointing=recompute)
    for count in (2, 5):
        assert_plain_gradient(policy, load_plain(folder), random_samples(np.random.default_rng(0), count, branch=200))


def test_a_model_that_ignores_positions_is_found_out_by_its_logits(tiny, caplog):
    start(tiny("bart"))
    assert "logits are not those of a plain pass" in caplog.text


def test_a_faint_leak_between_sequences_is_found_out_in_bfloat16_too(tiny):
    module = load_plain(tiny()).bfloat16()
    module.model.norm.register_forward_hook(lambda _, __, hidden: hidden + 1e-3 * hidden.cumsum(1))
    assert "keep its sequences apart" in CausalLM(module, ModelConfig(tiny(), dtype="bfloat16")).no_forest_reason


def test_a_fault_of_the_gpu_is_not_taken_for_one_of_the_model(tiny, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")

    monkeypatch.setattr(CausalLM, "hidden", fail)
    with pytest.raises(RuntimeError, match="CUBLAS"):
        start(tiny())


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "bloom"])
def test_activation_checkpointing_runs_layers_again_and_keeps_the_gradient(tiny, device, family):
    policy, calls = start(tiny(family), device, activation_checkpointing=True, micro_batch_tokens=10_000), []
    mlp = next(module for name, module in policy.model.module.named_modules() if name.endswith("0.mlp"))
    mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    samples = random_samples(np.random.default_rng(0), 6)
    asyncio.run(policy.score(Batch(samples)))
    once = len(calls)
    assert_plain_gradient(policy, load_plain(tiny(family)), samples)
    assert len(calls) == 3 * once


@pytest.mark.parametrize(("share", "tokens"), [(True, 100 + 4 * 9), (False, 4 * 109)])
def test_a_shared_prompt_is_computed_once(tiny, share, tokens):
    samples = group([7] * 100, [[10 + sample] * 10 for sample in range(4)])
    policy, seen = start(tiny(), share_prefixes=share), []
    policy.model.module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    assert asyncio.run(policy.score(Batch(samples))).tokens_computed == sum(seen) == tokens
    assert_plain_gradient(policy, load_plain(tiny()), samples)


def test_an_eos_that_is_also_the_pad_token_is_trained_and_attended_to(tiny):
    folder = tiny(pad_token_id=EOS)
    samples = group([5, EOS, 6], [[7, EOS], [], [8, 9, 10]])
    policy = start(folder)
    assert [len(row) for row in asyncio.run(policy.score(Batch(samples))).values] == [2, 0, 3]
    assert_plain_gradient(policy, load_plain(folder), samples)


def train(policy, seeds):
    async def steps():
        for seed in seeds:
            await policy.accumulate(Batch(random_samples(np.random.default_rng(seed), 6)), weighted_sum)
            norm = await policy.step(1e-2)
        return norm

    return asyncio.run(steps())


def test_steps_are_clipped_adamw(tiny, device):
    policy = start(tiny(), device, optim=OptimConfig(eps=1e-4, weight_decay=0.1, beta2=0.9, max_grad_norm=0.5))
    plain = load_plain(tiny())
    optimizer = torch.optim.AdamW(decay_groups(plain), lr=1e-2, eps=1e-4, weight_decay=0.1, betas=(0.9, 0.9))
    for seed in range(3):
        plain_backward(plain, random_samples(np.random.default_rng(seed), 6))
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    assert train(policy, range(3)) == pytest.approx(float(norm), rel=1e-3)
    asyncio.run(policy.export(Path("exported")))
    exported = load_plain("exported")
    torch.testing.assert_close(exported.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("rank", [0, 2])
def test_saving_and_loading_change_nothing(tiny, steps_before, rank):
    unbroken, saved, loaded = (start(tiny(), model={"lora": LoraConfig(rank=rank)}) for _ in range(3))
    train(unbroken, range(steps_before + 2))
    if steps_before:
        train(saved, range(steps_before))
    asyncio.run(saved.save(Path("saved")))
    asyncio.run(loaded.load(Path("saved")))
    for policy in (saved, loaded):
        train(policy, range(steps_before, steps_before + 2))
        torch.testing.assert_close(policy.model.module.state_dict(), unbroken.model.module.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_lora_trains_adapters_alone_and_exports_them_merged_and_apart(tiny, family):
    import peft

    policy, base = start(tiny(family), model={"lora": LoraConfig(rank=2)}), load_plain(tiny(family))
    assert policy.model.takes_forests
    train(policy, range(2))
    asyncio.run(policy.export(Path("exported")))
    merged, samples = load_plain("exported"), random_samples(np.random.default_rng(9), 6)
    assert torch.equal(merged.get_input_embeddings().weight, base.get_input_embeddings().weight)

    found = torch.from_numpy(np.concatenate(asyncio.run(policy.score(Batch(samples))).values))
    assert (found - plain_backward(base, samples)).abs().mean() > 0.01
    for model in (merged, peft.PeftModel.from_pretrained(base, "exported/adapter", is_trainable=True).eval()):
        torch.testing.assert_close(found, plain_backward(model, samples), atol=1e-4, rtol=1e-4)


def test_an_unknown_lora_target_is_named(tiny):
    with pytest.raises(UserError, match="Did you mean v_proj"):
        start(tiny(), model={"lora": LoraConfig(rank=2, targets=["q_proj", "v_prj"])})


def test_bfloat16_computes_near_float32_and_keeps_float32_weights(tiny, device):
    policy, plain = start(tiny(), device, model={"dtype": "bfloat16"}), load_plain(tiny())
    samples = random_samples(np.random.default_rng(0), 10)
    asyncio.run(policy.accumulate(Batch(samples), weighted_sum))
    plain_backward(plain, samples)
    assert 1e-4 < relative_error(gradient(policy.model.module).cpu(), gradient(plain)) < 0.1
    assert policy.model.takes_forests
    assert policy.model.module.dtype == torch.float32


def test_a_gradient_that_is_not_finite_is_never_applied(tiny):
    policy = start(tiny())
    samples = [replace(sample, advantages=sample.advantages * np.nan) for sample in group([5], [[6, 7]])]
    asyncio.run(policy.accumulate(Batch(samples), weighted_sum))
    with pytest.raises(RunError, match="gradient norm is nan"):
        asyncio.run(policy.step(1.0))
    torch.testing.assert_close(policy.model.module.state_dict(), load_plain(tiny()).state_dict())
