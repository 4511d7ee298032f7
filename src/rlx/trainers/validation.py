"""Validation: the same environment and engine as training, with its own sampling."""

from dataclasses import replace

from rlx.artifacts.rollouts import Rollouts, describe
from rlx.config.schema import Config
from rlx.data.tasks import TaskSet
from rlx.errors import UserError
from rlx.process.together import gather
from rlx.records import Metrics, Sampling
from rlx.rollout.episodes import Episodes
from rlx.seeds import derive_seed
from rlx.trainers.statistics import episode_metrics


async def validate(
    config: Config, tasks: TaskSet, episodes: Episodes, sampling: Sampling, rollouts: Rollouts, step: int
) -> Metrics:
    own = config.validation
    sampling = replace(sampling, temperature=own.temperature, top_p=own.top_p, top_k=own.top_k)
    seed = derive_seed(config.run.seed, "validation")  # the same at every step, so that only the weights differ
    chosen = (tasks[index] for index in range(min(len(tasks), own.max_prompts or len(tasks))))
    groups = await gather(*(episodes.play_group(task, 0, own.samples_per_prompt, sampling, seed) for task in chosen))
    if not any(group.trajectories for group in groups):
        if failed := next((group for group in groups if group.failures), None):
            raise UserError(
                "Every validation episode failed. Fix the cause, which is shown in full above. "
                f"The first was on {failed.task.origin}: {failed.failures[0]}"
            )
        raise UserError("Every validation prompt is too long to leave room for an answer. Raise model.max_seq_len.")
    save_tokens = config.run.save_tokens
    lines = (describe(group, trajectory, save_tokens) for group in groups for trajectory in group.trajectories)
    rollouts.write(step, lines, validation=True)
    return episode_metrics("val", groups)
