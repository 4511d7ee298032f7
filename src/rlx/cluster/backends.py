"""Which class a policy or an engine is, where the model's kind decides that rather than the config."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rlx.config.build import build
from rlx.config.build import factory as picklable_factory
from rlx.config.diffusion import Diffusion
from rlx.config.engines import GenerationConfig
from rlx.config.fields import Component
from rlx.config.policies import PolicyConfig
from rlx.config.schema import Config

_SCALAR = "rlx.policy.scalar.ScalarPolicy"
_MASKED = {
    PolicyConfig._target_: "rlx.policy.masked.MaskedPolicy",
    GenerationConfig._target_: "rlx.generation.torch.masked.MaskedEngine",
}


def factory(config: Config, backend: Component, *, scalar: bool = False, **context: Any) -> Callable[[], Any]:
    if scalar:  # FSDP runs on the ranks of any backend
        return partial(build, replace(backend, _target_=_SCALAR, own_arguments={}), **context)
    if diffusion := Diffusion.of(config):
        backend = replace(backend, _target_=_MASKED.get(backend._target_, backend._target_))
        context["diffusion"] = diffusion
    return picklable_factory(backend, **context)
