"""A real Slurm of two nodes on this machine."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml

import rlx as package
from rlx.envs.gym import launch
from tests.support import planted
from tests.support.crowd import limit_open_files
from tests.support.manual import blocks, write_files
from tests.support.runs import (
    ROOT,
    assert_each_task_once,
    assert_gone,
    assert_same_run,
    checkpoints,
    metrics,
    named,
    read_jsonl,
    weights,
)
from tests.support.searches import RATES, assert_names_the_best, results, searching
from tests.support.wandb_files import logged

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("slurm")]
system, matrix = pytest.mark.system, pytest.mark.matrix

PACED = """
import os, time

def score(completion, row):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    while os.path.exists(os.environ.get("HOLD", "")):
        time.sleep(0.1)
    return sum(character in "aeiou" for character in completion) / 8
"""


@pytest.fixture(scope="module", autouse=True)
def _slurm():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        try:
            subprocess.run([ROOT / "scripts/local-slurm", "start", folder], check=True)
            yield
        finally:
            subprocess.run([ROOT / "scripts/local-slurm", "stop", folder], check=True)


@pytest.fixture
def submit(rlx):
    """Returns the ids of the jobs."""
    yield lambda *arguments: re.findall(
        r"Submitted job (\d+)", rlx(*arguments, "cluster=slurm", "cluster.gpus_per_node=0")
    )
    subprocess.run(["scancel", "--partition=main"], check=True)


@pytest.fixture
def paced(small):
    Path("paced.py").write_text(PACED)
    return [*small, "env.reward=paced.score", "checkpoint.every=0"]


def state(job):
    return subprocess.check_output(["squeue", "-h", "-t", "all", "-j", job, "-o", "%T"], text=True).strip()


def log(folder="run"):
    return "".join(path.read_text() for path in sorted(Path(folder).rglob("slurm/*.log")))


def wait_until(condition, job=None, seconds=800):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, log()
        assert job is None or state(job) in ("PENDING", "RUNNING", "COMPLETING") or condition(), log()
        time.sleep(0.3)


def ended(job):
    wait_until(lambda: state(job) not in ("PENDING", "RUNNING", "COMPLETING"))
    return state(job)


def processes(job):
    """All that the job's steps have started, on the Slurm of these tests."""
    daemons = map(int, Path(os.environ["SLURM_CONF"]).with_name("pids").read_text().split())
    network = Path(f"/proc/{next(daemons)}/ns/net").readlink()
    steps = [p for p in psutil.process_iter(["cmdline"]) if f"slurmstepd: [{job}." in " ".join(p.info["cmdline"] or ())]
    return [
        child
        for step in steps
        if Path(f"/proc/{step.pid}/ns/net").readlink() == network
        for child in step.children(recursive=True)
    ]


def status(folder):
    return subprocess.check_output([sys.executable, "-m", "rlx.status", folder], text=True)


@system
def test_a_sweep_gives_separate_results_and_is_never_submitted_twice(rlx, submit, small):
    sweep = ["-m", *small, "run.steps=2", "data.validation=val.jsonl", "optim.lr=1e-3,2e-3", "run.seed=1,2"]
    rlx(*sweep, "cluster=slurm", "algorithm.group_size=4,1", status=2)
    assert "Slurm refuses" in rlx(*sweep, "cluster=slurm", "cluster.partition=main,none", status=2)
    assert not Path("run").exists()
    jobs = submit(*sweep)
    assert (len(jobs), submit(*sweep)) == (4, [])
    assert [ended(job) for job in jobs] == ["COMPLETED"] * 4, log()
    assert len({weights(member)["model.norm.weight"].sum().item() for member in Path("run").glob("*/")}) == 4
    assert len(re.findall(r"0\.00[12] +[12] +finished +2/2 +\d\.\d+ at step", status("run"))) == 4
    assert len(submit(*sweep[:-1], "run.seed=2,3")) == 2


@matrix
def test_each_checkpoint_is_a_job_and_one_that_is_pruned_in_the_queue_is_named(rlx, submit, small):
    run = [*small, "data.validation=val.jsonl", "optim.lr=3e-2", "run.validate_every=1"]
    rlx(*run, "checkpoint.every=1", "checkpoint.keep_top_k=null", "run.dir=trained")
    each = [argument for argument in run if not argument.startswith("algorithm")]
    each += ["algorithm=eval", "model.name=trained/checkpoints/*"]
    jobs = submit(*each, "+cluster.sbatch.hold=true")
    assert (len(jobs), submit(*each)) == (3, [])
    shutil.rmtree("trained/checkpoints/step_2")
    subprocess.run(["scontrol", "release", ",".join(jobs)], check=True)
    assert [ended(job) for job in jobs] == ["COMPLETED", "FAILED", "COMPLETED"], log()
    assert "step_2 is gone, as when its run prunes it" in log()
    assert "Traceback" not in log()

    output = rlx(*each, "cluster=slurm", "cluster.gpus_per_node=0")
    assert re.search(r"\n +1 +\d\.\d+ .*\n +2 +pruned by its run.*\n +3 +\d\.\d+ ", output)
    assert "Submitted" not in output
    for step in (1, 3):
        validated = read_jsonl(f"trained/rollouts/val_step_{step}.jsonl")
        assert read_jsonl(f"run/step_{step}/rollouts/val_step_1.jsonl") == validated
    assert not list(Path("run").glob("*/.weights*"))


@system
def test_a_python_call_sends_its_objects_to_the_job_unless_they_hold_a_credential(rlx, small, tiny):
    def train(reward):
        sizes = {"algorithm": {"prompts_per_step": 3, "group_size": 4}, "generation.max_new_tokens": 8}
        overrides = {"cluster": "slurm", "cluster.gpus_per_node": 0, "run.dir": "run", "run.steps": 5, **sizes}
        rows = read_jsonl("train.jsonl")
        return package.train(
            None, overrides, model=tiny(), data=rows, reward=reward, callbacks=lambda step, _: step > 1
        )

    key, value = "sk-proj-Zx81Lq93Mn27Vb45Kd60Ph12", 0.25
    with pytest.raises(package.UserError, match="holds a credential"):
        train(lambda completion, row: len(key))
    assert not [path for path in Path("run").rglob("*") if path.is_file() and key.encode() in path.read_bytes()]

    assert not train(lambda completion, row: value).finished
    assert ended(json.loads(Path("run/slurm/job.json").read_text())["id"]) == "COMPLETED", log()
    assert "Requeueing" not in log()
    result = train(lambda completion, row: value)
    assert result.finished
    assert [row["train/reward"] for row in result.metrics] == [0.25, 0.25]


def submitted_jobs():
    records = [json.loads(path.read_text()) for path in Path("run").glob("*/slurm/job.json")]
    return sorted((record["id"] for record in records if "id" in record), key=int)


@pytest.mark.matrix
def test_a_killed_search_waits_for_the_jobs_that_it_had_submitted(rlx, child, small):
    search = [*small, *searching(2, RATES, "run.steps=1", "cluster=slurm", "cluster.gpus_per_node=0")]
    assert "Slurm refuses" in rlx(*search, "cluster.partition=main,none", status=2)
    first = child(*search)
    first.wait_until(lambda: len(submitted_jobs()) == 2)
    first.signal(signal.SIGKILL)
    first.result()
    output = rlx(*search)
    assert "Submitted job" not in output
    assert_names_the_best(output, 2)


@matrix
def test_a_search_goes_on_after_ctrl_c_and_through_a_requeue(child, paced, monkeypatch):
    monkeypatch.setenv("PAUSE", "0.3")
    hold = Path("hold").absolute()  # or the first job could finish while the second is being cancelled
    hold.touch()
    monkeypatch.setenv("HOLD", str(hold))
    search = [*paced, *searching(3, RATES, "run.steps=8", "cluster=slurm", "cluster.gpus_per_node=0")]
    search.append("checkpoint.metric=train/reward")
    # A shell starts its background commands, such as these tests, with Ctrl-C ignored.
    first = child(*search, prepare=partial(signal.signal, signal.SIGINT, signal.default_int_handler))
    first.wait_until(lambda: len(submitted_jobs()) == 2)
    requeued, cancelled = submitted_jobs()
    first.signal(signal.SIGINT)
    assert (first.result().status, "Its Slurm jobs go on" in first.result().output) == (130, True)
    subprocess.run(["scancel", cancelled], check=True)
    ended(cancelled)

    second = child(*search)
    [folder] = (
        path.parents[1] for path in Path("run").glob("*/slurm/job.json") if f'"id": "{requeued}"' in path.read_text()
    )
    second.wait_until(lambda: cancelled not in submitted_jobs())
    hold.unlink()
    wait_until(lambda: len(metrics(folder)) > 1, requeued)
    subprocess.run(["scancel", "--signal=USR2", requeued], check=True)
    result = second.result(800)
    assert (result.status, result.output.count("Submitted job")) == (0, 2), result.output
    assert len(read_jsonl(folder / "launches.jsonl")) == 2
    assert_names_the_best(result.output, 3, "train/reward")


@matrix
def test_a_trial_whose_job_is_cancelled_fails_and_the_search_goes_on(child, small):
    search = child(*small, *searching(2, RATES, "run.steps=1", "cluster=slurm", "cluster.gpus_per_node=0"))
    search.wait_until(submitted_jobs)
    subprocess.run(["scancel", submitted_jobs()[0]], check=True)
    result = search.result(800)
    assert (result.status, "ended as CANCELLED" in result.output) == (0, True), result.output
    assert ([trial["state"] for trial in results()["trials"]], results()["best_trial"]) == (["failed", "finished"], 1)


@system
@pytest.mark.parametrize(("gpus", "cores", "memory"), [(1, 4, "4000M"), (2, 8, "0")])
def test_a_job_gets_its_gpus_share_of_the_node(rlx, small, gpus, cores, memory):
    """The service runs before the run would look for a GPU, and shows what a step of the job is given."""
    service = ["cluster.services.show.port=1", "cluster.services.show.command='env; ulimit -Sn; ulimit -Hn'"]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit_open_files(1024)
    try:
        output = rlx(*small, "cluster=slurm", f"cluster.gpus_per_node={gpus}", "cluster.sbatch.hold=true", *service)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    [job] = re.findall(r"Submitted job (\d+)", output)
    assert f"in use by job {job}" in rlx(*small, status=2)
    subprocess.run(["scontrol", "release", job], check=True)
    ended(job)
    assert subprocess.check_output(["squeue", "-h", "-t", "all", "-j", job, "-o", "%m"], text=True).strip() == memory
    shown = next(Path("run/slurm").glob("show-*.log")).read_text()
    assert f"SLURM_JOB_CPUS_PER_NODE={cores}\n" in shown
    assert f"\n{limits[1]}\n{limits[1]}\n" in shown


@system
def test_the_sandbox_of_the_gym_recipe_does_not_see_the_jobs_other_nodes(submit, small):
    """NeMo-Skills' script takes these two variables to mean that a copy of it starts on every node."""
    sandbox = yaml.safe_load((ROOT / "recipes/grpo_gym_8b.yaml").read_text())["cluster"]["services"]["sandbox"]
    command = sandbox["command"].replace("/start-with-nginx.sh", "env")
    [job] = submit(
        *small, "cluster.nodes=2", "cluster.services.box.port=1", f"cluster.services.box.command='{command}'"
    )
    ended(job)
    names = {line.partition("=")[0] for line in Path("run/slurm/box-n1.log").read_text().splitlines()}
    assert names & {"SLURM_PROCID", "SLURM_JOB_ID", "SLURM_JOB_NODELIST"} == {"SLURM_PROCID"}


@matrix
def test_each_nodes_task_starts_in_the_container_that_the_script_shows(submit, small, monkeypatch):
    """There is no Pyxis here, so a wrapper around srun writes down its options instead of starting the task."""
    Path("bin").mkdir()
    Path("bin/srun").write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" >{Path.cwd()}/options\nexit 1\n")
    Path("bin/srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    [job] = submit(*small, "cluster.image=rlx.sqsh", "cluster.mounts=['/my data:/data']")
    ended(job)
    mounts = f"--container-mounts={Path.cwd()}:{Path.cwd()},{Path.cwd()}/run:{Path.cwd()}/run,/my data:/data"
    expected = {"--container-image=rlx.sqsh", mounts, "--container-writable", "--cpus-per-task=2"}
    assert expected < set(Path("options").read_text().splitlines())


@system
def test_no_planted_secret_is_in_the_folder_or_the_output_of_a_local_run_or_a_requeued_job(
    rlx, child, small, monkeypatch
):
    """The environment refuses to start unless it is given each real value, so the job and its requeue have them."""
    arguments = [*planted.plant(small, monkeypatch), "logger=[wandb,tensorboard]", "logger.wandb.offline=true"]
    local = child(*arguments, "run.dir=local").result()
    assert local.status == 0, local.output

    # These would hide the job from squeue and scancel, and keep the variables from it.
    hiding = {"SQUEUE_PARTITION": "none", "SCANCEL_PARTITION": "none", "SBATCH_EXPORT": "NONE"}
    setup = "cluster.setup=['test ${oc.env:OPAQUE} = \"$OPAQUE\"']"
    with monkeypatch.context() as patch:
        for name, value in (hiding | {"PAUSE": "0.3", "SBATCH_PARTITION": "main"}).items():
            patch.setenv(name, value)
        on_slurm = ["cluster=slurm", "cluster.sbatch.comment=${oc.env:OPAQUE}", setup, "run.steps=8"]
        output = rlx(*arguments, *on_slurm)
        assert "is not submitted again" in rlx(*arguments, *on_slurm)
    [job] = re.findall(r"Submitted job (\d+)", output)
    wait_until(lambda: metrics("run"), job)
    subprocess.run(["scancel", "--signal=USR2", job], check=True)
    assert ended(job) == "COMPLETED", log()
    assert len(read_jsonl("run/launches.jsonl")) == 2
    comment = subprocess.check_output(["squeue", "-h", "-t", "all", "-j", job, "-o", "%k"], text=True)
    assert comment.strip() == planted.VARIABLES["OPAQUE"]

    assert yaml.safe_load(Path("run/config.yaml").read_text())["optim"]["lr"] == "${oc.env:LR}"
    assert logged("run")[1] and logged("local")[1]
    assert "finished" in (shown := status("run"))
    assert planted.found_in(["local", "run"], local.output + output + shown) == []


@system
def test_gym_reads_the_env_yaml_that_a_jobs_copy_of_the_project_lacks(monkeypatch):
    Path("project").mkdir()
    Path("project/env.yaml").write_text("judge_api_key: dummy")
    monkeypatch.setenv("RLX_PROJECT", str(Path("project").absolute()))
    layout = launch.resolve(launch.find_python(None), [], {}, launch.PLACEHOLDER_URL, None, 300)
    assert layout.config["judge_api_key"] == "dummy"


@pytest.mark.matrix
def test_a_nodes_part_does_not_depend_on_the_number_of_its_task(submit, small, monkeypatch):
    """The wrapper has srun number the tasks against the order of the nodes, as a partition's topology may."""
    Path("bin").mkdir()
    Path("bin/srun").write_text(
        '#!/bin/bash\nset -- "${@/--nodes=2/--distribution=arbitrary}"\n'
        f'exec {shutil.which("srun")} --label "${{@/--nodelist=n1,n2/--nodelist=n2,n1}}"\n'
    )
    Path("bin/srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    [job] = submit(*small, "cluster.nodes=2", "run.steps=1")
    assert ended(job) == "COMPLETED", log()
    assert re.search(r"^1: step 1/1", log(), re.MULTILINE), log()


@system
def test_a_warned_job_requeues_with_its_frozen_code_and_a_dependent_job_follows(rlx, submit, paced, monkeypatch):
    rlx(*paced, "run.steps=12", "run.dir=unbroken")
    monkeypatch.setenv("PAUSE", "0.3")
    [job] = submit(*paced, "run.steps=12")
    [second] = submit(*paced, "run.steps=1", "model.name=run/model", "cluster.after=run", "run.dir=second")
    Path("paced.py").write_text("raise ImportError('a later edit')")
    wait_until(lambda: metrics("run"), job)
    subprocess.run(["scancel", "--signal=USR2", job], check=True)
    assert (ended(job), ended(second)) == ("COMPLETED", "COMPLETED"), log()
    assert len(read_jsonl("run/launches.jsonl")) == 2
    assert_same_run("run", "unbroken")


@system
def test_a_two_node_job_trains_on_one_generates_on_the_other_and_saves_when_cancelled(submit, small):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"'echo $GREETING; exec {sys.executable} -m http.server {port} --bind 127.0.0.1'"
    keys = {"command": command, "port": port, "health": "/", "variables.GREETING": "hello"}
    service = [f"cluster.services.judge.{key}={value}" for key, value in keys.items()]
    [job] = submit(
        *small, "algorithm=async_grpo", "cluster.nodes=2", "run.steps=100000", "checkpoint.every=0", *service
    )
    wait_until(lambda: len(metrics("run")) > 2, job)
    started = processes(job)
    tasks = {
        process.environ()["SLURMD_NODENAME"]: process
        for process in started
        if "rlx.node" in process.cmdline() and process.name() != "srun"
    }
    found = [(len(named(task.pid, "training rank")), len(named(task.pid, "engine"))) for task in tasks.values()]
    assert sorted(found) == [(0, 1), (1, 0)]
    assert tasks["n1"].environ()["RLX_SERVICE_JUDGE"] == f"http://127.0.0.1:{port}"

    next(process for process in started if process.cmdline()[1:3] == ["-m", "http.server"]).kill()
    wait_until(lambda: Path("run/slurm/judge-n1.log").read_text().count("hello") == 2, job)
    started += processes(job)
    subprocess.run(["scancel", job], check=True)
    assert ended(job) == "CANCELLED"
    assert checkpoints("run") == [len(metrics("run"))], log()
    assert "Requeueing" not in log()
    assert "\x1b" not in Path(f"run/slurm/{job}.log").read_text()
    assert_gone(started)


@pytest.mark.parametrize("nodes", [pytest.param(1, marks=system), pytest.param(2, marks=matrix)])
def test_a_reward_that_always_raises_fails_the_job_and_a_resubmission_goes_on(submit, small, nodes):
    arguments = [*small, f"cluster.nodes={nodes}", "env.reward=tests.support.rewards.always_raises"]
    [job] = submit(*arguments)
    assert ended(job) == "FAILED"
    assert all(text in log() for text in ("Traceback", "in always_raises", "no such column")), log()
    assert "failed: Every episode" in status("run")
    assert len(submit(*arguments)) == 1


@matrix
def test_a_failure_on_the_second_node_fails_the_job_and_leaves_nothing(submit, small):
    [job] = submit(*small, "cluster.nodes=2", "run.steps=100000")
    wait_until(lambda: metrics("run"), job)
    started = processes(job)
    next(p for p in started if p.name() == "raylet" and p.environ()["SLURMD_NODENAME"] == "n2").kill()
    assert ended(job) == "FAILED"
    assert "Ray has ended" in log()
    assert_gone(started)


@matrix
def test_a_job_that_meets_its_time_limit_twice_is_the_unbroken_run(rlx, submit, paced, monkeypatch):
    rlx(*paced, "run.steps=80", "run.dir=unbroken")
    monkeypatch.setenv("PAUSE", "0.5")  # twice in each step
    [job] = submit(*paced, "run.steps=80", "cluster.time=00:01:00", "logger=wandb", "logger.wandb.offline=true")
    assert ended(job) == "COMPLETED", log()
    assert log().count("Stopped ahead of cluster.time") >= 2
    print("allocations:", len(read_jsonl("run/launches.jsonl")))
    assert_same_run("run", "unbroken")
    runs, rewards = logged("run")
    assert len({run.run_id for run in runs}) == 1
    assert [step for step, _ in rewards] == list(range(1, 81))


@matrix
def test_an_async_gym_job_that_meets_its_time_limit_twice_accounts_for_every_prompt(submit, scripted):
    arguments = [
        "+recipe=grpo_gym",
        *scripted("gym"),
        "algorithm=async_grpo",
        "data.validation=null",
        "generation.pause=0.06",
    ]
    [job] = submit(*arguments, "run.steps=24", "cluster.time=00:02:00", "logger=wandb", "logger.wandb.offline=true")
    assert ended(job) == "COMPLETED", log()
    print("allocations:", len(read_jsonl("run/launches.jsonl")))
    assert log().count("Stopped ahead of cluster.time") >= 2, log()
    assert_each_task_once("run", tasks=10**6, count=48)
    assert len({run.run_id for run in logged("run")[0]}) == 1


@matrix
def test_two_allocations_without_progress_fail_the_job(submit, paced, monkeypatch):
    monkeypatch.setenv("PAUSE", "500")
    [job] = submit(*paced, "cluster.time=00:01:00")
    assert ended(job) == "FAILED"
    assert "Two allocations in a row saved no step" in log()


@matrix
@pytest.mark.parametrize("launcher", ["submitit_slurm", "submitit_local"])
def test_the_stock_launchers_still_work(small, launcher):
    command = [sys.executable, "-m", "rlx", "-m", *small, f"hydra/launcher={launcher}", "run.seed=1,2", "run.steps=1"]
    subprocess.run(command, check=True)
    assert [len(metrics(f"run/run.seed={seed}")) for seed in (1, 2)] == [1, 1]


@matrix
@pytest.mark.timeout(3600)
def test_the_tutorial_runs_as_it_is_written(monkeypatch):
    page, site = ROOT / "docs/tutorial.md", Path("sites/default.yaml")
    write_files(page, monkeypatch)
    site.write_text(site.read_text().replace("batch", "main").replace("gpus_per_node: 1", "gpus_per_node: 0"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for block in blocks(page, "bash"):
        output = subprocess.check_output(["bash", "-ec", block], text=True)
        print(output)
        assert all(ended(job) == "COMPLETED" for job in re.findall(r"Submitted job (\d+)", output)), log("runs")
    rewards = [row["val/reward"] for row in metrics("runs/first") if "val/reward" in row]
    assert rewards[-1] > rewards[0] + 0.25
    assert [metrics(member)[-1]["step"] for member in Path("runs/lr").glob("optim*/")] == [20] * 4
    assert Path("runs/lr/report.html").exists()
