"""What every policy must do under every layout: give the results of a plain computation, one sequence at a time."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from rlx.algorithms.losses import PolicyLoss, plugin_figures
from rlx.config.plugins import Plugin
from rlx.config.policies import is_installed
from rlx.config.schema import GROUPS
from rlx.config.sections import LoraConfig, OptimConfig
from rlx.errors import DeviceMemoryError, RetryFromCheckpoint, UserError
from rlx.models.pretrained import has_experts
from rlx.records import Batch, MicroBatching
from rlx.trainers.plugin_loss import PluginLoss
from tests.support.episode_loss import episode_loss, plain_episode_backward, with_kept_sets
from tests.support.forests import random_samples
from tests.support.models import (
    FAMILIES,
    HYBRID_FAMILIES,
    TREE_FAMILIES,
    gradient,
    load_plain,
    make_tokenizer,
    relative_error,
    save_model,
)
from tests.support.policies import TooLargeLoss, World, decay_groups, first_moment, group, plain_backward, weighted_sum

pytestmark = pytest.mark.xdist_group("ranks")

TP, CP, PP, EP = ({f"{name}_parallel": 2} for name in ("tensor", "context", "pipeline", "expert"))
SP = TP | {"sequence_parallel": True}
LAYOUTS = {
    "one": (1, {}),
    "dp2": (2, {}),
    "tp2": (2, TP),
    "cp2": (2, CP),
    "sp2": (2, SP),
    "pp2": (2, PP),
    "ep2": (2, EP),
    "copies2": (2, {"shard_size": 1}),
    "offload": (2, {"cpu_offload": True}),
    "offload1": (1, {"cpu_offload": True}),
    "recompute": (2, SP | {"activation_checkpointing": True}),
    "selective": (2, {"backend_args": {"megatron": {"recompute_granularity": "selective"}}}),
    "dp2-tp2": (4, TP),
    "dp2-cp2": (4, CP),
    "cp4": (4, {"context_parallel": 4}),
    "cp2-sp2": (4, SP | CP),
    "hsdp": (4, {"shard_size": 2}),
    "tp2-pp2": (4, TP | PP),
    "tp2-ep2": (4, TP | EP),
    "cp2-ep2-pp2": (4, CP | EP | PP),
    "short-first": (2, PP | {"first_stage_layers": 1}),
    "short-last": (2, PP | {"last_stage_layers": 1}),
    "pp4": (4, {"pipeline_parallel": 4, "last_stage_layers": 1}),
    "short-first-ep2": (4, EP | PP | {"first_stage_layers": 1}),
}
# rlx gives Megatron layers of its own for these. Each has three layers, so that two stages are uneven.
WITH_EXPERTS = "glm4_moe deepseek_v3 qwen3_5_moe_text"
UNEVEN = f"{WITH_EXPERTS} qwen3_5_text"
NO_PLAN = ("gpt2", "gpt_oss")  # transformers has none for tensor parallelism
LLAMA3 = (
    ("rope_type", "llama3"),
    ("factor", 4.0),
    ("low_freq_factor", 1.0),
    ("high_freq_factor", 4.0),
    ("original_max_position_embeddings", 16),
    ("rope_theta", 100.0),
)
YARN = (("rope_type", "yarn"), ("factor", 4.0), ("original_max_position_embeddings", 128), ("rope_theta", 100.0))


def cases(backend, families, layouts, mark=None):
    marks = [getattr(pytest.mark, mark)] if mark else []
    return [
        pytest.param(backend, family, layout, marks=marks) for family in families.split() for layout in layouts.split()
    ]


CASES = [
    *cases("fsdp", "llama", "dp2 tp2 cp2 sp2"),
    *cases("fsdp", "llama", "dp2-tp2 hsdp", "system"),
    *cases("fsdp", "qwen3_moe", "tp2 ep2"),
    *cases("fsdp", "bloom", "dp2"),
    *cases("fsdp", "qwen3_5_text", "cp2"),
    *cases("fsdp", " ".join(sorted(HYBRID_FAMILIES.keys() - {"qwen3_5_text"})), "cp2", "matrix"),
    *cases("fsdp", "nemotron_h", "cp4", "matrix"),
    *cases("fsdp", "qwen3_5_text qwen3_5_moe_text qwen3_next", "tp2 recompute cp2-sp2", "matrix"),
    *cases("fsdp", "llama", "copies2 offload recompute dp2-cp2 cp4 cp2-sp2", "matrix"),
    *cases("fsdp", " ".join(sorted(FAMILIES.keys() - {"llama", "bloom"})), "dp2", "matrix"),
    *cases("fsdp", " ".join(sorted(TREE_FAMILIES.keys() - {"llama"})), "cp2", "matrix"),
    *cases("fsdp", " ".join(sorted(TREE_FAMILIES.keys() - {"llama", *NO_PLAN})), "sp2 dp2-tp2", "matrix"),
    *cases("megatron", "llama", "one dp2 tp2 pp2 cp2", "system"),
    *cases("megatron", "qwen3_moe", "ep2", "system"),
    *cases("megatron", "llama", "sp2 recompute selective tp2-pp2 dp2-cp2", "matrix"),
    *cases("megatron", "qwen2 qwen3", "tp2 sp2", "matrix"),
    *cases("megatron", "mixtral", "one tp2 ep2 tp2-ep2 cp2-ep2-pp2", "matrix"),
    *cases("megatron", "deepseek_v3", "ep2", "system"),
    *cases("megatron", "glm4_moe", "short-first", "matrix"),
    *cases("megatron", "qwen3_5_moe_text", "tp2", "system"),
    *cases("megatron", UNEVEN, "one dp2 cp2 pp2 recompute selective", "matrix"),
    *cases("megatron", "glm4_moe qwen3_5_moe_text", "ep2", "matrix"),
    *cases("megatron", "glm4_moe deepseek_v3 qwen3_5_text", "tp2", "matrix"),
    *cases("megatron", WITH_EXPERTS, "tp2-ep2 cp2-ep2-pp2 short-first-ep2", "matrix"),
    *cases("automodel", "llama", "dp2 tp2", "system"),
    *cases("automodel", "llama", "one cp2 sp2 offload dp2-tp2 hsdp", "matrix"),
    *cases("automodel", "qwen3", "dp2 tp2", "matrix"),
    *cases("automodel", "qwen3_moe", "ep2", "system"),
    *cases("automodel", "qwen3_moe", "dp2 tp2", "matrix"),
]


@pytest.fixture
def start(worlds):
    def policy(backend, layout, folder, device="cpu", **settings):
        ranks, keys = LAYOUTS[layout]
        package = getattr(GROUPS["policy"].get(backend), "package", None)
        if device == "cuda" and package and not is_installed(package):
            pytest.skip(f"policy={backend} needs {package}, which is not installed")
        processes = "fsdp" if backend == "sharded_alone" else backend  # a backend's shims stay in its processes
        if (key := (processes, ranks, device)) not in worlds:
            worlds[key] = World(ranks, device)
        return worlds[key], worlds[key].policy(folder, backend, **settings, **keys)

    yield policy
    # Each policy leaves process groups behind, whose threads add up to a heavy load.
    for key in [key for key, world in worlds.items() if world.policies * key[1] > 20]:
        worlds.pop(key).close()


def gradient_error(world, policy, plain, samples, folder, tolerance=1e-4):
    scores, norm = world.step(policy, samples)
    world.save(policy, folder)
    expected = plain_backward(plain, samples, 0.7)
    torch.testing.assert_close(
        torch.from_numpy(np.concatenate(scores.values)), expected, atol=tolerance, rtol=tolerance
    )
    assert norm == pytest.approx(float(gradient(plain).norm()), rel=tolerance)
    return relative_error(first_moment(folder, plain), gradient(plain))


OBSERVED = {"optim": OptimConfig(beta1=0.0, max_grad_norm=None), "micro_batch_tokens": 60}


@pytest.mark.parametrize(("backend", "family", "layout"), CASES)
def test_logprobs_and_gradient_are_the_plain_ones(start, tiny, backend, family, layout):
    (world, policy), plain = start(backend, layout, tiny(family), **OBSERVED), load_plain(tiny(family))
    batches = [random_samples(np.random.default_rng(0), 10), group([5, 6, 7], [[8, 9]])]  # the last leaves ranks idle
    errors = [gradient_error(world, policy, plain, samples, f"saved{n}") for n, samples in enumerate(batches)]
    print(f"{backend} {family} {layout}: relative error {max(errors):.1e}")
    assert max(errors) < 1e-4
    scored = np.concatenate(world.run(policy.score(Batch(batches[0]))).values)
    torch.testing.assert_close(torch.from_numpy(scored), plain_backward(plain, batches[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        *cases("fsdp", "llama", "tp2 cp2"),
        *cases("fsdp", "bloom", "dp2"),
        *cases("megatron", "llama", "tp2 pp2 cp2", "system"),
        *cases("automodel", "llama", "tp2", "system"),
        *cases("fsdp", "gemma2", "sp2", "matrix"),
        *cases("megatron", "llama", "sp2", "matrix"),
        *cases("megatron", UNEVEN, "tp2", "matrix"),
        *cases("automodel", "llama", "cp2", "matrix"),
    ],
)
def test_a_plugin_gets_whole_episodes_with_entropy_and_kept_sets_under_every_layout(
    start, tiny, backend, family, layout
):
    (world, policy), plain = start(backend, layout, tiny(family), **OBSERVED), load_plain(tiny(family))
    loss = PolicyLoss(1, plugin=PluginLoss(Plugin("algorithm.loss", "episode_loss", episode_loss, {})))
    batches = [random_samples(np.random.default_rng(0), 10), group([5, 6, 7], [[8, 9]])]  # the last leaves ranks idle
    rng = np.random.default_rng(0)
    batches += [[with_kept_sets(rng, sample) for sample in samples] for samples in batches]
    for number, samples in enumerate(batches):
        scores = world.run(policy.accumulate(Batch(samples, 0.7, entropy=True), loss))
        world.run(policy.step(0.0))
        world.save(policy, f"saved{number}")
        entropy = plain_episode_backward(plain, samples, 0.7)
        error = relative_error(first_moment(f"saved{number}", plain), gradient(plain))
        print(f"{backend} {family} {layout}: relative error {error:.1e}")
        assert error < 1e-4
        assert plugin_figures(scores.sums) == {"entropy": pytest.approx(entropy, rel=1e-5)}


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "layout", "reason"),
    [
        ("jamba", "cp2", "context_parallel=2 cannot split the recurrent layers of Jamba"),
        ("nemotron_h", "tp2", "tensor_parallel=2 cannot split NemotronH"),
    ],
)
def test_a_layout_that_cannot_split_a_hybrid_is_refused_by_name(start, tiny, worlds, family, layout, reason):
    with pytest.raises(UserError, match=reason):
        start("fsdp", layout, tiny(family))
    worlds.pop(("fsdp", 2, "cpu")).close()


def real_heads(family):
    """Overrides that give a tiny model heads of 64 numbers, and weights small enough for that width."""
    heads = {"n_head": 4} if family == "bloom" else {"head_dim": 64}
    if family == "deepseek_v3":
        heads = {
            "qk_rope_head_dim": 32,
            "qk_nope_head_dim": 64,
            "v_head_dim": 64,
            "q_lora_rank": 64,
            "kv_lora_rank": 64,
        }
    elif family.startswith("qwen3_5"):
        heads |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    return {"hidden_size": 256, "initializer_range": 0.05, **heads}


def assert_near_float32(world, policy, folder, family):
    samples, plain = random_samples(np.random.default_rng(0), 10, branch=80), load_plain(folder)
    scores, _ = world.step(policy, samples)
    world.save(policy, "saved")
    gap = (torch.from_numpy(np.concatenate(scores.values)) - plain_backward(plain, samples, 0.7)).abs().mean()
    error = relative_error(first_moment("saved", plain), gradient(plain))
    print(f"{family}: log-probabilities differ by {gap:.1e}, and the gradient by {error:.1e}")
    assert gap < (0.05 if family.startswith("qwen3_5") else 0.03)  # transformers' own bfloat16 is off by 0.03 there
    assert error < (0.15 if has_experts(plain.config) else 0.05)  # rounding sends the odd token to another expert


def on_gpus(case):
    """Cases that share no ranks run side by side."""
    backend, _, layout = case.values
    return pytest.param(*case.values, marks=pytest.mark.xdist_group(f"{backend}{LAYOUTS[layout][0]}"))


GPU_CASES = [
    *(case for case in CASES if not any(mark.name == "matrix" for mark in case.marks)),
    *cases("fsdp", "llama", "one offload1"),
    *cases("fsdp", "qwen2 qwen3_moe", "one"),
    *cases("sharded_alone", "qwen3", "one"),
    *cases("megatron", f"qwen3 qwen3_moe {UNEVEN}", "one"),
    *cases("automodel", "llama qwen3 qwen3_moe", "one"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "family", "layout"), list(map(on_gpus, GPU_CASES)))
def test_the_same_on_gpus(start, tiny, backend, family, layout):
    folder = tiny(family, **real_heads(family))
    world, policy = start(
        backend, layout, folder, "cuda", model={"dtype": "bfloat16"}, optim=OBSERVED["optim"], micro_batch_tokens=400
    )
    assert_near_float32(world, policy, folder, family)


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [*cases("fsdp", "llama qwen3_moe", "one"), *cases("megatron", UNEVEN, "one", "matrix")],
)
def test_the_tolerances_of_the_gpu_tests_suit_bfloat16(start, tiny, backend, family, layout):
    folder = tiny(family, **real_heads(family))
    world, policy = start(
        backend, layout, folder, model={"dtype": "bfloat16"}, optim=OBSERVED["optim"], micro_batch_tokens=400
    )
    assert_near_float32(world, policy, folder, family)


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        *cases("fsdp", "llama", "tp2"),
        *cases("megatron", "llama", "one dp2 tp2 pp2 cp2", "system"),
        *cases("megatron", "qwen3_moe", "ep2", "system"),
        *cases("automodel", "llama", "dp2", "system"),
        *cases("automodel", "llama", "one tp2", "matrix"),
        *cases("megatron", UNEVEN, "tp2", "matrix"),
    ],
)
def test_two_steps_are_clipped_adamw(start, tiny, backend, family, layout):
    plain, settings = load_plain(tiny(family)), {"eps": 1e-6, "weight_decay": 0.1}
    world, policy = start(backend, layout, tiny(family), optim=OptimConfig(**settings))
    optimizer = torch.optim.AdamW(decay_groups(plain), lr=1e-3, **settings)
    for samples in (random_samples(np.random.default_rng(seed), 8) for seed in range(2)):
        world.step(policy, samples, lr=1e-3)
        plain_backward(plain, samples, 0.7)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(world.exported(policy, "exported"), plain.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("decay_norms", [False, True])
@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        *cases("fsdp", "qwen3", "tp2", "system"),
        *cases("megatron", "qwen3", "tp2", "system"),
        *cases("megatron", "qwen3_moe", "ep2", "matrix"),
        *cases("automodel", "qwen3", "dp2", "matrix"),
        *cases("megatron", UNEVEN, "tp2", "matrix"),
    ],
)
def test_weight_decay_reaches_norms_only_if_asked(start, tiny, backend, family, layout, decay_norms):
    plain, settings = load_plain(tiny(family)), {"eps": 1e-2, "weight_decay": 20.0}
    world, policy = start(backend, layout, tiny(family), optim=OptimConfig(decay_norms=decay_norms, **settings))
    world.step(policy, samples := random_samples(np.random.default_rng(0), 8), lr=1e-2)
    plain_backward(plain, samples, 0.7)
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.AdamW(plain.parameters() if decay_norms else decay_groups(plain), lr=1e-2, **settings).step()
    torch.testing.assert_close(world.exported(policy, "exported"), plain.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("backend", "family", "layout"), [*cases("fsdp", "llama", "dp2 tp2"), *cases("megatron", "qwen2", "dp2", "system")]
)
def test_scores_over_a_part_of_the_vocabulary(start, tiny, backend, family, layout):
    """Under tensor parallelism, the second rank has none of the words."""
    world, teacher = start(backend, layout, tiny(family, vocab_size=112), frozen=True)
    samples = group([5, 6, 7], [[8, 9, 40], [10, 11, 12]])
    found = world.run(teacher.score(Batch(samples, vocabulary_size=50))).values
    for row, sample in zip(found, samples, strict=True):
        ids = torch.tensor(sample.sequences[0].token_ids).long()
        expected = load_plain(tiny(family, vocab_size=112))(ids[None]).logits[0, 2:-1, :50].log_softmax(1)
        torch.testing.assert_close(torch.tensor(row), expected[range(3), ids[3:]], atol=1e-4, rtol=0)


@pytest.mark.system
def test_sharded_adapters_of_fused_experts_train_as_on_one_rank(start, tiny):
    settings = {
        "model": {"lora": LoraConfig(rank=2, targets=["gate_up_proj", "down_proj"])},
        "optim": OptimConfig(eps=1e-4),
    }
    exported = {}
    for layout in ("one", "dp2"):
        world, policy = start("fsdp", layout, tiny("gpt_oss"), **settings)
        for seed in range(2):
            world.step(policy, random_samples(np.random.default_rng(seed), 6), lr=1e-2)
        exported[layout] = world.exported(policy, layout)
    torch.testing.assert_close(exported["dp2"], exported["one"], atol=2e-5, rtol=0)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert (exported["dp2"][name] - load_plain(tiny("gpt_oss")).state_dict()[name]).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        *cases("fsdp", "llama", "dp2"),
        *cases("megatron", "llama", "tp2", "system"),
        *cases("megatron", UNEVEN, "tp2", "matrix"),
        *cases("automodel", "llama", "dp2", "matrix"),
    ],
)
def test_a_group_shares_its_prompt_and_bfloat16_computes_near_float32(start, tiny, backend, family, layout):
    world, policy = start(backend, layout, tiny(family), model={"dtype": "bfloat16"}, optim=OBSERVED["optim"])
    samples = [sample for prompt in (7, 8) for sample in group([prompt] * 100, [[10 + n] * 10 for n in range(4)])]
    assert world.run(policy.score(Batch(samples))).tokens_computed == 2 * (100 + 4 * 9)
    samples = random_samples(np.random.default_rng(0), 10)
    limit = 0.2 if family.startswith("qwen3_5") else 0.1  # transformers' own bfloat16 is off by up to 0.15 there
    assert 1e-4 < gradient_error(world, policy, load_plain(tiny(family)), samples, "saved", 0.2) < limit
    torch.testing.assert_close(
        world.exported(policy, "exported"), load_plain(tiny(family)).state_dict(), atol=0, rtol=0
    )


@pytest.mark.system
@pytest.mark.parametrize("layout", ["tp2", "pp2"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral"])
def test_to_megatron_and_back_is_exact(start, tiny, family, layout):
    world, policy = start("megatron", layout, tiny(family))
    torch.testing.assert_close(
        world.exported(policy, "exported"), load_plain(tiny(family)).state_dict(), atol=0, rtol=0
    )


@pytest.mark.system
@pytest.mark.parametrize("rope", [LLAMA3, YARN], ids=["llama3", "yarn"])
def test_megatron_scales_positions_as_transformers_does(start, tmp_path, rope):
    folder = save_model(tmp_path / "model", rope_parameters=dict(rope))
    world, policy = start("megatron", "one", folder, **OBSERVED)
    assert (
        gradient_error(world, policy, load_plain(folder), random_samples(np.random.default_rng(0), 8), "saved") < 1e-4
    )


SCALED = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 100.0}


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "layout", "overrides"),
    [
        ("llama", "pp4", {"num_hidden_layers": 6}),
        ("llama", "short-last", {"num_hidden_layers": 4}),
        ("qwen3_moe", "ep2", {"mlp_only_layers": [1]}),
        ("glm4_moe", "tp2", {"rope_parameters": SCALED, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("glm4_moe", "tp2", {"use_qk_norm": False, "attention_bias": False, "n_group": 1, "topk_group": 1}),
        ("deepseek_v3", "tp2", {"rope_parameters": SCALED | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
        ("deepseek_v3", "tp2", {"rope_parameters": SCALED, "q_lora_rank": None, "rope_interleave": False}),
        ("deepseek_v3", "tp2", {"first_k_dense_replace": 3}),  # without experts, and so without sequence parallelism
        ("qwen3_5_text", "pp2", {"rope_parameters": SCALED, "tie_word_embeddings": True}),
        ("qwen3_5_text", "cp2-sp2", {"linear_num_key_heads": 4, "linear_num_value_heads": 8}),
    ],
)
def test_megatron_follows_each_option_of_a_family(start, tmp_path, family, layout, overrides):
    """The norms' weights are random too, and the branches are long enough for a recurrent state to be forked."""
    plain = load_plain(folder := save_model(tmp_path / "model", family, **copy.deepcopy(overrides)))
    for name, parameter in plain.named_parameters():
        if "norm" in name or name.endswith(".bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    plain.save_pretrained(folder)
    world, policy = start("megatron", layout, folder, optim=OBSERVED["optim"])
    samples = random_samples(np.random.default_rng(0), 8, branch=70)
    assert gradient_error(world, policy, plain, samples, "saved") < 1e-4


@pytest.mark.matrix
@pytest.mark.parametrize("family", UNEVEN.split())
def test_a_checkpoint_of_uneven_layers_moves_to_megatron_and_back(start, tiny, family):
    plain, settings = load_plain(tiny(family)), {"eps": 1e-3, "weight_decay": 0.1}
    optimizer = torch.optim.AdamW(decay_groups(plain), lr=1e-2, **settings)
    route = ["megatron:tp2", "fsdp:one", "megatron:pp2", "megatron:ep2" if family in WITH_EXPERTS else "megatron:cp2"]
    for number, stop in enumerate(route):
        world, policy = start(*stop.split(":"), tiny(family), optim=OptimConfig(**settings))
        if number:
            world.run(policy.load(Path(f"step_{number}").absolute()))
        world.step(policy, samples := random_samples(np.random.default_rng(number), 6), lr=1e-2)
        world.save(policy, f"step_{number + 1}")
        plain_backward(plain, samples, 0.7)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        torch.testing.assert_close(world.exported(policy, f"exported{number}"), plain.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("route", "rank"),
    [
        ("fsdp:dp2 fsdp:one fsdp:tp2 fsdp:dp2", 0),
        pytest.param("fsdp:tp2 fsdp:one fsdp:dp2", 2, marks=pytest.mark.system),
        pytest.param(
            "megatron:tp2 megatron:pp2 fsdp:one megatron:dp2 automodel:dp2 megatron:one", 0, marks=pytest.mark.system
        ),
        pytest.param("fsdp:dp2-tp2 fsdp:hsdp fsdp:offload fsdp:one", 2, marks=pytest.mark.matrix),
    ],
)
def test_a_checkpoint_moves_between_layouts_and_backends(start, tiny, route, rank):
    settings = {"model": {"lora": LoraConfig(rank=rank)}, "optim": OptimConfig(eps=1e-4, weight_decay=0.1)}
    one, unbroken = start("fsdp", "one", tiny(), **settings)
    for number, stop in enumerate(route.split()):
        samples = random_samples(np.random.default_rng(number), 6)
        one.step(unbroken, samples, lr=1e-2)
        world, policy = start(*stop.split(":"), tiny(), **settings)
        if number:
            world.run(policy.load(Path(f"step_{number}").absolute()))
        world.step(policy, samples, lr=1e-2)
        found = world.exported(policy, f"moved{number}")
        torch.testing.assert_close(found, one.exported(unbroken, f"unbroken{number}"), atol=2e-5, rtol=0)
        world.run(policy.save(Path(f"step_{number + 1}").absolute()))
        world.step(policy, samples, lr=1.0)  # while it is being written
        world.run(policy.saved())


def load_classifier(folder):
    """A language model's folder gives a random head."""
    options = {"num_labels": 1, "attn_implementation": "eager"}
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options).eval()


def save_classifier(folder):
    torch.manual_seed(0)
    load_classifier(folder).save_pretrained("classifier")
    make_tokenizer().save_pretrained("classifier")
    return str(Path("classifier").absolute())


def plain_values_backward(model, samples):
    """Each trained token's value is the head's output at the token before it."""
    model.zero_grad()
    values = []
    for sequence in (sequence for sample in samples for sequence in sample.sequences):
        hidden = model.base_model(torch.tensor(sequence.token_ids).long()[None]).last_hidden_state[0]
        values.append(model.score(hidden)[:-1, 0][torch.tensor(sequence.loss_mask[1:])])
    weighted_sum(values, samples)[0].backward()
    return torch.cat(values).detach()


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        *cases("fsdp", "llama", "tp2"),
        *cases("fsdp", "llama", "one dp2 cp2 sp2", "matrix"),
        *cases("megatron", "llama", "sp2 pp2 cp2", "system"),
        *cases("megatron", "qwen3_moe", "ep2", "system"),
        *cases("megatron", "llama", "one dp2 tp2 recompute tp2-pp2", "matrix"),
        *cases("megatron", "qwen2 qwen3 mixtral", "tp2", "matrix"),
        *cases("megatron", "mixtral", "cp2-ep2-pp2", "matrix"),
        *cases("megatron", "deepseek_v3 qwen3_5_text", "tp2 pp2", "matrix"),
        *cases("automodel", "llama", "dp2 sp2", "system"),
        *cases("automodel", "llama", "one tp2 cp2 offload dp2-tp2", "matrix"),
        *cases("automodel", "qwen3 mistral", "tp2 sp2", "matrix"),
        *cases("automodel", "qwen3_moe", "dp2", "matrix"),
    ],
)
def test_values_and_their_gradient_are_the_plain_ones(start, tiny, backend, family, layout):
    plain = load_classifier(folder := save_classifier(tiny(family)))
    world, critic = start(backend, layout, folder, kind="scalar", **OBSERVED)
    batches = [random_samples(np.random.default_rng(0), 10), group([5, 6, 7], [[8, 9]])]  # the last leaves ranks idle
    for number, samples in enumerate(batches):
        scores, norm = world.step(critic, samples)
        world.save(critic, f"saved{number}")
        expected = plain_values_backward(plain, samples)
        torch.testing.assert_close(torch.from_numpy(np.concatenate(scores.values)), expected, atol=1e-4, rtol=1e-4)
        assert norm == pytest.approx(float(gradient(plain).norm()), rel=1e-4)
        assert relative_error(first_moment(f"saved{number}", plain), gradient(plain)) < 1e-4
    world.run(critic.export(Path("exported").absolute()))
    torch.testing.assert_close(load_classifier("exported").state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        pytest.param("megatron", "cpu", marks=pytest.mark.system),
        pytest.param("automodel", "cpu", marks=pytest.mark.matrix),
        *(pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("fsdp", "megatron", "automodel")),
    ],
)
def test_values_in_bfloat16_are_near_float32(start, tiny, backend, device):
    plain = load_classifier(folder := save_classifier(tiny("qwen3", **real_heads("qwen3"))))
    settings = {"kind": "scalar", "model": {"dtype": "bfloat16"}}
    world, critic = start(backend, "one", folder, device, optim=OBSERVED["optim"], micro_batch_tokens=400, **settings)
    _, reward_model = start(backend, "one", folder, device, frozen=True, **settings)
    samples = random_samples(np.random.default_rng(0), 10, branch=80)
    expected = plain_values_backward(plain, samples)
    for scores in (world.step(critic, samples)[0], world.run(reward_model.score(Batch(samples)))):
        assert relative_error(torch.from_numpy(np.concatenate(scores.values)), expected) < 0.05
    world.save(critic, "saved")
    assert relative_error(first_moment("saved", plain), gradient(plain)) < 0.05


@pytest.mark.system
@pytest.mark.parametrize(
    ("family", "route"),
    [
        ("llama", "megatron:pp2 fsdp:dp2 megatron:tp2 automodel:dp2"),
        pytest.param("qwen3", "automodel:tp2 megatron:one fsdp:one megatron:cp2", marks=pytest.mark.matrix),
    ],
)
def test_a_new_scalar_head_starts_at_zero_and_its_checkpoint_moves_between_backends(start, tiny, family, route):
    plain, settings = load_classifier(tiny(family)), {"eps": 1e-4, "weight_decay": 0.1}
    torch.nn.init.zeros_(plain.score.weight)
    optimizer = torch.optim.AdamW(decay_groups(plain), lr=1e-2, **settings)
    for number, stop in enumerate(route.split()):
        world, critic = start(*stop.split(":"), tiny(family), kind="scalar", optim=OptimConfig(**settings))
        if number:
            world.run(critic.load(Path(f"step_{number}").absolute()))
        world.step(critic, samples := random_samples(np.random.default_rng(number), 6), lr=1e-2)
        world.save(critic, f"step_{number + 1}")
        world.run(critic.export(Path(f"exported{number}").absolute()))
        plain_values_backward(plain, samples)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        exported = transformers.AutoModelForSequenceClassification.from_pretrained(f"exported{number}")
        torch.testing.assert_close(exported.state_dict(), plain.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        *cases("fsdp", "llama", "cp2 tp2"),
        *cases("megatron", "llama", "cp2 pp2", "system"),
        *cases("megatron", UNEVEN, "cp2", "matrix"),
    ],
)
def test_the_top_k_come_with_integer_ids(start, tiny, backend, family, layout):
    world, teacher = start(backend, layout, tiny(family), frozen=True)
    samples = group([5, 6, 7], [[8, 9, 40], [10, 11]])
    scores = world.run(teacher.score(Batch(samples, top_k=4)))
    for values, ids, sample in zip(scores.top_k_logprobs, scores.top_k_ids, samples, strict=True):
        logits = load_plain(tiny(family))(torch.tensor(sample.sequences[0].token_ids).long()[None]).logits
        expected = logits[0, 2:-1].log_softmax(1).topk(4)
        torch.testing.assert_close(torch.tensor(values), expected.values, atol=1e-4, rtol=0)
        torch.testing.assert_close(torch.tensor(ids), expected.indices.int())


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [("gpt2", "tp2", "has no plan"), pytest.param("bloom", "cp2", "cannot split Bloom", marks=pytest.mark.matrix)],
)
def test_a_model_that_cannot_be_split_is_refused(start, tiny, family, layout, message):
    with pytest.raises(UserError, match=message):
        start("fsdp", layout, tiny(family))


@pytest.mark.parametrize(
    ("backend", "family", "layout"), [*cases("fsdp", "llama", "one"), *cases("megatron", "llama", "one", "system")]
)
def test_a_lone_rank_retries_with_less_and_counts_no_gradient_twice(start, tiny, backend, family, layout):
    world, policy = start(backend, layout, tiny(family), optim=OBSERVED["optim"])
    first, second = (random_samples(np.random.default_rng(seed), 10) for seed in range(2))
    world.run(policy.accumulate(Batch(first, 0.7), weighted_sum))
    world.run(policy.accumulate(Batch(second, 0.7), TooLargeLoss(sequences=4)))
    world.run(policy.step(0.0))
    world.save(policy, "saved")
    plain_backward(plain := load_plain(tiny(family)), first + second, 0.7)
    assert relative_error(first_moment("saved", plain), gradient(plain)) < 1e-4
    assert policy.micro_batch_size.current.tokens < 200

    with pytest.raises(UserError, match="nothing left to shrink"):
        world.run(policy.accumulate(Batch(second, 0.7), TooLargeLoss(sequences=0)))
    assert policy.micro_batch_size.current.recompute


@pytest.mark.parametrize(
    ("backend", "family", "layout"), [*cases("fsdp", "llama", "dp2"), *cases("megatron", "llama", "one", "system")]
)
def test_recomputation_is_switched_between_batches(start, tiny, backend, family, layout):
    world, policy = start(backend, layout, tiny(family), **OBSERVED)
    samples = random_samples(np.random.default_rng(0), 6)
    batches = [Batch(samples, micro_batching=MicroBatching(1000, 1000, on)) for on in (False, True, False)]
    assert [world.ask_first_rank("count_mlp_calls", policy.model_id, batch) for batch in batches] == [2, 4, 2]
    policy.micro_batch_size.shrink(DeviceMemoryError("A lone sample does not fit."), trains=True)
    assert policy.micro_batch_size.current.recompute
    assert gradient_error(world, policy, load_plain(tiny(family)), samples, "saved") < 1e-4


@pytest.mark.parametrize(
    ("backend", "layout", "device", "model"),
    [
        ("fsdp", "one", "cpu", {}),
        ("fsdp", "dp2", "cpu", {"lora": LoraConfig(rank=3)}),  # whose shards are uneven
        pytest.param("fsdp", "tp2", "cpu", {"dtype": "bfloat16"}, marks=pytest.mark.matrix),
        pytest.param("megatron", "dp2", "cpu", {"dtype": "bfloat16"}, marks=pytest.mark.system),
        pytest.param("megatron", "pp2", "cpu", {}, marks=pytest.mark.system),
        pytest.param("automodel", "dp2", "cpu", {}, marks=pytest.mark.matrix),
        *(
            pytest.param(backend, "one", "cuda", {"dtype": "bfloat16", **lora}, marks=pytest.mark.gpu)
            for backend, lora in [
                ("fsdp", {}),
                ("sharded_alone", {}),
                ("sharded_alone", {"lora": LoraConfig(rank=3)}),
                ("megatron", {}),
            ]
        ),
    ],
)
def test_an_offloaded_policy_is_sent_saved_and_exported_and_then_trains_on(start, tiny, backend, layout, device, model):
    folder = Path("model").absolute()  # in bfloat16 as published ones are, so that a CPU does not just map the file
    load_plain(tiny("qwen3", **real_heads("qwen3"))).bfloat16().save_pretrained(folder)
    world, staying = start(backend, layout, str(folder), device, model=model, optim=OptimConfig(eps=1e-4))
    _, moving = start(backend, layout, str(folder), device, model=model, optim=OptimConfig(eps=1e-4))
    _, reference = start(backend, layout, str(folder), device, model=model, frozen=True)
    parameters, ranks = load_plain(folder).num_parameters(), LAYOUTS[layout][0]

    def assert_same_updates(name):
        """On a GPU sums are taken in any order, which can turn the sign of the odd small gradient."""
        initial = load_plain(folder).float().state_dict()
        exports = [world.exported(policy, f"{name}-{policy.model_id}") for policy in (moving, staying)]
        updates = [torch.cat([(weights[key] - initial[key]).flatten() for key in initial]) for weights in exports]
        assert relative_error(*updates) <= (0 if device == "cpu" else 0.1)

    batch = Batch(random_samples(np.random.default_rng(9), 6))
    scores = world.run(reference.score(batch)).values
    for step in range(2):
        samples = random_samples(np.random.default_rng(step), 6)
        norms = [world.step(policy, samples, lr=1e-4)[1] for policy in (moving, staying)]
        assert norms[0] == pytest.approx(norms[1], rel=0 if device == "cpu" else 1e-2)
        sent = world.ask_first_rank("weights", moving.model_id)
        before = world.ask_first_rank("allocated") if device == "cuda" else None

        freed = [world.run(policy.offload()) for policy in (moving, reference)]
        assert freed[0] >= (4 if "lora" in model else 12) * parameters / ranks * 0.9
        assert freed[1] >= 2 * parameters / ranks * 0.9
        if before:
            assert before - world.ask_first_rank("allocated") >= sum(freed)
        np.testing.assert_equal(world.ask_first_rank("weights", moving.model_id), sent)
        assert_same_updates(f"step{step}")
        world.save(moving, f"saved{step}")
        world.run(moving.restore())
        torch.testing.assert_close(world.run(reference.score(batch)).values, scores)  # which brings it back by itself

    world.run(moving.load(Path("saved1").absolute()))
    for policy in (moving, staying):
        world.step(policy, samples, lr=1e-4)
    assert_same_updates("resumed")


@pytest.mark.system
def test_megatron_ranks_that_wait_for_one_without_memory_are_given_up_at_once(start, worlds, tiny):
    """Only the last stage of the pipeline computes the loss."""
    world, policy = start("megatron", "pp2", tiny())
    try:
        with pytest.raises(RetryFromCheckpoint, match="goes on with micro-batches"):
            world.run(policy.accumulate(Batch(random_samples(np.random.default_rng(0), 10)), TooLargeLoss(sequences=4)))
        assert policy.micro_batch_size.current.tokens < 200
        with pytest.raises(RetryFromCheckpoint):
            world.save(policy, "saved")
    finally:
        worlds.pop(("megatron", 2, "cpu")).close()
