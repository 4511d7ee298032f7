"""Replay, balancing, freezing and precision of routers under policy=megatron, against plain computations and fsdp."""

# ruff: noqa: F811 (the imported fixtures are arguments)

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from rlx.config.sections import OptimConfig
from rlx.errors import UserError
from rlx.records import Batch
from tests.policy.test_conformance import start  # noqa: F401
from tests.policy.test_routers import COEF, EVERYTHING, LAST_GRADIENT, RATE, assert_plain_figures, forced_samples, moved
from tests.policy.test_weights import sent_by
from tests.support.models import gradient, load_plain, relative_error
from tests.support.policies import TooLargeLoss, first_moment, group, weighted_sum
from tests.support.routers import biases, plain_routers, plain_step, save_mixture

pytestmark = pytest.mark.xdist_group("ranks")

WHOLE_LAYERS = {"activation_checkpointing": True}
EXPERTS_ONLY = {"backend_args": {"megatron": {"recompute_granularity": "selective", "recompute_modules": ["moe"]}}}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return functools.cache(lambda family: save_mixture(tmp_path_factory.mktemp(family), family))


def matrix(*case):
    return pytest.param(*case, marks=pytest.mark.matrix)


def on_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("device", "family", "layout", "recomputation"),
    [
        pytest.param("cpu", "glm4_moe", "pp2", WHOLE_LAYERS, marks=pytest.mark.system),
        *(matrix("cpu", "glm4_moe", layout, WHOLE_LAYERS) for layout in ("one", "dp2", "tp2", "cp2", "ep2")),
        *(matrix("cpu", "glm4_moe", layout, {}) for layout in ("tp2", "pp2", "short-first")),
        *(matrix("cpu", family, "pp2", EXPERTS_ONLY) for family in ("glm4_moe", "qwen3_moe")),
        *(matrix("cpu", family, "ep2", {}) for family in ("mixtral", "deepseek_v3", "qwen3_5_moe_text")),
        *(matrix("cpu", family, "tp2", WHOLE_LAYERS) for family in ("deepseek_v3", "qwen3_5_moe_text")),
        *(matrix("cpu", "deepseek_v3", layout, WHOLE_LAYERS) for layout in ("cp2-sp2", "tp2-ep2", "cp2-ep2-pp2")),
        on_gpu("cuda", "glm4_moe", "one", WHOLE_LAYERS),
        on_gpu("cuda", "glm4_moe", "pp2", WHOLE_LAYERS),
    ],
)
def test_with_routes_forced_apart_the_gradient_and_the_bias_are_the_plain_ones(
    start, mixture, device, family, layout, recomputation
):
    """There are several micro-batches, so that a pipeline begins a later pass before it recomputes an earlier one."""
    plain, samples = load_plain(mixture(family)), forced_samples(count=5)
    expected, before = plain_step(plain, family, samples, COEF), list(biases(plain).values())
    assert expected.mismatch > 0.8
    settings = {**EVERYTHING, **recomputation, "micro_batch_tokens": 20, "router_bias_rate": RATE if before else 0.0}
    world, policy = start("megatron", layout, mixture(family), device, optim=LAST_GRADIENT, **settings)
    scored = world.run(policy.score(Batch(samples, 0.7)))
    torch.testing.assert_close(torch.from_numpy(np.concatenate(scored.values)), expected.logprobs, atol=1e-4, rtol=1e-4)
    assert_plain_figures(world.step(policy, samples)[0], expected)
    world.save(policy, "checkpoint")
    error = relative_error(first_moment(Path("checkpoint"), plain), gradient(plain))
    print(f"{family} {layout}: relative error {error:.1e}")
    assert error < 1e-4
    if before:
        [to_engine] = world.run(sent_by(policy))
        for found in (world.ask_first_rank("weights", policy.model_id), to_engine, world.exported(policy, "model")):
            moved_biases = [torch.as_tensor(found[name]) for name in biases(plain)]
            torch.testing.assert_close(moved_biases, moved(before, expected.counts))


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["ep2", "pp2"])
def test_a_lone_sample_with_conflicting_routes_gives_the_figures_of_fsdp(start, mixture, layout):
    """Under expert parallelism, the second rank has only a filler."""
    [sample, *_] = (sample for sample in forced_samples(count=20) if len(sample.sequences) > 1)
    for sequence in sample.sequences:
        sequence.token_ids[0] = 5
    found = []
    for backend, ranks in (("fsdp", "one"), ("megatron", layout)):
        world, policy = start(backend, ranks, mixture("glm4_moe"), **EVERYTHING)
        for number, sequence in enumerate(sample.sequences):
            sequence.routed_experts[0] = [[0, 1], [2, 3 + number]]
        scores, norm = world.step(policy, [sample])
        found.append(scores.router_stats.metrics() | {"norm": norm})
    assert found[0]["train/router_conflicts"] > 0
    assert found[1] == pytest.approx(found[0], rel=1e-4)


@pytest.mark.matrix
def test_a_batch_that_is_retried_counts_once_for_the_bias(start, mixture):
    plain, first, second = load_plain(mixture("glm4_moe")), group([4] * 40, [[4] * 20]), forced_samples(count=10)
    world, policy = start("megatron", "one", mixture("glm4_moe"), router_bias_rate=RATE, router_replay=True)
    world.run(policy.accumulate(Batch(first, 0.7), weighted_sum))
    world.run(policy.accumulate(Batch(second, 0.7), TooLargeLoss(sequences=4)))
    world.run(policy.step(0.0))
    sent, counts = (
        world.ask_first_rank("weights", policy.model_id),
        plain_step(plain, "glm4_moe", first + second).counts,
    )
    torch.testing.assert_close(
        [torch.tensor(sent[name]) for name in biases(plain)], moved(biases(plain).values(), counts)
    )


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["tp2", "ep2", "pp2"])
def test_a_frozen_router_stays_and_the_rest_has_the_plain_gradient(start, mixture, layout):
    plain, samples = load_plain(mixture("glm4_moe")), forced_samples()
    for router in plain_routers(plain):
        router.requires_grad_(False)
    plain_step(plain, "glm4_moe", samples, COEF)
    world, policy = start("megatron", layout, mixture("glm4_moe"), freeze_router=True, **EVERYTHING)
    assert world.step(policy, samples, lr=0.1)[1] == pytest.approx(float(gradient(plain).norm()), rel=1e-4)
    before, after = plain.state_dict(), world.exported(policy, "model")
    assert {name for name in before if torch.equal(before[name], after[name])} == {n for n in before if ".gate." in n}


@pytest.mark.matrix
def test_routers_and_biases_move_unrounded_between_backends_whether_frozen_or_not(start, mixture):
    before = load_plain(mixture("glm4_moe")).state_dict()
    stops = [("megatron", "pp2", True), ("fsdp", "one", False), ("megatron", "ep2", True), ("megatron", "tp2", False)]
    for number, (backend, layout, frozen) in enumerate([*stops, ("fsdp", "dp2", True), ("megatron", "one", False)]):
        settings = {"model": {"dtype": "bfloat16"}, "router_bias_rate": RATE, "freeze_router": frozen}
        world, policy = start(backend, layout, mixture("glm4_moe"), **settings)
        if number:
            world.run(policy.load(Path(f"step_{number}").absolute()))
        torch.testing.assert_close(world.exported(policy, f"loaded{number}"), before, atol=0, rtol=0)
        world.step(policy, forced_samples(number), lr=0.01)
        world.run(policy.offload())
        world.save(policy, f"step_{number + 1}")
        after = world.exported(policy, f"trained{number}")
        unchanged = {name for name in before if torch.equal(before[name], after[name])}
        assert unchanged == {name for name in before if frozen and name.endswith(".gate.weight")}
        before = after


@pytest.mark.parametrize(("device", "layout"), [matrix("cpu", "ep2"), matrix("cpu", "pp2"), on_gpu("cuda", "one")])
def test_a_router_that_a_resume_unfreezes_steps_as_under_fsdp(start, mixture, device, layout):
    """The last resume is from a checkpoint in which the routers have taken fewer steps than the rest."""
    found, optim = {}, OptimConfig(eps=1e-3)
    for backend, ranks in (("fsdp", "one"), ("megatron", layout)):
        for number, (frozen, steps) in enumerate([(True, 3), (False, 1), (False, 1)]):
            world, policy = start(backend, ranks, mixture("glm4_moe"), device, freeze_router=frozen, optim=optim)
            if number:
                world.run(policy.load(Path(f"{backend}_{number - 1}").absolute()))
            for _ in range(steps):
                world.step(policy, forced_samples(number), lr=0.0 if frozen else 1e-2)
            world.save(policy, f"{backend}_{number}")
        found[backend] = world.exported(policy, backend)
    torch.testing.assert_close(found["megatron"], found["fsdp"], atol=5e-5, rtol=0)


@pytest.mark.matrix
def test_near_ties_are_told_apart_also_in_a_run_from_before_the_key(start, mixture):
    """The experts' rows differ only in one small weight, which a logit in bfloat16 cannot show."""
    plain, samples = load_plain(mixture("qwen3_moe")), group(range(4, 44), [range(4, 44)])
    for router in plain_routers(plain):
        router.weight.data[:] = router.weight.data[0].clone()
        router.weight.data[:, 0] = 1e-4 * torch.tensor([3, 0, 7, 2, 4, 1, 6, 5])
    plain.save_pretrained(folder := str(Path("tied").absolute()))
    world, policy = start("megatron", "one", folder, model={"dtype": "bfloat16", "router_dtype": "model"})
    counts = world.step(policy, samples)[0].router_stats.counts
    assert not counts[:, [0, 3, 4, 7]].any()  # a token goes to the two highest, or to the two lowest


@pytest.mark.matrix
def test_an_option_of_megatrons_own_routers_takes_effect(start, mixture):
    norms = []
    for options in ({}, {"moe_z_loss_coeff": 1e-9}, {"moe_z_loss_coeff": 10.0}):
        world, policy = start("megatron", "one", mixture("qwen3_moe"), backend_args={"megatron": options})
        norms.append(world.step(policy, forced_samples())[1])
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
    assert norms[2] > 1.5 * norms[0]


@pytest.mark.matrix
def test_a_dense_model_is_refused_a_key_for_routers_at_the_start(start, tiny):
    with pytest.raises(UserError, match="router_replay is for a mixture of experts"):
        start("megatron", "one", tiny(), router_replay=True)
