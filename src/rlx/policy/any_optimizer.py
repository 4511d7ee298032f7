"""Any torch optimizer but plain AdamW, with gradient clipping, over whole or sharded parameters.

An optimizer that reads more than single elements, as Muon and Adafactor do, would be wrong on a shard. So on a sharded
model each parameter has an instance of it, and is gathered for its step. Between steps the state is sharded again.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from rlx.config.sections import OptimConfig
from rlx.errors import RunError, UserError, first_line
from rlx.models.device import is_out_of_memory
from rlx.policy.optimizer import OUTLINE, clip_gradients, load_weights_only, weight_decays
from rlx.policy.optimizer_factory import OptimizerFactory
from rlx.policy.optimizer_state import from_outline, map_tensors, outline_of
from rlx.policy.parameters import full_tensor, local
from rlx.policy.storage import Storage


@dataclass
class _Trained:
    """This is a parameter, with what its optimizer holds of it."""

    parameter: Tensor
    given: Tensor  # to the optimizer: the parameter, or a stand-in that has its full values during a step
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    lr_ratio: float  # of its group's learning rate to optim.lr
    settings: dict[str, Any] = field(init=False)  # the group's entries at the start

    def __post_init__(self) -> None:
        self.settings = dict(self.group)

    def kept(self) -> dict[str, Any]:
        """Return all that changes in a step. Some optimizers count their steps in the group, or beside the state."""
        changed = {
            key: value
            for key, value in self.group.items()
            if key != "lr" and (isinstance(value, Tensor) or value is not self.settings.get(key))
        }
        shared = {key: value for key, value in self.optimizer.state.items() if isinstance(key, str)}
        return {"state": self.optimizer.state.get(self.given, {}), "group": changed, "shared": shared}


class AnyOptimizer:
    """This is the optimizer of `optim._target_`, for the trained parameters of one module."""

    def __init__(self, module: nn.Module, config: OptimConfig, device: torch.device, *, sharded: bool) -> None:
        self.parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self._config = config
        self._device = device
        self._trained: dict[str, _Trained] = {}
        self._ungathered: list[torch.optim.Optimizer] = []  # those that were given the parameters themselves
        factory, decays = OptimizerFactory.of(config), weight_decays(module, config)
        names = _hidden_matrices(module) if factory.is_muon else list(self.parameters)
        with self._explaining_errors():
            if sharded and not factory.is_elementwise:
                for name in names:
                    self._add_gathered(factory, name, decays[name])
            elif names:
                self._add(factory, {name: decays[name] for name in names})
            if others := {name: decay for name, decay in decays.items() if name not in self._trained}:
                self._add(OptimizerFactory.adamw(config), others)

    def _add(self, factory: OptimizerFactory, decays: dict[str, float]) -> None:
        optimizer = self._build(factory, {self.parameters[name]: decay for name, decay in decays.items()})
        self._ungathered.append(optimizer)
        groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
        for name in decays:
            parameter = self.parameters[name]
            group = groups[parameter]
            self._trained[name] = _Trained(parameter, parameter, optimizer, group, self._lr_ratio(group))

    def _add_gathered(self, factory: OptimizerFactory, name: str, decay: float) -> None:
        parameter = self.parameters[name]
        stand_in = nn.Parameter(self._gathered(parameter))
        optimizer = self._build(factory, {stand_in: decay})
        [group] = (group for group in optimizer.param_groups if group["params"])
        self._trained[name] = _Trained(parameter, stand_in, optimizer, group, self._lr_ratio(group))
        self._shard(self._trained[name])

    def _build(self, factory: OptimizerFactory, decays: dict[Tensor, float]) -> torch.optim.Optimizer:
        """A rate of 0 hides the ratios between the groups, which a critic still needs. So 1 then stands in for it."""
        optimizer = factory.build(decays)
        if self._config.lr:
            return optimizer
        if own_rate := max(float(group.get("lr") or 0) for group in optimizer.param_groups):
            raise UserError(
                f"optim._target_={self._config._target_} gives a group the learning rate {own_rate:g}, and with "
                "optim.lr=0 the schedule would keep it at 0. Set optim.lr above 0, and give the rate 0 to the groups "
                "that should not train."
            )
        return replace(factory, arguments={**factory.arguments, "lr": 1.0}).build(decays)

    def _lr_ratio(self, group: dict[str, Any]) -> float:
        return 1.0 if group.get("lr") is None else float(group["lr"]) / (self._config.lr or 1.0)

    def step(self, lr: float) -> float:
        norm = clip_gradients(self.parameters.values(), self._config.max_grad_norm)
        for trained in self._trained.values():
            trained.group["lr"] = lr * trained.lr_ratio
        with self._explaining_errors():
            for optimizer in self._ungathered:
                optimizer.step()
            for trained in self._trained.values():
                if trained.given is not trained.parameter and trained.parameter.grad is not None:
                    self._gather(trained, trained.parameter.grad)
                    trained.optimizer.step()
                    self._shard(trained)
        self.discard_gradients()
        return norm

    def _gather(self, trained: _Trained, gradient: Tensor) -> None:
        stand_in, states = trained.given, trained.optimizer.state
        stand_in.data = self._gathered(trained.parameter)
        stand_in.grad = self._gathered(gradient)
        states[stand_in] = map_tensors(
            states[stand_in], lambda tensor: self._gathered(tensor) if isinstance(tensor, DTensor) else tensor
        )

    def _gathered(self, tensor: Tensor) -> Tensor:
        return full_tensor(tensor, self._device)

    @torch.no_grad()
    def _shard(self, trained: _Trained) -> None:
        """Keep this rank's part of the new values, and of each state tensor of their shape. Others stay whole."""
        parameter, stand_in, states = trained.parameter, trained.given, trained.optimizer.state

        def part(whole: Tensor) -> Tensor:
            if not isinstance(parameter, DTensor):
                return whole
            return local(distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None))

        def sharded(whole: Tensor) -> Tensor:
            if whole.shape != parameter.shape:
                return whole
            shard = torch.empty_like(parameter, dtype=whole.dtype)
            local(shard).copy_(part(whole))
            return shard

        local(parameter).copy_(part(stand_in.detach()))
        states[stand_in] = map_tensors(states[stand_in], sharded)
        stand_in.grad = None
        stand_in.data = stand_in.new_empty(0)

    def discard_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def tensors(self) -> list[Tensor]:
        """Return the trained weights and the optimizer's state."""
        return [*self.parameters.values(), *self._outline()[1].values()]

    def state(self, read: Callable[[Tensor], Tensor] = Tensor.detach) -> dict[str, Any]:
        """Return the same under their names in a checkpoint, not copied. Hyperparameters come from the config."""
        outline, tensors = self._outline()
        return {
            "model": {name: read(parameter) for name, parameter in self.parameters.items()},
            "optimizer": {name: read(tensor) for name, tensor in tensors.items()},
            OUTLINE: torch.frombuffer(bytearray(json.dumps(outline).encode()), dtype=torch.uint8),
        }

    def _outline(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        by_parameter = {
            name: {part: outline_of(kept, f"{name}.{part}", tensors) for part, kept in trained.kept().items()}
            for name, trained in self._trained.items()
        }
        return {"target": self._config._target_, "parameters": by_parameter}, tensors

    def load(self, storage: Storage, folder: Path) -> None:
        stored = storage.read(folder, OUTLINE) if OUTLINE in storage.names(folder) else None
        if stored is not None and self.allocate(stored):
            storage.load({key: part for key, part in self.state().items() if key != OUTLINE}, folder)
        else:
            load_weights_only(self.state()["model"], storage, folder)

    def allocate(self, stored_outline: Tensor) -> bool:
        """Make room for a stored state, since optimizers create theirs only in a step. False if it is another's."""
        outline = json.loads(stored_outline.numpy().tobytes())
        if outline["target"] != self._config._target_:
            return False
        for name, trained in self._trained.items():
            if (parts := outline["parameters"].get(name)) is None:  # a router that was frozen until this resume
                continue
            kept = {part: from_outline(parts[part], partial(self._empty, trained)) for part in parts}
            trained.optimizer.state[trained.given] = kept["state"]
            trained.optimizer.state.update(kept["shared"])
            trained.group.update(kept["group"])
        return True

    def _empty(self, trained: _Trained, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Place a tensor as torch's `load_state_dict` would, which leaves a count of steps on the host."""
        if name.endswith(".step") and not shape and not (trained.group.get("fused") or trained.group.get("capturable")):
            return torch.empty(shape, dtype=dtype)
        if shape == trained.parameter.shape:
            return torch.empty_like(trained.parameter, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device=local(trained.given).device)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, RunError) or is_out_of_memory(error):
                raise
            raise UserError(
                f"optim._target_={self._config._target_} raised {type(error).__name__}: {first_line(error)}\n"
                "Check its arguments under optim. It must take a list of parameters or of their groups, and step "
                "on dense gradients without a closure."
            ) from None


def _hidden_matrices(module: nn.Module) -> list[str]:
    """Return the parameters that Muon is meant for: the trained matrices, but for embeddings and the output head."""
    ends = [part for part in module.modules() if isinstance(part, nn.Embedding)]
    if head := getattr(module, "get_output_embeddings", lambda: None)():
        ends.append(head)
    spared = {parameter for part in ends for parameter in part.parameters()}
    return [
        name
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and parameter.ndim == 2 and min(parameter.shape) > 1 and parameter not in spared
    ]
