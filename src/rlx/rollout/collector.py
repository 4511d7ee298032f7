"""Keeps as many groups in play as the scheduler allows, and hands them over a step at a time."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from rlx.config.algorithms import GrpoConfig
from rlx.config.schema import Config
from rlx.data.order import Order, OverlongPromptLimit
from rlx.errors import UserError
from rlx.process.concurrency import cancel
from rlx.records import Group, Metrics, Sampling, Task
from rlx.rollout.curriculum import PassRateCurriculum
from rlx.rollout.env_state import ENV_STATE, StatefulEnvs
from rlx.rollout.failures import FailureTracker
from rlx.rollout.groups import GroupPlayer
from rlx.rollout.scheduler import Scheduler
from rlx.rollout.skips import BY_CURRICULUM, SkipLimit
from rlx.rollout.stalls import unless_stalled

_CURRICULUM = "curriculum"  # the key of its state


class RolloutCollector:
    """The collector plays groups of episodes in the order of the data, and hands them over a batch at a time.

    In an asynchronous run it goes on with later batches while the learner updates, as far as staleness allows.
    """

    def __init__(
        self,
        config: Config,
        order: Order,
        worker: GroupPlayer,
        sampling: Sampling,
        *,
        envs: StatefulEnvs,
        steps_done: Callable[[], int],
        keep: Callable[[Group], bool],
        state: dict[str, Any],
        buffered: dict[int, Group],
    ) -> None:
        """`keep` is the filter of dynamic sampling. `state` and `buffered` are from the last checkpoint, or empty."""
        algorithm = cast(GrpoConfig, config.algorithm)
        self._config = config
        self._order = order
        self._worker = worker
        self._sampling = sampling
        self._keep = keep
        self._envs = envs
        self._env_state = state.get(ENV_STATE, {})
        self._curriculum = None
        if algorithm.curriculum:
            self._curriculum = PassRateCurriculum(
                algorithm, config.run.seed, order.tasks.fingerprint, state.get(_CURRICULUM)
            )
        self._skip_limit = SkipLimit(config.rollout.max_skipped_groups)
        self._steps_done = steps_done
        self.metrics: Metrics = {}  # of the environments and the curriculum, for the latest batch
        # The curriculum skips what it expects to give equal rewards, which only dynamic sampling would have replaced.
        self._scheduler = Scheduler(
            algorithm.prompts_per_step,
            algorithm.staleness,
            order.cursor_of(state),
            keeps_place=lambda group: group.skip_reason == BY_CURRICULUM and not algorithm.dynamic_sampling,
        )
        self._playing: set[asyncio.Task[None]] = set()
        self._too_long = OverlongPromptLimit(
            order, "Raise model.max_seq_len to leave room for an answer, or shorten them."
        )
        # It sees each group once. A streak can span steps: others go on, or a fixed reward lets it be trained.
        self._failures = FailureTracker(config.group_size, config.rollout)
        self._watched = 0  # how many groups of the next batch it has seen
        self._filtered = 0  # among those
        self._restored = dict(buffered)  # by index: finished before a resume, and not yet admitted again
        self._changed = asyncio.Event()
        self._error: Exception | None = None

    def state(self) -> dict[str, Any]:
        """Return the position in the data, with the state of the environments and the curriculum at that position.

        A resume plays the groups beyond it again, unless they are buffered.
        """
        state = self._order.state(self._scheduler.cursor) | {ENV_STATE: self._env_state}
        if self._curriculum:
            state[_CURRICULUM] = self._curriculum.state()
        return state

    async def copy_env_state(self) -> None:
        """Have `state` hold that of the environments as it is now, whatever later episodes do to it."""
        self._env_state = await self._envs.current_state()

    def rollout_buffer(self) -> dict[int, Group]:
        """Return the groups that are finished and not yet trained on, by their index in the order of the data.

        A synchronous run keeps none, since it resumes exactly only if a step's requests are batched as they were.
        """
        if not self._config.algorithm.staleness:
            return {}
        return self._scheduler.rollout_buffer | self._restored

    async def next_batch(self, step: int) -> list[Group]:
        """Return the groups for the step after `step`, whose weights the engines must have by now.

        Among them are those that were filtered, skipped, failed or too long, and for which others were played.
        The environments and the curriculum hear of them before the update, so that an error of theirs loses none.
        """
        groups = await unless_stalled(self._collect(step), self._worker, self._config)
        self.metrics = await self._envs.on_step(step + 1, groups)
        await self.copy_env_state()
        if self._curriculum:
            self.metrics |= self._curriculum.update(groups)
        return groups

    async def close(self) -> None:
        await cancel(self._playing)

    async def _collect(self, step: int) -> list[Group]:
        self._scheduler.open(self._config.run.steps - step)
        self._start_groups()
        while self._error is None:
            if groups := self._scheduler.take():
                self._watch(groups)
                self._watched = self._filtered = 0
                self._skip_limit.forget_before(self._scheduler.cursor)
                return groups
            self._changed.clear()
            await self._changed.wait()  # ends with a group or an error; each episode has a watchdog
        raise self._error

    def _start_groups(self) -> None:
        if self._error or not self._scheduler.may_start_round:
            return
        while (index := self._scheduler.admit()) is not None:
            epoch, task = self._order.at(index)
            if index in self._restored:
                self._finish(index, self._restored.pop(index))
            elif self._curriculum and not self._curriculum.admits(epoch, task):
                self._finish(index, Group(task, epoch, "skipped", skip_reason=BY_CURRICULUM))
            elif self._worker.fits(task):
                playing = asyncio.create_task(self._play(index, epoch, task))
                self._playing.add(playing)
                playing.add_done_callback(self._playing.discard)
            else:  # found out now, so that its replacement joins this round
                self._finish(index, Group(task, epoch, "too_long"))

    async def _play(self, index: int, epoch: int, task: Task) -> None:
        try:
            size, seed = self._config.group_size, self._config.run.seed
            group = await self._worker.play_group(task, epoch, size, self._sampling, seed, step=self._steps_done())
            if group.outcome == "scored" and not self._keep(group):
                group = replace(group, outcome="filtered")
            self._finish(index, group)
            self._start_groups()
        except Exception as error:
            self._error = self._error or error
        self._changed.set()

    def _finish(self, index: int, group: Group) -> None:
        self._scheduler.finish(index, group)
        self._skip_limit.note(index, group)
        if group.outcome == "skipped":
            return
        self._too_long.note(group.task, fits=group.outcome != "too_long")
        if group.outcome != "too_long":
            self._watch(self._scheduler.pending)  # which raises now, instead of at the end of the step
            _check_filtered(self._filtered, self._config)

    def _watch(self, batch_so_far: list[Group]) -> None:
        """Count the failures and the filtered groups among those that have joined the batch since the last call."""
        if new := batch_so_far[self._watched :]:
            self._failures = self._failures.after(new)
            self._filtered += sum(group.outcome == "filtered" for group in new)
            self._watched = len(batch_so_far)


def _check_filtered(filtered: int, config: Config) -> None:
    """Replacing groups must not go on for ever."""
    algorithm = config.algorithm
    assert isinstance(algorithm, GrpoConfig)
    limit = algorithm.max_filtered_batches * algorithm.prompts_per_step
    if filtered > limit:  # by how many depends on the order in which the last groups finished
        raise UserError(
            f"Dynamic sampling passed over more than {limit} groups in one step, because their rewards did not differ: "
            "the tasks are too hard or too easy for the model, or the reward is constant. Check the reward, or raise "
            "algorithm.group_size or algorithm.max_filtered_batches, or set algorithm.dynamic_sampling=false."
        )
