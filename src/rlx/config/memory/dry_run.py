"""The estimate as a user meets it: its lines in the plan, and the refusal of a run that cannot fit."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rlx.config.layout import Layout, plan_layout
from rlx.config.memory.choices import GIB, PROCESS_BYTES
from rlx.config.memory.estimate import RunMemory, estimate
from rlx.config.policies import MegatronConfig
from rlx.config.schema import Config, flatten
from rlx.errors import UserError

_USUAL_GPU_GB = 80
_VISIBLE = 0.99  # of a GPU's nominal GiB; torch finds 79.2 GiB on an 80 GB H100
_ROUGH_MARGIN = 1.25  # a guess from a model's name refuses a run only if it is over by more than this factor
_MOST_GPUS_PER_NODE = 16
# The options by which a user sets an engine's share of the GPU, and those that make its weights or cache smaller.
_SHARE_OPTIONS = {"gpu_memory_utilization", "mem_fraction_static", "kv_cache_config.free_gpu_memory_fraction"}
_SHRINKING_OPTIONS = {"quantization", "cpu_offload_gb", "kv_cache_dtype", "kv_cache_config.dtype"}


@dataclass
class MemoryReport:
    lines: list[str] = field(default_factory=list)  # for the plan
    problems: list[str] = field(default_factory=list)  # why the run is refused
    unchecked: list[str] = field(default_factory=list)


def memory_report(config: Config) -> MemoryReport:
    """Refuses only what is over `cluster.gpu_memory_gb` even after the run has done all that it can to fit."""
    cluster, report = config.cluster, MemoryReport()
    if cluster.gpus_per_node == 0:
        return report
    unset = [f"cluster.{name}" for name in ("gpu_memory_gb", "gpus_per_node") if getattr(cluster, name) is None]
    if unset:
        report.unchecked.append(f"whether the run fits its GPUs: set {' and '.join(unset)}")
    if len(unset) == 2 or not (layout := _layout(config)):
        return report
    if not (memory := estimate(config, layout, (cluster.gpu_memory_gb or _USUAL_GPU_GB) * GIB * _VISIBLE)):
        unknown = f"memory: {config.model.name} has no config.json here, and its name tells no size"
        return MemoryReport(unchecked=[unknown])

    report.lines = [*_heading(config, layout, memory), *_training_lines(memory), *_engine_lines(config, memory)]
    report.unchecked += [f"the memory of {name}, whose size is unknown here" for name in memory.left_out]
    if memory.host:
        report.lines.append(f"host      {_gib(memory.host)} on a node, for {_host_uses(config, memory)}")
    training, sampling = _training_problem(config, layout, memory), _engine_problem(config, memory)
    if memory.engine and (memory.model.is_quantized or _engine_options(config) & _SHRINKING_OPTIONS):
        report.unchecked.append("the engine's memory, which quantisation or offloading makes less than the estimate")
        sampling = None
    # More GPUs than were assumed would help training. They would not help an engine, whose devices are set.
    for problem, is_certain in ((training, not unset), (sampling, cluster.gpu_memory_gb is not None)):
        if problem:
            (report.problems if is_certain else report.lines).append(problem)
    return report


def _layout(config: Config) -> Layout | None:
    """Where the number of GPUs is not stated, on the fewest that will do. None if the layout's own check fails."""
    stated = config.cluster.gpus_per_node
    for gpus in [stated] if stated else range(1, _MOST_GPUS_PER_NODE + 1):
        try:
            return plan_layout(config, gpus)
        except UserError:
            continue
    return None


def _heading(config: Config, layout: Layout, memory: RunMemory) -> Iterator[str]:
    source = "a rough guess without its config.json" if memory.model.is_rough else "by its config.json"
    gpus = f"GPUs of {_gib(memory.total)}" + (" (assumed)" if config.cluster.gpu_memory_gb is None else "")
    samples = f"samples of up to {memory.longest:,} tokens" + ("" if config.model.max_seq_len else " (assumed)")
    yield f"{memory.model.shape.parameters / 1e9:.3g}B parameters, {source}; {gpus}; {samples}"
    if config.cluster.gpus_per_node is None:
        yield f"assuming  {layout}"


def _training_lines(memory: RunMemory) -> Iterator[str]:
    if not (batch := memory.micro_batch):
        return
    first, on_device = memory.models[0], memory.state > 0
    parts = {
        "weights": first.weights if on_device else 0,
        "gradients": first.gradients if on_device else 0,
        "optimizer": first.optimizer if on_device else 0,
        "other models": memory.state - first.state,
        "activations": memory.working(max(batch.tokens, memory.longest), batch.recompute),
        "engine and overhead" if memory.overhead > 2 * PROCESS_BYTES else "overhead": memory.overhead,
    }
    terms = " + ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
    yield f"training  {_gib(sum(parts.values()))} a GPU = {terms}"
    recomputed = ", with recomputation" if batch.recompute else ""
    yield f"          micro-batches of {batch.tokens:,} tokens{recomputed}; at most {batch.limit:,} fit"


def _engine_lines(config: Config, memory: RunMemory) -> Iterator[str]:
    if not (engine := memory.engine):
        return
    each = engine.cache(memory.longest)
    yield f"sampling  weights {_gib(engine.weights)} a GPU, and {each / GIB:.2f} GiB of cache for each longest sample"
    if each and not _engine_options(config) & (_SHARE_OPTIONS | _SHRINKING_OPTIONS):
        samples = max(int((memory.engine_share * memory.total - engine.weights) // each), 0)
        yield f"          {memory.engine_share:.0%} of the GPU holds {samples:,} of those at once"
    if memory.offloads:
        yield "          the training ranks move to host memory meanwhile"


def _host_uses(config: Config, memory: RunMemory) -> str:
    uses = {
        "offloading": memory.offloads or config.policy.cpu_offload,
        "checkpoints": any(model.host_checkpoint for model in memory.models),
        "the final export": config.algorithm.trains,
    }
    return ", ".join(name for name, is_used in uses.items() if is_used)


def _training_problem(config: Config, layout: Layout, memory: RunMemory) -> str | None:
    if not memory.models:
        return None
    tokens, recompute = _certain_tokens(config), config.policy.activation_checkpointing is not False
    least, working = (memory.working(count, recompute) for count in (1, tokens))
    # An engine that samples meanwhile has a problem of its own if this leaves it too little.
    room = memory.total - min(memory.overhead, 2 * PROCESS_BYTES)
    if memory.state + working <= room * (_ROUGH_MARGIN if memory.is_rough else 1):
        return None
    remedies = _for_less_state(config, layout, memory) if memory.state > working / 10 else []
    if memory.state + least <= room:
        remedies = _for_shorter_passes(config) + remedies
    return (
        f"Training does not fit: a GPU needs {_gib(memory.state + working)} ({memory.state / GIB:.1f} for weights, "
        f"gradients and optimizer, and {working / GIB:.1f} for a pass over {tokens:,} tokens), and "
        f"{_has(config, room)}. What would help: {'; '.join(remedies or ['a larger policy.tensor_parallel'])}."
    )


def _for_less_state(config: Config, layout: Layout, memory: RunMemory) -> list[str]:
    policy, remedies = config.policy, []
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


def _engine_problem(config: Config, memory: RunMemory) -> str | None:
    if not (engine := memory.engine):
        return None
    generation, tokens = config.generation, _certain_tokens(config)
    trains_meanwhile = memory.overhead > 2 * PROCESS_BYTES
    room = memory.engine_share * memory.total
    if not generation.package or _engine_options(config) & _SHARE_OPTIONS:  # then rlx's share does not bind it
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
        f"Sampling does not fit: a GPU needs {_gib(engine.weights + engine.cache(tokens))} "
        f"({engine.weights / GIB:.1f} for weights, and {engine.cache(tokens) / GIB:.1f} for the cache of one sequence "
        f"of {tokens:,} tokens), and {_has(config, room)}. What would help: {'; '.join(remedies)}."
    )


def _certain_tokens(config: Config) -> int:
    """The longest sample that the config itself asks for."""
    return config.model.max_seq_len or (config.generation.max_new_tokens if config.algorithm.samples else 1)


def _length_key(config: Config) -> str:
    return "model.max_seq_len" if config.model.max_seq_len else "generation.max_new_tokens"


def _engine_options(config: Config) -> set[str]:
    options = config.generation.own_engine_args
    return {name for name, value in flatten(options).items() if value} if isinstance(options, dict) else set()


def _has(config: Config, room: float) -> str:
    return f"cluster.gpu_memory_gb={config.cluster.gpu_memory_gb or _USUAL_GPU_GB:g} leaves it {_gib(max(room, 0))}"


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
