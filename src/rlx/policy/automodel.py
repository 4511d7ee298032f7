"""`policy=automodel`: nemo-automodel builds and parallelises the model, and the rest is `policy=fsdp`.

A mixture of experts or a hybrid gets Automodel's own decoder. Any other model is transformers' class.
"""

import gc
import logging
from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, distribute_tensor

from rlx.config.policies import AUTOMODEL_DECODERS, AutomodelConfig, is_installed
from rlx.errors import UserError, first_line
from rlx.models import pretrained
from rlx.models.base import Model, NoForestError, gathered
from rlx.models.device import compute, compute_dtype, prepare_library
from rlx.models.masked_lm import MaskedLM
from rlx.models.routers import has_expert_layers
from rlx.models.scalar_lm import SAVED_AS, ScalarLM
from rlx.models.weight_map import WeightMap
from rlx.policy.automodel_decoder import DecoderMismatchError, expert_stacks, no_place_reason, replace_decoder
from rlx.policy.expert_parallel import ExpertParallel
from rlx.policy.fsdp import FsdpPolicy
from rlx.policy.parameters import full_tensor, local, replaced, slots
from rlx.policy.routing import freeze_routers
from rlx.policy.sharded_loading import load_in_shards
from rlx.policy.sharding import Sharding, sum_gradients

T = TypeVar("T")

log = logging.getLogger(__name__)


class DecoderSharding(Sharding):
    """This is a `Sharding` of a model with Automodel's own decoder, whose experts and dispatchers divide the work."""

    _needs_forest = True

    def load(self, weight_map: WeightMap, adapt: Callable[[Any], None]) -> Model:
        """Raises DecoderMismatchError or NoForestError, on every rank, unless it gives transformers' results."""
        dtype = compute_dtype(weight_map.stored.model, self._device)

        def adapt_and_replace(module: Any) -> None:
            adapt(module)
            replace_decoder(module, self._backend(dtype), dtype)

        return super().load(weight_map, adapt_and_replace)

    def _backend(self, dtype: torch.dtype) -> dict[str, Any]:
        """Left to itself on a GPU, Automodel takes grouped matrix products, and DeepEP or UCCL-EP if it finds one."""
        # A shared dispatcher would keep the first model's number of experts, also for a teacher.
        options: dict[str, Any] = {"dispatcher_share_token_dispatcher": False}
        if self._config.expert_parallel == 1 or dtype != torch.bfloat16 or not is_installed("transformer_engine"):
            options["dispatcher"] = "torch"  # the others need all three
        chosen = self._config.backend_options.get("backend") or {}
        if chosen.get("experts") == "torch":
            options["dispatcher"] = "torch"
        return options | chosen

    def _split_experts(self, module: Any) -> ExpertParallel:
        """Automodel's experts find their ranks in the mesh of their weights."""
        experts = ExpertParallel(expert_stacks(module), self._experts_mesh)
        for stack in experts.stacks:
            if connect := getattr(stack, "init_token_dispatcher", None):
                connect(ep_mesh=experts.experts_mesh)
        return experts


class AutomodelSharding(Sharding):
    """This is a `Sharding` in which Automodel builds transformers' class and applies FSDP2 and tensor parallelism.

    To Automodel, the ranks of context parallelism are ranks of data parallelism: rlx's attention connects them.
    """

    def load(self, weight_map: WeightMap, adapt: Callable[[Any], None]) -> Model:
        config = weight_map.stored.model
        if self._model_class is MaskedLM:
            raise UserError(f"policy=automodel builds no masked model, and {config.name} is one. Use policy=fsdp.")
        weight_map.check_ties()
        self._root = module = self._build(weight_map).eval()
        self._fill(module, weight_map)
        if self._config.freeze_router:
            freeze_routers(module, config.lora)
        _sum_head_norms(module)
        self._units = [unit for unit in module.modules() if isinstance(unit, FSDPModule)]
        for unit in self._units:
            sum_gradients(unit)
        is_scalar = self._model_class is ScalarLM
        self._head = head = module.score if is_scalar else module.get_output_embeddings()
        if is_scalar:  # under sequence parallelism, the probe's hidden states reach it in shards
            head.register_forward_pre_hook(lambda _, inputs: tuple(map(gathered, inputs)))
        expected = self._model_class.probe(module, self._device)
        module.forward = partial(_dispatch, module.forward)
        is_split = self._config.tensor_parallel > 1 and not is_scalar and "tp" in head.weight.device_mesh.mesh_dim_names
        self._head_slots = slots(head) if is_split else []
        head.forward = partial(_dispatch, head.forward)
        for hooks in (head._forward_pre_hooks, head._forward_hooks):  # rlx's head does its own tensor parallelism
            for number in [number for number, hook in hooks.items() if ".fsdp." not in hook.__module__]:
                del hooks[number]
        return self._checked(module, config, expected, self._tensor_mesh.get_group() if is_split else None)

    def run(self, forward: Callable[[], T], last: bool = True) -> T:
        def with_local_vocabulary() -> T:
            with replaced(self._head_slots, lambda _, tensor: local(tensor)):
                return forward()

        return self._root(run=partial(self._head, run=with_local_vocabulary))

    def all_reduce_gradients(self) -> None:
        """Adds up the partial gradients of weights that tensor parallelism replicates, such as the norms of heads."""
        from nemo_automodel.components.distributed.tp_replicas import synchronize_tp_replica_gradients

        synchronize_tp_replica_gradients([self._root], self._mesh)

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    @torch.no_grad()
    def _fill(self, module: Any, weight_map: WeightMap) -> None:
        """Automodel's own loader reads no quantised files here, and leaves weights random whose names it misses."""
        source = load_in_shards(weight_map, self._device, self._offload_policy())
        self._model_class.initialize_new_weights(source, weight_map.added)
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            values = full_tensor(attrgetter(name)(source), self._device)
            if isinstance(tensor, DTensor):
                values = distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
            local(tensor).copy_(local(values))
        del source
        gc.collect()

    def _build(self, weight_map: WeightMap) -> Any:
        from nemo_automodel import NeMoAutoModelForCausalLM, NeMoAutoModelForSequenceClassification
        from nemo_automodel.components.distributed.config import DistributedSetup, FSDP2Config
        from nemo_automodel.components.distributed.mesh import ParallelismSizes

        policy = self._config
        config = weight_map.stored.model
        is_scalar = self._model_class is ScalarLM
        auto_class = NeMoAutoModelForSequenceClassification if is_scalar else NeMoAutoModelForCausalLM
        strategy = FSDP2Config(
            sequence_parallel=policy.sequence_parallel,
            tp_plan=_scalar_plan(weight_map.blank, policy.sequence_parallel) if is_scalar else None,
            mp_policy=MixedPrecisionPolicy(
                compute_dtype(config, self._device), torch.float32, cast_forward_inputs=False
            ),
            offload_policy=CPUOffloadPolicy(pin_memory=self._device.type == "cuda") if policy.cpu_offload else None,
        )
        replicas = dist.get_world_size() // policy.tensor_parallel // policy.shard_size if policy.shard_size else None
        setup = DistributedSetup.build(
            strategy, ParallelismSizes(dp_replicate_size=replicas, tp_size=policy.tensor_parallel)
        )
        self._mesh = setup.mesh_context.device_mesh
        options = {
            "force_hf": True,
            "use_liger_kernel": False,
            "use_sdpa_patching": False,
            "attn_implementation": "eager",
        }
        options |= {"trust_remote_code": config.trust_remote_code, **policy.backend_options}
        options.pop("backend", None)  # which chooses the kernels of Automodel's own decoders
        try:
            with pretrained.loading("model.name", config.name):
                return auto_class.from_config(
                    self._model_class.auto_class_and_config(config)[1],
                    distributed_setup=setup,
                    torch_dtype=torch.float32,
                    **options,
                )
        except TypeError as error:
            raise UserError(
                f"Automodel did not load the model: {first_line(error)}. Check policy.backend_args."
            ) from None


def _scalar_plan(blank: Any, sequence_parallel: bool) -> dict[str, Any] | None:
    """Returns Automodel's plan for the family's language model without its head, or None if it has none.

    Its plans go by class, and a classifier would get transformers' plan, which has no sequence parallelism.
    """
    from nemo_automodel.components.distributed.optimized_tp_plans import PARALLELIZE_FUNCTIONS

    classifier = type(blank)
    name = f"{classifier.__module__}.{classifier.__name__.removesuffix(SAVED_AS)}ForCausalLM"
    is_multimodal = blank.config.get_text_config() is not blank.config  # and then its layers have other names
    if is_multimodal or name not in PARALLELIZE_FUNCTIONS:
        return None
    plan = PARALLELIZE_FUNCTIONS[name](blank, sequence_parallel)
    return {layer: style for layer, style in plan.items() if layer != "lm_head"}


def _sum_head_norms(module: Any) -> None:
    """A norm of the heads sees only its rank's. Automodel's default plan, as for Qwen3-MoE, averages its gradients."""
    from nemo_automodel.components.distributed.tp_replicas import mark_tp_replica_gradient_reduction

    def is_split(part: Any) -> bool:
        return any(
            isinstance(each, DTensor) and "tp" in (each.device_mesh.mesh_dim_names or ()) for each in part.parameters()
        )

    for attention in module.modules():
        if hasattr(attention, "q_proj") and is_split(attention.q_proj):
            for name, part in attention.named_children():
                if name in ("q_norm", "k_norm") and not is_split(part):
                    mark_tp_replica_gradient_reduction(part, "sum")


def _dispatch(plain: Callable[..., Any], *args: Any, run: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    """FSDP gathers the model's and the head's weights around their own forward passes, so rlx's go through those."""
    return run() if run else plain(*args, **kwargs)


class AutomodelPolicy(FsdpPolicy):
    """This is one rank of `policy=automodel`, which trains as `FsdpPolicy` does on a model that Automodel built."""

    _config: AutomodelConfig

    def _load_sharded(self) -> tuple[Sharding, Model]:
        prepare_library("automodel", self._device)
        blank = self._weight_map.blank
        family, has_experts = blank.config.get_text_config().model_type, has_expert_layers(blank)
        reason = self._config.no_decoder_reason(family) or no_place_reason(blank)
        sharding: Sharding
        if reason is None:
            try:
                sharding = DecoderSharding(self._config, self._device, self._model_class)
                return sharding, sharding.load(self._weight_map, self._adapt)
            except (DecoderMismatchError, NoForestError) as error:
                reason = str(error)
        if has_experts and self._config.expert_parallel > 1:
            raise UserError(self._config.expert_parallel_refusal(family, reason))
        if (has_experts or family in AUTOMODEL_DECODERS) and dist.get_rank() == 0:
            log.warning("%s runs as transformers' class, and not as Automodel's own decoder: %s.", family, reason)
        sharding = AutomodelSharding(self._config, self._device, self._model_class)
        gc.collect()  # a decoder that failed its check still holds its weights
        return sharding, sharding.load(self._weight_map, self._adapt)

    async def step(self, lr: float) -> float:
        if isinstance(self._sharding, AutomodelSharding):
            await compute(self._sharding.all_reduce_gradients)
        return await super().step(lr)
