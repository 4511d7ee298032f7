"""This module places training ranks and engine replicas on devices, from the config and the GPU count alone."""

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
    replicas: list[list[Device]]  # for each engine, its workers, which are on one node
    colocated: bool

    @property
    def workers(self) -> list[Device]:
        return [device for replica in self.replicas for device in replica]

    @property
    def device(self) -> str:
        return "cpu" if [*self.ranks, *self.workers][0].gpu is None else "cuda"

    def __str__(self) -> str:
        def describe(devices: list[Device], noun: str) -> str:
            first, last = devices[0].node, devices[-1].node
            nodes = f"node {first}" if first == last else f"nodes {first}-{last}"
            plural = "s" if len(devices) > 1 else ""
            return f"{len(devices)} {noun}{plural} on {nodes}"

        kinds = {"training rank": self.ranks, "engine": [devices[0] for devices in self.replicas]}
        parts = [describe(devices, noun) for noun, devices in kinds.items() if devices]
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
        colocated = not config.algorithm.staleness or config.cluster.nodes * gpus_per_node == 1
    if not config.needs_engines:
        config = replace(config, generation=GenerationConfig())
    if not config.needs_ranks:
        config = replace(config, policy=PolicyConfig())
    layout = _on_gpus(config, gpus_per_node, colocated) if gpus_per_node else _on_cpus(config, colocated)
    if not has_both:  # the one kind has all the devices to itself
        layout = Layout(layout.ranks, [], False) if config.needs_ranks else Layout([], layout.replicas, False)
    check_ranks(config, len(layout.ranks))
    return layout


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


def _on_gpus(config: Config, per_node: int, colocated: bool) -> Layout:
    nodes, ranks, replicas = config.cluster.nodes, config.policy.workers, config.generation.replicas
    gpus = [Device(node, gpu) for node in range(nodes) for gpu in range(per_node)]
    span = config.generation.tensor_parallel  # the GPUs of one engine
    if per_node % span:
        raise UserError(
            f"generation.tensor_parallel={span} does not divide a node's {per_node} GPUs. Choose a size that does."
        )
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
        raise UserError(
            f"policy.workers={ranks} and generation.replicas={replicas} need {needed} GPUs, and cluster.nodes={nodes} "
            f"with {per_node} each has {len(gpus)}. Lower them, or add GPUs{share}."
        )
    first = 0 if colocated else len(gpus) - replicas * span
    return Layout(gpus[:ranks], [gpus[first + index * span :][:span] for index in range(replicas)], colocated)


def _on_cpus(config: Config, colocated: bool) -> Layout:
    """A node's processes share its CPU, so they are spread evenly over the nodes of their kind."""
    training = generating = range(config.cluster.nodes)
    if not colocated and (half := config.cluster.nodes // 2):
        training, generating = training[:-half], generating[-half:]

    def spread(count: int, nodes: range) -> list[Device]:
        return [Device(nodes[index * len(nodes) // count], None) for index in range(count)]

    policy = config.policy
    unit = policy.tensor_parallel * policy.pipeline_parallel * math.lcm(policy.context_parallel, policy.expert_parallel)
    ranks = config.policy.workers or math.ceil(len(training) / unit) * unit
    replicas = spread(config.generation.replicas or len(generating), generating)
    return Layout(
        spread(ranks, training), [[device] * config.generation.tensor_parallel for device in replicas], colocated
    )
