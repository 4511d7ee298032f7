"""Expert parallelism: each rank keeps some of a layer's experts, and tokens go to their experts and back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import pad

from rlx.errors import UserError
from rlx.policy.parameters import Slot, local, replaced, slots


@functools.cache
def experts_mesh(device_type: str, replicas: int, shards: int, size: int) -> DeviceMesh:
    """The models of a rank share it, since Automodel allocates DeepEP's buffer anew whenever the group changes."""
    return init_device_mesh(
        device_type, (replicas, shards // size, size), mesh_dim_names=("replica", "shard", "expert")
    )


class ExpertParallel:
    """This is one rank's part in the expert parallelism of a module.

    A stack is a module whose parameters have a row for each expert of a layer. Each is an FSDP unit of its own, over
    the ranks that keep the same experts.
    """

    def __init__(self, stacks: list[nn.Module], mesh: DeviceMesh) -> None:
        """`mesh` is from `experts_mesh`. The stacks' parameters must then go through `distribute`."""
        self.stacks = stacks
        self.experts_mesh = mesh["expert"]
        self.weights_mesh = mesh["replica", "shard"] if mesh["replica"].size() > 1 else mesh["shard"]
        self._shards = mesh["shard"].size()

    def distribute(self, tensor: Tensor) -> DTensor:
        """Keeps this rank's experts of a full tensor that every rank has."""
        size = self.experts_mesh.size()
        if len(tensor) % size:
            raise UserError(
                f"policy.expert_parallel={size} does not divide the model's {len(tensor)} experts. "
                "Choose a size that does."
            )
        return distribute_tensor(tensor, self.experts_mesh, [Shard(0)], src_data_rank=None)

    def placement(self, parameter: nn.Parameter) -> Shard:
        """FSDP cuts within each expert where it can, since a rank may keep fewer experts than there are shards."""
        return Shard(1) if parameter.ndim > 1 and parameter.shape[1] % self._shards == 0 else Shard(0)


def expert_stacks(module: nn.Module) -> list[nn.Module]:
    """Returns the modules with transformers' common interface for experts: (hidden states, ids, weights)."""
    return [part for part in module.modules() if hasattr(part, "_is_expert_parallel")]


def exchange_tokens(module: nn.Module, parallel: ExpertParallel) -> None:
    """Makes each of transformers' stacks compute with this rank's experts, for the tokens of all ranks."""
    wrappers: list[Any] = [part for part in module.modules() if hasattr(part, "parameter_name")]  # peft's, for LoRA
    for stack in parallel.stacks:
        adapters = {wrapper.parameter_name: wrapper for wrapper in wrappers if wrapper.get_base_layer() is stack}
        for wrapper in adapters.values():  # it would add its product to the weights of all experts
            wrapper.forward = wrapper.base_layer.__call__
        stack.forward = _LocalExperts(stack, stack.forward, adapters, parallel.experts_mesh.get_group())


class _LocalExperts:
    """This is the forward pass of a stack of which each rank has a part."""

    def __init__(
        self, stack: Any, plain: Callable[..., Tensor], adapters: dict[str, Any], group: dist.ProcessGroup
    ) -> None:
        self._stack, self._plain, self._adapters, self._group = stack, plain, adapters, group
        self._total: int = stack.num_experts
        self._count = self._total // group.size()

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is [tokens, hidden], and `chosen` and `weights` are [tokens, experts for each token]."""
        ranks, choices = self._group.size(), chosen.flatten()
        sent = choices.new_zeros(self._total).scatter_add_(0, choices, torch.ones_like(choices))
        received = torch.empty_like(sent)  # from each rank, for each local expert
        dist.all_to_all_single(received, sent, group=self._group)
        to_rank, from_rank = rows_by_rank(sent, received, ranks)

        order = choices.argsort(stable=True)
        rows = _Exchange.apply(hidden.index_select(0, order // chosen.shape[1]), to_rank, from_rank, self._group)
        local_experts = torch.arange(self._count, device=chosen.device).repeat(ranks)
        rows = self._compute(rows, local_experts.repeat_interleave(received, output_size=len(rows)))
        rows = _Exchange.apply(rows, from_rank, to_rank, self._group)
        outputs = rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (outputs * weights[..., None]).sum(1).to(hidden.dtype)

    def _compute(self, rows: Tensor, experts: Tensor) -> Tensor:
        """Runs each row through its expert.

        One blank row is added: a rank whose experts got no tokens must take the same backward pass as the others.
        """
        rows, experts = pad(rows, (0, 0, 0, 1)), pad(experts, (0, 1))
        self._stack.num_experts = self._count
        try:
            with replaced(slots(self._stack), self._local_weight):
                return self._plain(rows, experts[:, None], rows.new_ones(len(rows), 1))[:-1]
        finally:
            self._stack.num_experts = self._total

    def _local_weight(self, slot: Slot, parameter: Tensor) -> Tensor:
        """Adapters are small, so each rank gathers those of all experts with their layer, and uses its part."""
        weight = local(parameter)
        if slot[1] not in self._adapters:
            return weight
        left, right, scale = self._adapters[slot[1]].get_delta_factors("default")
        kept = slice(self._group.rank() * self._count, (self._group.rank() + 1) * self._count)
        return torch.baddbmm(weight, left[kept], right[kept], alpha=scale)


def rows_by_rank(sent: Tensor, received: Tensor, ranks: int) -> list[list[int]]:
    """Sums counts for each expert into the sizes of an all-to-all. It is a layer's only wait for the device."""
    return torch.stack([sent, received]).view(2, ranks, -1).sum(2).tolist()


class _Exchange(torch.autograd.Function):
    """This autograd function is an all-to-all of unequal numbers of rows. Their gradients go back the way they came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, to_rank: list[int], from_rank: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = from_rank, to_rank, group
        received = rows.new_empty(sum(from_rank), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), from_rank, to_rank, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None
