"""This module says why a run cannot fit its GPUs however it shrinks its batches, and which keys would help."""

from rlx.config.layout import Layout
from rlx.config.memory.choices import GIB, PROCESS_BYTES
from rlx.config.memory.estimate import RunMemory
from rlx.config.memory.sync import ON_SEPARATE_ENGINE
from rlx.config.policies import MegatronConfig
from rlx.config.schema import Config, flatten
from rlx.records import required

_ROUGH_MARGIN = 1.25  # a guess from a model's name refuses a run only if it is over by more than this factor
# The options of vLLM, SGLang and TensorRT-LLM that set their share of the GPU, and those that make them need less.
_SHARE_OPTIONS = {"gpu_memory_utilization", "mem_fraction_static", "kv_cache_config.free_gpu_memory_fraction"}
_SHRINKING_OPTIONS = {"quantization", "cpu_offload_gb", "kv_cache_dtype", "kv_cache_config.dtype"}


def training_problem(config: Config, layout: Layout, memory: RunMemory) -> str | None:
    if not memory.models:
        return None
    tokens, recompute = _certain_tokens(config), config.policy.activation_checkpointing is not False
    least, working = (memory.working(count, recompute) for count in (1, tokens))
    room = memory.total - memory.overhead  # if this leaves too little for a running engine, that is its problem
    if memory.state + working <= room * (_ROUGH_MARGIN if memory.is_rough else 1):
        return None
    remedies = _for_less_state(config, layout, memory) if memory.state > working / 10 else []
    if memory.state + least <= room:
        remedies = _for_shorter_passes(config) + remedies
    return (
        f"Training does not fit: a GPU needs {gib(memory.state + working)} ({memory.state / GIB:.1f} for weights, "
        f"gradients and optimizer, and {working / GIB:.1f} for a pass over {tokens:,} tokens), and "
        f"{_has(config, room)}. What would help: {'; '.join(remedies or ['a larger policy.tensor_parallel'])}."
        f"{_if_guessed(config, memory)}"
    )


def peak_problem(config: Config, layout: Layout, memory: RunMemory) -> str | None:
    """Say why the whole tensors that a rank holds outside a step do not fit."""
    room = memory.total - memory.overhead
    for activity, peak in memory.peaks.items():
        if peak <= room * (_ROUGH_MARGIN if memory.is_rough else 1):
            continue
        if activity == "a weight sync" and layout.colocated and shrinks_engine(config, memory):
            continue  # the peak counts more for the engine's weights than they take
        remedies = _for_less_state(config, layout, memory)
        if activity == "a weight sync" and layout.colocated:
            remedies[:0] = ["a larger generation.tensor_parallel", "GPUs of the engines' own (cluster.colocate=false)"]
        elif activity != "a weight sync" and not isinstance(config.policy, MegatronConfig):
            megatron = "policy=megatron, which loads and exports in parts"
            remedies = [megatron] if activity == "loading" else [megatron, *remedies]
        if activity == "a weight sync" and config.cluster.sync_bucket_mb:
            remedies.insert(0, "a lower cluster.sync_bucket_mb")
        whole = "layers in float32, under any parallelism" if activity == "loading" else "tensors"
        return (
            f"The model does not fit during {activity}, which gathers whole {whole}: a GPU needs {gib(peak)}, and "
            f"{_has(config, room)}. What would help: {'; '.join(remedies)}.{_if_guessed(config, memory)}"
        )
    return _bucket_problem(config, layout, memory)


def _bucket_problem(config: Config, layout: Layout, memory: RunMemory) -> str | None:
    """Say why what a sync brings does not fit beside an external engine's weights and cache."""
    if not memory.sync_bucket or layout.colocated or not config.generation.package or sets_engine_share(config):
        return None
    outside_share = (1 - memory.engine_share) * memory.total
    # On a small GPU, the generous allowance for the process would leave no room for any bucket.
    room = outside_share - min(PROCESS_BYTES, outside_share / 2)
    buckets = ON_SEPARATE_ENGINE * memory.sync_bucket
    tensor = required(memory.engine).dtype_bytes * memory.model.shape.largest_stored_tensor
    if tensor > room * (_ROUGH_MARGIN if memory.is_rough else 1):
        name = config.generation.name
        return (
            f"The weight sync's largest tensor does not fit beside an engine: a GPU needs {gib(tensor)} for it, and "
            f"{_has(config, room)}. Give the engine less than {memory.engine_share:.0%} of each GPU, by its own "
            f"option in generation.engine_args.{name}.{_if_guessed(config, memory)}"
        )
    if buckets > room:
        return (
            f"The weight sync's buckets do not fit beside an engine: a GPU needs {gib(buckets)} for them, and "
            f"{_has(config, room)}. Set cluster.sync_bucket_mb to at most {int(room / ON_SEPARATE_ENGINE / 2**20)}."
        )
    return None


def _for_less_state(config: Config, layout: Layout, memory: RunMemory) -> list[str]:
    policy = config.policy
    remedies = []
    if policy.shard_size and policy.shard_size * policy.tensor_parallel < len(layout.ranks):
        remedies.append("a larger policy.shard_size")
    else:
        remedies.append("more training GPUs (cluster.nodes, cluster.gpus_per_node, policy.workers)")
    if isinstance(policy, MegatronConfig):
        experts = " or expert_parallel" if memory.model.shape.expert_parameters else ""
        remedies.append(f"a larger policy.tensor_parallel or pipeline_parallel{experts}")
    else:
        remedies.append("policy.cpu_offload=true")
    if policy.has_lora and config.algorithm.trains and not config.model.lora.rank:
        remedies.append("model.lora.rank=16")
    if getattr(config.algorithm, "kl_coef", 0):
        remedies.append("algorithm.kl_coef=0, which loads no reference")
    return remedies


def _for_shorter_passes(config: Config) -> list[str]:
    remedies = ["policy.activation_checkpointing=true"] if config.policy.activation_checkpointing is False else []
    return [*remedies, f"a lower {_length_key(config)}", "a larger policy.context_parallel"]


def engine_problem(config: Config, memory: RunMemory) -> str | None:
    if not (engine := memory.engine):
        return None
    generation = config.generation
    tokens = config.model.max_seq_len or generation.max_new_tokens
    trains_meanwhile = memory.running_engine > 0
    room = memory.engine_share * memory.total
    if not generation.package or sets_engine_share(config):  # then rlx's share does not bind it
        room = memory.total - PROCESS_BYTES - (memory.state if trains_meanwhile else 0)
    if engine.weights + engine.cache(tokens) <= room * (_ROUGH_MARGIN if memory.is_rough else 1):
        return None
    remedies = ["a larger generation.tensor_parallel" + ("" if generation.package else ", with generation=vllm")]
    if engine.weights < room:
        remedies.append(f"a lower {_length_key(config)}")
    if config.model.dtype == "float32":
        remedies.append("model.dtype=bfloat16")
    if trains_meanwhile:
        remedies.append("GPUs of its own (cluster.colocate=false), or algorithm.max_staleness=0")
    return (
        f"Sampling does not fit: a GPU needs {gib(engine.weights + engine.cache(tokens))} "
        f"({engine.weights / GIB:.1f} for weights, and {engine.cache(tokens) / GIB:.1f} for the cache of one sequence "
        f"of {tokens:,} tokens), and {_has(config, room)}. What would help: {'; '.join(remedies)}."
        f"{_if_guessed(config, memory)}"
    )


def sets_engine_share(config: Config) -> bool:
    return bool(_engine_options(config) & _SHARE_OPTIONS)


def shrinks_engine(config: Config, memory: RunMemory) -> bool:
    """Return whether the engine's weights or cache are smaller than the estimate takes them to be."""
    return memory.model.is_quantized or bool(_engine_options(config) & _SHRINKING_OPTIONS)


def _if_guessed(config: Config, memory: RunMemory) -> str:
    command = f"hf download {config.model.name} config.json"
    return f" The model's size is guessed from its name; `{command}` gives the real one." if memory.is_rough else ""


def _certain_tokens(config: Config) -> int:
    """Return the longest sample that the config itself asks for."""
    return config.model.max_seq_len or (config.generation.max_new_tokens if config.algorithm.samples else 1)


def _length_key(config: Config) -> str:
    return "model.max_seq_len" if config.model.max_seq_len else "generation.max_new_tokens"


def _engine_options(config: Config) -> set[str]:
    options = config.generation.engine_options
    return {name for name, value in flatten(options).items() if value} if isinstance(options, dict) else set()


def _has(config: Config, room: float) -> str:
    stated = config.cluster.gpu_memory_gb
    source = f"cluster.gpu_memory_gb={stated:g}" if stated else "the assumed size"
    return f"{source} leaves it {gib(max(room, 0))}"


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
