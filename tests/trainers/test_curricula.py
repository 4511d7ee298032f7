"""Whole runs with skips, curricula and environments that have state."""

import json
import re
import signal
from collections import Counter
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch

from rlx.errors import RankLostError
from rlx.trainers.learner import Learner
from tests.support.models import gradient, load_plain, plain_logprobs
from tests.support.runs import ROOT, assert_each_task_once, assert_same_run, checkpoints, metrics, read_jsonl

PICKY = "env._target_=tests.support.curricula.Picky"
CURRICULUM = ["algorithm.curriculum=true", "algorithm.curriculum_pass_reward=0.1", "algorithm.curriculum_decay=0.1"]


@pytest.fixture
def own_env(small):
    return [argument for argument in small if not argument.startswith("env")]


@pytest.fixture
def levels(own_env):
    """A run with both curricula: the shipped one, and an environment's own."""
    return [
        *(*own_env, "env._target_=tests.support.curricula.Levels", *CURRICULUM, "run.steps=8", "checkpoint.every=2"),
        *("data.validation=val.jsonl", "run.validate_every=2", "checkpoint.keep_top_k=null"),
    ]


def ledger():
    return read_jsonl("run/ledger.jsonl")


def saved_data(step):
    return json.loads(Path(f"run/checkpoints/step_{step}/state.json").read_text())["data"]


def test_a_skipped_task_is_replaced_and_named_and_is_no_failure(rlx, own_env):
    output = rlx(*own_env, PICKY, "env.skip_from=5", "data.validation=val.jsonl", "rollout.max_failed_groups=1")
    entries = ledger()
    assert_each_task_once("run", 10, len(entries))
    for entry in entries:
        is_hard = int(entry["task_id"].partition(":")[2]) >= 5
        assert (entry["outcome"], entry.get("reason")) == (("skipped", "too hard") if is_hard else ("trained", None))
    for row in metrics("run")[1:]:
        outcomes = Counter(entry["outcome"] for entry in entries if entry["step"] == row["step"])
        assert (outcomes["trained"], outcomes["skipped"]) == (3, row.get("train/skipped_prompts", 0))
        assert row["train/failed_episodes"] == 0
    assert f"{len(entries) - 9} prompts were skipped" in output
    seen = [("train", 0), ("train", 1), ("train", 2), ("validation", 0), ("validation", 3)]
    assert Path("seen.txt").read_text() == repr(seen)


@pytest.mark.system
@pytest.mark.parametrize("staleness", [0, pytest.param(2, marks=pytest.mark.matrix)])
def test_a_run_that_skips_everything_ends(rlx, own_env, staleness):
    output = rlx(*own_env, PICKY, f"algorithm.max_staleness={staleness}", status=2)
    assert all(text in output for text in ("rlx.Skip on 1000 tasks in a row", "(too hard)"))


@pytest.mark.system
@pytest.mark.parametrize("algorithm", ["grpo", "eval"])
def test_a_skip_in_validation_cannot_raise_the_score_in_silence(rlx, own_env, algorithm):
    arguments = [*own_env, PICKY, "env.split=validation", "data.validation=val.jsonl", f"algorithm={algorithm}"]
    arguments = [each for each in arguments if algorithm == "grpo" or "group_size" not in each]
    assert "skipped validation tasks" in rlx(*arguments, "env.skip_from=4", "run.steps=1")
    row = metrics("run")[-1]
    assert (row["val/reward"], row["val/skipped_prompts"], row["val/failed_episodes"]) == (1, 1, 0)
    assert row["val/reward_floor"] == pytest.approx(2 / 3)
    assert "No validation task has a score" in rlx(*arguments, "run.dir=none", status=2)


@pytest.mark.system
@pytest.mark.parametrize(
    "faults",
    [
        ["SIGTERM train 3", "SIGTERM validation 4", "SIGKILL train 7"],
        pytest.param(["SIGKILL train 1", "SIGKILL train 3", "SIGKILL validation 6"], marks=pytest.mark.matrix),
        pytest.param(["SIGTERM validation 0", "SIGTERM train 2", "SIGTERM train 6"], marks=pytest.mark.matrix),
    ],
    ids=["mixed", "kills", "stops"],
)
def test_a_run_with_curricula_that_is_stopped_or_killed_ends_as_an_unbroken_one(rlx, child, levels, faults):
    rlx(*levels, "run.dir=unbroken")
    for fault in faults:
        Path("fault").write_text(fault)
        status = child(*levels).result().status
        assert status == (-signal.SIGKILL if "SIGKILL" in fault else 128 + signal.SIGTERM)
    rlx(*levels)
    assert_same_run("run", "unbroken")
    assert_each_task_once("run", 10, len(ledger()))
    assert {"algorithm.curriculum", "above level 4"} <= {entry.get("reason") for entry in ledger()}
    assert [row["env/level"] for row in metrics("run")[1:]] == list(range(5, 13))


@pytest.mark.system
def test_a_restart_after_a_lost_rank_restores_both_curricula(rlx, levels, monkeypatch):
    rlx(*levels, "run.dir=unbroken")
    real, steps = Learner.update, [1, 5]

    async def update(self, groups, step):
        if steps and step == steps[0]:
            steps.pop(0)
            raise RankLostError("training rank 0 died.")
        return await real(self, groups, step)

    monkeypatch.setattr(Learner, "update", update)
    assert re.findall(r"goes back to step (\d)", rlx(*levels)) == ["0", "4"]
    assert_same_run("run", "unbroken")


@pytest.mark.matrix
def test_an_asynchronous_runs_checkpoints_hold_the_state_of_their_own_steps(rlx, child, levels):
    arguments = [*levels, "algorithm.max_staleness=2", "algorithm.dynamic_sampling=true"]
    for fault in ("SIGTERM train 3", "SIGKILL validation 6"):
        Path("fault").write_text(fault)
        assert child(*arguments).result().status
    rlx(*arguments)
    assert_each_task_once("run", 10, len(ledger()))
    for step in checkpoints("run"):
        played = [entry for entry in ledger() if entry["step"] <= step and entry["outcome"] != "skipped"]
        assert saved_data(step)["envs"]["env"]["level"] == 4 + step
        assert saved_data(step)["curriculum"]["rates"].keys() == {entry["task_id"] for entry in played}
    rows = metrics("run")[1:]
    assert [row["env/groups"] for row in rows] == [3 + row["train/filtered_groups"] for row in rows]
    assert any(row["train/filtered_groups"] for row in rows)


@pytest.mark.matrix
def test_in_a_mixture_the_curriculum_spares_the_unsolvable_source_and_each_environment_keeps_its_state(rlx, small):
    sources = [
        "data.sources.levels={train:train.jsonl,env:{_target_:tests.support.curricula.Levels}}",
        "data.sources.hopeless={train:train.jsonl,env:{kind:function,reward:tests.support.rewards.zero}}",
        "data.sources.vowels={train:train.jsonl}",
    ]
    arguments = [*small, "data.train=null", *(f"+{source}" for source in sources), *CURRICULUM]
    rlx(*arguments, "run.steps=16", "run.dir=unbroken")
    rlx(*arguments, "run.steps=12")
    rlx(*arguments, "run.steps=16")
    assert_same_run("run", "unbroken")
    assert metrics("run")[-1]["env/levels/level"] == 20
    assert len({(entry["epoch"], entry["task_id"]) for entry in ledger()}) == len(ledger())
    ended = Counter((entry["task_id"].partition("/")[0], entry["outcome"]) for entry in ledger() if entry["epoch"])
    assert ended["hopeless", "skipped"] > ended["hopeless", "trained"]
    assert ended["vowels", "trained"] > ended["hopeless", "trained"]


def write_example(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    [block] = [block for block in blocks if block.startswith(f"# {name}.py")]
    Path(f"{name}.py").write_text(block)


@pytest.mark.system
def test_the_manuals_curriculum_climbs_and_resumes(rlx, scripted):
    write_example("ladder")
    arguments = [*scripted("adds"), "env._target_=ladder.Ladder", "data.train=generated", "generation.max_new_tokens=8"]
    rlx(*arguments, "run.steps=2")
    rlx(*arguments, "run.steps=4")
    assert [row["env/digits"] for row in metrics("run")] == [2, 3, 4, 5]
    assert {entry["outcome"] for entry in ledger()} == {"trained", "skipped"}


@pytest.mark.system
def test_the_manuals_turn_rewards_give_the_gradient_of_a_plain_computation(rlx, scripted, chatty):
    write_example("hunt")
    arguments = [*scripted("digs"), "env._target_=hunt.Hunt", "data.train=generated", "run.save_tokens=true"]
    rlx(*arguments, "run.steps=1")
    lines, model = read_jsonl("run/rollouts/step_1.jsonl"), load_plain(chatty)
    results = [message["content"] for line in lines for message in line["messages"] if message["role"] == "tool"]
    assert any(result.startswith("Error: ") for result in results)
    assert len({tuple(line.get("turn_rewards", [])) for line in lines}) > 2

    def to_go(line, turn):
        return line["reward"] - sum(line.get("turn_rewards", [])[:turn])

    loss = 0
    for line in lines:
        [sequence], group = line["sequences"], [each for each in lines if each["group_id"] == line["group_id"]]
        mask = torch.tensor(sequence["loss_mask"])
        turns = (mask.diff(prepend=torch.zeros(1)) == 1).cumsum(0)[mask.bool()] - 1
        advantages = []
        for turn in turns.tolist():
            others = [to_go(each, turn) for each in group]
            advantages.append((to_go(line, turn) - fmean(others)) / (stdev(others) + 1e-6))
        loss -= (torch.tensor(advantages) * plain_logprobs(model, sequence["token_ids"], mask)).sum()
    (loss / sum(line["generated_tokens"] for line in lines)).backward()
    assert metrics("run")[-1]["train/grad_norm"] == pytest.approx(gradient(model).norm().item(), rel=1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize("dynamic_sampling", [False, True])
def test_a_task_that_the_curriculum_skips_is_replaced_only_under_dynamic_sampling(rlx, small, dynamic_sampling):
    Path("odd.py").write_text("def score(completion, row): return row['n'] % 2 * (len(completion) % 3)")
    rlx(*small, *CURRICULUM, "env.reward=odd.score", "run.steps=12", f"algorithm.dynamic_sampling={dynamic_sampling}")
    trained = Counter(entry["step"] for entry in ledger() if entry["outcome"] == "trained")
    assert "skipped" in {entry["outcome"] for entry in ledger()}
    assert len(trained) == 12
    assert (set(trained.values()) == {3}) == dynamic_sampling
