"""What surrounds the steps of every loop: counting them, validation, records, checkpoints and stopping without loss."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from rlx.artifacts.callbacks import call_callbacks
from rlx.artifacts.checkpoints import RunState
from rlx.artifacts.early_finish import EarlyFinish
from rlx.artifacts.folder_lock import FolderLostError
from rlx.artifacts.recorder import MetricsRecorder
from rlx.artifacts.report.page import refresh_report
from rlx.artifacts.rollout_writer import RolloutWriter
from rlx.artifacts.run_folder import RunFolder
from rlx.artifacts.saving import CheckpointSaver
from rlx.artifacts.stopping import Stopper
from rlx.artifacts.summary import summary
from rlx.config.plugins import Plugin
from rlx.config.schema import Config
from rlx.errors import RankLostError, UserError
from rlx.records import Group, Metrics, StepResult, TaskOutcome

log = logging.getLogger(__name__)

T = TypeVar("T")
_REPORT_SECONDS = 30.0  # between refreshes, or as long as keeps them to a hundredth of the time

Validate = Callable[[int], Coroutine[Any, Any, Metrics]]  # from the number of steps done to the val/ metrics
RolloutBuffer = Mapping[int, Group]  # the groups that are finished and not yet trained on, by their index in the data


class StepProfiler(Protocol):
    """A profiler is told where each step begins and ends, and chooses which ones to trace."""

    async def begin_step(self, step: int) -> None: ...

    async def end_step(self) -> None: ...


class Run:
    """A run is the bookkeeping of a loop. The loop does a step's work, calls `commit`, and then `end_step`."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        state: RunState,
        *,
        stopper: Stopper,
        recorder: MetricsRecorder,
        saver: CheckpointSaver,
        rollout_writer: RolloutWriter,
        profiler: StepProfiler,
        validate: Validate | None,
        export: Callable[[], Awaitable[None]],
        rollout_buffer: Callable[[], RolloutBuffer] = dict,
        callbacks: Sequence[Plugin] = (),
    ) -> None:
        """`state` is that of the last checkpoint, and is kept up to date. `export` writes what the run is for."""
        self._config = config
        self._folder = folder
        self._state = state
        self._stopper = stopper
        self._recorder = recorder
        self._saver = saver
        self._rollout_writer = rollout_writer
        self._profiler = profiler
        self._validate = validate
        self._export = export
        self._rollout_buffer = rollout_buffer
        self._callbacks = callbacks
        has_users_logger = any(not logger._target_.startswith("rlx.") for logger in config.logger.values())
        self._may_read_rollouts = bool(callbacks) or has_users_logger  # of the step that they are told about
        self._early_finish = EarlyFinish(config, folder.metrics)
        if state.early_finish and state.early_finish["steps"] != config.run.steps:  # the user has it go on
            state.early_finish = None
        self._buffered_before_signal: set[int] | None = None
        self._phase_seconds: Metrics = {}
        self._step_began = time.monotonic()
        self._report_due = self._step_began + _REPORT_SECONDS
        stopper.call_on_signal(self._note_buffered_groups)

    @property
    def step(self) -> int:
        """This is the number of steps done, which is also the version of the weights."""
        return self._state.step

    @property
    def finished(self) -> bool:
        return self.step >= self._config.run.steps or self._state.early_finish is not None

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the seconds of the block to this step's metric time/PHASE."""
        start = time.monotonic()
        yield
        name = f"time/{phase}"
        self._phase_seconds[name] = self._phase_seconds.get(name, 0.0) + time.monotonic() - start

    async def interruptible(self, work: Coroutine[Any, Any, T]) -> T:
        """Await long work that leaves the weights alone. A signal or the deadline cancels it, and the run is saved."""
        return await self.checkpoint_on_error(self._stopper.unless_stopped(work))

    async def checkpoint_on_error(self, work: Awaitable[T], errors: type[Exception] = Exception) -> T:
        """Await work that leaves the weights alone if it fails with these errors. The steps so far are then saved."""
        try:
            return await work
        except errors as error:
            can_save = not isinstance(error, RankLostError | FolderLostError)
            if self.step and can_save:
                await self._begin_checkpoint()
                await self._saver.wait()
                await self._write_report()
            raise

    def commit(self, tasks: Sequence[Group | TaskOutcome], result: StepResult, data_state: dict[str, Any]) -> None:
        """Count one more step. From here on, a checkpoint holds the new weights with the new position in the data."""
        step = self.step + 1
        self._folder.ledger.append(self._ledger_entry(step, task) for task in tasks)
        self._rollout_writer.begin_training(step, result.episodes)
        self._state.step = step
        self._state.metrics = {"step": step, **result.metrics}
        self._state.recorded = False
        self._state.data = data_state
        self._add_timings()

    async def end_step(self, metrics: Metrics | None = None) -> None:
        """Validate, record and save the current step, each where it is due and not done yet.

        `metrics` are those that were not known at the commit. A loop also calls this before its first step, which
        validates the starting model, or completes a resumed step that was not recorded.
        """
        self._state.metrics |= metrics or {}
        await self._saver.raise_if_failed()
        await (self._rollout_writer.wait() if self._may_read_rollouts else self._rollout_writer.make_room())
        if self._phase_seconds:
            self._add_timings()
            rollout_seconds = self._phase_seconds.get("time/rollout", 0.0)
            self._stopper.note_duration("update", self._state.metrics["time/step"] - rollout_seconds)
        if not self._state.recorded:
            await self._validate_if_due()
            if self.step:
                await self._consult_callbacks_and_rules()
            await self.checkpoint_on_error(self._record())
            await self._save_if_due()
        if time.monotonic() >= self._report_due and not self.finished:
            await self._write_report()
        await self._profiler.end_step()

        self._phase_seconds = {}
        self._step_began = time.monotonic()
        if not self.finished:
            await self._profiler.begin_step(self.step + 1)

    async def finish(self) -> None:
        """Export the result, mark the run as finished, and print its summary."""
        self._recorder.close_progress_bar()
        await self._rollout_writer.wait()
        await self._saver.wait()
        await self.checkpoint_on_error(self._export())
        self._folder.finish(self.step, self._state.early_finish)
        await self._write_report()
        log.info(summary(self._folder))

    def _ledger_entry(self, step: int, ended: Group | TaskOutcome) -> dict[str, Any]:
        outcome: str = ended.outcome
        if outcome == "scored":
            outcome = "trained" if self._config.algorithm.trains else "evaluated"
        entry = {"step": step, "epoch": ended.epoch, "task_id": ended.task.id, "outcome": outcome}
        if isinstance(ended, Group) and ended.failures:
            entry |= {"origin": ended.task.origin, "failures": ended.failures}
        if isinstance(ended, Group) and ended.skip_reason:
            entry["reason"] = ended.skip_reason
        return entry

    def _add_timings(self) -> None:
        seconds = time.monotonic() - self._step_began
        self._state.metrics |= self._phase_seconds | {"time/step": seconds}
        if "time/rollout" in self._phase_seconds and "time/train" in self._phase_seconds:
            self._state.metrics["time/trainer_idle_share"] = self._phase_seconds["time/rollout"] / seconds

    def _is_due(self, every: int) -> bool:
        """The last step is always due, also where `every` is 0."""
        return self.finished or (every > 0 and self.step % every == 0)

    async def _validate_if_due(self) -> None:
        if self._validate and (self.step == 0 or self._is_due(self._config.run.validate_every)):
            start = time.monotonic()
            self._state.metrics |= await self.interruptible(self._validate(self.step))
            self._state.metrics["time/validation"] = time.monotonic() - start

    async def _consult_callbacks_and_rules(self) -> None:
        """Add the callbacks' metrics, and make this the last step if one of them or a rule says so."""
        state = self._state
        added, cause = await self.checkpoint_on_error(call_callbacks(self._callbacks, state.metrics))
        if self._config.algorithm.trains:
            cause = cause or self._early_finish.cause(state.metrics | added, state.data)
        elif cause:
            raise UserError(f"An evaluation needs all its prompts, but {cause}. Have it return None here.")
        if cause and not self.finished:
            was_validated = self._is_due(self._config.run.validate_every)
            state.early_finish = {"cause": cause, "steps": self._config.run.steps}
            if not was_validated:
                await self._validate_if_due()
        state.metrics |= added  # only now, since a step that is stopped before its record calls the callbacks again

    async def _record(self) -> None:
        if self._state.metrics.keys() != {"step"}:  # step 0 has no metrics unless it was validated
            self._recorder.record(self._state.metrics)
            self._early_finish.note(self._state.metrics)
        self._state.recorded = True

    async def _save_if_due(self) -> None:
        if not self.step:
            return
        every = self._config.checkpoint.every
        # A checkpoint that was written at a stop lacks this step's validation, and is brought up to date.
        if (every and self._is_due(every)) or self.step in self._folder.checkpoints.steps():
            await self._begin_checkpoint()
            self._warn_if_unranked()

    async def _begin_checkpoint(self) -> None:
        groups = self._rollout_buffer()
        if self._buffered_before_signal is not None:
            groups = {index: group for index, group in groups.items() if index in self._buffered_before_signal}
        await self._saver.begin(self._state, groups)

    def _note_buffered_groups(self) -> None:
        """A scheduler's signal hits the sandboxes too, so a group that ends after it may have a false reward."""
        if self._buffered_before_signal is None:
            self._buffered_before_signal = set(self._rollout_buffer())

    def _warn_if_unranked(self) -> None:
        metric = str(self._config.checkpoint.metric)
        is_expected = not metric.startswith("val/") or self._config.data.validates
        if is_expected and self._config.checkpoint.keep_top_k and metric not in self._state.metrics:
            log.warning(
                "Some checkpoints have no %s, and so rank last. Check checkpoint.metric, and that checkpoint.every "
                "is a multiple of run.validate_every.",
                metric,
            )

    async def _write_report(self) -> None:
        start = time.monotonic()
        await self._rollout_writer.wait()
        await asyncio.to_thread(refresh_report, self._folder)
        self._report_due = time.monotonic() + max(_REPORT_SECONDS, 100 * (time.monotonic() - start))
