"""`checkpoint.metric` takes the metrics that only some runs or steps log."""

import pytest

from tests.support.configs import checked
from tests.support.stages import stage


@pytest.mark.parametrize(
    "metric",
    [
        "curriculum/pass_rate",
        "curriculum/tasks_seen",
        "train/skipped_prompts",
        "val/skipped_prompts",
        "val/reward_floor",
    ],
)
def test_a_metric_that_is_logged_can_rank_checkpoints(rlx, tiny, metric):
    config = checked(*stage("ppo", tiny), "algorithm.curriculum=true", f"checkpoint.metric={metric}")
    assert config.checkpoint.metric == metric
