"""How a model's layers are spread over the stages of a pipeline."""

import itertools

import pytest

from rlx.config.policies import MegatronConfig


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [(None, None, [15, 16, 15, 15]), (None, 12, [16, 17, 16, 12]), (14, 12, [14, 18, 17, 12]), (30, 30, None)],
)
def test_the_middle_stages_take_the_odd_layers(first, last, expected):
    policy = MegatronConfig(pipeline_parallel=4, first_stage_layers=first, last_stage_layers=last)
    assert policy.stage_sizes(61) == expected


def test_layers_are_spread_whenever_they_can_be_and_as_evenly_as_they_can_be():
    for layers, stages, first, last in itertools.product(range(1, 7), range(2, 5), [None, 1, 3], [None, 2]):
        possible = [
            list(sizes)
            for sizes in itertools.product(range(1, layers + 1), repeat=stages)
            if sum(sizes) == layers and first in (None, sizes[0]) and last in (None, sizes[-1])
        ]
        policy = MegatronConfig(pipeline_parallel=stages, first_stage_layers=first, last_stage_layers=last)
        found = policy.stage_sizes(layers)
        if possible:
            assert found in possible
            assert sorted(found, reverse=True) == min(sorted(sizes, reverse=True) for sizes in possible)
        else:
            assert found is None


def test_the_plan_shows_the_stages(rlx, small, tiny):
    layout = ["policy=megatron", "policy.pipeline_parallel=2", "policy.first_stage_layers=1"]
    assert "stages of 1 + 2 layers" in rlx(*small, f"model.name={tiny('glm4_moe')}", *layout, "dry_run=true")
