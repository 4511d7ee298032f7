"""The `policy`, `cluster` and `logger` groups.

The options of each of the first two share one schema, so that they swap under any recipe.
"""

import re
from dataclasses import dataclass

from rlx.config.fields import Component, key


@dataclass
class PolicyConfig(Component):
    _target_: str = "rlx.policy.fsdp.FsdpPolicy"

    workers: int | None = key(None, "training ranks; null is all the GPUs that generation leaves", ge=1)
    tensor_parallel: int = key(1, "ranks that split each matrix", ge=1)
    sequence_parallel: bool = key(False, "those ranks also split the activations between the matrices")
    context_parallel: int = key(1, "ranks that split the tokens of each forward pass", ge=1)
    shard_size: int | None = key(
        None, "shard weights over so many ranks, and copy them beyond (HSDP); null is all", ge=1
    )
    cpu_offload: bool = key(False, "keep weights, gradients and optimizer in host memory")
    micro_batch_tokens: int | None = key(None, "tokens in one forward pass; null suits the model and the device", ge=1)
    share_prefixes: bool = key(True, "compute a prefix once for all the samples that begin with it")
    activation_checkpointing: bool = key(False, "recompute each layer in the backward pass, to save memory")

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks work on the same samples."""
        return self.tensor_parallel * self.context_parallel


@dataclass
class ClusterConfig(Component):
    _target_: str = "rlx.cluster.local.LocalCluster"

    nodes: int = key(1, "machines", ge=1)
    gpus_per_node: int | None = key(None, "null is all that there are; 0 uses the CPU", ge=0)
    address: str | None = key(None, "HOST:PORT of a Ray to join, or auto for this machine's; null starts one")
    colocate: bool | None = key(None, "engines share the policy's devices; null is yes unless sampling runs ahead")
    weight_sync: str = key("auto", "how weights reach the engines", choices=("auto", "shared", "collective", "files"))
    sync_bucket_mb: float = key(256.0, "weights on their way at one time; a larger tensor goes alone", gt=0)
    max_restarts: int = key(3, "of dead engines, and again of the run for a dead training rank", ge=0)
    stall_timeout: float = key(1800.0, "seconds without progress after which a process counts as dead", ge=5)
    time: str | None = key(None, "save and stop before this much time has passed, as Slurm writes it: 04:00:00")

    @property
    def seconds(self) -> int | None:
        """The time limit; None if there is none, or if it is not in one of Slurm's forms."""
        if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", self.time or "")):
            return None
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


@dataclass
class RayConfig(ClusterConfig):
    _target_: str = "rlx.cluster.ray.RayCluster"


@dataclass
class WandbConfig(Component):
    _target_: str = "rlx.artifacts.loggers.WandbLogger"

    project: str | None = key(None, "null is WANDB_PROJECT, or else rlx")
    entity: str | None = key(None, "null is your default entity")
    group: str | None = key(None, "the W&B group of the run")
    tags: list[str] = key([], "tags of the run")
    offline: bool = key(False, "write to the run folder only, for `wandb sync` later; WANDB_MODE works too")


@dataclass
class TensorBoardConfig(Component):
    _target_: str = "rlx.artifacts.loggers.TensorBoardLogger"
