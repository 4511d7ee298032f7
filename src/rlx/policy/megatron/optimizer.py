"""Megatron's distributed optimizer, with its state seen a parameter at a time."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer, get_standard_config_overrides
from torch import Tensor

from rlx.config.sections import OptimConfig
from rlx.policy.offload import HostMemory
from rlx.policy.optimizer import finite

MASTER = "master"
MOMENTS = ("exp_avg", "exp_avg_sq")


class DistributedAdamW:
    """This is Megatron's distributed optimizer.

    Each data-parallel replica of a parameter keeps a shard of its float32 values and moments, which may be empty.
    `gather` and `put` also take the master weights of a tensor that is not trained, which each rank keeps whole.
    """

    def __init__(self, module: Any, config: Any, optim: OptimConfig, host: HostMemory, routers_apart: bool) -> None:
        """With `routers_apart`, the routers have their own count of steps, since a resume may unfreeze them."""
        self._host = host
        self._optim = optim
        self.steps = self.router_steps = 0
        buffers = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.module = DistributedDataParallel(config, buffers, module)
        settings = OptimizerConfig(
            lr=0.0,
            adam_beta1=optim.adam_betas[0],
            adam_beta2=optim.adam_betas[1],
            adam_eps=optim.adam_eps,
            clip_grad=optim.max_grad_norm or 1e30,  # at 0 it would not measure the norm
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
        )
        groups = get_standard_config_overrides(settings)
        if routers_apart:
            groups[ParamKey(name="*.mlp.router.*")] = {"is_router": True}
        self.chain = get_megatron_optimizer(settings, [self.module], config_overrides=groups)
        self._parts = [part for part in self.chain.chained_optimizers if part.optimizer]  # experts have their own
        self._owners = {
            parameter: part for part in self._parts for buffer in part.buffers for parameter in buffer.params
        }
        self._unrounded: dict[Tensor, Tensor] = {}  # of frozen parameters that are narrower than float32
        self.module.zero_grad_buffer()
        self._state()  # creates the moments, so that the first step has no more room than any later one

    def step(self, lr: float) -> float:
        finalize_model_grads([self.module])  # only now, so that several batches may accumulate
        for group in self.chain.param_groups:
            share = 1.0 if self._optim.decay_norms else group["wd_mult"]  # which is 0 for norms and biases
            group.update(lr=lr, weight_decay=share * self._optim.weight_decay)
        norm = finite(float(self.chain.step()[1]))
        self.steps += 1
        self.router_steps += 1
        self.discard_gradients()
        return norm

    def discard_gradients(self) -> None:
        self.module.zero_grad_buffer()
        self.chain.zero_grad()

    def offload(self) -> int:
        """Returns the bytes that this frees. Between steps the gradients are zero, and need no copy."""
        gradients = [parameter.main_grad for parameter in self._owners]
        return self._host.offload([*self._owners, *self._state()], zeros=gradients)

    def readable(self, parameter: Tensor) -> Tensor:
        """Returns a parameter's values, also while it is offloaded."""
        return self._host.readable(parameter)

    def replicas(self, parameter: Tensor) -> dist.ProcessGroup:
        if parameter not in self._owners:
            return parallel_state.get_data_parallel_group(with_context_parallel=True)
        return self._owners[parameter].data_parallel_group

    def gather(self, parameter: Tensor, kind: str) -> Tensor:
        """Returns a parameter's master weights or one of its moments. All its `replicas` must call this together."""
        if parameter not in self._owners:
            return self._unrounded.get(parameter, parameter.detach())
        values = torch.zeros(parameter.numel(), device=parameter.device)
        if shard := self._shard(parameter):
            elements, state = shard
            values[elements] = self.readable(state[kind])
        dist.all_reduce(values, group=self.replicas(parameter))
        return values.view(parameter.shape)

    def put(self, parameter: Tensor, kind: str, values: Tensor) -> None:
        if kind == MASTER:
            parameter.data.copy_(values)
        if parameter not in self._owners:
            if parameter.dtype != torch.float32:
                self._unrounded[parameter] = values.to("cpu", torch.float32, copy=True)
        elif shard := self._shard(parameter):
            elements, state = shard
            state[kind].copy_(values.flatten()[elements])

    def set_steps(self, steps: int, router_steps: int) -> None:
        """torch's Adam counts for each parameter, in tensors that must not be shared. The fused ones count by group."""
        self.steps, self.router_steps = steps, router_steps
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["step"] = router_steps if group.get("is_router") else steps
                for master in group["params"]:
                    part.optimizer.state[master]["step"] = torch.tensor(float(group["step"]))

    def _state(self) -> list[Tensor]:
        """This rank's float32 weights and moments."""
        shards = [shard[1] for parameter in self._owners if (shard := self._shard(parameter))]
        return [shard[kind] for shard in shards for kind in (MASTER, *MOMENTS)]

    def _shard(self, parameter: Tensor) -> tuple[slice, dict[str, Tensor]] | None:
        part = self._owners[parameter]
        if parameter not in part.model_param_group_index_map:
            return None
        group, index = part.model_param_group_index_map[parameter]
        master = part.optimizer.param_groups[group]["params"][index]
        if not (state := part.optimizer.state[master]):
            state.update({name: torch.zeros_like(master) for name in MOMENTS}, step=torch.tensor(0.0))
        extent = part._get_model_param_range_map(parameter)["param"]
        return slice(extent.start, extent.end), {MASTER: master.data, **state}
