"""The groups of a user's optimizer keep the ratios between their learning rates."""

import pytest
import torch
from torch import nn

from rlx.config.sections import OptimConfig
from rlx.errors import UserError
from rlx.policy.any_optimizer import AnyOptimizer
from rlx.policy.optimizer import OUTLINE


def by_shape(parameters, lr, bias_lr=None):
    rates = {1: lr / 4 if bias_lr is None else bias_lr, 2: lr}
    return torch.optim.SGD([{"params": [each], "lr": rates[each.ndim]} for each in parameters])


def built(lr, sharded=False, **arguments):
    config = OptimConfig(_target_=f"{__name__}.by_shape", lr=lr, beta1=None, beta2=None, eps=None, max_grad_norm=1e9)
    config.extra_arguments = arguments
    return AnyOptimizer(nn.Linear(1, 1), config, torch.device("cpu"), sharded=sharded)


def moves(optimizer, lr):
    for parameter in optimizer.parameters.values():
        parameter.data.zero_()
        parameter.grad = -torch.ones_like(parameter)
    optimizer.step(lr)
    return [parameter.item() for parameter in optimizer.parameters.values()]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("lr", "arguments", "ratio"), [(0.1, {}, 0.25), (0, {}, 0.25), (0.1, {"bias_lr": 0}, 0), (0.1, {"bias_lr": 0.3}, 3)]
)
def test_the_schedule_scales_each_groups_rate_also_after_a_resume(lr, arguments, ratio, sharded):
    optimizer = built(lr, sharded, **arguments)
    for scheduled in (0.1, 0, 0.02):  # a critic has such rates also where optim.lr is 0
        assert moves(optimizer, scheduled) == pytest.approx([scheduled, scheduled * ratio])
    resumed = built(lr, sharded, **arguments)
    assert resumed.allocate(optimizer.state()[OUTLINE])
    assert moves(resumed, 0.05) == pytest.approx([0.05, 0.05 * ratio])


def test_a_rate_that_the_schedule_cannot_reach_is_refused():
    with pytest.raises(UserError, match=r"learning rate 0\.3.*Set optim\.lr above 0"):
        built(0, bias_lr=0.3)
