"""The groups that a run had finished, and not yet trained on, when it saved: one file beside the weights."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from rlx.artifacts import files
from rlx.config.identity import differences
from rlx.errors import UserError, first_line
from rlx.records import Group, Reward, Task, TokenSequence, Trajectory


def write_backlog(path: Path, groups: Mapping[int, Group], identity: dict[str, Any]) -> None:
    """`groups` are by their places in the order of the data. In the JSON, an array is the name of its tensor."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: Any) -> str:
        if not isinstance(value, np.ndarray):
            return str(value)
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return name

    described = {
        place: {
            "outcome": group.outcome,
            "failures": group.failures,
            "trajectories": [*map(asdict, group.trajectories)],
        }
        for place, group in groups.items()
    }
    text = json.dumps({"identity": identity, "groups": described}, default=set_aside)
    with files.new_file(path) as temporary:
        temporary.write_bytes(save({"json": np.frombuffer(text.encode(), np.uint8), **arrays}))


def read_backlog(path: Path, identity: dict[str, Any], at: Callable[[int], tuple[int, Task]]) -> dict[int, Group]:
    """None of them if the run has changed since, as by a new reward. `at` gives the epoch and the task of a place."""
    if not path.exists():
        return {}
    try:
        arrays = load_file(path)
    except SafetensorError as error:
        raise UserError(
            f"{path} is damaged: {first_line(error)}. Remove it, and its groups are played again."
        ) from None
    content = json.loads(arrays["json"].tobytes())
    if any(differences(content["identity"], identity)):
        return {}

    def trajectory(saved: dict[str, Any]) -> Trajectory:
        sequences = [TokenSequence(arrays[own["token_ids"]], arrays[own["loss_mask"]]) for own in saved["sequences"]]
        rebuilt: dict[str, Any] = {name: arrays[saved[name]] for name in ("logprobs", "versions")}
        rebuilt |= {"sequences": sequences, "reward": Reward(**saved["reward"])}
        return Trajectory(**saved | rebuilt)

    return {
        int(place): Group(task, epoch, saved["outcome"], [*map(trajectory, saved["trajectories"])], saved["failures"])
        for place, saved in content["groups"].items()
        for epoch, task in [at(int(place))]
    }
