"""The loop of `algorithm=eval`. A step plays some of the prompts, and its metrics cover all that were played so far."""

from rlx.artifacts.run import Run
from rlx.rollout.evaluation import Evaluation


async def evaluate(evaluation: Evaluation, run: Run) -> None:
    await run.end_step()  # completes a resumed step that was not recorded
    while not run.finished:
        with run.timing("rollout"):
            groups = await run.interruptible(evaluation.play(run.step))
        result = await evaluation.add(groups, run.step)
        run.commit(groups, result, await evaluation.state())
        del groups  # or they would stay in memory beside those of the next step
        await run.end_step()
