"""The `generation` group. Its options share one schema, so that they swap under any recipe."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rlx.config.fields import Component, key

# The engines add quantised formats with each release, so it is the others that are listed.
_NOT_QUANTIZED = ("auto", "none", "unquant", "float32", "float16", "bfloat16", "fp32", "fp16", "bf16", "half")
# The largest top-k in training. Each sampled token carries the ids that it was drawn from, at 4 bytes each.
MAX_KEPT_TOKENS = 1024


@dataclass
class GenerationConfig(Component):
    """This is the schema of `generation=torch`, whose keys the other engines share."""

    _target_: str = "rlx.generation.torch.engine.TorchEngine"

    max_new_tokens: int = key(256, "most tokens in one answer", ge=1)
    thinking_budget: int | None = key(
        None, "close an answer's reasoning after so many tokens, and let the model write the rest", ge=1
    )
    temperature: float = key(1.0, "the temperature of sampling, and of the trainer's log-probabilities", gt=0)
    top_p: float = key(
        1.0, "train on samples from the most probable tokens that hold this much probability", gt=0, le=1
    )
    top_k: int | None = key(
        None,
        f"train on samples from so many of the most probable tokens; null is all, or {MAX_KEPT_TOKENS} under top_p",
        ge=1,
    )
    stop: list[str] = key([], "strings that end an answer, besides the model's end-of-sequence tokens")
    order: str | None = key(
        None,
        "the order in which a masked model fills a block; null is left_to_right under just_grpo, else confidence",
        choices=("left_to_right", "confidence"),
    )
    block_size: int | None = key(None, "a masked model fills so many tokens before the next; null is all", ge=1)
    steps_per_block: int | None = key(None, "a masked model's passes for each block; null is one for each token", ge=1)
    max_batch_size: int = key(128, "answers decoded at once; lower it if the cache does not fit in memory", ge=1)
    max_cached_tokens: int = key(131072, "tokens of history that generation=torch keeps between turns", ge=0)
    replicas: int | None = key(None, "engines; null is as many as fill the GPUs that generate", ge=1)
    tensor_parallel: int = key(
        1, "devices of each engine, within a node or as whole nodes; not with generation=torch", ge=1
    )
    expert_parallel: bool = key(
        False, "an engine's devices each hold whole experts, instead of a slice of every expert"
    )
    python: str | None = key(None, "the interpreter of the engine's virtualenv; null finds it under .venvs/")
    max_logprob_error: float | None = key(
        None, "stop at the start if sampler and trainer differ by more; null suits the precision and the model", gt=0
    )
    engine_args: dict[str, Any] = key(
        {"vllm": {}, "sglang": {}, "trtllm": {}}, "under each engine's name, options that it is given untouched"
    )

    name: ClassVar[str] = "torch"  # of the option, its make target and its virtualenv
    package: ClassVar[str | None] = None  # that must be installed there
    runs_on_cpu: ClassVar[bool] = True  # if only for tests, from .venvs/NAME-cpu
    variables: ClassVar[dict[str, str]] = {}  # that it sets for itself, and that the ranks must share with it
    max_temperature: ClassVar[float] = float("inf")
    returns_kept_sets: ClassVar[bool] = True  # whether it can say which tokens top-p and top-k left
    returns_routes: ClassVar[bool] = True  # whether it can say which experts each token was sent to
    route_options: ClassVar[dict[str, str]] = {}  # what a version needs for that: an option of each MODULE:NAME
    set_by: ClassVar[dict[str, str]] = {}  # the engine's options that rlx sets, with the key that decides each
    spans_nodes: ClassVar[bool] = False  # whether one engine can have workers on several nodes
    multi_node_options: ClassVar[tuple[str, ...]] = ()  # that rlx sets for such an engine, besides those of `set_by`
    # As MODULE:NAME, the classes and tables that name the engine's options. "" is for those at the top.
    option_sources: ClassVar[dict[str, tuple[str, ...]]] = {}
    quantizing_options: ClassVar[tuple[str, ...]] = ()  # those that name a method for the weights, or the cache's type

    @property
    def engine_options(self) -> dict[str, Any]:
        return self.engine_args.get(self.name) or {}

    @property
    def truncates(self) -> bool:
        """Return whether training samples with top-p or top-k, and so has to replay the sampler's kept sets."""
        return self.top_p < 1 or self.top_k is not None

    @property
    def effective_top_k(self) -> int | None:
        """Top-p alone could keep most of the vocabulary. The sampler itself is bounded, so the replay stays exact."""
        return self.top_k or (MAX_KEPT_TOKENS if self.truncates else None)

    @property
    def is_quantized(self) -> bool:
        """Return whether `engine_args` has the engine quantise its weights or its KV cache."""
        for option in self.quantizing_options:
            value: Any = self.engine_options
            for name in option.split("."):
                value = value.get(name) if isinstance(value, dict) else None
            if value and str(value).lower() not in _NOT_QUANTIZED:
                return True
        return False


_SET_BY = {"dtype": "model.dtype", "trust_remote_code": "model.trust_remote_code"}
_NODES_SET_BY = {"nnodes": "generation.tensor_parallel", "node_rank": "generation.tensor_parallel"}


@dataclass
class VllmConfig(GenerationConfig):
    """This is the schema of `generation=vllm`."""

    _target_: str = "rlx.generation.vllm.engine.VllmEngine"

    name = package = "vllm"
    max_temperature = 2.0
    spans_nodes = True
    multi_node_options = ("master_addr", "master_port", "distributed_executor_backend")
    quantizing_options = ("quantization", "quantization_config", "kv_cache_dtype")
    option_sources: ClassVar[dict[str, tuple[str, ...]]] = {"": ("vllm.engine.arg_utils:AsyncEngineArgs",)}
    route_options: ClassVar[dict[str, str]] = {
        "vllm.engine.arg_utils:AsyncEngineArgs": "enable_return_routed_experts",
        "vllm.sampling_params:SamplingParams": "routed_experts_prompt_start",
    }
    set_by: ClassVar[dict[str, str]] = _SET_BY | {
        **_NODES_SET_BY,
        "model": "model.name",
        "tokenizer": "model.tokenizer",
        "hf_overrides": "model.config_overrides",
        "max_model_len": "model.max_seq_len",
        "max_num_seqs": "generation.max_batch_size",
        "tensor_parallel_size": "generation.tensor_parallel",
        "pipeline_parallel_size": "generation.tensor_parallel",
        "enable_expert_parallel": "generation.expert_parallel",
        "data_parallel_size": "generation.replicas",
        "return_sampling_mask": "generation.top_p or generation.top_k",
        "enable_return_routed_experts": "policy.router_replay",
    }


@dataclass
class SglangConfig(GenerationConfig):
    """This is the schema of `generation=sglang`."""

    _target_: str = "rlx.generation.sglang.engine.SglangEngine"

    name = package = "sglang"
    spans_nodes = True
    multi_node_options = ("dist_init_addr",)
    quantizing_options = ("quantization", "modelopt_quant", "torchao_config", "kv_cache_dtype")
    option_sources: ClassVar[dict[str, tuple[str, ...]]] = {
        "": ("sglang.srt.server_args:ServerArgs", "sglang.srt.server_args:RENAMED_KWARGS")
    }
    route_options: ClassVar[dict[str, str]] = {
        "sglang.srt.server_args:ServerArgs": "enable_return_routed_experts",
        "sglang.srt.managers.io_struct:GenerateReqInput": "routed_experts_start_len",
    }
    variables: ClassVar[dict[str, str]] = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    set_by: ClassVar[dict[str, str]] = _SET_BY | {
        **_NODES_SET_BY,
        "model_path": "model.name",
        "tokenizer_path": "model.tokenizer",
        "json_model_override_args": "model.config_overrides",
        "context_length": "model.max_seq_len",
        "max_running_requests": "generation.max_batch_size",
        "tp_size": "generation.tensor_parallel",
        "pp_size": "generation.tensor_parallel",
        "ep_size": "generation.expert_parallel",
        "dp_size": "generation.replicas",
        "enable_return_routed_experts": "policy.router_replay",
    }


@dataclass
class TrtllmConfig(GenerationConfig):
    """This is the schema of `generation=trtllm`."""

    _target_: str = "rlx.generation.trtllm.engine.TrtllmEngine"

    name = "trtllm"
    package = "tensorrt_llm"
    runs_on_cpu = False
    returns_kept_sets = returns_routes = False
    quantizing_options = ("kv_cache_config.dtype",)
    option_sources: ClassVar[dict[str, tuple[str, ...]]] = {
        "": ("tensorrt_llm:AsyncLLM", "tensorrt_llm.llmapi.llm_args:TorchLlmArgs"),
        "kv_cache_config": ("tensorrt_llm.llmapi.llm_args:KvCacheConfig",),
        "cuda_graph_config": ("tensorrt_llm.llmapi.llm_args:CudaGraphConfig",),
    }
    set_by: ClassVar[dict[str, str]] = _SET_BY | {
        "model": "model.name",
        "tokenizer": "model.tokenizer",
        "model_kwargs": "model.config_overrides",
        "max_seq_len": "model.max_seq_len",
        "max_input_len": "model.max_seq_len",
        "max_batch_size": "generation.max_batch_size",
        "tensor_parallel_size": "generation.tensor_parallel",
        "pipeline_parallel_size": "generation.tensor_parallel",
        "moe_expert_parallel_size": "generation.expert_parallel",
    }
