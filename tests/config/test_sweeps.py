import re
from pathlib import Path

import pytest
import yaml

from rlx import runner
from rlx.artifacts.run_folder import new_run_dir
from rlx.config.stored_config import stored_config_text
from tests.support.configs import write
from tests.support.runs import metrics, weights


@pytest.mark.system
def test_each_member_has_a_folder_named_by_its_overrides_and_a_second_sweep_adds_to_them(rlx, small):
    rlx(*small, "-m", "optim.lr=1e-3,2e-3", "run.seed=1,2", "run.steps=1")
    names = [f"optim.lr={lr},run.seed={seed}" for lr in (0.001, 0.002) for seed in (1, 2)]
    assert sorted(path.name for path in Path("run").glob("*/")) == names
    assert len({weights(f"run/{name}")["model.norm.weight"].sum().item() for name in names}) == 4
    assert yaml.safe_load(Path("run", names[3], "config.yaml").read_text())["optim"]["lr"] == 0.002

    output = rlx(*small, "optim.lr=1e-3,2e-3", "run.seed=1,3", "run.steps=1", "-m")
    assert (output.count("This run has finished"), output.count("Finished 1 steps")) == (2, 2)


def test_a_sweep_with_one_bad_member_starts_nothing(rlx, small):
    assert "algorithm.group_size=1" in rlx("-m", *small, "algorithm.group_size=4,1", status=2)
    assert "missing.jsonl" in rlx("-m", *small, "data.train=train.jsonl,missing.jsonl", status=2)
    assert not Path("run").exists()


@pytest.mark.system
def test_a_member_that_fails_does_not_stop_the_others(rlx, small):
    rewards = "env.reward=tests.support.rewards.always_raises,tests.support.rewards.vowels"
    assert "This member of the sweep failed" in rlx("-m", *small, rewards, status=2)
    assert len(metrics("run/env.reward=tests.support.rewards.vowels")) == 3


def test_a_dry_sweep_prints_every_plan_and_writes_nothing(rlx):
    output = rlx("+recipe=quickstart,grpo_math", "-m", "model.name=a/b,c/d", "dry_run=true")
    assert len({line for line in output.splitlines() if line.startswith("run ")}) == 4
    assert not list(Path().iterdir())


@pytest.mark.system
def test_a_sweep_without_a_folder_gets_one_under_runs(rlx, small):
    rlx("-m", *small, "run.dir=null", "run.name=mine", "run.steps=1", "run.seed=1,2")
    [sweep] = Path("runs").iterdir()
    assert sweep.name.startswith("mine-")
    assert [len(metrics(sweep / f"run.seed={seed}")) for seed in (1, 2)] == [1, 1]


def test_runs_that_start_together_get_different_folders(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "frozen")
    assert len({new_run_dir("same") for _ in range(20)}) == 20


def planned(output):
    """The name and the folder of each run in the plans of a dry sweep."""
    return re.findall(r"^run +(\S+) in ([^\s]+)", output, re.MULTILINE)


@pytest.mark.system
def test_a_member_keeps_its_folder_when_a_later_sweep_varies_other_keys(rlx, monkeypatch):
    def launch(config, command):
        folders.append(Path(config.run.dir).name)
        write(f"{config.run.dir}/config.yaml", stored_config_text(config))

    def sweep(*arguments):
        folders.clear()
        rlx("+recipe=quickstart", "-m", "run.dir=sweep", *arguments)
        return folders

    folders = []
    monkeypatch.setattr(runner, "try_out", lambda config: None)  # these folders hold nothing but their configs
    monkeypatch.setattr(runner, "launch", launch)
    assert sweep("algorithm=gspo", "run.seed=1,2") == ["run.seed=1", "run.seed=2"]
    assert sweep("algorithm=grpo,gspo", "run.seed=1", "run.steps=9") == ["algorithm=grpo,run.seed=1", "run.seed=1"]
    assert sweep("algorithm=grpo", "run.seed=1,3") == ["algorithm=grpo,run.seed=1", "algorithm=grpo,run.seed=3"]
    assert sweep("algorithm=gspo", "run.seed=1,2,3") == ["run.seed=1", "run.seed=2", "algorithm=gspo,run.seed=3"]


def test_each_member_resolves_hydras_values_for_itself(rlx):
    arguments = ["+recipe=quickstart", "-m", "algorithm=grpo,dapo", "dry_run=true"]
    output = rlx(*arguments, "run.name=${hydra:runtime.choices.algorithm}", "run.dir=out/${now:%f}")
    assert [name for name, _ in planned(output)] == ["grpo/algorithm=grpo", "dapo/algorithm=dapo"]
    assert "A sweep has one run.dir" in rlx(*arguments, "run.dir=out/${algorithm.clip_high}", status=2)


def test_a_sweep_over_recipes_runs_the_sweep_of_each(rlx, monkeypatch):
    for name, swept in {"rates": "optim.lr: '0.1,0.2'", "seeds": "run.seed: '7,8'"}.items():
        write(f"recipes/{name}.yaml", f"defaults: [quickstart]\nhydra: {{sweeper: {{params: {{{swept}}}}}}}")
    runs = {}

    def launch(config, command):
        runs[config.run.dir] = config.optim.lr, config.run.seed

    monkeypatch.setattr(runner, "launch", launch)
    rlx("-m", "+recipe=rates,seeds", "run.dir=out")
    assert runs == {
        "out/optim.lr=0.1,recipe=rates": (0.1, 0),
        "out/optim.lr=0.2,recipe=rates": (0.2, 0),
        "out/recipe=seeds,run.seed=7": (1e-5, 7),
        "out/recipe=seeds,run.seed=8": (1e-5, 8),
    }
