"""A weight sync on the fake GPU: no tensor is on the wrong device."""

import pytest

pytestmark = pytest.mark.system


def test_a_stage_sends_offloaded_weights_together_with_frozen_ones(rehearse):
    assert rehearse("syncing.sent_by_an_offloaded_stage") == [["cuda", "torch.bfloat16", 24]]
