"""Whole runs under Megatron and Automodel."""

import pytest

from rlx.config.policies import is_installed
from rlx.config.schema import GROUPS
from tests.support.chat_models import save_chat_model
from tests.support.engines import SIZES
from tests.support.runs import assert_agrees_after_real_updates, metrics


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
        ("llama", "policy=megatron policy.pipeline_parallel=3", "does not divide the model's 2 layers"),
        ("mixtral", "policy=megatron policy.expert_parallel=3", "does not divide the model's 4 experts"),
        (
            "mixtral",
            "policy=megatron policy.expert_parallel=2 policy.workers=3",
            "does not divide the 3 training ranks",
        ),
        ("gpt2", "policy=megatron", "this model is gpt2. Use policy=fsdp"),
        ("llama", "policy.pipeline_parallel=2", "choose policy=megatron"),
        ("llama", "policy=automodel model.lora.rank=2", "For model.lora, choose policy=fsdp"),
    ],
)
def test_what_does_not_fit_is_refused_in_a_dry_run(rlx, small, tiny, family, mistake, message):
    assert message in rlx(*small, f"model.name={tiny(family)}", *mistake.split(), "dry_run=true", status=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    ["policy=fsdp", "policy.cpu_offload=true", "policy=megatron", "policy=automodel", "cluster.weight_sync=files"],
)
def test_a_run_on_one_gpu_stops_and_resumes(rlx, small, tiny, settings):
    """All but the first and the last have a process for the policy and one for the engine, joined by CUDA IPC."""
    backend = GROUPS["policy"].get(settings.removeprefix("policy="))
    if backend and backend.package and not is_installed(backend.package):
        pytest.skip(f"{settings} needs {backend.package}, which is not installed")
    arguments = [*small, f"model.name={tiny(**SIZES)}", "cluster.gpus_per_node=1", "algorithm.kl_coef=0.01", settings]
    rlx(*arguments, "checkpoint.every=3")
    assert "from step 3" in rlx(*arguments, "run.steps=6")
    assert_agrees_after_real_updates(tiny(**SIZES), limit=0.06)
