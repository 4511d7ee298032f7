"""Tries the optimizer of `optim._target_` on a few small tensors, in each way that a run will use it."""

import torch
from torch import Tensor, nn

from rlx.config.sections import OptimConfig
from rlx.errors import UserError
from rlx.policy.any_optimizer import AnyOptimizer
from rlx.policy.optimizer import OUTLINE

_STEPS = 4
_LR = 1e-2  # large enough for an update to show in float32
_TOLERANCE = 1e-3


class OptimizerTrial:
    """A trial takes a few steps on one rank's plain tensors. It raises UserError if the optimizer fails there."""

    def __init__(self, config: OptimConfig, device: torch.device, *, only_matrices: bool) -> None:
        self._config = config
        self._device = device
        self._shapes = {"wide": (4, 6), "tall": (8, 4)} | ({} if only_matrices else {"bias": (6,)})
        self._expected = self._stepped(self._optimizer(sharded=False), range(_STEPS)).state()

    def check_sharded(self) -> None:
        """Raise UserError unless one parameter at a time gives the update that all of them together do."""
        if not self._is_expected(self._stepped(self._optimizer(sharded=True), range(_STEPS))):
            raise UserError(
                f"optim._target_={self._config._target_} would give a wrong update on a sharded model. The ranks "
                "gather one parameter at a time for it, but its update of one depends on the others, as through a "
                "norm over all of them, or on random numbers. Train on one rank, with policy=fsdp, policy.workers=1 "
                "and no policy.cpu_offload, or choose another optimizer."
            )

    def resumes_exactly(self) -> bool:
        saved = self._stepped(self._optimizer(sharded=False), range(_STEPS // 2)).state()
        resumed = self._optimizer(sharded=False)
        resumed.allocate(saved[OUTLINE])
        for part in ("model", "optimizer"):
            for name, tensor in resumed.state()[part].items():
                tensor.copy_(saved[part][name])
        return self._is_expected(self._stepped(resumed, range(_STEPS // 2, _STEPS)))

    def _optimizer(self, sharded: bool) -> AnyOptimizer:
        module = nn.ParameterDict({name: tensor / 100 for name, tensor in self._random(seed=_STEPS).items()})
        return AnyOptimizer(module, self._config, self._device, sharded=sharded)

    def _stepped(self, optimizer: AnyOptimizer, steps: range) -> AnyOptimizer:
        for step in steps:
            for name, gradient in self._random(seed=step).items():
                optimizer.parameters[name].grad = gradient
            optimizer.step(_LR)
        return optimizer

    def _random(self, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return {name: torch.randn(shape, generator=generator).to(self._device) for name, shape in self._shapes.items()}

    def _is_expected(self, optimizer: AnyOptimizer) -> bool:
        """The state is compared too, since an optimizer may begin with updates that are too small to see."""
        found, expected = optimizer.state(), self._expected
        if not torch.equal(found[OUTLINE], expected[OUTLINE]):
            return False
        return all(
            (found[part][name].cpu().double() - tensor.cpu().double()).norm()
            <= _TOLERANCE * tensor.double().norm().item()
            for part in ("model", "optimizer")
            for name, tensor in expected[part].items()
        )
