"""The loop of every RL algorithm: GRPO and its variants, PPO and distillation.

With `algorithm.max_staleness=0`, training is synchronous. With more, `rollouts` goes on sampling the batches of later
steps while the learner updates. learner.py has the update itself.
"""

from rlx.artifacts.run import Run
from rlx.errors import BeforeUpdateError
from rlx.generation.engines import Engines
from rlx.records import Metrics
from rlx.rollout.collector import RolloutCollector
from rlx.rollout.metrics import validation_metrics
from rlx.rollout.validation import Validation
from rlx.trainers.learner import Learner


async def train(rollouts: RolloutCollector, learner: Learner, engines: Engines, run: Run) -> None:
    await run.interruptible(engines.sync(run.step))
    await run.end_step()  # validates step 0, or a resumed step that was not recorded
    while not run.finished:
        await engines.take_idle_share()  # of the time between two steps, which does not count
        with run.timing("rollout"):
            # The next prompts in the order of the data, each with a group of sampled and rewarded episodes.
            # Groups that failed, were skipped or were filtered out come along, for the metrics, and are not trained on.
            groups = await run.interruptible(rollouts.next_batch(run.step))
        with run.timing("train"):
            await engines.make_room()  # colocated engines sleep until the sync
            result = await run.checkpoint_on_error(learner.update(groups, run.step), BeforeUpdateError)
        # This adds 1 to run.step. It comes before the sync, so that the update is saved if the sync fails.
        run.commit(groups, result.with_metrics(rollouts.metrics), rollouts.state())
        del groups, result  # or they would stay in memory beside those of the next step
        with run.timing("sync"):
            await run.checkpoint_on_error(engines.sync(run.step))
        of_engines = {"time/engine_idle_share": await engines.take_idle_share(), **engines.sync_metrics}
        await run.end_step(of_engines)  # validates, logs and saves, when due


async def validate(validation: Validation, learner: Learner, engines: Engines, step: int) -> Metrics:
    """Return the val/ metrics of the weights after this step. `Run.end_step` calls it where they are due."""
    groups = await validation.play(step)
    metrics = validation_metrics(groups, validation.group_size)
    if learner.has_teachers:
        async with engines.models_on_device():
            metrics["val/teacher_kl"] = await learner.kl_to_teachers(groups)
    return metrics
