"""The checkpoints of a run. Each is complete or absent, and none goes before its successor is complete."""

import asyncio
import json
import logging
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from rlx.artifacts import checksums, files
from rlx.artifacts.checksums import ChecksumsOf
from rlx.artifacts.ranking import rank_of
from rlx.config.sections import CheckpointConfig
from rlx.errors import UserError, first_line
from rlx.records import Metrics

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the run folder and its checkpoints
POLICY = "policy"  # the subfolder of a checkpoint that holds the trained model
_STATE = "state.json"
_ROLLOUT_BUFFER = "backlog.safetensors"
_FIRST_RELEASE_WEIGHTS = r"(policy|critic)/(\.metadata|\w+\.distcp)"


class DamagedError(UserError):
    """A file that rlx stored is not as it was written."""


class NewerFormatError(UserError):
    """A later release of rlx wrote this file."""


@dataclass
class RunState:
    """A run state is all that a checkpoint holds but the weights and the rollout buffer. It is stored as state.json."""

    step: int = 0
    metrics: Metrics = field(default_factory=lambda: {"step": 0})  # of that step
    recorded: bool = False  # whether they are in metrics.jsonl; if not, the step has yet to be validated
    data: dict[str, Any] = field(default_factory=dict)  # the cursor, and the state of environments and curriculum
    micro_batches: dict[str, Any] = field(default_factory=dict)  # what the run chose, and for which machine and keys
    models: dict[str, Any] = field(default_factory=dict)  # the records of the models that the weights build on
    model_settings: dict[str, Any] = field(default_factory=dict)  # the keys of `model` that an export needs
    early_finish: dict[str, Any] | None = None  # if the run finishes here: the `cause`, and the `steps` it was to take
    files: dict[str, str] | None = None  # the checksums of the weights' files; the first release stored none


def read_versioned(path: Path) -> dict[str, Any]:
    content = files.read_json(path)
    if not isinstance(content, dict) or not isinstance(version := content.pop("format_version", None), int):
        raise UserError(f"{path} has no format version, so it is damaged or not rlx's. Restore it from a copy.")
    _check_version(path, version)
    return content


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **content})


def _check_version(path: Path, version: int) -> None:
    if version < 1:
        raise DamagedError(f"{path} is damaged: no rlx writes format version {version}.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this rlx reads {FORMAT_VERSION}. Upgrade rlx."
        )


def read_state(checkpoint: Path) -> RunState:
    return _read_state(checkpoint / _STATE)


def _read_state(path: Path) -> RunState:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise DamagedError(f"{path} is damaged: {first_line(error)}.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check its permissions and its disk.") from None
    if isinstance(content, dict) and isinstance(version := content.pop("format_version", None), int):
        _check_version(path, version)
        checksum = content.pop("checksum", None)
        is_first_release = checksum is None and content.get("files") is None and "step" in content
        is_known = content.keys() <= {member.name for member in fields(RunState)}
        if is_known and (is_first_release or checksum == checksums.of_json(content)):
            return RunState(**content)
    raise DamagedError(f"{path} is damaged: it does not match its checksum.")


def _write_state(path: Path, state: RunState) -> None:
    content = json.loads(json.dumps(asdict(state)))  # as it will be read
    write_versioned(path, content | {"checksum": checksums.of_json(content)})


def check_files(checkpoint: Path) -> None:
    """Read all of the weights, and raise unless they match the checksums that were saved with them."""
    if (expected := read_state(checkpoint).files) is None:
        _check_first_release_files(checkpoint)
        return
    with _reading(checkpoint, expected):
        _compare(checkpoint, expected, checksums.of_files(checkpoint, expected))


@contextmanager
def _reading(checkpoint: Path, names: Collection[str]) -> Iterator[None]:
    """Raise DamagedError if one of these files is missing, or if the block cannot read it."""
    for name in names:
        if not (checkpoint / name).is_file():
            raise DamagedError(f"{checkpoint / name} is missing.")
    try:
        yield
    except OSError as error:
        raise DamagedError(f"{error.filename or checkpoint} cannot be read: {error.strerror}.") from None


def _compare(checkpoint: Path, expected: dict[str, str], found: dict[str, str]) -> None:
    for name, checksum in expected.items():
        if found[name] != checksum:
            raise DamagedError(f"{checkpoint / name} is damaged: it does not match its checksum.")


def _check_first_release_files(checkpoint: Path) -> None:
    from rlx.models.tensor_index import check_tensors  # it imports torch

    for folder in (checkpoint / POLICY, checkpoint / "critic"):
        try:
            if folder.exists():
                check_tensors(folder)
        except ValueError as error:
            raise DamagedError(str(error)) from None


class Checkpoints:
    """This is the folder checkpoints/ of a run. It saves, finds, checks and prunes the checkpoints in it."""

    def __init__(self, folder: Path, check_lock: Callable[[], None] = lambda: None) -> None:
        """`check_lock` raises if this process may no longer write here."""
        self.folder = folder
        self._check_lock = check_lock
        self._start = folder / "start.json"  # the state at step 0, if the run had to go back there with less memory
        self._not_pruned: set[int] = set()  # steps that a warning has named

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(0|[1-9]\d*)", path.name) for path in self.folder.glob("step_*/"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def rollout_buffer(self, step: int) -> Path:
        return self.path(step) / _ROLLOUT_BUFFER

    def state(self, step: int) -> RunState:
        if (state := read_state(self.path(step))).step != step:
            raise DamagedError(f"{self.path(step)} is damaged: its {_STATE} is that of step {state.step}.")
        return state

    def newest(self) -> RunState:
        """Return the state of the last checkpoint, or else that of the run's beginning. Raises if it is damaged."""
        steps = self.steps()
        try:
            if not steps:
                return _read_state(self._start) if self._start.exists() else RunState()
            return self.state(steps[-1])
        except DamagedError as damage:
            remedy = (
                self._remedy_for_damage(steps[-1])
                if steps
                else "It holds only the size of a micro-batch, so remove it."
            )
            raise UserError(f"{damage} {remedy}") from None

    async def check_weights(self, step: int, checksums_of: ChecksumsOf = checksums.in_thread) -> None:
        """Have all the weights of this step read, and raise with a remedy unless they are as they were saved."""
        checkpoint = self.path(step)
        try:
            if (expected := self.state(step).files) is None:
                await asyncio.to_thread(_check_first_release_files, checkpoint)
                return
            with _reading(checkpoint, expected):
                _compare(checkpoint, expected, await checksums_of(checkpoint, expected))
        except DamagedError as damage:
            raise UserError(f"{damage} {await asyncio.to_thread(self._remedy_for_damage, step)}") from None

    def newest_intact(self, before: int) -> int | None:
        for step in reversed(self.steps()):
            if step < before:
                with suppress(DamagedError):
                    self.state(step)
                    check_files(self.path(step))
                    return step
        return None

    def _remedy_for_damage(self, damaged: int) -> str:
        if earlier := self.newest_intact(before=damaged):
            offer = f"The checkpoint before it is {self.path(earlier)}. To go on from that"
        else:
            offer = "No intact checkpoint comes before it. To go on without any"
        paths = [self.path(step) for step in self.steps() if step > (earlier or -1)]
        moves = " && ".join(shlex.join(["mv", str(path), str(_name_for_damaged(path))]) for path in paths)
        return f"Restore it if you have a copy.\n{offer}, set the damaged one aside and repeat the command:\n  {moves}"

    def keep_micro_batches(self, micro_batches: dict[str, Any]) -> None:
        """Stores these micro-batch sizes in the newest state, so that the run resumes with them."""
        self._check_lock()
        state = replace(self.newest(), micro_batches=micro_batches)
        self.folder.mkdir(exist_ok=True)
        _write_state(self.path(state.step) / _STATE if state.step else self._start, state)

    async def save(
        self,
        state: RunState,
        save_weights: Callable[[Path], Awaitable[None]],
        checksums_of: ChecksumsOf = checksums.in_thread,
    ) -> None:
        self._check_lock()
        if state.step in self.steps():  # the weights of a step never change
            saved = self.state(state.step)
            of_weights: dict[str, Any] = {name: getattr(saved, name) for name in ("models", "model_settings", "files")}
            _write_state(self.path(state.step) / _STATE, replace(state, **of_weights))
            return
        with files.new_folder(self.path(state.step)) as folder:
            await save_weights(folder)
            written = await checksums_of(folder, checksums.files_in(folder))
            self._check_lock()
            _write_state(folder / _STATE, replace(state, files=written))

    def prune(self, config: CheckpointConfig, protected: Collection[int] = ()) -> None:
        """Delete the checkpoints that are neither among the best, nor the newest, nor `protected`."""
        if config.keep_top_k is None:
            return
        self._check_lock()
        states = {step: state for step in self.steps() if (state := self._state_unless_damaged(step))}
        steps = list(states)
        scores = {step: rank_of(states[step].metrics, str(config.metric), str(config.mode)) for step in steps}
        kept = sorted(steps, key=lambda step: (scores[step], step), reverse=True)[: config.keep_top_k]
        # One with failed episodes displaces no other, but it stays while it is the best even with those as wrong.
        floored = [step for step in steps if f"{config.metric}_floor" in states[step].metrics]
        best_floor = max(floored, key=lambda step: (scores[step], step), default=None)
        if kept and best_floor is not None and scores[best_floor].value > scores[kept[0]].value:
            kept.append(best_floor)
        for step in set(steps[:-1]) - {*kept, *protected}:
            if foreign := _not_written_by_rlx(self.path(step), states[step]):
                self._warn_not_pruned(step, f"rlx did not write {foreign[0]}.")
            else:
                files.remove_folder(self.path(step))

    def _state_unless_damaged(self, step: int) -> RunState | None:
        try:
            return self.state(step)
        except DamagedError as damage:
            self._warn_not_pruned(step, str(damage))
            return None

    def _warn_not_pruned(self, step: int, reason: str) -> None:
        if step not in self._not_pruned:
            self._not_pruned.add(step)
            log.warning("%s is not pruned: %s", self.path(step), reason)


def _not_written_by_rlx(checkpoint: Path, state: RunState) -> list[Path]:
    def is_written_by_rlx(name: str) -> bool:
        is_weights = re.fullmatch(_FIRST_RELEASE_WEIGHTS, name) if state.files is None else name in state.files
        return bool(is_weights) or name in (_STATE, _ROLLOUT_BUFFER) or files.is_unfinished(name)

    if checkpoint.is_symlink():
        return [checkpoint]
    return [checkpoint / name for name in checksums.files_in(checkpoint) if not is_written_by_rlx(name)]


def _name_for_damaged(checkpoint: Path) -> Path:
    """Return a free name that is no checkpoint's."""
    path = checkpoint.with_name(f"damaged_{checkpoint.name}")
    return _name_for_damaged(path) if path.exists() else path
