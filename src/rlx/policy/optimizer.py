"""AdamW with gradient clipping, over whole or sharded parameters."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.trainer_pt_utils import get_parameter_names

from rlx.config.sections import OptimConfig
from rlx.errors import RunError
from rlx.policy.parameters import local
from rlx.policy.storage import Storage

log = logging.getLogger(__name__)

OUTLINE = "optimizer_outline"  # in the checkpoint of any other optimizer, it describes the state
MOMENTS = ("exp_avg", "exp_avg_sq")
# The names by which transformers' Trainer knows biases, and norms of other classes than LayerNorm.
_NOT_DECAYED = ["bias", "layernorm", "rmsnorm", r"(^|[._])norm($|\.)"]


class Optimizer:
    """This is AdamW with gradient clipping, for the trained parameters of one module."""

    def __init__(self, module: nn.Module, config: OptimConfig) -> None:
        self.parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self._max_grad_norm = config.max_grad_norm
        groups = defaultdict(list)  # by mesh too, since one fused call cannot span meshes
        for name, decay in weight_decays(module, config).items():
            parameter = self.parameters[name]
            groups[getattr(parameter, "device_mesh", None), decay].append(parameter)
        self._adamw = torch.optim.AdamW(
            [{"params": group, "weight_decay": decay} for (_, decay), group in groups.items()],
            betas=config.adam_betas,
            eps=config.adam_eps,
            fused=True,
        )
        # The moments exist from the start, so that the first step has no more room than any later one, and state that
        # cannot fit fails before anything is sampled.
        for parameter in self.parameters.values():
            moments = {name: torch.zeros_like(parameter) for name in MOMENTS}
            self._adamw.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def step(self, lr: float) -> float:
        norm = clip_gradients(self.parameters.values(), self._max_grad_norm)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()
        self._adamw.zero_grad()
        return norm

    def discard_gradients(self) -> None:
        self._adamw.zero_grad()

    def tensors(self) -> list[Tensor]:
        """Return the trained weights and their moments."""
        moments = [state[name] for state in self._adamw.state.values() for name in MOMENTS]
        return [*self.parameters.values(), *moments]

    def state(self, read: Callable[[Tensor], Tensor] = Tensor.detach) -> dict[str, dict[str, Any]]:
        """Return the trained weights and their moments, not copied.

        Hyperparameters come from the config, also on a resume.
        """
        return {
            "model": {name: read(parameter) for name, parameter in self.parameters.items()},
            "optimizer": {
                name: {key: read(tensor) for key, tensor in self._adamw.state[parameter].items()}
                for name, parameter in self.parameters.items()
            },
        }

    def load(self, storage: Storage, folder: Path) -> None:
        stored, state = storage.names(folder), self.state()
        if OUTLINE in stored:
            load_weights_only(state["model"], storage, folder)
            return
        # A router that was frozen until this resume has no moments yet.
        if were_trained := [name for name in self.parameters if f"optimizer.{name}.exp_avg" in stored]:
            state["optimizer"] = {name: state["optimizer"][name] for name in were_trained}
        storage.load(state, folder)


def load_weights_only(weights: dict[str, Tensor], storage: Storage, folder: Path) -> None:
    """Load a checkpoint that another optimizer wrote, which a resume does under run.accept_changes."""
    storage.load({"model": weights}, folder)
    if not dist.is_initialized() or dist.get_rank() == 0:
        log.warning("%s has the state of another optimizer, so this one starts afresh from its weights.", folder)


def weight_decays(module: nn.Module, config: OptimConfig) -> dict[str, float]:
    """Return the weight decay of each trained parameter, by its name."""
    decayed = set(get_parameter_names(module, [nn.LayerNorm], _NOT_DECAYED))
    return {
        name: config.weight_decay if config.decay_norms or name in decayed else 0.0
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }


def clip_gradients(parameters: Iterable[Tensor], max_norm: float | None) -> float:
    """Return the norm that the gradient had before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = finite(_total_norm(gradients))
    if max_norm and norm > max_norm:
        torch._foreach_mul_(list(map(local, gradients)), max_norm / (norm + 1e-6))
    return norm


def finite(norm: float) -> float:
    if not math.isfinite(norm):
        raise RunError(
            f"The gradient norm is {norm}, so the run stops before this harms a checkpoint. "
            "Lower optim.lr, check the size of the rewards, or set model.dtype=float32."
        )
    return norm


def _total_norm(gradients: list[Tensor]) -> float:
    """Computes the norm over all ranks, with each shard counted once. torch's function cannot mix placements."""
    if not gradients:
        return 0.0
    squares = torch.stack(torch._foreach_norm(list(map(local, gradients)))).cpu().double().square()
    total = (squares / torch.tensor(list(map(_replicas, gradients)))).sum()
    if isinstance(gradients[0], DTensor):
        dist.all_reduce(total)
    return math.sqrt(total)


def _replicas(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return dist.get_world_size() // math.prod(size for size, placement in axes if not placement.is_replicate())
