"""What surrounds the steps of any loop: resuming, recording, checkpoints, and stopping without loss."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from rlx.artifacts import health
from rlx.artifacts.console import Progress
from rlx.artifacts.folder_lock import FolderLostError
from rlx.artifacts.loggers import LoggedRun, Logger
from rlx.artifacts.report.page import refresh_report
from rlx.artifacts.run_folder import RunFolder
from rlx.artifacts.saving import Saver, Weights
from rlx.artifacts.stopping import Stopper
from rlx.artifacts.summary import summary
from rlx.config.build import build
from rlx.config.identity import MODELS
from rlx.config.schema import Config, to_dict
from rlx.config.secrets import concealed
from rlx.errors import Interrupted, RankLostError, RetryFromCheckpoint
from rlx.records import Group, Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")
_REPORT_SECONDS = 30.0  # between refreshes, or as long as keeps them to a hundredth of the time

Validate = Callable[[int], Coroutine[Any, Any, Metrics]]


class Run:
    """One process's part of a run."""

    def __init__(self, config: Config, folder: RunFolder, stopper: Stopper) -> None:
        self._config, self._folder = config, folder
        records, settings = folder.manifest["identity"][MODELS], folder.manifest["model_settings"]
        self.state = replace(folder.checkpoints.newest(), models=records, model_settings=settings)
        self._stopper = stopper
        self._saver: Saver | None = None
        self.rollout_buffer: Callable[[], Mapping[int, Group]] = dict  # the finished groups that a checkpoint keeps
        self._loggers: list[Logger] = []
        self._first = next((row for row in folder.metrics if row["step"]), None)
        self._recent: deque[Metrics] = deque(maxlen=min(health.WINDOW, config.run.steps))
        self._symptoms: set[str] = set()
        self._times: Metrics = {}
        self._step_began = time.monotonic()
        self._report_due = self._step_began + _REPORT_SECONDS

    @property
    def step(self) -> int:
        """How many steps are done, which is also the version of the weights."""
        return self.state.step

    @contextmanager
    def open(self) -> Iterator[Self]:
        manifest, first_step = self._folder.manifest, self.step + self.state.recorded
        run = LoggedRun(
            manifest["id"], str(self._config.run.name), self._folder.path, concealed(to_dict(self._config)), first_step
        )
        with ExitStack() as stack:
            self._stopper.on_signal = self._close_backlog
            stack.enter_context(self._stopper.listening())
            stack.push(lambda kind, *_: self._close_loggers(failed=kind not in (None, Interrupted)))
            self._loggers.extend(build(logger, run=run) for logger in self._config.logger.values())
            self._progress = Progress(self.step, self._config.run.steps)
            stack.callback(self._progress.close)
            try:
                yield self
            except Interrupted as interruption:
                cause = "by a signal" if interruption.signal else "ahead of cluster.time"
                log.info("Stopped %s after step %d. To resume:\n  %s", cause, self.step, manifest["command"])
                raise
            except RankLostError as error:
                if isinstance(error, RetryFromCheckpoint):
                    self._folder.checkpoints.keep_micro_batches(self.state.micro_batches)
                if not self._stopper.signal:
                    raise
                log.warning("%s", error)  # and no restart, since the run was told to stop
            if self._stopper.signal:  # too late to stop this run, but a sweep must not go on to the next
                raise Interrupted(self._stopper.signal)

    async def restore(self, weights: Mapping[str, Weights]) -> None:
        """Load the weights of the last checkpoint, each from its subfolder, and save them from now on."""
        if self.step:
            for name, own in weights.items():
                await own.load(self._folder.checkpoints.path(self.step) / name)
            self._folder.prune(self._config)  # a kill may have come before the last pruning
        self._saver = Saver(self._config, self._folder, weights, partial(self._stopper.measured, "save"))

    async def close(self) -> None:
        """Before the weights go."""
        if self._saver:
            await self._saver.close()

    async def interruptible(self, work: Coroutine[Any, Any, T]) -> T:
        """For long work that leaves the weights alone. If it is stopped or fails, the steps so far are saved."""
        async with self.saving_on_failure():
            return await self._stopper.unless_stopped(work)

    @asynccontextmanager
    async def saving_on_failure(self) -> AsyncIterator[None]:
        """For work that leaves the weights alone, and that a stop should wait for."""
        try:
            yield
        except Exception as error:
            if self._saver and self.step and not isinstance(error, RankLostError | FolderLostError):
                await self._saver.begin(self.state, self.rollout_buffer())
                await self._saver.finish()
                await self._write_report()
            raise

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._times[f"time/{phase}"] = time.monotonic() - start

    def advance(self, metrics: Metrics, data: dict[str, Any]) -> None:
        """The weights have taken a step, with these metrics, and the data stands here."""
        step = self.step + 1
        self.state = replace(self.state, step=step, metrics={"step": step, **metrics}, recorded=False, data=data)
        self._stamp()

    async def conclude(self, validate: Validate | None) -> None:
        """Validate, record and save the current step, each where it is due and not done yet."""
        run, state, saver = self._config.run, self.state, self._saver
        assert saver is not None
        await saver.check()
        if self._times:
            self._stamp()
            self._stopper.measured("update", state.metrics["time/step"] - self._times.get("time/rollout", 0.0))
        if not state.recorded:
            if validate and (self.step == 0 or self._due(run.validate_every)):
                start = time.monotonic()
                state.metrics |= await self.interruptible(validate(self.step))
                state.metrics["time/validation"] = time.monotonic() - start
            if len(state.metrics) > 1:
                async with self.saving_on_failure():
                    self._record(state.metrics)
            state.recorded = True
            every = self._config.checkpoint.every
            if self.step and ((every and self._due(every)) or self.step in self._folder.checkpoints.steps()):
                await saver.begin(state, self.rollout_buffer())
                self._check_ranking()
        if time.monotonic() >= self._report_due and self.step < run.steps:
            await self._write_report()
        self._times, self._step_began = {}, time.monotonic()

    async def finish(self, deliver: Callable[[], Awaitable[None]]) -> None:
        assert self._saver is not None
        self._progress.close()
        await self._saver.finish()
        async with self.saving_on_failure():
            await deliver()
        self._folder.finish(self.step)
        await self._write_report()
        log.info(summary(self._folder))

    async def _write_report(self) -> None:
        start = time.monotonic()
        await asyncio.to_thread(refresh_report, self._folder)
        self._report_due = time.monotonic() + max(_REPORT_SECONDS, 100 * (time.monotonic() - start))

    def _close_backlog(self) -> None:
        """A scheduler's signal hits the sandboxes too, so what ends after it may have a false reward."""
        before, rollout_buffer = set(self.rollout_buffer()), self.rollout_buffer
        self.rollout_buffer = lambda: {place: group for place, group in rollout_buffer().items() if place in before}

    def _stamp(self) -> None:
        seconds = time.monotonic() - self._step_began
        self.state.metrics |= self._times | {"time/step": seconds}
        if {"time/rollout", "time/train"} <= self._times.keys():
            self.state.metrics["time/trainer_idle_share"] = self._times["time/rollout"] / seconds

    def _check_ranking(self) -> None:
        metric = str(self._config.checkpoint.metric)
        expected = not metric.startswith("val/") or self._config.data.validates
        if expected and self._config.checkpoint.keep_top_k and metric not in self.state.metrics:
            log.warning(
                "Some checkpoints have no %s, and so rank last. Check checkpoint.metric, and that checkpoint.every "
                "is a multiple of run.validate_every.",
                metric,
            )

    def _due(self, every: int) -> bool:
        return self.step == self._config.run.steps or bool(every and self.step % every == 0)

    def _record(self, metrics: Metrics) -> None:
        self._folder.metrics.append([metrics])
        for logger in self._loggers:
            logger.log(metrics)
        self._progress.show(metrics)
        if self.step:
            self._first = self._first or metrics
            self._recent.append(metrics)
        if self._first and len(self._recent) == self._recent.maxlen:
            for name, message in health.symptoms(self._first, self._recent):
                if name not in self._symptoms:
                    self._symptoms.add(name)
                    log.warning(message)

    def _close_loggers(self, failed: bool) -> None:
        for logger in self._loggers:
            logger.close(failed)
