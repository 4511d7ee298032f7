"""Saved rollouts: a file for each step, with a line for each trajectory."""

import asyncio
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlx.artifacts import files
from rlx.records import Group, KeptSets, Message, ScoredEpisode, Trajectory

GROUPS_IN_STEP = "groups_in_step"  # the field of each line of a file that holds only a sample of its step's groups


@dataclass(frozen=True, slots=True)
class Rollout:
    """A rollout is a trajectory that is to be saved."""

    group: Group
    trajectory: Trajectory
    training: dict[str, float]  # the fields of its line that the update gave

    @classmethod
    def trained(cls, episode: ScoredEpisode, **more: float) -> Self:
        training = {"shaped_reward": episode.shaped_reward, "advantage": episode.advantage}
        if episode.sampler_gap is not None:  # under algorithm.seq_logprob_error_threshold
            training |= {"seq_logprob_error": episode.sampler_gap, "dropped": episode.dropped}
        return cls(episode.group, episode.trajectory, training | more)


@dataclass(frozen=True)
class RolloutFile:
    """This is all that is needed to write the file of a step or of a validation."""

    step: int
    validation: bool
    rollouts: deque[Rollout]
    with_tokens: bool

    def take_lines(self) -> Iterator[dict[str, Any]]:
        """Yield the lines, and let go of each rollout, so that its memory is free before the file is complete."""
        while self.rollouts:
            rollout = self.rollouts.popleft()
            yield describe(rollout.group, rollout.trajectory, self.with_tokens, **rollout.training)


def describe(group: Group, trajectory: Trajectory, with_tokens: bool, **training: float | None) -> dict[str, Any]:
    line: dict[str, Any] = {
        "task_id": group.task.id,
        "group_id": group.id,
        "env": group.task.env,
        "messages": list(trajectory.messages),
        "reward": trajectory.reward.value,
        "reward_components": dict(trajectory.reward.components),
        **training,
        "finish_reason": trajectory.finish_reason,
        "generated_tokens": trajectory.generated_tokens,
        "turns": trajectory.turns,
        "answer": group.task.answer,
        "grader": dict(trajectory.reward.info),
    }
    if trajectory.thinking_budget_hit is not None:
        line["thinking_budget_hit"] = trajectory.thinking_budget_hit
    if trajectory.turn_rewards:
        line["turn_rewards"] = list(trajectory.turn_rewards)
    if with_tokens:
        line["sequences"] = [
            {"token_ids": sequence.token_ids.tolist(), "loss_mask": sequence.loss_mask.astype(int).tolist()}
            for sequence in trajectory.sequences
        ]
        if trajectory.kept_sets:
            line["kept_sets"] = trajectory.kept_sets.tolist()
    return line


def append_with_kept_sets(path: Path, lines: Iterable[tuple[str, KeptSets | None]]) -> None:
    """Append lines of JSON that lack only their kept sets, which `describe` puts last."""
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        for line, sets in lines:
            last_field = f', "kept_sets": {json.dumps(sets.tolist())}' if sets else ""
            file.write(line.removesuffix("}\n") + last_field + "}\n")


def calls_of(message: Message) -> list[str]:
    """Return the tool calls of a message, for people to read."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]


class Rollouts:
    """This is the folder rollouts/ of a run, with a JSONL file for each training step and each validation."""

    def __init__(self, folder: Path, check_lock: Callable[[], None] = lambda: None) -> None:
        """`check_lock` raises if this process may no longer write here."""
        self.folder = folder
        self._check_lock = check_lock

    def write(self, step: int, lines: Iterable[dict[str, Any]], *, validation: bool = False) -> None:
        self._check_lock()
        self.folder.mkdir(exist_ok=True)
        files.write_text(self.path(step, validation), map(files.json_line, lines))

    async def write_in_thread(self, file: RolloutFile) -> None:
        await asyncio.to_thread(self.write, file.step, file.take_lines(), validation=file.validation)

    def lines(self, step: int, *, validation: bool = False) -> Iterator[dict[str, Any]]:
        return iter(files.Journal(self.path(step, validation)))

    def read(self, step: int, *, validation: bool = False) -> list[dict[str, Any]]:
        return list(self.lines(step, validation=validation))

    def steps(self, *, validation: bool = False) -> list[int]:
        """Return the steps that have any saved rollouts."""
        return [step for step in self._written(validation) if self.path(step, validation).stat().st_size]

    def _written(self, validation: bool) -> list[int]:
        pattern = self.path("(0|[1-9][0-9]*)", validation).name
        names = (re.fullmatch(pattern, path.name) for path in self.folder.glob("*.jsonl"))
        return sorted(int(name[1]) for name in names if name)

    def cut(self, last_step: int) -> None:
        for validation in (False, True):
            for step in self._written(validation):
                if step > last_step:
                    self.path(step, validation).unlink()

    def path(self, step: int | str, validation: bool) -> Path:
        return self.folder / f"{'val_' if validation else ''}step_{step}.jsonl"
