"""Steps an hour, synchronous and asynchronous, where an environment's waits have a long tail."""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from rlx import Chat, Env, Task

PROMPTS, GROUP_SIZE = 4, 4


def wait(key: object) -> float:
    return random.Random(str(key)).lognormvariate(0, 1)


class Slow(Env):
    """This environment takes one answer and then waits, as for a tool. Its reward is noise, so every group trains."""

    def __init__(self, scale: float) -> None:
        self._scale = scale
        self._played: dict[str, int] = {}

    async def play(self, task: Task, chat: Chat) -> float:
        self._played[task.id] = sample = self._played.get(task.id, -1) + 1
        await chat.complete(task.messages)
        await asyncio.sleep(self._scale * wait((task.id, sample)))  # the same waits in both runs
        return random.Random(str((sample, task.id))).random()


def seconds_a_step(model: str, steps: int, scale: float, *settings: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.jsonl")
        data.write_text("".join(f'{{"prompt": "Tell me about the number {n}."}}\n' for n in range(steps * PROMPTS)))
        arguments = [
            *(f"model.name={model}", f"data.train={data}", "env._target_=long_tail.Slow", f"+env.scale={scale}"),
            *(f"algorithm.prompts_per_step={PROMPTS}", f"algorithm.group_size={GROUP_SIZE}", "checkpoint.every=0"),
            *("generation.max_new_tokens=16", f"run.steps={steps}", f"run.dir={folder}/run", *settings),
        ]
        command = [sys.executable, "-m", "rlx", *arguments]
        subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL, check=True)
        return [json.loads(line)["time/step"] for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    model, steps = options.model, options.steps

    work = fmean(seconds_a_step(model, 4, 0.0)[1:])
    # A synchronous step waits for its slowest episode. Scale the waits so that this takes as long as the work.
    slowest = fmean(max(wait((step, n)) for n in range(PROMPTS * GROUP_SIZE)) for step in range(1000))
    synchronous = fmean(seconds_a_step(model, steps, work / slowest))
    print(
        f"synchronous  {3600 / synchronous:5.0f} steps an hour, {1 - work / synchronous:.0%} of it waiting", flush=True
    )
    for staleness in (1, 2):
        found = fmean(
            seconds_a_step(model, steps, work / slowest, "algorithm=async_grpo", f"algorithm.max_staleness={staleness}")
        )
        print(f"staleness {staleness}  {3600 / found:5.0f} steps an hour, {synchronous / found:.2f}x", flush=True)


if __name__ == "__main__":
    main()
