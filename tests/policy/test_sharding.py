"""However the ranks divide the work, the gradient is that of a plain computation."""

from pathlib import Path

import numpy as np
import pytest
import torch

from rlx.config.sections import LoraConfig, OptimConfig
from rlx.errors import UserError
from rlx.records import Batch
from tests.support.forests import random_samples
from tests.support.models import FAMILIES, TREE_FAMILIES, load_plain, relative_error
from tests.support.policies import World, group, plain_backward, weighted_sum

pytestmark = pytest.mark.xdist_group("ranks")

TP, CP = {"tensor_parallel": 2}, {"context_parallel": 2}
LAYOUTS = {
    "dp2": (2, {}),
    "tp2": (2, TP),
    "cp2": (2, CP),
    "sp2": (2, TP | {"sequence_parallel": True}),
    "copies2": (2, {"shard_size": 1}),
    "offload": (2, {"cpu_offload": True}),
    "recompute": (2, TP | {"sequence_parallel": True, "activation_checkpointing": True}),
    "dp2-tp2": (4, TP),
    "dp2-cp2": (4, CP),
    "cp4": (4, {"context_parallel": 4}),
    "cp2-sp2": (4, TP | CP | {"sequence_parallel": True}),
    "hsdp": (4, {"shard_size": 2}),
}
NO_PLAN = ("gpt2", "gpt_oss")  # transformers has none for tensor parallelism


def matrix(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


@pytest.fixture(scope="module")
def worlds():
    started = {}

    def world(size, device="cpu"):
        if device == "cuda" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        if (size, device) not in started:
            started[size, device] = World(size, device)
        return started[size, device]

    yield world
    for world in started.values():
        world.close()


def step(world, policy, samples, lr=0.0):
    scores = world.run(policy.accumulate(Batch(samples, 0.7), weighted_sum))
    return scores, world.run(policy.step(lr))


def flat(gradients, like):
    return torch.cat([gradients.get(name, 0 * tensor).flatten() for name, tensor in like.items()])


def gradient_error(world, policy, plain, samples):
    scores, found = step(world, policy, samples)
    expected = plain_backward(plain, samples, 0.7)
    torch.testing.assert_close(torch.from_numpy(np.concatenate(scores.values)), expected, atol=1e-4, rtol=1e-4)
    gradients = {name: 0 * p if p.grad is None else p.grad for name, p in plain.named_parameters()}
    assert found["norm"] == pytest.approx(float(flat(gradients, gradients).norm()), rel=1e-4)
    return relative_error(flat(found["gradients"], gradients), flat(gradients, gradients))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_plain_gradient_with_tied_embeddings(worlds, tiny, device, layout):
    size, settings = LAYOUTS[layout]
    world, plain = worlds(size, device), load_plain(tiny())
    policy = world.policy(tiny(), micro_batch_tokens=60, **settings)
    lone = group([5, 6, 7], [[8, 9]])  # leaves ranks with nothing to do
    batches = [random_samples(np.random.default_rng(seed), 10) for seed in range(2)] + [lone]
    errors = [gradient_error(world, policy, plain, samples) for samples in batches]
    print(f"{layout}: relative error {max(errors):.1e}")
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (family, layout) if (family, layout) in (("qwen3_moe", "tp2"), ("bloom", "dp2")) else matrix(family, layout)
        for family in FAMILIES
        for layout in ("dp2", "tp2", "cp2", "sp2", "dp2-tp2")
        if layout == "dp2" or (family in TREE_FAMILIES and (layout == "cp2" or family not in NO_PLAN))
    ],
)
def test_each_family_gives_the_plain_gradient(worlds, tiny, family, layout):
    size, settings = LAYOUTS[layout]
    world, samples = worlds(size), random_samples(np.random.default_rng(3), 9)
    policy = world.policy(tiny(family), micro_batch_tokens=80, **settings)
    assert gradient_error(world, policy, load_plain(tiny(family)), samples) < 1e-4


def test_weights_are_sharded_and_a_group_stays_on_one_rank(worlds, tiny):
    world, answers = worlds(2), [[10 + sample] * 10 for sample in range(4)]
    scores, found = step(world, world.policy(tiny()), group([7] * 100, answers) + group([8] * 100, answers))
    assert scores.tokens_computed == 2 * (100 + 4 * 9)
    assert found["share"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("layout", ["dp2", "tp2"])
def test_bfloat16_computes_near_float32(worlds, tiny, layout):
    world, plain, samples = worlds(2), load_plain(tiny()), random_samples(np.random.default_rng(0), 10)
    _, found = step(world, world.policy(tiny(), model={"dtype": "bfloat16"}, **LAYOUTS[layout][1]), samples)
    plain_backward(plain, samples, 0.7)
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    assert {tensor.dtype for tensor in found["gradients"].values()} == {torch.float32}
    assert 1e-4 < relative_error(flat(found["gradients"], expected), flat(expected, expected)) < 0.1


@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
@pytest.mark.parametrize("layout", ["dp2", "tp2", matrix("dp2-tp2"), matrix("hsdp"), matrix("offload")])
def test_a_checkpoint_moves_between_layouts_and_back(worlds, tiny, layout, rank):
    settings = {"model": {"lora": LoraConfig(rank=rank)}, "optim": OptimConfig(eps=1e-4)}
    one, many = worlds(1), worlds(LAYOUTS[layout][0])
    batches = [random_samples(np.random.default_rng(seed), 6) for seed in range(4)]
    unbroken = one.policy(tiny(), **settings)
    for samples in batches:
        step(one, unbroken, samples, lr=1e-2)
    one.run(unbroken.export(Path("unbroken").absolute()))

    for number, (world, samples) in enumerate(zip([many, one, many, many], batches, strict=True)):
        policy = world.policy(tiny(), **settings, **(LAYOUTS[layout][1] if world is many else {}))
        if number:
            world.run(policy.load(Path(f"step_{number}").absolute()))
        step(world, policy, samples, lr=1e-2)
        world.run(policy.save(Path(f"step_{number + 1}").absolute()))
        if number < 3:
            step(world, policy, samples, lr=1.0)  # while it is being written
        world.run(policy.saved())
    many.run(policy.export(Path("moved").absolute()))
    torch.testing.assert_close(load_plain("moved").state_dict(), load_plain("unbroken").state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "overrides", "settings", "message"),
    [
        ("gpt2", {}, TP, "transformers has no plan"),
        ("llama", {"num_key_value_heads": 1}, TP, "does not divide the model's 1 key-value heads"),
        ("bloom", {}, CP, "cannot split BloomForCausalLM"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(worlds, tiny, family, overrides, settings, message):
    with pytest.raises(UserError, match=message):
        worlds(2).policy(tiny(family, **overrides), **settings)
