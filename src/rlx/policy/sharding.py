"""A model spread over the ranks with FSDP2, on top of any tensor, context and expert parallelism."""

import gc
import logging
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models.base import Model, ShardingInfo, decoder_layers
from rlx.models.device import compute_dtype
from rlx.models.routers import has_expert_layers
from rlx.models.weight_map import WeightMap
from rlx.policy.context_parallel import ContextParallel
from rlx.policy.expert_parallel import ExpertParallel, exchange_tokens, expert_stacks, experts_mesh
from rlx.policy.parameters import Slot, full_tensor, replace, slots
from rlx.policy.sharded_loading import load_in_shards
from rlx.policy.tensor_parallel import TensorParallel

T = TypeVar("T")

warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no loss changes scores in place
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)  # advice on its own layouts


class Sharding:
    """A `Sharding` is the device mesh of the ranks, and the way in which a model is loaded onto it and run.

    Neighbouring ranks split a matrix, then a sequence, then the batch, so those that communicate most are closest.
    Under expert parallelism, neighbouring ranks divide the experts, and further ones shard or copy them.
    """

    _needs_forest = False

    def __init__(self, config: PolicyConfig, device: torch.device, model_class: type[Model]) -> None:
        self._config, self._device, self._model_class = config, device, model_class
        ranks, tensor, context = dist.get_world_size(), config.tensor_parallel, config.context_parallel
        self.data_parallel_rank = dist.get_rank() // (tensor * context)
        self.data_parallel_size = ranks // (tensor * context)
        shards = config.shard_size or ranks // tensor
        replicas = ranks // tensor // shards
        mesh = init_device_mesh(device.type, (replicas, shards, tensor), mesh_dim_names=("replica", "shard", "tensor"))
        self._weights_mesh = mesh["replica", "shard"] if replicas > 1 else mesh["shard"]
        self._tensor_mesh = mesh["tensor"]
        if config.expert_parallel > 1:
            self._experts_mesh = experts_mesh(device.type, replicas, shards, config.expert_parallel)
        self._tensor_parallel: TensorParallel | None = None
        self.context = None
        if context > 1:
            mesh = init_device_mesh(
                device.type, (self.data_parallel_size, context, tensor), mesh_dim_names=("data", "context", "tensor")
            )
            self.context = ContextParallel(mesh.get_group("context"))

    def load(self, weight_map: WeightMap, adapt: Callable[[Any], None]) -> Model:
        """No rank holds more than its shards, twice, and one layer. `adapt` may add parameters, and freeze some."""
        offload = self._offload_policy()
        config = weight_map.stored.model
        module, sources, expected = self._read(weight_map)
        adapt(module)
        layers = decoder_layers(module)
        tensor_parallel = None
        if self._config.tensor_parallel > 1:
            tensor_parallel = TensorParallel(module, layers, self._tensor_mesh, self._config.sequence_parallel)
        experts = None
        if self._config.expert_parallel > 1 and has_expert_layers(module):  # a reward model may have none
            experts = self._split_experts(module)
        self._tensor_parallel = tensor_parallel

        def fill(slot: Slot, blank: Tensor) -> Tensor:
            values = full_tensor(sources.pop(blank, blank), self._device)
            if experts and slot[0] in experts.stacks:
                values = experts.distribute(values)
            return nn.Parameter(
                tensor_parallel.distribute(slot, values) if tensor_parallel else values, blank.requires_grad
            )

        self._root: Any = _Root(module, layers, tensor_parallel)
        dtype = compute_dtype(config, self._device)
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mp_policy=precision, offload_policy=offload)
        inner_units = list(layers)
        if experts:
            inner_units += experts.stacks
            for stack in experts.stacks:
                replace(slots(stack), fill)
                sum_gradients(shard(stack, mesh=experts.weights_mesh, shard_placement_fn=experts.placement))
        for unit in [*layers, self._root]:
            replace(slots(unit, without=inner_units), fill)
            sum_gradients(shard(unit, mesh=self._weights_mesh))

        vocabulary = self._tensor_mesh.get_group() if tensor_parallel and tensor_parallel.splits_vocabulary else None
        return self._checked(module, config, expected, vocabulary)

    def _split_experts(self, module: Any) -> ExpertParallel:
        experts = ExpertParallel(expert_stacks(module), self._experts_mesh)
        if not experts.stacks:
            raise UserError(
                f"policy.expert_parallel cannot divide the experts of {type(module).__name__}, which lack "
                "transformers' common interface for experts. Set it to 1; policy.workers shards any model."
            )
        exchange_tokens(module, experts)
        return experts

    def _checked(
        self, module: Any, config: ModelConfig, expected: Tensor, vocabulary: dist.ProcessGroup | None
    ) -> Model:
        token_shards = self._config.context_parallel
        if self._config.sequence_parallel:
            token_shards *= self._config.tensor_parallel
        info = ShardingInfo(expected, vocabulary, token_shards, self._needs_forest)
        with torch.no_grad():
            model = self.run(lambda: self._model_class(module, config, info))
        self.reshard()
        if model.no_forest_reason and self._config.ranks_per_batch > 1:
            raise UserError(
                f"policy.tensor_parallel and context_parallel cannot split {type(module).__name__}: "
                f"{model.no_forest_reason}. Set them to 1; policy.workers shards any model."
            )
        self._check_mixers(model)
        return model

    def _check_mixers(self, model: Model) -> None:
        size = self._config.context_parallel
        refusal = f"policy.context_parallel={size} cannot split the recurrent layers of {type(model.module).__name__}"
        if size > 1 and model.mixing == "along paths":
            raise UserError(f"{refusal}, which rlx runs whole. Set it to 1; policy.workers shards any model.")
        if uneven := [count for count in model.mixer_sizes if count % size]:
            raise UserError(f"{refusal}, with {min(uneven)} heads or channels. Choose a size that divides that.")

    def run(self, forward: Callable[[], T], last: bool = True) -> T:
        """Every pass through the model goes through here. Replicas all-reduce gradients after a batch's `last` pass."""
        self._root.set_requires_all_reduce(last)
        return self._root(forward)

    def ranks_that_add_up(self, part: nn.Module) -> int:
        """Count the tensor-parallel ranks that run this part on the same tokens, and whose gradients are summed."""
        is_summed = self._tensor_parallel is not None and self._tensor_parallel.has_partial_gradient(part)
        return self._config.tensor_parallel if is_summed else 1

    def reshard(self) -> None:
        """Frees the full embedding and head, which FSDP still holds after passes without gradients."""
        self._root.reshard()

    def _offload_policy(self) -> OffloadPolicy:
        if self._config.cpu_offload:
            return CPUOffloadPolicy(pin_memory=self._device.type == "cuda")
        return OffloadPolicy()

    def _read(self, weight_map: WeightMap) -> tuple[Any, dict[Tensor, Tensor], Tensor]:
        """Returns a blank model, the sharded values for each of its parameters, and the probe's outputs under them.

        Those tell what the model should compute once rlx has rearranged it.
        """
        source = load_in_shards(weight_map, self._device, self._offload_policy())
        module = self._model_class.blank(weight_map.stored.model).eval()
        for name, buffer in source.named_buffers(remove_duplicate=False):
            for model in (source, module):
                owner, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(owner), leaf, buffer.to(self._device))
        expected = self._model_class.probe(source, self._device)
        source.reshard()

        values = dict(source.named_parameters(remove_duplicate=False))
        blanks = {value: nn.Parameter(torch.zeros(()).expand(value.shape)) for value in values.values()}
        for name in dict(module.named_parameters(remove_duplicate=False)):  # tied exactly where the loaded model is
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, blanks[values[name]])
        del source
        gc.collect()  # so that each value's memory goes when it has been used
        return module, {blank: value.detach() for value, blank in blanks.items()}, expected


def sum_gradients(unit: Any) -> None:
    """Makes FSDP sum gradients and not average them, since a loss is already divided by its step's total."""
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)


class _Root(nn.Module):
    """This is FSDP's root module. rlx calls a model's body and head apart, and FSDP must see the two as one pass."""

    def __init__(self, module: nn.Module, layers: list[nn.Module], tensor_parallel: TensorParallel | None) -> None:
        super().__init__()
        self.module = module
        self._outside_layers = slots(module, without=layers)
        self._tensor_parallel = tensor_parallel

    def forward(self, forward: Callable[[], T]) -> T:
        with self._tensor_parallel.local(self._outside_layers) if self._tensor_parallel else nullcontext():
            return forward()
