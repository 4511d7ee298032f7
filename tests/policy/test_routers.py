"""Replay, balancing, freezing and precision of routers under policy=fsdp, against plain computations."""

import asyncio
import functools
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
from rlx.models.forest import grow_forest
from rlx.policy.lora import add_adapters
from rlx.records import Batch
from rlx.routes import is_reported, missing_routes, route_dtype
from tests.support.forests import random_samples
from tests.support.models import gradient, load_plain, relative_error
from tests.support.policies import World, first_moment, group, weighted_sum
from tests.support.routers import (
    EXPERTS,
    MISSING,
    MIXTURES,
    biases,
    plain_routers,
    plain_step,
    save_mixture,
    with_forced_routes,
)

COEF, RATE = 30.0, 0.01  # so large a coefficient that the balancing loss is a good part of the gradient
EVERYTHING = {"router_replay": True, "router_balance_coef": COEF}
LAST_GRADIENT = OptimConfig(beta1=0.0, max_grad_norm=None)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return functools.cache(lambda family: save_mixture(tmp_path_factory.mktemp(family), family))


def start(folder, device="cpu", model=None, **settings):
    model = ModelConfig(name=folder, **{"dtype": "float32", **(model or {})})
    policy = build(PolicyConfig(**settings), model=model, optim=OptimConfig(), seed=0, device=device)
    asyncio.run(policy.start())
    return policy


def forced_samples(seed=0, count=4):
    return with_forced_routes(random_samples(np.random.default_rng(seed), count, branch=12))


def accumulate(policy, samples):
    return asyncio.run(policy.accumulate(Batch(samples, 0.7), weighted_sum))


def assert_plain_figures(scores, expected):
    torch.testing.assert_close(torch.from_numpy(np.concatenate(scores.values)), expected.logprobs, atol=1e-4, rtol=1e-4)
    np.testing.assert_array_equal(scores.router_stats.counts, expected.counts)
    metrics = scores.router_stats.metrics()
    assert metrics["train/router_balance_loss"] == pytest.approx(expected.balance / 2, rel=1e-4)
    assert metrics["train/router_mismatch"] == pytest.approx(expected.mismatch)
    assert metrics["train/router_conflicts"] == 0
    assert metrics["train/expert_load_max"] == pytest.approx(np.mean([max(n) / n.mean() for n in expected.counts]))


def moved(before, counts):
    return [bias + RATE * torch.tensor(np.sign(n.mean() - n)).float() for bias, n in zip(before, counts, strict=True)]


@pytest.mark.parametrize(
    "family", [*list(MIXTURES)[:2], *(pytest.param(name, marks=pytest.mark.matrix) for name in list(MIXTURES)[2:])]
)
def test_with_routes_forced_apart_the_gradient_is_the_plain_one(mixture, device, family):
    plain, samples = load_plain(mixture(family)), forced_samples()
    expected = plain_step(plain, family, samples, COEF)
    assert expected.mismatch > 0.8
    for settings in ({"activation_checkpointing": True}, {"share_prefixes": False, "micro_batch_tokens": 20}):
        policy = start(mixture(family), device, **EVERYTHING, **settings)
        assert_plain_figures(accumulate(policy, samples), expected)
        assert relative_error(gradient(policy.model.module).cpu(), gradient(plain)) < 1e-4


def test_the_plain_path_replays_and_balances_too(mixture):
    plain, samples = load_plain(mixture("glm4_moe")), forced_samples()
    policy = start(mixture("glm4_moe"), **EVERYTHING, activation_checkpointing=True)
    policy.model.takes_forests = False
    policy.model.module.set_attn_implementation("eager")
    assert_plain_figures(accumulate(policy, samples), plain_step(plain, "glm4_moe", samples, COEF))
    assert relative_error(gradient(policy.model.module), gradient(plain)) < 1e-4


def test_without_replay_the_routes_are_not_read(mixture):
    plain, samples = load_plain(mixture("qwen3_moe")), random_samples(np.random.default_rng(0), 4)
    expected, policy = plain_step(plain, "qwen3_moe", samples), start(mixture("qwen3_moe"))
    stats = accumulate(policy, with_forced_routes(samples)).router_stats
    assert relative_error(gradient(policy.model.module), gradient(plain)) < 1e-4
    np.testing.assert_array_equal(stats.counts, expected.counts)
    assert stats.metrics().keys() == {"train/expert_load_max", "train/experts_unused"}


def test_a_shared_token_takes_the_first_reported_route_and_conflicts_are_counted(mixture):
    def with_first_rows(*rows):
        samples = with_forced_routes(group([5, 6], [[7, 8], [9, 10], [11, 12], [13, 14]]), missing=0)
        for sample, row in zip(samples, rows, strict=True):
            sample.sequences[0].routed_experts[0] = row
        return samples

    first, policy = [[0, 1], [2, 3]], start(mixture("qwen3_moe"), router_replay=True)
    scores = asyncio.run(policy.score(Batch(with_first_rows(MISSING, first, [[1, 0], [2, 3]], [[0, 1], [2, 4]]), 0.7)))
    expected = plain_step(load_plain(mixture("qwen3_moe")), "qwen3_moe", with_first_rows(*[first] * 4))
    torch.testing.assert_close(torch.from_numpy(np.concatenate(scores.values)), expected.logprobs, atol=1e-4, rtol=0)
    assert (scores.router_stats.conflicts, scores.router_stats.reported) == (1, 2 * (4 * 3 - 1))


def test_routes_that_do_not_fit_the_model_are_refused(mixture):
    policy, [sample] = start(mixture("qwen3_moe"), router_replay=True), group([5], [[6, 7]])
    for routes, message in [(np.zeros((3, 3, 2)), "has 2 layers"), (np.full((3, 2, 2), EXPERTS), "has 8 experts")]:
        sequence = replace(sample.sequences[0], routed_experts=routes.astype(np.uint8))
        with pytest.raises(RunError, match=message):
            accumulate(policy, [replace(sample, sequences=[sequence])])


@pytest.mark.parametrize(("experts", "per_token", "size"), [(256, 8, 1), (255, 1, 1), (256, 1, 2), (512, 10, 2)])
def test_the_highest_experts_are_not_taken_for_a_missing_row(experts, per_token, size):
    row = np.arange(experts)[::-1][:per_token].astype(route_dtype(experts, per_token))[None, None]
    assert row.itemsize == size
    assert is_reported(np.concatenate([row, missing_routes(1, row)])).tolist() == [True, False]


def test_the_bias_moves_by_the_load_of_the_passes_that_trained(mixture, device):
    plain, samples = load_plain(mixture("glm4_moe")), random_samples(np.random.default_rng(1), 4)
    others = group([4] * 40, [[4] * 40])  # which would change the signs
    policy = start(mixture("glm4_moe"), device, router_bias_rate=RATE, activation_checkpointing=True)
    accumulate(policy, others)
    asyncio.run(policy.discard_gradients())
    for _ in range(2):
        counts = plain_step(plain, "glm4_moe", samples).counts
        for bias, new in zip(biases(plain).values(), moved(biases(plain).values(), counts), strict=True):
            bias.copy_(new)
        accumulate(policy, samples[:2])
        asyncio.run(policy.score(Batch(others)))
        accumulate(policy, samples[2:])
        asyncio.run(policy.step(0.0))
        torch.testing.assert_close(biases(policy.model.module), biases(plain), check_device=False)


def test_a_frozen_router_stays_and_the_rest_has_the_plain_gradient(mixture):
    plain, samples = load_plain(mixture("gpt_oss")), random_samples(np.random.default_rng(0), 3)
    for router in plain_routers(plain):
        router.requires_grad_(False)
    plain_step(plain, "gpt_oss", samples)
    policy = start(mixture("gpt_oss"), freeze_router=True)
    accumulate(policy, samples)
    assert relative_error(gradient(policy.model.module), gradient(plain)) < 1e-4
    asyncio.run(policy.step(0.1))
    before, after = plain.state_dict(), policy.model.module.state_dict()
    assert {name for name in before if torch.equal(before[name], after[name])} == {n for n in before if "router" in n}


@pytest.mark.parametrize("targets", [["q_proj", "gate", "down_proj"], pytest.param([], marks=pytest.mark.matrix)])
def test_adapters_get_the_plain_gradient_under_replay(mixture, targets):
    """The plain model has adapters from peft too. Their second halves start at 0, so both get other values."""
    model, samples = {"lora": LoraConfig(rank=2, targets=targets)}, forced_samples()
    policy = start(mixture("qwen3_moe"), model=model, **EVERYTHING, activation_checkpointing=True)
    plain = load_plain(mixture("qwen3_moe"))
    add_adapters(plain, model["lora"])
    for name, parameter in policy.model.module.named_parameters():
        if "lora_" in name:
            plain.get_parameter(name).data.copy_(parameter.data.normal_(std=0.1))
    assert_plain_figures(accumulate(policy, samples), plain_step(plain, "qwen3_moe", samples, COEF))
    assert relative_error(gradient(policy.model.module), gradient(plain)) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("phimoe", {"router_replay": True}, "router_replay cannot work with PhimoeForCausalLM: its PhimoeTopKRouter"),
        ("qwen3_moe", {"router_bias_rate": RATE}, "the routers of Qwen3MoeForCausalLM do not keep"),
        ("qwen3_moe", {"freeze_router": True, "model": {"lora": LoraConfig(2, targets=["gate"])}}, "adapts the router"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(mixture, family, settings, message):
    with pytest.raises(UserError, match=message):
        start(mixture(family), **settings)


def test_a_model_whose_routers_cannot_be_followed_still_trains_and_says_so(mixture, caplog):
    scores = accumulate(start(mixture("phimoe"), freeze_router=True), forced_samples())
    assert scores.router_stats is None
    assert "PhimoeForCausalLM gets no metrics of load" in caplog.text


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["trainer", "engine"])
@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("glm4_moe", marks=pytest.mark.matrix)])
def test_a_router_computes_in_float32_from_the_weights_that_an_engine_has(mixture, device, family, weights):
    def error(router_dtype):
        config = ModelConfig(mixture(family), dtype="bfloat16", router_dtype=router_dtype)
        model = CausalLM(CausalLM.load(config, torch.device(device), weights), config)
        router, hidden = plain_routers(model.module)[0], torch.randn(50, 32, device=device).bfloat16()
        with model.precision():
            logits = router(hidden)[0]
        weight = router.weight.bfloat16() if router_dtype == "float32" else router.weight
        return relative_error(logits.double().detach(), hidden.double() @ weight.detach().double().T)

    assert error("float32") < 1e-6
    is_wide_anyway = (family, weights) == ("glm4_moe", torch.bfloat16)
    assert (error("model") > 1e-4) != is_wide_anyway


def test_recorded_routes_are_the_routers_own(mixture, device):
    config, token_ids = ModelConfig(mixture("glm4_moe"), dtype="float32"), torch.arange(4, 20).view(2, 8)
    model, chosen = CausalLM(CausalLM.load(config, torch.device(device), torch.float32), config), []
    plain = load_plain(mixture("glm4_moe"))
    for router in plain_routers(plain):
        router.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    plain(token_ids)
    model.require_routes("policy.router_replay")
    with model.routers.recording() as recorder:
        for row in token_ids:
            model.hidden(*model.inputs_of(grow_forest([row.numpy()])))
    assert recorder.routes().dtype == np.uint8
    np.testing.assert_array_equal(np.sort(recorder.routes()), torch.stack(chosen, 1).sort().values.numpy())


@pytest.fixture(scope="module")
def two_ranks():
    worlds = {}

    def on(device):
        if device not in worlds:
            worlds[device] = World(2, device)
        return worlds[device]

    yield on
    for world in worlds.values():
        world.close()


LAYOUTS = {
    "data": {"micro_batch_tokens": 20},
    "tensor": {"tensor_parallel": 2},
    "sequence": {"tensor_parallel": 2, "sequence_parallel": True},
    "context": {"context_parallel": 2},
}
_MORE = [("glm4_moe", "tensor"), *(("qwen3_moe", layout) for layout in LAYOUTS)]
_MORE += [(family, layout) for family in ("qwen3_5_moe_text", "nemotron_h") for layout in ("data", "context")]
_MORE += [("deepseek_v3", "data"), ("gpt_oss", "data"), ("granitemoe", "data"), ("lfm2_moe", "data")]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(pytest.param("glm4_moe", layout, marks=pytest.mark.system) for layout in ("data", "sequence", "context")),
        *(pytest.param(*case, marks=pytest.mark.matrix) for case in _MORE),
    ],
)
def test_two_ranks_give_the_plain_gradient_and_bias(two_ranks, device, mixture, family, layout):
    world, plain, samples = two_ranks(device), load_plain(mixture(family)), forced_samples(count=5)
    expected, before = plain_step(plain, family, samples, COEF), list(biases(plain).values())
    settings = {**EVERYTHING, **LAYOUTS[layout], "activation_checkpointing": True}
    policy = world.policy(mixture(family), optim=LAST_GRADIENT, router_bias_rate=RATE * bool(before), **settings)
    assert_plain_figures(world.step(policy, samples)[0], expected)
    world.save(policy, "checkpoint")
    assert relative_error(first_moment(Path("checkpoint"), plain), gradient(plain)) < 1e-4
    if before:
        sent = world.ask_first_rank("weights", policy.model_id)
        torch.testing.assert_close([torch.tensor(sent[name]) for name in biases(plain)], moved(before, expected.counts))


@pytest.mark.matrix
def test_two_ranks_in_bfloat16_choose_as_one_does_and_resume_a_frozen_router(two_ranks, device, mixture):
    world, folder, samples = two_ranks(device), mixture("glm4_moe"), group(range(4, 44), [range(4, 44)])
    settings = {"model": {"dtype": "bfloat16"}, "router_bias_rate": RATE, "freeze_router": True}
    alone, policy = start(folder, device, **settings), world.policy(folder, **settings)
    scores, _ = world.step(policy, samples, lr=0.01)
    # Only the first router has the same inputs in both, since a lone rank's experts round otherwise.
    np.testing.assert_array_equal(scores.router_stats.counts[0], accumulate(alone, samples).router_stats.counts[0])
    world.save(policy, "checkpoint")
    resumed = world.policy(folder)  # which trains its routers, and moves no bias
    world.run(resumed.load(Path("checkpoint").absolute()))
    exported, start_weights = world.exported(policy, "first"), load_plain(folder).state_dict()
    torch.testing.assert_close(world.exported(resumed, "second"), exported, rtol=0, atol=0)
    for name in start_weights:
        if ".gate." in name:
            assert torch.equal(exported[name], start_weights[name]) == name.endswith("weight")
