"""Presets, recipes, site profiles and stored configs, as Hydra composes them."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rlx.config.compose import load_config
from rlx.config.schema import GROUPS, flatten, to_dict
from rlx.config.store import CONF_DIR, preset_files
from rlx.config.stored_config import stored_config_text
from rlx.errors import UserError
from tests.support.configs import checked, write
from tests.support.runs import ROOT, metrics

QUICK = "+recipe=quickstart"


@pytest.mark.parametrize(
    ("first_line", "flags"),
    [("defaults: [prompts, _self_]", ["--config-dir", "conf"]), ("defaults: [math]", []), ("", [])],
)
def test_an_environments_preset_gives_it_its_arguments(first_line, flags):
    write("conf/env/shop.yaml", f"{first_line}\n_target_: shop.Shop\nbudget: 20\ntimeout: 5.0\nprices: {{}}")
    env = checked("+recipe=grpo_tools", *flags, "env=shop").env
    assert to_dict(env) == {"_target_": "shop.Shop", "budget": 20, "timeout": 5.0, "prices": {}}


def test_presets_are_found_in_conf_and_replace_shipped_ones(rlx):
    write("conf/config.yaml", "of: another Hydra program")
    write("conf/algorithm/mine.yaml", "defaults: [dapo, _self_]\nclip_low: 0.1")
    write("conf/algorithm/gspo.yaml", "kl_coef: 0.5")
    config = load_config([QUICK, "algorithm=mine"])
    assert (config.algorithm_choice, config.algorithm.clip_low, config.algorithm.clip_high) == ("mine", 0.1, 0.28)
    algorithm = load_config([QUICK, "algorithm=gspo"]).algorithm
    assert (algorithm.name, algorithm.loss, algorithm.kl_coef) == ("grpo", "clipped", 0.5)
    write("other/algorithm/mine.yaml", "clip_low: 0.15")
    assert checked(QUICK, "algorithm=mine", "--config-dir=other").algorithm.clip_low == 0.15
    assert ", mine" in rlx("--help")


def test_a_preset_cannot_take_the_name_of_a_built_in_option():
    write("conf/env/sudoku.yaml", "size: 6")
    with pytest.raises(UserError, match="name of a built-in option"):
        load_config([QUICK, "env=sudoku"])


def test_a_recipe_may_name_a_search_path():
    write("team/algorithm/ours.yaml", "defaults: [grpo]\nclip_low: 0.1")
    write("recipes/mine.yaml", "defaults: [quickstart, override /algorithm: ours]\nhydra: {searchpath: [file://team]}")
    assert checked("+recipe=mine").algorithm.clip_low == 0.1


@pytest.mark.parametrize(
    ("group", "name", "key", "value"),
    [
        ("algorithm", "dapo", "clip_high", 0.28),
        ("policy", "fsdp_offload", "cpu_offload", True),
        ("generation", "vllm_fp8", "is_quantized", True),
        ("env", "sudoku_6x6", "size", 6),
        ("cluster", "ray_running", "address", "auto"),
    ],
)
def test_each_group_has_a_shipped_preset_that_works_as_a_copy(group, name, key, value):
    write(f"conf/{group}/copy.yaml", preset_files(group, CONF_DIR)[name].read_text())
    assert getattr(getattr(load_config([QUICK, f"{group}=copy"]), group), key) == value


@pytest.mark.parametrize(
    ("base", "group", "option"), [("quickstart", "algorithm", "eval"), ("grpo_tools", "env", "math")]
)
def test_a_recipe_swaps_an_option_of_its_base_as_the_command_line_does(base, group, option, caplog):
    write("recipes/mine.yaml", f"defaults: [{base}, override /{group}: {option}]\nrun: {{name: {base}}}")
    config = load_config(["+recipe=mine"])
    assert f"With {group}={option}, these keys of the recipe no longer apply" in caplog.text
    assert config == load_config([f"+recipe={base}", f"{group}={option}"])


def test_a_recipe_has_variables_and_arithmetic():
    write(
        "recipes/mine.yaml",
        "defaults: [quickstart]\nvars: {seq: 512}\nmodel:\n  max_seq_len: ${mul:${vars.seq},2}\n"
        "generation:\n  max_new_tokens: ${div:${vars.seq},4}",
    )
    config = load_config(["+recipe=mine", "vars.seq=100"])
    assert (config.model.max_seq_len, config.generation.max_new_tokens) == (200, 25)
    with pytest.raises(UserError, match=r"Nothing refers to \$\{vars.sq\}. Did you mean seq\?"):
        load_config(["+recipe=mine", "vars.sq=100"])
    with pytest.raises(UserError, match="goes below `vars:`"):
        load_config([QUICK, "seq=512"])


@pytest.mark.parametrize("arguments", ["hydra.run.dir=out", "-m hydra.sweep.dir=out", "+recipe=mine"])
def test_hydras_folders_are_refused(rlx, arguments):
    write("recipes/mine.yaml", "defaults: [quickstart]\nhydra: {run: {dir: out}}")
    assert "Set run.dir" in rlx("model.name=org/model", *arguments.split(), status=2)
    assert not Path("out").exists()


def test_the_model_of_a_sweeps_member_is_named_as_rlx_prints_it(rlx):
    models = ["runs/lr/optim.lr=0.0003/model", "runs/lr/optim.lr=3e-06,run.seed=1/model"]
    for model in models:
        write(f"{model}/config.json", "{}")
    assert checked(QUICK, f"model.name={models[1]}").model.name == models[1]
    output = rlx(QUICK, "-m", f"model.name={','.join(models)}", "dry_run=true")
    assert [line.split()[1] for line in output.splitlines() if line.startswith("model ")] == models


SITE = r"""
account: ${oc.env:ACCOUNT}
gpus_per_node: 8
sbatch: {mem: 0, comment: "${run.name}"}
setup: ['export A=${HOME}/a B=${B:-b} C=\${C} D=${oc.env:SET_BY_A_MODULE}']
"""


def test_a_site_profile_interpolates_and_leaves_the_shells_variables(rlx, monkeypatch):
    monkeypatch.setenv("ACCOUNT", "physics")
    write("sites/default.yaml", SITE)
    arguments = [QUICK, "cluster=slurm", "run.name=trial", "+cluster.sbatch.mem=9G"]
    cluster = load_config(arguments).cluster
    assert (cluster.account, cluster.sbatch) == ("physics", {"mem": "9G", "comment": "trial"})
    monkeypatch.setenv("PATH", "")
    script = rlx(*arguments, "dry_run=true")
    assert "\nexport A=${HOME}/a B=${B:-b} C=\\${C} D=${SET_BY_A_MODULE}\n" in script
    assert "# On the command line of sbatch: --account=" in script


def test_a_site_is_chosen_by_its_key_or_as_a_group_and_only_under_slurm(rlx):
    write("sites/default.yaml", "qos: low")
    write("sites/big.yaml", "qos: high\ngpus_per_node: 8")
    write("recipes/mine.yaml", "defaults: [quickstart, override /cluster: slurm, override /site: big]")
    assert load_config(["+recipe=mine"]).cluster.qos == "high"
    assert load_config(["+recipe=mine", "cluster=local"]).cluster.gpus_per_node is None
    printed = yaml.safe_load(rlx(QUICK, "--cfg", "job", "cluster=slurm", "cluster.site=big"))
    assert (printed["cluster"]["qos"], printed["cluster"]["gpus_per_node"]) == ("high", 8)


@pytest.mark.parametrize("option", GROUPS["algorithm"])
def test_a_runs_config_is_the_same_run_again(option, caplog):
    arguments = ["model.name=org/model", "data.train=generated", f"algorithm={option}", r"data.system_prompt='\${a}'"]
    needs = {"distill": ["algorithm.teacher=org/teacher"], "grpo": ["env=tools", "logger=tensorboard"]}
    config = load_config([*arguments, "run.dir=out", *needs.get(option, [])])
    write("run/config.yaml", stored_config_text(config))
    caplog.clear()
    assert checked("--config-path", "run") == config
    assert not caplog.records


@pytest.mark.parametrize(
    ("run", "option"), [("async", "grpo"), ("ppo", "ppo"), ("sft", "sft"), ("eval", "eval"), ("grpo", "grpo")]
)
def test_the_first_releases_config_is_the_same_run_again(run, option):
    stored_runs = ROOT / "tests/stored_runs/4672d73"
    shutil.copytree(stored_runs / "inputs", Path(), dirs_exist_ok=True)
    text = (stored_runs / run / "stopped/config.yaml").read_text()
    write("recipes/again.yaml", text)
    config = load_config(["+recipe=again"])
    assert (config.algorithm.name, config.optim.decay_norms) == (option, True)
    stored = {key: value for key, value in flatten(yaml.safe_load(text)).items() if not key.endswith("_target_")}
    found = flatten(to_dict(config))
    assert {key: found[key] for key in stored} == stored


@pytest.mark.system
def test_bash_completes_recipes_options_and_keys(rlx):
    def completions(word):
        words = shlex.join([sys.executable, "-m", "rlx", word])
        return f'COMP_WORDS=({words}); COMP_LINE="{words}"; COMP_POINT=999; _rlx_completion; echo "${{COMPREPLY[@]}}"'

    script = "\n".join([rlx("-sc", "install=bash"), *map(completions, ["+recipe=quick", "algorithm=da", "optim.l"])])
    output = subprocess.check_output(["bash", "-c", script], text=True, env=os.environ)
    assert output.split() == ["+recipe=quickstart", "algorithm=dapo", "optim.lr="]


def test_a_run_with_a_preset_resumes_by_its_config_and_notices_an_edit_of_the_preset(rlx, small):
    write("conf/algorithm/mine.yaml", "advantage_normalization: none")
    rlx(*small, "algorithm=mine", "run.steps=1")
    write("conf/algorithm/mine.yaml", "advantage_normalization: batch")
    assert "advantage_normalization: none -> batch" in rlx(*small, "algorithm=mine", status=2)
    rlx("+recipe=run/config.yaml", "run.steps=2")
    assert metrics("run")[-1]["step"] == 2


def error_of(*arguments):
    with pytest.raises(UserError) as raised:
        load_config([QUICK, *arguments])
    return str(raised.value)


def test_a_built_in_target_chooses_its_option_or_is_refused():
    write("conf/algorithm/old.yaml", "_target_: rlx.trainers.ppo.PpoTrainer\ngamma: 0.5")
    write("conf/algorithm/which.yaml", "_target_: rlx.trainers.supervised.train")
    write("conf/cluster/queue.yaml", "_target_: rlx.cluster.slurm.allocation.allocation")
    config = load_config([QUICK, "algorithm=old", "cluster=queue"])
    assert (config.algorithm.name, config.algorithm.gamma, bool(config.cluster.submit)) == ("ppo", 0.5, True)
    assert "sft and dpo and rm. Say which" in error_of("algorithm=which")
    assert "choose algorithm=rm" in error_of("algorithm=sft", "algorithm._target_=rlx.trainers.supervised.RmTrainer")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("dapo", "defaults: [dapo, _self_]", "extends itself"),
        ("mine", "defaults: [other]", "extends itself"),
        ("mine", "defaults: dapo", "must be a list"),
        ("mine", "", "sets no key of algorithm"),
        ("mine", "# @package _group_\nkl_coef: 1", "no `# @package` line"),
    ],
)
def test_a_broken_preset_is_named(name, text, message):
    write(f"conf/algorithm/{name}.yaml", text)
    write("conf/algorithm/other.yaml", "defaults: [mine]")
    with pytest.raises(UserError, match=message):
        load_config([f"algorithm={name}"])


def test_a_loggers_preset_may_build_on_a_built_in_one():
    write("conf/logger/team.yaml", "defaults: [wandb, _self_]\nproject: ours")
    assert load_config([QUICK, "logger=team"]).logger["wandb"].project == "ours"


def test_the_keys_of_a_users_preset_stay_and_go_with_it():
    write("conf/env/shop.yaml", "_target_: shop.Shop")
    write("recipes/mine.yaml", "defaults: [quickstart, override /env: shop, _self_]\nenv: {size: 5, budget: 3}")
    assert load_config(["+recipe=mine", "env=shop"]).env.extra_arguments == {"size": 5, "budget": 3}
    assert load_config(["+recipe=mine", "env=math"]).env.extra_arguments == {}


def test_a_site_sees_the_runs_name_and_keeps_the_shells_defaults():
    line = "echo ${now:-x} ${max:-4} ${sub:0:3} ${oc.env:T} ${HOME}"
    write("sites/c.yaml", f"account: ${{run.name}}\nmax_requeues: ${{mul:2,3}}\nsetup: ['{line}']")
    cluster = load_config([QUICK, "cluster=slurm", "site=c"]).cluster
    assert (cluster.account, cluster.max_requeues, cluster.setup) == ("quickstart", 6, [line])
    write("sites/d.yaml", "setup: ['export D=${run.dir}']")
    assert "Set run.dir" in error_of("cluster=slurm", "site=d")


def test_a_stored_config_keeps_its_site(monkeypatch):
    monkeypatch.setenv("T", "t")
    write("sites/c.yaml", "setup: ['export Z=${oc.env:T} W=${HOME}']")
    write("sites/default.yaml", "sbatch: {constraint: other}")
    write("again.yaml", stored_config_text(load_config([QUICK, "cluster=slurm", "site=c"])))
    cluster = load_config(["+recipe=again.yaml"]).cluster
    assert (cluster.site, cluster.sbatch) == ("c", {})
    assert cluster.setup[0].endswith(" W=${HOME}")


def test_a_recipes_service_replaces_the_sites_and_a_single_key_changes_it():
    write("sites/default.yaml", "services: {s: {command: theirs, port: 2, where: each, variables: {A: b}}}")
    mine = "{command: mine, port: 1, variables: {C: d}}"
    write("recipes/mine.yaml", f"defaults: [quickstart, _self_]\ncluster: {{services: {{s: {mine}}}}}")
    assert load_config(["+recipe=mine", "cluster=slurm"]).cluster.services == {"s": yaml.safe_load(mine)}
    service = load_config([QUICK, "cluster=slurm", "cluster.services.s.port=3"]).cluster.service_configs["s"]
    assert (service.command, service.port, service.where) == ("theirs", 3, "each")


def test_a_rewards_argument_may_have_the_name_of_a_judges_key():
    rewards = "{a: {_target_: my.A, model: 3}, b: {_target_: my.B, model: {_target_: my.Helper}}}"
    write("recipes/mine.yaml", f"defaults: [quickstart, _self_]\nrewards: {rewards}")
    a, b = load_config(["+recipe=mine"]).rewards.values()
    assert (a.extra_arguments, b.extra_arguments) == ({"model": 3}, {"model": {"_target_": "my.Helper"}})


def test_slips_that_hydra_would_pass_or_crash_on_are_named():
    write("recipes/mine.yaml", "defaults: [quickstart, _self_]\nvars: {opt: {lr: 0.1}}\noptim:\n  lr: ${vars.opt.lr}")
    with pytest.raises(UserError, match=r"Did you mean opt\.lr\b"):
        load_config(["+recipe=mine", "vars.opt.lrr=0.5"])
    assert "has no signature" in error_of("+logger.x._target_=builtins.dict")
    assert "Remove _convert_" in error_of("+logger.x={_target_:json.JSONDecoder,_convert_:all}")
    assert load_config([QUICK, "~data.sources"]).data.sources == {}


def test_a_sweep_takes_a_glob_of_options(rlx, small):
    output = rlx("-m", *small, "algorithm=glob(d*_grpo,exclude=diffu*)", "dry_run=true")
    assert [line.split()[1] for line in output.splitlines() if line.startswith("algorithm ")] == ["dr_grpo,"]
