"""What rlx makes of Gym's configs, rows and results, without a Gym. tests/systems has the real one."""

import pytest

from rlx.envs.gym import unsupported
from rlx.envs.gym.layout import Layout, Route
from rlx.envs.gym.results import reward_of
from tests.support.gym import POLICY, agent, model, model_named, resources

URL = "http://policy/v1"
CONFIG = {
    "policy_base_url": URL,
    "policy_model": model(URL),
    "maths": resources("maths"),
    "maths_agent": agent("maths"),
    "code": resources("code"),
    "plain": agent("code"),
    "careful": agent("code"),
    "pinned": resources("code", datasets=[{"name": "train", "agent": "second"}]),
    "first": agent("pinned"),
    "second": agent("pinned"),
}


@pytest.mark.parametrize(
    ("agent_ref", "source", "default", "agent_map", "expected"),
    [
        (None, "maths", "plain", {}, "maths_agent"),  # env.agent does not take rows that tell their agent
        (None, "careful", None, {}, "careful"),
        (None, "pinned", None, {}, "second"),
        (None, "code", "careful", {}, "careful"),
        (None, "code", None, {"code": "plain"}, "plain"),
        ("first", "maths", None, {}, "first"),
        ("renamed", None, None, {"renamed": "plain"}, "plain"),
        (None, None, "plain", {}, "plain"),
    ],
)
def test_a_row_goes_to_its_agent(agent_ref, source, default, agent_map, expected):
    assert Layout(CONFIG | {"agent_map": agent_map}).agent_for(Route(agent_ref, source), default) == expected


@pytest.mark.parametrize(
    ("route", "default", "words"),
    [
        (Route(None, "code"), "maths_agent", r"careful and plain .* \+env.overrides.agent_map.code="),
        (Route(None, "math"), "plain", "task_source is math, which this Gym lacks.* Did you mean maths"),
        (Route("plane", None), None, "agent plane, which this Gym lacks. Did you mean plain"),
        (Route(None, None), None, "Set env.agent"),
    ],
)
def test_a_row_whose_agent_is_in_doubt_is_refused(route, default, words):
    with pytest.raises(ValueError, match=words):
        Layout(CONFIG).agent_for(route, default)


def found(servers, attached=False):
    layout = Layout(CONFIG | {"agent": agent("verifier")} | servers)
    used = layout.used_by("agent")
    return " ".join(text for own in used for text in unsupported.server_problems(layout, own, attached=attached))


def judged_by(judge, **settings):
    return {"verifier": resources("rubric", judge_model_server=model_named("judge"), **settings), "judge": judge}


@pytest.mark.parametrize(
    ("servers", "words"),
    [
        ({"verifier": resources("rubric", judge_model_server=POLICY)}, "verifier has the policy as its judge_model"),
        ({"verifier": resources("rubric", judge_base_url=URL)}, "the policy as its judge_base_url"),
        (judged_by(model(URL)), "verifier has the policy as its judge_model_server"),
        (judged_by(model("MISSING")), "judge has no URL"),
        (judged_by({"responses_api_models": {"genrm_model": {}}}), "judge would start vLLM"),
        ({"agent": agent(None, "tau2", user_model_server=POLICY)}, "agent has the policy as its user_model_server"),
        ({"verifier": resources("swebench", sandbox_provider="sandbox")}, "needs a sandbox provider named sandbox"),
        ({"agent": agent(None, "osworld_agent")}, "agent (osworld_agent) cannot be trained"),
    ],
)
def test_what_cannot_work_is_named(servers, words):
    assert words in found(servers)


def test_a_judge_of_its_own_or_one_that_is_switched_off_is_accepted():
    assert not found(judged_by(model("http://judge/v1")))
    assert not found(judged_by(model(URL), should_use_judge=False))
    assert not found({"agent": agent(None, "own", llm_server=POLICY)})


def test_an_agent_that_needs_rlxs_policy_server_is_refused_only_in_a_gym_that_runs_already():
    servers = {"agent": agent(None, "swe_agents")}
    assert (found(servers), "already running" in found(servers, attached=True)) == ("", True)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": "hi", "metadata": {"audio_path": "a.wav"}}, "audio_path"),
        ({}, "no input"),
        ({"input": "hi", "tool_choice": "required"}, "tool_choice"),
        ({"input": "hi", "text": {"format": {"type": "json_schema"}}}, "json_schema"),
    ],
)
def test_a_row_that_the_endpoint_would_refuse_is_refused_beforehand(parameters, words):
    with pytest.raises(ValueError, match=words):
        unsupported.check_request(parameters)


def reward(implementation="simple_agent", **result):
    server = Layout({"agent": agent(None, implementation)}).servers["agent"]
    return reward_of({"reward": 0.0, **result}, {}, server).value


@pytest.mark.parametrize(
    "result",
    [
        {"mask_sample": True},
        {"_ng_failure_class": "judge_failed"},
        {"_ng_no_persist": True},
        {"instance_config": {"mask_sample": True}},
        {"delegated_response": {"_ng_failure_class": "judge_failed"}},
        {"tool_timeout_count": 0, "response": {"output": [{"output": "Client timed out"}]}},
        {"evaluation_completed": False},
        {"implementation": "finance_agent", "response": {"metadata": {"stop_reason": "error"}}},
        {"implementation": "vcqa_agent", "error": "OSError: no sandbox"},
        {"implementation": "harbor_agent", "metadata": {}},
        {"implementation": "mini_swe_agent", "metadata": {}},
        {"implementation": "mini_swe_agent_2", "metadata": {"error": "no such image", "traceback": ""}},
    ],
)
def test_a_broken_rollout_is_a_failure(result):
    with pytest.raises(RuntimeError, match="not valid"):
        reward(**result)


def test_a_wrong_answer_keeps_its_zero():
    assert reward(mask_sample=False, failure_kind="agent_timeout", instance_config={"mask_sample": False}) == 0
    assert reward("mini_swe_agent_2", metadata={"error": "This model's maximum context length is used up"}) == 0


def test_the_config_that_swe_agents_returns_is_not_saved():
    server = Layout({"agent": agent(None, "swe_agents")}).servers["agent"]
    result = {"reward": 1, "resolved": True, "instance_config": {"ng_global_config_dict_str": "api_key: hidden"}}
    assert reward_of(result, {}, server).info == {"resolved": True}
