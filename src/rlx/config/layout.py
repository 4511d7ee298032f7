"""This module places training ranks and engine replicas on devices, from the config and the GPU count alone."""

import itertools
import math
from dataclasses import dataclass, replace

from rlx.config.engines import GenerationConfig
from rlx.config.policies import PolicyConfig
from rlx.config.schema import Config
from rlx.errors import UserError


@dataclass(frozen=True)
class Device:
    """A device is one GPU of a node, or that node's CPU."""

    node: int
    gpu: int | None  # its index among the run's GPUs on that node; None is the node's CPU


@dataclass(frozen=True)
class Layout:
    """A layout is the placement of a run: the device of each training rank and of each engine's workers."""

    ranks: list[Device]
    replicas: list[list[Device]]  # for each engine, its workers, node by node
    colocated: bool

    @property
    def workers(self) -> list[Device]:
        return [device for replica in self.replicas for device in replica]

    @property
    def device(self) -> str:
        return "cpu" if [*self.ranks, *self.workers][0].gpu is None else "cuda"

    @property
    def nodes_per_engine(self) -> int:
        return len(self.engine_parts(0)) if self.replicas else 1

    def engine_parts(self, index: int) -> list[list[Device]]:
        """Return the workers that this engine has on each of its nodes."""
        return [list(part) for _, part in itertools.groupby(self.replicas[index], lambda device: device.node)]

    def __str__(self) -> str:
        def describe(count: int, noun: str, devices: list[Device]) -> str:
            first, last = devices[0].node, devices[-1].node
            nodes = f"node {first}" if first == last else f"nodes {first}-{last}"
            plural = "s" if count > 1 else ""
            spans = noun == "engine" and count > 1 and self.nodes_per_engine > 1
            each = f" of {self.nodes_per_engine} nodes each" if spans else ""
            return f"{count} {noun}{plural}{each} on {nodes}"

        kinds = [(len(self.ranks), "training rank", self.ranks), (len(self.replicas), "engine", self.workers)]
        parts = [describe(count, noun, devices) for count, noun, devices in kinds if count]
        if self.device == "cpu":
            hardware = "CPUs"
        elif len(parts) == 1:
            hardware = "GPUs"
        else:
            hardware = "the same GPUs" if self.colocated else "separate GPUs"
        return f"{' and '.join(parts)}, on {hardware}"


def plan_layout(config: Config, gpus_per_node: int) -> Layout:
    """Place the ranks and the engines. Raise UserError if what the config asks for cannot fit."""
    colocated = config.cluster.colocate
    has_both = config.needs_ranks and config.needs_engines
    if colocated is None or not has_both:
        stands_apart = config.algorithm.staleness or _sends_deltas(config)
        colocated = not stands_apart or config.cluster.nodes * gpus_per_node == 1
    if not config.needs_engines:
        config = replace(config, generation=GenerationConfig())
    if not config.needs_ranks:
        config = replace(config, policy=PolicyConfig())
    layout = _on_gpus(config, gpus_per_node, colocated) if gpus_per_node else _on_cpus(config, colocated)
    if not has_both:  # the one kind has all the devices to itself
        layout = Layout(layout.ranks, [], False) if config.needs_ranks else Layout([], layout.replicas, False)
    _check_deltas(config, layout)
    check_ranks(config, len(layout.ranks))
    if layout.nodes_per_engine > 1:
        _check_multi_node_options(config.generation)
    return layout


def _sends_deltas(config: Config) -> bool:
    return config.cluster.weight_sync == "delta" and config.algorithm.trains and config.needs_engines


def check_colocated_deltas(config: Config, colocated: bool | None) -> None:
    if _sends_deltas(config) and colocated and not config.algorithm.staleness:
        raise UserError(
            "cluster.weight_sync=delta would send all weights at every step, since engines that take turns with the "
            "policy on its devices drop theirs. Set it to auto, or give them devices of their own (cluster.colocate)."
        )


def _check_deltas(config: Config, layout: Layout) -> None:
    check_colocated_deltas(config, layout.colocated)
    if _sends_deltas(config) and any(workers[0].node != workers[-1].node for workers in layout.replicas):
        raise UserError(
            "cluster.weight_sync=delta keeps an engine's baseline in the memory of one node, and generation."
            f"tensor_parallel={config.generation.tensor_parallel} spans several. Lower that, or set the sync to auto."
        )


def check_ranks(config: Config, ranks: int) -> None:
    policy = config.policy
    for splits in (("tensor", "context", "pipeline"), ("tensor", "expert", "pipeline")):
        sizes = {f"{split}_parallel": size for split in splits if (size := getattr(policy, f"{split}_parallel")) > 1}
        if ranks % math.prod(sizes.values()):
            product = " x ".join(f"policy.{name}={size}" for name, size in sizes.items())
            raise UserError(f"{product} does not divide the {ranks} training ranks. Change that, or policy.workers.")
    if policy.shard_size and (across := ranks // policy.tensor_parallel) % policy.shard_size:
        raise UserError(
            f"policy.shard_size={policy.shard_size} does not divide {across}, which is the {ranks} training ranks "
            "over policy.tensor_parallel. Change it, or policy.workers."
        )


def _check_multi_node_options(generation: GenerationConfig) -> None:
    for option in generation.multi_node_options:
        if isinstance(generation.engine_options, dict) and option in generation.engine_options:
            raise UserError(
                f"generation.engine_args.{generation.name}.{option} is rlx's to set for an engine that spans nodes. "
                "Remove it."
            )


def _check_span(generation: GenerationConfig, per_node: int) -> None:
    """Refuse an engine that neither divides a node's GPUs nor takes whole nodes."""
    span = generation.tensor_parallel
    if span > per_node and not generation.spans_nodes:
        raise UserError(
            f"generation.tensor_parallel={span} is more than a node's {per_node} GPUs, and generation="
            f"{generation.name} cannot span nodes. Lower it, or choose generation=vllm or sglang."
        )
    if span > per_node and span % per_node:
        raise UserError(
            f"generation.tensor_parallel={span} is more than a node's {per_node} GPUs, and an engine that spans nodes "
            f"takes whole ones. Choose a multiple of {per_node}."
        )
    if span < per_node and per_node % span:
        raise UserError(
            f"generation.tensor_parallel={span} does not divide a node's {per_node} GPUs. Choose a size that does."
        )


def _on_gpus(config: Config, per_node: int, colocated: bool) -> Layout:
    nodes, ranks, replicas = config.cluster.nodes, config.policy.workers, config.generation.replicas
    gpus = [Device(node, gpu) for node in range(nodes) for gpu in range(per_node)]
    span = config.generation.tensor_parallel  # the GPUs of one engine
    _check_span(config.generation, per_node)
    if colocated:
        ranks = ranks or len(gpus)
        replicas = replicas or max(ranks // span, 1)
    else:
        half = nodes // 2 * per_node or per_node // 2  # whole nodes, where there are several
        replicas = replicas or max((len(gpus) - ranks if ranks else half) // span, 1)
        ranks = ranks or max(len(gpus) - replicas * span, 1)
    needed = max(ranks, replicas * span) if colocated else ranks + replicas * span
    if needed > len(gpus):
        share = "" if colocated else ", or set cluster.colocate=true to share them"
        size = f" at generation.tensor_parallel={span}" if span > 1 else ""
        raise UserError(
            f"policy.workers={ranks} and generation.replicas={replicas} need {needed} GPUs{size}, and cluster.nodes="
            f"{nodes} with {per_node} each has {len(gpus)}. Lower them, or add GPUs{share}."
        )
    first = 0 if colocated else len(gpus) - replicas * span
    return Layout(gpus[:ranks], [gpus[first + index * span :][:span] for index in range(replicas)], colocated)


def _on_cpus(config: Config, colocated: bool) -> Layout:
    """A node's processes share its CPU, so they are spread evenly over the nodes of their kind.

    An engine spans nodes if `generation.replicas` leaves one for each of its workers. vLLM takes a node without
    GPUs to have one device, and a spanning engine of it does not start with more workers there.
    """
    training = generating = range(config.cluster.nodes)
    if not colocated and (half := config.cluster.nodes // 2):
        training, generating = training[:-half], generating[-half:]

    def spread(count: int, nodes: range) -> list[Device]:
        return [Device(nodes[index * len(nodes) // count], None) for index in range(count)]

    policy = config.policy
    unit = policy.tensor_parallel * policy.pipeline_parallel * math.lcm(policy.context_parallel, policy.expert_parallel)
    ranks = config.policy.workers or math.ceil(len(training) / unit) * unit
    engines, span = config.generation.replicas or len(generating), config.generation.tensor_parallel
    if config.generation.spans_nodes and engines * span <= len(generating):
        workers = spread(engines * span, generating)
        replicas = [workers[index * span :][:span] for index in range(engines)]
    else:
        replicas = [[device] * span for device in spread(engines, generating)]
    return Layout(spread(ranks, training), replicas, colocated)
