"""The `policy` group. Its options share one schema, so that they swap under any recipe."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from rlx.config import megatron
from rlx.config.experts import count_experts
from rlx.config.fields import Component, key

# What a model gives for a token: its log-probability after the tokens before it, a number (as a critic or a reward
# model does), or its log-probability under a mask (as a diffusion model does).
ModelKind = Literal["causal", "scalar", "masked"]

# The families that have a decoder of Automodel's own, with its package and its class.
AUTOMODEL_DECODERS = {
    "deepseek_v3": ("deepseek_v3", "DeepseekV3Model"),
    "glm4_moe": ("glm4_moe", "Glm4MoeModel"),
    "glm4_moe_lite": ("glm4_moe_lite", "Glm4MoeLiteModel"),
    "gpt_oss": ("gpt_oss", "GptOssModel"),
    "minimax_m2": ("minimax_m2", "MiniMaxM2Model"),
    "nemotron_h": ("nemotron_v3", "NemotronV3Model"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5MoeTextModelBackend"),
    "qwen3_5_text": ("qwen3_5", "Qwen3_5DenseTextBackbone"),
    "qwen3_moe": ("qwen3_moe", "Qwen3MoeModel"),
    "qwen3_next": ("qwen3_next", "Qwen3NextModel"),
}
# The options of Automodel's BackendConfig that a user may set, with any choices. Its other experts have other weights.
_AUTOMODEL_BACKEND = {
    "experts": ("torch", "torch_mm", "torch_mm_mxfp8"),
    "dispatcher": ("torch", "deepep", "uccl_ep"),
    "dispatcher_num_sms": (),
    "dispatcher_async_dispatch": (),
}
# What a dry run can tell of the hybrids without transformers. Any other family is checked when it loads.
# Releases of transformers after the pinned one add tensor plans for some of these, with which rlx is not tested.
WITHOUT_TENSOR_PLAN = ("nemotron_h", "lfm2", "lfm2_moe", "bamba", "falcon_h1", "granitemoehybrid", "jamba", "mamba2")
WITHOUT_CLASSIFIER = ("nemotron_h", "qwen3_5_moe_text", "lfm2", "lfm2_moe", "bamba", "falcon_h1", "granitemoehybrid")
_MIXER_HEADS = ("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")


@dataclass
class PolicyConfig(Component):
    """This is the schema of `policy=fsdp`, whose keys the other training backends share."""

    _target_: str = "rlx.policy.fsdp.FsdpPolicy"

    workers: int | None = key(None, "training ranks; null is all the GPUs that generation leaves", ge=1)
    tensor_parallel: int = key(1, "ranks that split each matrix", ge=1)
    sequence_parallel: bool = key(False, "the tensor-parallel ranks also split the activations between the matrices")
    context_parallel: int = key(1, "ranks that split the tokens of each forward pass", ge=1)
    pipeline_parallel: int = key(1, "ranks that each hold some of the layers; policy=megatron only", ge=1)
    first_stage_layers: int | None = key(None, "layers on the first stage of the pipeline; null is an even share", ge=1)
    last_stage_layers: int | None = key(None, "layers on the last stage of the pipeline; null is an even share", ge=1)
    expert_parallel: int = key(1, "ranks that each hold some of the experts", ge=1)
    shard_size: int | None = key(
        None, "shard weights over so many ranks, and copy them beyond (HSDP); null is all", ge=1
    )
    cpu_offload: bool = key(False, "keep weights, gradients and optimizer in host memory")
    micro_batch_tokens: int | None = key(
        None, "tokens in one forward pass; null suits the model and the free memory", ge=1
    )
    share_prefixes: bool = key(True, "compute a prefix once for all the samples that begin with it")
    activation_checkpointing: bool | None = key(
        None, "recompute each layer in the backward pass, to save memory; null does where it is needed"
    )
    freeze_router: bool | None = key(
        None, "do not train a mixture's routers; null is true in RL, unless model.lora.targets is set"
    )
    router_replay: bool = key(False, "the trainer sends each token to the experts that the sampler sent it to")
    router_bias_rate: float = key(0.0, "how far each optimizer step moves a router's bias towards even load", ge=0)
    router_balance_coef: float = key(0.0, "weight of a loss for uneven load on the experts within each sequence", ge=0)
    backend_args: dict[str, Any] = key({"megatron": {}, "automodel": {}}, "under each backend's name, its own options")

    name: ClassVar[str] = "fsdp"  # of the option, and of the extra that installs it
    package: ClassVar[str | None] = None
    lacks: ClassVar[tuple[str, ...]] = ("pipeline_parallel",)  # keys that must keep their defaults
    has_lora: ClassVar[bool] = True

    @property
    def ranks_per_batch(self) -> int:
        """Return the number of ranks that work on the same samples."""
        return self.tensor_parallel * self.context_parallel * self.pipeline_parallel

    @property
    def needs_process_group(self) -> bool:
        """Return whether even a lone rank needs a process group, and so a process of its own."""
        return self.cpu_offload or bool(self.package)

    @property
    def keys_that_need_routes(self) -> list[str]:
        """Return the keys in use for which the trainer must see or set the routers' choices."""
        names = ("router_replay", "router_bias_rate", "router_balance_coef")
        return [f"policy.{name}" for name in names if getattr(self, name)]

    @property
    def backend_options(self) -> dict[str, Any]:
        return self.backend_args.get(self.name) or {}

    def unused_experts_error(self, model: dict[str, Any]) -> str | None:
        """Checks the config.json of the policy itself. Any other model on its ranks may be dense."""
        if self.expert_parallel == 1 or any(value for name, value in model.items() if "experts" in name):
            return None
        return f"policy.expert_parallel={self.expert_parallel} needs a mixture of experts as the model. Set it to 1."

    def stage_sizes(self, layers: int) -> list[int] | None:
        """Return how many of a model's layers each stage of the pipeline holds, or None if they cannot be spread."""
        return megatron.stage_sizes(layers, self.pipeline_parallel, self.first_stage_layers, self.last_stage_layers)

    def layout_errors(self, model: dict[str, Any], kind: ModelKind = "causal") -> Iterator[str]:
        """Yields each reason why this backend and layout cannot run the model that has this config.json."""
        heads = model.get("num_key_value_heads") or model.get("num_attention_heads")
        if heads and heads % self.tensor_parallel:
            yield (
                f"policy.tensor_parallel={self.tensor_parallel} does not divide the model's {heads} key-value heads. "
                "Choose a size that does, or use policy.context_parallel."
            )
        family = model.get("model_type")
        if self.name == "fsdp" and self.tensor_parallel > 1 and family in WITHOUT_TENSOR_PLAN:
            yield (
                f"policy.tensor_parallel={self.tensor_parallel} cannot split {family}: rlx has no plan for it. "
                "Set it to 1; policy.workers shards any model."
            )
        mixer_heads = next(filter(None, map(model.get, _MIXER_HEADS)), 0)
        if mixer_heads % self.context_parallel:
            yield (
                f"policy.context_parallel={self.context_parallel} does not divide the {mixer_heads} heads of the "
                "model's recurrent layers. Choose a size that does."
            )
        if kind == "scalar" and family in WITHOUT_CLASSIFIER:
            yield no_classifier_error(family)
        experts = count_experts(model)
        if experts % self.expert_parallel:
            yield (
                f"policy.expert_parallel={self.expert_parallel} does not divide the model's {experts} experts. "
                "Choose a size that does."
            )


@dataclass
class AutomodelConfig(PolicyConfig):
    """This is the schema of `policy=automodel`."""

    _target_: str = "rlx.policy.automodel.AutomodelPolicy"

    name = "automodel"
    package = "nemo_automodel"
    has_lora = False

    def no_decoder_reason(self, family: str | None) -> str | None:
        """Says why a model of this family is not run by Automodel's own decoder, as far as the config tells."""
        if family not in AUTOMODEL_DECODERS:
            return f"rlx runs it only for {', '.join(AUTOMODEL_DECODERS)}"
        if self.tensor_parallel > 1:
            return "it takes no policy.tensor_parallel"
        if others := self.backend_options.keys() - {"backend"}:
            return f"policy.backend_args.automodel.{min(others)} is an option for transformers' class"
        return None

    def layout_errors(self, model: dict[str, Any], kind: ModelKind = "causal") -> Iterator[str]:
        yield from super().layout_errors(model, kind)
        family = model.get("model_type")
        reason = self.no_decoder_reason(family)
        if reason and self.expert_parallel > 1 and self.tensor_parallel == 1 and count_experts(model):
            yield self.expert_parallel_refusal(family, reason)

    def option_errors(self) -> Iterator[str]:
        section, backend = "policy.backend_args.automodel.backend", self.backend_options.get("backend") or {}
        if not isinstance(backend, dict) or any(name not in _AUTOMODEL_BACKEND for name in backend):
            yield f"{section} takes {', '.join(_AUTOMODEL_BACKEND)}. Remove the rest: rlx sets the other layers."
            return
        for name, value in backend.items():
            if (choices := _AUTOMODEL_BACKEND[name]) and value not in choices:
                yield f"{section}.{name}={value} is not one that rlx can run. Choose from: {', '.join(choices)}."
        if backend.get("dispatcher", "torch") != "torch" and self.expert_parallel == 1:
            yield f"{section}.dispatcher sends tokens between the ranks of policy.expert_parallel. Raise that."
        elif backend.get("dispatcher", "torch") != "torch" and backend.get("experts") == "torch":
            yield f"{section}.experts=torch runs only with dispatcher=torch. Remove one of them."

    @staticmethod
    def expert_parallel_refusal(family: str | None, reason: str) -> str:
        return (
            f"Under policy=automodel, policy.expert_parallel needs Automodel's own decoder, which {family} cannot "
            f"use: {reason}. Choose policy=fsdp, or set policy.expert_parallel=1."
        )


@dataclass
class MegatronConfig(PolicyConfig):
    """This is the schema of `policy=megatron`."""

    _target_: str = "rlx.policy.megatron.policy.MegatronPolicy"

    name = "megatron"
    package = "megatron.core"
    has_lora = False
    lacks = ("shard_size", "cpu_offload")

    def layout_errors(self, model: dict[str, Any], kind: ModelKind = "causal") -> Iterator[str]:
        yield from super().layout_errors(model, kind)
        yield from self._family_errors(model, kind)
        yield from self._routing_errors(model)
        is_mapped = megatron.family_of(model) in megatron.FAMILIES
        if self.expert_parallel > 1 and not count_experts(model):
            yield "Under policy=megatron, policy.expert_parallel needs experts in every model of the run. Set it to 1."
        widths = ["moe_intermediate_size", "shared_expert_intermediate_size"]
        if not model.get(widths[0]) or model.get("first_k_dense_replace") or model.get("mlp_only_layers"):
            widths.append("intermediate_size")
        sizes = [("hidden units", model.get(width)) for width in widths]
        for what, count in [("token ids", model.get("vocab_size") if is_mapped else None), *sizes]:
            if count and count % self.tensor_parallel:
                yield (
                    f"policy.tensor_parallel={self.tensor_parallel} does not divide the model's {count} {what}. "
                    "Choose a size that does."
                )
        if (heads := model.get("linear_num_key_heads")) and heads % (self.tensor_parallel * self.context_parallel):
            yield (
                f"policy.tensor_parallel={self.tensor_parallel} times policy.context_parallel={self.context_parallel} "
                f"does not divide the {heads} key heads of the model's gated delta layers. Choose sizes that do."
            )
        if (layers := model.get("num_hidden_layers")) and not self.stage_sizes(layers):
            names = ("pipeline_parallel", "first_stage_layers", "last_stage_layers")
            given = " and ".join(f"policy.{name}={getattr(self, name)}" for name in names if getattr(self, name))
            yield (
                f"The model's {layers} layers cannot be spread by {given}. Choose sizes that give each stage a layer, "
                "and each layer a stage."
            )

    def _routing_errors(self, model: dict[str, Any]) -> Iterator[str]:
        family, keys = megatron.family_of(model), " and ".join(self.keys_that_need_routes)
        if keys and family not in megatron.FAMILIES:
            yield f"{keys} cannot work with {family}, which Megatron-Bridge builds. Use policy=fsdp."
        elif self.router_bias_rate and family not in megatron.BIASED_FAMILIES:
            yield (
                f"policy.router_bias_rate moves a bias that {family} lacks. Remove it. policy.router_balance_coef "
                "evens the load on experts without a bias."
            )
        for option in megatron.routing_options(self.backend_options):
            if keys or family in megatron.BIASED_FAMILIES:
                yield (
                    f"policy.backend_args.megatron.{option} needs Megatron's own routers, and rlx's choose the experts "
                    f"for {keys or family}. Remove the option. See docs/experts.md for rlx's keys."
                )

    def _family_errors(self, model: dict[str, Any], kind: ModelKind) -> Iterator[str]:
        family, families = megatron.family_of(model), ", ".join(megatron.FAMILIES)
        if family in megatron.FAMILIES:
            for feature in megatron.unsupported_features(model):
                yield f"policy=megatron cannot load this model, which has {feature}. Use policy=fsdp."
            if kind == "scalar" and "vision_config" in model:
                yield "policy=megatron runs no critic or reward model that has a vision tower. Use policy=fsdp."
        elif kind == "scalar":
            yield (
                f"policy=megatron runs a critic or a reward model of the families {families}, and this one is "
                f"{family}. Megatron-Bridge gives it no scalar head. Use policy=fsdp, or another model."
            )
        elif not is_installed("megatron.bridge"):
            yield (
                f"policy=megatron knows {families}, and this model is {family}. Use policy=fsdp, "
                "or install megatron-bridge."
            )


def no_classifier_error(family: str) -> str:
    return (
        f"A critic or a reward model needs transformers' class for sequence classification, and {family} has none. "
        "Choose a model of another family, which for a critic (algorithm.critic) must have the policy's tokenizer."
    )


def is_installed(package: str) -> bool:
    """Tells whether a package is installed, without importing it."""
    top, _, inner = package.partition(".")
    spec = importlib.util.find_spec(top)
    return spec is not None and (
        not inner or any(Path(root, inner).is_dir() for root in spec.submodule_search_locations or ())
    )
