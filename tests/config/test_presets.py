"""A preset does what its name says, and a quantised sampler is corrected for."""

import json

import pytest
import torch
import yaml

from rlx.config.algorithms import DiffuGrpoConfig, GrpoConfig, PpoConfig
from rlx.config.idle import idle_clip
from rlx.config.schema import GROUPS, Config, to_dict
from rlx.trainers.mismatch import MismatchLimit
from tests.support.configs import checked, write
from tests.support.runs import metrics, weights

QUICK = ("+recipe=quickstart", "dry_run=true")
FP8 = ("generation=vllm", "generation.engine_args.vllm.kv_cache_dtype=fp8_e5m2")


@pytest.mark.parametrize(
    ("preset", "without_its_clip"),
    [
        ("cispo", "algorithm.loss=clipped algorithm.clip_low=0.2 algorithm.clip_high=0.2"),
        pytest.param("gspo", "algorithm.clip_low=1 algorithm.clip_high=1e9", marks=pytest.mark.matrix),
        pytest.param("dapo", "algorithm.clip_high=0.2", marks=pytest.mark.matrix),
    ],
)
def test_the_clip_of_a_preset_as_shipped_changes_the_weights(rlx, small, preset, without_its_clip):
    arguments = [*small, f"algorithm={preset}", "run.steps=1", "optim.lr=1e-2", "checkpoint.every=0"]
    rlx(*arguments)
    rlx(*arguments, *without_its_clip.split(), "run.dir=other")
    assert metrics("run")[0]["train/reward"] == metrics("other")[0]["train/reward"]
    first, second = weights("run"), weights("other")
    assert max(torch.dist(first[name], second[name], p=torch.inf) for name in first) > 1e-3


@pytest.mark.parametrize(
    ("arguments", "minibatches"),
    [
        ("algorithm=cispo algorithm.prompts_per_step=1 algorithm.group_size=3", 3),
        ("algorithm=dapo algorithm.prompts_per_step=3 algorithm.max_staleness=1", 4),
        ("algorithm=gspo algorithm.passes=2", 1),
    ],
)
def test_a_presets_minibatches_fit_the_step(arguments, minibatches):
    assert checked(*QUICK, *arguments.split()).algorithm.minibatches == minibatches


def test_the_plan_names_the_preset_however_it_was_chosen(rlx):
    write("recipes/mine.yaml", "defaults: [quickstart, override /algorithm: cispo]")
    output = rlx("+recipe=mine", "dry_run=true")
    assert "algorithm   cispo, " in output
    assert "4 optimizer steps a batch" in output
    assert "no effect" not in output
    output = rlx("+recipe=mine", "dry_run=true", "-m", "algorithm=dr_grpo,dapo", "algorithm.minibatches=1")
    assert all(f"algorithm   {name}, " in output for name in ("dr_grpo", "dapo"))
    assert output.count("no effect") == 1
    assert "no effect of algorithm.clip_high=0.28, algorithm.dual_clip=10.0." in output


def test_a_clip_that_cannot_act_is_named():
    assert "algorithm.loss=cispo" in idle_clip(GrpoConfig(loss="cispo"), [])
    assert "algorithm.clip_low=0.2" in idle_clip(GrpoConfig(), ["algorithm.clip_low"])
    assert "algorithm.value_clip=0.5" in idle_clip(PpoConfig(value_clip=0.5), [])
    assert not idle_clip(GrpoConfig(), [])
    assert not idle_clip(GrpoConfig(loss="cispo", passes=2), [])


@pytest.mark.parametrize(
    ("engine", "options", "is_quantized"),
    [
        ("vllm", {"quantization": "awq"}, True),
        ("vllm", {"kv_cache_dtype": "int8_per_token_head"}, True),
        ("vllm", {"quantization": None, "kv_cache_dtype": "bfloat16"}, False),
        ("vllm", {"download_dir": "/quant/fp8", "allow_deprecated_quantization": True}, False),
        ("sglang", {"torchao_config": "int4wo-128"}, True),
        ("sglang", {"quantization": "unquant", "kv_cache_dtype": "bf16", "torchao_config": ""}, False),
        ("trtllm", {"kv_cache_config": {"dtype": "nvfp4"}}, True),
        ("trtllm", {"kv_cache_config": {"dtype": "auto"}}, False),
        ("torch", {"quantization": "fp8"}, False),
    ],
)
def test_only_an_option_that_quantises_loosens_the_limit(engine, options, is_quantized):
    config = Config(algorithm=GrpoConfig(), generation=GROUPS["generation"][engine](engine_args={engine: options}))
    assert MismatchLimit.of(config, on_gpus=True, has_experts=False).value == (0.2 if is_quantized else 0.06)


def test_a_quantised_sampler_is_corrected_for_in_a_synchronous_run():
    assert checked("+recipe=quickstart", *FP8).algorithm.effective_importance_correction == "tis"
    assert GrpoConfig(quantized_sampler=True, importance_correction="none").effective_importance_correction == "none"
    assert DiffuGrpoConfig(quantized_sampler=True).effective_importance_correction == "none"


def test_a_run_of_the_first_release_resumes_with_the_values_that_it_began_with():
    arguments = ("+recipe=quickstart", "algorithm=dapo", *FP8, "run.dir=run")
    stored = to_dict(checked(*arguments))
    stored["algorithm"] |= {"minibatches": 1, "reward_source_range": [0.0, 1.0]}
    del stored["algorithm"]["overlong_scope"], stored["algorithm"]["quantized_sampler"]
    write("run/config.yaml", yaml.safe_dump(stored))
    write("run/run.json", json.dumps({"finished_step": 2}))
    write("run/metrics.jsonl", '{"step": 2}\n')
    algorithm = checked(*arguments).algorithm
    assert (algorithm.minibatches, algorithm.reward_source_range) == (1, [0, 1])
    assert (algorithm.overlong_scope, algorithm.effective_importance_correction) == ("episode", "none")


@pytest.mark.matrix
@pytest.mark.parametrize("preset", ["cispo", "gspo", "dapo"])
def test_a_preset_trains_on_one_prompt_a_step_while_sampling_runs_ahead(rlx, small, preset):
    sizes = ["algorithm.prompts_per_step=1", "algorithm.group_size=3", "algorithm.max_staleness=1"]
    rlx(*small, f"algorithm={preset}", *sizes)
    assert [row["step"] for row in metrics("run")] == [1, 2, 3]
    assert any(row["train/grad_norm"] for row in metrics("run"))
