"""Each mistake in a user's loss is named, with its line."""

import runpy
from pathlib import Path

import pytest
import torch

from rlx import LossInputs
from rlx.config.plugins import Plugin
from rlx.errors import UserError
from rlx.trainers.plugin_loss import PluginLoss


def call(body, logprobs=(-1.0, -2.0, -3.0)):
    """The function's first line is 2, and the body begins on line 4."""
    Path("losses.py").write_text(f"import sys, torch\ndef loss(inputs):\n    x = inputs.logprobs\n    {body}\n")
    function = runpy.run_path(str(Path("losses.py").absolute()))["loss"]
    current, entropy = torch.tensor(logprobs, requires_grad=True), torch.ones(3, requires_grad=True)
    old, zeros = current.detach(), torch.zeros(3)
    inputs = LossInputs(current, old, old, None, zeros, entropy, zeros.long())
    return PluginLoss(Plugin("algorithm.loss", "losses.loss", function, {}))(inputs)


@pytest.mark.parametrize(
    ("body", "fault", "line"),
    [
        ("return x.mean()", "returned a tensor of shape []", 2),
        ("return x[:, None]", "returned a tensor of shape [3, 1]", 2),
        ("pass", "returned None", 2),
        ("return x, 1", "returned a value of type tuple", 2),
        ("return x.detach()", "without a gradient", 2),
        ("return x.detach().requires_grad_()", "without a gradient", 2),
        ("y = x.log()\n    return y + x", "a loss that is NaN", 4),
        ("y = x + 1\n    return x / inputs.advantages", "a loss that is infinite", 5),
        ("return torch.where(x > 0, x.sqrt(), x)", "gradient is not finite", 2),
        ("return x.exp().mul_(2)", "backward pass fails", 2),
        ("return x - inputs.reference_logprobs", "raised TypeError", 4),
        ("return torch.nn.functional.mse_loss(x, x[:2, None].T)", "raised RuntimeError", 4),
        ("sys.exit(1)", "raised SystemExit", 4),
        ("return x, {'a': x[:2]}", "a tensor of shape [2] as the figure a", 2),
        ("return x, {'a': 'text'}", "a value of type str as the figure a", 2),
        ("return x, {1: 1}", "a figure named 1", 2),
        ("return x, {'a': x[x > 0].mean()}", "the figure a that is NaN", 4),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_mistake_is_named_with_its_line(body, fault, line):
    with pytest.raises(UserError, match=rf"^algorithm.loss=losses.loss .*losses.py, line {line}\)") as error:
        call(body)
    assert fault in str(error.value)


def test_running_out_of_memory_is_left_to_the_smaller_micro_batch():
    with pytest.raises(torch.OutOfMemoryError):
        call("raise torch.OutOfMemoryError('CUDA out of memory.')")


def test_a_model_that_has_diverged_is_not_blamed_on_the_loss():
    assert call("return x", logprobs=(torch.nan, -1.0, -1.0))[0].isnan().any()
