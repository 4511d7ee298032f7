"""Validation by reward under SFT and DPO. The engines have the policy's weights, and its devices, only meanwhile."""

from rlx.artifacts.run import Validate
from rlx.generation.engines import Engines
from rlx.process.concurrency import finish_despite_cancellation
from rlx.records import Metrics
from rlx.rollout.metrics import validation_metrics
from rlx.rollout.validation import Validation

_TOO_LONG = "val/too_long_prompts"


async def validate_by_reward(held_out_loss: Validate, validation: Validation, engines: Engines, step: int) -> Metrics:
    """Return the figures of the held-out loss, and those of answers that are sampled after this step."""
    of_loss = await held_out_loss(step)
    # A signal cancels a validation and then saves, which ranks that are amid a transfer of weights could not.
    await finish_despite_cancellation(engines.sync(step))
    groups = await validation.play(step)
    await finish_despite_cancellation(engines.make_room())
    of_answers = validation_metrics(groups, validation.group_size)
    return of_loss | of_answers | {_TOO_LONG: max(of_loss[_TOO_LONG], of_answers[_TOO_LONG])}
