import pytest

from rlx.errors import UserError
from tests.support.checkpoints import save_checkpoint
from tests.support.policies import World

pytestmark = pytest.mark.system


def test_a_checkpoint_whose_experts_automodel_cannot_read_is_refused(tmp_path):
    folder, world = save_checkpoint(tmp_path / "model", "nemotron_h"), World(2)
    try:
        with pytest.raises(UserError, match=r"Missing key.*experts.*\nUse policy=fsdp"):
            world.policy(folder, "automodel")
    finally:
        world.close()
