"""All of cluster=slurm that needs no Slurm."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rlx import runner, status
from rlx.cluster.slurm import commands, resources
from rlx.cluster.slurm.freeze import freeze
from rlx.cluster.slurm.job import Frozen, JobRecord
from rlx.errors import RunError
from tests.support.configs import write

SITE = """
account: 0123
partition: batch
partitions: {batch: 4:00:00, short: 30}
gpus_per_node: 8
setup: [module load cuda]
sbatch: {exclusive: true, mem: 0, time-min: 1:00:00, exclude: [n1, n2]}
"""


@pytest.fixture
def dry(rlx, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("sites").mkdir()
    Path("sites/default.yaml").write_text(SITE)
    return lambda *arguments, **status: rlx("+recipe=quickstart", "cluster=slurm", "dry_run=true", *arguments, **status)


def directives(output):
    return [shlex.split(line)[1] for line in output.splitlines() if line.startswith("#SBATCH")]


def test_the_site_fills_what_the_user_leaves(dry):
    output = dry("cluster.nodes=16", "algorithm=async_grpo", "cluster.sbatch.mem=9G", "cluster.after=77")
    expected = "--nodes=16 --gpus-per-node=8 --time=4:00:00 --account=0123 --exclusive --mem=9G --dependency=afterok:77"
    expected += " --time-min=1:00:00 --exclude=n1,n2"
    assert set(expected.split()) < set(directives(output))
    assert "\nmodule load cuda\n" in output
    assert "64 training ranks on nodes 0-7 and 64 engines on nodes 8-15" in output
    assert "--gpus-per-node=2" in directives(dry("cluster.gpus_per_node=2"))
    assert [path.name for path in Path().iterdir()] == ["sites"]


# As `sinfo` prints them: the partition, with a star for the default one, the cores, the memory and the GPUs.
NODES = """\
batch*|128|2000000|gpu:h100:8(S:0-1)
mixed|64|512000|gpu:a100:2(S:0),gpu:a100_3g.40gb:2(S:1),shard:16
mixed|96|1024000|gpu:8
mixed|32|64000|(null)"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("gpus_per_node=8", "--exclusive --mem=0"),
        ("gpus_per_node=2", "--cpus-per-task=32 --mem=500000M"),
        ("gpus_per_node=2 partition=mixed", "--cpus-per-task=24 --mem=256000M"),
        ("gpus_per_node=8 partition=mixed", "--exclusive --mem=0"),
        ("gpus_per_node=8 cpus_per_node=64", "--exclusive --mem=0 --cpus-per-task=64"),
        ("gpus_per_node=8 sbatch.exclusive=false", "--cpus-per-task=32 --mem=0"),
        ("gpus_per_node=2 sbatch.exclusive=true", "--exclusive --mem=0"),
        ("gpus_per_node=8 sbatch.mem_per_gpu=9G", "--exclusive --mem-per-gpu=9G"),
        ("gpus_per_node=2 sbatch.mem=false", "--cpus-per-task=32"),
        ("gpus_per_node=0", "--cpus-per-task=2"),
    ],
)
def test_a_job_asks_for_its_gpus_share_of_the_node(rlx, monkeypatch, arguments, expected):
    monkeypatch.setattr(resources, "slurm", lambda *_, **__: NODES)
    output = rlx(
        "+recipe=quickstart", "cluster=slurm", "dry_run=true", *(f"cluster.{key}" for key in arguments.split())
    )
    asked = [option for option in directives(output) if option.startswith(("--mem", "--cpus", "--exclusive"))]
    assert sorted(asked) == sorted(expected.split())


def test_slurms_commands_without_a_cluster_stop_neither_a_dry_run_nor_a_local_run(dry, monkeypatch, caplog):
    for command in map(Path, ("sinfo", "squeue", "sbatch")):
        command.write_text("#!/bin/sh\necho Could not establish a configuration source >&2\nexit 1\n")
        command.chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with (record := JobRecord(Path("run"))).locked():
        record.write(id="77")
    record.refuse_if_active()
    assert "cannot tell whether job 77 still uses this run" in caplog.text
    assert "# sinfo does not answer here" in dry()
    assert "Could not establish a configuration source" in dry("dry_run=false", status=1)


def test_each_nodes_task_gets_the_cores_that_every_node_has():
    assert [resources.allocated_cores(text) for text in ("2", "128(x16)", "128(x15),96")] == [2, 128, 96]


def test_the_script_shows_the_images_and_their_mounts(dry):
    service = {"command": "serve", "port": 6000, "image": "box.sqsh", "mounts": "[/a:/b]"}
    output = dry(
        *("cluster.image=rlx.sqsh", "cluster.mounts=['/my data:/data']", "run.dir=/shared/run"),
        *(f"cluster.services.box.{key}={value}" for key, value in service.items()),
    )
    script = output[output.index("#!/bin/bash") :]
    [export] = [shlex.split(line)[1] for line in script.splitlines() if line.startswith("export RLX_CONTAINER")]
    image, mounts, _ = shlex.split(export.partition("=")[2])
    assert image == "--container-image=rlx.sqsh"
    expected = {"/shared/run:/shared/run", f"{Path.cwd()}:{Path.cwd()}", "/my data:/data"}
    assert set(mounts.removeprefix("--container-mounts=").split(",")) == expected
    assert "--container-image=box.sqsh --container-mounts=/a:/b" in script


def test_each_member_of_a_sweep_has_its_own_allocation(dry):
    assert [option for option in directives(dry("-m", "cluster.nodes=1,2")) if "--nodes" in option] == [
        "--nodes=1",
        "--nodes=2",
    ]


def test_a_run_that_cannot_fit_the_sites_gpus_is_refused(dry):
    dry("model.name=org/Model-72B")
    Path("sites/default.yaml").write_text(f"{SITE}gpu_memory_gb: 80")
    assert "Sampling does not fit" in dry("model.name=org/Model-72B", status=2)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ("cluster.time=04:00:01", "above the 4:00:00 of the partition batch"),
        ("cluster.partition=shrot", "Did you mean short"),
        ("cluster.site=exmaple", "Did you mean example"),
        ("cluster.sbatch.export=NONE", "Remove it"),
        ("cluster.sbatch.nodes=3", "Use cluster.nodes"),
        ("cluster.services.judge.port=80", "cluster.services.judge.command is not set"),
        ("cluster.setup=['export HF_TOKEN=hf_abcdefgh']", "would write HF_TOKEN into the job script"),
        ("run.name='a\n#SBATCH --qos=x'", "no line break"),
    ],
)
def test_a_mistake_is_named(dry, mistake, remedy):
    assert remedy in dry(mistake, status=2)


def test_a_service_that_nothing_provides_is_named(dry):
    arguments = ["env=tools", "env.sandbox.backend=remote", "env.sandbox.url='{service.box}'"]
    arguments += ["data.train=generated:rlx.envs.word_problems.word_problems", "data.validation=null"]
    assert "set RLX_SERVICE_BOX" in dry(*arguments, status=2)
    dry(*arguments, "cluster.services.box.command=serve", "cluster.services.box.port=6000")


def test_text_stays_text(dry):
    name = "it's $(echo >made) `echo >made` ; x"
    output = dry(f'run.name="{name}"', f'run.dir="{name}"', "cluster.setup=[]")
    assert f"--job-name={name}" in directives(output)
    subprocess.run(["/bin/bash"], input=output[output.index("#!/bin/bash") :].encode(), env={}, check=False)
    assert not Path("made").exists()


def test_without_slurm_a_submission_says_so_and_writes_nothing(dry):
    assert "There is no sbatch here" in dry("dry_run=false", status=2)
    assert not Path("runs").exists()


def test_a_secret_is_saved_as_the_name_of_its_variable(rlx, small, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := "sk-0123456789")
    output = rlx(
        *small, f"model.chat_template_kwargs.key={secret}", "model.chat_template_kwargs.same=${oc.env:JUDGE_API_KEY}"
    )
    saved = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in [output.encode(), *saved])
    assert "key: ${oc.env:JUDGE_API_KEY}" in Path("run/config.yaml").read_text()


def test_code_is_copied_and_the_rest_is_linked():
    for path in ("a.py", "package/b.py", "package/data.parquet", "data/rows.jsonl", "venv/pyvenv.cfg", "venv/c.py"):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text("before")
    freeze(frozen := Frozen(Path("runs/one/slurm/first").absolute()), coming=["models/sft"])
    Path("models/sft").mkdir(parents=True)
    assert (frozen.work / "models/sft").is_dir()
    for path in ("a.py", "package/b.py", "package/data.parquet", "data/rows.jsonl", "venv/c.py"):
        Path(path).write_text("after")
        assert (frozen.work / path).read_text() == ("before" if path in ("a.py", "package/b.py") else "after")
    assert (frozen.work / "runs").is_symlink()
    assert (frozen.source / "rlx/runner.py").exists()


def test_the_status_of_a_sweep_on_this_machine(rlx, small, monkeypatch, capsys):
    rlx("-m", *small, "env.reward=tests.support.rewards.always_raises,tests.support.rewards.vowels", status=2)
    monkeypatch.setattr(sys, "argv", ["status", "run"])
    status.main()
    header, _, failed, finished = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header[:3] == ["env.reward", "state", "step"]
    assert (failed[1], failed[-1], finished[1:]) == ("failed:", "0/3", ["finished", "3/3"])


def test_a_command_is_repeated_while_the_controller_is_busy(monkeypatch):
    monkeypatch.setattr(commands, "_RETRY_SECONDS", 0)
    busy_twice = "echo >>calls; [ $(wc -l <calls) = 3 ] && echo done || { echo Socket timed out >&2; exit 1; }"
    assert commands.slurm("sh", "-c", busy_twice) == "done"
    with pytest.raises(RunError, match="failed: Socket timed out"):
        commands.slurm("sh", "-c", busy_twice, tries=2)
    assert Path("calls").read_text() == "\n" * 5


def test_a_sweep_submits_each_member_with_the_users_preset_and_the_site(dry, monkeypatch):
    write("conf/algorithm/mine.yaml", "clip_low: 0.1")
    submitted = []
    monkeypatch.setattr(runner, "try_out", lambda config: None)
    monkeypatch.setattr(runner, "launch", lambda config, command: submitted.append(config))
    dry("-m", "dry_run=false", "algorithm=grpo,mine")
    assert [(job.algorithm.clip_low, job.cluster.account) for job in submitted] == [(0.2, "0123"), (0.1, "0123")]
    freeze(frozen := Frozen(Path("runs/one/slurm/first").absolute()))
    write("conf/algorithm/mine.yaml", "clip_low: 0.3")
    assert (frozen.work / "conf/algorithm/mine.yaml").read_text() == "clip_low: 0.1"
