"""The real NeMo Gym, with the agents and verifiers that need more of a trainer than simple_agent does."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import yaml

from rlx.envs.gym.layout import Layout, Route
from rlx.examples import gym, swe
from tests.support.gym import agent, free_port, judge, model, model_named, resources
from tests.support.runs import ROOT, metrics, read_jsonl, write_jsonl

pytestmark = pytest.mark.system
matrix = pytest.mark.matrix

COUNTER_CONFIG = "resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml"
SECRET = "a-judges-key"
MARKS = [
    {"mask_sample": True},
    {"_ng_failure_class": "judge_failed"},
    {"instance_config": {"mask_sample": True}},
    {"delegated_response": {"mask_sample": True}},
]


def row(source, text="hi", **fields):
    return {"responses_create_params": {"input": text}, "task_source": source, **fields}


def own_gym(config, rows):
    shutil.copytree(ROOT / "tests/gym_servers", ".", dirs_exist_ok=True)
    Path("own.yaml").write_text(yaml.safe_dump(config))
    return ["env=gym", "env.configs=[own.yaml]", "data.shuffle=false", "data.train=" + write_jsonl("rows.jsonl", rows)]


def genrm(url, size):
    settings = {"genrm_model_server": model_named("judge"), "genrm_responses_create_params": {"input": []}}
    settings |= {"num_rollouts_per_prompt": size, "genrm_parse_retries": 0, "comparison_strategy": "all_pairs"}
    return {"genrm": resources("genrm_compare", **settings), "genrm_agent": agent("genrm"), "judge": model(url)}


def by_length(request):
    """GenRM's verdict on two answers, which here is a fifth of their lengths plus 1."""
    first, second = (1 + len(request["metadata"][f"response_{n}"]) / 5 for n in (1, 2))
    return json.dumps({"score_1": first, "score_2": second, "ranking": 3.5})


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=matrix)])
def test_a_collated_mixture_trains_own_requests_and_genrm_and_no_broken_rollout(rlx, scripted, workers):
    calls = itertools.count()

    def flaky(request):
        """The first verdict cannot be read, so its group is tried again as a whole."""
        if "metadata" not in request:
            return None if "crash" in str(request) else "Fine."
        return by_length(request) if next(calls) else ""

    rows = [
        *(row("marks", marks=marks) for marks in MARKS),
        row("own", second_request={"response_format": {"type": "json_object"}}),
        row("marks", question="crash"),
        row(
            "marks", question="Well?", marks={"failure_kind": "agent_timeout", "note": f"sent {SECRET}"}
        ),  # alone, that leaves the reward valid
        row("own"),
        *(row("genrm", "the same prompt") for _ in range(2)),
    ]
    with judge(flaky) as url:
        config = {"marks": resources("marks", judge=model_named("judge")), "marks_agent": agent("marks")}
        config |= {"own": agent(None, "own_requests", concurrency=2), "search_api_key": SECRET}
        config["policy_model"] = {"responses_api_models": {"vllm_model": {"num_workers": workers}}}
        arguments = own_gym(config | genrm(url, 4), rows)
        output = rlx(
            *scripted("chatter"), *arguments, "algorithm.prompts_per_step=4", "run.steps=1", "run.save_tokens=true"
        )
    ledger = read_jsonl("run/ledger.jsonl")
    assert [entry["outcome"] for entry in ledger] == ["failed"] * 6 + ["trained"] * 4
    assert "could not answer the agent's last request" in ledger[4]["failures"][0]
    assert not any("failures" in entry for entry in ledger[6:])
    assert "a call of judge failed" in ledger[5]["failures"][0]
    assert output.count("refused a request that names no episode") == 1
    assert re.search(r"An episode failed on rows.jsonl, line (9|10)\n", output)

    lines = read_jsonl("run/rollouts/step_1.jsonl")
    assert Counter((line["env"], line["turns"], len(line["sequences"])) for line in lines) == {
        ("marks_agent", 1, 1): 4,
        ("own", 2, 1): 4,
        ("genrm_agent", 1, 1): 8,
    }
    assert lines[0]["grader"]["note"] == "sent [secret]"
    assert output.count("The Gym agent own has a concurrency of 2") == 1
    for line in lines:
        answer = line["messages"][-1]["content"]
        expected = 1 + len(answer) / 5 if line["env"] == "genrm_agent" else len(answer)
        assert line["reward"] == pytest.approx(expected)
    assert metrics("run")[0]["train/logprob_error"] < 1e-4 < metrics("run")[0]["train/grad_norm"]


def test_a_server_that_lacks_a_package_is_refused_with_the_command_that_adds_it(rlx, scripted):
    arguments = own_gym({"marks": resources("marks"), "agent": agent("marks")}, [row("marks")])
    Path("resources_servers/marks/requirements.txt").write_text("-e nemo-gym @ ../../\npydantic\nno-such>=1  # why\n")
    with Path("resources_servers/marks/app.py").open("a") as file:
        file.write("\ndef later():\n    import no_such\n")
    message = rlx(*scripted("chatter"), *arguments, status=2)
    assert "marks lacks a package: it imports no_such. Add it with `make gym GYM_PACKAGES='no-such>=1'`" in message


@matrix
def test_what_cannot_work_is_refused_before_a_model_loads(rlx, scripted):
    def refusal(config, *more):
        message = rlx(*scripted("chatter"), *own_gym(config, [row("genrm")]), *more, status=2)
        assert "micro-batches" not in message
        return message

    assert "compares 16 answers to a prompt, but it would get 4" in refusal(genrm("http://127.0.0.1:1/v1", 16))
    unreachable = refusal(genrm("http://127.0.0.1:1/v1", 4), "env.start_timeout=20")
    assert "waiting for the model of judge at 127.0.0.1:1" in unreachable
    assert "genrm has the policy as its genrm_model_server" in refusal(genrm("${policy_base_url}", 4), "dry_run=true")
    Path("resources_servers/broken").mkdir()
    Path("resources_servers/broken/app.py").write_text("import no_such")
    assert "pip install no_such" in refusal({"genrm": resources("broken"), "agent": agent("genrm")})


@matrix
def test_a_task_source_goes_to_the_agent_that_gym_chooses_in_every_config_that_it_ships():
    program = (
        "import json, sys, omegaconf\n"
        "from nemo_gym.rollout_collection import RolloutCollectionHelper as Gym\n"
        "for config, source in json.load(sys.stdin):\n"
        "    try: Gym.resolve_task_sources([row := {'task_source': source}], omegaconf.OmegaConf.create(config))\n"
        "    except ValueError: print(None)\n"
        "    else: print(row['agent_ref']['name'])"
    )
    files = (ROOT / ".venvs/gym").glob("lib/*/site-packages/resources_servers/*/configs/*.yaml")
    texts = [file.read_text() for file in files]
    configs = [
        yaml.safe_load(text.replace("${", "(").replace("???", "x")) or {} for text in texts if "_inherit" not in text
    ]
    cases = [(config, name) for config in configs for name in Layout(config).servers]
    gyms = subprocess.check_output([ROOT / ".venvs/gym/bin/python", "-c", program], input=json.dumps(cases), text=True)

    def ours(config, source):
        try:
            return Layout(config).agent_for(Route(None, source), None)
        except ValueError:
            return "None"

    assert len(cases) > 500
    assert [ours(*case) for case in cases] == gyms.splitlines()[-len(cases) :]


@matrix
@pytest.mark.timeout(3000)
def test_prompts_that_are_too_long_cost_no_other_episode_in_100_steps_with_groups_of_16(child, scripted):
    counter = next(gym.tasks("train"))
    rows = [
        counter | {"responses_create_params": {"input": f"Say {n} or 0." + " Please." * 100 * bool(n % 3)}}
        for n in range(300)
    ]
    data = ["data.train=" + write_jsonl("rows.jsonl", rows), "env=gym", f"env.configs=[{COUNTER_CONFIG}]"]
    sizes = ["algorithm.prompts_per_step=1", "algorithm.group_size=16", "run.steps=100", "model.max_seq_len=500"]
    result = child(*scripted("chatter"), *data, *sizes, "rollout.retries=0", "checkpoint.every=0").result(2900)
    assert result.status == 0, result.output
    ledger = read_jsonl("run/ledger.jsonl")
    outcomes = Counter(entry["outcome"] for entry in ledger)
    late = Path("run/gym/policy_model.log").read_text().count("episode_not_found")
    print(outcomes, f"{late} lines on late requests")
    assert (outcomes["trained"], outcomes["failed"]) == (100, 0) and outcomes["too_long"] > 190
    assert not any("failures" in entry for entry in ledger)
    assert all(len(read_jsonl(f"run/rollouts/step_{step}.jsonl")) == 16 for step in range(1, 101))


def rewards_by_call(step=1):
    """The rewards of the episodes, by the arguments of each call that they made."""
    rewards = defaultdict(set)
    for line in read_jsonl(f"run/rollouts/step_{step}.jsonl"):
        for call in (call for message in line["messages"] for call in message.get("tool_calls", ())):
            rewards[str(*call["function"]["arguments"].values())].add(line["reward"])
    return rewards


@matrix
@pytest.mark.timeout(900)
def test_gyms_mini_swe_agent_repairs_a_repository_and_is_trained(child, scripted):
    task = next(swe.tasks("train"))
    # SWE-bench knows a repository by its name, and runs plain pytest for this one.
    task |= {"repo": "psf/requests", "version": "2.31", "base_commit": "HEAD", "subset": "verified", "split": "test"}
    sandbox = {
        "sandbox_provider": {"local": {"workspace_root": str(Path("sandboxes").absolute())}},
        "sandbox_spec": {"files": task.pop("files"), "env": {"HOME": str(Path.cwd()), "PYTHONPATH": "."}},
        "sandbox_environment_kwargs": {"cwd": "", "user": None},
    }
    config = {"mini": agent(None, "mini_swe_agent_2", env="sandbox", concurrency=4, step_limit=5, **sandbox)}
    rows = [row("mini", [], **task | {"repo": "no/such"}), row("mini", [], **task)]
    arguments = [*own_gym(config, rows), f"env.python={ROOT}/.venvs/gym-swe/bin/python"]
    sizes = ["algorithm.prompts_per_step=1", "run.steps=1", "rollout.retries=0", "run.save_tokens=true"]
    result = child(*scripted("mini_repair"), *arguments, *sizes).result(850)
    assert result.status == 0, result.output
    assert [entry["outcome"] for entry in read_jsonl("run/ledger.jsonl")] == ["failed", "trained"], result.output
    rewards = rewards_by_call()
    assert (rewards["sed -i 's/a - b/a + b/' totals.py"], rewards["ls"]) == ({1}, {0})
    assert {(line["turns"], len(line["sequences"])) for line in read_jsonl("run/rollouts/step_1.jsonl")} == {(2, 1)}
    assert metrics("run")[0]["train/logprob_error"] < 1e-4 < metrics("run")[0]["train/grad_norm"]


@matrix
@pytest.mark.skipif(
    not (ROOT / ".venvs/gym-skills").exists(),
    reason="needs `scripts/build-gym .venvs/gym-skills` with flask, ipython and grpo_gym_8b's package in GYM_PACKAGES",
)
def test_ns_tools_keeps_variables_in_a_real_sandbox_and_its_loss_is_no_wrong_answer(child, scripted):
    python, port = ROOT / ".venvs/gym-skills/bin/python", free_port()
    configs = [f"resources_servers/{name}/configs/{name}.yaml" for name in ("ns_tools", "math_with_judge")]
    arguments = [*scripted("stateful_python"), "env=gym", f"env.configs=[{','.join(configs)}]", f"env.python={python}"]
    arguments += ["data.train=generated:rlx.examples.gym.python_tasks", "run.steps=1000", "rollout.max_failed_groups=3"]
    arguments.append(f"+env.overrides.ns_tools.resources_servers.ns_tools.sandbox_port='{port}'")
    server = "nemo_skills.code_execution.local_sandbox.local_sandbox_server"
    sandbox = subprocess.Popen(
        [python, "-m", "flask", "--app", server, "run", f"--port={port}"], start_new_session=True
    )
    try:
        run = child(*arguments)
        run.wait_until(lambda: metrics("run"), seconds=250)
    finally:
        os.killpg(sandbox.pid, signal.SIGKILL)
    result = run.result(250)
    assert (result.status, "could not reach its sandbox" in result.output) == (2, True), result.output
    assert metrics("run")[0]["train/logprob_error"] < 1e-4 < metrics("run")[0]["train/grad_norm"]
    for step in range(1, len(metrics("run")) + 1):
        rewards = {cell: found for cell, found in rewards_by_call(step).items() if not cell.startswith("x =")}
        assert rewards and all(found == {float("*" in cell)} for cell, found in rewards.items())
