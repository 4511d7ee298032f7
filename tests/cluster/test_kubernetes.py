"""The manifest for KubeRay agrees with itself, and with this version of rlx."""

import shlex
from pathlib import PurePosixPath

import yaml

from tests.support.runs import ROOT

CLAIM, JOB = yaml.safe_load_all((ROOT / "deploy/rayjob.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]
HEAD, [WORKERS] = CLUSTER["headGroupSpec"], CLUSTER["workerGroupSpecs"]
COMMAND = shlex.split(JOB["spec"]["entrypoint"])
SETTINGS = dict(argument.split("=") for argument in COMMAND[3:])


def container(group):
    [found] = group["template"]["spec"]["containers"]
    return found


def test_the_entrypoint_passes_a_dry_run_and_fills_the_workers(rlx):
    assert COMMAND[:3] == ["python", "-m", "rlx"]
    plan = rlx(*COMMAND[3:], "run.dir=run", "dry_run=true")
    assert "8 training ranks on node 0 and 8 engines on node 1" in plan
    assert int(SETTINGS["cluster.nodes"]) == WORKERS["replicas"] == WORKERS["minReplicas"] == WORKERS["maxReplicas"]
    assert SETTINGS["cluster.gpus_per_node"] == container(WORKERS)["resources"]["limits"]["nvidia.com/gpu"]
    assert HEAD["rayStartParams"]["num-cpus"] == "0"


def test_each_pod_has_the_run_the_models_and_the_project_on_the_shared_volume():
    for group in (HEAD, WORKERS):
        claim = {"claimName": CLAIM["metadata"]["name"]}
        volumes = group["template"]["spec"]["volumes"]
        [name] = [volume["name"] for volume in volumes if volume.get("persistentVolumeClaim") == claim]
        [shared] = [mount["mountPath"] for mount in container(group)["volumeMounts"] if mount["name"] == name]
        variables = {entry["name"]: entry["value"] for entry in container(group)["env"]}
        for path in (SETTINGS["run.dir"], variables["HF_HOME"], container(group)["workingDir"]):
            assert PurePosixPath(path).is_relative_to(shared)


def test_the_version_of_ray_is_the_images():
    assert f"ray=={CLUSTER['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
