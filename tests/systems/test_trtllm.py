"""TensorRT-LLM's adapter, against a double whose workers are processes under a real Ray."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rlx.errors import UserError
from rlx.process.subprocesses import NO_REPORTS
from rlx.records import Request, Sampling
from tests.support.checkpoints import load_stored, save_checkpoint
from tests.support.engines import PRETENDED_GPUS, PROMPT, Rig, gap
from tests.support.runs import ROOT, assert_gone

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("trtllm")]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """Two workers with a model whose routers have biases. It is stored in bfloat16, and the run is in float32."""
    folders = [
        save_checkpoint(tmp_path_factory.mktemp("glm"), "glm4_moe", seed, torch.bfloat16, max_position_embeddings=4096)
        for seed in range(2)
    ]
    reports = tmp_path_factory.mktemp("reports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTLLM_DOUBLE_REPORTS", str(reports))
        patch.setenv("TRTLLM_DOUBLE_RELEASE_SECONDS", "5.5")  # longer than the watchdog waits between two calls
        patch.setenv("RAY_ADDRESS", "127.0.0.1:9")  # as under another Ray
        rig = Rig("trtllm", folders, tmp_path_factory.mktemp("sync"), tensor_parallel=2)
    rig.plain = list(map(load_stored, folders))
    rig.workers = [json.loads(path.read_text()) for path in sorted(reports.iterdir())]
    rig.process = next(
        parent for parent in psutil.Process(rig.workers[0]["pid"]).parents() if parent.ppid() == os.getpid()
    )
    yield rig
    rig.close()


def assert_samples_from(rig, model):
    requests = [Request(PROMPT[:length], Sampling(8, 0.7), 0) for length in (20, 21)]  # one for each worker
    for request, completion in zip(requests, rig.run(rig.generate(*requests)), strict=True):
        assert gap(rig.plain[model], request, completion).max() < 1e-4


def test_it_computes_in_the_dtype_of_the_run_and_not_of_the_checkpoint(rig):
    assert_samples_from(rig, 0)


def test_its_ray_counts_only_the_engines_cpus_and_gpus(rig):
    resources = rig.workers[0]["resources"]
    assert (resources["CPU"], resources["GPU"]) == (2, 2)
    assert json.loads(rig.workers[0]["variables"]["RAY_OVERRIDE_RESOURCES"]) == {"CPU": 2}
    assert sorted((worker["device_id"], str(worker["gpu"])) for worker in rig.workers) == [*enumerate(PRETENDED_GPUS)]


def test_the_workers_have_the_users_home_and_are_lent_rlx(rig):
    for worker in rig.workers:
        assert worker["variables"]["HOME"] == str(Path.home())
        assert Path(worker["rlx"]).is_relative_to(ROOT / "src/rlx/process/import_shim")
        assert worker["variables"].items() >= NO_REPORTS.items()


def test_its_ray_listens_on_loopback_and_answers_only_to_its_token(rig):
    processes = [rig.process, *rig.process.children(recursive=True)]
    sockets = [entry for process in processes if process.is_running() for entry in process.net_connections()]
    assert {entry.laddr.ip.removeprefix("::ffff:") for entry in sockets if entry.status == "LISTEN"} == {"127.0.0.1"}
    variables = rig.workers[0]["variables"]
    assert Path(variables["RAY_AUTH_TOKEN_PATH"]).read_text() not in str(variables)  # which pass a command line
    assert Path(variables["RAY_AUTH_TOKEN_PATH"]).parent.stat().st_mode & 0o077 == 0

    def answers(token_path):
        command = [Path(sys.executable).with_name("ray"), "health-check", "--address", rig.workers[0]["address"]]
        client = variables | {"RAY_AUTH_TOKEN_PATH": str(token_path)}
        return subprocess.run(command, env=client, capture_output=True, check=False).returncode == 0

    Path("other").write_text("0" * 64)
    assert answers(variables["RAY_AUTH_TOKEN_PATH"])
    assert not answers("other")


def test_a_request_that_is_aborted_before_its_first_token_goes_on_under_the_new_weights(rig):
    request = Request(np.resize(PROMPT, 2000), Sampling(3), 0)  # the double takes a second over this prompt

    async def main():
        answer = asyncio.ensure_future(rig.generate(request))
        await asyncio.sleep(0.2)
        await rig.update(1)
        return await answer

    [completion] = rig.run(main())
    assert len(completion.token_ids) == 3
    assert gap(rig.plain[1], request, completion)[completion.versions == rig.version].max(initial=0) < 1e-4


def test_a_long_sleep_keeps_the_engine_and_it_wakes_with_the_routers_biases_and_its_own_constants(rig):
    rig.run(rig.engines.sleep())
    rig.run(rig.update(0))
    assert_samples_from(rig, 0)
    assert psutil.pid_exists(rig.workers[0]["pid"])


def test_the_death_of_a_worker_ends_the_engine_and_leaves_nothing(rig):
    """The last test of this engine."""
    started, scratch = rig.process.children(recursive=True), Path(rig.workers[0]["variables"]["RAY_TMPDIR"])
    assert scratch.is_dir()
    psutil.Process(rig.workers[1]["pid"]).kill()
    assert_gone([rig.process, *started], seconds=60)
    assert not scratch.exists()


@pytest.mark.matrix
def test_a_family_that_loads_only_as_a_whole_can_sample_and_is_refused_for_training(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTLLM_DOUBLE_REPORTS", str(tmp_path))
    folder = save_checkpoint(tmp_path / "gemma", "gemma3_text")
    rig = Rig("trtllm", [folder], tmp_path)
    try:
        assert json.loads((tmp_path / "worker-0.json").read_text())["resources"]["CPU"] == 1
        rig.plain = [load_stored(folder)]
        assert_samples_from(rig, 0)
        with pytest.raises(UserError, match=r"cannot update the weights of Gemma3ForCausalLM.*generation=vllm"):
            rig.run(rig.update(0))
    finally:
        rig.close()


def check(doubles):
    variables = {"PYTHONPATH": f"{ROOT}/src/rlx/process/import_shim:{doubles}", "SLURM_JOB_ID": "1"}
    command = [sys.executable, "-m", "rlx.generation.trtllm.check"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_the_check_passes_and_lists_the_families():
    result = check(ROOT / "tests/doubles")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "rlx can train LlamaForCausalLM. It can only evaluate Gemma3ForCausalLM." in result.stdout


@pytest.mark.matrix
def test_the_check_names_what_another_version_changed(tmp_path):
    package = shutil.copytree(ROOT / "tests/doubles/tensorrt_llm", tmp_path / "tensorrt_llm")
    changes = {
        "api.json": ('"enable_chunked_prefill"', '"chunk_prompts"'),
        "_torch/pyexecutor/model_loader.py": ("def begin_update_weights", "def begin"),
        "executor/ray/gpu_worker.py": ("def wakeup", "def rlx_end"),
    }
    for name, (old, new) in changes.items():
        (package / name).write_text((package / name).read_text().replace(old, new))
    result = check(tmp_path)
    failed = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    assert (result.returncode, len(failed)) == (1, 4)
    assert all(name in "\n".join(failed) for name in ("enable_chunked_prefill", "begin_update_weights", "rlx_end"))
