"""A weight sync on the fake GPU: no tensor is on the wrong device, and none is left behind."""

import pytest

pytestmark = pytest.mark.system


def test_a_stage_sends_offloaded_weights_together_with_frozen_ones(rehearse):
    assert rehearse("syncing.sent_by_an_offloaded_stage") == [["cuda", "torch.bfloat16", 24]]


def test_only_a_handle_that_no_engine_was_given_is_withdrawn(rehearse):
    assert rehearse("syncing.counters_released", syncs=[(3, 3), (3, 2)]) == [[], [["file", 2]]]
