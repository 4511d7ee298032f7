"""Weight decay reaches the parameters that it reaches under transformers' Trainer."""

import pytest
import torch
import transformers

from rlx.config.sections import LoraConfig, OptimConfig
from rlx.policy.lora import add_adapters
from rlx.policy.optimizer import Optimizer
from tests.support.models import load_plain


def shrunk(model, **settings):
    """The parameters that a step without a gradient changes."""
    for parameter in model.parameters():
        parameter.data.fill_(1.0)
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    Optimizer(model, OptimConfig(weight_decay=0.5, **settings)).step(lr=0.5)
    factors = {name: parameter.unique().item() for name, parameter in model.named_parameters()}
    assert set(factors.values()) <= {1.0, 0.75}
    return {name for name, factor in factors.items() if factor < 1}


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2", "gemma2", "gpt_oss", "phi", "bloom", "mamba", "lfm2"])
@pytest.mark.parametrize("kind", ["policy", "adapters"])
def test_the_same_parameters_decay_as_under_the_trainer(tiny, family, kind):
    model = load_plain(tiny(family))
    if kind == "adapters":
        add_adapters(model, LoraConfig(rank=2, targets=[]))
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert shrunk(model) == trained & set(transformers.Trainer.get_decay_parameter_names(None, model))
    assert shrunk(model, decay_norms=True) == trained


def test_a_critic_s_head_decays_and_its_norms_do_not(tiny):
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("qwen2"), num_labels=1)
    assert shrunk(critic) == {name for name, parameter in critic.named_parameters() if parameter.ndim == 2}
