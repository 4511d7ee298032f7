"""Saved rollouts: a file for each step, with a line for each trajectory."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlx.artifacts import files
from rlx.records import Group, Message, Trajectory


def describe(group: Group, trajectory: Trajectory, with_tokens: bool, **training: float | None) -> dict[str, Any]:
    line = {
        "task_id": group.task.id,
        "group_id": group.id,
        "env": group.task.env,
        "messages": trajectory.messages,
        "reward": trajectory.reward.value,
        "reward_components": dict(trajectory.reward.components),
        **training,
        "finish_reason": trajectory.finish_reason,
        "generated_tokens": trajectory.generated_tokens,
        "turns": trajectory.turns,
        "answer": group.task.answer,
        "grader": dict(trajectory.reward.info),
    }
    if with_tokens:
        line["sequences"] = [
            {"token_ids": sequence.token_ids.tolist(), "loss_mask": sequence.loss_mask.astype(int).tolist()}
            for sequence in trajectory.sequences
        ]
    return line


def calls_of(message: Message) -> list[str]:
    """Its tool calls, for people to read."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]


class Rollouts:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, step: int, lines: Iterable[dict[str, Any]], *, validation: bool = False) -> None:
        self.folder.mkdir(exist_ok=True)
        files.write_text(self._path(step, validation), map(files.json_line, lines))

    def lines(self, step: int, *, validation: bool = False) -> Iterator[dict[str, Any]]:
        return iter(files.Journal(self._path(step, validation)))

    def read(self, step: int, *, validation: bool = False) -> list[dict[str, Any]]:
        return list(self.lines(step, validation=validation))

    def steps(self, *, validation: bool = False) -> list[int]:
        paths = self.folder.glob(self._path("[0-9]*", validation).name)
        return sorted(int(number) for path in paths if (number := path.stem.rpartition("_")[2]).isdigit())

    def cut(self, last_step: int) -> None:
        for validation in (False, True):
            for step in self.steps(validation=validation):
                if step > last_step:
                    self._path(step, validation).unlink()

    def _path(self, step: int | str, validation: bool) -> Path:
        return self.folder / f"{'val_' if validation else ''}step_{step}.jsonl"
