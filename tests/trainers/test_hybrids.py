"""Whole runs of hybrid models, in which the sampler and the trainer must agree over several turns."""

import pytest

from tests.support.models import HYBRID_FAMILIES, PATH_FAMILIES, marked_slow
from tests.support.runs import metrics

pytestmark = pytest.mark.system


@pytest.mark.parametrize("family", marked_slow([*HYBRID_FAMILIES, *PATH_FAMILIES], but=["qwen3_5_text", "nemotron_h"]))
@pytest.mark.parametrize("ranks", marked_slow([1, 2], but=[1]))
def test_the_sampler_gap_is_rounding_over_three_turns(rlx, small, tiny, family, ranks):
    arguments = [argument for argument in small if not argument.startswith("env")]
    environment = "env._target_=tests.support.envs.ThreeTurns"
    output = rlx(*arguments, f"model.name={tiny(family)}", environment, "run.steps=2", f"policy.workers={ranks}")
    assert "plain path" not in output
    print(f"{family} on {ranks}: {max(row['train/logprob_error'] for row in metrics('run')):.1e}")
    for row in metrics("run"):
        assert row["train/turns"] == 3
        assert row["train/grad_norm"] > 0
        assert row["train/logprob_error"] < 1e-4
