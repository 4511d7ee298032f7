"""The `policy` and `logger` groups. The policies share one schema, so that they swap under any recipe."""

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

    def bytes_per_parameter(self, ranks: int, trained: bool) -> float:
        """On each of so many ranks: float32 weights, and if they are trained, gradients and two moments."""
        return (
            0.0
            if self.cpu_offload
            else (16 if trained else 4) / (self.shard_size or ranks // self.tensor_parallel) / self.tensor_parallel
        )

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks work on the same samples."""
        return self.tensor_parallel * self.context_parallel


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
