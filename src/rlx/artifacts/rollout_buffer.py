"""The rollout buffer of a checkpoint: the groups that the run had finished, and not yet trained on, when it saved."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rlx.artifacts import files
from rlx.bulk import Stored, as_bulk
from rlx.config.identity import differences
from rlx.errors import UserError, failed_write, first_line
from rlx.records import CompressedMessages, Group, KeptSets, Outcome, Reward, Task, TokenSequence, Trajectory

_SCORED = "trained"  # the file names this outcome as the ledger will


def write_rollout_buffer(path: Path, groups: Mapping[int, Group], identity: dict[str, Any]) -> None:
    """Writes the groups, whose keys are their cursors in the data."""
    save_arrays(to_arrays(groups, identity), path)


def to_arrays(groups: Mapping[int, Group], identity: dict[str, Any]) -> dict[str, Any]:
    """Return the file's tensors, some of which may be `Stored`. In the one named json, a name stands for an array."""
    arrays: dict[str, np.ndarray | Stored] = {}

    def stored(value: Any) -> Any:
        if isinstance(value, np.ndarray | Stored):
            name = str(len(arrays))
            arrays[name] = value
            return name
        if isinstance(value, CompressedMessages):
            return list(value)
        if is_dataclass(value) and not isinstance(value, type):  # `asdict` would copy every message and array
            return {entry.name: getattr(value, entry.name) for entry in fields(value)}
        return str(value)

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
    return arrays


def save_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    """safetensors writes without a copy only to a private file of its own naming, which a kill would leave behind."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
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


def load_without_bulk(path: Path) -> tuple[dict[str, np.ndarray], list[list[str]]]:
    """Check the file. Return its tensors without the routes and the kept sets' ids, and the names of those by group."""
    arrays = _load(path)
    names_by_group = []
    for group in json.loads(arrays["json"].tobytes())["groups"].values():
        names = []
        for trajectory in group["trajectories"]:
            names += [name for sequence in trajectory["sequences"] if (name := sequence.get("routed_experts"))]
            if kept_sets := trajectory.get("kept_sets"):
                names.append(kept_sets["token_ids"])
        for name in names:
            del arrays[name]
        names_by_group.append(names)
    return arrays, names_by_group


def load_bulk(path: Path, names: Iterable[str]) -> dict[str, np.ndarray | Stored]:
    with safe_open(path, "numpy") as file:
        return {name: as_bulk(file.get_tensor(name)) for name in names}


def read_rollout_buffer(
    path: Path, identity: dict[str, Any], task_at: Callable[[int], tuple[int, Task]]
) -> dict[int, Group]:
    """Return the saved groups by their cursors. It is empty if the run has changed since, as by a new reward.

    `task_at` gives the epoch and the task at a cursor.
    """
    return from_arrays(_load(path), identity, task_at) if path.exists() else {}


def from_arrays(
    arrays: Mapping[str, Any], identity: dict[str, Any], task_at: Callable[[int], tuple[int, Task]]
) -> dict[int, Group]:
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
