"""Multi-turn episodes through the whole loop."""

import re
from pathlib import Path

import aiohttp
import anthropic
import openai
import pytest

import rlx as public
from tests.support.runs import ROOT, metrics, read_jsonl, write_jsonl
from tests.support.scripted import ScriptedEngine


class Talk(public.Env):
    """So many turns, each through the endpoint, and a reward that any mix-up between episodes would break."""

    def __init__(self, turns):
        self.turns = turns

    async def play(self, task, chat):
        address, messages = await chat.address(), task.messages
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            for _ in range(self.turns):
                body = {"messages": messages, "metadata": dict(address.metadata)}
                async with http.post(f"{address.base_url}/chat/completions", json=body) as response:
                    answer = (await response.json())["choices"][0]["message"]
                messages = [*messages, answer, {"role": "user", "content": "go on"}]
        return sum(len(message["content"]) for message in messages)


def talk(turns, prompts):
    data = write_jsonl("talk.jsonl", [{"prompt": prompt} for prompt in prompts])
    return [f"data.train={data}", f"env._target_={__name__}.Talk", f"env.turns={turns}", "run.save_tokens=true"]


def test_eight_episodes_of_ten_turns_compute_each_prefix_once_in_training_and_in_sampling(rlx, scripted, monkeypatch):
    real, seen = ScriptedEngine._advance, []

    def counting(self, decoder, answers):
        embedding = self.model.module.get_input_embeddings()
        with embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel())):
            real(self, decoder, answers)

    monkeypatch.setattr(ScriptedEngine, "_advance", counting)
    sizes = ["algorithm.prompts_per_step=1", "algorithm.group_size=8", "run.steps=1"]
    rlx(*scripted("chatter"), *talk(10, ["word " * 120]), *sizes)

    [row], lines = metrics("run"), read_jsonl("run/rollouts/step_1.jsonl")
    sequences = [sequence["token_ids"] for line in lines for sequence in line["sequences"]]
    distinct = len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)})
    print(
        f"distinct {distinct}, trainer {row['tokens/computed']}, engine {sum(seen)}, plain {sum(map(len, sequences))}"
    )
    assert (len(sequences), row["train/turns"]) == (8, 10)
    assert 0.95 * distinct <= row["tokens/computed"] <= distinct
    assert sum(seen) <= sum(map(len, sequences))
    assert row["train/logprob_error"] < 1e-5


def test_256_concurrent_episodes_lose_none(rlx, scripted):
    sizes = ["algorithm.prompts_per_step=32", "algorithm.group_size=8", "run.steps=1", "rollout.retries=0"]
    rlx(*scripted("chatter"), *talk(3, map(str, range(32))), *sizes)
    lines = read_jsonl("run/rollouts/step_1.jsonl")
    assert [line["turns"] for line in lines] == [3] * 256
    assert all(line["reward"] == 5 + sum(len(message["content"]) for message in line["messages"]) for line in lines)
    assert metrics("run")[0]["train/logprob_error"] < 1e-5


class Forecast(public.Env):
    """A loop over tool calls, with an official client. The reward is the answer's length."""

    def __init__(self, client):
        self._agent = getattr(self, f"_with_{client}")

    async def play(self, task, chat):
        return len(await self._agent(await chat.address(), task.messages))

    async def _with_openai(self, address, items):
        body = {"model": address.model, "tools": [{"type": "function", "name": "weather"}]}
        async with openai.AsyncOpenAI(base_url=address.base_url, api_key=address.api_key) as client:
            first = await client.responses.create(input=items, **body)
            calls = [item for item in first.output if item.type == "function_call"]
            results = [{"type": "function_call_output", "call_id": call.call_id, "output": "sun"} for call in calls]
            async with client.responses.stream(input=[*items, *first.output, *results], **body) as stream:
                return (await stream.get_final_response()).output_text

    async def _with_anthropic(self, address, messages):
        body = {"model": address.model, "max_tokens": 400, "tools": [{"name": "weather", "input_schema": {}}]}
        async with anthropic.AsyncAnthropic(base_url=address.anthropic_base_url, api_key=address.api_key) as client:
            first = await client.messages.create(messages=messages, **body)
            calls = [block for block in first.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": "sun"} for call in calls]
            messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
            async with client.messages.stream(messages=messages, **body) as stream:
                return await stream.get_final_text()


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_an_official_client_s_episode_with_calls_is_trained_as_one_sequence(rlx, scripted, client):
    env = [f"env._target_={__name__}.Forecast", f"env.client={client}"]
    sizes = ["run.steps=1", "algorithm.prompts_per_step=1", "run.save_tokens=true"]
    rlx(*scripted("two_cities"), *env, *sizes, "data.train=" + write_jsonl("d", [{"prompt": "x"}]))
    [row], lines = metrics("run"), read_jsonl("run/rollouts/step_1.jsonl")
    assert [(line["turns"], len(line["sequences"])) for line in lines] == [(2, 1)] * 4
    assert [message["role"] for message in lines[0]["messages"]] == ["user", "assistant", "tool", "tool", "assistant"]
    assert row["train/logprob_error"] < 1e-4 < row["train/grad_norm"]


def test_the_manuals_example_environment_trains(rlx, scripted):
    page = (ROOT / "docs/environments.md").read_text()
    code, command = re.search(
        r"```python\n(# guessing\.py.*?)```\s*```bash\npython -m rlx (.*?)```", page, re.S
    ).groups()
    Path("guessing.py").write_text(code)
    assert len(code.splitlines()) <= 24
    rlx(*command.replace("\\\n", "").split(), *scripted("guess"))
    assert all(row["train/turns"] > 1 and row["train/grad_norm"] > 0 for row in metrics("run"))
