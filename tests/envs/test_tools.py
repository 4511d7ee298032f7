import asyncio
import json
import shutil
import threading
from pathlib import Path
from typing import Literal

import pytest

from rlx import RunContext, ToolError
from rlx.envs.tools import ToolsEnv
from rlx.errors import UserError
from rlx.examples import lookup
from rlx.rollout.tools import FunctionTool
from tests.support.episodes import Stage
from tests.support.scripts import call


async def scale(json: int, row, unit: Literal["m", "km"] = "m"):
    """Scale a length."""
    if json < 0:
        raise ToolError("A length cannot be negative.")
    return {"value": row["factor"] / json, "unit": unit}


def test_a_functions_schema_comes_from_its_signature_without_the_row():
    assert FunctionTool(scale).schema["function"] == {
        "name": "scale",
        "description": "Scale a length.",
        "parameters": {
            "type": "object",
            "properties": {
                "json": {"type": "integer"},
                "unit": {"type": "string", "enum": ["m", "km"], "default": "m"},
            },
            "required": ["json"],
        },
    }


def test_the_models_mistakes_are_shown_to_it(chatty):
    calls = [call("scale", json=2), call("scale", json="x"), call("scale", json=-1), call("scale", json=1, row={})]
    env = ToolsEnv([f"{__name__}.scale"], python_tool=False)
    stage = Stage(chatty, ["".join([*calls, call("other")]), "It is 3."])
    trajectory = stage.trajectory(env.play, env=env, row={"factor": 6}, answer="3")
    right, *wrong = (message["content"] for message in trajectory.messages if message["role"] == "tool")
    assert json.loads(right) == {"value": 3, "unit": "m"}
    causes = ["valid integer", "cannot be negative", "row: Extra inputs", "no tool other"]
    assert all(text.startswith("Error") and cause in text for text, cause in zip(wrong, causes, strict=True))
    assert (trajectory.turns, trajectory.reward.value) == (2, 1)


def test_a_tools_own_crash_fails_the_episode_and_the_model_never_sees_it(chatty):
    env = ToolsEnv([f"{__name__}.scale"], python_tool=False, reward="tests.support.rewards.has_a")
    stage = Stage(chatty, [call("scale", json=0), "unasked"])
    group = stage.group(env.play, env=env, row={"factor": 6})
    assert (group.outcome, group.failures) == ("failed", ["ZeroDivisionError: division by zero"])
    assert len(stage.engine.requests) == 1


def never_returns():
    threading.Event().wait()


def test_a_plain_tool_that_blocks_fails_its_episode_and_cannot_keep_the_process_alive(chatty):
    env, earlier = ToolsEnv([f"{__name__}.never_returns"], python_tool=False), set(threading.enumerate())
    group = Stage(chatty, [call("never_returns")], timeout=0.2).group(env.play)
    assert group.failures == ["TimeoutError: the episode was stuck for rollout.timeout=0.2 seconds"]
    assert all(thread.daemon for thread in set(threading.enumerate()) - earlier)


def test_a_model_that_only_ever_calls_is_stopped_and_scored(chatty):
    env = ToolsEnv(["rlx.examples.lookup.room"], python_tool=False, reward="tests.support.rewards.has_a")
    stage = Stage(chatty, [call("room", name="Ana")] * 3, max_turns=3)
    trajectory = stage.trajectory(env.play, env=env, row=next(lookup.tasks("train")))
    assert (trajectory.turns, trajectory.finish_reason, trajectory.reward.value) == (3, "length", 0)


def test_a_lookup_tasks_answer_is_not_in_its_prompt():
    assert all(str(row["answer"]) not in str(row["messages"]) for row in lookup.tasks("validation"))


@pytest.fixture
def weightless(tiny):
    """A model that would fail to load."""
    return f"model.name={shutil.copytree(tiny(), 'weightless', ignore=shutil.ignore_patterns('*.safetensors'))}"


def test_without_bubblewrap_the_run_ends_before_any_model_loads(rlx, weightless, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    output = rlx(weightless, "env=tools", "data.train=generated:rlx.examples.lookup.tasks", status=2)
    assert all(text in output for text in ("apt install bubblewrap", "env.sandbox.backend=none"))


def test_without_gym_the_message_names_the_command(rlx, weightless):
    assert "Run `make gym`" in rlx("+recipe=grpo_gym", weightless, "env.python=nowhere/python", status=2)


def test_a_remote_sandbox_that_is_not_there_is_named():
    env = ToolsEnv(sandbox={"backend": "remote", "url": "http://127.0.0.1:9"})
    with pytest.raises(UserError, match=r"Check env\.sandbox\.url"):
        asyncio.run(env.start(RunContext(Path.cwd(), None)))
