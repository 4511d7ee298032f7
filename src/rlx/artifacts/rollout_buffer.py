"""The rollout buffer of a checkpoint: the groups that the run had finished, and not yet trained on, when it saved."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rlx.artifacts import files
from rlx.config.identity import differences
from rlx.errors import UserError, failed_write, first_line
from rlx.records import Group, KeptSets, Outcome, Reward, Task, TokenSequence, Trajectory

_SCORED = "trained"  # the file names this outcome as the ledger will


def write_rollout_buffer(path: Path, groups: Mapping[int, Group], identity: dict[str, Any]) -> None:
    """Writes the groups, whose keys are their cursors in the data. In the JSON, a tensor's name stands for an array."""
    arrays: dict[str, np.ndarray] = {}

    def stored(value: Any) -> Any:
        if is_dataclass(value) and not isinstance(value, type):  # `asdict` would copy every message and array
            return {entry.name: getattr(value, entry.name) for entry in fields(value)}
        if not isinstance(value, np.ndarray):
            return str(value)
        name = str(len(arrays))
        arrays[name] = np.ascontiguousarray(value)
        return name

    # A group at a time, since one call for all would hold the interpreter for seconds, and the text several times.
    text = bytearray(f'{{"identity": {json.dumps(identity, default=stored)}, "groups": {{'.encode())
    for number, (cursor, group) in enumerate(groups.items()):
        described = {
            "outcome": _SCORED if group.outcome == "scored" else group.outcome,
            "failures": group.failures,
            "skip_reason": group.skip_reason,
            "discarded_tokens": group.discarded_tokens,
            "trajectories": group.trajectories,
        }
        text += f'{", " if number else ""}"{cursor}": {json.dumps(described, default=stored)}'.encode()
    text += b"}}"
    arrays["json"] = np.frombuffer(text, np.uint8)
    _save(arrays, path)


def _save(arrays: dict[str, np.ndarray], path: Path) -> None:
    """safetensors writes without a copy only to a private file of its own naming, which a kill would leave behind."""
    scratch = files.unfinished(path.with_suffix(".folder"))  # which the next start sweeps away
    with files.new_file(path) as temporary:
        scratch.mkdir()
        try:
            save_file(arrays, scratch / path.name, metadata={"checksum": _checksum(arrays)})
            temporary.touch()
            shutil.copymode(temporary, scratch / path.name)
            (scratch / path.name).replace(temporary)
        except SafetensorError as error:
            raise failed_write(error) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
        if metadata and metadata.get("checksum") != _checksum(arrays):  # the first release stored none
            raise ValueError("it does not match its checksum")
    except (SafetensorError, ValueError, TypeError) as error:
        raise UserError(
            f"{path} is damaged: {first_line(error)}. Restore it from a copy, or move it aside to have its groups "
            "played again."
        ) from None
    return arrays


def read_rollout_buffer(
    path: Path, identity: dict[str, Any], task_at: Callable[[int], tuple[int, Task]]
) -> dict[int, Group]:
    """Return the saved groups by their cursors. It is empty if the run has changed since, as by a new reward.

    `task_at` gives the epoch and the task at a cursor.
    """
    if not path.exists():
        return {}
    arrays = _load(path)
    content = json.loads(arrays["json"].tobytes())
    if any(differences(content["identity"], identity)):
        return {}

    def trajectory(saved: dict[str, Any]) -> Trajectory:
        sequences = [
            TokenSequence(
                arrays[sequence["token_ids"]],
                arrays[sequence["loss_mask"]],
                sampled=arrays.get(sequence.get("sampled")),
                routed_experts=arrays.get(sequence.get("routed_experts")),
            )
            for sequence in saved["sequences"]
        ]
        rebuilt: dict[str, Any] = {name: arrays[saved[name]] for name in ("logprobs", "versions")}
        rebuilt |= {"sequences": sequences, "reward": Reward(**saved["reward"])}
        if kept_sets := saved.get("kept_sets"):
            rebuilt["kept_sets"] = KeptSets(**{field: arrays[name] for field, name in kept_sets.items()})
        return Trajectory(**saved | rebuilt)

    groups = {}
    for cursor, saved in content["groups"].items():
        epoch, task = task_at(int(cursor))
        trajectories = list(map(trajectory, saved["trajectories"]))
        outcome: Outcome = "scored" if saved["outcome"] == _SCORED else saved["outcome"]
        of_skip = {name: saved[name] for name in ("skip_reason", "discarded_tokens") if name in saved}
        groups[int(cursor)] = Group(task, epoch, outcome, trajectories, saved["failures"], **of_skip)
    return groups
