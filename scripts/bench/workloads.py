"""The benchmark's workloads, made from GSM8K, and the reward that both trainers use."""

import json
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlx import Chat, Env, Task

ROWS = 64
GROUP_SIZE = 8
LR = 1e-6
_FIRST_EXAMPLE = 100  # worked examples come from beyond the rows that are asked


@dataclass(frozen=True)
class Workload:
    """A workload is the sizes of one benchmark."""

    examples: int  # worked examples before the question
    prompts_per_step: int
    new_tokens: int
    trl_micro_batches: tuple[int, ...]  # the one that is paired, and then smaller ones, which take less memory
    turns: int = 1
    hybrid: bool = False  # whether the model is a random Qwen3.5, with the given model's tokenizer

    def scaled(self, factor: int) -> "Workload":
        sizes = tuple(size * factor for size in self.trl_micro_batches)
        prompts, tokens = self.prompts_per_step * factor, self.new_tokens * factor
        return replace(self, prompts_per_step=prompts, new_tokens=tokens, trl_micro_batches=sizes)


WORKLOADS = {
    "short": Workload(0, 4, 64, (8, 4)),
    "long": Workload(3, 2, 32, (4, 2)),
    "hybrid-short": Workload(0, 4, 64, (8, 4), hybrid=True),
    "hybrid-long": Workload(3, 2, 32, (4, 2), hybrid=True),
    "turns": Workload(3, 1, 16, (), turns=6),
    "trial": Workload(0, 1, 16, (8,)),  # only shows that both trainers run
    "large": Workload(0, 32, 512, (16,)),  # for a GPU: the sizes of the recipe grpo_math
}


def load_gsm8k(source: str) -> list[dict[str, str]]:
    """The rows from a JSONL file of `question` and `answer`, or from a hub id."""
    if Path(source).is_file():
        return [json.loads(line) for line in Path(source).read_text().splitlines()]
    import datasets

    return datasets.load_dataset(source, "main", split="train").to_list()


def rows(workload: Workload, gsm8k: list[dict[str, str]]) -> list[dict[str, str]]:
    def prompt(index: int) -> str:
        if not workload.examples:
            return gsm8k[index]["question"]
        first = _FIRST_EXAMPLE + index * workload.examples
        worked = [
            f"Question: {example['question']}\nAnswer: {re.sub(r'<<.*?>>', '', example['answer'])}"
            for example in gsm8k[first : first + workload.examples]
        ]
        return "\n\n".join([*worked, f"Question: {gsm8k[index]['question']}\nAnswer:"])

    return [{"prompt": prompt(i), "answer": gsm8k[i]["answer"].rpartition("####")[2].strip()} for i in range(ROWS)]


def reward(completion: str, row: dict[str, Any]) -> float:
    """A hash of the answer, so that no group's rewards are equal and nothing can be skipped."""
    return zlib.crc32(completion.encode()) / 2**32


class Conversation(Env):
    """This environment asks the model to go on for a fixed number of turns."""

    def __init__(self, turns: int) -> None:
        self._turns = turns

    async def play(self, task: Task, chat: Chat) -> float:
        messages = list(task.messages)
        for _ in range(self._turns):
            reply = await chat.complete(messages)
            messages += [reply.message, {"role": "user", "content": "Go on."}]
        return reward(reply.text, task.row)
