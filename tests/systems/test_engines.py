"""Whole runs with outside engines. On a CPU, vLLM and SGLang are the real ones, and TensorRT-LLM is a double."""

import asyncio
import sys
from functools import partial

import psutil
import pytest
import torch

from rlx.config.schema import GROUPS
from rlx.records import Request, Sampling
from tests.support.chat_models import save_chat_model
from tests.support.checkpoints import load_stored, save_checkpoint
from tests.support.engines import DOUBLES, PROMPT, SIZES, Rig, gap, installed
from tests.support.gradients import OBSERVED, Objective, replay
from tests.support.models import load_plain
from tests.support.runs import (
    assert_agrees_after_real_updates,
    assert_each_task_once,
    assert_gone,
    metrics,
    named,
)

matrix, system = partial(pytest.param, marks=pytest.mark.matrix), partial(pytest.param, marks=pytest.mark.system)


@pytest.fixture
def choose(monkeypatch):
    def arguments(engine):
        if engine != "trtllm":
            return [f"generation={engine}"]
        monkeypatch.setenv("PYTHONPATH", DOUBLES)
        return ["generation=trtllm", f"generation.python={sys.executable}"]

    return arguments


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("engine", "algorithm"),
    [
        system("vllm", "async_grpo"),
        matrix("vllm", "grpo"),
        system("trtllm", "grpo"),
        matrix("trtllm", "async_grpo"),
        matrix("sglang", "grpo"),
        matrix("sglang", "async_grpo"),
    ],
)
def test_the_gym_recipe_trains_with_no_other_change(rlx, choose, tmp_path, engine, algorithm):
    model = save_chat_model(tmp_path / "model", **SIZES)
    # A random model solves nothing, so the advantages come from the penalty on length.
    shaping = [
        "algorithm.overlong_fraction=1",
        "generation.max_new_tokens=48",
        "generation.stop=[e,t]",
        "optim.lr=1e-3",
    ]
    sizes = [f"model.name={model}", "algorithm.prompts_per_step=2", "run.steps=5", "validation.max_prompts=2"]
    rlx("+recipe=grpo_gym", *choose(engine), f"algorithm={algorithm}", *shaping, *sizes, "run.dir=run")
    assert_agrees_after_real_updates(model)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", [system("vllm"), matrix("sglang")])
def test_top_p_has_the_plain_gradient_over_the_engines_kept_sets(rlx, small, choose, tiny, engine):
    """Validation is greedy, which vLLM refuses as such once it returns kept sets."""
    model = tiny(**SIZES)
    rlx(*small, *OBSERVED, *choose(engine), f"model.name={model}", "generation.top_p=0.8", "data.validation=val.jsonl")
    (error, _), row = replay(model, Objective()), metrics("run")[-1]
    print(f"{engine}: relative error {error:.1e}, logprob error {row['train/logprob_error']:.1e}")
    assert error < 1e-4
    assert row["train/logprob_error"] < 1e-3
    assert 1 < row["train/kept_set_size"] < 30


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", [matrix("vllm"), matrix("sglang")])
def test_kept_sets_stay_with_their_tokens_when_a_sync_interrupts_an_answer(tiny, tmp_path, engine):
    folders = [tiny(seed=seed, **SIZES) for seed in range(2)]
    rig = Rig(engine, folders, tmp_path, max_seq_len=1200, top_p=0.8)
    sampling = Sampling(1000, 0.7, top_p=0.8, top_k=20, return_kept_sets=True)

    async def interrupted():
        answer = asyncio.create_task(rig.generate(Request(PROMPT, sampling, 0)))
        await rig.generate(Request(PROMPT, Sampling(5), 0))  # as a validation would, without a top-k
        await rig.update(1)
        return await answer

    try:
        [completion] = rig.run(interrupted())
    finally:
        rig.close()
    assert set(completion.versions) == {0, 1}
    token_ids = torch.tensor([*PROMPT, *completion.token_ids]).long()
    logits = [load_plain(folder)(token_ids[None]).logits[0, len(PROMPT) - 1 :].detach() / 0.7 for folder in folders]
    for t, kept in enumerate(completion.kept_sets.tolist()):
        row = logits[completion.versions[t]][t]
        expected = float(row[completion.token_ids[t]] - row[kept].logsumexp(0))
        assert completion.logprobs[t] == pytest.approx(expected, abs=1e-3)
    assert t == 999


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", [system("trtllm"), matrix("vllm"), matrix("sglang")])
def test_lora_on_some_projections_reaches_the_engine(rlx, small, choose, tiny, engine):
    model, lora = tiny(**SIZES), ["model.lora.rank=2", "model.lora.targets=[q_proj,v_proj]", "optim.lr=1e-2"]
    rlx(*small, *choose(engine), f"model.name={model}", *lora, "run.steps=4")
    assert_agrees_after_real_updates(model)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", [matrix("vllm"), system("sglang")])
def test_an_engine_whose_inner_process_dies_is_restarted_and_none_outlives_the_driver(child, small, tiny, engine):
    run = child(*small, f"generation={engine}", f"model.name={tiny(**SIZES)}", "run.steps=100000", "checkpoint.every=1")
    run.wait_until(lambda: len(metrics("run")) > 2, seconds=400)
    [first] = named(run.pid, "engine")
    inner = first.children(recursive=True)
    max(inner, key=lambda process: process.cpu_times().user).kill()
    assert_gone([first, *inner], seconds=90)
    done = len(metrics("run"))
    run.wait_until(lambda: len(metrics("run")) > done + 2, seconds=400)
    started = (driver := psutil.Process(run.pid)).children(recursive=True)
    driver.kill()
    assert_gone(started)
    assert max(row["train/logprob_error"] for row in metrics("run")) < 1e-3


@pytest.mark.system
@pytest.mark.parametrize("engine", ["trtllm", matrix("vllm"), matrix("sglang")])
def test_an_engine_that_cannot_start_shows_its_own_error(rlx, small, choose, tiny, engine):
    wrong = f"generation.engine_args.{engine}.no_such_option=1"
    assert f"generation={engine} did not start" in rlx(
        *small, *choose(engine), f"model.name={tiny(**SIZES)}", wrong, status=2
    )


@pytest.mark.timeout(900)
@pytest.mark.matrix
def test_a_routers_bias_reaches_the_real_vllm(tmp_path):
    """The second model has other biases. A CPU frees no memory in a sleep, so only that shows what arrives."""
    sizes = SIZES | {"moe_intermediate_size": 32}  # on a CPU, vLLM pads smaller experts, and cannot reload those
    folders = [save_checkpoint(tmp_path / str(seed), "glm4_moe", seed, **sizes) for seed in range(2)]
    rig, request = Rig("vllm", folders, tmp_path, max_seq_len=128), Request(PROMPT, Sampling(20), 0)
    try:
        for model in (1, 0):
            rig.run(rig.engines.sleep())
            rig.run(rig.update(model))
            [completion] = rig.run(rig.generate(request))
            assert gap(load_stored(folders[model]), request, completion).max() < rig.tolerance
    finally:
        rig.close()


@pytest.mark.gpu
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("algorithm", ["grpo", "async_grpo"])
@pytest.mark.parametrize("engine", GROUPS["generation"])
def test_a_short_run_on_gpus(rlx, small, tiny, engine, algorithm):
    installed(GROUPS["generation"][engine](), "cuda")
    gpus = f"cluster.gpus_per_node={min(torch.cuda.device_count(), 2)}"
    rlx(*small, f"generation={engine}", f"algorithm={algorithm}", f"model.name={tiny(**SIZES)}", gpus, "run.steps=6")
    assert_agrees_after_real_updates(tiny(**SIZES), limit=0.06)
    assert_each_task_once("run", tasks=10, count=18)
