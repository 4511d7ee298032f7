"""Whole runs under Megatron and Automodel."""

import pytest
import torch
import transformers

from rlx.config.policies import is_installed
from rlx.config.schema import GROUPS
from tests.support.chat_models import save_chat_model
from tests.support.engines import SIZES
from tests.support.gpus import TWO_GPUS
from tests.support.runs import assert_agrees_after_real_updates, metrics, read_jsonl
from tests.support.stages import stage
from tests.trainers.test_upgrade import assert_continued, restore


@pytest.mark.system
def test_a_recipe_takes_the_same_first_step_under_each_backend(rlx, small):
    for backend in ("fsdp", "megatron", "automodel"):
        rlx(
            "+recipe=quickstart",
            *small,
            "data.validation=null",
            "algorithm.kl_coef=0.1",
            f"policy={backend}",
            f"run.dir={backend}",
        )
        norms = [metrics(folder)[0]["train/grad_norm"] for folder in (backend, "fsdp")]
        print(backend, "differs by", abs(norms[0] / norms[1] - 1))
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        assert max(row["train/logprob_error"] for row in metrics(backend)) < 1e-5


@pytest.mark.parametrize(
    "backend", [pytest.param("megatron", marks=pytest.mark.system), pytest.param("automodel", marks=pytest.mark.matrix)]
)
def test_a_reward_model_is_trained_and_then_rewards_under_the_chosen_backend(rlx, small, tiny, backend):
    for name in ("fsdp", backend):
        rlx(*stage("rm", tiny), "run.steps=2", f"policy={name}", f"run.dir={name}")
    assert metrics(backend)[-1]["val/loss"] == pytest.approx(metrics("fsdp")[-1]["val/loss"], rel=1e-3)

    rlx(*small, "run.steps=1", f"policy={backend}", f"rewards.rm.model={backend}/model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(f"{backend}/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{backend}/model")
    expected = []
    for line in read_jsonl("run/rollouts/step_1.jsonl"):
        with torch.no_grad():
            expected.append(model(**tokenizer.apply_chat_template(line["messages"], return_tensors="pt")).logits.item())
    assert metrics("run")[-1]["train/reward/rm"] == pytest.approx(sum(expected) / len(expected), abs=1e-4)


@pytest.mark.parametrize(
    "backend", [pytest.param("megatron", marks=pytest.mark.system), pytest.param("automodel", marks=pytest.mark.matrix)]
)
def test_a_stored_critic_that_fsdp_saved_goes_on_under_another_backend(rlx, backend):
    assert "from step 2" in rlx(*restore("ppo"), f"policy={backend}")
    assert_continued("ppo")


def test_a_critic_of_a_family_that_megatron_lacks_is_refused_by_name(rlx, tiny, monkeypatch):
    monkeypatch.setattr("rlx.config.policies.is_installed", lambda package: True)  # Megatron-Bridge does not help
    critic = tiny("gpt2")
    output = rlx(*stage("ppo", tiny), "policy=megatron", f"algorithm.critic={critic}", "dry_run=true", status=2)
    assert f"{critic}: policy=megatron runs a critic or a reward model of the families llama" in output
    assert "this one is gpt2" in output


@pytest.mark.matrix
@pytest.mark.timeout(900)
def test_gym_megatron_vllm_async_and_ray_together(rlx, tmp_path):
    model = save_chat_model(tmp_path / "model", **SIZES)
    groups = ["policy=megatron", "generation=vllm", "algorithm=async_grpo", "cluster=ray", "policy.pipeline_parallel=2"]
    shaping = [
        "algorithm.overlong_fraction=1",
        "generation.max_new_tokens=48",
        "generation.stop=[e,t]",
        "optim.lr=1e-3",
    ]
    sizes = [f"model.name={model}", "algorithm.prompts_per_step=2", "run.steps=5", "validation.max_prompts=2"]
    rlx("+recipe=grpo_gym", *groups, *shaping, *sizes, "run.dir=run")
    assert_agrees_after_real_updates(model)


@pytest.mark.parametrize(
    ("family", "mistake", "message"),
    [
        ("llama", "policy.tensor_parallel=4", "does not divide the model's 2 key-value heads"),
        (
            "llama",
            "policy=megatron policy.pipeline_parallel=3",
            "2 layers cannot be spread by policy.pipeline_parallel=3",
        ),
        ("glm4_moe", "policy=megatron policy.pipeline_parallel=2 policy.last_stage_layers=3", "cannot be spread"),
        ("qwen3_moe", "policy=megatron policy.router_bias_rate=0.001", "moves a bias that qwen3_moe lacks"),
        ("llama", "policy=megatron policy.first_stage_layers=1", "Raise policy.pipeline_parallel"),
        ("qwen3_5_text", "policy=megatron policy.context_parallel=4", "the 2 key heads of the model's gated delta"),
        ("llama", "policy=megatron +model.config_overrides.mlp_bias=true", "has biases in its output or MLP"),
        (
            "glm4_moe",
            "policy=megatron +policy.backend_args.megatron.moe_z_loss_coeff=0.1",
            "moe_z_loss_coeff needs Megatron's own routers",
        ),
        ("mixtral", "policy=megatron policy.expert_parallel=3", "does not divide the model's 4 experts"),
        (
            "mixtral",
            "policy=megatron policy.expert_parallel=2 policy.workers=3",
            "does not divide the 3 training ranks",
        ),
        ("gpt2", "policy=megatron", "this model is gpt2. Use policy=fsdp"),
        ("llama", "policy.pipeline_parallel=2", "choose policy=megatron"),
        ("mixtral", "policy.expert_parallel=3", "does not divide the model's 4 experts"),
        ("llama", "policy.expert_parallel=2", "needs a mixture of experts"),
        ("mixtral", "policy.expert_parallel=2 policy.tensor_parallel=2", "policy.tensor_parallel, and not both"),
        ("mixtral", "policy.expert_parallel=2 policy.shard_size=3", "does not divide policy.shard_size=3"),
        ("mixtral", "policy=automodel policy.expert_parallel=2", "own decoder, which mixtral cannot use"),
        ("qwen3_moe", "policy=automodel +policy.backend_args.automodel.backend.attn=te", "rlx sets the other layers"),
        ("qwen3_moe", "policy=automodel +policy.backend_args.automodel.backend.experts=te", "Choose from: torch"),
        ("qwen3_moe", "policy=automodel +policy.backend_args.automodel.backend.dispatcher=deepep", "Raise that"),
        ("llama", "policy=automodel model.lora.rank=2", "For model.lora, choose policy=fsdp"),
    ],
)
def test_what_does_not_fit_is_refused_in_a_dry_run(rlx, small, tiny, family, mistake, message):
    assert message in rlx(*small, f"model.name={tiny(family)}", *mistake.split(), "dry_run=true", status=2)


def assert_stops_and_resumes(rlx, arguments, folder):
    for name, backend in GROUPS["policy"].items():
        if f"policy={name}" in arguments and backend.package and not is_installed(backend.package):
            pytest.skip(f"policy={name} needs {backend.package}, which is not installed")
    arguments = [*arguments, f"model.name={folder}", "algorithm.kl_coef=0.01"]
    rlx(*arguments, "checkpoint.every=3")
    assert "from step 3" in rlx(*arguments, "run.steps=6")
    assert_agrees_after_real_updates(folder, limit=0.06)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "setting",
    ["policy=fsdp", "policy.cpu_offload=true", "policy=megatron", "policy=automodel", "cluster.weight_sync=files"],
)
def test_a_run_on_one_gpu_stops_and_resumes(rlx, small, tiny, setting):
    """All but the first and the last have a process for the policy and one for the engine, joined by CUDA IPC."""
    assert_stops_and_resumes(rlx, [*small, "cluster.gpus_per_node=1", setting], tiny(**SIZES))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", ["policy=fsdp", "algorithm=async_grpo", "policy=megatron policy.tensor_parallel=2"]
)
def test_a_run_on_two_gpus_stops_and_resumes(rlx, small, tiny, settings):
    """The asynchronous run has a GPU for its rank and one for its engine, and broadcasts the weights over NCCL."""
    assert_stops_and_resumes(rlx, [*small, *TWO_GPUS, *settings.split()], tiny(**SIZES))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("glm4_moe", "policy.pipeline_parallel=2 policy.router_replay=true policy.router_bias_rate=0.01"),
        ("deepseek_v3", "policy.expert_parallel=2 policy.router_balance_coef=0.01 policy.freeze_router=false"),
        ("qwen3_5_moe_text", "policy.tensor_parallel=2 policy.router_replay=true"),
    ],
)
def test_a_mixture_trains_under_megatron_and_resumes(rlx, small, tiny, family, settings):
    arguments = [*small, f"model.name={tiny(family)}", "policy=megatron", *settings.split(), "algorithm.kl_coef=0.01"]
    rlx(*arguments, "optim.lr=1e-2", "run.steps=2", "checkpoint.every=2")
    assert "from step 2" in rlx(*arguments, "optim.lr=1e-2", "run.steps=4")
    steps = [row for row in metrics("run") if row["step"]]
    assert max(row["train/grad_norm"] for row in steps[:-1]) > 0
    assert max(row["train/logprob_error"] for row in steps) < 1e-4
    assert steps[-1]["train/expert_load_max"] > 1
    assert steps[-1].get("train/router_mismatch") == (pytest.approx(0, abs=0.01) if "replay" in settings else None)
