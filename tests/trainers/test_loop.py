import gc
import gzip
import json
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import psutil
import pytest

from rlx.config.metrics import METRICS
from rlx.generation.torch.engine import TorchEngine
from tests.support.runs import ROOT, assert_gone, assert_same_run, checkpoints, metrics, read_jsonl, write_jsonl

REWARD = "env.reward=tests.support.rewards."


@pytest.mark.parametrize(
    "overrides",
    ["", "algorithm.max_staleness=2", "model.lora.rank=4", "model.dtype=bfloat16", "algorithm=reinforce_pp"],
)
def test_a_toy_task_is_learnt(rlx, small, on_device, overrides):
    sizes = ["run.steps=20", "algorithm.group_size=8", "optim.lr=1e-2", on_device]
    rlx(*small, *sizes, "data.validation=val.jsonl", *overrides.split())
    rows = metrics("run")
    assert fmean(row["train/reward"] for row in rows[-3:]) > rows[1]["train/reward"] + 0.3
    assert rows[-1]["val/reward"] > rows[0]["val/reward"] + 0.3
    assert max(row["train/staleness_max"] for row in rows[1:]) == (2 if "staleness" in overrides else 0)


def test_a_run_leaves_no_objects_hidden_from_the_garbage_collector(rlx, small):
    older = []
    rlx(*small, "run.steps=1")
    assert any(tracked is older for tracked in gc.get_objects())  # which leaves out frozen objects


def test_the_run_folder(rlx, small):
    validation = ["validation.max_prompts=2", "validation.samples_per_prompt=3", "validation.temperature=0.5"]
    extras = ["algorithm.kl_coef=0.1", "algorithm.importance_correction=tis", "run.validate_every=2"]
    output = rlx(*small, "data.validation=val.jsonl", *validation, *extras)

    rows = metrics("run")
    assert [(row["step"], "val/reward" in row) for row in rows] == [(0, True), (1, False), (2, True), (3, True)]
    assert {name for name in rows[-1] if "/env/function/" not in name} == set(METRICS)
    assert all(f"`{name}`" in (ROOT / "docs/metrics.md").read_text() for name in METRICS)
    lines, validated = read_jsonl("run/rollouts/step_1.jsonl"), read_jsonl("run/rollouts/val_step_3.jsonl")
    assert {"task_id", "group_id", "messages", "reward", "advantage", "finish_reason", "generated_tokens"} < set(
        lines[0]
    )
    assert list(Counter(line["group_id"] for line in lines).values()) == [4, 4, 4]
    assert rows[1]["train/reward"] == pytest.approx(fmean(line["reward"] for line in lines))
    assert Counter(line["task_id"] for line in validated) == {"validation:0": 3, "validation:1": 3}
    assert len({line["messages"][-1]["content"] for line in validated}) > 2
    assert "torch" in read_jsonl("run/launches.jsonl")[0]["packages"]
    assert Path("run/model/tokenizer.json").exists()
    assert "val/reward" in Path("run/report.html").read_text()
    assert all(text in output for text in ("step 3/3", "tokens/s", "left", "Before (reward", "After (reward"))
    assert "\x1b" not in output


def test_model_text_stays_text_in_the_report(rlx, small):
    rlx(*small, "data.train=" + write_jsonl("html.jsonl", [{"prompt": "<script>alert(1)</script>"}]))
    report = Path("run/report.html").read_text()
    assert "\\u003cscript>alert(1)" in report
    assert "<script>alert" not in report


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_wraps_over_epochs_and_ends_each_task_once(rlx, small, staleness):
    rlx(
        *small,
        "algorithm.prompts_per_step=4",
        "run.steps=6",
        "checkpoint.every=6",
        f"algorithm.max_staleness={staleness}",
    )
    ledger = read_jsonl("run/ledger.jsonl")
    assert len({(entry["epoch"], entry["task_id"]) for entry in ledger}) == len(ledger) == 24
    assert Counter(entry["epoch"] for entry in ledger) == {0: 10, 1: 10, 2: 4}
    assert checkpoints("run") == [6]


def test_groups_are_known_by_id_and_not_by_text(rlx, small):
    rlx(*small, "data.train=" + write_jsonl("same.jsonl", [{"prompt": "same"}] * 2), "run.steps=1")
    lines = read_jsonl("run/rollouts/step_1.jsonl")
    assert len({line["group_id"] for line in lines}) == 3
    assert len({line["messages"][-1]["content"] for line in lines}) == 12


def test_dynamic_sampling_trains_on_whole_groups_whose_unshaped_rewards_differ(rlx, small):
    rlx(*small, "algorithm=dapo", "algorithm.overlong_fraction=1", REWARD + "only_even_rows")
    for row in metrics("run"):
        lines = read_jsonl(f"run/rollouts/step_{row['step']}.jsonl")
        assert list(Counter(line["group_id"] for line in lines).values()) == [4, 4, 4]
        assert all(int(line["task_id"].partition(":")[2]) % 2 == 0 for line in lines)
    filtered = sum(entry["outcome"] == "filtered" for entry in read_jsonl("run/ledger.jsonl"))
    assert 0 < filtered == sum(row["train/filtered_groups"] for row in metrics("run"))
    output = rlx(*small, "algorithm=dapo", REWARD + "zero", "run.dir=constant", status=2)
    assert "passed over more than 30 groups" in output


def test_prompts_that_are_too_long_once_rendered_are_skipped_and_counted(rlx, small):
    data = write_jsonl("mixed.jsonl", [{"prompt": "x" * length} for length in (5, 30, 6, 7)])
    settings = [f"data.train={data}", f"data.validation={data}", "data.shuffle=false", "model.max_seq_len=34"]
    assert "1 prompts were skipped as too long" in rlx(*small, *settings, "run.steps=1")
    assert [entry["outcome"] for entry in read_jsonl("run/ledger.jsonl")] == [
        "trained",
        "too_long",
        "trained",
        "trained",
    ]
    assert metrics("run")[1]["train/too_long_prompts"] == metrics("run")[1]["val/too_long_prompts"] == 1
    assert "All of 10 prompts are too long" in rlx(*small, "model.max_seq_len=12", "run.dir=none", status=2)


def test_a_reward_that_always_raises_ends_the_run_with_its_row_and_traceback(rlx, small):
    output = rlx(*small, REWARD + "always_raises", status=2)
    assert all(text in output for text in ("train.jsonl, line", "row: {'prompt'", "in always_raises", "no such column"))
    assert not metrics("run")
    fixed = ["rollout.failure_reward=0", "run.steps=9", "run.dir=fixed"]
    assert "8 groups in a row failed" in rlx(*small, REWARD + "always_raises", *fixed, status=2)
    assert "Every validation episode failed" in rlx(
        *small, REWARD + "always_raises", "data.validation=val.jsonl", status=2
    )


def test_an_environment_that_always_fails_stops_a_mixture_in_which_the_other_goes_on(rlx, small):
    broken = "{_target_:rlx.envs.function.FunctionEnv,reward:tests.support.rewards.always_raises}"
    sources = ["+data.sources.sound.train=train.jsonl", f"+data.sources.broken={{train:train.jsonl,env:{broken}}}"]
    output = rlx(*small, "data.train=null", *sources, "run.steps=20", status=2)
    assert "8 groups in a row failed (rollout.max_failed_groups), in the environment broken" in output
    assert checkpoints("run") == [len(metrics("run"))] == [2]


@pytest.mark.parametrize(("reward", "cause"), [("fails_on_row_1", "the reward is None"), ("hangs_on_row_1", "stuck")])
def test_a_task_that_fails_is_counted_and_replaced(rlx, small, reward, cause):
    output = rlx(*small, REWARD + reward, "data.shuffle=false", "rollout.timeout=1", "rollout.retries=0")
    assert "train.jsonl, line 2" in output
    assert [row["train/failed_episodes"] for row in metrics("run")] == [4, 0, 0]
    assert {line["task_id"] for line in read_jsonl("run/rollouts/step_1.jsonl")} == {"train:0", "train:2", "train:3"}
    assert cause in read_jsonl("run/ledger.jsonl")[1]["failures"][0]


def test_an_engine_that_always_raises_ends_the_run_without_a_step(rlx, small, monkeypatch):
    monkeypatch.setattr(TorchEngine, "_advance", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in rlx(*small, status=1)
    assert not metrics("run")


def test_a_generation_config_that_transformers_would_not_save_is_exported_as_it_was(rlx, small, tiny):
    shutil.copytree(tiny(), "sloppy")
    Path("sloppy/generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [2, 3]}')
    rlx(*small, "model.name=sloppy", "run.steps=1")
    assert json.loads(Path("run/model/generation_config.json").read_text())["temperature"] == 0.6


def test_masking_every_answer_as_truncated_warns(rlx, small):
    output = rlx(*small, "algorithm.mask_truncated=true", "generation.max_new_tokens=1", "generation.temperature=0.01")
    assert "algorithm.mask_truncated leaves those out" in output


@pytest.mark.system
@pytest.mark.parametrize("overrides", ["", pytest.param("model.lora.rank=2", marks=pytest.mark.matrix)])
def test_a_recipe_runs_with_the_engine_in_another_process(rlx, small, overrides):
    arguments = ["+recipe=quickstart", *small, "data.validation=val.jsonl", "optim.lr=1e-2", *overrides.split()]
    rlx(*arguments, f"generation.python={sys.executable}")
    assert all(row["train/logprob_error"] < 1e-5 < row["train/grad_norm"] for row in metrics("run")[1:])
    if not overrides:
        rlx(*arguments, "run.dir=embedded")
        assert_same_run("run", "embedded")


@pytest.mark.system
def test_no_process_outlives_a_killed_run(child, small):
    run = child("+recipe=quickstart", small[0], "run.dir=run", "run.steps=100000", "data.validation=null")
    run.wait_until(lambda: metrics("run"))
    graders = psutil.Process(run.pid).children()
    run.signal(signal.SIGKILL)
    assert len(graders) == 2
    assert_gone(graders)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.matrix)])
def test_each_rank_writes_a_trace_of_the_chosen_steps(rlx, small, ranks):
    assert "steps 1 to 3" in rlx(*small, "run.profile=[4]", status=2)
    rlx(*small, "run.profile=[2]", f"policy.workers={ranks}")
    traces = sorted(Path("run/profiles").iterdir())
    assert [path.name for path in traces] == [f"step_2_rank_{rank}.json.gz" for rank in range(ranks)]
    assert all(b"aten::_fused_adamw_" in gzip.decompress(path.read_bytes()) for path in traces)


@pytest.mark.gpu
def test_a_trace_holds_the_gpus_kernels(rlx, small):
    rlx(*small, "run.profile=[2]", "cluster.gpus_per_node=1")
    events = json.loads(gzip.decompress(Path("run/profiles/step_2_rank_0.json.gz").read_bytes()))["traceEvents"]
    assert any(event.get("cat") == "kernel" and "adam" in event["name"].lower() for event in events)
