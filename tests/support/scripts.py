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


def weather(prompt, rng):
    return chatter(prompt, rng) if results(prompt) else call("weather", city="Oslo")


def guess(prompt, rng):
    return str(rng.randint(1, 9))


def boxes_one_or_two(prompt, rng):
    return f"\\boxed{{{rng.randint(1, 2)}}}"
