"""Builds the optimizer that `optim._target_` names, with those keys of `optim` that it takes."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from rlx.config.build import locate
from rlx.config.sections import OptimConfig
from rlx.errors import UserError, suggest

# These treat each element by itself, and so may run on shards. A subclass need not.
_ELEMENTWISE = (
    *(torch.optim.Adadelta, torch.optim.Adagrad, torch.optim.Adam, torch.optim.Adamax, torch.optim.AdamW),
    *(torch.optim.NAdam, torch.optim.RAdam, torch.optim.RMSprop, torch.optim.SGD),
)


@dataclass(frozen=True)
class OptimizerFactory:
    """This is an optimizer's class with its arguments."""

    target: Callable[..., Any]
    arguments: Mapping[str, Any]
    unused_keys: tuple[str, ...] = ()  # those of `optim` that are set, and that it has no argument for

    @classmethod
    def of(cls, config: OptimConfig) -> Self:
        """Import the optimizer. Raises UserError for an argument that it lacks."""
        path = config._target_
        target = locate(path, "optim._target_")
        defaults, takes_any = _arguments_of(target)
        for name in config.extra_arguments:
            if name not in defaults and not takes_any:
                raise UserError(f"optim.{name}: {path} has no such argument. {suggest(name, defaults)}")
        if "lr" not in defaults and not takes_any:
            raise UserError(f"optim._target_={path} has no argument lr. It must be a torch optimizer, or make one.")
        if isinstance(defaults.get("eps"), tuple) and isinstance(config.eps, int | float):
            raise UserError(f"optim.eps={config.eps:g}: {path} takes a list there. Give one, or null for its default.")
        if isinstance(defaults.get("eps"), float) and isinstance(config.eps, list):
            raise UserError(f"optim.eps={config.eps}: {path} takes one number there.")

        arguments = {"lr": config.lr, **config.extra_arguments}
        if "weight_decay" in defaults or takes_any:
            arguments["weight_decay"] = config.weight_decay
        elif config.weight_decay:
            raise UserError(f"optim.weight_decay={config.weight_decay:g}, but {path} has no weight decay. Set it to 0.")
        given = {name: value for name in ("beta1", "beta2", "eps") if (value := getattr(config, name)) is not None}
        for name in [name for name in given if name in defaults or (name == "eps" and takes_any)]:
            arguments[name] = given.pop(name)
        if given.keys() - {"eps"} and "betas" not in arguments and ("betas" in defaults or takes_any):
            first, second, *others = defaults.get("betas") or config.adam_betas
            arguments["betas"] = (given.pop("beta1", first), given.pop("beta2", second), *others)
        return cls(target, arguments, tuple(given))

    @classmethod
    def adamw(cls, config: OptimConfig) -> Self:
        """Return the optimizer of the parameters that Muon is not meant for."""
        arguments = {"betas": config.adam_betas, "eps": config.adam_eps, "weight_decay": config.weight_decay}
        return cls(torch.optim.AdamW, {"lr": config.lr, **arguments})

    @property
    def is_elementwise(self) -> bool:
        return self.target in _ELEMENTWISE

    @property
    def is_muon(self) -> bool:
        return inspect.isclass(self.target) and issubclass(self.target, torch.optim.Muon)

    def build(self, parameters: Mapping[Tensor, float]) -> torch.optim.Optimizer:
        """`parameters` has the weight decay of each."""
        groups = defaultdict(list)  # by mesh too, since one fused call cannot span meshes
        for parameter, decay in parameters.items():
            groups[getattr(parameter, "device_mesh", None), decay].append(parameter)

        def with_decay(decay: float) -> dict[str, float]:
            return {"weight_decay": decay} if "weight_decay" in self.arguments else {}

        if len(groups) == 1:  # some optimizers take only a plain list
            [(_, decay)] = groups
            return self.target(list(parameters), **{**self.arguments, **with_decay(decay)})
        listed = [{"params": group, **with_decay(decay)} for (_, decay), group in groups.items()]
        return self.target(listed, **self.arguments)


def _arguments_of(target: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Return the arguments after the parameters with their defaults, and whether any other name is taken too.

    A class with `**kwargs` is taken to hand those to its base class.
    """
    bases = target.__mro__ if inspect.isclass(target) else [target]
    defaults: dict[str, Any] = {}
    for base in bases:
        if base in (torch.optim.Optimizer, object):
            break
        parameters = list(inspect.signature(base).parameters.values())
        for each in parameters[1:]:
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                defaults.setdefault(each.name, None if each.default is each.empty else each.default)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            return defaults, False
    return defaults, True
