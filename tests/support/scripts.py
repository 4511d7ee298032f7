"""What the scripted engine says, given the prompt's text and the request's random numbers."""

import json
import re


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(prompt):
    return re.findall(r"<tool_response>(.*?)</tool_response>", prompt, re.DOTALL)


def chatter(prompt, rng):
    return "".join(rng.choices("abcdef ", k=rng.randint(3, 12)))


def gym(prompt, rng):
    """Mostly right at both of grpo_gym's tasks, with reasoning, and with calls spaced as no template would."""
    if not (asked := [*re.finditer(r"Add (\d+) to the counter, and then (\d+)", prompt)]):
        start, change = map(int, re.findall(r"\d+", prompt)[-2:])
        return f"\\boxed{{{start + rng.choice([1, -1]) * change}}}"
    done = len(results(prompt[asked[-1].end() :]))
    if done == 2:
        return "Done."
    count = int(asked[-1][done + 1]) + (rng.random() < 0.3)
    odd = f' {{"arguments":{{"count":{count}}},  "name":"increment_counter"}}'
    return f"<think>add {count}</think><tool_call>{odd}</tool_call>"


def anything(prompt, rng):
    """For any task: one call of one of the tools on offer, with arguments of the right types, and then a guess."""
    listing = prompt.rpartition("You can call these tools:\n")[2].partition("\nTo call one, write")
    if listing[1] and len(results(prompt)) == 0:
        tool = json.loads(rng.choice(listing[0].split("\n")))
        return call(tool["name"], **_example(tool.get("parameters") or {"type": "object"}))
    return rng.choice(["The answer is \\boxed{A}.", "<answer>1</answer>", "```python\nprint(1)\n```", '{"a": 1}'])


def _example(schema):
    if schema.get("enum"):
        return schema["enum"][0]
    if schema.get("type") == "object":
        properties = schema.get("properties") or {}
        return {name: _example(properties.get(name, {})) for name in schema.get("required") or ()}
    return {"integer": 1, "number": 1, "boolean": True, "array": []}.get(str(schema.get("type")), "1")


def python(prompt, rng):
    """Keeps a variable between two calls, and answers with what the second showed."""
    start, change = re.findall(r"has (\d+) .*?(\d+)", prompt)[0]
    turns = [call("python", code=f"x = {start}"), call("python", code=f"x {rng.choice('+-')} {change}")]
    return turns[len(results(prompt))] if len(results(prompt)) < 2 else f"It is {results(prompt)[-1]}"


def repair(prompt, rng):
    if results(prompt):
        return "Done."
    return call("bash", command=rng.choice(["sed -i 's/a - b/a + b/; s/1, n)/1, n + 1)/' *.py", "ls"]))


def mini(prompt, rng):
    if results(prompt):
        return call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    return "I will write it.\n" + call("bash", command=f"echo {rng.choice(['hello', 'bye'])} > greeting.txt")


def mini_repair(prompt, rng):
    if results(prompt):
        return call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    return call("bash", command=rng.choice(["sed -i 's/a - b/a + b/' totals.py", "ls"]))


def stateful_python(prompt, rng):
    """Keeps a variable between two calls of ns_tools, and answers with what the second showed."""
    first, second = re.findall(r"What is (\d+) \* (\d+)", prompt)[0]
    cells = [f"x = {first}", f"x {rng.choice('*+')} {second}"]
    done = results(prompt)
    return call("stateful_python_code_exec", code=cells[len(done)]) if len(done) < 2 else f"\\boxed{{{done[-1]}}}"


def weather(prompt, rng):
    return chatter(prompt, rng) if results(prompt) else call("weather", city="Oslo")


def two_cities(prompt, rng):
    """Reasons and calls twice, with calls spaced as no template would, and then answers."""
    if results(prompt):
        return f"<think>both known</think>{chatter(prompt, rng)}"
    calls = (call("weather", city=city).replace(": ", ":") for city in ("Oslo", "Rome"))
    return f"<think>ask twice</think>Looking.{''.join(calls)}"


def codex(prompt, rng):
    if results(prompt):
        return "<think>written</think>Done."
    command = f"echo {rng.choice(['hello', 'bye'])} > greeting.txt"
    return "<think>one command</think>I will write it.\n" + call("exec_command", cmd=command)


def guess(prompt, rng):
    return str(rng.randint(1, 9))


def boxes_one_or_two(prompt, rng):
    return f"\\boxed{{{rng.randint(1, 2)}}}"


def doubles(prompt, rng):
    return f"It is {2 * int(re.findall(r'twice ([0-9]+)', prompt)[0]) + rng.randint(0, 1)}."


def chain_sums(prompt, rng):
    """For reasoning-gym's chain_sum it is right half of the time, and for any other task never."""
    terms = re.findall(r"problem: (.*) =", prompt)
    total = sum(map(int, re.findall(r"-?\d+", terms[0].replace(" ", "")))) if terms else "unknown"
    return f"<answer>{rng.choice([total, 'unknown'])}</answer>"


def adds(prompt, rng):
    return str(sum(map(int, re.findall(r"\d+", prompt)[-2:])))


def digs(prompt, rng):
    """Calls the tool up to three times, at times out of bounds, and then guesses."""
    if len(results(prompt)) < 3 and rng.random() < 0.7:
        return call("dig", place=rng.choice([0, 4, 9]))
    return str(rng.randint(1, 3))
