"""What rlx passes to TensorRT-LLM. `check` holds all of it against the installed package."""

import math
from typing import Any

import torch
from safetensors import safe_open

from rlx.errors import UserError
from rlx.generation import gpu_memory
from rlx.generation.external import ExternalEngine
from rlx.models import download
from rlx.records import Sampling

EXTENSION = "rlx.generation.trtllm.extension.Extension"
CACHE_TAG, WEIGHTS_TAG = "kv_cache", "model_weights"


def llm_arguments(engine: ExternalEngine) -> dict[str, Any]:
    """Return the arguments of AsyncLLM. The user's own options come last, and win."""
    from tensorrt_llm.llmapi.llm_args import CudaGraphConfig, ExecutorMemoryType, KvCacheConfig, SleepConfig

    config, model, options = engine.config, engine.model, engine.config.engine_options
    arguments = {
        "model": model.name,
        "tokenizer": model.tokenizer,
        "dtype": engine.dtype,
        # It builds the model in the dtype of config.json, whatever the argument above says.
        "model_kwargs": model.config_overrides | {"dtype": engine.dtype},
        "trust_remote_code": model.trust_remote_code,
        "max_seq_len": engine.max_seq_len,
        "max_input_len": engine.max_seq_len,  # the default refuses prompts above 1024 tokens
        "enable_chunked_prefill": True,  # and without this, those above max_num_tokens
        "max_batch_size": engine.capacity,
        # Without padding, only three batch sizes above 31 have a graph.
        "cuda_graph_config": CudaGraphConfig(enable_padding=True, max_batch_size=engine.capacity),
        "tensor_parallel_size": config.tensor_parallel,
        "ray_worker_extension_cls": EXTENSION,
    }
    if config.expert_parallel:
        arguments |= {"moe_expert_parallel_size": config.tensor_parallel, "moe_tensor_parallel_size": 1}
    cache = dict(options.get("kv_cache_config") or {})
    if engine.device == "cuda" and "free_gpu_memory_fraction" not in cache:
        # Its fraction is for the cache alone, and is of the memory that is free once the weights are loaded.
        weight_bytes = _checkpoint_elements(engine) * getattr(torch, engine.dtype).itemsize // config.tensor_parallel
        cache["free_gpu_memory_fraction"] = gpu_memory.fraction_of_free(engine.sharing.memory_share, weight_bytes)
    if engine.sharing.sleeps:
        # New weights follow every sleep, so the old ones need no copy on the host. Any padding in them must be zero.
        modes = {ExecutorMemoryType(WEIGHTS_TAG): "MEMSET", ExecutorMemoryType(CACHE_TAG): "NONE"}
        arguments["sleep_config"] = SleepConfig(restore_modes=modes)
        cache.setdefault("use_kv_cache_manager_v2", False)  # under which some versions refuse to sleep
    return arguments | options | {"kv_cache_config": KvCacheConfig(**cache)}


def sampling_parameters(sampling: Sampling, seed: int) -> Any:
    """Every field is set, since unset ones mean greedy decoding or come from the checkpoint."""
    from tensorrt_llm import SamplingParams

    return SamplingParams(
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k or 0,
        min_p=0.0,
        repetition_penalty=1.0,
        seed=seed,
        stop=list(sampling.stop) or None,
        stop_token_ids=list(sampling.stop_token_ids) or None,
        include_stop_str_in_output=True,  # or the stop token is cut from the ids too
        detokenize=False,
        logprobs=0,
        logprobs_mode="processed" if sampling.temperature else "raw",  # raw ignores the temperature
        logprobs_simple_format=True,
    )


def memory_tags() -> list[str]:
    """Return all the kinds of memory that an engine can release."""
    from tensorrt_llm.llmapi.llm_args import ExecutorMemoryType

    return [kind.value for kind in ExecutorMemoryType if not kind.value.startswith("_")]


def _checkpoint_elements(engine: ExternalEngine) -> int:
    paths = list(download.weights_folder(engine.model).glob("model*.safetensors"))
    if not paths:
        raise UserError(
            f"model.name={engine.model.name} has no safetensors files, from which rlx sizes TensorRT-LLM's cache. "
            "Convert it, or set generation.engine_args.trtllm.kv_cache_config.free_gpu_memory_fraction."
        )
    files: list[Any] = [safe_open(path, "pt") for path in paths]
    return sum(math.prod(file.get_slice(name).get_shape()) for file in files for name in file.keys())  # noqa: SIM118
