"""Experts in parallel, and Automodel's own decoders, give the results of a plain computation on one rank."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlx.config.sections import LoraConfig, OptimConfig
from rlx.errors import UserError
from rlx.records import Batch
from tests.policy.test_conformance import OBSERVED, gradient_error, load_classifier, plain_values_backward
from tests.support.checkpoints import COMMON, FAMILIES, load_stored
from tests.support.forests import random_samples
from tests.support.models import gradient, make_tokenizer, relative_error
from tests.support.policies import World, first_moment, group, plain_backward
from tests.support.routers import biases, plain_routers, plain_step, save_mixture, with_forced_routes
from tests.support.runs import metrics
from tests.support.sources import multimodal, tensors_of

pytestmark = [pytest.mark.matrix, pytest.mark.xdist_group("experts")]

EP = {"expert_parallel": 2}
LAYOUTS = {
    "one": (1, {}),
    "dp2": (2, {}),
    "tp2": (2, {"tensor_parallel": 2}),
    "ep2": (2, EP),
    "recompute": (2, EP | {"activation_checkpointing": True}),
    "offload": (2, EP | {"cpu_offload": True}),
    "ep2-cp2": (2, EP | {"context_parallel": 2}),
    "grouped": (2, EP | {"backend_args": {"automodel": {"backend": {"experts": "torch_mm"}}}}),  # a GPU's default
    "deepep": (2, EP | {"backend_args": {"automodel": {"backend": {"experts": "torch_mm", "dispatcher": "deepep"}}}}),
    "dp3": (3, {}),
    "ep4": (4, {"expert_parallel": 4}),
    "sharded": (4, EP | {"activation_checkpointing": True}),
    "copied": (4, EP | {"shard_size": 2}),
}
_DELTA = {
    "num_hidden_layers": 2,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_SHARED = FAMILIES["qwen3_moe"] | {"shared_expert_intermediate_size": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 100.0}
SIZES = FAMILIES | {
    "deepseek_v3": FAMILIES["deepseek_v3"] | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": FAMILIES["deepseek_v3"],
    "gpt_oss": FAMILIES["gpt_oss"] | {"sliding_window": 6},
    "granitemoe": {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_hidden_layers": 2, "head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 48},
    "minimax_m2": FAMILIES["minimax_m2"] | {"use_qk_norm": True},
    "mixtral": FAMILIES["minimax_m2"],
    "nemotron_h": FAMILIES["nemotron_h"] | {"moe_latent_size": 16},
    "qwen3_5_moe_text": _DELTA | _SHARED,
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _SHARED,
}
WITH_DECODERS = "qwen3_moe glm4_moe glm4_moe_lite deepseek_v3 gpt_oss minimax_m2"
HYBRIDS = "qwen3_5_moe_text qwen3_next nemotron_h"


def save(folder, family, change=None, **overrides):
    """Biases and norms are random too, so that none can be left out or swapped unseen."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | SIZES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-4, 0)  # a long memory
        elif tensor.ndim == 1 or name.endswith(("_bias", "gate.weight", "router.weight")):
            tensor.add_(0.15 * torch.randn_like(tensor))
        if change:
            change(name, tensor)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(Path(folder).absolute())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return cache(lambda family: save(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def start(worlds):
    def policy(backend, layout, folder, **settings):
        ranks, keys = LAYOUTS[layout]
        if (backend, ranks) not in worlds:
            worlds[backend, ranks] = World(ranks)
        return worlds[backend, ranks], worlds[backend, ranks].policy(folder, backend, **settings, **keys)

    yield policy
    for key in [key for key, world in worlds.items() if world.policies * key[1] > 20]:  # their threads add up
        worlds.pop(key).close()


def cases(backend, families, layouts):
    return [(backend, family, layout) for layout in layouts.split() for family in families.split()]


def has_automodels_decoder(world, policy):
    return any(name.startswith("nemo_automodel.") for name in world.ask_first_rank("layer_classes", policy.model_id))


def assert_plain_gradient(world, policy, folder):
    batches = [random_samples(np.random.default_rng(0), 10), group([5, 6, 7], [[8, 9]])]  # the last leaves ranks idle
    errors = [
        gradient_error(world, policy, load_stored(folder), samples, f"saved{number}")
        for number, samples in enumerate(batches)
    ]
    print(f"relative error {max(errors):.1e}")
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        *cases("fsdp", f"{WITH_DECODERS} {HYBRIDS} mixtral granitemoe ernie4_5_moe", "ep2"),
        *cases("fsdp", "gpt_oss nemotron_h", "recompute offload ep2-cp2"),
        *cases("fsdp", "qwen3_moe gpt_oss", "ep4 sharded copied"),
        *cases("automodel", f"{WITH_DECODERS} {HYBRIDS}", "ep2"),
        *cases("automodel", "gpt_oss nemotron_h", "recompute offload ep2-cp2 grouped"),
        *cases("automodel", "glm4_moe qwen3_5_text", "dp2"),
        *cases("automodel", "qwen3_5_moe_text", "one"),
        *cases("automodel", "qwen3_moe gpt_oss", "sharded copied"),
    ],
)
def test_the_gradient_is_the_plain_one_and_the_export_is_the_checkpoint(start, stored, backend, family, layout):
    world, policy = start(backend, layout, stored(family), **OBSERVED)
    assert has_automodels_decoder(world, policy) == (backend == "automodel")
    assert_plain_gradient(world, policy, stored(family))
    samples = group([7] * 20, [[10 + n] * 5 for n in range(4)]) + group([8] * 20, [[10 + n] * 5 for n in range(4)])
    assert world.run(policy.score(Batch(samples))).tokens_computed < 8 * 24  # prefixes are shared
    world.run(policy.export(Path("exported").absolute()))
    expected = load_file(Path(stored(family), "model.safetensors"))
    torch.testing.assert_close(load_file("exported/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["fsdp", "automodel"])
@pytest.mark.parametrize("layout", ["ep2", "sharded"])
def test_a_rank_computes_with_its_own_experts_alone_and_may_get_no_tokens(start, backend, layout):
    def shun_the_second_half(name, tensor):
        if name.endswith("router.bias"):
            tensor[2:] = -100

    folder = save("model", "gpt_oss", shun_the_second_half)
    world, policy = start(backend, layout, folder, **OBSERVED)
    assert_plain_gradient(world, policy, folder)
    batch = Batch(random_samples(np.random.default_rng(0), 10))
    assert world.ask_first_rank("experts_gathered", policy.model_id, batch) == {2}


@pytest.mark.parametrize(
    ("backend", "family"), [("fsdp", "qwen3_moe"), ("automodel", "qwen3_moe"), ("automodel", "mixtral")]
)
def test_a_mixture_loads_where_a_ranks_share_has_no_expert(start, stored, backend, family):
    """Four experts, each stored apart, are cut into shares of 2, 2 and 0."""
    world, policy = start(backend, "dp3", stored(family), **OBSERVED)
    assert_plain_gradient(world, policy, stored(family))
    torch.testing.assert_close(
        world.exported(policy, "exported"), load_stored(stored(family)).state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_automodels_ranks_sum_one_row_for_each_token(start, stored, family):
    world, policy = start("automodel", "ep2", stored(family), **OBSERVED)
    shapes = world.ask_first_rank("shapes_summed", policy.model_id, Batch(random_samples(np.random.default_rng(0), 10)))
    assert {shape[1:] for shape in shapes if len(shape) > 1} == {(COMMON["hidden_size"],)}


@pytest.mark.parametrize(("backend", "family", "layout"), cases("fsdp", "gpt_oss qwen3_moe", "recompute sharded"))
def test_adapters_train_as_on_one_rank(start, stored, backend, family, layout):
    lora = LoraConfig(rank=2, targets=["q_proj", "gate_up_proj", "down_proj"])
    exported = {}
    for name in ("one", layout):
        world, policy = start(backend, name, stored(family), model={"lora": lora}, optim=OptimConfig(eps=1e-3))
        for seed in range(2):
            world.step(policy, random_samples(np.random.default_rng(seed), 6), lr=1e-2)
        exported[name] = world.exported(policy, name)
    torch.testing.assert_close(exported[layout], exported["one"], atol=2e-5, rtol=0)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert (exported[layout][name] - load_stored(stored(family)).state_dict()[name]).abs().amax((1, 2)).min() > 1e-3


@pytest.mark.parametrize(
    ("family", "optimizer", "route"),
    [
        ("qwen3_moe", "AdamW", "automodel:tp2 automodel:ep2 fsdp:sharded fsdp:one automodel:sharded fsdp:ep2"),
        ("nemotron_h", "AdamW", "fsdp:dp2 automodel:ep2 fsdp:copied automodel:one"),
        ("qwen3_5_moe_text", "AdamW", "automodel:ep2 fsdp:ep2 automodel:dp2"),
        *(("glm4_moe", name, "fsdp:sharded automodel:ep2 fsdp:ep2") for name in ("Adafactor", "Muon", "Adam")),
    ],
)
def test_a_checkpoint_moves_between_layouts_and_backends(start, stored, family, optimizer, route):
    """Under tensor parallelism, Automodel runs transformers' class."""
    eps = None if optimizer in ("Adafactor", "Muon") else 1e-3
    optim = OptimConfig(_target_=f"torch.optim.{optimizer}", eps=eps, weight_decay=0.1)
    lr, tolerance = (1e-3, 2e-4) if optimizer == "Muon" else (1e-2, 2e-5)  # Muon iterates in bfloat16
    one, unbroken = start("fsdp", "one", stored(family), optim=optim)
    for number, stop in enumerate(route.split()):
        samples = random_samples(np.random.default_rng(number), 6)
        _, norm = one.step(unbroken, samples, lr)
        world, policy = start(*stop.split(":"), stored(family), optim=optim)
        if number:
            world.run(policy.load(Path(f"step_{number}").absolute()))
        assert world.step(policy, samples, lr)[1] == pytest.approx(norm, rel=50 * tolerance)
        assert world.run(policy.offload())
        found = world.exported(policy, f"moved{number}")
        torch.testing.assert_close(found, one.exported(unbroken, f"unbroken{number}"), atol=tolerance, rtol=0)
        world.save(policy, f"step_{number + 1}")


@pytest.mark.parametrize("backend", ["fsdp", "automodel"])
def test_a_critic_divides_its_experts_and_a_dense_model_runs_beside_it(start, stored, backend):
    torch.manual_seed(0)
    load_classifier(stored("qwen3_moe")).save_pretrained(folder := str(Path("classifier").absolute()))
    plain, samples = load_classifier(folder), random_samples(np.random.default_rng(0), 10)
    world, critic = start(backend, "ep2", folder, kind="scalar", **OBSERVED)
    assert has_automodels_decoder(world, critic) == (backend == "automodel")
    world.step(critic, samples)
    world.save(critic, "saved")
    plain_values_backward(plain, samples)
    assert relative_error(first_moment("saved", plain), gradient(plain)) < 1e-4

    _, teacher = start(backend, "ep2", stored("llama"), frozen=True)
    found = torch.from_numpy(np.concatenate(world.run(teacher.score(Batch(samples))).values))
    torch.testing.assert_close(found, plain_backward(load_stored(stored("llama")), samples), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [*cases("fsdp", "nemotron_h", "ep2"), *cases("automodel", f"{WITH_DECODERS} {HYBRIDS}", "grouped")],
)
def test_bfloat16_computes_near_float32(start, backend, family, layout):
    """Each token takes all four experts, so rounding changes no route."""
    folder = save("model", family, num_experts_per_tok=4, initializer_range=0.05)
    world, policy = start(backend, layout, folder, model={"dtype": "bfloat16"}, **OBSERVED)
    assert has_automodels_decoder(world, policy) == (backend == "automodel")
    samples = random_samples(np.random.default_rng(0), 10)
    assert 1e-4 < gradient_error(world, policy, load_stored(folder), samples, "saved", 0.1) < 0.05


@pytest.mark.parametrize(
    "overrides",
    [{"rope_parameters": _YARN}, {"use_sliding_window": True, "sliding_window": 20}],
    ids=["yarn", "window"],
)
def test_automodels_decoder_heeds_what_shows_only_in_long_sequences(start, overrides):
    folder = save("model", "qwen3_moe", **overrides)
    world, policy = start("automodel", "ep2", folder, optim=OBSERVED["optim"])
    samples = group([5 + n % 30 for n in range(200)], [[8, 9, 10], [11, 12]])
    assert gradient_error(world, policy, load_stored(folder), samples, "saved") < 1e-4


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("qwen3_moe", {"hidden_act": "relu"}, "logits are not those of a plain pass"),
        ("qwen3_next", {"attention_bias": True}, "has no bias"),
        ("mixtral", {}, "rlx runs it only for"),
    ],
)
def test_a_decoder_that_is_another_model_gives_way_to_transformers_class(start, family, overrides, reason):
    folder = save("model", family, **overrides)
    world, policy = start("automodel", "dp2", folder, **OBSERVED)
    assert not has_automodels_decoder(world, policy)
    assert_plain_gradient(world, policy, folder)
    with pytest.raises(UserError, match=f"policy.expert_parallel needs Automodel's own decoder.*{reason}"):
        start("automodel", "ep2", folder)


def test_automodel_dispatches_through_deep_ep_for_models_of_several_sizes(start, stored):
    world, _ = start("automodel", "dp2", stored("llama"), frozen=True)
    world.ask_first_rank("use_double_for_deep_ep")
    samples = random_samples(np.random.default_rng(0), 10)
    try:
        for family, experts in (("gpt_oss", {}), ("qwen3_moe", {"num_experts": 6})):
            per_token = experts.get("num_experts", 4)  # all, so that rounding changes no route
            folder = save(family, family, num_experts_per_tok=per_token, initializer_range=0.05, **experts)
            settings = {"model": {"dtype": "bfloat16"}, "activation_checkpointing": True}
            _, policy = start("automodel", "deepep", folder, **settings, **OBSERVED)
            assert gradient_error(world, policy, load_stored(folder), samples, f"saved-{family}", 0.1) < 0.05
    finally:
        groups = world.ask_first_rank("groups_with_deep_ep_buffers")
    assert groups == 1


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        *cases("fsdp", "glm4_moe", "recompute ep2-cp2"),
        *cases("automodel", "qwen3_moe glm4_moe gpt_oss qwen3_5_moe_text nemotron_h", "recompute"),
        *cases("automodel", "deepseek_v3", "ep2-cp2"),
        *cases("automodel", "mixtral", "dp2"),
        *cases("automodel", "qwen3_moe", "tp2"),
    ],
)
def test_routes_are_replayed_and_balanced_and_routers_frozen(start, backend, family, layout):
    plain = load_stored(folder := str(Path(save_mixture("model", family)).absolute()))
    before = {name: bias.clone() for name, bias in biases(plain).items() if "correction" in name}
    samples = with_forced_routes(random_samples(np.random.default_rng(0), 6, branch=12))
    expected = plain_step(plain, family, samples, balance_coef=30.0)
    keys = {"router_replay": True, "router_balance_coef": 30.0, "router_bias_rate": 0.01 if before else 0.0}
    world, policy = start(backend, layout, folder, **keys, **OBSERVED)
    scores, _ = world.step(policy, samples)
    world.save(policy, "saved")
    assert relative_error(first_moment("saved", plain), gradient(plain)) < 1e-4
    np.testing.assert_array_equal(scores.router_stats.counts, expected.counts)
    exported = world.exported(policy, "exported")
    for (name, bias), counts in zip(before.items(), expected.counts, strict=False):
        torch.testing.assert_close(exported[name], bias + 0.01 * torch.tensor(np.sign(counts.mean() - counts)).float())

    _, frozen = start(backend, layout, folder, freeze_router=True, optim=OptimConfig(weight_decay=0.1))
    world.step(frozen, samples, lr=1e-2)
    trained, routers = world.exported(frozen, "trained"), {id(router.weight) for router in plain_routers(plain)}
    for name, parameter in plain.named_parameters():
        assert parameter.ndim == 1 or torch.equal(trained[name], parameter) == (id(parameter) in routers), name


def test_a_whole_run_takes_one_ranks_first_step_and_resumes_under_the_other_backend(rlx, small, tiny):
    common = ["+recipe=quickstart", *small, f"model.name={tiny('qwen3_5_moe_text')}", "data.validation=null"]
    common += ["algorithm.kl_coef=0.1", "policy.router_replay=true", "checkpoint.every=2"]
    divided = [*common, "policy.expert_parallel=2", "run.dir=divided"]
    rlx(*common, "run.steps=1", "run.dir=alone")
    plan = rlx(*divided, "policy=automodel", "run.steps=2")
    assert "divided over 2 ranks, which keep 2" in plan
    assert "Automodel's own, if it passes" in plan
    assert "from step 2" in rlx(*divided, "policy=fsdp", "run.steps=4")
    assert metrics("divided")[0]["train/grad_norm"] == pytest.approx(metrics("alone")[0]["train/grad_norm"], rel=1e-4)
    assert [row["train/logprob_error"] < 1e-5 for row in metrics("divided")] == [True] * 4


def test_a_published_hybrid_with_a_vision_tower_is_exported_whole(start):
    expected = multimodal(folder := str(Path("model").absolute()), "qwen3_5_moe")
    world, policy = start("automodel", "ep2", folder, **OBSERVED)
    assert has_automodels_decoder(world, policy)
    world.step(policy, random_samples(np.random.default_rng(0), 4))
    world.run(policy.export(Path("exported").absolute()))
    torch.testing.assert_close(tensors_of("exported"), expected, rtol=0, atol=0)


def test_experts_without_the_common_interface_are_refused(start, stored):
    with pytest.raises(UserError, match="cannot divide the experts of Llama4"):
        start("fsdp", "ep2", stored("llama4_text"))
