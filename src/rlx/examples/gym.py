"""Generates rows for two environments that come with NeMo Gym: a counter that is changed through a tool, and maths."""

import json
import random
from collections.abc import Iterator

from rlx.envs.word_problems import word_problems
from rlx.records import Row

_INCREMENT = {
    "type": "function",
    "name": "increment_counter",
    "description": "Add to the counter.",
    "parameters": {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]},
    "strict": False,
}


def tasks(split: str) -> Iterator[Row]:
    """Yield three counter tasks for each maths task."""
    rng = random.Random(split)
    sums = [(first, second) for first in range(1, 40) for second in range(1, 40)]
    sums = [pair for pair in sums if (sum(pair) % 8 == 0) == (split == "validation")]
    rng.shuffle(sums)
    for index, (pair, problem) in enumerate(zip(sums, word_problems(split), strict=False)):
        yield _maths(problem) if index % 4 == 3 else _counter(*pair, start=rng.randrange(10))


def python_tasks(split: str) -> Iterator[Row]:
    """Yield large products, for the Python tool of Gym's ns_tools."""
    code = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
    tool = {
        "type": "function",
        "name": "stateful_python_code_exec",
        "description": "Run Python.",
        "parameters": code,
        "strict": False,
    }
    rng = random.Random(split)
    for _ in range(10_000):
        first = rng.randrange(10**8)
        second = rng.randrange(10**8)
        row = _maths({"prompt": f"What is {first} * {second}? Put it in \\boxed{{}}.", "answer": str(first * second)})
        row["responses_create_params"]["tools"] = [tool]
        yield row | {"agent_ref": {"type": "responses_api_agents", "name": "ns_tools_simple_agent"}}


def _counter(first: int, second: int, start: int) -> Row:
    worked = [*_worked("a", 50, 61), *_worked("b", 72, 43)]  # a small model needs to see how tools are called
    return {
        "agent_ref": {"type": "responses_api_agents", "name": "example_session_state_mgmt_simple_agent"},
        "responses_create_params": {"input": [*worked, _ask(first, second)], "tools": [_INCREMENT]},
        "initial_count": start,
        "expected_count": start + first + second,
    }


def _ask(first: int, second: int) -> Row:
    return {"role": "user", "content": f"Add {first} to the counter, and then {second}."}


def _worked(name: str, *counts: int) -> Iterator[Row]:
    yield _ask(*counts)
    for index, count in enumerate(counts):
        call = {"call_id": f"example{name}{index}"}
        yield {"type": "function_call", "name": "increment_counter", "arguments": json.dumps({"count": count}), **call}
        yield {"type": "function_call_output", "output": '{"success":true}', **call}
    yield {"role": "assistant", "content": "Done."}


def _maths(problem: Row) -> Row:
    return {
        "agent_ref": {"type": "responses_api_agents", "name": "math_with_judge_simple_agent"},
        "responses_create_params": {"input": [{"role": "user", "content": problem["prompt"]}]},
        "question": problem["prompt"],
        "expected_answer": problem["answer"],
    }
