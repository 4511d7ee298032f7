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
