"""Hydra's real Optuna sweeper. The searches under Slurm are in test_slurm.py."""

import signal
import tomllib
from functools import partial
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore

from rlx.config.overrides import OPTUNA_SWEEPER_RELEASE
from tests.support import faults, planted
from tests.support.configs import write
from tests.support.runs import ROOT, checkpoints, metrics, read_jsonl, write_jsonl
from tests.support.searches import RATES, assert_names_the_best, results, searching, trials_in

system, matrix = pytest.mark.system, pytest.mark.matrix

RECIPE = """
defaults:
  - override /hydra/sweeper: optuna
  - override /hydra/sweeper/sampler: random
hydra:
  sweeper:
    n_trials: 5
    sampler: {seed: 1}
    params:
      algorithm.group_size: range(2, 4, 2)
      env.reward: choice(tests.support.rewards.always_raises, tests.support.rewards.vowels)
      optim.lr: interval(0.1, 0.2)
"""


def without(key, arguments):
    return [argument for argument in arguments if not argument.startswith(f"{key}=")]


@system
def test_a_killed_search_goes_on_and_names_its_best_trial(rlx, child, small):
    search = [*small, *searching(4, RATES, "hydra.sweeper.sampler.seed=1", "run.steps=2", "checkpoint.every=1")]
    search += ["checkpoint.metric=train/entropy", "checkpoint.mode=min"]
    assert child(*search, prepare=partial(faults.die_in_save, 4)).result().status == -signal.SIGKILL
    before = [trial.params for trial in trials_in()]
    first, second = (Path(f"run/optim.lr={params['optim.lr']}") for params in before)
    assert (checkpoints(first), checkpoints(second)) == ([1, 2], [1])

    assert_names_the_best(rlx(*search), 4, "train/entropy", min)
    assert [trial.params for trial in trials_in()[:2]] == before
    assert len({trial.value for trial in trials_in()}) > 1
    assert [[start["step"] for start in read_jsonl(run / "launches.jsonl")] for run in (first, second)] == [[0], [0, 1]]
    assert_names_the_best(rlx(*search), 4, "train/entropy", min)
    for change, shown in (("run.steps=3", "run.steps: 2 -> 3"), ("optim.lr=interval(0.1,0.2)", "the space")):
        assert shown in rlx(*search, change, status=2)


@matrix
def test_ctrl_c_stops_a_search_and_a_second_process_is_refused(rlx, child, small):
    search = [*small, *searching(3, RATES, "run.steps=12", "checkpoint.metric=train/entropy", "checkpoint.mode=min")]
    first = child(*search)
    first.wait_until(lambda: any(len(metrics(run)) > 2 for run in Path("run").glob("*/")))
    first.signal(signal.SIGSTOP)
    assert "Another process is searching" in rlx(*search, status=2)
    first.signal(signal.SIGINT)
    first.signal(signal.SIGCONT)
    stopped = first.result()
    assert (stopped.status, "The search has stopped" in stopped.output) == (130, True), stopped.output
    assert_names_the_best(rlx(*search), 3, "train/entropy", min)
    assert_names_the_best(rlx(*search, "hydra.sweeper.n_trials=4"), 4, "train/entropy", min)


@matrix
def test_a_recipe_holds_a_search_whose_failed_trials_neither_end_it_nor_win(rlx, small):
    write("recipes/search.yaml", RECIPE)
    fixed = without("algorithm.group_size", without("env.reward", small))  # its optim.lr wins over the recipe's
    output = rlx("-m", "+recipe=search", *fixed, "checkpoint.metric=train/reward", "run.steps=1")
    trials = results()["trials"]
    assert {frozenset(trial["params"]) for trial in trials} == {frozenset({"algorithm.group_size", "env.reward"})}
    failing = ["always_raises" in trial["params"]["env.reward"] for trial in trials]
    assert (len(trials), set(failing)) == (5, {True, False})
    assert [trial["state"] == "failed" for trial in trials] == failing
    assert f"Trial {failing.index(True)} failed" in output
    assert not failing[results()["best_trial"]]
    assert metrics(results()["best_folder"])[-1]["train/reward"] == results()["best_value"] > 0


@matrix
def test_a_trial_that_collapsed_loses_however_high_it_had_climbed(rlx, small):
    """The trials find the finished runs of an earlier sweep, one of which is given the curve of a collapse."""
    arguments = [*small, "run.seed=1,2", "run.steps=1", "data.validation=val.jsonl", "checkpoint.metric=train/reward"]
    rlx("-m", *arguments)
    curve = [(9.0, 1.0)] * 12 + [(0.0, 4.0)] * 6
    rows = [{"step": step, "train/reward": r, "train/entropy": e} for step, (r, e) in enumerate(curve, 1)]
    write_jsonl("run/run.seed=1/metrics.jsonl", rows)
    output = rlx(*arguments, *searching(4, "hydra.sweeper.sampler.seed=1"))
    states = {trial["params"]["run.seed"]: trial["state"] for trial in results()["trials"]}
    assert (states, output.count("This run has finished")) == ({1: "collapsed", 2: "finished"}, 4)
    assert results()["best_value"] == metrics("run/run.seed=2")[-1]["train/reward"]


@matrix
def test_a_search_ends_with_an_error_if_all_trials_fail_or_more_than_the_user_allows(rlx, small):
    search = [*small, *searching(3, RATES, "env.reward=tests.support.rewards.always_raises")]
    assert "max_failure_rate" in rlx(*search, "hydra.sweeper.max_failure_rate=0", status=1)
    assert len(trials_in()) == 2
    assert "no best trial: 3 failed" in rlx(*search, status=1)
    assert not Path("run/optimization_results.yaml").exists()


@matrix
def test_a_search_over_evaluations_with_a_database_as_its_storage(rlx, child, small):
    evaluation = ["algorithm=eval", "algorithm.prompts_per_step=1", "generation.temperature=interval(0.5,1.5)"]
    storage = ["hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.study_name=mine"]
    search = [*without("algorithm.group_size", small), *searching(3, *evaluation, *storage, "checkpoint.every=1")]
    first = child(*search)
    first.wait_until(lambda: any(Path("run").glob("*/results.json")))
    first.signal(signal.SIGKILL)
    first.result()
    rlx(*search)
    values = [metrics(trial["folder"])[-1]["val/reward"] for trial in results()["trials"]]
    assert [trial.value for trial in trials_in(storage="sqlite:///study.db")] == values
    assert (len(values), results()["best_value"]) == (3, max(values))
    assert "holds the trials of another run.dir" in rlx(*search, "run.dir=other", status=2)


@system
def test_no_planted_secret_is_in_the_study(child, small, monkeypatch):
    arguments = [*planted.plant(small, monkeypatch), *searching(1, "run.seed=range(1,9)", "run.steps=1")]
    result = child(*arguments).result()
    assert result.status == 0, result.output
    assert planted.found_in(["run"], result.output) == []


@system
def test_a_search_is_checked_before_it_starts(rlx, small):
    write("recipes/search.yaml", RECIPE)
    output = rlx(*small, *searching(7, RATES, "algorithm=glob(d*po,exclude=[dpo,diff*])", "dry_run=true"))
    assert all(text in output for text in ("7 trials in run", "maximize val/reward", "choice(dapo,dr_grpo)"))
    refusals = {
        "contradicts checkpoint.mode=max": [RATES, "hydra.sweeper.direction=minimize"],
        "contradicts checkpoint.mode=min": [RATES, "checkpoint.metric=train/loss", "hydra.sweeper.direction=maximize"],
        "algorithm.group_size=1": ["algorithm.group_size=choice(4,1)"],
        "validation.top_p=1.5": ["validation.top_p=interval(0.5,1.5)", "validation.temperature=1"],
        "missing.jsonl": ["data.train=train.jsonl,missing.jsonl"],
        "stays above 0": ["optim.lr=tag(log,interval(0,1))"],
        "varies nothing": [],
        "needs validation": [RATES, "data.validation=null"],
        "share one checkpoint.metric": ["checkpoint.metric=val/reward,train/reward"],
        "would store the secrets": ["+env.api_key=sk-0123456789abcdefghij,sk-abcdefghij0123456789"],
        "A grid needs no search": ["run.seed=1,2", "hydra/sweeper/sampler=grid"],
        "this hydra/launcher": [RATES, "hydra/launcher=submitit_local"],
        "params of its own": ["+recipe=search,quickstart"],
    }
    for message, arguments in refusals.items():
        assert message in rlx(*small, *searching(2, *arguments), status=2)
    assert not Path("run").exists()


def test_a_search_without_the_sweeper_or_with_another_release_gets_the_command_that_installs_it(rlx, monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["optuna"] == [f"hydra-optuna-sweeper=={OPTUNA_SWEEPER_RELEASE}"]
    assert "Add hydra/sweeper=optuna" in rlx("-m", "+recipe=quickstart", RATES, status=2)
    search = ["-m", "+recipe=quickstart", RATES]
    with monkeypatch.context() as patch:
        patch.setattr("importlib.metadata.version", lambda _: "1.3.0")
        output = rlx(*search, "hydra.sweeper._target_=hydra_plugins.old.OptunaSweeper", status=2)
    assert f"pip install {extras['optuna'][0]}" in output
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["sweeper"], "optuna.yaml", raising=False)
    assert f"pip install {extras['optuna'][0]}" in rlx(*search, "hydra/sweeper=optuna", status=2)
    assert not list(Path().iterdir())
