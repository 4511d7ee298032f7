"""This module words the estimate for the plan."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rlx.config.layout import Layout, plan_layout
from rlx.config.memory.choices import GIB
from rlx.config.memory.estimate import RunMemory, estimate
from rlx.config.memory.refusal import (
    engine_problem,
    gib,
    peak_problem,
    sets_engine_share,
    shrinks_engine,
    training_problem,
)
from rlx.config.optimizers import state_values
from rlx.config.schema import Config
from rlx.errors import UserError

_USUAL_GPU_GB = 80
_VISIBLE = 0.99  # of a GPU's nominal GiB; torch finds 79.2 GiB on an 80 GB H100
_USUAL_GPUS_PER_NODE, _MOST_GPUS_PER_NODE = 8, 16


@dataclass
class MemoryReport:
    """This is what the plan and the check say about a run's memory."""

    lines: list[str] = field(default_factory=list)  # for the plan
    problems: list[str] = field(default_factory=list)  # why the run is refused
    unchecked: list[str] = field(default_factory=list)


def memory_report(config: Config) -> MemoryReport:
    """Report the estimate.

    It refuses only what is over `cluster.gpu_memory_gb` even after the run has done all that it can to fit.
    """
    cluster = config.cluster
    report = MemoryReport()
    if cluster.gpus_per_node == 0:
        return report
    unset = [f"cluster.{name}" for name in ("gpu_memory_gb", "gpus_per_node") if getattr(cluster, name) is None]
    if unset:
        report.unchecked.append(f"whether the run fits its GPUs: set {' and '.join(unset)}")
    # A run that starts here measures its GPUs, and an estimate for assumed ones would only contradict that.
    starts_here = not config.dry_run and not cluster.submit
    if len(unset) == 2 or (starts_here and cluster.gpu_memory_gb is None) or not (layout := _layout(config)):
        return report
    if not (memory := estimate(config, layout, (cluster.gpu_memory_gb or _USUAL_GPU_GB) * GIB * _VISIBLE)):
        unknown = f"memory: {config.model.name} has no config.json here, and its name tells no size"
        return MemoryReport(unchecked=[unknown])

    report.lines = [*_heading(config, layout, memory), *_training_lines(memory), *_engine_lines(config, memory)]
    if config.algorithm.trains and not config.optim.is_plain_adamw:
        report.lines.append(
            f"assuming  {4 * state_values(config.optim)} bytes of state for each trained weight under "
            f"{config.optim._target_}, and no room for its step"
        )
    report.unchecked += [f"the memory of {name}, whose size is unknown here" for name in memory.left_out]
    if memory.host:
        report.lines.append(f"host      {gib(memory.host)} on a node, for {_host_uses(config, memory)}")
    training, sampling = training_problem(config, layout, memory), engine_problem(config, memory)
    if memory.engine and shrinks_engine(config, memory):
        report.unchecked.append("the engine's memory, which quantisation or offloading makes less than the estimate")
        sampling = None
    if not training and not sampling:
        training = peak_problem(config, layout, memory)
    # More GPUs than were assumed would help training. They would not help an engine, whose devices are set.
    for problem, is_certain in ((training, not unset), (sampling, cluster.gpu_memory_gb is not None)):
        if problem:
            (report.problems if is_certain else report.lines).append(problem)
    return report


def _layout(config: Config) -> Layout | None:
    """Place the run, on the fewest GPUs that will do if their number is not stated.

    Return None if the layout's own check fails.
    """
    stated = config.cluster.gpus_per_node
    # Smaller nodes would do too, if an engine spanned them, but that is seldom what is meant.
    fewest = min(config.generation.tensor_parallel, _USUAL_GPUS_PER_NODE) if config.needs_engines else 1
    for gpus in [stated] if stated else range(fewest, _MOST_GPUS_PER_NODE + 1):
        try:
            return plan_layout(config, gpus)
        except UserError:
            continue
    return None


def _heading(config: Config, layout: Layout, memory: RunMemory) -> Iterator[str]:
    source = "a rough guess without its config.json" if memory.model.is_rough else "by its config.json"
    gpus = f"GPUs of {gib(memory.total)}" + (" (assumed)" if config.cluster.gpu_memory_gb is None else "")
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
        "engine": memory.running_engine,
        "overhead": memory.overhead,
    }
    terms = " + ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
    yield f"training  {gib(sum(parts.values()))} a GPU = {terms}"
    recomputed = ", with recomputation" if batch.recompute else ""
    shrinks = ", so the run will go on with fewer" if 0 < batch.limit < batch.tokens else ""
    fitting = f"at most {batch.limit:,} fit{shrinks}" if batch.limit else "they may not fit, as there is no margin"
    yield f"          micro-batches of {batch.tokens:,} tokens{recomputed}; {fitting}"
    if memory.model.shape.expert_parameters:  # a dense model's layers and tensors are small beside its passes
        peaks = (f"{gib(peak + memory.overhead)} during {activity}" for activity, peak in memory.peaks.items())
        yield f"          {', '.join(peaks)}"


def _engine_lines(config: Config, memory: RunMemory) -> Iterator[str]:
    if not (engine := memory.engine):
        return
    each = engine.cache(memory.longest_episode)
    yield f"sampling  weights {gib(engine.weights)} a GPU, and {each / GIB:.2f} GiB of cache for each longest sample"
    if each and not sets_engine_share(config) and not shrinks_engine(config, memory):
        room = max(memory.engine_share * memory.total - engine.weights, 0)
        yield f"          {memory.engine_share:.0%} of the GPU holds {int(room // each):,} of those at once"
        context = config.model.max_seq_len or engine.shape.context_length or 0
        if config.generation.package and each <= room < engine.cache(context):
            yield f"          but not the model's {context:,} tokens, which an engine may demand: set model.max_seq_len"
    if memory.offloads:
        yield "          the training ranks move to host memory meanwhile"


def _host_uses(config: Config, memory: RunMemory) -> str:
    uses = {
        "offloading": memory.offloads or config.policy.cpu_offload,
        "checkpoints": any(model.host_checkpoint for model in memory.models),
        "the baselines of deltas": config.cluster.weight_sync == "delta" and memory.sync_bucket > 0,
        "the final export": config.algorithm.trains,
    }
    return ", ".join(name for name, is_used in uses.items() if is_used)
