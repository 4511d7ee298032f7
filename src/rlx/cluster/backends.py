"""Factories for a policy's backend and for an engine, which are told the kind of model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rlx.config.build import build
from rlx.config.diffusion import Diffusion
from rlx.config.policies import ModelKind
from rlx.config.schema import Config


def policy_factory(config: Config, *, scalar: bool, **context: Any) -> Callable[[], Any]:
    diffusion = None if scalar else Diffusion.of(config)
    kind: ModelKind = "scalar" if scalar else "masked" if diffusion else "causal"
    return partial(build, config.policy, kind=kind, diffusion=diffusion, **context)


def engine_factory(config: Config, **context: Any) -> Callable[[], Any]:
    if diffusion := Diffusion.of(config):
        context["diffusion"] = diffusion
    return partial(build, config.generation, **context)
