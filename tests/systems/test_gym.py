"""The real NeMo Gym, which `make gym` installs."""

import asyncio
import itertools
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml

from rlx.examples import gym
from rlx.process.service import Service
from tests.support.crowd import limit_open_files
from tests.support.gym import free_port
from tests.support.runs import ROOT, assert_gone, checkpoints, metrics, read_jsonl, write_jsonl

pytestmark = pytest.mark.system
matrix = pytest.mark.matrix

VENV = ROOT / ".venvs/gym"
COUNTER, MATHS = "example_session_state_mgmt_simple_agent", "math_with_judge_simple_agent"
COUNTER_CONFIG = "resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml"


def servers(pid):
    """The processes that a run started, by the name of their Gym server."""
    return [(process.environ().get("NEMO_GYM_CONFIG_PATH"), process) for process in psutil.Process(pid).children(True)]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=matrix)])
def test_maths_and_a_multi_step_tool_task_train_together_256_episodes_at_a_time(child, scripted, workers):
    sizes = ["algorithm.prompts_per_step=32", "algorithm.group_size=8", "run.steps=3", "validation.max_prompts=4"]
    sizes.append(f"rollout.workers={workers}")
    run = child("+recipe=grpo_gym", *scripted("gym"), *sizes, "rollout.retries=0", "run.save_tokens=true")
    run.wait_until(lambda: metrics("run"), seconds=300)
    started = servers(run.pid)
    result = run.result()
    assert result.status == 0, result.output
    assert_gone([process for _, process in started])

    for row in metrics("run")[1:]:
        lines = read_jsonl(f"run/rollouts/step_{row['step']}.jsonl")
        assert (len(lines), row["train/failed_episodes"]) == (256, 0)
        assert all(len(line["sequences"]) == 1 for line in lines)
        assert (row[f"train/env/{COUNTER}/turns"], row[f"train/env/{MATHS}/turns"]) == (3, 1)
        assert all(0 < row[f"train/env/{agent}/reward"] < 1 for agent in (COUNTER, MATHS))
        assert row["train/logprob_error"] < 1e-4 < row["train/grad_norm"]
        print("logprob error", row["train/logprob_error"])
    assert all("extracted_answer" in line["grader"] for line in lines if line["env"] == MATHS)


@pytest.mark.parametrize(
    "victim",
    [
        "example_session_state_mgmt_resources_server",
        *(pytest.param(name, marks=matrix) for name in (COUNTER, "policy_model", "rlx")),
    ],
)
def test_a_kill_in_the_middle_of_a_step_ends_the_run_and_leaves_no_process(child, scripted, victim):
    run = child("+recipe=grpo_gym", *scripted("gym"), "run.steps=10000", "data.validation=null", "checkpoint.every=0")
    run.wait_until(lambda: metrics("run"))
    started, begun = servers(run.pid), time.monotonic()
    os.kill(run.pid if victim == "rlx" else [p for name, p in started if name == victim][-1].pid, signal.SIGKILL)
    result = run.result()
    print(f"ended after {time.monotonic() - begun:.1f} s")
    assert_gone([process for _, process in started])
    if victim != "rlx":
        assert (result.status, checkpoints("run")) == (1, [len(metrics("run"))])
        assert f"The Gym server {victim} ended with status 137" in result.output
        assert not any(row["train/failed_episodes"] for row in metrics("run"))


def crowd_rows(count):
    """Short rows, since Gym's cost goes by their length. One in eight calls tools, and the last is another agent's."""
    counter, *_, maths = itertools.islice(gym.tasks("train"), 4)
    parameters = counter["responses_create_params"]
    with_tools = parameters | {"input": parameters["input"][-1:]}
    rows = [
        counter | {"responses_create_params": {"input": f"Say {n} or 0."} if n % 8 else with_tools}
        for n in range(count - 1)
    ]
    return write_jsonl("crowd.jsonl", [*rows, maths])


def play_a_crowd(child, model, episodes, at_once, *arguments, hard_limit=None):
    """Evaluates with a soft limit of 1,024 open files. No answer comes until `at_once` episodes are asking for one."""
    engine = ["generation._target_=tests.support.crowd.CrowdEngine", f"generation.crowd={at_once}"]
    sizes = ["validation.samples_per_prompt=16", "validation.temperature=1", "validation.max_prompts=null"]
    sizes.append(f"data.train={crowd_rows(episodes // 16)}")
    run = child(
        *("+recipe=grpo_gym", "algorithm=eval", "algorithm.prompts_per_step=256", f"model.name={model}", *engine),
        *(*sizes, "data.validation=null", "generation.max_new_tokens=400", "rollout.retries=0", "run.dir=run"),
        *arguments,
        prepare=partial(limit_open_files, 1024, hard_limit),
    )
    run.wait_until(lambda: metrics("run"), seconds=1500)
    result = run.result()
    assert result.status == 0, result.output
    [row], lines = metrics("run"), read_jsonl("run/rollouts/val_step_1.jsonl")
    assert (len(lines), row["val/failed_episodes"]) == (episodes, 0)
    assert {(line["env"], line["turns"]) for line in lines} == {(COUNTER, 3), (COUNTER, 1), (MATHS, 1)}
    assert int(Path("most_at_once").read_text()) == at_once
    for log in Path("run/gym").glob("*.log"):  # Gym's advice on ulimit, at its start, has the same words
        assert all("Found ulimit" in line for line in log.read_text().splitlines() if "Too many open files" in line)
    print(f"{episodes} episodes, {at_once} at once, in {row['time/rollout']:.0f} s")
    return result.output


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("episodes", [1056, pytest.param(4096, marks=matrix)])  # Gym's own default stops at 1,024
def test_all_episodes_play_at_once_under_a_soft_limit_of_1024_open_files(child, chatty, episodes):
    assert "wait their turn" not in play_a_crowd(child, chatty, episodes, episodes, "rollout.timeout=1500")


@matrix
@pytest.mark.timeout(1800)
def test_4096_episodes_take_turns_under_a_hard_limit_of_1024_open_files(child, chatty):
    output = play_a_crowd(child, chatty, 4096, 192, hard_limit=1024)
    assert output.count("The hard limit of 1024 open files allows 192 agent episodes") == 1


@matrix
def test_episodes_take_turns_where_gym_is_told_to_limit_its_connections(child, chatty):
    output = play_a_crowd(child, chatty, 64, 8, "+env.overrides.global_aiohttp_connector_limit_per_host=8")
    assert output.count("Gym lets 8 model calls through at a time") == 1


def test_the_dry_run_refuses_a_config_that_gym_lacks(rlx):
    dry = ["+recipe=grpo_gym", "dry_run=true"]
    typo = f"env.configs=[{COUNTER_CONFIG.replace('mgmt.yaml', 'mgnt.yaml')}]"
    assert f"Did you mean {COUNTER_CONFIG}" in rlx(*dry, typo, status=2)
    Path("own.yaml").touch()
    assert f"is for the agent {MATHS}, which this Gym lacks" in rlx(
        *dry, f"env.configs=[own.yaml,{COUNTER_CONFIG}]", status=2
    )
    assert "not installed here" not in rlx(*dry)
    for python in ("/opt/gym/bin/python", sys.executable):  # as in an image, or without Gym
        assert "env.configs, since NeMo Gym is not installed here" in rlx(*dry, typo, f"env.python={python}")


OWN_SERVER = """
import os
from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer

class Length(SimpleResourcesServer):
    ray_enabled = False

    async def verify(self, body: BaseVerifyRequest) -> BaseVerifyResponse:
        task = body.responses_create_params.metadata["task"]
        assert os.environ["OWN_VENV"] and task != "crash"
        verdict = {"reward": len(body.response.output_text), "mask_sample": task == "mask"}
        return BaseVerifyResponse(**body.model_dump(), **verdict)

Length.run_webserver()
"""


def test_a_users_own_server_in_its_own_virtualenv_with_rows_that_name_no_agent(rlx, scripted):
    Path("resources_servers/length").mkdir(parents=True)
    Path("resources_servers/length/app.py").write_text(OWN_SERVER)
    python = Path("venvs/resources_servers/length/.venv/bin/python")
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nOWN_VENV=1 exec {VENV}/bin/python "$@"\n')
    python.chmod(0o755)
    agent = {
        "entrypoint": "app.py",
        "resources_server": {"type": "resources_servers", "name": "length"},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
    }
    config = {
        "length": {"resources_servers": {"length": {"entrypoint": "app.py", "domain": "other"}}},
        "agent": {"responses_api_agents": {"simple_agent": agent}},
    }
    Path("own.yaml").write_text(yaml.safe_dump(config))
    rows = [
        {"responses_create_params": {"input": "hi", "metadata": {"task": task}}} for task in ("a", "crash", "mask", "b")
    ]
    arguments = [*scripted("chatter"), "env=gym", "env.venvs=venvs", "data.shuffle=false", "run.steps=1"]
    arguments.append("data.train=" + write_jsonl("rows.jsonl", rows))

    assert "typo.yaml" in rlx(*arguments, "env.configs=[typo.yaml]", status=2)
    rlx(*arguments, "env.configs=[own.yaml]")
    assert [entry["outcome"] for entry in read_jsonl("run/ledger.jsonl")] == ["trained", "failed", "failed", "trained"]
    assert all(
        line["reward"] == len(line["messages"][-1]["content"]) for line in read_jsonl("run/rollouts/step_1.jsonl")
    )


def test_the_rows_of_gyms_swe_agent_are_read_with_their_empty_input(rlx):
    [rows] = VENV.glob("lib/*/site-packages/responses_api_agents/swe_agents/data/example.jsonl")
    assert read_jsonl(rows)[0]["responses_create_params"]["input"] == []
    values = {"container_formatter": ["images/{instance_id}.sif"], "dataset_path": str(rows)}
    block = {"responses_api_agents": {"swe_agents": values}}
    Path("own.yaml").write_text(yaml.safe_dump(dict.fromkeys(("swe_agents_train", "swe_agents_val"), block)))
    configs = "env.configs=[responses_api_agents/swe_agents/configs/swebench_openhands_training.yaml,own.yaml]"
    assert "(rows as they are)" in rlx(
        "+recipe=grpo_gym", configs, f"data.train={rows}", "data.validation=null", "dry_run=true"
    )


@pytest.mark.matrix
def test_attaching_to_a_gym_that_its_own_command_started(child, scripted, tmp_path):
    head, policy = free_port(), free_port()
    folders = ["resources_servers/example_session_state_mgmt", "responses_api_agents/simple_agent"]
    for folder in [*folders, "responses_api_models/vllm_model", "environment_servers/legacy_agent"]:
        Path("venvs", folder).mkdir(parents=True)
        Path("venvs", folder, ".venv").symlink_to(VENV)
    config = {
        "config_paths": [COUNTER_CONFIG, "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"],
        "policy_base_url": f"http://127.0.0.1:{policy}/v1",
        "policy_api_key": "any",
        "policy_model_name": "any",
        "skip_venv_if_present": True,
        "uv_venv_dir": str(tmp_path / "venvs"),
        "head_server": {"host": "127.0.0.1", "port": head},
    }
    Path("gym.yaml").write_text(yaml.safe_dump(config))
    rows = [row for row in gym.tasks("validation") if row.pop("agent_ref")["name"] == COUNTER]
    arguments = [
        *scripted("gym"),
        "env=gym",
        f"env.url=http://127.0.0.1:{head}",
        "data.train=" + write_jsonl("d", rows),
    ]

    async def main():
        variables = os.environ | {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
        command = [str(VENV / "bin/gym"), "env", "start", "--config", "gym.yaml"]
        service = await Service.start("gym", command, tmp_path, variables, tmp_path / "gym.log")
        try:
            async with asyncio.timeout(180):
                while "Waiting for servers" not in (tmp_path / "gym.log").read_text():
                    await asyncio.sleep(0.5)
            assert f"Set endpoint.port={policy}" in child(*arguments).result().output
            typo = ["rewards.a.function=tests.support.rewards.has_a", "rewards.a.envs=[gym]"]
            assert f"Choose from: {COUNTER}" in child(*arguments, f"endpoint.port={policy}", *typo).result().output
            result = child(*arguments, f"endpoint.port={policy}").result()
            assert result.status == 0, result.output
            assert all(row["train/turns"] == 3 and row["train/logprob_error"] < 1e-4 for row in metrics("run"))
            run = child(*arguments, f"endpoint.port={policy}", "run.steps=10000")
            run.wait_until(lambda: len(metrics("run")) > 2)
        finally:
            await service.stop()
        return run.result()

    result = asyncio.run(main())
    assert (result.status, "no longer answers" in result.output) == (1, True), result.output
