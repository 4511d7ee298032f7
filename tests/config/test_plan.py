"""What the plan tells before a run starts."""

import sys

import transformers

from rlx.config import engine_options
from rlx.config.policies import WITHOUT_TENSOR_PLAN
from tests.support.runs import write_jsonl

QUICK = ("+recipe=quickstart", "dry_run=true")


def rows(name, count):
    return write_jsonl(name, [{"prompt": f"{name} {n}", "answer": n} for n in range(count)])


def unchecked(output):
    return output.partition("\nunchecked")[2].partition("#!/bin/bash")[0]


def test_the_length_in_epochs(rlx):
    steps = ("run.steps=500", "algorithm.prompts_per_step=128")
    assert "320 epochs of 200 rows" in rlx(*QUICK, f"data.train={rows('a.jsonl', 200)}", *steps)
    sources = ["data.sources.a.train=a.jsonl", f"data.sources.b.train={rows('b.jsonl', 50)}", "data.sources.b.weight=3"]
    output = rlx(*QUICK, "data.train=null", "data.validation=null", *sources, *steps)
    assert "80 epochs of 200 rows (a), 960 epochs of 50 rows (b)" in output


def test_the_images_and_the_mounts(rlx):
    output = rlx("+recipe=grpo_gym_8b", "dry_run=true", "cluster.image=/rlx.sqsh", "cluster.mounts=[/data:/data]")
    assert "image       /rlx.sqsh" in output
    assert "mounts      the working and the run folder, /data:/data" in output
    assert "services    sandbox on port 6000" in output
    assert "the image /rlx.sqsh" in unchecked(output)
    assert "Gym" in unchecked(output)


def test_an_engines_options_are_checked_where_it_is_installed_and_listed_where_it_is_not(rlx, monkeypatch):
    arguments = (*QUICK, "generation=vllm", "generation.engine_args.vllm.gpu_memory_utilisation=0.5")
    without_vllm = rlx(*arguments, f"generation.python={sys.executable}")
    assert "the names in generation.engine_args.vllm" in unchecked(without_vllm)
    monkeypatch.setattr(engine_options, "_option_names", lambda python, sources: {"": ["gpu_memory_utilization"]})
    assert "Did you mean gpu_memory_utilization?" in rlx(*arguments, f"generation.python={sys.executable}", status=2)


def test_a_dry_run_lists_what_it_could_not_check(rlx, small):
    listed = unchecked(rlx("+recipe=grpo_math", "dry_run=true", "policy=megatron", "rewards.a.model=org/judge"))
    for item in (
        "model.name=Qwen/",
        "rewards.a.model=org/judge",
        "data on the hub",
        "policy=megatron",
        "gpu_memory_gb",
    ):
        assert item in listed
    local = unchecked(rlx(*small, "dry_run=true"))
    assert "chat template" in local
    assert "hub" not in local
    assert "GPU" not in local


def test_the_pinned_transformers_has_no_tensor_plan_for_the_families_that_a_dry_run_refuses():
    """Later releases have some. When the pin moves, test those families under tensor parallelism and unlist them."""
    assert not [
        family for family in WITHOUT_TENSOR_PLAN if transformers.AutoConfig.for_model(family).base_model_tp_plan
    ]
