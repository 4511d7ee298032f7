from functools import partial

import pytest

from tests.support import faults
from tests.support.runs import metrics


@pytest.mark.system
def test_tensorboard_shows_each_step_once_after_a_kill(rlx, child, small):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    arguments = [*small, "logger=tensorboard", "run.steps=5", "checkpoint.every=2"]
    child(*arguments, prepare=partial(faults.die_in_save, 2)).result()
    rlx(*arguments)
    events = EventAccumulator("run/tensorboard").Reload().Scalars("train/reward")
    assert [(event.step, event.value) for event in events] == [
        (row["step"], pytest.approx(row["train/reward"])) for row in metrics("run")
    ]
