"""What a Slurm submission takes of the project and of the shell."""

import subprocess
from pathlib import Path

import pytest

from rlx.cluster.slurm import freeze as freezing
from rlx.cluster.slurm.commands import slurm
from rlx.cluster.slurm.freeze import freeze
from rlx.cluster.slurm.job import Frozen
from rlx.config.secrets import Secrets
from rlx.errors import UserError
from tests.support import planted
from tests.support.configs import checked, write


def frozen_work(**options):
    freeze(frozen := Frozen(Path("runs/one/slurm/first").absolute()), **options)
    return frozen.work


def fate(work, name):
    path = work / name
    return "left out" if not path.exists() else "copied" if path.resolve().is_relative_to(work) else "linked"


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=n", "-c", "user.email=n@localhost", *arguments], check=True)


def test_what_git_would_track_is_copied_with_its_edits_and_modes():
    copied = [
        "edited.py",
        "new.lean",
        "private/grade",
        ".hooks/check.py",
        "inner/code.py",
        "tool/config.json",
        "é b.py",
    ]
    linked = ["ignored.py", "outputs/a.json", "train.jsonl", "inner/build/b.py", "models/m/tokenizer_config.json"]
    for name in (*copied, *linked, "deleted.py"):
        write(name, "first")
    write(".gitignore", "ignored.py\noutputs/\n")
    write("inner/.gitignore", "build/\n")
    git("init", "-q")
    git("init", "-q", "inner")
    git("add", "edited.py", "deleted.py", "train.jsonl")
    git("commit", "-qm", "First")
    write("edited.py", "uncommitted")
    Path("deleted.py").unlink()
    modes = {"private": 0o700, "private/grade": 0o750, "edited.py": 0o600, ".": 0o710}
    for name, mode in modes.items():
        Path(name).chmod(mode)
    work = frozen_work()
    assert {name: fate(work, name) for name in copied + linked} == dict.fromkeys(copied, "copied") | dict.fromkeys(
        linked, "linked"
    )
    assert ((work / "edited.py").read_text(), fate(work, "deleted.py")) == ("uncommitted", "left out")
    assert {name: (work / name).stat().st_mode & 0o777 for name in modes} == modes


@pytest.mark.parametrize("ignored", [None, "", "data/\n.env\n*.json\n"])
def test_no_file_of_credentials_is_copied_or_linked(ignored, caplog):
    Secrets.of({"env.api_key": "planted-known-value"}).activate()
    secret = planted.FILES | {
        "notes.md": "Use planted-known-value.",
        "secrets/judge": "planted-",
        "data/deep/er/service-account.json": "planted-",
        "data/server.pem": "-----BEGIN PRIVATE KEY-----\nplanted0123456789\n-----END PRIVATE KEY-----",
        ".cache/huggingface/token": "planted-",
        "secrets.yaml": "judge: planted-value",
        "spaced.yaml": 'password: "planted pass phrase"',
        "signs.yaml": "password: planted#$pass^123  # ours",
        "bot.yaml": "token: planted0a1b2c3d4e5f",
        "notebook.ipynb": r'{"source": ["api_key = \"planted-123456\""]}',
    }
    harmless = {
        "data/rows.jsonl": '{"password": "in-the-data-1"}',
        "tokens.txt": "a b c",
        "settings.yaml": "max_tokens: 100000000\napi_key: ${oc.env:JUDGE_API_KEY}\nprompt_key: question",
        "env.py": "token = tokenizer.eos_token",
        "secrets/__init__.py": "",
    }
    for name, text in (secret | harmless).items():
        write(name, text)
    Path("innocent").symlink_to(".env")
    if ignored is not None:
        write(".gitignore", ignored)
        git("init", "-q")
        git("remote", "add", "origin", "https://me:planted-remote@host.invalid/repository")
    work = frozen_work()
    assert [name for name in (*secret, "innocent", ".git") if fate(work, name) != "left out"] == []
    assert {name: (work / name).read_text() for name in harmless} == harmless
    assert all(name.removesuffix("/config") in caplog.text for name in secret)


def test_a_file_that_only_resembles_one_of_credentials_is_frozen(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    Secrets.of({"env.api_key": "not-needed", "env.secret": "ground_truth"}).activate()
    ordinary = {
        "grader.yaml": "answer_key: ground_truth_answer_v2\ncache_key: 0a1b2c3d4e5f6a7b8c9d",
        "format.json": '{"reasoning_token": "reasoning_begin"}',
        "judge.yaml": "api_key: not-needed\nopenai_api_key: 'EMPTY'\nhf_token: <your token>",
        "serve.sh": 'export API_KEY="$(cat ~/key)"\nserve --api-key $API_KEY',
        "system.txt": "Connect to postgres://user:password@localhost/db\nPassword: swordfish",
        "tools.json": '{"example": "Authorization: Bearer YOUR-TOKEN", "password": "What the user typed"}',
        "tasks/secrets/words.txt": "apple\nelephant\nice-cream",
        "tasks/secrets.json": '{"first_level": ["elephant", 12]}',
        "tasks/wordle/env.yaml": "max_turns: 6",
        "reward.py": 'key = "ground_truth_answer_v1"\nAPI_KEY=os.environ["KEY"]',
    }
    for name, text in ordinary.items():
        write(name, text)
    work = frozen_work()
    assert [name for name in ordinary if fate(work, name) != "copied"] == []


def test_code_is_frozen_beside_files_that_are_named_like_a_runs_or_a_models():
    code = ["bench/score.py", "graders/rm/score.py", "added/lib/score.sh"]
    for name in (*code, "bench/run.json", "graders/rm/tokenizer_config.json", "added/run.json", "runs/old/run.json"):
        write(name, "first")
    git("init", "-q")
    git("add", "added")
    work = frozen_work()
    assert [fate(work, name) for name in (*code, "runs/old/run.json")] == ["copied"] * 3 + ["linked"]


def test_ignored_data_of_any_size_is_linked(monkeypatch):
    monkeypatch.setattr(freezing, "_MAX_ENTRIES", 20)
    monkeypatch.setattr(freezing, "_MOST_SEARCHED", 10)
    for name in (*(f"data/images/{number}.jpg" for number in range(30)), "data/more/.env"):
        write(name, "")
    write(".gitignore", "data/\n")
    git("init", "-q")
    work = frozen_work()
    assert [fate(work, name) for name in ("data/images/7.jpg", "data/more/.env")] == ["linked", "left out"]


def test_a_whole_mapping_or_list_of_the_cluster_may_come_from_a_variable(rlx, monkeypatch):
    values = {"sbatch": "{constraint: dummy}", "setup": "[module load dummy]", "partitions": "{dummy: '1:00:00'}"}
    values["services"] = "{box: {command: serve, port: 1, image: dummy.sqsh}}"
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    write("recipes/mine.yaml", "cluster:" + "".join(f"\n  {n}: ${{oc.decode:${{oc.env:{n}}}}}" for n in values))
    output = rlx("+recipe=[quickstart,mine]", "cluster=slurm", "dry_run=true")
    assert "On the command line of sbatch: --constraint=" in output
    assert "dummy" not in output[output.index("#!/bin/bash") :]


def test_a_file_that_the_job_needs_is_linked_if_it_spells_out_a_secret(caplog):
    write("reward.py", "API_KEY = 'dummy-value'")
    write("configs/gym.yaml", "api_key: dummy-value")
    work = frozen_work(settings={"env.configs": ["configs/gym.yaml"]})
    assert [fate(work, name) for name in ("reward.py", "configs/gym.yaml")] == ["linked", "linked"]
    assert "linked and not frozen: configs/gym.yaml, reward.py" in caplog.text


def test_a_key_that_names_a_file_of_credentials_needs_its_absolute_path():
    write("credentials.json", "{}")
    with pytest.raises(UserError, match=r"env\.login=\./credentials\.json is a file of credentials"):
        frozen_work(settings={"env.other": str(Path("credentials.json").absolute()), "env.login": "./credentials.json"})


def test_sbatchs_variables_fill_only_what_is_unset(monkeypatch, capsys):
    exported = {"ACCOUNT": "0123", "PARTITION": "theirs", "TIMELIMIT": "1:00:00", "GPUS_PER_NODE": "h100:4"}
    exported |= {"RESERVATION": "ours", "MEM_PER_CPU": "1G", "ARRAY_INX": "1-9"}
    for name, value in exported.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    cluster = checked("+recipe=quickstart", "cluster=slurm", "cluster.partition=mine", "cluster.sbatch.mem=9G").cluster
    assert (cluster.account, cluster.partition, cluster.time, cluster.gpus_per_node) == ("0123", "mine", "1:00:00", 4)
    assert cluster.sbatch == {"mem": "9G", "gres": "gpu:h100:4", "reservation": "ours"}
    assert "SBATCH_ARRAY_INX is exported, but does not apply" in capsys.readouterr().err


def test_slurms_commands_get_no_filter_from_the_shell(monkeypatch):
    for name in ("SQUEUE_USERS", "SACCT_FORMAT", "SINFO_PARTITION", "SCANCEL_STATE", "SLURM_CONF"):
        monkeypatch.setenv(name, "from-the-shell")
    assert [line for line in slurm("env").splitlines() if "from-the-shell" in line] == ["SLURM_CONF=from-the-shell"]


def test_several_nodes_need_a_count_of_gpus(rlx):
    arguments = ["+recipe=quickstart", "cluster=slurm", "cluster.nodes=3", "dry_run=true"]
    assert "Set cluster.gpus_per_node" in rlx(*arguments, status=2)
    assert "#SBATCH --nodes=3" in rlx(*arguments, "cluster.gpus_per_node=0")


def test_the_script_holds_no_value_of_a_variable_and_a_services_image_is_writable(rlx, monkeypatch):
    monkeypatch.setenv("V", "dummy")
    keys = ["account=${oc.env:V}", "image=${oc.env:V}.sqsh", "setup=['module load ${oc.env:V}']"]
    keys += ["services.box.command=serve", "services.box.port=1", "services.box.image=${oc.env:V}.sqsh"]
    output = rlx("+recipe=quickstart", "cluster=slurm", "dry_run=true", *(f"cluster.{key}" for key in keys))
    script = output[output.index("#!/bin/bash") :]
    assert "dummy" not in script
    assert "--container-image=${oc.env:V}.sqsh --container-writable" in script.replace("'", "")
