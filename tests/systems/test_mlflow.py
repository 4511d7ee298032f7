"""The real MLflow, with a local store and with its server. Its own client reads back what rlx has logged."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from rlx.artifacts.loggers import LoggedRun
from rlx.artifacts.mlflow_logger import MlflowLogger
from rlx.config.loggers import MlflowConfig
from tests.support import faults, planted
from tests.support.runs import metrics

system, matrix = pytest.mark.system, pytest.mark.matrix


@pytest.fixture(autouse=True)
def _variables_restored():
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


def logged(uri, experiment="rlx"):
    """The runs of an experiment, and a function that gives the steps and values of a run's metric."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)

    def history(run, name):
        return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))

    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id]), history


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def server():
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen([*command, "--backend-store-uri=sqlite:///server.db"], env=os.environ | variables)

    def stop():
        if process.poll() is None:
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                each.kill()
            process.wait()

    def is_up():
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    try:
        while not is_up():  # the test's timeout ends this
            assert process.poll() is None
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", stop
    finally:
        stop()


@system
def test_a_killed_run_stays_one_mlflow_run_with_each_step_once_and_no_secret(child, small, monkeypatch):
    arguments = [*planted.plant(small, monkeypatch), "logger=mlflow", "logger.mlflow.tags.team=a", "checkpoint.every=2"]
    killed = child(*arguments, "run.steps=5", prepare=partial(faults.die_in_save, 2)).result()
    result = child(*arguments, "run.steps=6").result()
    assert result.status == 0, result.output
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    [run], history = logged(f"sqlite:///{Path.cwd()}/run/mlflow.db")
    assert history(run, "train/reward") == [(row["step"], row["train/reward"]) for row in metrics("run") if row["step"]]
    assert (run.info.status, run.data.params["run.steps"], run.data.tags["resumed.run.steps"]) == ("FINISHED", "5", "6")
    assert (run.data.tags["team"], run.data.params["optim.lr"]) == ("a", "${oc.env:LR}")
    assert planted.found_in(["run"], killed.output + result.output) == []


@system
def test_names_that_mlflow_refuses_are_mapped_and_stay_apart_and_telemetry_is_off(caplog):
    names = ["val/pass@4", "val/a+b", "val/a?b", "val//x", "../x", "val/" + "x" * 300]
    logger = MlflowLogger(MlflowConfig(), run=LoggedRun("id", "name", Path(), {"a": {"b?": "x" * 7000}}, first_step=1))
    logger.log({"step": 1} | {name: float(number) for number, name in enumerate(names, 2)})
    logger.close(failed=True)
    [run], _ = logged(f"sqlite:///{Path.cwd()}/mlflow.db")
    assert sorted(run.data.metrics.values()) == [1, 2, 3, 4, 5, 6, 7], caplog.text
    assert (run.data.metrics["val/pass_at_4"], run.info.status, run.info.run_name) == (2, "FAILED", "name")

    # MLflow also keeps quiet where it finds the variables of pytest or of a CI service, so those are left out.
    variables = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
    code = "from mlflow.telemetry import get_telemetry_client as client; assert client() is None"
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)


@matrix
def test_a_sweep_logs_to_a_server_whose_loss_stops_only_a_run_that_has_yet_to_start(rlx, small, server, capsys):
    uri, stop = server
    arguments = [*small, "logger=mlflow", f"logger.mlflow.tracking_uri={uri}", "logger.mlflow.experiment=mine"]
    for steps in (2, 3):
        rlx("-m", *arguments, "run.seed=1,2", f"run.steps={steps}")
    runs, history = logged(uri, "mine")
    assert {run.info.run_name: history(run, "train/reward") for run in runs} == {
        f"rlx/run.seed={seed}": [(row["step"], row["train/reward"]) for row in metrics(f"run/run.seed={seed}")]
        for seed in (1, 2)
    }
    assert len(runs) == 2

    logger = MlflowLogger(MlflowConfig(tracking_uri=uri), run=LoggedRun("id", "name", Path(), {}, first_step=1))
    stop()
    logger.log({"step": 1})
    logger.close(failed=False)
    assert capsys.readouterr().err.count("MLflow failed, and may lack some steps") == 1
    assert "MLflow did not start" in rlx(*arguments, "run.dir=other", status=2)


@system
def test_a_relative_store_is_refused_under_slurm(rlx, small):
    arguments = [*small, "logger=mlflow", "logger.mlflow.tracking_uri=sqlite:///mlflow.db", "dry_run=true"]
    assert "absolute path" in rlx(*arguments, "cluster=slurm", status=2)
