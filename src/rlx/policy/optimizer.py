"""AdamW with gradient clipping, and its state in torch's distributed checkpoint format."""

import errno
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from rlx.config.sections import OptimConfig
from rlx.errors import RunError, UserError, first_line


class Optimizer:
    def __init__(self, module: nn.Module, config: OptimConfig) -> None:
        self.parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self._max_grad_norm = config.max_grad_norm
        self._adamw = torch.optim.AdamW(
            self.parameters.values(),
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def step(self, lr: float) -> float:
        parameters = list(self.parameters.values())
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if not math.isfinite(norm):
            raise RunError(
                f"The gradient norm is {float(norm)}, so the run stops before this harms the weights. "
                "Lower optim.lr, check the size of the rewards, or set model.dtype=float32."
            )
        if self._max_grad_norm and norm > self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._max_grad_norm, norm)
        self._adamw.param_groups[0]["lr"] = lr
        self._adamw.step()
        self._adamw.zero_grad()
        return float(norm)

    def save(self, folder: Path) -> None:
        """The trained weights and their moments. Hyperparameters come from the config, also on a resume."""
        if error := _checkpoint(dcp.save, self._state(), folder):
            raise (
                error if isinstance(error, OSError) else OSError(errno.ENOSPC, f"a write failed ({first_line(error)})")
            )

    def load(self, folder: Path) -> None:
        if error := _checkpoint(dcp.load, self._state(), folder):
            raise UserError(
                f"{folder} is damaged or belongs to another model: {first_line(error)}\n"
                f"Restore model.name and model.lora, or remove {folder.parent} to resume from the checkpoint before it."
            )

    def _state(self) -> dict[str, dict[str, Any]]:
        # torch's get_state_dict creates missing moments by taking a step, which would shift the bias correction.
        for parameter in self.parameters.values():
            if not self._adamw.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self._adamw.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
        return {
            "model": {name: parameter.detach() for name, parameter in self.parameters.items()},
            "optimizer": {name: self._adamw.state[parameter] for name, parameter in self.parameters.items()},
        }


def _checkpoint(action: Callable[..., Any], state: dict[str, dict[str, Tensor]], folder: Path) -> BaseException | None:
    """Save or load. Returns the root of any failure, which torch wraps once or twice."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            action(state, checkpoint_id=folder, no_dist=True)
    except dcp.CheckpointException as wrapper:
        error = wrapper.failures[0][0]
        return error.__context__ if isinstance(error.__context__, OSError) else error
    return None
