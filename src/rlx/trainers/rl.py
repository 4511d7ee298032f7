"""The loop of every RL algorithm: GRPO and its variants, PPO, distillation and JustGRPO.

Synchronous training is its case of `algorithm.max_staleness=0`. Above that, `rollouts` goes on sampling the batches of
later steps while the learner updates. learner.py has the update itself.
"""

from rlx.artifacts.run import Run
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
        engines.reset_idle_time()
        with run.timing("rollout"):
            # The next prompts in the order of the data, each with a group of sampled and rewarded episodes.
            groups = await run.interruptible(rollouts.next_batch(run.step))
        with run.timing("train"):
            await engines.make_room()  # colocated engines sleep until the sync
            result = await learner.update(groups, run.step)
        # Before the sync, so that a sync that fails saves the new weights with the new position in the data.
        run.commit(groups, result, rollouts.state())
        with run.timing("sync"):
            await run.saving_on_failure(engines.sync(run.step))
        await run.end_step({"time/engine_idle_share": engines.idle_share()})


async def validate(validation: Validation, learner: Learner, engines: Engines, step: int) -> Metrics:
    """Return the val/ metrics of the weights after this step. `Run.end_step` calls it where they are due."""
    groups = await validation.play(step)
    metrics = validation_metrics(groups, validation.group_size)
    if learner.has_teachers:
        async with engines.room_for_scoring():
            metrics["val/teacher_kl"] = await learner.kl_to_teachers(groups)
    return metrics
