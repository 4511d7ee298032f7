"""Real, unmodified clients train through the endpoint. `make test-setup` installs them."""

import asyncio
import os
import re
import tempfile
from pathlib import Path

import pytest

import rlx as public
from tests.support.chat_models import NO_TOOLS
from tests.support.runs import ROOT, metrics, read_jsonl, write_jsonl

pytestmark = pytest.mark.system

BIN = ROOT / ".venvs/agents/bin"
OPENAI_AGENT = """
import openai
client = openai.OpenAI()
model = client.models.list().data[0].id
tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
messages = [{"role": "user", "content": "How is Oslo?"}]
with client.chat.completions.stream(model=model, messages=messages) as stream:  # abandoned, and asked again with tools
    stream.get_final_completion()
message = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sun"}]
chunks = client.chat.completions.create(model=model, messages=messages, tools=tools, stream=True)
open("greeting.txt", "w").write("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
"""
AGENTS_LIBRARY = """
import asyncio, agents

@agents.function_tool
def weather(city: str) -> str:
    return f"sun in {city}"

async def main():
    agent = agents.Agent(name="forecaster", instructions="Be brief.", tools=[weather])
    if STREAMED:
        result = agents.Runner.run_streamed(agent, "How are Oslo and Rome?", auto_previous_response_id=True)
        async for event in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "How are Oslo and Rome?")
    open("greeting.txt", "w").write(result.final_output)

asyncio.run(main())
"""


class Outside(public.Env):
    """Runs an agent as a program, and looks at the file that it wrote."""

    def __init__(self, agent):
        mini = [BIN / "mini", "--model", "openai/rlx", "--task", "Write hello to greeting.txt."]
        self.command = {
            "openai": [BIN / "python", "-c", OPENAI_AGENT],
            "agents": [BIN / "python", "-c", f"STREAMED = False{AGENTS_LIBRARY}"],
            "agents-streamed": [BIN / "python", "-c", f"STREAMED = True{AGENTS_LIBRARY}"],
            "mini": [*mini, "--yolo", "--exit-immediately", "--output", "trajectory.json"],
        }[agent]

    async def play(self, task, chat):
        address = await chat.address()
        with tempfile.TemporaryDirectory() as folder:
            variables = {
                "OPENAI_BASE_URL": address.base_url,
                "OPENAI_API_KEY": address.api_key,
                "OPENAI_AGENTS_DISABLE_TRACING": "1",
                "PATH": os.environ["PATH"],
                "MSWEA_CONFIGURED": "1",
                "MSWEA_COST_TRACKING": "ignore_errors",
                "HOME": folder,
                "LITELLM_LOCAL_MODEL_COST_MAP": "true",
            }
            process = await asyncio.create_subprocess_exec(*self.command, cwd=folder, env=variables)
            assert await process.wait() == 0
            saved = Path(folder, "trajectory.json")
            assert not saved.exists() or '"exit_status": "Submitted"' in saved.read_text()
            return len(Path(folder, "greeting.txt").read_text())


@pytest.mark.parametrize(
    ("agent", "script", "branches"),
    [("openai", "weather", 2), ("mini", "mini", 1), ("agents", "two_cities", 1), ("agents-streamed", "two_cities", 1)],
)
def test_an_unmodified_agent_is_trained(rlx, scripted, agent, script, branches):
    env = [
        f"env._target_={__name__}.Outside",
        f"env.agent={agent}",
        "data.train=" + write_jsonl("d", [{"prompt": "x"}]),
    ]
    rlx(*scripted(script), *env, "run.steps=1", "algorithm.prompts_per_step=1", "run.save_tokens=true")
    [row], lines = metrics("run"), read_jsonl("run/rollouts/step_1.jsonl")
    assert [(line["turns"], len(line["sequences"])) for line in lines] == [(1 + branches, branches)] * 4
    assert row["train/logprob_error"] < 1e-4 < row["train/grad_norm"]


def test_codex_is_trained_as_the_manual_shows(rlx, scripted, monkeypatch):
    Path("coding.py").write_text(re.search(r"# coding\.py.*?(?=```)", (ROOT / "docs/agents.md").read_text(), re.S)[0])
    monkeypatch.setenv("PATH", f"{ROOT / '.venvs/codex/node_modules/.bin'}{os.pathsep}{os.environ['PATH']}")
    data = write_jsonl("d", [{"prompt": "Write hello to greeting.txt.", "answer": "hello"}])
    # The tiny model has a token for each byte, and would take minutes over Codex's 40 kB of instructions and tools.
    Path("short.jinja").write_text(NO_TOOLS.replace("m.content", "m.content[-400:]"))
    sizes = ["run.steps=1", "algorithm.prompts_per_step=1", "run.save_tokens=true", "rollout.retries=0"]
    env = ["env._target_=coding.Codex", f"data.train={data}"]
    rlx(*scripted("codex"), *env, "model.chat_template=short.jinja", *sizes)
    [row], lines = metrics("run"), read_jsonl("run/rollouts/step_1.jsonl")
    assert [(line["turns"], len(line["sequences"])) for line in lines] == [(2, 1)] * 4
    assert {line["reward"] for line in lines} == {0, 1}
    assert row["train/logprob_error"] < 1e-4 < row["train/grad_norm"]
