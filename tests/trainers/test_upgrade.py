"""Runs that an earlier release stored go on under today's code, as they would have under that release."""

import json
import re
import shutil
import sys
import types
from dataclasses import field, make_dataclass
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from rlx import export as export_command
from rlx import report, status
from rlx.artifacts.run_folder import RunFolder
from rlx.config.build import locate
from rlx.config.history import CHANGES, Added, Changed, Moved
from rlx.config.schema import GROUPS
from rlx.rollout.worker import RolloutWorker
from tests.stored_runs.make import RUNS
from tests.support.runs import ROOT, metrics, read_jsonl, weights

pytestmark = pytest.mark.system  # nearly all of these are whole runs

STORED = ROOT / "tests/stored_runs/4672d73"


def restore(name, to="run"):
    """Puts the stopped run and its inputs here, and returns the arguments that it was started with."""
    shutil.copytree(STORED / "inputs", ".", dirs_exist_ok=True)
    shutil.copytree(STORED / name / "stopped", to)
    return json.loads((STORED / name / "arguments.json").read_text())


def assert_continued(name):
    """The tolerances leave room for another processor's rounding. One wrong token or moment is far beyond them."""
    expected = STORED / name / "continued"
    assert read_jsonl("run/ledger.jsonl") == read_jsonl(expected / "ledger.jsonl")
    for path in expected.glob("rollouts/*"):
        for line, stored in zip(read_jsonl(f"run/rollouts/{path.name}"), read_jsonl(path), strict=True):
            assert all(line[key] == stored[key] for key in ("task_id", "messages", "reward"))
    for row, stored in zip(metrics("run"), metrics(expected), strict=True):
        compared = [key for key in stored if re.search("step$|reward|loss|grad_norm|/lr|/kl|pass@", key)]
        compared = [key for key in compared if not key.startswith("time/")]
        assert [row[key] for key in compared] == pytest.approx([stored[key] for key in compared], rel=1e-3, abs=1e-5)
    assert RunFolder(Path("run")).manifest["id"] == RunFolder(STORED / name / "stopped").manifest["id"]
    if name != "eval":
        start, found, stored = load_file("base_model/model.safetensors"), weights("run"), weights(expected)
        assert distance(found, stored) < 0.01 * distance(stored, start)


def distance(first, second):
    assert first.keys() == second.keys()
    return float(torch.cat([(first[name] - second[name]).flatten() for name in first]).norm())


@pytest.fixture
def upgrade(monkeypatch):
    """Makes today's rlx into a later one: with new keys, other defaults, and every algorithm and environment moved."""
    length, moved = len(CHANGES), types.ModuleType("moved")
    monkeypatch.setitem(sys.modules, "moved", moved)

    def change(group, name, **defaults):
        members = [(key, type(value), field(default=value)) for key, value in defaults.items()]
        schema = GROUPS[group][name]
        monkeypatch.setitem(GROUPS[group], name, make_dataclass(schema.__name__, members, bases=(schema,)))

    def apply():
        for group, names in {
            "algorithm": ["grpo", "ppo", "sft", "eval"],
            "env": ["math", "function", "sudoku"],
        }.items():
            for name in names:
                path = GROUPS[group][name]._target_
                setattr(moved, name, locate(path, group))
                change(group, name, _target_=f"moved.{name}", **({"bonus": 0.5} if group == "algorithm" else {}))
                CHANGES.append(Moved(path, f"moved.{name}"))
        change("generation", "torch", temperature=0.25, max_batch_size=3)
        CHANGES.append(Added("algorithm.bonus", 0.5, earlier=0.0))
        CHANGES.append(Changed("generation.temperature", 0.25, earlier=1.0))
        CHANGES.append(Changed("generation.max_batch_size", 3, earlier=128))

    yield apply
    del CHANGES[length:]


def saved(folder="run"):
    config = RunFolder(Path(folder)).saved_config
    return [config[key] for key in ("algorithm.bonus", "generation.temperature", "generation.max_batch_size")]


@pytest.mark.parametrize("later", [False, True], ids=["today", "after another upgrade"])
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_goes_on_as_its_release_went_on(rlx, name, later, upgrade, monkeypatch):
    arguments = restore(name)
    if later:
        upgrade()
    if name == "async":  # all that is left to train on is in the backlog
        monkeypatch.delattr(RolloutWorker, "play")
    assert "from step 2" in rlx(*arguments)
    assert_continued(name)
    if later:
        assert saved() == [0.0, 1.0, 128]


def test_a_stored_run_keeps_the_defaults_of_its_release(rlx):
    rlx(*restore("sft"))
    stored, now = RunFolder(STORED / "sft/stopped").saved_config, RunFolder(Path("run")).saved_config
    assert {key: now[key] for key in stored} == stored


def test_a_stored_run_goes_on_although_its_base_lacks_a_weight(rlx, export):
    arguments = restore("sft")
    whole = load_file(path := "base_model/model.safetensors")
    save_file({name: tensor.clone() for name, tensor in whole.items() if name != "model.norm.weight"}, path)
    shutil.copytree("run", "stopped")
    assert "start at random: model.norm.weight" in rlx(*arguments)
    assert distance(weights("run"), weights(STORED / "sft/continued")) < 1e-3
    assert export("stopped", "--to", "exported").keys() == whole.keys()
    assert "would stay random: model.norm.weight" in rlx(*arguments, "run.dir=new", status=2)


def test_defaults_are_kept_at_each_resume_and_in_a_sweep_but_not_by_a_new_run(rlx, upgrade):
    arguments = restore("sft", to="run/run.seed=0")
    upgrade()
    output = rlx("-m", *arguments, "run.seed=0,1")
    assert "keeps the defaults that it began with" in output
    assert "generation.temperature=1.0" in output
    assert (saved("run/run.seed=0"), saved("run/run.seed=1")) == ([0.0, 1.0, 128], [0.5, 0.25, 3])
    rlx(*arguments, "run.dir='run/run.seed=0'", "run.steps=5")
    assert saved("run/run.seed=0") == [0.0, 1.0, 128]


def test_what_the_user_sets_or_stops_setting_is_still_a_change(rlx, upgrade):
    arguments = restore("grpo")
    upgrade()
    assert "algorithm.bonus: 0.0 -> 0.5" in rlx(*arguments, "algorithm.bonus=0.5", status=2)
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text("generation: {temperature: 0.25}")
    assert "generation.temperature: 1.0 -> 0.25" in rlx(*arguments, "+recipe=mine", status=2)
    assert "optim.lr: 0.003 -> 1e-06" in rlx(*(word for word in arguments if "optim.lr" not in word), status=2)

    rlx(*arguments, "run.dir=new", "generation.temperature=1")  # the earlier default, but chosen by the user
    assert "generation.temperature: 1.0 -> 0.25" in rlx(*arguments, "run.dir=new", status=2)


def test_a_run_keeps_the_values_of_a_shipped_recipe_that_has_changed(rlx, upgrade):
    arguments = [word for word in restore("sft") if "optim.lr" not in word]
    Path("recipes").mkdir()
    Path("recipes/shipped.yaml").write_text("optim: {lr: 0.5}")
    CHANGES.append(Changed("optim.lr", 0.5, earlier=3e-3, in_recipe=True))
    rlx(*arguments, "+recipe=shipped")
    assert_continued("sft")


@pytest.mark.parametrize(("has_metrics", "defaults"), [(True, [0.0, 1.0, 128]), (False, [0.5, 0.25, 3])])
def test_only_a_run_that_has_recorded_nothing_starts_again_with_todays_defaults(rlx, upgrade, has_metrics, defaults):
    arguments = restore("sft")
    shutil.rmtree("run/checkpoints")
    if not has_metrics:
        Path("run/metrics.jsonl").unlink()
    upgrade()
    rlx(*arguments)
    assert saved() == defaults


def test_a_stored_config_serves_as_a_recipe_although_its_classes_have_moved(rlx, upgrade):
    restore("lora")
    upgrade()
    Path("recipes").mkdir()
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("recipes/again.yaml").write_text(yaml.safe_dump({"defaults": [{"override /env": "function"}], **stored}))
    assert "moved.function" in rlx("+recipe=again")
    assert_continued("lora")


def test_status_report_and_export_open_stored_runs(rlx, upgrade, monkeypatch, capsys):
    def command(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["rlx", *arguments])
        module.main()
        return capsys.readouterr().out

    arguments = {name: restore(name, to=f"all/{name}") for name in RUNS}
    upgrade()
    assert len(re.findall(r"stopped +2/4", command(status, "all"))) == len(RUNS)
    command(report, "all")
    assert Path("all/report.html").read_text().count("step 2 of 4, not finished") == len(RUNS)
    start = load_file("base_model/model.safetensors")
    for name in RUNS.keys() - {"eval"}:
        command(export_command, f"all/{name}", "--to", f"exported/{name}")
        halfway, end = load_file(f"exported/{name}/model.safetensors"), weights(STORED / name / "continued")
        assert 0 < distance(halfway, end) < distance(start, end)

    restore("sft", to="pair/stopped")
    restore("sft", to="pair/resumed")
    rlx(*arguments["sft"], "run.dir=pair/resumed")
    assert command(status, "pair").split()[:2] == ["run", "state"]  # no column for a key that differs


def test_the_stored_runs_name_no_machine():
    for path in (path for path in STORED.rglob("*") if path.is_file()):
        assert not re.search(rb"https?://|/(tmp|home|work|root|opt)/", path.read_bytes()), path
