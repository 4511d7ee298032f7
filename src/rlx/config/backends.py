"""The `policy`, `generation`, `cluster` and `logger` groups.

The options of each of the first three share one schema, so that they swap under any recipe.
"""

import re
from dataclasses import dataclass

from rlx.config.fields import Component, key


@dataclass
class PolicyConfig(Component):
    _target_: str = "rlx.policy.fsdp.FsdpPolicy"

    workers: int | None = key(None, "training ranks; only 1 is supported", ge=1)
    tensor_parallel: int = key(1, "ranks that split each matrix; only 1 is supported", ge=1)
    micro_batch_tokens: int | None = key(None, "tokens in one forward pass; null suits the model and the device", ge=1)
    share_prefixes: bool = key(True, "compute a prefix once for all the samples that begin with it")
    activation_checkpointing: bool = key(False, "recompute each layer in the backward pass, to save memory")


@dataclass
class GenerationConfig(Component):
    _target_: str = "rlx.generation.torch.engine.TorchEngine"

    max_new_tokens: int = key(256, "most tokens in one answer", ge=1)
    temperature: float = key(1.0, "for sampling and for the trainer's log-probabilities alike", gt=0)
    top_p: float = key(1.0, "must be 1 for training; see validation.top_p", gt=0, le=1)
    top_k: int | None = key(None, "must be null for training; see validation.top_k", ge=1)
    stop: list[str] = key([], "strings that end an answer, besides the model's end-of-sequence tokens")
    max_batch_size: int = key(128, "answers decoded at once; lower it if the cache does not fit in memory", ge=1)
    max_cached_tokens: int = key(131072, "tokens of history kept between the turns of episodes", ge=0)
    python: str | None = key(None, "run the engine in its own process, under this interpreter")


@dataclass
class ClusterConfig(Component):
    _target_: str = "rlx.cluster.local.LocalCluster"

    nodes: int = key(1, "machines; only 1 is supported", ge=1)
    gpus_per_node: int | None = key(None, "0 or 1; null takes a GPU if there is one", ge=0)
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
