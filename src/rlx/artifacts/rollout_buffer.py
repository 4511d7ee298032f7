"""The groups that a run had finished, and not yet trained on, when it saved: one file beside the weights."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from rlx.artifacts import files
from rlx.config.identity import differences
from rlx.errors import UserError, first_line
from rlx.records import Group, Reward, Task, TokenSequence, Trajectory


def write_rollout_buffer(path: Path, groups: Mapping[int, Group], identity: dict[str, Any]) -> None:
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
    arrays["json"] = np.frombuffer(text.encode(), np.uint8)
    with files.new_file(path) as temporary:
        temporary.write_bytes(save(arrays, metadata={"checksum": _checksum(arrays)}))


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with safe_open(path, "numpy") as file:
            arrays, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if metadata and metadata.get("checksum") != _checksum(arrays):  # the first release stored none
            raise ValueError("it does not match its checksum")
    except (SafetensorError, ValueError, TypeError) as error:
        raise UserError(
            f"{path} is damaged: {first_line(error)}. Restore it from a copy, or move it aside to have its groups "
            "played again."
        ) from None
    return arrays


def read_rollout_buffer(
    path: Path, identity: dict[str, Any], at: Callable[[int], tuple[int, Task]]
) -> dict[int, Group]:
    """None of them if the run has changed since, as by a new reward. `at` gives the epoch and the task of a place."""
    if not path.exists():
        return {}
    arrays = _load(path)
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
