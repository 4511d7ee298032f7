"""The checkpoints of a run. Each is complete or absent, and none goes before its successor is complete."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rlx.artifacts import files
from rlx.artifacts.ranking import rank_of
from rlx.config.sections import CheckpointConfig
from rlx.errors import UserError
from rlx.records import Metrics

FORMAT_VERSION = 1  # of the run folder and its checkpoints
POLICY = "policy"  # the subfolder of a checkpoint that holds the trained model


@dataclass
class RunState:
    """All of a run's state but the weights."""

    step: int = 0
    metrics: Metrics = field(default_factory=lambda: {"step": 0})  # of that step
    recorded: bool = False  # whether they are in metrics.jsonl; if not, the step has yet to be validated
    data: dict[str, Any] = field(default_factory=dict)  # the cursor of each source
    micro_batches: dict[str, Any] = field(default_factory=dict)  # what the run chose, and for which machine and keys


def read_versioned(path: Path) -> dict[str, Any]:
    content = files.read_json(path)
    if (version := content.pop("format_version", None)) != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, and this rlx reads {FORMAT_VERSION}. Upgrade rlx.")
    return content


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **content})


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._start = folder / "start.json"  # the state at step 0, if the run had to go back there with less memory

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.parent.name) for path in self.folder.glob("*/state.json"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def backlog(self, step: int) -> Path:
        return self.path(step) / "backlog.safetensors"

    def state(self, step: int) -> RunState:
        return RunState(**read_versioned(self.path(step) / "state.json"))

    def newest(self) -> RunState:
        """Where the run goes on: at its last checkpoint, or else at its beginning."""
        if steps := self.steps():
            return self.state(steps[-1])
        return RunState(**read_versioned(self._start)) if self._start.exists() else RunState()

    def keep_micro_batches(self, micro_batches: dict[str, Any]) -> None:
        """Have the run go on from `newest` with these."""
        state = replace(self.newest(), micro_batches=micro_batches)
        self.folder.mkdir(exist_ok=True)
        write_versioned(self.path(state.step) / "state.json" if state.step else self._start, asdict(state))

    async def save(self, state: RunState, save_weights: Callable[[Path], Awaitable[None]]) -> None:
        if state.step in self.steps():  # the weights of a step never change
            write_versioned(self.path(state.step) / "state.json", asdict(state))
            return
        with files.new_folder(self.path(state.step)) as folder:
            await save_weights(folder)
            write_versioned(folder / "state.json", asdict(state))

    def prune(self, config: CheckpointConfig) -> None:
        if config.keep_top_k is None:
            return
        steps = self.steps()
        ranks = {step: rank_of(self.state(step).metrics, str(config.metric), str(config.mode)) for step in steps}
        kept = sorted(steps, key=lambda step: (ranks[step], step), reverse=True)[: config.keep_top_k]
        # One with failures takes no other's place, but it is not deleted while even its floor is the best figure.
        floored = [step for step in steps if f"{config.metric}_floor" in self.state(step).metrics]
        best_floor = max(floored, key=lambda step: (ranks[step], step), default=None)
        if kept and best_floor is not None and ranks[best_floor].figure > ranks[kept[0]].figure:
            kept.append(best_floor)
        for step in set(steps[:-1]) - set(kept):
            files.remove_folder(self.path(step))
